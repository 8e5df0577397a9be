"""Recognising a clip, a recording or a whole corpus by its content."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

# By recording, its digest and its traits. Traits are measured for a sample, and else are empty.
Fingerprint = dict[str, tuple[str, list[float]]]

_DIGITS = 16  # Of a digest. Two of a million recordings share them once in 40 million corpora.
_SIGNAL = 8  # The fewest floats that are taken for sound or features, and not for a label.
_SAMPLE = 16
_SHARED = 0.25  # Of the smaller of two corpora, for them to count as one that has changed.
_TOLERANCE = 0.04  # Of a trait: under a semitone, and a few frames of a short clip.


@dataclass(frozen=True)
class Recording:
    digest: str  # Of its content; empty if that is drawn at random.
    # Measures that survive a correction such as denoising, but differ in another take.
    traits: Callable[[], Sequence[float]] = list


def voice_traits(f0: NDArray[np.floating]) -> list[float]:
    """Return the median pitch and the frames from the first voiced one to the last."""
    voiced = np.flatnonzero(f0 > 0)
    return [float(np.median(f0[voiced])), float(np.ptp(voiced))] if len(voiced) else []


def item_digest(item: Mapping[str, Any]) -> str:
    """Hash all of an item but its id.

    The digest is empty if the item holds no signal, as when `collate` loads the audio by the id.
    """
    import torch  # Not at the top: feature workers import this file, and start without torch.

    digest, has_signal = hashlib.sha256(), False
    pending = [value for key, value in item.items() if key != "id"]
    while pending:
        value = pending.pop()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            has_signal |= value.dtype.kind in "fc" and value.size >= _SIGNAL
            digest.update(value.tobytes())
        elif isinstance(value, torch.Tensor) and value.numel():
            has_signal |= (value.is_floating_point() or value.is_complex()) and (
                value.numel() >= _SIGNAL
            )
            flat = value.detach().cpu().to_dense().resolve_conj().flatten().contiguous()
            digest.update(flat.view(torch.uint8).numpy().tobytes())
        elif isinstance(value, str | int | float | PurePath):
            digest.update(repr(value).encode())
        elif isinstance(value, Mapping | list) or type(value) is tuple:
            pending += value.values() if isinstance(value, Mapping) else value
    return digest.hexdigest()[:_DIGITS] if has_signal else ""


def fingerprint(recordings: Mapping[str, Recording], earlier: Fingerprint) -> Fingerprint:
    """Describe a corpus, measuring the recordings that can be compared with an `earlier` one."""
    measured = {_stem(name) for name, (_, traits) in earlier.items() if traits}
    known = {digest: traits for digest, traits in earlier.values() if digest and traits}
    # In the order of a hash, so that the sample is spread over the speakers and sessions.
    order = sorted(recordings, key=lambda name: hashlib.sha256(name.encode()).digest())
    sample = sorted(order, key=lambda name: _stem(name) not in measured)[:_SAMPLE]
    result: Fingerprint = {name: (x.digest[:_DIGITS], []) for name, x in recordings.items()}
    for name in sample:
        digest = result[name][0]
        result[name] = digest, list(known.get(digest) or recordings[name].traits())
    return result


def difference(old: Fingerprint, new: Fingerprint) -> str | None:
    """Say why `new` is plainly another corpus. One that moved, grew or was corrected is not."""
    enough = _SHARED * min(len(old), len(new))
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
    """A corpus may be given by a folder that is higher or lower than before."""
    return name.replace("\\", "/").rpartition("/")[2]


def _are_alike(one: Sequence[float], other: Sequence[float]) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(math.isclose(*x, rel_tol=_TOLERANCE) for x in pairs)
