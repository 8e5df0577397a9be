"""Reading MusicXML. The tree is bounded and pruned first, so that music21 takes linear time."""

import io
import itertools
import re
import warnings
import zipfile
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, TreeBuilder
from xml.parsers import expat

from ampkit import limits
from ampkit.errors import BadFile, Problem
from ampkit.io import decode, read_bytes
from ampkit.singing.score.melody import DEFAULT_TEMPO, TEMPI, TOO_LONG, Bar, Note
from ampkit.singing.score.repeats import playing_order

_REMEDY = "Export it again from your score editor"
_LONGEST_BEAT = 6  # The longest beat of a metronome mark, in quarter notes: a dotted whole note.
# The encodings that an XML declaration may name. They are not guessed, since a few lyrics are too
# little text for chardet.
_CODE_PAGES = ("cp932", "cp1252", "latin1", "cp1250", "cp1251", "gbk", "big5", "cp949", "euc-kr")
_DECLARATION = re.compile(r"<\?xml\s[^<>]*>")
# The child elements that affect the melody. All others are dropped, since music21 takes quadratic
# time on slurs.
_KEPT = {
    "measure": {"note", "backup", "forward", "direction", "attributes", "sound", "barline"},
    "note": {"pitch", "unpitched", "rest", "chord", "grace", "cue", "duration", "tie", "voice"}
    | {"type", "dot", "time-modification", "staff", "notations", "lyric"},
    "notations": {"tuplet", "tied"},
    "direction-type": {"words", "metronome", "segno", "coda"},
}
# Upper limits. music21 makes an object for each beat, staff and sharp, and wraps high pitches.
_LARGEST = {"beats": 64, "beat-type": 256, "staves": 16, "staff": 16, "octave": 9, "fifths": 14}


def read_musicxml(
    path: Path, encoding: str | None = None, part: str | None = None
) -> tuple[list[Note], list[Problem]]:
    """Return the notes of `part`, or else of the first part with lyrics, and any warnings."""
    root = _read_tree(path, encoding)
    order, problems = playing_order(root, path)
    _check_length(root, order, path)
    parts = list(_music21_score(root, path).parts)
    chosen, others = _choose(parts, part, path)
    measures = [] if chosen is None else _measures(chosen)
    order = [index for index in order if index < len(measures)]
    if not order:
        return [], []
    bars = _bars(measures, order)
    tempo_map, passes = _TempoMap(parts, order, bars, path), Counter(order)
    unsung = [x.number for i, x in enumerate(measures) if len(_verses(x)) > max(passes[i], 1)]
    if unsung:
        cause = f"has more verses than repeats from bar {unsung[0]}"
        problems.append(Problem(path, cause, "The further verses are left out"))
    notes: list[Note] = []
    crowded: dict[int, None] = {}
    for bar, beat, lyric, element in _events(measures, order, bars):
        quarters = float(element.quarterLength)
        start = tempo_map.seconds(beat)
        seconds = tempo_map.seconds(beat + quarters) - start
        pitches = {p.midi for p in getattr(element, "pitches", ())}
        pitch, chord = max(pitches, default=None), len(pitches) > 1
        note = Note(pitch, lyric, start, seconds, beat, quarters, tempo_map.tempo(beat), bar, chord)
        last = notes[-1] if notes else None
        overlaps = last is not None and beat < last.beat + last.quarters - 1e-6
        if pitch is not None and (chord or overlaps):
            crowded[bar.number] = None
        tied = element.tie is not None and element.tie.type != "start" and not lyric
        if overlaps:
            continue
        # Join tied notes here, since music21's stripTies takes time quadratic in the song's length.
        if last and last.pitch == pitch and (tied or pitch is None):
            notes[-1] = last.extended(seconds, quarters)
        else:
            notes.append(note)
    overfull = sorted({note.bar.number for note in notes if _is_overfull(note.bar)})
    if overfull:
        cause = f"bar {', '.join(map(str, overfull))} is longer than its metre"
        problems.append(Problem(path, cause, "All its notes are kept, so what follows is later"))
    if crowded:
        cause = f"bar {', '.join(map(str, crowded))} has more than one note at a time"
        problems.append(Problem(path, cause, "Only the first voice's top note is used"))
    return notes, problems + others


