"""Choosing validation recordings by name, so that no seed or added clip moves the others."""

import hashlib
import unicodedata
from collections.abc import Collection, Iterable

from ampkit.errors import UsageError, suggest

_SHARE = 0.1


def drawn_for_validation(name: str) -> bool:
    return _lot(name) < _SHARE


def hold_out(names: Collection[str]) -> set[str]:
    """Hold out about a tenth: at least one recording, and all only if there is just one."""
    ranked = sorted(names, key=_lot)
    return {ranked[0], *filter(drawn_for_validation, ranked[:-1])}


def check_names(key: str, listed: Iterable[str], known: Collection[str]) -> set[str]:
    """Return the recordings that the user listed under `key`, all of which must exist."""
    names = {unicodedata.normalize("NFC", name) for name in listed}
    if name := min(names.difference(known), default=None):
        raise UsageError(f"{key}: the corpus has no recording {name}. {suggest(name, known)}")
    return names


def _lot(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) / 2**64
