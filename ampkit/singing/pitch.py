"""Pitch units. librosa has the same, but takes seconds to import."""

import numpy as np
from numpy.typing import NDArray

_A4_HZ, _A4_MIDI = 440.0, 69


def hz_to_midi(hz: NDArray[np.float64]) -> NDArray[np.float64]:
    return _A4_MIDI + 12 * np.log2(hz / _A4_HZ)


def midi_to_log_hz(midi: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.log(_A4_HZ) + (midi - _A4_MIDI) * np.log(2) / 12
