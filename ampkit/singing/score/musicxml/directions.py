"""What is printed over the staves, as plain text, and the metronome marks in it.

Editors write a note value as an element, a SMuFL glyph or name, a Unicode character, a letter in a
music font, or a word. Each becomes its length in quarter notes, in braces: "{1}. = 60".
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from ampkit.singing.score.musicxml.measures import Mark, Measure, decimal

_TYPES = {"long": 16, "breve": 8, "whole": 4, "half": 2, "quarter": 1, "eighth": 0.5, "8th": 0.5}
_TYPES |= {"16th": 0.25, "32nd": 0.125, "64th": 0.0625, "doublewhole": 8}
# The letters are notes in Finale's and Sibelius's fonts, and a scanner takes ♩ for J.
_WORDS = _TYPES | {"w": 4, "h": 2, "q": 1, "e": 0.5, "x": 0.25, "j": 1, "qtr": 1}
_WORDS |= {"semibreve": 4, "minim": 2, "crotchet": 1, "quaver": 0.5, "semiquaver": 0.25}
_WORDS |= {"halbe": 2, "viertel": 1, "achtel": 0.5, "blanche": 2, "noire": 1, "croche": 0.5}
_WORDS |= {"1/2": 2, "1/4": 1, "3/8": 1.5, "1/8": 0.5, "sixteenth": 0.25}
_WORDS |= {"blanca": 2, "negra": 1, "corchea": 0.5, "minima": 2, "semiminima": 1, "croma": 0.5}
_WORDS |= {
    "二分音符": 2,
    "四分音符": 1,
    "八分音符": 0.5,
    "2分音符": 2,
    "4分音符": 1,
    "8分音符": 0.5,
}
# Unicode's notes as NFKC leaves them, longest first, and then SMuFL's two sets.
_GLYPHS = {
    "\U0001d158\U0001d165\U0001d16f|\ueca9|\uecaa|\ue1d9|\ue1da": "{0.25}",
    "\U0001d158\U0001d165\U0001d16e|♪|\ueca7|\ueca8|\ue1d7|\ue1d8": "{0.5}",
    "\U0001d158\U0001d165|♩|\ueca5|\ueca6|\ue1d5|\ue1d6": "{1}",
    "\U0001d157\U0001d165|\ueca3|\ueca4|\ue1d3|\ue1d4": "{2}",
    "\U0001d15d|\ueca2|\ue1d2": "{4}",
    "♫": "{0.5}{0.5}",
    "♬": "{0.25}{0.25}",
    "\U0001d16d|\uecb7|\ue1e7|[·・]|(?:met)?augmentationdot": ".",
    "≈|≒|≃|≅|\\bequals\\b": "=",
    "⁄": "/",
}
_SMUFL_NAME = re.compile(rf"(?:met)?note({'|'.join(_TYPES)})(?:up|down)?")
_NAMED = rf"(dotted[- ]|付点)?({'|'.join(sorted(_WORDS, key=len, reverse=True))})([dk]|[- ]note)?"
_NAME_ON_LEFT = re.compile(rf"(?<![a-z\d/]){_NAMED}(?=[ .]{{0,4}}=|(?<=note) \d)")
_NAME_ON_RIGHT = re.compile(rf"(?<== ){_NAMED}(?![\w/]|\.? ?\d)")

_NOTE = r"\{([\d.]{1,20})\}((?: ?\.){0,3})"
_NOTES = r"(?:\{[\d.]{1,20}\}[ .+‿⁀_3]{0,8}){1,4}"
_CIRCA = r"(?:c|ca|cca|circa|approx|approximately|about|around|env|environ|etwa|約|~)\.? ?"
_ABOUT = f"(?:{_CIRCA})?"
_NUMBER = r"(?P<number>\d{1,9}(?:[.,]\d{1,9})?)(?![\d/:%]|st|nd|rd|th)"
_RANGE = r"(?: ?(?:[-–—~〜]|to) ?\d{1,4})?"
_EQUATION = re.compile(rf"(?P<left>{_NOTES})\s?=\s?(?P<right>{_NOTES})")
# Where the mark is incomplete, only two or three digits are taken for a tempo.
_LIKELY = rf"{_ABOUT}(?=\d{{2,3}}(?!\d)){_NUMBER}"
_RATES = [
    re.compile(rf"(?P<notes>{_NOTES})\s?{_ABOUT}=\s{{0,2}}[(\[]?{_ABOUT}{_NUMBER}"),
    # Every language has its own words and signs for "about".
    re.compile(rf"(?P<notes>{_NOTES})=[^\d{{\n]{{0,12}}{_LIKELY}"),
    re.compile(rf"(?P<notes>\{{[\d.]{{1,20}}\}}[ .]{{0,4}})(?:[-–:] ?)?{_LIKELY}"),
    re.compile(rf"(?<![\d.,]){_LIKELY}{_RANGE} = (?P<notes>{_NOTES})"),
    re.compile(rf"(?<![\d.,]){_NUMBER}{_RANGE} ?(?:b\.?p\.?m|(?:beats|quarter notes) per min)"),
    re.compile(rf"(?<![a-z])(?:bpm|m\. ?m\.?|mm|tempo|テンポ|速度) ?[=:]? ?{_LIKELY}"),
    # The note is in a font that was lost, or was never typed.
    re.compile(rf"(?:^|[^\w\s]) ?= ?{_LIKELY}", re.MULTILINE),
    re.compile(rf"^\(?(?={_CIRCA}){_LIKELY}{_RANGE}\)?$", re.MULTILINE),
]
# "mm. 12-16" are bars, where "M.M. 60" is Maelzel's metronome.
_BARS = re.compile(r"\bmm\.? ?(?=\d)")


@dataclass(frozen=True)
class Direction:
    """One mark over a staff, or several at the same beat."""

    index: int  # Which of the written bars it is in.
    beat: float
    measure: Measure
    text: str  # In lower case, with a line for each <direction>.
    quote: str  # The words as they are printed, for messages.
    sounds: list[Element]


def read_directions(measures: Sequence[Measure]) -> list[Direction]:
    """Read a part's marks. Those at one beat are read as one, since editors split a text."""
    directions = []
    for index, measure in enumerate(measures):
        at_beat: dict[float, list[Mark]] = defaultdict(list)
        for mark in measure.marks:
            at_beat[mark.beat].append(mark)
        directions += [read_direction(marks, measure, index) for marks in at_beat.values()]
    return [direction for direction in directions if direction.text or direction.sounds]