def _read_tree(path: Path, encoding: str | None) -> Element:
    raw = read_bytes(path)
    raw = _unzip(raw, path) if path.suffix.lower() == ".mxl" else raw
    root = _parse(decode(raw, path, encoding, _CODE_PAGES, guess=False), path)
    if root.tag != "score-partwise":
        raise BadFile(path, f"cannot be read as MusicXML (it is a <{root.tag[:40]}>)", _REMEDY)
    _prune(root)
    _check_sizes(root, path)
    return root


def _check_length(root: Element, order: Sequence[int], path: Path) -> None:
    """Refuse a score that is too long even at its fastest tempo, before music21 takes seconds."""
    tempi = [_total(sound.get("tempo", "")) for sound in root.iter("sound")]
    tempi += [_LONGEST_BEAT * _total(mark.text or "") for mark in root.iter("per-minute")]
    quarters, divisions = [], 1.0
    for measure in root.iterfind("part[1]/measure"):
        divisions = _total(measure.findtext("attributes/divisions") or "") or divisions
        moves = (
            _total(element.findtext("duration") or "") * (-1 if element.tag == "backup" else 1)
            for element in measure
            if element.find("chord") is None
        )
        quarters.append(sum(moves) / divisions)
    played = sum(quarters[index] for index in order if index < len(quarters))
    limits.check_seconds(path, played * 60 / max([DEFAULT_TEMPO, *tempi]), TOO_LONG)


def _unzip(raw: bytes, path: Path) -> bytes:
    def member(archive: zipfile.ZipFile, name: str) -> bytes:
        info = archive.getinfo(name)
        limits.check_bytes(path, info.file_size, limits.TEXT_BYTES, "unpacks to")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # Other compression methods would unpack without a size limit.
            raise zipfile.BadZipFile("it is not deflated")
        # Limit the read, since the stated size may be false.
        return archive.open(info).read(info.file_size + 1)

    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            container = _parse(decode(member(archive, "META-INF/container.xml"), path, None), path)
            names = (element.get("full-path") for element in container.iter())
            return member(archive, next(filter(None, names), "the score"))
    except BadFile:
        raise
    except Exception as error:  # zipfile raises many exception types for a damaged archive.
        raise BadFile(path, f"cannot be unpacked ({str(error)[:80]})", _REMEDY) from error


def _parse(text: str, path: Path) -> Element:
    builder, parser = TreeBuilder(), expat.ParserCreate()
    depth = elements = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, elements
        depth, elements = depth + 1, elements + 1
        line = parser.CurrentLineNumber
        limits.check_count(path, depth, limits.XML_DEPTH, "nested elements", line)
        limits.check_count(path, elements, limits.XML_ELEMENTS, "elements", line)
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse(*_: object) -> None:
        cause = "declares an XML entity or attribute, which could expand or read another file"
        raise BadFile(path, cause, _REMEDY, parser.CurrentLineNumber)

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse
    try:
        # Drop the declaration: the text is already decoded, and expat rejects blanks before it.
        parser.Parse(_DECLARATION.sub("", text, count=1), True)
    except expat.ExpatError as error:
        cause = f"cannot be read as MusicXML ({expat.ErrorString(error.code)})"
        raise BadFile(path, cause, _REMEDY, error.lineno) from error
    return builder.close()


def _prune(root: Element) -> None:
    for tag, kept in _KEPT.items():
        for element in root.iter(tag):
            element[:] = [child for child in element if child.tag in kept]
    for direction in root.iter("direction"):
        # Drop the printed metronome mark if <sound> gives a tempo. music21 would prefer the mark,
        # even one that it cannot read, such as "ca. 60".
        sounding = direction.find("sound[@tempo]") is not None
        for kind in direction.iter("direction-type"):
            kind[:] = [child for child in kind if not (sounding and child.tag == "metronome")]
            if len(kind) == 0:
                SubElement(kind, "words")
    for transpose in root.iter("transpose"):
        if transpose.find("diatonic") is None and transpose.findtext("chromatic") == "0":
            # music21 needs both <chromatic> and <diatonic>.
            SubElement(transpose, "diatonic").text = "0"


