"""Which line of text is sung on each pass through a passage."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ampkit.errors import Problem
from ampkit.singing.score.musicxml.measures import Chord, Measure
from ampkit.singing.score.musicxml.parts import PlayedBar
from ampkit.singing.score.musicxml.syllables import (
    CHORUS,
    Label,
    Syllable,
    number_lines,
    read_syllables,
)

# This many syllables in a row that a verse lacks are a refrain, which is printed only once. Fewer
# are the extra syllables of another verse.
_REFRAIN = 4

# The syllable that is sung on each chord that has any. None stands for a chord that only other
# verses have a syllable for.
Underlay = Mapping[Chord, Syllable | None]


@dataclass(frozen=True)
class _Worded:
    """A chord that has a syllable in at least one line."""

    chord: Chord
    index: int  # Which of the written bars it is in.
    lines: dict[int, Syllable]


def choose_verses(
    measures: Sequence[Measure], played: Sequence[PlayedBar], path: Path
) -> tuple[dict[int, Underlay], list[Problem]]:
    """Return the underlay for each turn, and a warning if some verses are never reached."""
    turns = Counter(bar.index for bar in played)
    underlays: dict[int, dict[Chord, Syllable | None]] = {x: {} for x in {x.turn for x in played}}
    unreached: list[int] = []
    numbers = number_lines(measures)
    for passage in _passages(played):
        passes = turns[passage[0]]
        notes = [note for index in passage for note in _worded(measures[index], index, numbers)]
        lines = sorted({line for note in notes for line in note.lines} - {CHORUS}) or [CHORUS]
        verses = [_verse(lines, turn, passes) for turn in range(1, passes + 1)]
        for turn, verse in enumerate(verses, start=1):
            underlays[turn].update(_underlay(notes, verse, passes))
        for note in notes:
            sung = [underlays[turn][note.chord] for turn in range(1, passes + 1)]
            if any(syllable.text and syllable not in sung for syllable in note.lines.values()):
                unreached.append(measures[note.index].number)
    problems = []
    if unreached:
        cause = f"has more verses than repeats from bar {unreached[0]}"
        problems.append(Problem(path, cause, "The further verses are left out"))
    return dict(underlays), problems


def _passages(played: Sequence[PlayedBar]) -> list[list[int]]:
    """Divide the written bars wherever the music jumps, so that each run is always played whole."""
    order = [bar.index for bar in played]
    starts = {0}
    for index, following in itertools.pairwise([-2, *order, -2]):
        if following != index + 1:
            starts.update((index + 1, following))
    passages: list[list[int]] = []
    for index in sorted(set(order)):
        if index in starts:
            passages.append([])
        passages[-1].append(index)
    return passages


def _worded(measure: Measure, index: int, numbers: Mapping[Label, int]) -> Iterator[_Worded]:
    for chord in sorted(measure.chords, key=lambda chord: chord.beat):
        sounds = any(x.pitch and x.element.find("cue") is None for x in chord.heads)
        lines = read_syllables(chord, numbers) if sounds else {}
        if lines:
            yield _Worded(chord, index, lines)


def _verse(lines: Sequence[int], turn: int, passes: int) -> int:
    """Choose among a passage's lines. If they run out, the first is sung again."""
    if lines[-1] <= passes:
        return turn if turn in lines else lines[0]
    # The numbers are not those of the passes, as under a second ending, so go by their order.
    return lines[turn - 1] if turn <= len(lines) else lines[0]


def _underlay(notes: Sequence[_Worded], verse: int, passes: int) -> Underlay:
    # In a passage that is sung once, lines that are never stacked are one text.
    one_text = passes == 1 and all(len(note.lines) == 1 for note in notes)
    own_bars = {note.index for note in notes if verse in note.lines}
    underlay: dict[Chord, Syllable | None] = {}
    previous = Syllable("")
    for has_verse, group in itertools.groupby(notes, lambda note: verse in note.lines):
        run = list(group)
        if has_verse:
            underlay.update((note.chord, note.lines[verse]) for note in run)
            previous = run[-1].lines[verse]
            continue
        whole_bar = any(note.index not in own_bars for note in run)
        shared = one_text or _is_shared(run, verse, previous, whole_bar or run[-1] is notes[-1])
        for note in run:
            other = note.lines[min(note.lines)]
            borrowed = CHORUS in note.lines or (shared and not other.exclusive)
            underlay[note.chord] = other if borrowed else None
    return underlay


def _is_shared(run: Sequence[_Worded], verse: int, previous: Syllable, stands_alone: bool) -> bool:
    """Tell whether notes that `verse` has no words for take those of another line.

    `previous` is the verse's last syllable before them. They stand alone if they fill a bar or end
    the passage.
    """
    if len(run) >= _REFRAIN and not previous.unfinished:
        return True
    line = min(run[0].lines)
    held = previous.unfinished or previous.extended or run[0].lines[line].continues_word
    return stands_alone and line < verse and not held
