"""A formant synthesiser, which gives the demo corpora their voices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.world import Array, synthesise_spectra

SAMPLE_RATE = 16_000


class Sound(NamedTuple):
    """A phoneme for the synthesiser: three formants in Hz, a level, and its voicing."""

    formants: tuple[float, float, float]
    decibels: float
    voiced: bool = True


SILENCE = Sound((500, 1500, 2500), -60, voiced=False)
SOUNDS = {
    "a": Sound((850, 1250, 2800), 0),
    "i": Sound((320, 2500, 3200), -3),
    "u": Sound((360, 1300, 2600), -3),
    "e": Sound((520, 2100, 2800), -1),
    "o": Sound((500, 850, 2800), -1),
    "m": Sound((260, 1000, 2300), -12),
    "n": Sound((260, 1700, 2700), -12),
    "r": Sound((380, 1500, 2400), -9),
    "s": Sound((4800, 5800, 6800), -20, voiced=False),
}


def voice(sounds: Sequence[Sound], lengths: NDArray[np.int_], f0: Array) -> Array:
    """Hold each sound for its length in WORLD's frames, at a pitch in Hz for each frame."""
    hz = np.linspace(0, SAMPLE_RATE / 2, 513)
    spectra = []
    for sound in sounds:
        peaks = sum(1 / (1 + ((hz - f) / (60 + f / 25)) ** 2) for f in sound.formants)
        tilt = 1 / (1 + (hz / 1200) ** 2) if sound.voiced else 1
        spectra.append(np.log(0.15 * (peaks + 0.02) * tilt) + sound.decibels * np.log(10) / 10)
    envelope = np.exp(smooth(np.repeat(spectra, lengths, axis=0), 7))
    voiced = np.repeat([sound.voiced for sound in sounds], lengths)
    breath = np.tile(0.002 + 0.3 * (hz / hz[-1]) ** 2, (len(f0), 1))
    return synthesise_spectra(np.where(voiced, f0, 0.0), envelope, breath, SAMPLE_RATE)


def smooth(table: Array, width: int) -> Array:
    from scipy.ndimage import uniform_filter1d

    return uniform_filter1d(table, width, axis=0, mode="nearest")