def _check_sizes(root: Element, path: Path) -> None:
    for tag in ("part", "score-part", "part-group", "credit"):
        limits.check_count(path, sum(1 for _ in root.iter(tag)), limits.PARTS, f"<{tag}> elements")
    symbols = sum(1 + len(measure) for measure in root.iter("measure"))
    limits.check_count(path, symbols, limits.SCORE_SYMBOLS, "bars, notes and marks")
    for measure in root.iter("measure"):
        bar = f"bar {measure.get('number', '')[:20]}"
        for element in measure.iter():
            limit = limits.BAR_SYMBOLS if element is measure else limits.NOTE_DETAILS
            limits.check_count(path, len(element), limit, f"elements in one place, in {bar}")
            largest = _LARGEST.get(element.tag)
            if largest and _total(element.text or "") > largest:
                text = (element.text or "")[:20]
                cause = f"{bar} has <{element.tag}>{text}, and the limit is {largest}"
                raise BadFile(path, cause, "Correct that bar")


def _total(text: str) -> float:
    """Add up the numbers in `text`, since a metre may be written as 3+2."""
    return sum(map(float, re.findall(r"\d+\.?\d*", text)))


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
    problems = [Problem(path, cause, "The first is used")] if len(sung) > 1 else []
    return parts[sung[0] - 1] if sung else next(iter(parts), None), problems


def _is_overfull(bar: Bar) -> bool:
    ratios = re.findall(r"(\d+)/(\d+)", bar.metre)  # A metre such as 3/8+2/8 has several ratios.
    return bar.quarters > sum(4 * int(beats) / int(unit) for beats, unit in ratios) + 1e-3


def _music21_score(root: Element, path: Path) -> Any:
    # music21 takes over a second to import, and is not needed when the labels are cached.
    from music21.musicxml.xmlToM21 import MusicXMLImporter, PartParser

    class Importer(MusicXMLImporter):
        def xmlPartToPart(self, mxPart: Element, mxScorePart: Element) -> Any:
            parser = PartParser(mxPart, mxScorePart, self)
            # Turn off sorting, which would take quadratic time as bars are added.
            parser.stream.isSorted = parser.stream.autoSort = False
            parser.parse()
            return parser.stream if parser.appendToScoreAfterParse else None

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # music21's warnings are only about engraving.
            # Avoid music21's `converter.parse`, which keeps pickles in the temporary folder.
            importer = Importer()
            importer.xmlRootToScore(root, importer.stream)
            for part in importer.stream.parts:
                if part.atSoundingPitch is False:
                    part.toSoundingPitch(inPlace=True)
            return importer.stream
    except Exception as error:  # music21 raises many exception types for a damaged file.
        raise BadFile(path, f"cannot be read as MusicXML ({str(error)[:100]})", _REMEDY) from error


def _measures(part: Any) -> list[Any]:
    return list(part.getElementsByClass("Measure"))


def _bars(measures: list[Any], order: list[int]) -> list[Bar]:
    """List the bars in playing order, each with the metre and key in force where it is written."""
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
                if element.quarterLength > 0:  # A grace note's lyric goes to the next note.
                    events.append((bar, bar.start + float(element.offset), waiting, element))
                    waiting = ""
    return sorted(events, key=lambda event: (event[1], not event[2]))


def _lyrics(measures: list[Any], verse: int) -> dict[int, str]:
    """Return the lyrics of `verse` in the first of two bars, by each note's `id`.

    A note that the verse skips gets no lyric, and so holds the last vowel. After the verse's last
    syllable, the first verse's lyrics are used.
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


class _TempoMap:
    """Converts beats to seconds. It reads all parts, since editors write the tempo in only one."""

    def __init__(self, parts: list[Any], order: list[int], bars: list[Bar], path: Path) -> None:
        # Tempo changes by bar index, then by beat in the bar.
        changes: dict[int, dict[float, float]] = defaultdict(dict)
        for index, measure in (x for part in parts for x in enumerate(_measures(part))):
            for mark in measure["MetronomeMark"]:
                if (mark.number or mark.numberSounding) and (tempo := mark.getQuarterBPM()):
                    if not TEMPI[0] <= tempo <= TEMPI[1]:
                        cause = f"bar {measure.number} has the tempo {tempo:g}"
                        raise BadFile(path, cause, f"Give it one from {TEMPI[0]} to {TEMPI[1]}")
                    changes[index][float(mark.getOffsetInHierarchy(measure))] = float(tempo)
        tempo = DEFAULT_TEMPO
        # Record the tempo at the start of every bar, since a repeat or a jump may land there.
        for index in range(max(order) + 1):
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
