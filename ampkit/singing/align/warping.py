"""Pairing sung syllables with written ones by dynamic time warping.

The cost has both their phonemes and their times. The phonemes keep the match right after a late
start or a drifting tempo, and the times keep it right where lyrics are wrong or unreadable.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.world import Array
from ampkit.singing.align.syllables import SungSyllable, WrittenSyllable

# Songs with over twice this many syllables (five minutes) are matched in chunks of this size.
_CHUNK = 400
_LAG_WINDOW = 9  # Syllables over which the singer's lag is taken to be steady.


def steady_lags(delays: Array) -> Array:
    """Return the singer's lag at each syllable, from each one's delay behind its note."""
    from scipy.ndimage import median_filter

    return median_filter(delays, _LAG_WINDOW, mode="mirror")


def pair_syllables(
    sung: Sequence[SungSyllable], written: Sequence[WrittenSyllable]
) -> tuple[NDArray[np.intp], Array]:
    """Return, for each sung syllable, the index of its written one and the local lag.

    Warping takes quadratic time and memory, so a very long song is matched in chunks.
    """
    chosen, lags = [], []
    done, first, lag = 0, 0, 0.0
    while len(sung) - done > 2 * _CHUNK:
        ahead = written[first : first + _CHUNK * 3 // 2]
        indices, local = _pair_chunk(sung[done : done + _CHUNK], ahead, lag, to_the_end=False)
        kept = _CHUNK * 3 // 4  # The end of a chunk is unreliable, so the next one redoes it.
        chosen.append(first + indices[:kept])
        lags.append(local[:kept])
        done, first, lag = done + kept, first + int(indices[kept]), local[kept]
    indices, local = _pair_chunk(sung[done:], written[first:], lag, to_the_end=True)
    return np.concatenate([*chosen, first + indices]), np.concatenate([*lags, local])


def _pair_chunk(
    sung: Sequence[SungSyllable],
    written: Sequence[WrittenSyllable],
    expected_lag: float,
    *,
    to_the_end: bool,
) -> tuple[NDArray[np.intp], Array]:
    def differ(left: list[str], right: list[str]) -> NDArray[np.bool_]:
        return np.array(left)[:, None] != np.array(right)

    vowels = differ([s.vowel for s in sung], [w.vowel or "" for w in written])
    onsets = differ([s.onset for s in sung], [w.onset for w in written])
    sound = np.where([w.vowel is None for w in written], 0.3, 0.6 * vowels + 0.4 * onsets)
    delay = np.subtract.outer([s.time for s in sung], [w.time for w in written])

    # Cap the timing cost, so that the phonemes decide where the estimated lag is wrong.
    lag = expected_lag + _likeliest_lag(delay - expected_lag, sound)
    rough = _warp(sound + 0.3 * np.minimum(np.abs(delay - lag), 1), to_the_end)
    lags = steady_lags(delay[np.arange(len(sung)), rough])
    return _warp(sound + np.minimum(1.5 * np.abs(delay - lags[:, None]), 0.8), to_the_end), lags


def _likeliest_lag(delay: Array, sound: Array) -> float:
    """Estimate the overall lag: each pair of syllables votes for its delay, by their similarity."""
    edges = np.arange(delay.min() - 0.2, delay.max() + 0.2, 0.02)
    votes, _ = np.histogram(delay, edges, weights=(1 - sound) ** 2)
    lags = edges[:-1] + 0.01
    # If a repeated passage was sung only once, prefer the smaller of the two lags that fit.
    return float(lags[(np.convolve(votes, np.hanning(9), "same") / (100 + np.abs(lags))).argmax()])


def _warp(cost: Array, to_the_end: bool) -> NDArray[np.intp]:
    """Return each row's cheapest column along the best monotonic path."""
    from librosa.sequence import dtw

    rows = len(cost)
    if not to_the_end:  # An extra row of zero cost lets the match end before the last column.
        cost = np.pad(cost, ((0, 1), (0, 0)))
    # A small penalty on non-diagonal steps favours one syllable per note.
    _, path = dtw(C=cost, weights_add=np.array([0.0, 0.1, 0.1]))
    on_path = np.full_like(cost, np.inf)
    on_path[path[:, 0], path[:, 1]] = cost[path[:, 0], path[:, 1]]
    return on_path[:rows].argmin(axis=1)
