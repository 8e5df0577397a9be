"""Parsing transcript lists (one clip a line, in columns) and Kaldi data folders."""

import csv
import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal, NamedTuple

from ampkit import limits
from ampkit.errors import BadFile, Problem
from ampkit.io import ALL_CODE_PAGES, TITLE_LINES, content_lines, read_text, unquote

log = logging.getLogger(__name__)

Format = Literal[
    "ljspeech", "path_text", "path_speaker_text", "path_text_speaker", "coqui", "kaldi"
]
_Lines = list[tuple[int, str]]  # Each line with its number.

# The column names for each role. If a header has two for one role, the first listed here wins.
_HEADINGS = {
    "audio": (
        *("audio_file", "audio_path", "audio_filepath", "audio"),
        *("wav_file", "wav_filename", "wav_path", "wav"),
        *("file_name", "filename", "file_path", "filepath", "file", "path", "id", "name"),
        *("ファイル名", "ファイル"),
    ),
    "text": ("text", "transcript", "transcription", "sentence", "テキスト"),
    "normalized": ("normalized", "normalized_text", "normalized_transcription"),
    "speaker": ("speaker_name", "speaker", "speaker_id"),
}
_LOOKS_LIKE_PATH = re.compile(r"[/\\]|\.(wav|flac|mp3|ogg|aiff?)$", re.IGNORECASE)

_LAYOUTS = {
    ("ljspeech", 2): ("audio", "text"),
    ("ljspeech", 3): ("audio", "text", "normalized"),
    ("path_text", 2): ("audio", "text"),
    ("path_speaker_text", 3): ("audio", "speaker", "text"),
    ("path_text_speaker", 3): ("audio", "text", "speaker"),
}
_DECIMAL = re.compile(r"\d+[.,]\d+")
# The layouts of a list with durations, by the index of the duration column.
_WITH_SECONDS = {1: ("audio", "ignored", "text"), 2: ("audio", "text", "ignored")}
_SAMPLED_ROWS = 200
_COMPARED_CHARACTERS = 200

# wav.scp values that are not paths: a pipe, standard input, or an offset into an archive.
_NOT_A_FILE = re.compile(r"^\||\|$|^-$|\.ark:\d+$")


@dataclass(frozen=True)
class Entry:
    """One row of a transcript list, before its audio file has been looked up."""

    audio: str  # An id or a path.
    text: str
    speaker: str | None
    file: Path
    line: int
    name: str | None = None  # Kaldi's utterance id. Other clips are named after their audio.
    span: tuple[float, float | None] | None = None  # A Kaldi segment's start and end, in seconds.


@dataclass(frozen=True)
class Transcript:
    """The parsed rows of one transcript list or Kaldi data folder."""

    description: str  # The format and its columns, for the log.
    entries: list[Entry]
    problems: dict[str, Problem]  # Rows that cannot be used, by name.


def read_transcript(path: Path, chosen: Format | None, encoding: str | None) -> Transcript:
    """Read a list in the `chosen` format, or detect the format if that is None."""
    header, rows = _parse_table(_read_lines(path, encoding, keep="\t"))
    widths = Counter(len(fields) for _, fields in rows if len(fields) > 1)
    if not widths:
        cause = "has no line with columns" if rows else "lists no clips"
        raise BadFile(path, cause, "Write one clip a line, as id|text")
    # Use the most common column count. In a tie use the smaller: a stray | is likelier than a lost
    # one.
    width = min(widths, key=lambda count: (-widths[count], count))
    seconds_column = _seconds_column(rows) if width == 3 else None
    if chosen == "coqui" or (header and not chosen):
        if not header:
            raise BadFile(path, "has no header", "Begin it with audio_file|text", rows[0][0])
        kind, columns = "coqui", header
    elif not chosen and seconds_column:
        kind, columns = "path_text", _WITH_SECONDS[seconds_column]
    else:
        kind = chosen or _detect([fields for _, fields in rows if len(fields) == width])
        columns = _layout(path, kind, width, widths)
    entries, problems = [], {}
    while not header and len(rows) > 1 and rows[0][0] <= TITLE_LINES and _is_title(rows[0][1]):
        number, _ = rows.pop(0)
        log.info("%s:%d: has no text column, and is taken for a title.", path, number)
    for number, fields in rows:
        absent, extra = columns[len(fields) :], fields[len(columns) :]
        # Under a header, allow extra empty cells, which spreadsheets add as padding.
        too_wide = any(extra) if header else bool(extra)
        if {"normalized", "ignored"}.issuperset(absent) and not too_wide:
            row = dict(zip(columns, fields, strict=False))
            text = row.get("normalized") or row["text"]
            entries.append(Entry(row["audio"], text, row.get("speaker") or None, path, number))
        else:
            cause = f"has {len(fields)} columns, where {'|'.join(columns)} has {len(columns)}"
            remedy = "Remove the stray |" if len(fields) > len(columns) else "Complete the line"
            problems[f"{fields[0][:40]} (line {number})"] = Problem(path, cause, remedy, number)
    return Transcript(f"{kind} ({'|'.join(columns)})", entries, problems)


