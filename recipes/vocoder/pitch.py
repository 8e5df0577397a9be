"""The pitch of a recording, which teaches the generator to find it in a mel.

Worker processes import this, so it avoids torch.
"""

from pathlib import Path

import numpy as np
import pyworld
from numpy.typing import NDArray

from ampkit.data.cache import store_array_entry

LOWEST_HZ, HIGHEST_HZ = 50.0, 1100.0
FULL_SCALE = 32_767

_ANALYSIS_RATE = 5000  # DIO decimates to about this rate, which makes it several times as fast.
# The second pass searches this far beyond the quartiles of the first, which avoids octave errors.
_BELOW, _ABOVE = 0.6, 1.8


def track_pitch(samples: NDArray[np.float64], sample_rate: int, hop: int) -> NDArray[np.float32]:
    """Return (frames, 2) in Hz, 0 where unvoiced, at the centre of each half frame."""
    count, speed = 2 * (len(samples) // hop), min(sample_rate // _ANALYSIS_RATE, 12)
    # DIO's first frame is at the first sample, so start where the first half frame has its centre.
    samples = np.pad(samples[hop // 4 :], (0, hop))

    def dio(low: float, high: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        period = 1000 * hop / 2 / sample_rate
        return pyworld.dio(samples, sample_rate, low, high, frame_period=period, speed=speed)

    f0, times = dio(LOWEST_HZ, HIGHEST_HZ)
    if f0.any():
        low, high = np.percentile(f0[f0 > 0], [25, 75])
        f0, times = dio(max(_BELOW * low, LOWEST_HZ), min(_ABOVE * high, HIGHEST_HZ))
    refined = pyworld.stonemask(samples, f0, times, sample_rate)
    return refined[:count].reshape(-1, 2).astype(np.float32)


def store_pitch(sound: Path, pitch: Path, sample_rate: int) -> None:
    """Track the pitch of the cache's entry `sound`, which is (frames, hop), into another entry."""
    frames = np.load(sound.with_suffix(".npy"))
    samples = frames.ravel() / FULL_SCALE
    store_array_entry(pitch, track_pitch(samples, sample_rate, frames.shape[1]), {})
