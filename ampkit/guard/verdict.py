"""The guard's policy: what to do with a step, and when to give up."""

import copy
import enum
from collections import deque
from typing import Any


class Fault(enum.Enum):
    FORWARD = enum.auto()  # The loss or a buffer went non-finite, or the closure raised.
    BACKWARD = enum.auto()  # The forward pass was sound, so the loss scale may be to blame.
    SPIKE = enum.auto()  # All is finite, but the loss or a gradient norm is far above its past.


class Verdict(enum.Enum):
    APPLY = enum.auto()
    RETRY_IN_FP32 = enum.auto()
    SKIP = enum.auto()


def decide(fault: Fault | None, *, can_retry: bool) -> Verdict:
    if fault is None:
        return Verdict.APPLY
    # Only fp32 can tell a precision fault, which we can rescue, from bad data or a bad model.
    return Verdict.RETRY_IN_FP32 if can_retry else Verdict.SKIP


class SkipBudget:
    """Skips are tolerated until there are `in_a_row` together, or `in_window` of late."""

    WINDOW = 200

    def __init__(self, in_a_row: int, in_window: int) -> None:
        self._in_a_row, self._in_window = in_a_row, in_window
        self._recent: deque[bool] = deque(maxlen=self.WINDOW)
        self._streak = 0

    def record(self, *, skipped: bool) -> str | None:
        """Count a step. If it has spent the budget, say how."""
        self._recent.append(skipped)
        self._streak = self._streak + 1 if skipped else 0
        if self._streak >= self._in_a_row:
            return f"{self._streak} steps in a row were skipped"
        if skipped and sum(self._recent) >= self._in_window:
            return f"{sum(self._recent)} of the last {len(self._recent)} steps were skipped"
        return None

    def is_last_skip(self) -> bool:
        """Tell whether one more skip would spend the budget."""
        return bool(copy.deepcopy(self).record(skipped=True))

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self._recent), "streak": self._streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = deque(state["recent"], maxlen=self.WINDOW)
        self._streak = state["streak"]
