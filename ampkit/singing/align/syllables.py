"""Dividing a song's labels, and its score's lyrics, into syllables."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ampkit.singing.labels import TICKS_PER_SECOND, Label
from ampkit.singing.phonemes import DEVOICED, PhonemeClasses
from ampkit.singing.score.lyrics import lyric_phonemes
from ampkit.singing.score.melody import Note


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


def lyric_form(phonemes: Sequence[str], classes: PhonemeClasses) -> list[str]:
    """Drop what lyrics cannot show: breaths, noises, and the capitals of devoiced vowels."""
    return [x.lower() if x in DEVOICED else x for x in phonemes if not classes.is_break(x)]


def sung_syllables(
    labels: Sequence[Label], classes: PhonemeClasses, rests: Collection[str], hums: Collection[int]
) -> list[SungSyllable]:
    """Split labels into syllables. `rests`, and breaths that follow them, belong to none.

    `hums` are the indices of consonants that carry a note.
    """
    syllables = []
    for silent, group in itertools.groupby(enumerate(labels), lambda x: x[1].phoneme in rests):
        run = list(itertools.dropwhile(lambda x: x[1].phoneme in classes.breaths, group))
        names = [label.phoneme for _, label in run]
        if silent or not lyric_form(names, classes):
            continue
        first = run[0][0]
        nuclei = [i for i, name in enumerate(names) if name in classes.vowels or first + i in hums]
        nuclei = nuclei or [max(i for i, name in enumerate(names) if not classes.is_break(name))]
        for span, nucleus in zip(classes.syllables(names, nuclei), nuclei, strict=True):
            *onset, vowel = lyric_form(names[span.start : nucleus + 1], classes)
            time = labels[first + nucleus].start / TICKS_PER_SECOND
            indices = range(first + span.start, first + span.stop)
            syllables.append(SungSyllable(indices, first + nucleus, " ".join(onset), vowel, time))
    return syllables


def written_syllables(
    notes: Sequence[Note], known: Collection[str], classes: PhonemeClasses
) -> list[WrittenSyllable]:
    """List each note's syllables. A note with no lyric of its own holds the last vowel."""
    syllables: list[WrittenSyllable] = []
    for index, note in enumerate(notes):
        if note.pitch is None:
            continue
        phonemes = lyric_phonemes(note.lyric, known)
        names = [name for name in phonemes or [] if not classes.is_break(name)]
        if not names:
            last = syllables[-1].vowel if syllables and phonemes is not None else None
            syllables.append(WrittenSyllable(index, "", last, note.start))
            continue
        nuclei = [i for i, name in enumerate(names) if name in classes.vowels] or [len(names) - 1]
        for k, span in enumerate(classes.syllables(names, nuclei)):
            *onset, vowel = lyric_form(names[span.start : nuclei[k] + 1], classes)
            time = note.start + note.seconds * k / len(nuclei)
            syllables.append(WrittenSyllable(index, " ".join(onset), vowel, time))
    return syllables
