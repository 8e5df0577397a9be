"""DiffSinger's transcriptions.csv, with a row for each recording, and its .ds files."""

import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from ampkit import limits
from ampkit.errors import BadFile, Problem
from ampkit.io import ALL_CODE_PAGES, TITLE_LINES, content_lines, read_text
from ampkit.singing.align.groups import Group, group_by_time, groups_from
from ampkit.singing.labels import TICKS_PER_SECOND, Label
from ampkit.singing.score.melody import Note
from ampkit.singing.transcripts.transcript import (
    DELIMITERS,
    Columns,
    Row,
    Transcript,
    notes_in_turn,
    split_cells,
)

SIGNATURE = rb"ph_seq"

_REQUIRED = ("name", "ph_seq", "ph_dur")
# Notes that are copied from a score may last this much more or less than their phonemes.
_SLACK_SHARE, _SLACK_SECONDS = 0.2, 0.5


def read_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    text = read_text(path, encoding, ALL_CODE_PAGES, limits.LIST_BYTES)
    lines = content_lines(text, keep="\t")
    header, delimiter = _read_header(path, lines)
    for number, line in lines:
        cells = split_cells(line, delimiter)
        columns = Columns(path, number, dict(zip(header, cells, strict=False)))
        # Files that were joined end to end repeat their header.
        if any(cells) and columns.cells.get("ph_seq") != "ph_seq":
            read = functools.partial(_transcript, columns, extra=any(cells[len(header) :]))
            yield Row(columns.cells.get("name", ""), number, read)


def read_ds(path: Path, encoding: str | None) -> Transcript:
    """Read the JSON file that has the columns of one row."""
    try:
        stored = json.loads(read_text(path, encoding, ALL_CODE_PAGES))
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", None)
        raise BadFile(path, "is not valid JSON", "Export it again", line) from error
    segments = stored if isinstance(stored, list) else [stored]
    if len(segments) != 1 or not isinstance(segments[0], dict):
        cause = f"holds {len(segments)} items, and not the one segment of a recording"
        raise BadFile(path, cause, "Give each segment a .ds file and audio of its own")
    cells = {key: value for key, value in segments[0].items() if isinstance(value, str)}
    return _transcript(Columns(path, 1, cells), extra=False)


def _read_header(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[list[str], str]:
    """Take `lines` up to the header. Return the columns' names, and what separates them."""
    for number, line in itertools.islice(lines, TITLE_LINES):
        delimiter = max(DELIMITERS, key=line.count)
        header = [cell.lower() for cell in split_cells(line, delimiter)]
        if "ph_seq" not in header:
            continue
        missing = [column for column in _REQUIRED if column not in header]
        if missing:
            remedy = "Each row needs a name, phonemes, and their durations from an aligner"
            raise BadFile(path, f"has no {missing[0]} column", remedy, number)
        return header, delimiter
    remedy = f"Start it with the line {','.join(_REQUIRED)}. For speech, set recipe=tacotron2"
    raise BadFile(path, "has no header with DiffSinger's columns", remedy)


def _transcript(row: Columns, *, extra: bool) -> Transcript:
    if extra:
        raise row.error("has more cells than the header", "Quote any cell that holds a comma")
    labels, pitches = row.labels("ph_seq", "ph_dur"), row.pitches("note_seq")
    if not any(pitches):
        return Transcript(labels)
    notes = notes_in_turn(pitches, row.durations("note_dur", "note_seq"))
    remarks = []
    if any(sign in row.cells["note_seq"] for sign in "+-"):
        remarks.append("Cents are rounded to the nearest note. The sung pitch comes from the audio")
    if set(row.words("note_glide")) - {"none"}:
        remarks.append("note_glide is not an input. Glides are learned from the audio")
    groups, problems = _groups(row, labels, notes), []
    written, sung = notes[-1].end, labels[-1].end / TICKS_PER_SECOND
    if not math.isclose(written, sung, rel_tol=_SLACK_SHARE, abs_tol=_SLACK_SECONDS):
        cause = f"has {written:.2f} s in note_dur, but {sung:.2f} s in ph_dur"
        remedy = "The notes' lengths are used as they are. Give both in seconds"
        problems.append(Problem(row.path, cause, remedy, row.line))
    return Transcript(labels, notes, groups, problems=problems, remarks=remarks)


def _groups(row: Columns, labels: Sequence[Label], notes: Sequence[Note]) -> list[Group]:
    """Pair ph_num's runs of phonemes with the notes that are not slurs, or else go by time."""
    sizes = row.numbers("ph_num")
    if not sizes:
        return group_by_time(labels, notes)
    if not all(size >= 1 and size.is_integer() for size in sizes):
        raise row.error("has an item in ph_num that is not a count of phonemes")
    if sum(sizes) != len(labels):
        raise row.error(
            f"counts {sum(sizes):.0f} phonemes in ph_num, but has {len(labels)} in ph_seq"
        )
    openers = list(itertools.accumulate(map(int, sizes[:-1]), initial=0))
    if not row.words("note_slur"):
        return group_by_time(labels, notes, openers=openers)
    slurs = row.numbers("note_slur", "note_seq")
    heads = [index for index, slur in enumerate(slurs) if index == 0 or not slur]
    if len(heads) != len(sizes):
        raise row.error(
            f"has {len(sizes)} items in ph_num, but {len(heads)} notes that are not slurs"
        )
    return groups_from(list(zip(openers, heads, strict=True)), len(labels), len(notes))
