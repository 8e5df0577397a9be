"""From a list's lines to its header and its cells, however a spreadsheet has saved them."""

import csv
import itertools
import re
from collections.abc import Sequence

from ampkit.files import TITLE_LINES, unquote

# Where a header has two headings of one role, the earlier here wins.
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
LOOKS_LIKE_PATH = re.compile(r"[/\\]|\.(wav|flac|mp3|ogg|aiff?)$", re.IGNORECASE)


def table(lines: Sequence[tuple[int, str]]) -> tuple[tuple[str, ...], list[tuple[int, list[str]]]]:
    """Return the header, if there is one, and the rows below it with their line numbers."""
    # A tab at the end of a line is an empty cell under a header of tabs, and otherwise a stray.
    whole, lines = lines, [(number, line.strip()) for number, line in lines]
    bar = max("|\t", key=lambda mark: sum(mark in line for _, line in lines))
    lines = _unpadded(lines) if bar == "|" else lines
    header: tuple[str, ...] = ()
    bar = next((mark for mark in ";," if _is_csv(lines, mark, bar)), bar)
    for index, mark in itertools.product(range(min(len(lines), TITLE_LINES)), "|\t,;"):
        source = whole if mark == "\t" else lines
        is_row = mark != bar and bar in lines[index][1]  # Whatever words its text has.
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


def is_title(fields: Sequence[str]) -> bool:
    """A spreadsheet pads a title with empty cells, and may begin with `sep=|`."""
    worded = (" " in fields[0] or fields[0] == "sep=") and not LOOKS_LIKE_PATH.search(fields[0])
    return len(fields) == 1 or (worded and not any(fields[1:]))


def _unpadded(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Undo a spreadsheet, which splits `id|text` at its commas and saves rows of one width."""
    for mark in ",;":
        if any(line.endswith(mark) and "|" in line for _, line in lines):
            rows = [next(csv.reader([line], delimiter=mark)) for _, line in lines]
            if len(rows) > 1 and len(set(map(len, rows))) == 1:
                return [
                    (n, mark.join(x).rstrip(mark)) for (n, _), x in zip(lines, rows, strict=True)
                ]
    return lines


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
        return [
            field.strip()
            for field in next(csv.reader([line], delimiter=bar, skipinitialspace=True))
        ]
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
