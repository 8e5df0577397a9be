"""How loud a recording is, where it clips, and where it falls silent."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ampkit.audio.io import Span, probe, read_blocks
from ampkit.errors import Problem

_FRAME_SECONDS = 0.05
_FULL_SCALE = 0.999
_FLAT_TOP = 0.98  # Of the peak. Audio that clipped may have been turned down since.
_CORNER, _STEEP = 3, 0.005  # So many samples before a flat top, the wave is this share lower.
_LEAST_CLIPPED = 10  # Samples. Normalising puts one or two at full scale.
_QUIET = 0.006  # -44 dB.
_SILENCE = 0.01  # Of the loudest frame's level.


@dataclass(frozen=True)
class Levels:
    loudest: float  # The RMS of the loudest frame, less any offset.
    clipped: int  # Samples at full scale, or at the start of a flat top.
    clipped_at: float  # The first, in seconds.
    pause: float  # The longest silence between two sounds, in seconds.
    pause_at: float
    edges: float  # The silence at both ends together.

    def flaws(self, audio: Path) -> list[Problem]:
        problems = []
        if self.clipped >= _LEAST_CLIPPED:
            cause = f"is clipped, first at {self.clipped_at:.2f} s"
            problems.append(Problem(audio, cause, "Record it with less gain, or exclude it"))
        if self.loudest < _QUIET:
            decibels = 20 * math.log10(max(self.loudest, 1e-6))
            cause = f"is nearly silent, at {decibels:.0f} dB where it is loudest"
            problems.append(Problem(audio, cause, "Check the microphone's gain"))
        return problems


def _top(peak: float) -> float:
    return min(_FLAT_TOP * peak, _FULL_SCALE)


def measure_levels(path: Path, span: Span | None = None) -> Levels:
    """Measure the channels as they are stored: mixing or resampling would round a flat top."""
    rate = probe(path).sample_rate
    size = max(round(_FRAME_SECONDS * rate), 1)
    peak, done, powers, tops, places = 0.0, 0, [np.zeros(0)], [np.zeros(0)], [np.zeros(0)]
    for block in read_blocks(path, span, multiple=size):
        level = np.abs(block)
        peak = max(peak, float(level.max()))
        suspect = level >= _FULL_SCALE  # A lossy codec overshoots where the audio was clipped.
        flat = (block[:-2] == block[1:-1]) & (block[1:-1] == block[2:])
        # A low, smooth crest is flat too once it is rounded, but it has no corner.
        corner = level[1:-1] - np.roll(level, _CORNER, axis=0)[1:-1] > _STEEP * level[1:-1]
        suspect[1:-1] |= flat & corner
        rows, channels = np.nonzero(suspect & (level >= max(_top(peak), _QUIET)))
        tops.append(level[rows, channels])
        places.append((done + rows) / rate)
        frames = block[: len(block) // size * size].reshape(-1, size, block.shape[1])
        powers.append(frames.var(axis=1).max(axis=1))
        done += len(block)
    clipped = np.concatenate(places)[np.concatenate(tops) >= _top(peak)]
    power = np.concatenate(powers)
    loud = np.flatnonzero(power >= _SILENCE**2 * power.max(initial=0.0)) * size / rate
    gaps = np.diff(loud, append=loud[-1:])
    return Levels(
        math.sqrt(power.max(initial=0.0)),
        len(clipped),
        float(clipped[0]) if len(clipped) else 0.0,
        *((float(gaps.max()), float(loud[gaps.argmax()])) if len(loud) else (0.0, 0.0)),
        edges=done / rate - float(gaps.sum()),
    )
