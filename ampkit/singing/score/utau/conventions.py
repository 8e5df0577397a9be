"""What UTAU and OpenUtau have in common: numbers, rests, and what an untuned note looks like."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from ampkit import limits
from ampkit.singing.score.timeline import Span

TICKS_PER_QUARTER = 480
MOST_TICKS = 10**9
PITCHES = (1, 127)

# A rest's lyric is empty, R or a breath. VCV banks may add the last vowel and a pitch suffix.
_REST = re.compile(r"|r|([-aiueon] )?(R|br\d+|ブレス\d*|[息吸吐]\S*?)(_\S*|[A-G]#?\d)?|[aiueon] -")
_HANZI = re.compile("[一-鿿]")
# The editors' slowest preset glides from 60 ms before a note to 60 ms into it.
_PORTAMENTO_MS = 100
_FAINT_BEND = 0.5  # In tenths of a semitone. Five cents is about the least that can be heard.
_FAINT_GAIN = 10 ** (1 / 20)  # So is one decibel.


def parse_number(text: str, default: float = math.nan) -> float:
    """Read a number, or return `default` if `text` is not one."""
    try:
        # Accept a decimal comma, since UTAU writes numbers in the user's locale.
        return float(text.replace(",", "."))
    except ValueError:
        return default


def rest_lyrics(lyrics: Sequence[tuple[str, int | None]], path: Path) -> set[str]:
    """Return those of a part's lyrics, which are given with their lines, that stand for rests."""
    for lyric, line in lyrics:
        limits.check_count(path, len(lyric), limits.LYRIC_CHARACTERS, "characters in a lyric", line)
    rests = {lyric for lyric, _ in lyrics if _REST.fullmatch(lyric)}
    sung = [lyric for lyric, _ in lyrics if lyric not in rests]
    if sum(1 for lyric in sung if _HANZI.match(lyric)) > len(sung) / 2:
        # In a Chinese song the characters for a breath are syllables like any other.
        return {lyric for lyric in rests if not _HANZI.fullmatch(lyric)}
    return rests


def is_drawn(points: Sequence[tuple[float, float]], note: Span, previous: Span | None) -> bool:
    """Tell a pitch bend from the short glide between notes that an editor gives to every note.

    A point is in milliseconds from the note's start, and tenths of a semitone from its pitch.
    """
    if not points:
        return False
    step = 0
    if previous and previous.end == note.start:
        step = 10 * (previous.pitch - note.pitch)
    first, *others = (height for _, height in points)
    if min(abs(first), abs(first - step)) > _FAINT_BEND:
        return True
    if any(abs(height) > _FAINT_BEND for height in others):
        return True
    return step != 0 and any(abs(time) > _PORTAMENTO_MS for time, _ in points)


def changes_level(percent: float) -> bool:
    """Tell whether a volume is audibly different from 100%."""
    return not 100 / _FAINT_GAIN <= percent <= 100 * _FAINT_GAIN
