"""Measuring a recording's loudness, clipping and silences."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.io import AudioInfo, Block, Span, joined, listen, probe, read_blocks
from ampkit.errors import Problem

_FRAME_SECONDS = 0.05
_FULL_SCALE = 0.999
_FLAT_TOP = 0.98  # Clipping is sought above this share of the peak, in case the gain was lowered.
# A flat top counts as clipped if, _CORNER samples earlier, the wave is lower by the fraction
# _STEEP.
_CORNER, _STEEP = 3, 0.005
# Warn from this many clipped samples on. Peak normalisation alone puts one or two at full scale.
_LEAST_CLIPPED = 10
_QUIET = 0.006  # An RMS below this (-44 dB) counts as nearly silent.
_SILENCE = 0.01  # A frame under this share of the loudest frame's level is silent.


@dataclass(frozen=True)
class Levels:
    """The loudness, clipping and silences of the signal that is trained on."""

    loudest: float  # The RMS of the loudest frame, without any DC offset.
    clipped: int  # Samples at full scale, or at the start of a flat top.
    clipped_at: float  # The time of the first clipped sample, in seconds.
    pause: float  # The longest silence between two sounds, in seconds.
    pause_at: float
    edges: float  # The total silence at the start and the end, in seconds.
    only_channel: int | None  # If the channels cancel, the one that is used, from 0.

    def flaws(self, audio: Path) -> list[Problem]:
        """Return warnings if the recording is clipped, nearly silent or out of phase."""
        problems = []
        if self.only_channel is not None:
            cause = "has channels that cancel each other when they are mixed"
            problems.append(Problem(audio, cause, f"Only channel {self.only_channel + 1} is used"))
        if self.clipped >= _LEAST_CLIPPED:
            cause = f"is clipped, first at {self.clipped_at:.2f} s"
            problems.append(Problem(audio, cause, "Record it with less gain, or exclude it"))
        if self.loudest < _QUIET:
            decibels = 20 * math.log10(max(self.loudest, 1e-6))
            cause = f"is nearly silent, at {decibels:.0f} dB where it is loudest"
            problems.append(Problem(audio, cause, "Check the microphone's gain"))
        return problems


def measure_levels(path: Path, span: Span | None = None) -> Levels:
    """Measure a recording as `read_audio` mixes and scales it, a block at a time."""
    return _read(path, probe(path), span, keep=False)[0]


def read_with_levels(
    path: Path, sample_rate: int, span: Span | None = None
) -> tuple[NDArray[np.float64], Levels]:
    """Return what `read_audio` and `measure_levels` do, from one decoding."""
    info = probe(path)
    levels, mixes = _read(path, info, span, keep=True)
    return joined(mixes, info.sample_rate, sample_rate), levels


def _read(
    path: Path, info: AudioInfo, span: Span | None, *, keep: bool
) -> tuple[Levels, list[NDArray[np.float64]]]:
    size = max(round(_FRAME_SECONDS * info.sample_rate), 1)
    (levels, mixes), channel = listen(
        lambda: read_blocks(path, info, span, size), lambda x: _measure(x, info, size, keep=keep)
    )
    return replace(levels, only_channel=channel), mixes


def _measure(
    blocks: Iterable[Block], info: AudioInfo, size: int, *, keep: bool
) -> tuple[Levels, list[NDArray[np.float64]]]:
    """Measure frames of `size` samples, and `keep` each block's mix.

    Clipping is sought in the channels as they are stored, since mixing would hide it.
    """
    rate, mixes = info.sample_rate, []
    peak, mixed_peak, done = 0.0, 0.0, 0
    powers, tops, places, flats = [np.zeros(0)], [np.zeros(0)], [np.zeros(0)], [np.zeros(0, bool)]
    for block in blocks:
        level, mixed = np.abs(block), block.mean(axis=1)
        peak, mixed_peak = max(peak, float(level.max())), max(mixed_peak, np.abs(mixed).max())
        # Any sample at full scale is suspect, flat or not: lossy codecs turn flat tops into
        # overshoot.
        flat = _flat_tops(block)
        suspect = (flat | (level >= _FULL_SCALE)) & (level >= max(_top(peak), _QUIET))
        rows, channels = np.nonzero(suspect)
        tops.append(level[rows, channels])
        flats.append(flat[rows, channels])
        places.append((done + rows) / rate)
        powers.append(mixed[: len(block) // size * size].reshape(-1, size).var(axis=1))
        done += len(block)
        if keep:
            mixes.append(mixed)
    if info.floating:
        # Floating-point samples have no full scale, so only flat tops show that they were clipped.
        is_clipped = np.concatenate(flats) & (np.concatenate(tops) >= _FLAT_TOP * peak)
    else:
        is_clipped = np.concatenate(tops) >= _top(peak)
    clipped = np.concatenate(places)[is_clipped]
    power = np.concatenate(powers) / max(mixed_peak, 1.0) ** 2
    loud = np.flatnonzero(power >= _SILENCE**2 * power.max(initial=0.0)) * size / rate
    gaps = np.diff(loud, append=loud[-1:])
    levels = Levels(
        math.sqrt(power.max(initial=0.0)),
        len(clipped),
        float(clipped[0]) if len(clipped) else 0.0,
        *((float(gaps.max()), float(loud[gaps.argmax()])) if len(loud) else (0.0, 0.0)),
        edges=done / rate - float(gaps.sum()),
        only_channel=None,
    )
    return levels, mixes


def _flat_tops(block: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Mark the samples that start a run of equal ones."""
    level, marks = np.abs(block), np.zeros(block.shape, bool)
    flat = (block[:-2] == block[1:-1]) & (block[1:-1] == block[2:])
    # Require a sharp corner, since quantisation also flattens a quiet, smooth crest.
    corner = level[1:-1] - np.roll(level, _CORNER, axis=0)[1:-1] > _STEEP * level[1:-1]
    marks[1:-1] = flat & corner
    return marks


def _top(peak: float) -> float:
    return min(_FLAT_TOP * peak, _FULL_SCALE)
