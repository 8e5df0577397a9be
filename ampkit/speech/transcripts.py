"""Transcript lists: one clip a line, in columns."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal

from ampkit import limits
from ampkit.errors import BadFile, Problem
from ampkit.files import ALL_CODE_PAGES, TITLE_LINES, content_lines, read_text, unquote

log = logging.getLogger(__name__)

Format = Literal[
    "ljspeech", "path_text", "path_speaker_text", "path_text_speaker", "coqui", "kaldi"
]

# Where a header has two headings of one role, the earlier here wins.
_HEADINGS = {
    "audio": (
        *("audio_file", "audio_path", "audio_filepath", "audio"),
        *("wav_file", "wav_filename", "wav_path", "wav"),
        *("file_name", "filename", "file_path", "filepath", "file", "path", "id"),
    ),
    "text": ("text", "transcript", "transcription", "sentence"),
    "normalized": ("normalized", "normalized_text", "normalized_transcription"),
    "speaker": ("speaker_name", "speaker", "speaker_id"),
}
_LAYOUTS = {
    ("ljspeech", 2): ("audio", "text"),
    ("ljspeech", 3): ("audio", "text", "normalized"),
    ("path_text", 2): ("audio", "text"),
    ("path_speaker_text", 3): ("audio", "speaker", "text"),
    ("path_text_speaker", 3): ("audio", "text", "speaker"),
}
_LOOKS_LIKE_PATH = re.compile(r"[/\\]|\.(wav|flac|mp3|ogg|aiff?)$", re.IGNORECASE)
_SAMPLED_ROWS = 200
_COMPARED_CHARACTERS = 200


@dataclass(frozen=True)
class Entry:
    """A clip as its list gives it."""

    audio: str  # An id or a path.
    text: str
    speaker: str | None
    file: Path
    line: int
    name: str | None = None  # If the list names it apart from its audio.
    span: tuple[float, float | None] | None = None  # In seconds, if it is only part of its audio.


@dataclass(frozen=True)
class Transcript:
    description: str  # Of the format, for the user.
    entries: list[Entry]
    problems: dict[str, Problem]  # Rows that cannot be used, by name.


def read_lines(path: Path, encoding: str | None, keep: str = "") -> list[tuple[int, str]]:
    return list(content_lines(read_text(path, encoding, ALL_CODE_PAGES, limits.LIST_BYTES), keep))


def read_transcript(path: Path, chosen: Format | None, encoding: str | None) -> Transcript:
    """Read a list in the `chosen` format, or else in the one that it appears to have."""
    header, rows = _table(read_lines(path, encoding, keep="\t"))
    widths = Counter(len(fields) for _, fields in rows if len(fields) > 1)
    if not widths:
        cause = "has no line with columns" if rows else "lists no clips"
        raise BadFile(path, cause, "Write one clip a line, as id|text")
    # The narrower of two equally common widths: a stray bar is likelier than a lost column.
    width = min(widths, key=lambda count: (-widths[count], count))
    if chosen == "coqui" or (header and not chosen):
        if not header:
            raise BadFile(path, "has no header", "Begin it with audio_file|text", rows[0][0])
        kind, columns = "coqui", header
    else:
        kind = chosen or _detect([fields for _, fields in rows if len(fields) == width])
        columns = _layout(path, kind, width, widths)
    entries, problems = [], {}
    while not header and len(rows) > 1 and rows[0][0] <= TITLE_LINES and _is_title(rows[0][1]):
        log.info("%s:%d: has no text column, and is taken for a title.", path, rows.pop(0)[0])
    for number, fields in rows:
        absent, extra = columns[len(fields) :], fields[len(columns) :]
        if {"normalized", "ignored"}.issuperset(absent) and not (
            extra and (any(extra) or not header)
        ):
            row = dict(zip(columns, fields, strict=False))
            text = row.get("normalized") or row["text"]
            entries.append(Entry(row["audio"], text, row.get("speaker") or None, path, number))
        else:
            cause = f"has {len(fields)} columns, where {'|'.join(columns)} has {len(columns)}"
            remedy = "Remove the stray |" if len(fields) > len(columns) else "Complete the line"
            problems[f"{fields[0][:40]} (line {number})"] = Problem(path, cause, remedy, number)
    return Transcript(f"{kind} ({'|'.join(columns)})", entries, problems)


def _table(lines: Sequence[tuple[int, str]]) -> tuple[tuple[str, ...], list[tuple[int, list[str]]]]:
    """Return the header, if there is one, and the rows below it with their line numbers."""
    # A tab at the end of a line is an empty cell under a header of tabs, and otherwise a stray.
    whole, lines = lines, [(number, line.strip()) for number, line in lines]
    bar = max("|\t", key=lambda mark: sum(mark in line for _, line in lines))
    header: tuple[str, ...] = ()
    bar = next((mark for mark in ";," if _is_csv(lines, mark, bar)), bar)
    for index, mark in itertools.product(range(min(len(lines), TITLE_LINES)), "|\t,;"):
        source, is_row = whole if mark == "\t" else lines, mark != bar and bar in lines[index][1]
        if not is_row and (header := _header(_fields(source[index][1], mark))):
            bar, lines = mark, source[index + 1 :]
            break
    rows = [
        (number, fields)
        for number, line in _whole_cells(lines, bar)
        if any(fields := _fields(line, bar))
    ]
    if not header and all(len(fields) > 2 and not fields[-1] for _, fields in rows):
        rows = [(number, fields[:-1]) for number, fields in rows]  # A bar ends every line.
    return header, rows


def _is_title(fields: Sequence[str]) -> bool:
    """A spreadsheet pads a title with empty cells, and may begin with `sep=|`."""
    worded = (" " in fields[0] or fields[0] == "sep=") and not _LOOKS_LIKE_PATH.search(fields[0])
    return len(fields) == 1 or (worded and not any(fields[1:]))


def _whole_cells(lines: Sequence[tuple[int, str]], bar: str) -> list[tuple[int, str]]:
    """Join the halves of a quoted cell that has a line break in it."""
    joined: list[tuple[int, str]] = []
    for number, line in lines:
        last, first = joined[-1][1].rpartition(bar)[2] if joined else "", line.partition(bar)[0]
        if last.startswith('"') and first.endswith('"') and last.count('"') * first.count('"') % 2:
            number, line = joined[-1][0], f"{joined.pop()[1]} {line}"
        joined.append((number, line))
    return joined


def _is_csv(lines: Sequence[tuple[int, str]], mark: str, bar: str) -> bool:
    """Speech is full of commas. With no header, they divide columns only if all lines agree."""
    if any(bar in line for _, line in lines):
        return False
    rows = [next(csv.reader([line], delimiter=mark)) for _, line in lines]
    rows = list(itertools.dropwhile(lambda row: len(row) == 1, rows))
    spaced = any(field.startswith(" ") for row in rows for field in row)
    return len(set(map(len, rows))) == 1 and not spaced


def _fields(line: str, bar: str) -> list[str]:
    if bar in ",;":
        return [field.strip() for field in next(csv.reader([line], delimiter=bar))]
    # Not the csv module: LJSpeech's own quotes are unbalanced, and would swallow whole columns.
    return [unquote(field.strip()) for field in unquote(line).split(bar)]


def _header(fields: Sequence[str]) -> tuple[str, ...]:
    """Return the role of each column, or nothing if this row is no header."""
    names = [field.lower().replace(" ", "_") for field in fields]
    found = {role: next(filter(names.__contains__, x), None) for role, x in _HEADINGS.items()}
    roles = {heading: role for role, heading in found.items()}
    return (
        tuple(roles.get(name, "ignored") for name in names)
        if found["audio"] and found["text"]
        else ()
    )


def _layout(path: Path, kind: str, width: int, widths: Counter[int]) -> tuple[str, ...]:
    fitting = [(widths[n], columns) for (name, n), columns in _LAYOUTS.items() if name == kind]
    count, columns = max(fitting, key=lambda fit: (fit[0], -len(fit[1])))
    if width > max(n for _, n in _LAYOUTS):
        remedy = "Name them in a first line, such as audio_file|speaker_name|other|text"
        raise BadFile(path, f"has {width} columns", remedy)
    if not count:
        cause = f"has {width} columns, which is not the {kind} format"
        raise BadFile(path, cause, "Set data.format to another, or leave it out")
    return columns


def _detect(rows: Sequence[Sequence[str]]) -> Format:
    rows = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    if rows and len(rows[0]) == 3:
        _, middle, last = zip(*rows, strict=True)
        if _are_speakers(middle, last):
            return "path_speaker_text"
        if _are_speakers(last, middle):
            return "path_text_speaker"
    paths = sum(bool(_LOOKS_LIKE_PATH.search(row[0])) for row in rows)
    return "path_text" if 2 * paths > len(rows) and len(rows[0]) == 2 else "ljspeech"


def _are_speakers(column: Sequence[str], texts: Sequence[str]) -> bool:
    """Tell whether a column names speakers, rather than giving `texts` in another form."""
    pairs = list(zip(column, texts, strict=True))
    starts = ([x[:_COMPARED_CHARACTERS].lower() for x in pair] for pair in pairs)
    alike = sum(
        not (one and text) or SequenceMatcher(None, one, text).ratio() > 0.6 for one, text in starts
    )
    if 2 * alike >= len(pairs) or len(set(column)) > len(set(texts)):
        return False
    # Kanji are unlike their reading in kana too, but they are about as long, and do not repeat.
    repeated = 2 * len(set(column)) <= len(pairs)
    return repeated or all(2 * len(one) < len(text) for one, text in pairs)