def read_kaldi(folder: Path, encoding: str | None) -> Transcript:
    """Read wav.scp and text, and also utt2spk and segments if they are present."""
    problems: dict[str, Problem] = {}
    present = {path.name.lower(): path for path in folder.iterdir()}

    def table(name: str, *, optional: bool = False) -> dict[str, _Row]:
        path, rows = present.get(name, folder / name), dict[str, _Row]()
        for line, text in [] if optional and not path.exists() else _read_lines(path, encoding):
            key, *rest = text.split(maxsplit=1)
            if key in rows:
                cause = f"repeats the {key} of line {rows[key].line}"
                problems[f"{key} ({name}:{line})"] = Problem(path, cause, "Remove one", line)
            rows.setdefault(key, _Row(unquote("".join(rest)), line))
        return rows

    audio, texts = table("wav.scp"), table("text")
    speakers, segments = table("utt2spk", optional=True), table("segments", optional=True)
    # When speakers are unknown, Kaldi's convention is to use each utterance's id as its speaker.
    named = any(row.value != name for name, row in speakers.items())
    entries = []
    for name, row in texts.items():
        try:
            recording, span = name, None
            if segments:
                recording, span = _segment(folder, name, segments, row.line)
            path = _audio(folder, recording, audio, row.line)
            speaker = _look_up(folder, "utt2spk", name, speakers, row.line).value if named else None
        except BadFile as error:
            problems[name] = error.problem
        else:
            entries.append(Entry(path, row.value, speaker, folder / "text", row.line, name, span))
    listed, source = (segments, "segments") if segments else (audio, "wav.scp")
    for name in listed.keys() - texts.keys():
        cause = f"{name} has no line in `text`"
        problems[name] = Problem(folder / source, cause, "Add one", listed[name].line)
    return Transcript("kaldi", entries, problems)


def _read_lines(path: Path, encoding: str | None, keep: str = "") -> _Lines:
    return list(content_lines(read_text(path, encoding, ALL_CODE_PAGES, limits.LIST_BYTES), keep))


def _parse_table(lines: _Lines) -> tuple[tuple[str, ...], list[tuple[int, list[str]]]]:
    """Return the header, if there is one, and the rows below it with their line numbers."""
    # Keep the unstripped lines: under a tab-separated header, a trailing tab is an empty cell.
    whole, lines = lines, [(number, line.strip()) for number, line in lines]
    separator = max("|\t", key=lambda mark: sum(mark in line for _, line in lines))
    lines = _undo_spreadsheet(lines) if separator == "|" else lines
    header: tuple[str, ...] = ()
    separator = next((mark for mark in ";," if _is_csv(lines, mark, separator)), separator)
    for index, mark in itertools.product(range(min(len(lines), TITLE_LINES)), "|\t,;"):
        source = whole if mark == "\t" else lines
        # A line with the separator is data, even if its text has words such as "file, text".
        is_row = mark != separator and separator in lines[index][1]
        header = () if is_row else _header(_fields(source[index][1], mark))
        if header:
            separator, lines = mark, source[index + 1 :]
            break
    lines = _join_broken_cells(lines, separator)
    rows = [(number, _fields(line, separator)) for number, line in lines]
    rows = [(number, fields) for number, fields in rows if any(fields)]
    if not header and all(len(fields) > 2 and not fields[-1] for _, fields in rows):
        rows = [(number, fields[:-1]) for number, fields in rows]  # Drop a trailing separator.
    return header, rows


def _is_title(fields: Sequence[str]) -> bool:
    """Tell whether a row is a title or `sep=|`. A spreadsheet pads these with empty cells."""
    worded = (" " in fields[0] or fields[0] == "sep=") and not _LOOKS_LIKE_PATH.search(fields[0])
    return len(fields) == 1 or (worded and not any(fields[1:]))


