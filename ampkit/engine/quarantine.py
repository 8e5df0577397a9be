"""Keeping out of training the clips that fail in fp32, again and again."""

import math
from collections.abc import Iterable

from ampkit.engine.state import Progress

_STRIKES = 2


class Quarantine:
    """Its lists are in `Progress`, so they last through a resume."""

    def __init__(self, progress: Progress, share: float, clips: int) -> None:
        self._progress = progress
        self._cap = min(math.ceil(share * clips), clips - 1)
        self._told_of_cap = False
        del progress.quarantined[self._cap :]  # The cap may have been lowered on a resume.

    @property
    def has_room(self) -> bool:
        return len(self._progress.quarantined) < self._cap

    def strike(self, ids: Iterable[str]) -> list[str]:
        """Count a failure against each clip, and return what to tell the user."""
        strikes, barred, notices = self._progress.strikes, self._progress.quarantined, []
        for name in ids:
            strikes[name] = strikes.get(name, 0) + 1
            if strikes[name] < _STRIKES or name in barred:
                continue
            if self.has_room:
                barred.append(name)
                notices.append(
                    f"Quarantined {name}: it has failed {strikes[name]} times in fp32 where other "
                    "clips pass, and is left out from now on. guard.quarantine=0 lets it back."
                )
            elif self._cap and not self._told_of_cap:
                self._told_of_cap = True
                notices.append(
                    f"{name} keeps failing too, but the quarantine is full, at {self._cap}. Mend "
                    "the corpus, or raise guard.quarantine."
                )
        return notices
