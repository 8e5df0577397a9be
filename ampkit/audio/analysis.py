"""Analysing a recording into WORLD's features. Worker processes import this, so it avoids torch."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyworld

from ampkit.audio.pitch import track_f0, voiced_stretches
from ampkit.audio.world import (
    FRAME_MS,
    FRAMES_PER_SECOND,
    MGC_SIZE,
    POWER_FLOOR,
    Array,
    Streams,
    bands_at,
    interpolate,
)

Method = Literal["quick", "harvest"]

# Harvest's memory grows by gigabytes over a whole song, so audio is analysed in blocks.
_BLOCK_SECONDS = 20
_MARGIN_SECONDS = 1
# D4C's voicing test: the least share of the power from 100 to 7900 Hz that is under 4000 Hz.
_VOICED_SHARE, _VOICING_EDGES_HZ = 0.15, (100, 4000, 7900)
_UNVOICED_WINDOW_HZ = 180.0  # This gives a window of 17 ms.
_D4C_STRIDE = 4  # The quick analysis measures the aperiodicity every so many frames.


@dataclass(frozen=True)
class WorldSettings:
    """The sample rate, the range in Hz in which F0 is sought, and the method of analysis."""

    sample_rate: int
    f0_floor: float
    f0_ceil: float
    method: Method


@dataclass(frozen=True)
class Analysis:
    """A recording's features, and what the analysis found out about its quality."""

    streams: Streams
    repaired_frames: int  # Frames for which WORLD gave NaN, filled in from their neighbours.
    bandwidth: float  # How much of the spectrum holds sound, in Hz.


def analyse(samples: Array, settings: WorldSettings) -> Analysis:
    """Analyse mono audio. Frame t is centred on t / FRAMES_PER_SECOND seconds."""
    rate = settings.sample_rate
    tables, powers = [], []
    for start in range(0, -(-len(samples) // rate), _BLOCK_SECONDS):
        first, last = max(0, start - _MARGIN_SECONDS), start + _BLOCK_SECONDS + _MARGIN_SECONDS
        table, power = _analyse_block(samples[first * rate : last * rate], settings)
        skip = (start - first) * FRAMES_PER_SECOND
        tables.append(table[skip : skip + _BLOCK_SECONDS * FRAMES_PER_SECOND])
        powers.append(power)
    table = np.concatenate(tables)
    sound = np.isfinite(table.sum(axis=1))
    raw = Streams.unpack(table)
    f0 = np.where(sound, raw.f0, 0.0)
    # Interpolate the aperiodicity across unvoiced frames. The voicing flag already marks them, and
    # a jump to 0 dB would make the model's predictions worse in the voiced frames beside them.
    streams = Streams(interpolate(raw.mgc, sound), f0, interpolate(raw.bap, f0 > 0))
    return Analysis(streams, int((~sound).sum()), _bandwidth(np.max(powers, axis=0), rate))


def _analyse_block(samples: Array, settings: WorldSettings) -> tuple[Array, Array]:
    """Return the packed streams, and the mean power in each frequency bin."""
    f0, envelope, bap = (_quick if settings.method == "quick" else _harvest)(samples, settings)
    mgc = pyworld.code_spectral_envelope(envelope, settings.sample_rate, MGC_SIZE)
    power = np.nan_to_num(envelope, nan=0.0, posinf=0.0).mean(axis=0)
    return np.column_stack([mgc, f0, bap]), power


def _harvest(samples: Array, settings: WorldSettings) -> tuple[Array, Array, Array]:
    """Return F0, the power envelope and the band aperiodicity, by Harvest, CheapTrick and D4C."""
    rate = settings.sample_rate
    f0, times = pyworld.harvest(samples, rate, settings.f0_floor, settings.f0_ceil, FRAME_MS)
    envelope = np.maximum(pyworld.cheaptrick(samples, f0, times, rate), POWER_FLOOR)
    aperiodicity = pyworld.d4c(samples, f0, times, rate, threshold=_VOICED_SHARE)
    # Harvest finds a pitch in nearly anything; D4C marks the frames that are really noise.
    f0 = np.where(aperiodicity[:, 0] < 0.5, f0, 0.0)
    return f0, envelope, pyworld.code_aperiodicity(aperiodicity, rate)


def _quick(samples: Array, settings: WorldSettings) -> tuple[Array, Array, Array]:
    """Return what `_harvest` does, with a quicker tracker, and with D4C on only some frames."""
    rate = settings.sample_rate
    f0 = track_f0(samples, rate, settings.f0_floor, settings.f0_ceil)
    times = np.arange(len(f0)) / FRAMES_PER_SECOND
    envelope = pyworld.cheaptrick(samples, _window_pitch(f0, rate), times, rate)
    envelope = np.maximum(envelope, POWER_FLOOR)
    # D4C's voicing test is made on the envelope, so that every frame has it.
    low, middle, high = (round(2 * (envelope.shape[1] - 1) * x / rate) for x in _VOICING_EDGES_HZ)
    f0[envelope[:, low:middle].sum(axis=1) <= _VOICED_SHARE * envelope[:, low:high].sum(axis=1)] = 0
    return f0, envelope, _sparse_aperiodicity(samples, f0, times, rate)


def _window_pitch(f0: Array, rate: int) -> Array:
    """Return the pitch of which CheapTrick's window spans three periods, for every frame.

    Its own window for an unvoiced frame is only 6 ms long. The envelope then jumps from frame to
    frame, and consonants and breaths sound rough. It also uses that window for a pitch that is too
    low for its FFT, which is under 70 Hz at 48 kHz.
    """
    lowest = pyworld.get_cheaptrick_f0_floor(rate, pyworld.get_cheaptrick_fft_size(rate)) + 0.1
    return np.where(f0 > 0, np.maximum(f0, lowest), _UNVOICED_WINDOW_HZ)


def _sparse_aperiodicity(samples: Array, f0: Array, times: Array, rate: int) -> Array:
    """Run D4C at both ends of each voiced stretch and at a stride within it, and interpolate."""
    measured = (f0 > 0) & (np.arange(len(f0)) % _D4C_STRIDE == 0)
    for stretch in voiced_stretches(f0):
        measured[[stretch.start, stretch.stop - 1]] = True
    bap = np.zeros((len(f0), bands_at(rate)))
    if measured.any():
        aperiodicity = pyworld.d4c(samples, f0[measured], times[measured], rate, threshold=0.0)
        bap[measured] = pyworld.code_aperiodicity(aperiodicity, rate)
    # A frame for which D4C gave NaN stays so, to be counted, and does not spread to its neighbours.
    failed = ~np.isfinite(bap.sum(axis=1))
    return np.where(failed[:, None], np.nan, interpolate(bap, measured & ~failed))


def _bandwidth(power: Array, sample_rate: int) -> float:
    # Sound is whatever is within 80 dB of the peak and 6 dB above 16-bit noise.
    # Bins are counted, since a cheap resampler leaves a few faint images above the band.
    return float(np.mean(power > max(power.max() * 1e-8, 3e-10)) * sample_rate / 2)
