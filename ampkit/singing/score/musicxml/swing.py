"""Swing: of two equal notes that fill a beat, the first is sung longer than the second."""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

from ampkit.singing.score.musicxml.directions import Direction, equation
from ampkit.singing.score.musicxml.line import TOLERANCE, Tone
from ampkit.singing.score.musicxml.measures import Measure, decimal
from ampkit.singing.score.musicxml.parts import PlayedBar, in_playing_order
from ampkit.singing.score.musicxml.unfollowed import Kind, Tally

# Only these words may follow, so that "Swing low" and "straight tone" are not taken for a rhythm.
_AS_A_RHYTHM = (
    r"(?![a-z])(?! (?!feel|beat|time|tempo|style|rhythm|groove|eighth|quaver|sixteenth|semiquaver"
    r"|ballad|waltz|blues|rock|jazz|the |bpm)[a-z])"
)
_SWING = re.compile(
    rf"\b(?:swing(?:ing)?|swung|shuffle|triplet feel){_AS_A_RHYTHM}|ス[ウ]?[ィイ]ング|シャッフル"
)
_STRAIGHT = re.compile(
    rf"\bstraight{_AS_A_RHYTHM}|\b(?:no|not|non|end|without|don't)[- ](?:sw[iu]ng|shuffle)"
    r"|\bswing off|\beven (?:8th|eighth|quaver|16th|sixteenth)"
)
_SIXTEENTHS = re.compile("16th|sixteenth|semiquaver|16分")
_RATIO = re.compile(r"\b(?:(?P<long>[1-9]):(?P<short>[1-9])\b|(?P<percent>[5-8]\d) ?%)")
_COMPOUND = Kind("swing in a metre that is already in threes", "It is sung as written")


@dataclass(frozen=True)
class _Feel:
    """How a pair of notes is divided."""

    pair: float = 1.0  # The length of both, in quarter notes.
    share: float = 0.5  # The part of that which the first takes.


_EVEN = _Feel()


def is_about_swing(text: str) -> bool:
    return _printed(text) is not None


def swing(
    tones: Sequence[Tone],
    directions: Sequence[Direction],
    played: Sequence[PlayedBar],
    tally: Tally,
) -> list[Tone]:
    """Return `tones` with their offbeats delayed, wherever `directions` ask for swing."""
    changes = {}
    for place, group in itertools.groupby(directions, lambda x: (x.index, x.beat)):
        marks = list(group)
        elements = [x for mark in marks for sound in mark.sounds for x in sound.iterfind("swing")]
        feel = _sounding(elements[-1]) if elements else _printed("\n".join(x.text for x in marks))
        if feel:
            changes[place] = feel
            if feel != _EVEN and not _has_pairs(marks[0].measure, feel):
                tally.add(_COMPOUND, marks[0].measure)
    if not changes:
        return list(tones)
    rhythm = _Rhythm(tones, in_playing_order(changes, _EVEN, played), played)
    swung = []
    for tone in tones:
        beat, end = rhythm.swung(tone.beat), rhythm.swung(tone.end)
        swung.append(replace(tone, beat=beat, quarters=end - beat))
    return swung


def _sounding(element: Element) -> _Feel:
    if element.find("straight") is not None:
        return _EVEN
    first = max(decimal(element.findtext("first")) or 2, 1)
    second = max(decimal(element.findtext("second")) or 1, 1)
    pair = 0.5 if (element.findtext("swing-type") or "").strip() == "16th" else 1.0
    return _Feel(pair, first / (first + second))


def _printed(text: str) -> _Feel | None:
    left, right = equation(text) or ([], [])
    if len(left) == len(right) == 2:
        # "Two eighths = a quarter and an eighth" starts the swing, and the reverse ends it.
        return _Feel(sum(left), right[0] / sum(right)) if left[0] == left[1] else _EVEN
    if _STRAIGHT.search(text):
        return _EVEN
    if _SWING.search(text):
        return _Feel(0.5 if _SIXTEENTHS.search(text) else 1.0, _share(text))
    return None


def _share(text: str) -> float:
    """Read the ratio in "Swing 3:2" or "Swing 60%". The usual one is 2:1."""
    ratio = _RATIO.search(text)
    if ratio is None:
        return 2 / 3
    if ratio["percent"]:
        return int(ratio["percent"]) / 100
    return int(ratio["long"]) / (int(ratio["long"]) + int(ratio["short"]))


def _has_pairs(measure: Measure, feel: _Feel) -> bool:
    """Tell whether the metre's beat divides into such pairs. In 6/8, eighths come in threes."""
    return measure.metre.beat % feel.pair == 0


class _Rhythm:
    """Finds the offbeats: the places where a pair is divided in half, and nowhere else."""

    def __init__(
        self, tones: Sequence[Tone], feels: dict[float, _Feel], played: Sequence[PlayedBar]
    ) -> None:
        self._edges = sorted(edge for tone in tones for edge in (tone.beat, tone.end))
        self._feels, self._changes = feels, sorted(feels)
        self._played = played

    def swung(self, beat: float) -> float:
        feel = self._feels[self._changes[bisect_right(self._changes, beat + TOLERANCE) - 1]]
        position = bisect_right(self._played, beat + TOLERANCE, key=lambda x: x.bar.start) - 1
        half = feel.pair / 2
        if abs((beat - self._downbeat(position)) % feel.pair - half) > TOLERANCE:
            return beat
        first = bisect_right(self._edges, beat - half + TOLERANCE)
        last = bisect_left(self._edges, beat + half - TOLERANCE) - 1
        # Any other edge inside the pair belongs to shorter notes or a tuplet, which are not swung.
        if self._edges[last] - self._edges[first] > TOLERANCE:
            return beat
        if not _has_pairs(self._played[position].measure, feel):
            return beat
        return max(beat + feel.pair * feel.share - half, 0.0)

    def _downbeat(self, position: int) -> float:
        """Return the beat from which a bar is counted. An upbeat is counted back from its end."""
        played = self._played[position]
        if played.is_short and (position == 0 or self._played[position - 1].is_short):
            return played.bar.start + played.bar.quarters
        return played.bar.start
