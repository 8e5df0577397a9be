"""Making the full-context labels for a voice to sing, with the times that the score gives."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ampkit.errors import BadFile, Problem, UsageError
from ampkit.singing.align import SungNote
from ampkit.singing.labels import (
    TICKS_PER_SECOND,
    Checked,
    Label,
    join_labels,
    note_name,
    read_rows,
    transpose,
)
from ampkit.singing.labels.contexts import full_context_labels
from ampkit.singing.phonemes import REST, SILENCES, PhonemeClasses
from ampkit.singing.score import MIDI_SUFFIXES
from ampkit.singing.score.lyrics import is_arpabet, is_japanese, lyric_phonemes
from ampkit.singing.score.melody import Note

_FRAMING_REST = 0.5  # Seconds of rest around a score, since every training phrase has rests too.
_NEAR, _FAR = 2, 12  # Semitones outside the trained range before a warning, and before an error.
_LISTED = 5  # Problems shown in one error.


@dataclass(frozen=True)
class Repertoire:
    """The phonemes, their classes and the range of MIDI notes that a voice was trained on."""

    phonemes: Collection[str]
    classes: PhonemeClasses
    lowest: int
    highest: int

    @property
    def rest(self) -> str:
        return min(SILENCES.intersection(self.phonemes), key=lambda x: (x != REST, x), default=REST)

    @property
    def vowels(self) -> frozenset[str]:
        return self.classes.vowels.intersection(self.phonemes)


def labels_from_score(
    notes: Sequence[Note], voice: Repertoire, semitones: int, path: Path
) -> Checked:
    """Return labels and warnings. A rest is added before and after a score that lacks them."""
    sung = [replace(x, pitch=x.pitch + semitones) for x in notes if x.pitch is not None]
    vocalise = []
    if path.suffix.lower() in MIDI_SUFFIXES and not any(note.lyric for note in sung):
        # Most MIDI files have no lyrics, and singing editors import them on an open vowel.
        lyric = min(voice.vowels, key=lambda name: (name not in ("a", "aa"), name), default="a")
        sung = [replace(note, lyric=lyric) for note in sung]
        vocalise.append(Problem(path, "has no lyrics", f"Every note is sung on `{lyric}`"))
    if not any(note.lyric for note in sung):
        cause = f"has no lyrics, from bar {sung[0].bar.number} on"
        raise BadFile(path, cause, "Give each note a syllable, or choose the sung part with part=")
    _raise_if_any(problem for note in sung for problem in _note_problems(note, voice, path))
    if all(_phonemes(note, voice) == [voice.rest] for note in sung):
        raise BadFile(path, "has only rests and breaths", "Give a note a syllable")
    places = [(note.pitch or 0, f"bar {note.bar.number}", note.line) for note in sung]
    problems = vocalise + _check_range(places, voice, semitones, path)
    song: list[SungNote] = []
    classes, vowel = voice.classes, None
    for note, phonemes in _with_rests(sung, notes[-1].end, voice):
        held = note.pitch is not None and all(map(classes.is_break, phonemes))
        if held:
            if vowel is None:
                cause = f"bar {note.bar.number} starts the song on a note with no vowel"
                raise BadFile(path, cause, "Give that note a syllable", note.line)
            if song[-1].note.pitch is None:
                cause = f"bar {note.bar.number} has a note with no vowel after a rest"
                problems.append(Problem(path, cause, f"It is sung on `{vowel}`", note.line))
            phonemes = [vowel, *_take_coda(song[-1], vowel), *phonemes]
        nuclei = [i for i, name in enumerate(phonemes) if name in classes.vowels]
        nuclei = nuclei or [max(i for i, name in enumerate(phonemes) if not classes.is_break(name))]
        vowel = vowel if note.pitch is None else phonemes[nuclei[-1]]
        start, end = (round(time * TICKS_PER_SECOND) for time in (note.start, note.end))
        spans = classes.syllables(phonemes, nuclei)
        syllables = [[Label(start, end, phonemes[i], 0) for i in span] for span in spans]
        song.append(SungNote(note, syllables, slurred=held))
    return full_context_labels(song, classes), problems


def labels_from_file(
    path: Path, encoding: str | None, voice: Repertoire, semitones: int
) -> tuple[list[list[Label]], list[Problem]]:
    """Return labels grouped by equal times, and warnings.

    Score labels give all of a note's phonemes the same times. Sung labels make groups of one.
    """
    rows = [transpose(row, semitones) for row in read_rows(path, encoding)]
    if all(row.pitch is None or row.phoneme in SILENCES for row in rows):
        remedy = "Use a score, or full-context labels that are made from one"
        raise BadFile(path, "has no note with a pitch in an /E: field", remedy)
    remedy = "Replace it, or train on songs that have it"
    _raise_if_any(
        Problem(path, f"has `{row.phoneme}`, which this voice never sang", remedy, row.line)
        for row in rows
        if row.phoneme not in voice.phonemes and row.phoneme not in SILENCES
    )
    places = [(x.pitch, "this line", x.line) for x in rows if x.pitch and x.phoneme not in SILENCES]
    problems = _check_range(places, voice, semitones, path)
    # Rename rests that the voice does not know: Sinsy writes `sil` where a voice may know only
    # `pau`.
    unknown = "|".join(SILENCES.difference(voice.phonemes))
    other_rests = re.compile(rf"(?<=[@^+=-])({unknown})(?=[-^+=_])")
    rows = [replace(row, text=other_rests.sub(voice.rest, row.text)) for row in rows]
    groups = [list(group) for _, group in itertools.groupby(rows, lambda x: (x.start, x.end))]
    spans = join_labels(path, [group[0] for group in groups])
    pairs = zip(groups, spans, strict=True)
    return [[replace(x, end=span.end) for x in group] for group, span in pairs], problems


def _note_problems(note: Note, voice: Repertoire, path: Path) -> Iterator[Problem]:
    bar, phonemes = f"bar {note.bar.number}", _phonemes(note, voice)
    if note.chord:
        yield Problem(path, f"{bar} has a chord", "Keep one of its notes, or set part", note.line)
    words = note.lyric.split()
    if phonemes is None and not (note.lyric.isascii() and len(words) > 1):
        cause = f"{bar} has the lyric {note.lyric[:40]!r}, which is not kana or in a table"
        if is_arpabet(voice.vowels):
            cause += " or CMUdict"
        elif is_japanese(voice.phonemes, voice.vowels) and note.lyric.isascii():
            cause += ", and is not taken for romaji"
        remedy = "Write its phonemes with spaces between, or name a table that has it with table="
        yield Problem(path, cause, remedy, note.line)
        return
    needed = words if phonemes is None else phonemes
    new = [name for name in needed if name not in voice.phonemes and name != voice.rest]
    if new:
        cause = f"{bar} needs `{new[0]}` for {note.lyric[:40]!r}, which this voice never sang"
        remedy = "Change the lyric, or give it other phonemes in a table"
        yield Problem(path, cause, remedy, note.line)


def _phonemes(note: Note, voice: Repertoire) -> list[str] | None:
    """Return a note's phonemes. A lyric that names a rest or a breath gives the voice's rest."""
    # Treat the lyric "rest" as a word to sing, unless it is this voice's phoneme for a rest.
    silent = {x for x in SILENCES if x.lower() != "rest"} | voice.classes.breaths | {voice.rest}
    words = note.lyric.split()
    if words and silent.issuperset(words):
        return [voice.rest]
    phonemes = lyric_phonemes(note.lyric, voice.phonemes)
    return phonemes and [name for name in phonemes if name not in SILENCES]


def _with_rests(
    sung: Sequence[Note], end: float, voice: Repertoire
) -> Iterator[tuple[Note, list[str]]]:
    """Yield notes with their phonemes, and one rest for each stretch between them."""

    def rest(like: Note, start: float, stop: float) -> tuple[Note, list[str]]:
        quarters = (stop - start) * like.tempo / 60
        times = (start, stop - start, like.beat, quarters, like.tempo)
        return Note(None, "", *times, like.bar), [voice.rest]

    done = min(0.0, sung[0].start - _FRAMING_REST)
    for note in sung:
        phonemes = _phonemes(note, voice) or []
        if phonemes != [voice.rest]:
            if note.start > done + 1e-4:
                yield rest(note, done, note.start)
            yield note, phonemes
            done = note.end
    yield rest(sung[-1], done, max(end, done + _FRAMING_REST))


def _take_coda(previous: SungNote, vowel: str) -> list[str]:
    """Remove the consonants after a held vowel, as in "k ae t", to end its last note instead."""
    last = previous.syllables[-1]
    names = [label.phoneme for label in last]
    coda = names[len(names) - names[::-1].index(vowel) :] if vowel in names else []
    del last[len(last) - len(coda) :]
    return coda


def _check_range(
    notes: Sequence[tuple[int, str, int | None]], voice: Repertoire, semitones: int, path: Path
) -> list[Problem]:
    """Warn or raise for the (pitch, place, line) that is furthest outside the voice's range."""

    def excess(pitch: int) -> int:
        return max(voice.lowest - pitch, pitch - voice.highest)

    pitch, place, line = max(notes, key=lambda note: excess(note[0]))
    if excess(pitch) <= _NEAR:
        return []
    name = f"{note_name(pitch)} once transposed" if semitones else note_name(pitch)
    trained = f"from {note_name(voice.lowest)} to {note_name(voice.highest)}"
    cause = f"{place} has {name}, and this voice was trained {trained}"
    ends = (min(notes, key=lambda note: note[0])[0], max(notes, key=lambda note: note[0])[0])
    shifts = sorted(range(-120, 121, 12), key=lambda shift: abs(shift + semitones))
    best = min(shifts, key=lambda shift: max(_NEAR, *(excess(end + shift) for end in ends)))
    helps = best and all(excess(end + best) <= _FAR for end in ends)
    remedy = f"Set transpose={semitones + best}" if helps else "Correct that note"
    if excess(pitch) > _FAR:
        raise BadFile(path, cause, remedy, line)
    cause += ", so it may sound strained"
    return [Problem(path, cause, remedy if helps else "It is sung", line)]


def _raise_if_any(problems: Iterable[Problem]) -> None:
    lines = list(dict.fromkeys(map(str, problems)))
    if len(lines) > _LISTED:
        lines[_LISTED:] = [f"And {len(lines) - _LISTED} more."]
    if lines:
        raise UsageError("\n".join(lines))
