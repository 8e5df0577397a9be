"""WORLD's features and synthesis, with spectra compressed by WORLD's codec, as in nnsvs."""

import itertools
from dataclasses import dataclass

import numpy as np
import pyworld
from numpy.typing import NDArray

FRAMES_PER_SECOND = 200
MGC_SIZE = 60
F0_RANGE = (30, 2000)  # In Hz. No voice sings outside it.
MIN_SAMPLE_RATE = 16_000  # Below this, WORLD has no aperiodicity band and misjudges voicing.
FRAME_MS = 1000 / FRAMES_PER_SECOND
# The floor is 10 dB under 16-bit noise. Without it, digital silence would lie 50 dB below every
# other frame.
POWER_FLOOR = 1e-11

_BLOCK_SECONDS = 20
_BANDS = 128
_OVERLAP = 20  # Frames that a synthesised block shares with the next.

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Streams:
    """WORLD's features: `mgc` (T, 60); `f0` (T,) in Hz, 0 if unvoiced; `bap` (T, bands) in dB."""

    mgc: Array
    f0: Array
    bap: Array

    def packed(self) -> NDArray[np.float32]:
        return np.column_stack([self.mgc, self.f0, self.bap]).astype(np.float32)

    @classmethod
    def unpack(cls, table: NDArray[np.floating]) -> "Streams":
        wide = np.asarray(table, dtype=np.float64)
        return cls(wide[:, :MGC_SIZE], wide[:, MGC_SIZE], wide[:, MGC_SIZE + 1 :])

    @property
    def silent(self) -> NDArray[np.bool_]:
        """Frames of digital silence. The first coefficient is the mean log power."""
        return self.mgc[:, 0] < np.log(POWER_FLOOR) + 0.01


def rough_pitch(samples: Array, sample_rate: int) -> Array:
    """Return F0 in Hz every 20 ms, 0 where unvoiced. It is quick, and misses much."""
    return pyworld.dio(samples, sample_rate, f0_floor=60.0, frame_period=20.0)[0]


def bands_at(sample_rate: int) -> int:
    return pyworld.get_num_aperiodicities(sample_rate)


def synthesise(streams: Streams, sample_rate: int) -> Array:
    """Return samples. Spectra take 5 MB a second, so a long song is made in blocks."""
    table, size = streams.packed(), _BLOCK_SECONDS * FRAMES_PER_SECOND
    # Prefer to cut in unvoiced frames, where a break in the phase cannot be heard.
    audible = streams.mgc[:, 0] + np.where(streams.f0 > 0, 100.0, 0.0)
    cuts = [0]
    while len(table) - cuts[-1] > 2 * size:
        cuts.append(cuts[-1] + size + int(audible[cuts[-1] + size :][: size // 2].argmin()))
    hop = sample_rate / FRAMES_PER_SECOND
    samples = np.zeros(int(len(table) * hop))
    for start, stop in itertools.pairwise([*cuts, len(table)]):
        first = max(start - _OVERLAP, 0)
        block = _synthesise_block(Streams.unpack(table[first : stop + _OVERLAP]), sample_rate)
        place, skip = round(start * hop), round((start - first) * hop)
        block = block[skip : skip + len(samples) - place]
        old = samples[place : place + len(block)]
        fade = np.minimum(np.arange(len(block)) / hop, 1.0) if start else 1.0
        old += fade * (block - old)
    return samples


def synthesise_spectra(f0: Array, envelope: Array, aperiodicity: Array, sample_rate: int) -> Array:
    """Synthesise from (T, bins) power and aperiodicity. Frames with no F0 are noise."""
    aperiodicity = np.where(f0[:, None] > 0, aperiodicity, 1.0)
    f0, envelope, aperiodicity = map(np.ascontiguousarray, (f0, envelope, aperiodicity))
    return pyworld.synthesize(f0, envelope, aperiodicity, sample_rate, FRAME_MS)


def spectral_envelope(mgc: Array, sample_rate: int) -> Array:
    """Decode (T, 60) coefficients to (T, bins) power, from 0 Hz to half the sample rate."""
    fft_size = pyworld.get_cheaptrick_fft_size(sample_rate)
    return pyworld.decode_spectral_envelope(np.ascontiguousarray(mgc), sample_rate, fft_size)


def envelope_bands(sample_rate: int) -> tuple[Array, Array]:
    """Return the (60, bands) map from mgc to log power, and each band's width in Hz.

    WORLD's codec is a cosine transform of bands that are even in mels, so `bands.T / len(widths)`
    is the map back.
    """
    low, high = 700 + 40, 700 + min(sample_rate / 2, 20_000)
    angles = np.outer(np.arange(MGC_SIZE), (np.arange(_BANDS) + 0.5) * np.pi / _BANDS)
    cosines = np.sqrt(2) * np.cos(angles)
    cosines[0] = 1
    return cosines, np.diff(np.geomspace(low, high, _BANDS + 1))


def interpolate(table: Array, known: NDArray[np.bool_]) -> Array:
    """Fill the rows of (T, D) that are not `known` linearly; with none known, give zeros."""
    if not known.any():
        return np.zeros_like(table)
    rows = np.arange(len(table))
    return np.column_stack([np.interp(rows, rows[known], column[known]) for column in table.T])


def _synthesise_block(streams: Streams, sample_rate: int) -> Array:
    bap = np.ascontiguousarray(np.clip(streams.bap, -60.0, 0.0))
    envelope = spectral_envelope(streams.mgc, sample_rate)
    aperiodicity = pyworld.decode_aperiodicity(bap, sample_rate, 2 * (envelope.shape[1] - 1))
    return synthesise_spectra(streams.f0, envelope, aperiodicity, sample_rate)
