"""Reading MusicXML. The only module that imports music21."""

import itertools
import re
import warnings
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from ampkit.errors import BadFile, Problem
from ampkit.singing.melody import DEFAULT_TEMPO, TEMPI, Bar, Note
from ampkit.singing.repeats import playing_order
from ampkit.singing.xmltree import REMEDY, check_length, read_tree


def read_musicxml(
    path: Path, encoding: str | None = None, part: str | None = None
) -> tuple[list[Note], list[Problem]]:
    """Read `part`, or else the first that has lyrics, as one voice, and say what is odd."""
    root = read_tree(path, encoding)
    order, problems = playing_order(root, path)
    check_length(root, order, path)
    parts = list(_parse(root, path).parts)
    chosen, others = _choose(parts, part, path)
    measures = [] if chosen is None else _measures(chosen)
    if not (order := [index for index in order if index < len(measures)]):
        return [], []
    bars = _bars(measures, order)
    clock, passes = _Clock(parts, order, bars, path), Counter(order)
    if unsung := [x.number for i, x in enumerate(measures) if len(_verses(x)) > max(passes[i], 1)]:
        cause = f"has more verses than repeats from bar {unsung[0]}"
        problems.append(Problem(path, cause, "The further verses are left out"))
    notes: list[Note] = []
    crowded: dict[int, None] = {}
    for bar, beat, lyric, element in _events(measures, order, bars):
        quarters = float(element.quarterLength)
        start, seconds = clock.seconds(beat), clock.seconds(beat + quarters) - clock.seconds(beat)
        pitch = max((p.midi for p in getattr(element, "pitches", ())), default=None)
        chord = len({p.midi for p in getattr(element, "pitches", ())}) > 1
        note = Note(pitch, lyric, start, seconds, beat, quarters, clock.tempo(beat), bar, chord)
        last = notes[-1] if notes else None
        overlaps = last is not None and beat < last.beat + last.quarters - 1e-6
        if pitch is not None and (chord or overlaps):
            crowded[bar.number] = None
        tied = element.tie is not None and element.tie.type != "start" and not lyric
        if overlaps:
            continue
        # music21's own stripTies takes time quadratic in the length of the song.
        if last and last.pitch == pitch and (tied or pitch is None):
            notes[-1] = replace(
                last, seconds=last.seconds + seconds, quarters=last.quarters + quarters
            )
        else:
            notes.append(note)
    if overfull := sorted({note.bar.number for note in notes if _is_overfull(note.bar)}):
        cause = f"bar {', '.join(map(str, overfull))} is longer than its metre"
        problems.append(Problem(path, cause, "All its notes are kept, so what follows is later"))
    if crowded:
        cause = f"bar {', '.join(map(str, crowded))} has more than one note at a time"
        problems.append(Problem(path, cause, "Only the first voice's top note is used"))
    return notes, problems + others


def _choose(parts: list[Any], wanted: str | None, path: Path) -> tuple[Any, list[Problem]]:
    """Find a part by its name, or by its number from the top."""
    names = {number: (part.partName or "").strip() for number, part in enumerate(parts, start=1)}
    titles = {
        number: f"{number} ({name})" if name else str(number) for number, name in names.items()
    }
    if wanted is not None:
        for number, name in names.items():
            if wanted.casefold() in (str(number), name.casefold()):
                return parts[number - 1], []
        raise BadFile(path, f"has no part {wanted}", f"Choose from {', '.join(titles.values())}")
    sung = [n for n in names if any(note.lyrics for note in parts[n - 1].recurse().notes)]
    cause = f"has lyrics in parts {', '.join(titles[number] for number in sung)}"
    problems = [Problem(path, cause, "The first is used")] * (len(sung) > 1)
    return parts[sung[0] - 1] if sung else next(iter(parts), None), problems


def _is_overfull(bar: Bar) -> bool:
    ratios = re.findall(r"(\d+)/(\d+)", bar.metre)  # There are several in 3/8+2/8.
    return bar.quarters > sum(4 * int(beats) / int(unit) for beats, unit in ratios) + 1e-3


def _parse(root: Element, path: Path) -> Any:
    # It takes over a second to import, and is not needed with a warm cache.
    from music21.musicxml.xmlToM21 import MusicXMLImporter, PartParser

    class Importer(MusicXMLImporter):
        def xmlPartToPart(self, mxPart: Element, mxScorePart: Element) -> Any:
            parser = PartParser(mxPart, mxScorePart, self)
            # A part that is known to be sorted looks at every bar for each one that is added.
            parser.stream.isSorted = parser.stream.autoSort = False
            parser.parse()
            return parser.stream if parser.appendToScoreAfterParse else None

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about engraving.
            # Not music21's `converter.parse`, which keeps pickles in the temporary folder.
            importer = Importer()
            importer.xmlRootToScore(root, importer.stream)
            for part in importer.stream.parts:
                if part.atSoundingPitch is False:
                    part.toSoundingPitch(inPlace=True)
            return importer.stream
    except Exception as error:  # music21 lets every kind of exception out of a damaged file.
        raise BadFile(path, f"cannot be read as MusicXML ({str(error)[:100]})", REMEDY) from error


