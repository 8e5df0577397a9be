"""Choosing validation recordings by name, so that no seed or added clip moves the others."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from ampkit.data.identity import Recording
from ampkit.errors import Problem, UsageError, some_of, suggest
from ampkit.io import plain_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HashSplit:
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
        names: Mapping[str, Recording],
        excluded: Mapping[str, Problem],
        listed: Collection[str],
        past: Mapping[str, bool],
        *,
        name_copies: bool = True,
    ) -> dict[str, list[str]]:
        """Return the names under "train" and "valid". The user's `listed` ones replace the draw.

        `past` tells which were held out when the run began. Those that it knows keep their side.
        Copies of one recording stay together, or validation would score what was trained on.
        """
        if name := min(excluded.keys() & set(listed), default=None):
            raise UsageError(f"data.valid: {name} cannot be used. {excluded[name]}")
        copies = _copies(names, past)
        kept = {name for name in copies if past and past.get(name, self._lot(name) < self.share)}
        unseen = [name for name in copies if name not in past]
        drawn = check_names("data.valid", listed, names) or kept or self.hold_out(unseen or copies)
        valid = {name for group in copies.values() if drawn.intersection(group) for name in group}
        # A run that began with two copies on two sides keeps its validation set, and its scores.
        split = [] if listed else [name for name in valid - drawn if past.get(name) is False]
        valid.difference_update(split)
        groups = [" = ".join(group) for group in copies.values() if len(group) > 1]
        if split and name_copies:
            message = "%s was trained on, and a copy validates, so validation scores too well."
            log.warning(message, some_of(sorted(split)))
        elif groups and name_copies:
            log.warning(
                "Copies of one recording are trained on together or held out together: %s. To use "
                "each once, list the others in data.exclude.",
                some_of(groups),
            )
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


def _copies(recordings: Mapping[str, Recording], past: Mapping[str, bool]) -> dict[str, list[str]]:
    """Group the names by content, each group under the name that decides its side."""
    groups = defaultdict(list)
    # One that is held out already comes first, then one that is trained on, then the new ones.
    for name in sorted(recordings, key=lambda name: (not past.get(name), name not in past, name)):
        groups[recordings[name].digest or name].append(name)
    if len(groups) == 1 and len(recordings) > 1:
        log.warning("All the recordings are copies of one, so validation scores too well.")
        return {name: [name] for name in recordings}
    return {group[0]: group for group in groups.values()}


def check_names(key: str, listed: Iterable[str], known: Collection[str]) -> set[str]:
    """Return the recordings that the user listed under `key`, all of which must exist."""
    names = {plain_name(name) for name in listed}
    if name := min(names.difference(known), default=None):
        raise UsageError(f"{key}: the corpus has no recording {name}. {suggest(name, known)}")
    return names
