"""From a MusicXML file to an XML tree that is within the limits."""

import io
import re
import zipfile
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, TreeBuilder
from xml.parsers import expat

from ampkit import limits
from ampkit.errors import BadFile
from ampkit.io import decode, read_bytes

EXPORT_AGAIN = "Export it again from your score editor"

# The encodings that an XML declaration may name. They are not guessed, since a few lyrics are too
# little text for chardet.
_CODE_PAGES = ("cp932", "cp1252", "latin1", "cp1250", "cp1251", "gbk", "big5", "cp949", "euc-kr")
_DECLARATION = re.compile(r"<\?xml\s[^<>]*>")
_LARGEST = {"beats": 64, "beat-type": 256, "staves": 16, "staff": 16, "octave": 9, "fifths": 14}


def read_document(path: Path, encoding: str | None) -> Element:
    """Return the score as a <score-partwise>, whether or not it is compressed or timewise."""
    raw = read_bytes(path)
    if raw.startswith(b"PK"):  # A zip archive, whatever the file is called.
        raw = _unzip(raw, path)
    root = _parse(decode(raw, path, encoding, _CODE_PAGES, guess=False), path)
    if root.tag == "score-timewise":
        root = _partwise(root)
    if root.tag != "score-partwise":
        cause = f"cannot be read as MusicXML (it is a <{root.tag[:40]}>)"
        raise BadFile(path, cause, "Export the score as MusicXML from your score editor")
    _check_sizes(root, path)
    return root


def total(text: str) -> float:
    """Add up the numbers in `text`, since a metre may be written as 3+2."""
    return sum(map(float, re.findall(r"\d+\.?\d*", text)))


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
        raise BadFile(path, f"cannot be unpacked ({str(error)[:80]})", EXPORT_AGAIN) from error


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
        raise BadFile(path, cause, EXPORT_AGAIN, parser.CurrentLineNumber)

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse
    try:
        # Drop the declaration: the text is already decoded, and expat rejects blanks before it.
        parser.Parse(_DECLARATION.sub("", text, count=1), True)
    except expat.ExpatError as error:
        cause = f"cannot be read as MusicXML ({expat.ErrorString(error.code)})"
        raise BadFile(path, cause, EXPORT_AGAIN, error.lineno) from error
    return builder.close()


def _partwise(timewise: Element) -> Element:
    """Turn bars that hold parts into parts that hold bars."""
    root = Element("score-partwise")
    root.extend(timewise.findall("part-list"))
    parts: dict[str, Element] = {}
    for measure in timewise.iterfind("measure"):
        for position, music in enumerate(measure.iterfind("part")):
            name = music.get("id", str(position))
            if name not in parts:
                parts[name] = SubElement(root, "part", id=name)
            SubElement(parts[name], "measure", number=measure.get("number", "")).extend(music)
    return root


def _check_sizes(root: Element, path: Path) -> None:
    limits.check_count(path, len(root.findall("part")), limits.PARTS, "<part> elements")
    symbols = sum(1 + len(measure) for measure in root.iter("measure"))
    limits.check_count(path, symbols, limits.SCORE_SYMBOLS, "bars, notes and marks")
    for measure in root.iterfind("part/measure"):
        bar = f"bar {measure.get('number', '')[:20]}"
        for element in measure.iter():
            limit = limits.BAR_SYMBOLS if element is measure else limits.NOTE_DETAILS
            limits.check_count(path, len(element), limit, f"elements in one place, in {bar}")
            largest = _LARGEST.get(element.tag)
            if largest and total(element.text or "") > largest:
                text = (element.text or "")[:20]
                cause = f"{bar} has <{element.tag}>{text}, and the limit is {largest}"
                raise BadFile(path, cause, "Correct that bar")
