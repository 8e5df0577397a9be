"""Reading UTAU's sequence files."""

import configparser
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ampkit import limits
from ampkit.errors import BadFile
from ampkit.io import numbered_lines, read_text, unquote
from ampkit.singing.score.melody import DEFAULT_TEMPO, TEMPI, Bar, Note

_TICKS_PER_QUARTER = 480
_QUARTERS_PER_BAR = 4  # A UST has no bars, and its editors draw them in 4/4.
_HEADER = re.compile(r"\[#(\w+)\]")
_USED = re.compile(r"(Tempo|Length|Lyric|NoteNum)\s*=", re.IGNORECASE)
_NOTE = re.compile(r"\d+|INSERT")
# Nothing, R, or a breath; in VCV also after the last vowel, and with a pitch suffix.
_REST = re.compile(r"|r|([-aiueon] )?(R|br\d+|[息吸吐]\S*?)(_\S*|[A-G]#?\d)?|[aiueon] -")
_LIMITS = {"Length": (0, 1e9), "NoteNum": (1, 127), "Tempo": TEMPI}

Section = Mapping[str, str]


def read_ust(path: Path, encoding: str | None = None) -> list[Note]:
    notes: list[Note] = []
    tempo, ticks, start = DEFAULT_TEMPO, 0.0, 0.0
    for line, name, section in _sections(path, encoding):
        is_note = _NOTE.fullmatch(name)
        if section.get("Tempo") and (is_note or name == "SETTING"):
            tempo = _number(section, "Tempo", path, line)
        if not (is_note and (length := _number(section, "Length", path, line))):
            continue
        lyric, pitch = unquote(section.get("Lyric") or ""), None
        limits.check_count(path, len(lyric), limits.LYRIC_CHARACTERS, "characters in a lyric", line)
        if not _REST.fullmatch(lyric):
            pitch = round(_number(section, "NoteNum", path, line))
        beat, quarters = ticks / _TICKS_PER_QUARTER, length / _TICKS_PER_QUARTER
        seconds, bars = quarters * 60 / tempo, int(beat // _QUARTERS_PER_BAR)
        if pitch is None and notes and (last := notes[-1]).pitch is None:
            notes[-1] = replace(
                last, seconds=last.seconds + seconds, quarters=last.quarters + quarters
            )
        else:
            bar = Bar(bars + 1, bars * _QUARTERS_PER_BAR, _QUARTERS_PER_BAR, "4/4", 0)
            times = (start, seconds, beat, quarters, tempo)
            notes.append(Note(pitch, lyric if pitch else "", *times, bar, line=line))
        ticks, start = ticks + length, start + seconds
    return notes


def _sections(path: Path, encoding: str | None) -> Iterator[tuple[int, str, Section]]:
    """Yield each section's line, name and values."""
    lines = []
    sections = 0
    for number, text in numbered_lines(read_text(path, encoding)):
        if header := _HEADER.match(text := text.strip()):
            limits.check_count(path, sections := sections + 1, limits.NOTES, "notes", number)
            lines.append(f"[{number} {header[1].upper()}]")  # Names may repeat.
        elif _USED.match(text):
            lines.append(text)
        elif text.startswith("=") and sections:
            raise BadFile(path, "has a value with no name", "Write it like Lyric=ら", number)
    if not sections:
        raise BadFile(path, "has no section such as [#0000]", "Save it as a UST from your editor")
    parser = configparser.ConfigParser(interpolation=None, strict=False, delimiters=("=",))
    parser.read_file(["[top]", *lines])
    for title in parser.sections():
        if found := re.fullmatch(r"(\d+) (\w+)", title):
            yield int(found[1]), found[2], parser[title]


def _number(section: Section, key: str, path: Path, line: int) -> float:
    text, (low, high) = unquote(section.get(key) or ""), _LIMITS[key]
    try:
        value = float(text.replace(",", "."))  # UTAU writes numbers as the user's locale does.
    except ValueError:
        value = math.nan
    if not low <= value <= high:
        cause = f"this section has {key}={text[:20]}" if text else f"this section has no {key}"
        raise BadFile(path, cause, f"Give it a {key} from {low} to {high:,.0f}", line)
    return value
