"""The order in which a score's bars are played."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element

from ampkit import limits
from ampkit.errors import Problem

# From each sign's attribute in <sound> to its printed words, without spaces or punctuation.
_SIGNS = {
    "dacapo": r"(dc|dacapo)(alfine|alcoda)?",
    "dalsegno": r"(ds|dalsegno)(alfine|alcoda)?|alsegno",
    "tocoda": r"(to|al)coda",
    "coda": r"coda",
    "segno": r"segno",
    "fine": r"fine",
}


@dataclass
class _Marks:
    """The repeat signs of one bar."""

    opens: bool = False  # Whether the bar starts a repeated passage.
    times: int = 0  # If the bar ends a repeated passage, how often the passage is played.
    # If the bar is under a volta bracket, the passes that play it.
    ending: frozenset[int] = frozenset()
    # The bar's jumps and jump targets, each with its name if it has one.
    signs: dict[str, str | None] = field(default_factory=dict)


def playing_order(root: Element, path: Path) -> tuple[list[int], list[Problem]]:
    """Return the bars' indices in playing order, and warnings."""
    parts = [part.findall("measure") for part in root.iterfind("part")]
    count = max(map(len, parts), default=0)
    limits.check_count(path, count, limits.BARS, "bars")
    # Editors write most marks in only one part, so use the part that has the most.
    marked = [_read_marks(measures, path) for measures in parts if len(measures) == count]
    bars = max(marked, key=_count_marks, default=[])
    starts, unpaired = _passages(bars)
    order, lost = _play(bars, starts, path)
    for measures in parts:
        notes = [len(measure.findall("note")) for measure in measures]
        played = sum(notes[index] for index in order if index < len(notes))
        limits.check_count(path, played, limits.NOTES, "notes in a part, with its repeats")
    problems = []
    if unpaired or lost:
        problems.append(Problem(path, "has repeat signs that do not pair up", "Those are ignored"))
    unplayed = set(range(count)) - set(order)
    if unplayed:
        number = max(parts, key=len)[min(unplayed)].get("number", "")[:20]
        cause = f"has repeat signs that never lead to bar {number}"
        problems.append(Problem(path, cause, "It is left out. Check the endings and jumps"))
    return order, problems


def names_a_sign(words: str) -> bool:
    """Tell whether `words` are a jump or its target, such as "D.S. al Coda"."""
    return any(re.fullmatch(pattern, _squeezed(words)) for pattern in _SIGNS.values())


def _squeezed(words: str) -> str:
    return re.sub(r"[\W_]", "", words).lower()


def _count_marks(bars: list[_Marks]) -> int:
    return sum(x.opens + bool(x.times) + bool(x.ending) + len(x.signs) for x in bars)


def _read_marks(measures: list[Element], path: Path) -> list[_Marks]:
    bars = [_Marks() for _ in range(len(measures) + 1)]
    bracket: frozenset[int] = frozenset()
    for index, measure in enumerate(measures):
        begun = measure.find("barline/ending[@type='start']")
        if begun is not None:
            _extend_bracket(bars, index)
            after = str(max(bars[index - 1].ending, default=0) + 1)
            bracket = _passes(f"{begun.get('number') or begun.text or ''}".strip() or after, path)
        for barline in measure.iterfind("barline[repeat]"):
            repeat, place = next(barline.iter("repeat")), barline.get("location")
            if repeat.get("direction") == "forward":
                bars[index + (place == "right")].opens = True
            else:
                closing = bars[index - (place == "left")]
                closing.times = max(_passes(repeat.get("times") or "2", path))
        if measure.find(".//sound[@forward-repeat]") is not None:
            bars[index].opens = True
        if bars[index].opens and (begun is None or 1 not in bracket):
            bracket = frozenset()  # A new passage closes an ending that was left open.
        bars[index].ending, bars[index].signs = bracket, _signs(measure)
        stops = any(x.get("type") != "start" for x in measure.iterfind("barline/ending"))
        if stops or bars[index].times:
            bracket = frozenset()
    return bars[:-1]


def _extend_bracket(bars: list[_Marks], following: int) -> None:
    """Extend an ending up to its repeat sign, since its bracket often covers only its first bar."""
    first = following - 1
    if first < 0 or bars[first].ending or not bars[first].times:
        return
    while first > 0 and not (bars[first].opens or bars[first - 1].ending or bars[first - 1].times):
        first -= 1
    if first > 0 and not (bars[first].opens or bars[first - 1].times):
        for bar in bars[first:following]:
            bar.ending = bars[first - 1].ending


