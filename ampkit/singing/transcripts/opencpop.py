"""Opencpop's transcriptions.txt, with a row for each recording and a note for each phoneme."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ampkit import limits
from ampkit.errors import BadFile
from ampkit.io import ALL_CODE_PAGES, TITLE_LINES, content_lines, read_text
from ampkit.singing.align.groups import groups_from
from ampkit.singing.labels import TICKS_PER_SECOND, Label
from ampkit.singing.phonemes import USUAL_BREATHS, USUAL_NOISES, PhonemeClasses
from ampkit.singing.transcripts.transcript import (
    DELIMITERS,
    Columns,
    Row,
    Transcript,
    notes_in_turn,
    split_cells,
    with_lyrics,
)

SIGNATURE = rb'^(?:[^|\n]*+\|){5}[ "]*+\d'  # A row whose sixth column starts with a number.

_COLUMNS = ("name", "text", "phonemes", "notes", "note durations", "phoneme durations", "slurs")
_LAYOUT = f"Write each row as {'|'.join(_COLUMNS)}"
_ROUNDING = 0.004  # Seconds by which a note may differ from the sum of its phonemes.
_SHORTEST_SHARE = 0.55  # A note is sung for at least this share of its written length.


def read_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    text = read_text(path, encoding, ALL_CODE_PAGES, limits.LIST_BYTES)
    rows = [(number, _cells(line)) for number, line in content_lines(text)]
    rows = [(number, cells) for number, cells in rows if any(cells)]
    # A title or a header has no durations.
    titles = itertools.takewhile(lambda row: not _has_numbers(row[1]), rows[:TITLE_LINES])
    rows = rows[len(list(titles)) :]
    if all(len(cells) < len(_COLUMNS) for _, cells in rows):
        cause = f"has no row with Opencpop's {len(_COLUMNS)} columns"
        raise BadFile(path, cause, f"{_LAYOUT}. For speech, set recipe=tacotron2")
    for number, cells in rows:
        yield Row(cells[0], number, functools.partial(_transcript, path, number, cells))


def _cells(line: str) -> list[str]:
    """Split at bars, or at what a spreadsheet has put in their place."""
    line = line.rstrip(",;")
    return split_cells(line, next((mark for mark in DELIMITERS if mark in line), "|"))


def _has_numbers(cells: Sequence[str]) -> bool:
    return any(cell[:1].isdigit() for cell in cells[2:])


def _transcript(path: Path, line: int, cells: list[str]) -> Transcript:
    if len(cells) < len(_COLUMNS):
        raise BadFile(path, f"has {len(cells)} columns, and not {len(_COLUMNS)}", _LAYOUT, line)
    row = Columns(path, line, dict(zip(_COLUMNS, cells, strict=False)))
    labels, pitches = row.labels("phonemes", "phoneme durations"), row.pitches("notes")
    # DiffSinger's older datasets have this layout, with rests in place of notes.
    if not any(pitches):
        return Transcript(labels)
    row.words("notes", "phonemes")
    lengths = row.durations("note durations", "phonemes")
    slurs = row.numbers("slurs", "phonemes")
    # A note is written once for each of its phonemes, so the next one starts where that changes.
    changes = [
        i
        for i in range(1, len(labels))
        if (pitches[i], lengths[i]) != (pitches[i - 1], lengths[i - 1]) or slurs[i] > slurs[i - 1]
    ]
    remarks = ["Columns after the slurs are not used"] if any(cells[len(_COLUMNS) :]) else []
    runs = list(itertools.starmap(range, itertools.pairwise([0, *changes, len(labels)])))

    def divided(classes: PhonemeClasses) -> Transcript:
        firsts = []
        for run in runs:
            seconds = lengths[run.start]
            firsts += _by_sums(labels, run, seconds) or _by_vowels(labels, run, seconds, classes)
        notes = notes_in_turn([pitches[i] for i in firsts], [lengths[i] for i in firsts])
        groups = groups_from([(i, k) for k, i in enumerate(firsts)], len(labels), len(notes))
        return Transcript(labels, with_lyrics(notes, labels, groups), groups, remarks=remarks)

    # Until the corpus's vowels are known, take them to be the phonemes that end notes.
    ends = frozenset(labels[run[-1]].phoneme for run in runs if pitches[run.start])
    return replace(divided(PhonemeClasses(ends - USUAL_BREATHS - USUAL_NOISES)), refine=divided)


def _by_sums(labels: Sequence[Label], run: range, seconds: float) -> list[int] | None:
    """Return each note's first label in a run of equal notes, if their phonemes add up to them."""
    firsts = [run.start]
    for i in run:
        if abs((labels[i].end - labels[firsts[-1]].start) / TICKS_PER_SECOND - seconds) < _ROUNDING:
            firsts.append(i + 1)
    return firsts[:-1] if firsts[-1] == run.stop else None


def _by_vowels(
    labels: Sequence[Label], run: range, seconds: float, classes: PhonemeClasses
) -> list[int]:
    """Divide a run of equal notes that have a score's lengths. Their vowels are a note apart."""
    nuclei = [i for i in run if labels[i].phoneme in classes.vowels]
    syllables = classes.syllables([labels[i].phoneme for i in run], [i - run.start for i in nuclei])
    if len(nuclei) < 2:
        return [run.start]
    # The last note lasts through the next one's consonants.
    after = run.stop
    while after < len(labels) and classes.kind(labels[after].phoneme) in ("consonants", "noises"):
        after += 1
    least = _SHORTEST_SHARE * seconds * TICKS_PER_SECOND
    firsts, beat = [run.start], labels[nuclei[0]].start
    for nucleus, syllable in zip(nuclei[1:], syllables[1:], strict=True):
        start = labels[nucleus].start
        if start - beat >= least and labels[after - 1].end - start >= least:
            firsts.append(run.start + syllable.start)
            beat = start
    return firsts
