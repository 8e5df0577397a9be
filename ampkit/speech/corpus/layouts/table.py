"""Splitting a list into rows and cells, however an editor or a spreadsheet saved it."""

import csv
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ampkit import limits
from ampkit.audio.io import SUFFIXES
from ampkit.errors import BadFile, Problem
from ampkit.io import TITLE_LINES, content_lines, unquote
from ampkit.speech.corpus.layouts.records import Record, describes_clip, roles_of, row_name
from ampkit.speech.corpus.manifest import Source

log = logging.getLogger(__name__)

_Lines = list[tuple[int, str]]  # Each line with its number.
_NEEDED = {"audio", "text", "speaker", "client"}  # A row may end before its other columns.


@dataclass(frozen=True)
class Table:
    """The cells of a list."""

    source: Source
    header: tuple[str, ...]  # The role of each column, or () if the list does not name them.
    rows: list[tuple[int, list[str]]]  # Each row's line number and cells.

    def records(self, columns: Sequence[str]) -> tuple[list[Record], dict[str, Problem]]:
        """Return the rows that fit these roles, and a problem for each that does not."""
        records, problems = [], {}
        for number, cells in self.rows:
            absent, extra = columns[len(cells) :], cells[len(columns) :]
            # Under a header, allow extra empty cells, which spreadsheets add as padding.
            too_wide = any(extra) if self.header else bool(extra)
            if _NEEDED.isdisjoint(absent) and not too_wide:
                records.append(Record(number, dict(zip(columns, cells, strict=False))))
                continue
            cause = f"has {len(cells)} columns, where {'|'.join(columns)} has {len(columns)}"
            remedy = "Remove the stray |" if too_wide else "Complete the line"
            problems[row_name(cells[0], number)] = Problem(self.source.path, cause, remedy, number)
        return records, problems


def read_table(source: Source) -> Table:
    """Split a list, and drop its titles."""
    lines = list(content_lines(source.text, keep="\t"))
    for number, line in lines:
        limit = limits.LINE_CHARACTERS
        limits.check_count(source.path, len(line), limit, "characters in a line", number)
    header, rows = _parse(lines)
    if not any(len(cells) > 1 for _, cells in rows):
        cause = "has no line with columns" if rows else "lists no clips"
        raise BadFile(source.path, cause, "Write one clip a line, as id|text")
    while not header and len(rows) > 1 and rows[0][0] <= TITLE_LINES and _is_title(rows[0][1]):
        number, _ = rows.pop(0)
        log.info("%s:%d: has no text column, and is taken for a title.", source.path, number)
    return Table(source, header, rows)


def looks_like_path(cell: str) -> bool:
    return "/" in cell or "\\" in cell or cell.lower().endswith(SUFFIXES)


def _parse(lines: _Lines) -> tuple[tuple[str, ...], list[tuple[int, list[str]]]]:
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
    worded = (" " in fields[0] or fields[0] == "sep=") and not looks_like_path(fields[0])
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
    roles = roles_of(fields)
    return roles if describes_clip(roles) else ()