def _undo_spreadsheet(lines: _Lines) -> _Lines:
    """Rejoin `id|text` lines that a spreadsheet split at their commas and padded to one width."""
    for mark in ",;":
        if any(line.endswith(mark) and "|" in line for _, line in lines):
            rows = [next(csv.reader([line], delimiter=mark)) for _, line in lines]
            if len(rows) > 1 and len(set(map(len, rows))) == 1:
                pairs = zip(lines, rows, strict=True)
                return [(number, mark.join(row).rstrip(mark)) for (number, _), row in pairs]
    return lines


def _join_broken_cells(lines: _Lines, separator: str) -> _Lines:
    """Join the halves of a quoted cell that has a line break in it."""
    joined: list[tuple[int, str]] = []
    for number, line in lines:
        last = joined[-1][1].rpartition(separator)[2] if joined else ""
        first = line.partition(separator)[0]
        if last.startswith('"') and first.endswith('"') and last.count('"') * first.count('"') % 2:
            number, line = joined[-1][0], f"{joined.pop()[1]} {line}"
        joined.append((number, line))
    return joined


def _is_csv(lines: _Lines, mark: str, separator: str) -> bool:
    """Tell whether `mark` separates columns. Texts have commas too, so all lines must agree."""
    if any(separator in line for _, line in lines):
        return False
    rows = [next(csv.reader([line], delimiter=mark)) for _, line in lines]
    rows = list(itertools.dropwhile(lambda row: len(row) == 1, rows))
    spaced = any(field.startswith(" ") for row in rows for field in row)
    return len(set(map(len, rows))) == 1 and not spaced


def _fields(line: str, separator: str) -> list[str]:
    if separator in ",;":
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        return [field.strip() for field in fields]
    # Split without the csv module, which would merge columns at LJSpeech's unbalanced quotes.
    return [unquote(field.strip()) for field in unquote(line).split(separator)]


def _header(fields: Sequence[str]) -> tuple[str, ...]:
    """Return the role of each column, or () if this row is not a header."""
    names = [field.lower().replace(" ", "_") for field in fields]
    found = {role: next(filter(names.__contains__, x), None) for role, x in _HEADINGS.items()}
    if not (found["audio"] and found["text"]):
        return ()
    roles = {heading: role for role, heading in found.items()}
    return tuple(roles.get(name, "ignored") for name in names)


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
    """Return the index of a column of durations, if a three-column list has one."""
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
    paths = sum(bool(_LOOKS_LIKE_PATH.search(row[0])) for row in rows)
    return "path_text" if 2 * paths > len(rows) and len(rows[0]) == 2 else "ljspeech"


def _are_speakers(column: Sequence[str], texts: Sequence[str]) -> bool:
    """Tell whether a column names speakers, and is not a normalised copy of `texts`."""
    pairs = list(zip(column, texts, strict=True))
    starts = ([x[:_COMPARED_CHARACTERS].lower() for x in pair] for pair in pairs)
    alike = sum(
        not (one and text) or SequenceMatcher(None, one, text).ratio() > 0.6 for one, text in starts
    )
    if 2 * alike >= len(pairs) or len(set(column)) > len(set(texts)):
        return False
    # Differing from the texts is not enough, since a kana reading differs from its kanji too.
    # Speaker names must also repeat, or be much shorter than the texts.
    repeated = 2 * len(set(column)) <= len(pairs)
    return repeated or 2 * sum(2 * len(one) < len(text) for one, text in pairs) > len(pairs)


class _Row(NamedTuple):
    value: str
    line: int


def _look_up(folder: Path, file: str, key: str, rows: dict[str, _Row], line: int) -> _Row:
    if key not in rows or not rows[key].value:
        raise BadFile(folder / "text", f"{key} has no line in {file}", "Add one", line)
    return rows[key]


def _audio(folder: Path, recording: str, audio: dict[str, _Row], line: int) -> str:
    row = _look_up(folder, "wav.scp", recording, audio, line)
    if _NOT_A_FILE.search(row.value):
        cause = "gives a shell command or an archive for its audio, and ampkit runs no commands"
        raise BadFile(folder / "wav.scp", cause, "Give the path of an audio file", row.line)
    return row.value


def _segment(
    folder: Path, name: str, segments: dict[str, _Row], line: int
) -> tuple[str, tuple[float, float | None]]:
    row = _look_up(folder, "segments", name, segments, line)
    try:
        recording, *times = row.value.split()
        start, end = map(float, times)
    except ValueError:
        start = end = math.nan
    if not (0 <= start < math.inf and (start < end < math.inf or end == -1)):
        remedy = "Write utterance, recording, start and end, in seconds"
        raise BadFile(folder / "segments", "is not a span of a recording", remedy, row.line)
    return recording, (start, None if end == -1 else end)