def read_direction(marks: Sequence[Mark], measure: Measure, index: int) -> Direction:
    text = _values("\n".join(filter(None, (_text(mark.element) for mark in marks))))
    inside = [element for mark in marks for element in mark.element.iter()]
    words = " ".join(x.text or "" for x in inside if x.tag in ("words", "per-minute"))
    sounds = [element for element in inside if element.tag == "sound"]
    return Direction(index, marks[0].beat, measure, text, " ".join(words.split())[:40], sounds)


def metronome_rate(text: str) -> tuple[float | None, float] | None:
    """Find a mark such as "♩ = c. 60-66".

    Return its note in quarter notes, or None if it shows none, and the first of its numbers.
    """
    for pattern in _RATES:
        found = pattern.search(text)
        if found:
            notes = found.groupdict().get("notes")
            return sum(_lengths(notes)) if notes else None, decimal(found["number"]) or 0.0
    return None


def equation(text: str) -> tuple[list[float], list[float]] | None:
    """Find a mark such as "♩ = ♩.", and return the lengths of the notes on each side."""
    found = _EQUATION.search(text)
    return (_lengths(found["left"]), _lengths(found["right"])) if found else None


def _lengths(notes: str) -> list[float]:
    lengths = [
        float(value) * (2 - 0.5 ** dots.count(".")) for value, dots in re.findall(_NOTE, notes)
    ]
    return [sum(lengths)] if re.search("[+‿⁀_]", notes) else lengths


def _text(direction: Element) -> str:
    pieces = []
    for element in direction.iterfind("direction-type/*"):
        if element.tag == "metronome":
            pieces.append(_metronome(element))
        elif element.tag in ("words", "symbol"):
            pieces.append(_plain(element.text))
    # A change of font may fall inside a number, and otherwise comes between words.
    text = re.sub(r"(?<=\d)\0(?=\d)", "", "\0".join(pieces))
    return " ".join(text.replace("\0", " ").split())


def _plain(text: str | None) -> str:
    text = _BARS.sub("bars ", unicodedata.normalize("NFKC", text or ""))
    # MuseScore leaves its own markup in some exports, and a link may hold "q=60".
    return re.sub(r"<[^<>]{1,60}>|https?://\S*|[{}]", " ", text).lower()


def _metronome(metronome: Element) -> str:
    text = ""
    for child in metronome:
        if child.tag == "beat-unit":
            text += (" = " if text else "") + _value(child.text)
        elif child.tag == "beat-unit-dot":
            text += "."
        elif child.tag == "beat-unit-tied":
            dots = "." * len(child.findall("beat-unit-dot"))
            text += "+" + _value(child.findtext("beat-unit")) + dots
        elif child.tag == "per-minute":
            text += " = " + _plain(child.text).lstrip("= ")
        elif child.tag == "metronome-relation":
            text += " = "
        elif child.tag == "metronome-note":
            text += _metronome_note(child)
    return text


def _metronome_note(note: Element) -> str:
    actual = decimal(note.findtext("metronome-tuplet/actual-notes")) or 1
    normal = decimal(note.findtext("metronome-tuplet/normal-notes")) or 1
    dots = "." * len(note.findall("metronome-dot"))
    tie = "+" if note.find("metronome-tied[@type='start']") is not None else ""
    return _value(note.findtext("metronome-type"), normal / actual) + dots + tie


def _value(name: str | None, scale: float = 1.0) -> str:
    quarters = _TYPES.get((name or "").strip(), 0) * scale
    return f"{{{quarters:.12f}}}" if quarters > 1e-6 else "?"


def _values(text: str) -> str:
    """Write every note value in `text` as its length."""

    def named(found: re.Match[str]) -> str:
        dotted = found[1] or found[3] in ("d", "k")
        return f"{{{_WORDS[found[2]]}}}" + ("." if dotted else "")

    for glyphs, value in _GLYPHS.items():
        text = re.sub(glyphs, value, text)
    text = _SMUFL_NAME.sub(lambda found: _value(found[1]), text)
    text = _NAME_ON_LEFT.sub(named, text)
    return _NAME_ON_RIGHT.sub(named, re.sub(" ?= ?", " = ", text))
