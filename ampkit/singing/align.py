"""Aligning a song's phoneme labels with the notes of its score.

Syllables are matched by dynamic time warping, on their phonemes and their times together. The
phonemes keep the match right after a late start or a drifting tempo, and the times keep it right
where lyrics are wrong, missing or unreadable.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.world import Array
from ampkit.singing.labels import TICKS_PER_SECOND, Label
from ampkit.singing.phonemes import BREAKS, DEVOICED, SILENCES, split_syllables, vowels_among
from ampkit.singing.score.lyrics import lyric_phonemes
from ampkit.singing.score.melody import Note

# A phoneme whose median length is at least this counts as a vowel, whatever its name.
_HELD_TICKS = TICKS_PER_SECOND // 4

# The shortest piece of a vowel that is split between notes.
_SHORTEST_PIECE = TICKS_PER_SECOND * 3 // 100
# Songs with over twice this many syllables (five minutes) are matched in chunks of this size.
_CHUNK = 400
_LAG_WINDOW = 9  # Syllables over which the singer's lag is taken to be steady.


@dataclass(frozen=True)
class SungSyllable:
    """A syllable in the labels."""

    span: range  # Indices into the labels.
    nucleus: int
    onset: str
    vowel: str
    # The start of the nucleus, in seconds. The nucleus falls on the beat, and consonants before it.
    time: float


@dataclass(frozen=True)
class WrittenSyllable:
    """A syllable in the score's lyrics."""

    note: int  # An index into the notes.
    onset: str
    vowel: str | None  # None if the lyric cannot be read.
    time: float


@dataclass(frozen=True)
class SungNote:
    """A note or rest, with the labels that are sung on it, grouped by syllable."""

    note: Note
    syllables: list[list[Label]]
    slurred: bool = False  # Whether this note only continues the previous note's vowel.
    as_written: bool = True  # False for a pause that the singer added.


@dataclass(frozen=True)
class Match:
    """The alignment of a song's labels with its score."""

    notes: list[SungNote]  # Every label, in order, under its note or rest.
    unsung: list[tuple[float, Note]]  # Notes with no label, and when they were due.
    lags: Array  # For each sung syllable, the seconds by which the singer is behind the score.
    wrong_vowels: float  # The share of syllables whose vowel is not the lyric's.


def match_labels(labels: Sequence[Label], notes: Sequence[Note]) -> Match:
    """Match phoneme labels, which must hold a sung syllable, to a melody."""
    known = {label.phoneme for label in labels}
    sung, written = sung_syllables(labels), written_syllables(notes, known)
    chosen, lags = _pair_syllables(sung, written)
    owners = [written[index].note for index in chosen]
    builder = _NoteCollector(notes, known)
    done = 0
    for k, syllable in enumerate(sung):
        builder.add_rest(labels[done : syllable.span.start], before=owners[k])
        following = owners[k + 1] if k + 1 < len(sung) else len(notes)
        builder.add_syllable(labels, syllable, range(owners[k], following), lags[k])
        done = syllable.span.stop
    builder.add_rest(labels[done:], before=len(notes))
    early = [(n.start + lags[0], n) for n in notes[: owners[0]] if n.pitch is not None]
    wrong = [written[j].vowel not in (None, s.vowel) for s, j in zip(sung, chosen, strict=True)]
    return Match(builder.notes, early + builder.unsung, lags, float(np.mean(wrong)))


def lyric_form(phonemes: Sequence[str]) -> list[str]:
    """Drop what lyrics cannot show: breaths, closures, and the capitals of devoiced vowels."""
    return [p.lower() if p in DEVOICED else p for p in phonemes if p not in BREAKS]


def sung_syllables(labels: Sequence[Label]) -> list[SungSyllable]:
    """Split labels into syllables. Rests, and breaths among them, belong to none."""
    lengths = defaultdict(list)
    for label in labels:
        lengths[label.phoneme].append(label.end - label.start)
    held = {p for p in lengths.keys() - BREAKS if statistics.median(lengths[p]) >= _HELD_TICKS}
    vowels = vowels_among(lengths) | held
    syllables = []
    for silent, group in itertools.groupby(enumerate(labels), lambda x: x[1].phoneme in SILENCES):
        run = list(itertools.dropwhile(lambda x: x[1].phoneme in BREAKS - {"cl"}, group))
        names = [label.phoneme for _, label in run]
        if silent or not lyric_form(names):
            continue
        first = run[0][0]
        nuclei = [i for i, name in enumerate(names) if name in vowels]
        nuclei = nuclei or [max(i for i, name in enumerate(names) if name not in BREAKS)]
        for span, nucleus in zip(split_syllables(names, nuclei), nuclei, strict=True):
            *onset, vowel = lyric_form(names[span.start : nucleus + 1])
            time = labels[first + nucleus].start / TICKS_PER_SECOND
            indices = range(first + span.start, first + span.stop)
            syllables.append(SungSyllable(indices, first + nucleus, " ".join(onset), vowel, time))
    return syllables


