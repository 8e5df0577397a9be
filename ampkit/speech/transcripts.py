"""Transcript lists: one clip a line, in columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal

from ampkit.errors import BadFile, Problem
from ampkit.files import TRANSCRIPT_ENCODINGS, content_lines, read_text

Format = Literal["ljspeech", "path_text", "path_speaker_text", "coqui", "kaldi"]

_HEADINGS = {
    "audio": {"audio_file", "audio", "file", "file_name", "filename", "id", "path", "wav"},
    "text": {"text", "transcript", "transcription", "sentence"},
    "normalized": {"normalized", "normalized_text", "normalized_transcription"},
    "speaker": {"speaker_name", "speaker", "speaker_id"},
}
_LAYOUTS = {
    ("ljspeech", 2): ("audio", "text"),
    ("ljspeech", 3): ("audio", "text", "normalized"),
    ("path_text", 2): ("audio", "text"),
    ("path_speaker_text", 3): ("audio", "speaker", "text"),
}
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_LOOKS_LIKE_PATH = re.compile(r"[/\\]|\.(wav|flac|mp3|ogg|aiff?)$", re.IGNORECASE)
_SAMPLED_ROWS = 200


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


def read_lines(path: Path, encoding: str | None) -> list[tuple[int, str]]:
    return list(content_lines(read_text(path, encoding, TRANSCRIPT_ENCODINGS)))


def read_transcript(path: Path, chosen: Format | None, encoding: str | None) -> Transcript:
    """Read a list in the `chosen` format, or else in the one that it appears to have."""
    lines = read_lines(path, encoding)
    bar = max("|\t", key=lambda mark: sum(mark in line for _, line in lines))
    rows = [(number, _fields(line, bar)) for number, line in lines]
    widths = Counter(len(fields) for _, fields in rows if len(fields) > 1)
    if not widths:
        cause = "has no line with columns" if rows else "is empty"
        raise BadFile(path, cause, "Write one clip a line, as id|text")
    # The narrower of two equally common widths: a stray bar is likelier than a lost column.
    width = min(widths, key=lambda count: (-widths[count], count))
    first = next(index for index, (_, fields) in enumerate(rows) if len(fields) > 1)
    header = _header(rows[first][1])
    if header:
        rows = rows[first + 1 :]
    if chosen == "coqui" or (header and not chosen):
        if not header:
            raise BadFile(path, "has no header", "Begin it with audio_file|text", rows[first][0])
        kind, columns = "coqui", header
    else:
        kind = chosen or _detect([fields for _, fields in rows if len(fields) == width])
        columns = _layout(path, kind, width, widths)
    entries, problems = [], {}
    for number, fields in rows:
        if len(fields) == len(columns):
            row = dict(zip(columns, fields, strict=True))
            text = row.get("normalized") or row["text"]
            entries.append(Entry(row["audio"], text, row.get("speaker") or None, path, number))
        else:
            cause = f"has {len(fields)} columns, where {'|'.join(columns)} has {len(columns)}"
            remedy = "Remove the stray |" if len(fields) > len(columns) else "Complete the line"
            problems[f"{fields[0][:40]} (line {number})"] = Problem(path, cause, remedy, number)
    return Transcript(f"{kind} ({'|'.join(columns)})", entries, problems)


def _fields(line: str, bar: str) -> list[str]:
    # Not the csv module: LJSpeech's own quotes are unbalanced, and would swallow whole lines.
    fields = (field.strip() for field in line.split(bar))
    return [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(x)) else x for x in fields]


def _header(fields: Sequence[str]) -> tuple[str, ...]:
    """Return the role of each column, or nothing if this row is no header."""
    roles = {heading: role for role, headings in _HEADINGS.items() for heading in headings}
    names = [field.lower().replace(" ", "_") for field in fields]
    columns = tuple(roles.get(name, name) for name in names)
    return columns if {"audio", "text"} <= set(columns) else ()


def _layout(path: Path, kind: str, width: int, widths: Counter[int]) -> tuple[str, ...]:
    fitting = [(widths[n], columns) for (name, n), columns in _LAYOUTS.items() if name == kind]
    count, columns = max(fitting, key=lambda fit: (fit[0], -len(fit[1])))
    if not count or width > max(n for _, n in _LAYOUTS):
        cause = f"has {width} columns, which is not the {kind} format"
        remedy = "Set data.format, or name the columns in a header, as audio_file|text|speaker_name"
        raise BadFile(path, cause, remedy)
    return columns


def _detect(rows: Sequence[Sequence[str]]) -> Format:
    rows = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    if rows and len(rows[0]) == 3 and _names_speakers(rows):
        return "path_speaker_text"
    paths = sum(bool(_LOOKS_LIKE_PATH.search(row[0])) for row in rows)
    return "path_text" if 2 * paths > len(rows) and len(rows[0]) == 2 else "ljspeech"


def _names_speakers(rows: Sequence[Sequence[str]]) -> bool:
    """Tell whether the middle of three columns is a speaker, rather than the text as written."""
    alike = sum(
        not last or SequenceMatcher(None, middle.lower(), last.lower()).ratio() > 0.6
        for _, middle, last in rows
    )
    if 2 * alike >= len(rows):
        return False
    # Unlike its reading, as kanji are unlike kana, a written text is about as long and is unique.
    repeated = 2 * len({middle for _, middle, _ in rows}) <= len(rows)
    return repeated or all(2 * len(middle) < len(last) for _, middle, last in rows)
