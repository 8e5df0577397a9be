"""Reading UTAU's sequence files."""

import math
import re
from pathlib import Path

from ampkit import limits
from ampkit.errors import BadFile
from ampkit.io import numbered_lines, read_text, unquote
from ampkit.singing.score.melody import DEFAULT_TEMPO, TEMPI, Bar, Note

_TICKS_PER_QUARTER = 480
_QUARTERS_PER_BAR = 4  # A UST has no bars, and its editors draw them in 4/4.
_HEADER = re.compile(r"\[#(\w+)\]")
# UST keys are matched case-insensitively.
_KEYS = {key.lower(): key for key in ("Tempo", "Length", "Lyric", "NoteNum")}
_NOTE = re.compile(r"\d+|INSERT")
# A rest's lyric is empty, R or a breath. VCV banks may add the last vowel and a pitch suffix.
_REST = re.compile(r"|r|([-aiueon] )?(R|br\d+|[息吸吐]\S*?)(_\S*|[A-G]#?\d)?|[aiueon] -")
_LIMITS = {"Length": (0, 1e9), "NoteNum": (1, 127), "Tempo": TEMPI}

Section = dict[str, str]


def read_ust(path: Path, encoding: str | None = None) -> list[Note]:
    notes: list[Note] = []
    tempo, ticks, start = DEFAULT_TEMPO, 0.0, 0.0
    for line, name, section in _sections(path, encoding):
        is_note = _NOTE.fullmatch(name)
        if section.get("Tempo") and (is_note or name == "SETTING"):
            tempo = _number(section, "Tempo", path, line)
        length = _number(section, "Length", path, line) if is_note else 0
        if not length:
            continue
        lyric, pitch = unquote(section.get("Lyric") or ""), None
        limits.check_count(path, len(lyric), limits.LYRIC_CHARACTERS, "characters in a lyric", line)
        if not _REST.fullmatch(lyric):
            pitch = round(_number(section, "NoteNum", path, line))
        beat, quarters = ticks / _TICKS_PER_QUARTER, length / _TICKS_PER_QUARTER
        seconds, bars = quarters * 60 / tempo, int(beat // _QUARTERS_PER_BAR)
        if pitch is None and notes and notes[-1].pitch is None:
            notes[-1] = notes[-1].extended(seconds, quarters)
        else:
            bar = Bar(bars + 1, bars * _QUARTERS_PER_BAR, _QUARTERS_PER_BAR, "4/4", 0)
            times = (start, seconds, beat, quarters, tempo)
            notes.append(Note(pitch, lyric if pitch else "", *times, bar, line=line))
        ticks, start = ticks + length, start + seconds
    return notes


def _sections(path: Path, encoding: str | None) -> list[tuple[int, str, Section]]:
    """Return each section's line, name and values. Values before the first section are ignored."""
    sections: list[tuple[int, str, Section]] = []
    for number, line in numbered_lines(read_text(path, encoding)):
        header = _HEADER.match(line.strip())
        key, equals, value = map(str.strip, line.partition("="))
        if header:
            sections.append((number, header[1].upper(), {}))
            limits.check_count(path, len(sections), limits.NOTES, "notes", number)
        elif sections and equals and not key:
            raise BadFile(path, "has a value with no name", "Write it like Lyric=ら", number)
        elif sections and equals and key.lower() in _KEYS:
            sections[-1][2][_KEYS[key.lower()]] = value
    if not sections:
        raise BadFile(path, "has no section such as [#0000]", "Save it as a UST from your editor")
    return sections


def _number(section: Section, key: str, path: Path, line: int) -> float:
    text, (low, high) = unquote(section.get(key) or ""), _LIMITS[key]
    try:
        # Accept a decimal comma, since UTAU writes numbers in the user's locale.
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not low <= value <= high:
        cause = f"this section has {key}={text[:20]}" if text else f"this section has no {key}"
        raise BadFile(path, cause, f"Give it a {key} from {low} to {high:,.0f}", line)
    return value
