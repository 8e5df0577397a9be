"""Deciding when so many steps have been skipped that the run has diverged."""

import copy
from collections import deque
from typing import Any

_SKIP_WINDOW = 200


class SkipBudget:
    """Tolerates skips until there are `in_a_row` together, or `in_window` among the last 200."""

    def __init__(self, in_a_row: int, in_window: int) -> None:
        self._in_a_row, self._in_window = in_a_row, in_window
        self._recent: deque[bool] = deque(maxlen=_SKIP_WINDOW)
        self._streak = 0

    def record(self, *, skipped: bool) -> str | None:
        """Count a step. If it has reached a limit, say which."""
        self._recent.append(skipped)
        self._streak = self._streak + 1 if skipped else 0
        if self._streak >= self._in_a_row:
            return f"{self._streak} steps in a row were skipped"
        if skipped and sum(self._recent) >= self._in_window:
            return f"{sum(self._recent)} of the last {len(self._recent)} steps were skipped"
        return None

    def is_last_skip(self) -> bool:
        """Tell whether one more skip would reach a limit."""
        return bool(copy.deepcopy(self).record(skipped=True))

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self._recent), "streak": self._streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = deque(state["recent"], maxlen=_SKIP_WINDOW)
        self._streak = state["streak"]
