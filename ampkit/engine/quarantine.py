"""Keeping out of training the clips that fail in fp32, again and again."""

import logging
import math
from collections.abc import Iterable

import torch

from ampkit.data.clips import Clips
from ampkit.data.identity import item_digest
from ampkit.engine.progress import Progress
from ampkit.engine.ranks import Ranks

log = logging.getLogger(__name__)

_STRIKES = 2


class Quarantine:
    """Its lists are in `Progress`, so they last through a resume."""

    def __init__(self, progress: Progress, share: float, clips: Clips, ranks: Ranks) -> None:
        self._progress, self._clips, self._ranks, ids = progress, clips, ranks, clips.ids
        self._cap = min(math.ceil(share * len(ids)), len(ids) - 1)
        self._told_of_cap = False
        # A resume may have removed clips, or lowered the cap.
        present = set(ids) if self._cap else set()
        digests = {name: self._digest(name) for name in progress.quarantined if name in present}
        stored = progress.quarantined_digests
        # Rank 0 decides, since another machine's features may differ in their last bits.
        changed = ranks.share([name for name, x in digests.items() if stored.get(name, x) != x])
        if changed:
            log.info("Back from quarantine, since they have changed: %s.", ", ".join(changed))
        present.difference_update(changed)
        progress.quarantined = [name for name in digests if name in present][: self._cap]
        progress.quarantined_digests = {name: digests[name] for name in progress.quarantined}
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
                self._progress.quarantined_digests[name] = self._digest(name)
                notices.append(
                    f"Quarantined {name}: it has failed {strikes[name]} times in fp32 where other "
                    "clips pass, and is left out from now on. Once it is mended, a resume lets it "
                    "back."
                )
            elif self._cap and not self._told_of_cap:
                self._told_of_cap = True
                notices.append(
                    f"{name} keeps failing too, but the quarantine is full, at {self._cap}. Mend "
                    "the corpus, or raise guard.quarantine."
                )
        return notices

    def _digest(self, name: str) -> str:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # An item may be cropped at random.
            return item_digest(self._clips[self._clips.ids.index(name)])
