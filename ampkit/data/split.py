"""The train/validation split. It hashes names, so new seeds and added clips do not change it."""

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
    """Holds out about `share` of the recordings for validation, chosen by a hash of their names.

    `ticket` maps a name to the string that is hashed. Names with equal tickets fall on one side.
    """

    share: float
    ticket: Callable[[str], str] = str

    def hold_out(self, names: Collection[str]) -> set[str]:
        """Return the names to validate on: at least one, and never all unless there is only one."""
        hashes = {name: self._hash(name) for name in names}
        low, high = min(hashes.values()), max(hashes.values())
        chosen = {name for name, x in hashes.items() if x < high and (x == low or x < self.share)}
        return chosen or {min(names)}

    def divide(
        self,
        names: Mapping[str, Recording],
        excluded: Mapping[str, Problem],
        listed: Collection[str],
        past: Mapping[str, bool],
        *,
        name_copies: bool = True,
    ) -> dict[str, list[str]]:
        """Return the recordings' names under the keys "train" and "valid".

        Copies of one recording go to the same side, or validation would score training data.

        Args:
            names: The usable recordings.
            excluded: The unusable recordings, with the reason for each.
            listed: The names in `data.valid`. If there are any, they override the hash.
            past: For each recording that the run started with, whether it was held out. These
                keep their side.
            name_copies: Whether to warn about copies.
        """
        unusable = excluded.keys() & set(listed)
        if unusable:
            name = min(unusable)
            raise UsageError(f"data.valid: {name} cannot be used. {excluded[name]}")
        copies = _copies(names, past)
        kept = {name for name in copies if past and past.get(name, self._hash(name) < self.share)}
        unseen = [name for name in copies if name not in past]
        drawn = check_names("data.valid", listed, names) or kept or self.hold_out(unseen or copies)
        valid = {name for group in copies.values() if drawn.intersection(group) for name in group}
        # If the run started with copies on both sides, leave them there, so that its validation
        # scores stay comparable.
        split = [] if listed else [name for name in valid - drawn if past.get(name) is False]
        valid.difference_update(split)
        groups = [" = ".join(group) for group in copies.values() if len(group) > 1]
        if split and name_copies:
            message = "%s was trained on and has a held-out copy, so validation is optimistic."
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
        seen = sorted(name for name in valid if past.get(name) is False)
        if len(names) == 1:
            log.warning("There is only one recording, so it validates itself, which is optimistic.")
        elif seen:
            log.warning("%s was trained on, so validation is optimistic.", ", ".join(seen))
        return {
            "train": [name for name in names if name not in valid or len(names) == 1],
            "valid": [name for name in names if name in valid],
        }

    def _hash(self, name: str) -> float:
        """Map a name to a number that is uniform in [0, 1)."""
        return int.from_bytes(hashlib.sha256(self.ticket(name).encode()).digest()[:8]) / 2**64


def _copies(recordings: Mapping[str, Recording], past: Mapping[str, bool]) -> dict[str, list[str]]:
    """Group names by content. Each group's key is the member that decides the group's side."""
    groups = defaultdict(list)
    # Sort held-out recordings first, then those already trained on, then new ones.
    for name in sorted(recordings, key=lambda name: (not past.get(name), name not in past, name)):
        groups[recordings[name].digest or name].append(name)
    if len(groups) == 1 and len(recordings) > 1:
        log.warning("All the recordings are copies of one, so validation is optimistic.")
        return {name: [name] for name in recordings}
    return {group[0]: group for group in groups.values()}


def check_names(key: str, listed: Iterable[str], known: Collection[str]) -> set[str]:
    """Return the recordings that the user listed under `key`, all of which must exist."""
    names = {plain_name(name) for name in listed}
    name = min(names.difference(known), default=None)
    if name:
        raise UsageError(f"{key}: the corpus has no recording {name}. {suggest(name, known)}")
    return names
