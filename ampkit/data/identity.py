"""Content fingerprints, which find duplicate recordings and detect a resume on another corpus."""

import hashlib
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Maps each recording's name to (digest, traits). Only a sample of the recordings have traits.
Fingerprint = dict[str, tuple[str, list[float]]]

# The hex digits kept of a digest. Among a million recordings, the chance of any collision is 1 in
# 40 million.
_DIGITS = 16
_MIN_SIGNAL_SIZE = 8  # A float array this large counts as audio or features, and not as a label.
_SAMPLE_SIZE = 16  # The number of recordings whose traits are measured.
# Two corpora count as versions of one if they share this fraction of the smaller one.
_MIN_OVERLAP = 0.25
# The relative tolerance for traits: under a semitone, or a few frames of a short clip.
_TOLERANCE = 0.04


@dataclass(frozen=True)
class Recording:
    """What identifies a recording, whatever its file is called."""

    digest: str  # A hash of the content. Empty if the content changes from one read to the next.
    # Computes measurements that stay the same after an edit such as denoising, but that differ
    # between two takes. See `voice_traits`.
    traits: Callable[[], Sequence[float]] = list
    # Stands for its speaker and its text or labels. Correcting those leaves the digest as it was.
    annotation: str = ""


def voice_traits(f0: NDArray[np.floating]) -> list[float]:
    """Return the median pitch and the frames from the first voiced one to the last."""
    voiced = np.flatnonzero(f0 > 0)
    return [float(np.median(f0[voiced])), float(np.ptp(voiced))] if len(voiced) else []


def item_digest(item: Mapping[str, Any]) -> str:
    """Hash every field of an item except its id.

    The digest is empty if the item holds no signal, as when `collate` loads the audio by the id.
    """
    # Imported late, since feature workers import this file and must start without torch.
    import torch

    digest, has_signal = hashlib.sha256(), False
    pending = [value for key, value in item.items() if key != "id"]
    while pending:
        value = pending.pop()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            has_signal |= value.dtype.kind in "fc" and value.size >= _MIN_SIGNAL_SIZE
            digest.update(value.tobytes())
        elif isinstance(value, torch.Tensor) and value.numel():
            is_float = value.is_floating_point() or value.is_complex()
            has_signal |= is_float and value.numel() >= _MIN_SIGNAL_SIZE
            flat = value.detach().cpu().to_dense().resolve_conj().flatten().contiguous()
            digest.update(flat.view(torch.uint8).numpy().tobytes())
        elif isinstance(value, str | int | float | PurePath):
            digest.update(repr(value).encode())
        elif isinstance(value, Mapping | list) or type(value) is tuple:
            pending += value.values() if isinstance(value, Mapping) else value
    return digest.hexdigest()[:_DIGITS] if has_signal else ""


def fingerprint(recordings: Mapping[str, Recording], earlier: Fingerprint) -> Fingerprint:
    """Fingerprint a corpus. The sample prefers recordings that have traits in `earlier`."""
    measured = {_stem(name) for name, (_, traits) in earlier.items() if traits}
    known = {digest: traits for digest, traits in earlier.values() if digest and traits}
    # Sort by a hash of the name, so that the sample covers all speakers and recording sessions.
    preferred = [name for name in recordings if _stem(name) in measured]
    sample = heapq.nsmallest(
        _SAMPLE_SIZE,
        preferred if len(preferred) >= _SAMPLE_SIZE else recordings,
        key=lambda name: (_stem(name) not in measured, hashlib.sha256(name.encode()).digest()),
    )
    result: Fingerprint = {name: (x.digest[:_DIGITS], []) for name, x in recordings.items()}
    for name in sample:
        digest = result[name][0]
        result[name] = digest, list(known.get(digest) or recordings[name].traits())
    return result


def difference(old: Fingerprint, new: Fingerprint) -> str | None:
    """Return why `new` is a different corpus, or None if it only moved, grew or was corrected."""
    enough = _MIN_OVERLAP * min(len(old), len(new))
    digests = {digest for digest, _ in old.values() if digest}
    if sum(digest in digests for digest, _ in new.values()) >= enough:
        return None
    namesakes = defaultdict(list)
    for name, (_, traits) in old.items():
        namesakes[_stem(name)].append(traits)
    shared = [name for name in new if _stem(name) in namesakes]
    if len(shared) < enough:
        return f"{len(shared)} of its {len(new)} recordings are among the run's {len(old)}"
    alike = [
        any(_are_alike(new[name][1], traits) for traits in namesakes[_stem(name)])
        for name in shared
        if new[name][1] and any(namesakes[_stem(name)])
    ]
    if sum(alike) < len(alike) / 2:
        return (
            f"its recordings have the same names as the run's, but {alike.count(False)} of the "
            f"{len(alike)} that were compared differ in pitch or length"
        )
    return None


def _stem(name: str) -> str:
    """Strip the folders from a name, since `data.root` may now be a parent or a subfolder."""
    return name.replace("\\", "/").rpartition("/")[2]


def _are_alike(one: Sequence[float], other: Sequence[float]) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(math.isclose(*x, rel_tol=_TOLERANCE) for x in pairs)