def written_syllables(notes: Sequence[Note], known: Collection[str]) -> list[WrittenSyllable]:
    """List each note's syllables. A note with no lyric of its own holds the last vowel."""
    syllables: list[WrittenSyllable] = []
    for index, note in enumerate(notes):
        if note.pitch is None:
            continue
        phonemes = lyric_phonemes(note.lyric, known)
        names = lyric_form(phonemes or [])
        if not names:
            last = syllables[-1].vowel if syllables and phonemes is not None else None
            syllables.append(WrittenSyllable(index, "", last, note.start))
            continue
        vowels = vowels_among({*known, *names})
        nuclei = [i for i, name in enumerate(names) if name in vowels] or [len(names) - 1]
        for k, span in enumerate(split_syllables(names, nuclei)):
            onset = " ".join(names[span.start : nuclei[k]])
            time = note.start + note.seconds * k / len(nuclei)
            syllables.append(WrittenSyllable(index, onset, names[nuclei[k]], time))
    return syllables


def _pair_syllables(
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
    from scipy.ndimage import median_filter

    def differ(left: list[str], right: list[str]) -> NDArray[np.bool_]:
        return np.array(left)[:, None] != np.array(right)

    vowels = differ([s.vowel for s in sung], [w.vowel or "" for w in written])
    onsets = differ([s.onset for s in sung], [w.onset for w in written])
    sound = np.where([w.vowel is None for w in written], 0.3, 0.6 * vowels + 0.4 * onsets)
    delay = np.subtract.outer([s.time for s in sung], [w.time for w in written])

    # Cap the timing cost, so that the phonemes decide where the estimated lag is wrong.
    lag = expected_lag + _likeliest_lag(delay - expected_lag, sound)
    rough = _warp(sound + 0.3 * np.minimum(np.abs(delay - lag), 1), to_the_end)
    lags = median_filter(delay[np.arange(len(sung)), rough], _LAG_WINDOW, mode="mirror")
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


class _NoteCollector:
    """Collects labels under notes, in time order."""

    def __init__(self, score: Sequence[Note], known: set[str]) -> None:
        self._score, self._known = score, known
        self._open: int | None = None  # The note that further syllables may still join.
        self.notes: list[SungNote] = []
        self.unsung: list[tuple[float, Note]] = []

    def add_rest(self, labels: Sequence[Label], before: int) -> None:
        if not labels:
            return
        rest = self._score[max(before - 1, 0)]
        added = rest.pitch is not None or before == self._open
        if added:
            seconds = (labels[-1].end - labels[0].start) / TICKS_PER_SECOND
            quarters = seconds * rest.tempo / 60
            rest = replace(rest, pitch=None, lyric="", seconds=seconds, quarters=quarters)
        self.notes.append(SungNote(rest, [list(labels)], as_written=not added))
        self._open = None

    def add_syllable(
        self, labels: Sequence[Label], syllable: SungSyllable, owned: range, lag: float
    ) -> None:
        """Add a syllable on the first of `owned`; the other notes divide its vowel, if they can."""
        head = list(labels[syllable.span.start : syllable.nucleus])
        vowel = labels[syllable.nucleus]
        if owned.start == self._open:
            self.notes[-1].syllables.append(head)
        else:
            self._close_syllable(head)
            self.notes.append(SungNote(self._score[owned.start], [head]))
        self._open = owned.start
        for index in owned[1:]:
            note = self._score[index]
            if note.pitch is None:
                continue
            cut = round((note.start + lag) * TICKS_PER_SECOND)
            if vowel.start + _SHORTEST_PIECE <= cut <= vowel.end - _SHORTEST_PIECE:
                self.notes[-1].syllables[-1].append(replace(vowel, end=cut))
                self.notes.append(SungNote(note, [[]], slurred=True))
                vowel, self._open = replace(vowel, start=cut), index
            else:
                self.unsung.append((note.start + lag, note))
        self.notes[-1].syllables[-1] += [vowel, *labels[syllable.nucleus + 1 : syllable.span.stop]]

    def _close_syllable(self, head: list[Label]) -> None:
        """Move consonants that end the open note's lyric, as in "k ae t", out of `head`."""
        if self._open is None:
            return
        lyric = lyric_phonemes(self._score[self._open].lyric, self._known) or []
        for count in range(len(head), 0, -1):
            if lyric[-count:] == [label.phoneme for label in head[:count]]:
                self.notes[-1].syllables[-1] += head[:count]
                del head[:count]
                return