def _passes(text: str, path: Path) -> frozenset[int]:
    """Read `1`, `1, 2` or `1-3`."""
    passes: set[int] = set()
    for low, high in re.findall(r"(\d+)(?:\s?-\s?(\d+))?", text[:1000]):
        limits.check_count(path, max(int(low), int(high or low)), limits.REPEATS, "repeats")
        passes.update(range(int(low), int(high or low) + 1))
    return frozenset(passes - {0} or {1})


def _signs(measure: Element) -> dict[str, str | None]:
    words = [_squeezed(x.text or "") for x in measure.iter("words")]
    named = {key: name for sound in measure.iter("sound") for key, name in sound.items()}
    signs = {
        sign: named.get(sign)
        for sign, pattern in _SIGNS.items()
        if named.get(sign, "no") != "no"
        or measure.find(f".//{sign}") is not None
        or any(re.fullmatch(pattern, text) for text in words)
    }
    for jump, glyph in (("dalsegno", "segno"), ("tocoda", "coda")):
        # A segno or coda glyph beside a jump is part of the instruction, and not its target.
        if jump in signs and glyph not in named:
            signs.pop(glyph, None)
    return signs


def _targets(bars: list[_Marks], sign: str, name: str | None) -> list[int]:
    marked = [index for index, bar in enumerate(bars) if sign in bar.signs]
    return [index for index in marked if name and bars[index].signs[sign] == name] or marked


def _passages(bars: list[_Marks]) -> tuple[dict[int, int], bool]:
    """Return the first bar of the passage that each closing or ending belongs to.

    Also tell whether a passage is left open.
    """
    starts, opened, latest = {}, [], 0
    for index, (bar, following) in enumerate(zip(bars, [*bars[1:], _Marks()], strict=False)):
        if bar.opens:
            opened.append(index)
        if bar.times or bar.ending:
            starts[index] = opened[-1] if opened else latest
            if not (bar.ending and following.ending) or following.opens:
                opened, latest = opened[:-1], index + 1
    return starts, bool(opened)


def _play(bars: list[_Marks], starts: dict[int, int], path: Path) -> tuple[list[int], bool]:
    """Return the order, and whether a jump had no target. After a jump, nothing is repeated."""
    last: Counter[int] = Counter()  # By passage, the number of its last pass.
    # Like `last`, but after a D.C. or D.S., which may have an ending of its own.
    final: Counter[int] = Counter()
    for index, start in starts.items():
        bar = bars[index]
        if bar.times:
            last[start] = max(last[start], max(bar.ending, default=bar.times - 1) + 1)
        final[start] = max(final[start], last[start], *bar.ending)
    exits = set(_targets(bars, "tocoda", None) or _targets(bars, "coda", None)[:-1])
    order: list[int] = []
    done: Counter[int] = Counter()  # The number of finished passes of each passage.
    taken: set[int] = set()
    index, steps, jumped, lost = 0, 0, False, False
    while index < len(bars):
        steps += 1
        limits.check_count(path, steps, limits.BARS, "bars, with its repeats")
        bar, start, following = bars[index], starts.get(index, -1), index + 1
        turn = final[start] if jumped else done[start] + 1
        if turn in bar.ending or not (bar.ending and last[start]):
            order.append(index)
            if bar.times and turn < last[start]:
                done[start], index = turn, start
                continue
            if jumped and "fine" in bar.signs:
                break
            leaving = jumped and index in exits
            codas = _targets(bars, "coda", bar.signs.get("tocoda")) if leaving else []
            if later := [i for i in codas if i > index]:
                following, jumped = later[0], False
            elif bar.signs.keys() & {"dacapo", "dalsegno"} and index not in taken:
                taken.add(index)
                segno = bar.signs.get("dalsegno")
                targets = [0] if "dacapo" in bar.signs else _targets(bars, "segno", segno)
                if earlier := [i for i in targets if i <= index]:
                    following, jumped = earlier[-1], True
                lost |= not earlier
        if starts.get(index + 1) != start:
            done[start] = 0  # Reset the count, since an outer repeat may play this passage again.
        index = following
    return order, lost
