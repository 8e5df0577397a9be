"""A quick F0 tracker for singing: correlation peaks, a Viterbi path, and WORLD's StoneMask.

Worker processes import this, so it needs only numpy and pyworld.
"""

import itertools

import numpy as np
import pyworld
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ampkit.audio.world import F0_RANGE, FRAMES_PER_SECOND, Array

_RATE = 16_000  # Audio is resampled to this rate.
_HOP = _RATE // FRAMES_PER_SECOND
_PAD = 20 * _HOP  # The silence around the audio. It is longer than half of any window and lag.

_STFT_HOP, _STFT_OVERLAP = 4 * _HOP, 4
_ROLL_OFF_HZ = 1200  # Above this, a breathy voice has more noise than harmonics.
_TILT_HZ = 200  # Above this, the flattened version of the audio falls by 6 dB an octave.
_FLATTENING, _FORMANT_BINS = 0.6, 41  # The share of the envelope in dB that is removed; its width.
# Hum is what lies under this frequency, is there 95% of the time, and is this far below the peak.
_HUM_HZ, _HUM_PERCENTILE, _LOUDEST_HUM = 400, 5, 0.15

_CELL = _HOP // 4  # Products are summed over cells of this many samples, and cells over a window.
_WINDOW_PERIODS, _SHORTEST_WINDOW = 2.0, 0.02 * _RATE
_CANDIDATES = 5  # The peaks that are kept in a frame, for each version of the audio.

# A candidate costs the log of its aperiodicity, which is 1 minus its correlation, plus this floor.
_APERIODICITY_FLOOR = 0.03
_SUBHARMONIC_COST = 0.3  # For each octave down, since every multiple of a period is one too.
_UNVOICED_COST = float(np.log(0.6))
_QUIET_DB, _QUIET_COST = 45.0, 0.15  # For each dB that a frame is further below the loudest.
_JUMP_COST = 8.0  # For each octave between one frame and the next.
_VOICING_COST = 3.0  # For each start and end of a voiced stretch.
_IMPOSSIBLE = 1e3

_REFINEMENT = 0.1  # StoneMask is believed if it moves the pitch by less than this share.
# A gap of at most this many frames is a leap or a creak, unless the level dips as in a consonant.
_LONGEST_GAP, _DIP_DB, _DIP_REACH = 16, 10.0, 6
_SMOOTHING = np.array([1.0, 2.0, 1.0]) / 4


def track_f0(samples: Array, sample_rate: int, floor: float, ceil: float) -> Array:
    """Return F0 in Hz for each frame, 0 where unvoiced. Frame t is centred on t * 5 ms."""
    frames = len(samples) * FRAMES_PER_SECOND // sample_rate + 1
    signal = _resample(samples, sample_rate, floor)
    plain, flat = _filtered(signal, frames)
    levels = _levels(plain, frames)
    # Search above the ceiling too, or a note there would be taken for the one an octave below it.
    highest = max(ceil, min(2 * ceil, F0_RANGE[1]))
    peaks = [_peaks(version, frames, floor, highest) for version in (plain, flat)]
    periods, costs = np.concatenate(peaks, axis=2)
    # The octave only ranks a frame's peaks among themselves, so a bass is as voiced as a soprano.
    costs -= _octave_cost(np.take_along_axis(periods, costs.argmin(axis=1)[:, None], 1))
    unvoiced = _UNVOICED_COST - _QUIET_COST * np.maximum(-levels - _QUIET_DB, 0.0)
    path = _cheapest_path(periods, np.column_stack([costs, unvoiced]))
    voiced = path < periods.shape[1]
    f0 = np.zeros(frames)
    f0[voiced] = _RATE / periods[voiced, path[voiced]]
    f0 = _refine(signal, f0)
    return _smooth(_bridge_gaps(np.where(f0 > ceil, 0.0, f0), levels))