def _measures(part: Any) -> list[Any]:
    return list(part.getElementsByClass("Measure"))


def _bars(measures: list[Any], order: list[int]) -> list[Bar]:
    """A bar has the metre and the key of its place on the page, wherever it is played."""
    written, metre, fifths = [], "4/4", 0
    for measure, following in itertools.zip_longest(measures, measures[1:]):
        metre = measure.timeSignature.ratioString if measure.timeSignature else metre
        fifths = (measure.keySignature.sharps or 0) if measure.keySignature else fifths
        quarters = measure.quarterLength if following is None else following.offset - measure.offset
        written.append(Bar(measure.number, 0.0, float(quarters), metre, fifths))
    starts = itertools.accumulate((written[index].quarters for index in order), initial=0.0)
    return [
        replace(written[index], start=start) for index, start in zip(order, starts, strict=False)
    ]


def _events(
    measures: list[Any], order: list[int], bars: list[Bar]
) -> list[tuple[Bar, float, str, Any]]:
    """List (bar, beat, lyric, note or rest) in time order; at one beat, lyrics come first."""
    events = []
    visits: Counter[int] = Counter()
    for index, bar in zip(order, bars, strict=True):
        visits[index] += 1
        measure, waiting = measures[index], ""
        lyrics = _lyrics(measures[index : index + 2], visits[index])
        for rank, voice in enumerate(list(measure.voices) or [measure]):
            for element in voice.notes if rank else voice.notesAndRests:
                waiting = lyrics.get(id(element)) or waiting
                if element.quarterLength > 0:  # A grace note leaves its syllable to the next.
                    events.append((bar, bar.start + float(element.offset), waiting, element))
                    waiting = ""
    return sorted(events, key=lambda event: (event[1], not event[2]))


def _lyrics(measures: list[Any], verse: int) -> dict[int, str]:
    """Return the syllables of one pass over the first of two bars, by each note's `id`.

    A note that its verse passes over is held. Past that verse's end, all share the first's words.
    """
    notes = [note for measure in measures for note in measure.recurse().notes]
    verses = _verses(measures[0])
    own = (i for i, note in enumerate(notes) if verse in verses and verse in _texts(note))
    last, shared = max(own, default=-1), min(verses, default=1)
    return {id(x): _texts(x).get(verse if i <= last else shared, "") for i, x in enumerate(notes)}


def _texts(element: Any) -> dict[int, str]:
    return {x.number: text for x in element.lyrics if (text := (x.text or "").strip())}


def _verses(measure: Any) -> set[int]:
    return {verse for note in measure.recurse().notes for verse in _texts(note)}


class _Clock:
    """Converts beats to seconds, by the tempi of all parts: editors write them in only one."""

    def __init__(self, parts: list[Any], order: list[int], bars: list[Bar], path: Path) -> None:
        changes: dict[int, dict[float, float]] = defaultdict(dict)  # By bar, and by beat in it.
        for index, measure in (x for part in parts for x in enumerate(_measures(part))):
            for mark in measure["MetronomeMark"]:
                if (mark.number or mark.numberSounding) and (tempo := mark.getQuarterBPM()):
                    if not TEMPI[0] <= tempo <= TEMPI[1]:
                        cause = f"bar {measure.number} has the tempo {tempo:g}"
                        raise BadFile(path, cause, f"Give it one from {TEMPI[0]} to {TEMPI[1]}")
                    changes[index][float(mark.getOffsetInHierarchy(measure))] = float(tempo)
        tempo = DEFAULT_TEMPO
        for index in range(max(order) + 1):  # A jump lands in the tempo that is written there.
            changes[index].setdefault(0.0, tempo)
            tempo = changes[index][max(changes[index])]
        tempi = {
            bar.start + beat: tempo
            for index, bar in zip(order, bars, strict=True)
            for beat, tempo in changes[index].items()
        }
        self._beats = sorted(tempi)
        self._tempi = [tempi[beat] for beat in self._beats]
        self._starts = [0.0]
        for beat, following, tempo in zip(self._beats, self._beats[1:], self._tempi, strict=False):
            self._starts.append(self._starts[-1] + (following - beat) * 60 / tempo)

    def tempo(self, beat: float) -> float:
        return self._tempi[bisect_right(self._beats, beat) - 1]

    def seconds(self, beat: float) -> float:
        index = bisect_right(self._beats, beat) - 1
        return self._starts[index] + (beat - self._beats[index]) * 60 / self._tempi[index]
