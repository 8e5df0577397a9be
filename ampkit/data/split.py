"""Choosing validation recordings by name, so that no seed or added clip moves the others."""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from ampkit.errors import Problem, UsageError, suggest
from ampkit.files import plain_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lottery:
    """Holds out about `share` of the recordings, by a hash of each name's `ticket`."""

    share: float
    ticket: Callable[[str], str] = str

    def hold_out(self, names: Collection[str]) -> set[str]:
        """Draw at least one recording, and all only if there is just one."""
        lots = {name: self._lot(name) for name in names}
        low, high = min(lots.values()), max(lots.values())
        drawn = {
            name for name, lot in lots.items() if lot < high and (lot == low or lot < self.share)
        }
        return drawn or {min(names)}

    def divide(
        self,
        names: Collection[str],
        excluded: Mapping[str, Problem],
        listed: Collection[str],
        past: Mapping[str, bool],
    ) -> dict[str, list[str]]:
        """Return the names under "train" and "valid". The user's `listed` ones replace the draw.

        `past` tells which were held out when the run began. Those that it knows keep their side.
        """
        if name := min(excluded.keys() & set(listed), default=None):
            raise UsageError(f"data.valid: {name} cannot be used. {excluded[name]}")
        kept = {name for name in names if past and past.get(name, self._lot(name) < self.share)}
        unseen = [name for name in names if name not in past]
        valid = check_names("data.valid", listed, names) or kept or self.hold_out(unseen or names)
        if len(names) > 1 and len(valid) == len(names):
            raise UsageError(
                "Every recording is held out for validation. List fewer in data.valid."
            )
        if len(names) == 1:
            log.warning("There is only one recording, so it validates itself and scores too well.")
        elif seen := sorted(name for name in valid if past.get(name) is False):
            log.warning("%s was trained on, so validation scores too well.", ", ".join(seen))
        return {
            "train": [name for name in names if name not in valid or len(names) == 1],
            "valid": [name for name in names if name in valid],
        }

    def _lot(self, name: str) -> float:
        return int.from_bytes(hashlib.sha256(self.ticket(name).encode()).digest()[:8]) / 2**64


def check_names(key: str, listed: Iterable[str], known: Collection[str]) -> set[str]:
    """Return the recordings that the user listed under `key`, all of which must exist."""
    names = {plain_name(name) for name in listed}
    if name := min(names.difference(known), default=None):
        raise UsageError(f"{key}: the corpus has no recording {name}. {suggest(name, known)}")
    return names
