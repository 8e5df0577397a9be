"""From a MusicXML file to a tree that music21 reads in time linear in its size."""

import io
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, TreeBuilder
from xml.parsers import expat

from ampkit import limits
from ampkit.errors import BadFile
from ampkit.files import decode, read_bytes
from ampkit.singing.melody import DEFAULT_TEMPO, TOO_LONG

REMEDY = "Export it again from your score editor"
_LONGEST_BEAT = 6  # Quarters: a dotted whole note.
# The code page that a declaration means. Unicode is told by the bytes, since a file that has been
# saved again keeps its old declaration.
_DECLARED = {
    rb"1252|8859-1\b|latin-?1\b": "cp1252",
    rb"gb": "gb18030",
    rb"big5": "big5",
    rb"euc-kr|949": "cp949",
    rb"1251": "cp1251",
    rb"1250": "cp1250",
}
_DECLARATION = re.compile(r"<\?xml\s[^<>]*>")
# What bears on the melody. The rest is engraving, on whose slurs music21 takes quadratic time.
_KEPT = {
    "measure": {"note", "backup", "forward", "direction", "attributes", "sound", "barline"},
    "note": {"pitch", "unpitched", "rest", "chord", "grace", "cue", "duration", "tie", "voice"}
    | {"type", "dot", "time-modification", "staff", "notations", "lyric"},
    "notations": {"tuplet", "tied"},
    "direction-type": {"words", "metronome", "segno", "coda"},
}
# music21 builds something for every beat, staff and sharp, and folds a pitch into MIDI's range.
_LARGEST = {"beats": 64, "beat-type": 256, "staves": 16, "staff": 16, "octave": 9, "fifths": 14}


def read_tree(path: Path, encoding: str | None) -> Element:
    raw = read_bytes(path)
    raw = _unzip(raw, path) if path.suffix.lower() == ".mxl" else raw
    pages = [
        page
        for names, page in _DECLARED.items()
        if re.search(rb"""encoding=["'][\w-]*(%s)""" % names, raw[:200], re.IGNORECASE)
    ]
    root = _parse(decode(raw, path, encoding, pages or ["cp932"]), path)
    if root.tag != "score-partwise":
        raise BadFile(path, f"cannot be read as MusicXML (it is a <{root.tag[:40]}>)", REMEDY)
    _prune(root)
    _check_sizes(root, path)
    return root


def check_length(root: Element, order: Sequence[int], path: Path) -> None:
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
            raise zipfile.BadZipFile("it is not deflated")  # Python unpacks others with no bound.
        return archive.open(info).read(info.file_size + 1)  # Bounded, since the size may be a lie.

    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            container = _parse(decode(member(archive, "META-INF/container.xml"), path, None), path)
            names = (element.get("full-path") for element in container.iter())
            return member(archive, next(filter(None, names), "the score"))
    except BadFile:
        raise
    except Exception as error:  # zipfile lets many kinds out of a damaged archive.
        raise BadFile(path, f"cannot be unpacked ({str(error)[:80]})", REMEDY) from error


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
        raise BadFile(path, cause, REMEDY, parser.CurrentLineNumber)

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse
    try:
        # The declaration is only allowed first of all, and the text no longer has its encoding.
        parser.Parse(_DECLARATION.sub("", text, count=1), True)
    except expat.ExpatError as error:
        cause = f"cannot be read as MusicXML ({expat.ErrorString(error.code)})"
        raise BadFile(path, cause, REMEDY, error.lineno) from error
    return builder.close()


def _prune(root: Element) -> None:
    for tag, kept in _KEPT.items():
        for element in root.iter(tag):
            element[:] = [child for child in element if child.tag in kept]
    for direction in root.iter("direction"):
        # music21 would prefer the printed mark, even one that it cannot read, such as "ca. 60".
        sounding = direction.find("sound[@tempo]") is not None
        for kind in direction.iter("direction-type"):
            kind[:] = [child for child in kind if not (sounding and child.tag == "metronome")]
            kind.extend([Element("words")] * (len(kind) == 0))
    for transpose in root.iter("transpose"):
        if transpose.find("diatonic") is None and transpose.findtext("chromatic") == "0":
            SubElement(transpose, "diatonic").text = "0"  # music21 needs both intervals.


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
            if (largest := _LARGEST.get(element.tag)) and _total(element.text or "") > largest:
                text = (element.text or "")[:20]
                cause = f"{bar} has <{element.tag}>{text}, and the limit is {largest}"
                raise BadFile(path, cause, "Correct that bar")


def _total(text: str) -> float:
    """A metre may be a sum, such as 3+2."""
    return sum(map(float, re.findall(r"\d+\.?\d*", text)))