def voiced_stretches(f0: Array) -> list[slice]:
    edges = np.flatnonzero(np.diff(f0 > 0, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _resample(samples: Array, sample_rate: int, floor: float) -> Array:
    """Return the audio at `_RATE`, padded to whole seconds, and without rumble below `floor`."""
    seconds = (len(samples) * _RATE // sample_rate + 2 * _PAD) // _RATE + 1
    spectrum = np.fft.rfft(samples, seconds * sample_rate)[: seconds * _RATE // 2 + 1]
    hz = np.arange(len(spectrum)) / seconds
    spectrum *= 1 - 1 / (1 + (hz / (0.8 * floor)) ** 8)
    return np.roll(np.fft.irfft(spectrum, seconds * _RATE), _PAD)


def _filtered(signal: Array, frames: int) -> tuple[Array, Array]:
    """Return two versions of the audio without hum: a plain one, and one with flattened formants.

    The plain one suits high voices and weak fundamentals. In a low voice, a formant rings for
    several of its own cycles, and hides the period unless the lowest harmonics are stressed.
    """
    size = _STFT_OVERLAP * _STFT_HOP
    window, hz = np.hanning(size + 1)[:-1], np.fft.rfftfreq(size, 1 / _RATE)
    spectra = np.fft.rfft(sliding_window_view(np.pad(signal, size), size)[::_STFT_HOP] * window)
    power = np.abs(spectra) ** 2 + 1e-40
    low = power[:, hz < _HUM_HZ]
    audio = low[(size // 2 + _PAD) // _STFT_HOP :][: frames * _HOP // _STFT_HOP + 1]
    sounding = audio[audio.max(axis=1) >= 1e-10 * audio.max()]
    hum = np.percentile(sounding, _HUM_PERCENTILE, axis=0).clip(max=_LOUDEST_HUM**2 * power.max())
    plain = np.tile((1 + (hz / _ROLL_OFF_HZ) ** 4) ** -0.5, (len(power), 1))
    plain[:, hz < _HUM_HZ] *= np.maximum(1 - 4 * hum / low, 0.01)

    reach = _FORMANT_BINS // 2
    running = np.cumsum(np.pad(power, ((0, 0), (reach + 1, reach)), "reflect"), axis=1)
    envelope = running[:, _FORMANT_BINS:] - running[:, :-_FORMANT_BINS]
    envelope += 1e-3 * envelope.max(axis=1, keepdims=True)
    flat = plain * envelope ** (-_FLATTENING / 2) / np.hypot(1, hz / _TILT_HZ)
    flat *= np.sqrt((power * plain**2).sum(axis=1) / (power * flat**2).sum(axis=1))[:, None]

    def overlap_add(gains: Array) -> Array:
        pieces = (np.fft.irfft(spectra * gains) * window).reshape(-1, _STFT_OVERLAP, _STFT_HOP)
        result = np.zeros((len(pieces) + _STFT_OVERLAP, _STFT_HOP))
        for k in range(_STFT_OVERLAP):
            result[k : k + len(pieces)] += pieces[:, k]
        return result.ravel()[size : size + len(signal)]

    return overlap_add(plain), overlap_add(flat)


def _levels(signal: Array, frames: int) -> Array:
    """Return the power in the 20 ms around each frame, in dB relative to the loudest."""
    around = sliding_window_view(signal[_PAD - 2 * _HOP :], 4 * _HOP)[::_HOP][:frames]
    power = np.einsum("ij,ij->i", around, around) + 1e-30
    return 10 * np.log10(power / power.max())


def _correlations(signal: Array, frames: int, lags: NDArray[np.int_]) -> Array:
    """Return each frame's correlation coefficient at each lag, as (frames, lags).

    The window grows with the lag, so a high voice is followed as closely as its period allows.
    """
    centres = _PAD + _HOP * np.arange(frames)
    sums, squares = (np.concatenate([[0.0], np.cumsum(x)]) for x in (signal, signal**2))
    cells = (len(signal) - lags[-1]) // _CELL
    size = cells * _CELL
    # This keeps rounding errors in the running sums from correlating in digital silence.
    least = 1e-12 * squares[-1] + 1e-30
    result = np.empty((len(lags), frames))
    for row, lag in zip(result, lags.tolist(), strict=True):
        half = round(max(_WINDOW_PERIODS * lag, _SHORTEST_WINDOW) / 2 / _CELL)
        early, late = (signal[x : x + size].reshape(cells, _CELL) for x in (0, lag))
        products = np.concatenate([[0.0], np.cumsum(np.einsum("ij,ij->i", early, late))])
        middle = centres // _CELL - round(lag / 2 / _CELL)
        start, count = (middle - half) * _CELL, 2 * half * _CELL
        a, b = (sums[x + count] - sums[x] for x in (start, start + lag))
        aa, bb = (squares[x + count] - squares[x] for x in (start, start + lag))
        covariance = products[middle + half] - products[middle - half] - a * b / count
        spreads = [np.maximum(x, 0.0) + least for x in (aa - a * a / count, bb - b * b / count)]
        row[:] = covariance / np.sqrt(spreads[0] * spreads[1])
    return result.T


def _peaks(signal: Array, frames: int, floor: float, ceil: float) -> tuple[Array, Array]:
    """Return the periods in samples of each frame's best peaks, and their costs, as (frames, K)."""
    lags = np.arange(int(_RATE / ceil) - 1, int(_RATE / floor) + 3)
    correlation = _correlations(signal, frames, lags)
    before, here, after = correlation[:, :-2], correlation[:, 1:-1], correlation[:, 2:]
    frame, lag = np.nonzero((here > before) & (here >= after))
    left, top, right = (x[frame, lag] for x in (before, here, after))
    # A parabola through each peak gives its place and height between the lags.
    shift = (right - left) / (2 * ((top - left) + (top - right)))
    height = np.minimum(top + (right - left) * shift / 4, 1.0)
    periods, costs = np.tile(1.0 * lags[1:-1], (frames, 1)), np.full(here.shape, _IMPOSSIBLE)
    periods[frame, lag] += shift
    costs[frame, lag] = np.log(1 - height + _APERIODICITY_FLOOR) + _octave_cost(periods[frame, lag])
    best = np.argpartition(costs, _CANDIDATES, axis=1)[:, :_CANDIDATES]
    return np.take_along_axis(periods, best, 1), np.take_along_axis(costs, best, 1)


def _octave_cost(periods: Array) -> Array:
    return _SUBHARMONIC_COST * np.log2(periods)


def _cheapest_path(periods: Array, costs: Array) -> NDArray[np.int_]:
    """Return the column of `costs` that each frame takes. The last column is for no pitch."""
    frames, states = costs.shape
    octaves = np.log2(periods)
    steps = np.full((frames - 1, states, states), _VOICING_COST)  # (frame, to, from)
    steps[:, :-1, :-1] = _JUMP_COST * np.abs(octaves[1:, :, None] - octaves[:-1, None, :])
    steps[:, -1, -1] = 0.0
    steps += costs[1:, :, None]
    total = costs[0]
    for step in steps:
        step += total
        total = step.min(axis=1)
    path = [int(total.argmin())]
    for sources in steps.argmin(axis=2)[::-1].tolist():
        path.append(sources[path[-1]])
    return np.array(path[::-1])


def _refine(signal: Array, f0: Array) -> Array:
    times = np.arange(len(f0)) / FRAMES_PER_SECOND + _PAD / _RATE
    refined = pyworld.stonemask(signal, f0, times, _RATE)
    return np.where(np.abs(refined - f0) < _REFINEMENT * f0, refined, f0)


def _bridge_gaps(f0: Array, levels: Array) -> Array:
    result = f0.copy()
    for before, after in itertools.pairwise(voiced_stretches(f0)):
        last, gap = before.stop - 1, after.start - before.stop
        nearby = levels[max(last - _DIP_REACH, 0) : after.start + _DIP_REACH]
        if gap <= _LONGEST_GAP and nearby.max() - levels[last : after.start].min() < _DIP_DB:
            result[last : after.start + 1] = np.geomspace(f0[last], f0[after.start], gap + 2)
    return result


def _smooth(f0: Array) -> Array:
    result = f0.copy()
    for stretch in voiced_stretches(f0):
        padded = np.pad(np.log(f0[stretch]), len(_SMOOTHING) // 2, "edge")
        result[stretch] = np.exp(np.convolve(padded, _SMOOTHING, "valid"))
    return result
