"""Keeping out of training the clips that fail in fp32, again and again."""

import math
from collections.abc import Iterable, Sequence

from ampkit.engine.progress import Progress
from ampkit.engine.ranks import Ranks

_STRIKES = 2


class Quarantine:
    """Its lists are in `Progress`, so they last through a resume."""

    def __init__(self, progress: Progress, share: float, ids: Sequence[str], ranks: Ranks) -> None:
        self._progress, self._ranks = progress, ranks
        self._cap = min(math.ceil(share * len(ids)), len(ids) - 1)
        self._told_of_cap = False
        # A resume may have removed clips, or lowered the cap.
        present = set(ids) if self._cap else set()
        remaining = [name for name in progress.quarantined if name in present]
        progress.quarantined = remaining[: self._cap]
        progress.strikes = {name: n for name, n in progress.strikes.items() if name in present}

    @property
    def has_room(self) -> bool:
        return len(self._progress.quarantined) < self._cap

    def acquit(self, ids: Iterable[str]) -> None:
        """Forget the failures of clips that have now passed, on any rank."""
        if strikes := self._progress.strikes:
            for passed in self._ranks.gather([name for name in ids if name in strikes]):
                for name in passed:
                    strikes.pop(name, None)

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
