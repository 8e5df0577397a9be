"""Transcript lists: one clip a line, in columns."""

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
from ampkit.files import ALL_CODE_PAGES, TITLE_LINES, content_lines, read_text
from ampkit.speech.columns import LOOKS_LIKE_PATH, is_title, table

log = logging.getLogger(__name__)

Format = Literal[
    "ljspeech", "path_text", "path_speaker_text", "path_text_speaker", "coqui", "kaldi"
]

_LAYOUTS = {
    ("ljspeech", 2): ("audio", "text"),
    ("ljspeech", 3): ("audio", "text", "normalized"),
    ("path_text", 2): ("audio", "text"),
    ("path_speaker_text", 3): ("audio", "speaker", "text"),
    ("path_text_speaker", 3): ("audio", "text", "speaker"),
}
_DECIMAL = re.compile(r"\d+[.,]\d+")
_WITH_SECONDS = {1: ("audio", "ignored", "text"), 2: ("audio", "text", "ignored")}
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
    header, rows = table(read_lines(path, encoding, keep="\t"))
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
    elif not chosen and width == 3 and (place := _seconds_column(rows)):
        kind, columns = "path_text", _WITH_SECONDS[place]
    else:
        kind = chosen or _detect([fields for _, fields in rows if len(fields) == width])
        columns = _layout(path, kind, width, widths)
    entries, problems = [], {}
    while not header and len(rows) > 1 and rows[0][0] <= TITLE_LINES and is_title(rows[0][1]):
        number, _ = rows.pop(0)
        log.info("%s:%d: has no text column, and is taken for a title.", path, number)
    for number, fields in rows:
        absent, extra = columns[len(fields) :], fields[len(columns) :]
        too_wide = any(extra) if header else bool(extra)  # A spreadsheet pads with empty cells.
        if {"normalized", "ignored"}.issuperset(absent) and not too_wide:
            row = dict(zip(columns, fields, strict=False))
            text = row.get("normalized") or row["text"]
            entries.append(Entry(row["audio"], text, row.get("speaker") or None, path, number))
        else:
            cause = f"has {len(fields)} columns, where {'|'.join(columns)} has {len(columns)}"
            remedy = "Remove the stray |" if len(fields) > len(columns) else "Complete the line"
            problems[f"{fields[0][:40]} (line {number})"] = Problem(path, cause, remedy, number)
    return Transcript(f"{kind} ({'|'.join(columns)})", entries, problems)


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


def _seconds_column(rows: Sequence[tuple[int, Sequence[str]]]) -> int | None:
    """Find a column of durations, which is neither a text nor a speaker."""
    whole = [fields for _, fields in rows if len(fields) == 3]
    return next((n for n in (1, 2) if all(_DECIMAL.fullmatch(x[n]) for x in whole)), None)


def _detect(rows: Sequence[Sequence[str]]) -> Format:
    rows = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    if rows and len(rows[0]) == 3:
        _, middle, last = zip(*rows, strict=True)
        if _are_speakers(middle, last):
            return "path_speaker_text"
        if _are_speakers(last, middle):
            return "path_text_speaker"
    paths = sum(bool(LOOKS_LIKE_PATH.search(row[0])) for row in rows)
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
    return repeated or 2 * sum(2 * len(one) < len(text) for one, text in pairs) > len(pairs)
