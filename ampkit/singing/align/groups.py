"""Pairing runs of labels with runs of notes by their times alone, before any vowel is known."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ampkit.audio.world import Array
from ampkit.singing.labels import TICKS_PER_SECOND, Label
from ampkit.singing.phonemes import SILENCES
from ampkit.singing.score.melody import Note

_NEAR = 0.1  # A note that starts further than this many seconds from any label is a slur.
_STRETCH = 16  # Notes over which the singer's lag is taken to be steady.
_DRIFT = np.linspace(-0.3, 0.3, 61)  # How far the lag may move from one stretch to the next.
_ON_THE_BEAT = 0.04  # How loosely a singer keeps to the beat, in seconds.
_OPENINGS = 8  # The first note is sought at the start of this many phrases.


class Group(NamedTuple):
    """A note or rest and its slurs, with the labels that start in it. Both are indices."""

    labels: range
    notes: range


def groups_from(firsts: Sequence[tuple[int, int]], labels: int, notes: int) -> list[Group]:
    """Make groups from each one's first label and first note, and the counts of both."""
    edges = itertools.pairwise([*firsts, (labels, notes)])
    return [Group(range(a[0], b[0]), range(a[1], b[1])) for a, b in edges]


def group_by_time(
    labels: Sequence[Label],
    notes: Sequence[Note],
    lags: Array | float = 0.0,
    openers: Sequence[int] | None = None,
) -> list[Group]:
    """Start a group wherever a note and a label are each other's nearest in time.

    `lags` are the seconds by which the labels are behind the notes. If `openers` are given, only
    those labels may start a group.
    """
    openers = openers or range(len(labels))
    heard = [labels[index].start / TICKS_PER_SECOND for index in openers]
    due = np.maximum.accumulate(np.array([note.start for note in notes]) + lags).tolist()
    firsts = [(0, 0)]
    for index in range(1, len(notes)):
        nearest = _nearest(heard, due[index])
        # A rest is never a slur, and neither is the note after one.
        at_rest = None in (notes[index - 1].pitch, notes[index].pitch)
        is_near = at_rest or abs(heard[nearest] - due[index]) <= _NEAR
        if is_near and _nearest(due, heard[nearest]) == index and openers[nearest] > firsts[-1][0]:
            firsts.append((openers[nearest], index))
    return groups_from(firsts, len(labels), len(notes))


def estimate_lags(labels: Sequence[Label], notes: Sequence[Note]) -> Array:
    """Return, for each note of a score, the seconds by which the recording is behind it.

    At the right lag, a label starts with each note and fills most of it.
    """
    sung = [label for label in labels if label.phoneme not in SILENCES]
    starts = np.array([label.start for label in sung]) / TICKS_PER_SECOND
    lengths = np.array([label.end - label.start for label in sung]) / TICKS_PER_SECOND
    midpoints = (starts[1:] + starts[:-1]) / 2
    pitched = [note for note in notes if note.pitch is not None]
    openings = [sung[0], *(b for a, b in itertools.pairwise(sung) if b.start > a.end)]
    guesses = [0.0, *(x.start / TICKS_PER_SECOND - pitched[0].start for x in openings[:_OPENINGS])]
    times, lags = [], []
    for first in range(0, len(pitched), _STRETCH):
        stretch = pitched[first : first + _STRETCH]
        tried = np.add.outer(guesses, _DRIFT).ravel()
        due = np.add.outer(tried, [note.start for note in stretch])
        nearest = np.searchsorted(midpoints, due)
        filled = np.minimum(lengths[nearest] / [max(note.seconds, 1e-3) for note in stretch], 1)
        fit = (np.sqrt(filled) * np.exp(-np.abs(starts[nearest] - due) / _ON_THE_BEAT)).sum(axis=1)
        # Favour the lag so far, since an even rhythm fits equally well a note later.
        fit *= 1 + np.exp(-np.abs(tried - guesses[0]) / _NEAR) / 2
        guesses = [tried[fit.argmax()]]
        times.append(stretch[len(stretch) // 2].start)
        lags.append(guesses[0])
    return np.interp([note.start for note in notes], times, lags)


def _nearest(times: Sequence[float], time: float) -> int:
    after = bisect.bisect_left(times, time)
    around = range(max(after - 1, 0), min(after + 1, len(times)))
    return min(around, key=lambda index: abs(times[index] - time))
