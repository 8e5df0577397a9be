"""A melody, and how to read one from MusicXML. The only module that imports music21."""

import io
import re
import warnings
import zipfile
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ampkit.errors import BadFile, Problem
from ampkit.files import decode, read_bytes

SUFFIXES = (".musicxml", ".mxl", ".xml")
_DEFAULT_TEMPO = 120.0
# It names an encoding that decoded text no longer has, and that the parser may refuse.
_DECLARATION = re.compile(r"<\?xml\s[^>]*>")
_DIRECTION = re.compile(r"<direction[\s>].*?</direction>", re.DOTALL)
_METRONOME = re.compile(r"<metronome[\s>].*?</metronome>", re.DOTALL)


@dataclass(frozen=True)
class Bar:
    number: int  # As printed.
    start: float  # In quarter notes from the start of the piece, with repeats played out.
    quarters: float
    metre: str
    fifths: int  # Sharps in the key signature; negative for flats.


@dataclass(frozen=True)
class Note:
    """A note with its ties joined, or a rest if `pitch` is None."""

    pitch: int | None
    lyric: str
    start: float  # Seconds.
    seconds: float
    beat: float  # Quarter notes, counted as `Bar.start` is.
    quarters: float
    tempo: float
    bar: Bar


def read_musicxml(path: Path, encoding: str | None = None) -> tuple[list[Note], list[Problem]]:
    """Read the first part that has lyrics as one voice, and say what had to be left out."""
    score, problems = _play_out_repeats(_parse(path, encoding), path)
    parts = list(score.parts)
    sung = [part for part in parts if any(note.lyrics for note in part.recurse().notes)]
    clock = _Clock(score)
    notes: list[Note] = []
    crowded: dict[int, None] = {}
    for bar, beat, lyric, element in _events((sung or parts)[0]) if parts else ():
        quarters = float(element.quarterLength)
        start, seconds = clock.seconds(beat), clock.seconds(beat + quarters) - clock.seconds(beat)
        pitch = max((p.midi for p in getattr(element, "pitches", ())), default=None)
        note = Note(pitch, lyric, start, seconds, beat, quarters, clock.tempo(beat), bar)
        last = notes[-1] if notes else None
        overlaps = last is not None and beat < last.beat + last.quarters - 1e-6
        if pitch is not None and (element.isChord or overlaps):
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
    if all(note.pitch is None for note in notes):
        raise BadFile(path, "has no notes", "Export the score again, with the sung part")
    if crowded:
        cause = f"bar {', '.join(map(str, crowded))} has more than one note at a time"
        problems.append(Problem(path, cause, "Only the first voice's top note is used"))
    return notes, problems


def _parse(path: Path, encoding: str | None) -> Any:
    from music21 import converter  # Takes over a second, and is not needed with a warm cache.

    raw = read_bytes(path)
    try:
        text = decode(_unzip(raw) if path.suffix.lower() == ".mxl" else raw, path, encoding)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about engraving.
            # Given a path, music21 would write and load pickles in the temporary folder.
            return converter.parseData(_tidy(text), format="musicxml")
    except BadFile:
        raise
    except Exception as error:  # music21 lets every kind of exception out of a damaged file.
        line = getattr(error, "position", [None])[0]
        cause = f"cannot be read as MusicXML ({error})"
        raise BadFile(path, cause, "Export it again from your score editor", line) from error


def _tidy(text: str) -> str:
    def keep_sounding_tempo(direction: re.Match[str]) -> str:
        # music21 would prefer the printed mark, even one that it cannot read, such as "ca. 60".
        return (
            _METRONOME.sub("<words/>", direction[0]) if "tempo=" in direction[0] else direction[0]
        )

    return _DIRECTION.sub(keep_sounding_tempo, _DECLARATION.sub("", text))


def _play_out_repeats(score: Any, path: Path) -> tuple[Any, list[Problem]]:
    from music21.exceptions21 import Music21Exception

    try:
        return (score.expandRepeats() if score["RepeatMark"] else score), []
    except Music21Exception:
        return score, [Problem(path, "has repeat signs that do not pair up", "They are ignored")]


def _unzip(raw: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        container = ElementTree.fromstring(archive.read("META-INF/container.xml"))
        return archive.read(next(filter(None, (x.get("full-path") for x in container.iter()))))


def _events(part: Any) -> list[tuple[Bar, float, str, Any]]:
    """List (bar, beat, lyric, note or rest) in time order; at one beat, lyrics come first."""
    events, metre, fifths = [], "4/4", 0
    visits: Counter[int] = Counter()
    for measure in part.getElementsByClass("Measure"):
        visits[measure.number] += 1
        metre = measure.timeSignature.ratioString if measure.timeSignature else metre
        fifths = (measure.keySignature.sharps or 0) if measure.keySignature else fifths
        start = float(measure.offset)
        bar = Bar(measure.number, start, float(measure.quarterLength), metre, fifths)
        voices = list(measure.voices) or [measure]
        for rank, voice in enumerate(voices):
            events += [
                (bar, start + float(element.offset), _lyric(element, visits[bar.number]), element)
                for element in (voice.notes if rank else voice.notesAndRests)
                if element.quarterLength > 0  # Not a grace note or a chord symbol.
            ]
    return sorted(events, key=lambda event: (event[1], not event[2]))


def _lyric(element: Any, verse: int) -> str:
    texts = {lyric.number: (lyric.text or "").strip() for lyric in element.lyrics}
    return texts.get(verse, next(iter(texts.values()), ""))


class _Clock:
    """Converts beats to seconds, by the tempi of all parts: editors write them in only one."""

    def __init__(self, score: Any) -> None:
        tempi = {0.0: _DEFAULT_TEMPO}
        for mark in score["MetronomeMark"]:
            if tempo := mark.getQuarterBPM():
                tempi[float(mark.getOffsetInHierarchy(score))] = float(tempo)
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
