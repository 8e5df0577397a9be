"""Naming what a score holds that would change the sound, but is not followed."""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from ampkit.errors import Problem
from ampkit.singing.score.timeline import Timeline


@dataclass(frozen=True)
class Unfollowed(Problem):
    """A mark for the performer. It matters in singing a score, and not where a recording has it."""


class Omission(Enum):
    """What a sequencer's file has that is not sung as written: its name, and the outcome."""

    BEND = "a pitch bend", "Pitch bends are not followed"
    VIBRATO = "vibrato", "Written vibrato is not followed"
    INTENSITY = "a change of intensity", "Intensity and dynamics are not followed"
    FLAG = "a flag or an expression", "Settings for the editor's own voices are not followed"
    CURVE = "an expression curve", "Curves are not followed"
    PHONEME = "a phoneme override", "The lyric is used. To set phonemes, write them as `la[l a]`"
    TIMING = "a phoneme timing offset", "The timing of phonemes is not followed"
    CHORD = "a chord", "Only its top note is used"
    OVERLAP = "a note that starts during another", "The earlier note is cut short"
    HIDDEN_NOTE = "a note that overlaps the one before", "It is left out, as in OpenUtau"
    STUCK_NOTE = "a note that is never released", "It lasts until the next note or the track's end"
    STRAY_LYRIC = "a lyric with no note of its own", "It is left out. Move it to a note's start"
    INTRODUCTION = "a note before the first lyric", "It is taken for an introduction, and left out"


# These say how to perform the notes. The others are flaws of the notes themselves.
_EXPRESSION = (
    Omission.BEND,
    Omission.VIBRATO,
    Omission.INTENSITY,
    Omission.FLAG,
    Omission.CURVE,
    Omission.PHONEME,
    Omission.TIMING,
)


class Omissions:
    """Collects the places of each `Omission` in one file, to give one warning for each kind."""

    def __init__(self, path: Path, timeline: Timeline) -> None:
        self._path, self._timeline = path, timeline
        self._places: dict[Omission, dict[float, int | None]] = defaultdict(dict)

    def add(self, kind: Omission, beat: float, line: int | None = None) -> None:
        self._places[kind].setdefault(beat, line)

    def problems(self) -> list[Problem]:
        return [self._problem(kind) for kind in Omission if kind in self._places]

    def _problem(self, kind: Omission) -> Problem:
        name, outcome = kind.value
        places = self._places[kind]
        first = min(places)
        cause = f"bar {self._timeline.bar(first).number} has {name}"
        if len(places) > 1:
            cause += f", the first of {len(places):,}"
        kind_of_problem = Unfollowed if kind in _EXPRESSION else Problem
        return kind_of_problem(self._path, cause, outcome, places[first])
