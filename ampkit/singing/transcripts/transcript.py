"""What every reader of labels returns, and the parts that several of them share."""

import csv
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ampkit import limits
from ampkit.errors import BadFile, Problem
from ampkit.io import unquote
from ampkit.singing.align.groups import Group
from ampkit.singing.labels import TICKS_PER_SECOND, Label, checked_label, join_labels, note_number
from ampkit.singing.phonemes import REST, SILENCES, PhonemeClasses
from ampkit.singing.score.melody import DEFAULT_TEMPO, Bar, Note

DELIMITERS = "|\t;,"

# Matches C#4, C4+23 (with cents), and Opencpop's G#4/Ab4.
_PITCH = re.compile(r"([A-G][#b]?\d)(?:/[A-G][#b]?\d)?([-+]\d{1,3}(?:\.\d+)?)?")
_ACCIDENTALS = str.maketrans("♯♭", "#b")
_IN_SECONDS = "Give durations in seconds"
# Notes that are timed in seconds have no bars or tempo. These stand in, and no model sees them.
_NO_BAR = Bar(1, 0.0, 4.0, "4/4", 0)
_QUARTERS_PER_SECOND = DEFAULT_TEMPO / 60


@dataclass(frozen=True)
class Transcript:
    """One recording's phonemes, and its notes if the same file gives them."""

    labels: list[Label]  # They follow one another with no gap.
    notes: Sequence[Note] = ()
    groups: Sequence[Group] = ()  # Which labels go with which of `notes`.
    open_ended: bool = False  # Whether the last label lasts until the recording ends.
    problems: Sequence[Problem] = ()
    remarks: Sequence[str] = ()  # How the file was understood, for `ampkit-check` to show.
    # Reads the notes better, for a format that is ambiguous until the vowels are known.
    refine: Callable[[PhonemeClasses], "Transcript"] | None = None


@dataclass(frozen=True)
class Row:
    """A line of a file that labels many recordings. `read` raises if only this line is flawed."""

    name: str
    line: int
    read: Callable[[], Transcript]


@dataclass(frozen=True)
class Columns:
    """The cells of one row by column name. Most cells are lists, with spaces between the items."""

    path: Path
    line: int
    cells: dict[str, str]

    def error(self, cause: str, remedy: str = "Correct that row") -> BadFile:
        return BadFile(self.path, cause, remedy, self.line)

    def words(self, column: str, like: str | None = None) -> list[str]:
        """Return a column's items, which must be as many as those of the column `like`."""
        words = self.cells.get(column, "").split()
        count = len(self.words(like)) if like else len(words)
        if count and not words:
            raise self.error(f"has no {column} for its {like}", "Add that column")
        if len(words) != count:
            raise self.error(f"has {len(words)} items in {column}, but {count} in {like}")
        return words

    def numbers(self, column: str, like: str | None = None) -> list[float]:
        numbers = []
        for word in self.words(column, like):
            try:
                numbers.append(float(word.replace(",", ".")))
            except ValueError:
                numbers.append(math.nan)
            if not 0 <= numbers[-1] < math.inf:
                raise self.error(f"has {word[:40]!r} in {column}, which needs numbers from 0 up")
        return numbers

    def durations(self, column: str, like: str) -> list[float]:
        seconds = self.numbers(column, like)
        limits.check_seconds(self.path, sum(seconds), _IN_SECONDS, self.line)
        return seconds

    def pitches(self, column: str) -> list[int | None]:
        return [read_pitch(self.path, self.line, word) for word in self.words(column)]

    def labels(self, phonemes: str, durations: str) -> list[Label]:
        """Lay the phonemes of one column end to end, with the durations of another."""
        names = self.words(phonemes)
        if not names:
            raise self.error(f"has no phonemes in {phonemes}")
        ticks = (seconds * TICKS_PER_SECOND for seconds in self.durations(durations, phonemes))
        spans = itertools.pairwise(itertools.accumulate(ticks, initial=0.0))
        return [
            checked_label(self.path, self.line, *span, without_brackets(name))
            for span, name in zip(spans, names, strict=True)
        ]


def split_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([unquote(line)], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def without_brackets(phoneme: str) -> str:
    """Take off the brackets with which M4Singer and GTSinger write <SP> and <AP>."""
    return phoneme[1:-1] if re.fullmatch(r"<\w+>", phoneme) else phoneme


def is_pitch(text: str) -> bool:
    return _PITCH.fullmatch(text.translate(_ACCIDENTALS)) is not None


def read_pitch(path: Path, line: int, text: str) -> int | None:
    """Return the nearest MIDI note to a note's name or number, or None for a rest."""
    if text in SILENCES or text in ("", "0", "R", "AP"):
        return None
    if re.fullmatch(r"\d\d", text) and int(text) >= note_number("C0"):
        return int(text)
    found = _PITCH.fullmatch(text.translate(_ACCIDENTALS))
    if found is None:
        remedy = "Write notes like C#4, Db4, C4+23 or rest"
        raise BadFile(path, f"{text[:40]!r} is not a note", remedy, line)
    return note_number(found[1]) + round(float(found[2] or 0) / 100)


def timed_note(pitch: int | None, start: float, seconds: float) -> Note:
    """Make a note from times in seconds. Its length is above 0, since contexts divide by it."""
    seconds = max(seconds, 1 / TICKS_PER_SECOND)
    beat, quarters = start * _QUARTERS_PER_SECOND, seconds * _QUARTERS_PER_SECOND
    return Note(pitch, "", start, seconds, beat, quarters, DEFAULT_TEMPO, _NO_BAR)


def notes_in_turn(pitches: Iterable[int | None], lengths: Sequence[float]) -> list[Note]:
    """Lay notes end to end."""
    starts = itertools.accumulate(lengths, initial=0.0)
    return list(map(timed_note, pitches, starts, lengths))


def with_lyrics(
    notes: Sequence[Note], labels: Sequence[Label], groups: Iterable[Group]
) -> list[Note]:
    """Give each note its phonemes for a lyric. Use this only if each group is a syllable."""
    notes = list(notes)
    for group in groups:
        names = [labels[i].phoneme for i in group.labels if labels[i].phoneme not in SILENCES]
        first = group.notes.start
        if notes[first].pitch is not None:
            notes[first] = replace(notes[first], lyric=" ".join(names))
    return notes


def with_rests(path: Path, rows: Sequence[Label]) -> list[Label]:
    """Join labels, with one rest for each stretch that is blank or unlabelled, from time 0.

    Blank labels are named `REST`. They take the name that the file gives to its other rests, so
    that a voice does not learn two.
    """
    opening = [Label(0, rows[0].start, REST, rows[0].line)] if rows[0].start else []
    rest = next((row.text for row in rows if row.text in SILENCES and row.text != REST), REST)
    labels: list[Label] = []
    for label in join_labels(path, [*opening, *rows]):
        text = rest if label.text == REST else label.text
        if labels and text == labels[-1].text == rest:
            labels[-1] = replace(labels[-1], end=label.end)
        else:
            labels.append(replace(label, text=text))
    return labels
