"""Compare ampkit's reading of MusicXML files with Verovio's, note by note.

    pip install verovio
    git clone https://github.com/cuthbertLab/musicxmlTestSuite
    python scripts/checks/musicxml_suite.py musicxmlTestSuite/xmlFiles

Verovio is an engraver in C++, which shares no code with ampkit or music21. Its reading is taken
from the MEI and the timemap that it writes, with the repeats played out. Pitches, onsets and
lengths in quarter notes, and lyrics are compared. The exit status is 1 if a file differs in a way
that KNOWN does not explain.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ampkit.errors import BadFile
from ampkit.singing.score import read_score

_ID = "{http://www.w3.org/XML/1998/namespace}id"
_TOLERANCE = 0.002  # Quarter notes.

_MICROTONES = "Neither is exact: ampkit sings a nearest semitone, and warns"
_DURATIONS = "ampkit follows <duration>, and Verovio the printed value"
# Files of the test suite where the readings differ, each settled by reading the file itself.
KNOWN = {
    "01d": _MICROTONES,
    "01f": _MICROTONES,
    "22b": "By design, a hidden note with no syllable is silent, with a warning",
    "23c": _DURATIONS,
    "23d": _DURATIONS,
    "23f": _DURATIONS,
    "32a": "Verovio applies the accidental of an ornament to the note, against its <pitch>",
    "32c": "The note prints a sharp that its <pitch> lacks. ampkit follows <pitch>, and warns",
    "33a": "Verovio halves the notes of a tremolo, against their <duration>",
    "33e": _DURATIONS,
    "43d": "The voice crosses staves. ampkit sings one staff, and Verovio follows the voice",
    "71e": "Verovio gives tablature no pitch names",
    "72c": "Verovio keeps the first transposition after it has changed",
    "74a": _DURATIONS,
}
# Files that have notes, but are rightly refused.
REFUSED = {"31c": "has the tempo 1600", "32ad": "mismatched tag"}


class Sung(NamedTuple):
    """A note with its ties joined. Times are in quarter notes."""

    pitch: int
    beat: float
    quarters: float
    lyric: str

    def agrees_with(self, other: "Sung") -> bool:
        error = max(abs(self.beat - other.beat), abs(self.quarters - other.quarters))
        return (self.pitch, self.lyric) == (other.pitch, other.lyric) and error < _TOLERANCE


def letters(lyric: str) -> str:
    """Reduce a lyric to its letters, since readers differ in how they mark hyphens and elisions."""
    return "".join(filter(str.isalpha, lyric))


def ampkit_reading(path: Path) -> list[Sung]:
    notes, _ = read_score(path, None)
    return [Sung(x.pitch, x.beat, x.quarters, letters(x.lyric)) for x in notes if x.pitch]


def verovio_reading(path: Path) -> list[Sung]:
    """Return the top notes of the first layer, on the first staff that has lyrics."""
    import verovio  # type: ignore[import-not-found]

    verovio.enableLog(verovio.LOG_OFF)
    toolkit = verovio.toolkit()
    toolkit.setOptions({"breaks": "none", "expandAlways": True, "header": "none"})
    compressed = path.suffix == ".mxl"
    loaded = toolkit.loadFile(str(path)) if compressed else toolkit.loadData(_plain(path))
    if not loaded:
        return []
    mei = ElementTree.fromstring(re.sub(r' xmlns="[^"]*"', "", toolkit.getMEI()))
    starts, ends = _times(toolkit.renderToTimemap())
    tied = {tie.get("endid", "").lstrip("#") for tie in mei.iter("tie")}
    sung: list[Sung] = []
    for event, semitones in _melody(mei):
        names = [note.attrib[_ID] for note in event.iter("note")]
        pitch, name = max((toolkit.getMIDIValuesForElement(x)["pitch"], x) for x in names)
        pitch += semitones
        verse = event.find(".//verse")
        lyric = "" if verse is None else letters("".join(verse.itertext()))
        if name in tied and sung and sung[-1].pitch == pitch and not lyric:
            sung[-1] = sung[-1]._replace(quarters=ends[name] - sung[-1].beat)
        else:
            sung.append(Sung(pitch, starts[name], ends[name] - starts[name], lyric))
    return sung


def _plain(path: Path) -> str:
    """Return a score without grace notes and arpeggios, which Verovio lets take time from notes."""
    text = path.read_text("utf-8", "replace")
    notes = re.compile(r"<note[\s>].*?</note>", re.DOTALL)
    text = notes.sub(lambda note: "" if "<grace" in note[0] else note[0], text)
    return re.sub(r"<(non-)?arpeggiate[^>]*/>", "", text)


def _times(timemap: Any) -> tuple[dict[str, float], dict[str, float]]:
    starts = {name: entry["qstamp"] for entry in timemap for name in entry.get("on", ())}
    ends = {name: entry["qstamp"] for entry in timemap for name in entry.get("off", ())}
    return starts, ends


def _melody(mei: Element) -> Iterator[tuple[Element, int]]:
    """Yield the notes and chords that sound, each with the transposition of its staff."""
    worded = [int(x.attrib["n"]) for x in mei.iter("staff") if x.find(".//syl") is not None]
    number, semitones = str(min(worded, default=1)), 0
    for element in mei.iter():
        if element.tag == "staffDef" and element.get("n") == number:
            semitones = int(element.get("trans.semi", semitones))
        if element.tag == "staff" and element.get("n") == number:
            in_chords = set(element.iterfind(".//chord/note"))
            for event in element.iterfind("layer[1]//*"):
                if event.tag in ("note", "chord") and event not in in_chords and _sounds(event):
                    yield event, semitones


def _sounds(event: Element) -> bool:
    pitched = any(note.get("pname") for note in event.iter("note"))
    return pitched and not event.get("grace") and event.get("cue") != "true"


def compare(path: Path) -> tuple[str, str]:
    """Return the outcome for one file, and its detail."""
    name, theirs = path.name.partition("-")[0], verovio_reading(path)
    try:
        ours = ampkit_reading(path)
    except BadFile as error:
        cause = error.problem.cause
        if theirs and not (name in REFUSED and REFUSED[name] in cause):
            return "differs", f"Verovio has {len(theirs)} notes, but it {cause}"
        return "refused", cause
    difference = _difference(ours, theirs)
    if difference and name in KNOWN:
        return "explained", f"{difference}. {KNOWN[name]}"
    return "differs" if difference else "matched", difference


def _difference(ours: list[Sung], theirs: list[Sung]) -> str:
    for number, (one, other) in enumerate(zip(ours, theirs, strict=False), start=1):
        if not one.agrees_with(other):
            return f"note {number} is {tuple(one)}, and in Verovio {tuple(other)}"
    if len(ours) != len(theirs):
        return f"has {len(ours)} notes, and in Verovio {len(theirs)}"
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    counts: Counter[str] = Counter()
    for path in sorted(parser.parse_args().folder.glob("*.*")):
        outcome, detail = compare(path)
        if detail:
            print(f"{path.name}: {outcome}: {detail}")
        counts[f"refused: {detail}" if outcome == "refused" else outcome] += 1
    for outcome, count in counts.most_common():
        print(f"{count:5} {outcome}")
    return int(counts["differs"] > 0)


if __name__ == "__main__":
    sys.exit(main())
