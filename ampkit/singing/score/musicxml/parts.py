"""Choosing the part to sing, and laying its bars end to end."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar
from xml.etree.ElementTree import Element

from ampkit.errors import BadFile, Problem, some_of
from ampkit.singing.score.melody import Bar
from ampkit.singing.score.musicxml.measures import Measure, read_measures

# Editors round the lengths of tuplets, so a bar may miss its metre by this many quarter notes.
_ROUNDING = 0.05

Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Part:
    """One singer's or instrument's bars."""

    name: str
    measures: list[Measure]


@dataclass(frozen=True)
class PlayedBar:
    """One pass through a bar of the sung part."""

    index: int  # Which of the written bars it is.
    turn: int  # 1 the first time that the bar is played, 2 the second, and so on.
    measure: Measure
    bar: Bar

    @property
    def is_short(self) -> bool:
        return self.bar.quarters < (self.measure.nominal or 0)

    @property
    def is_overfull(self) -> bool:
        return self.bar.quarters > (self.measure.nominal or math.inf) + _ROUNDING


def read_parts(root: Element, path: Path) -> list[Part]:
    names = {
        entry.get("id"): " ".join((entry.findtext("part-name") or "").split())
        for entry in root.iterfind("part-list/score-part")
    }
    return [
        Part(names.get(part.get("id"), ""), read_measures(part, path))
        for part in root.iterfind("part")
    ]


def choose_staff(
    parts: Sequence[Part], wanted: str | None, path: Path
) -> tuple[list[Measure], list[Problem]]:
    """Find a staff by its part's name, or by its number from the top, or else by its lyrics."""
    staves = [(part, staff) for part in parts for staff in _staves(part)]
    titles = [
        f"{number} ({part.name[:40]})" if part.name else str(number)
        for number, (part, _) in enumerate(staves, start=1)
    ]
    if wanted is not None:
        for number, (part, staff) in enumerate(staves, start=1):
            if wanted.casefold() in (str(number), part.name.casefold()):
                return _on_staff(part, staff), []
        raise BadFile(path, f"has no part {wanted}", f"Choose from {some_of(titles, 40)}")
    if not staves:
        return [], []
    sung = [index for index, (part, staff) in enumerate(staves) if _has_lyrics(part, staff)]
    problems = []
    if len(sung) > 1:
        cause = f"has lyrics in parts {some_of([titles[index] for index in sung])}"
        problems.append(Problem(path, cause, "The first is used"))
    return _on_staff(*staves[min(sung, default=0)]), problems


def _staves(part: Part) -> list[int]:
    return sorted({1} | {chord.staff for measure in part.measures for chord in measure.chords})


def _on_staff(part: Part, staff: int) -> list[Measure]:
    return [
        replace(measure, chords=[chord for chord in measure.chords if chord.staff == staff])
        for measure in part.measures
    ]


def _has_lyrics(part: Part, staff: int) -> bool:
    """Tell whether a staff has words of its own, as opposed to those of cues."""
    return any(
        head.element.find("cue") is None and (text.text or "").strip()
        for measure in part.measures
        for chord in measure.chords
        if chord.staff == staff
        for head in chord.heads
        for text in head.element.iterfind("lyric/text")
    )


def lay_out(
    sung: Sequence[Measure], parts: Sequence[Part], order: Sequence[int], path: Path
) -> tuple[list[PlayedBar], list[Problem]]:
    """List the sung bars in playing order, each with its start and length."""
    lengths = [
        _length(measure, [part.measures[index] for part in parts if index < len(part.measures)])
        for index, measure in enumerate(sung)
    ]
    played, start = [], 0.0
    turns: Counter[int] = Counter()
    for index in order:
        if index < len(sung):
            measure = sung[index]
            turns[index] += 1
            bar = Bar(measure.number, start, lengths[index], str(measure.metre), measure.fifths)
            played.append(PlayedBar(index, turns[index], measure, bar))
            start += bar.quarters
    overfull = {bar.bar.number for bar in played if bar.is_overfull}
    if not overfull:
        return played, []
    cause = f"bar {some_of([str(number) for number in sorted(overfull)])} is longer than its metre"
    return played, [Problem(path, cause, "All its notes are kept, so what follows is later")]


def _length(measure: Measure, in_all_parts: Sequence[Measure]) -> float:
    """Return a bar's length. Where the singer rests or stops early, the other parts decide it."""
    length = measure.filled
    if not measure.has_notes or length < (measure.nominal or 0):
        length = max((other.filled for other in in_all_parts if other.has_notes), default=length)
    if measure.nominal and 0 < measure.nominal - length < _ROUNDING:
        return measure.nominal
    return length or measure.metre.quarters


def in_playing_order(
    changes: Mapping[tuple[int, float], Setting], opening: Setting, played: Sequence[PlayedBar]
) -> dict[float, Setting]:
    """Move the changes of a setting from (written bar, beat) to the beats where they are played.

    Each bar also starts with what is in force where it is written, since a jump may land there.
    """
    by_bar: dict[int, dict[float, Setting]] = defaultdict(dict)
    for (index, beat), setting in changes.items():
        by_bar[index][beat] = setting
    setting = opening
    for index in range(max(bar.index for bar in played) + 1):
        by_bar[index].setdefault(0.0, setting)
        setting = by_bar[index][max(by_bar[index])]
    return {
        bar.bar.start + beat: setting
        for bar in played
        for beat, setting in sorted(by_bar[bar.index].items())
        if beat < bar.bar.quarters
    }
