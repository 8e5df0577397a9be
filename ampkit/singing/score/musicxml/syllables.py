"""The syllables under a note, by the line of text that each is in."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

from ampkit import limits
from ampkit.singing.score.melody import ELISION
from ampkit.singing.score.musicxml.measures import Chord, times_only

CHORUS = 0  # The line of words that every verse shares.
_TRANSLATION = 1000  # Added to the line of a translation, to put it after every verse.
# A lyric is cut here to save time. That is still over the limit, so it will be refused if sung.
_ENOUGH = 5 * limits.LYRIC_CHARACTERS

_LATIN = "A-Za-zÀ-ɏ"
# A letter of an alphabet. After kana a hyphen is a long vowel, and before them UTAU's prefix.
_LETTER = rf"[{_LATIN}Ͱ-ԯḀ-ỿ'’]"
_HYPHEN = "[-‐‑\u00ad]"
# Underties, SMuFL's elisions, no-break spaces, and the marks that are typed for want of them.
_JOINT = re.compile(rf"[‿⁀\u035c\ue550-\ue552\u00a0\u202f]|(?<=[{_LATIN},])[_~](?=[a-zà-ɏ])")
_HINT = re.compile(r"\[[^\[\]]*\]")  # Phonemes, as in "read[r eh d]", which no joint divides.
# "1.", "(2)", "1.-3.", "1,2.", "1番" or "II." before a verse's first syllable.
_VERSE_LABEL = re.compile(
    r"[(（]?\d{1,2}(?:[-–.,&+/ ]{1,3}\d{1,2}){0,9}[.．)）:：、番]{1,2}(?!\d)[\s‿]*"
    r"|(?:I{1,3}|IV|VI{0,3})\.[\s‿]+|I{2,3}[\s‿]+"
)
_DASHES = "-‐‑‒–—_ "


@dataclass(frozen=True)
class Syllable:
    """A note's text in one line. It is empty where an extender line holds the syllable before."""

    text: str
    continues_word: bool = False  # What its own <syllabic> says, until `after` has settled it.
    typed_hyphen: bool = False  # Whether one is typed before it.
    unfinished: bool | None = None  # Whether a hyphen follows it, or None if the file does not say.
    extended: bool = False  # Whether an extender line follows it.
    exclusive: bool = False  # Whether the file says on which passes it is sung.

    def after(self, previous: "Syllable") -> "Syllable":
        """Decide whether this goes on with the word of the syllable that was sung before it.

        Editing often leaves the two at odds. The earlier one is believed, since it prints the
        hyphen that the writer saw.
        """
        linked = self.continues_word if previous.unfinished is None else previous.unfinished
        return replace(self, continues_word=linked or self.typed_hyphen)

    @property
    def is_word(self) -> bool:
        return any(character.isalnum() for character in self.text)


def read_syllables(chord: Chord) -> dict[int, Syllable]:
    """Return a chord's syllables by line. Those of its grace notes are sung with its own."""
    lines: dict[int, Syllable] = {}
    notes = [[grace] for grace in chord.graces] + [[head.element for head in chord.heads]]
    for elements in notes:
        for line, syllable in _by_line(elements).items():
            lines[line] = _joined(lines[line], syllable) if line in lines else syllable
    return lines


def _by_line(notes: Iterable[Element]) -> dict[int, Syllable]:
    lines: dict[int, Syllable] = {}
    for note in notes:
        lyrics = note.findall("lyric")
        own: dict[int, Syllable] = {}
        for position, lyric in enumerate(lyrics, start=1):
            line = _line(lyric, position)
            while line in own:  # Some files give every verse the same number.
                line += 1
            syllable = _read(lyric, line if len(lyrics) > 1 else None)
            if syllable.text or lyric.find("extend") is not None:
                own.update(dict.fromkeys(times_only(lyric) or [line], syllable))
        lines = own | lines
    return lines


def _line(lyric: Element, position: int) -> int:
    """Find the verse in a lyric's number or name, such as "2", "part1verse2" or "chorus"."""
    labels = [lyric.get(key, "")[:100].lower() for key in ("number", "name")]
    numbers = [re.findall(r"\d{1,3}", re.sub(r"part\d+", "", label)) for label in labels]
    line = next((int(found[-1]) for found in numbers if found), position)
    if any("transl" in label for label in labels):
        return _TRANSLATION + line
    if any(re.search("chorus|refrain", label) for label in labels):
        return CHORUS
    return max(line, 1)


def _read(lyric: Element, line: int | None) -> Syllable:
    """Read a <lyric>. `line` is its verse, if the note has several."""
    parts = [x for x in lyric if x.tag in ("text", "elision")]
    texts = [ELISION if x.tag == "elision" else (x.text or "")[:_ENOUGH] for x in parts]
    text = _without_label("".join(texts)[:_ENOUGH].strip(), line)
    kinds = [(x.text or "").strip() for x in lyric.iterfind("syllabic")]
    unfinished = kinds[-1] in ("begin", "middle") if kinds else None
    if re.fullmatch(_LETTER + _HYPHEN, text[-2:]):
        unfinished = True
    return Syllable(
        _tidied(text),
        continues_word=kinds[:1] in (["middle"], ["end"]),
        typed_hyphen=bool(re.match(_HYPHEN + _LETTER, text)) and kinds[:1] != ["begin"],
        unfinished=unfinished,
        extended=any(x.get("type") != "stop" for x in lyric.iterfind("extend")),
        exclusive=bool(times_only(lyric)),
    )


def _without_label(text: str, line: int | None) -> str:
    label = _VERSE_LABEL.match(text)
    if label:
        return text[label.end() :]
    # A bare digit, as in "2 The" or "②ら", is a label only if it is the number of its own verse.
    if len(text) > 1 and unicodedata.digit(text[0], -1) == line:
        stands_apart = not (text[1].isascii() and text[1].isalnum())
        return text[1:].lstrip() if stands_apart else text
    return text


def _tidied(text: str) -> str:
    """Join elided syllables in one way, and take off hyphens and the spaces that align a verse."""
    text = _HINT.sub(lambda hint: " ".join(hint[0].split()), text)
    words: list[str] = []
    opening = ""
    for piece in _JOINT.split(text):
        piece = " ".join(piece.split())
        if any(character.isalnum() for character in piece):
            dashes = (
                _DASHES if re.search(_LETTER, piece) and not re.search("[ぁ-ー]", piece) else ""
            )
            words.append(opening + piece.strip(dashes + "\u00ad"))
            opening = ""
        elif words:  # French sets its punctuation off with a no-break space.
            words[-1] += piece.strip(_DASHES)
        else:
            opening += piece.strip(_DASHES)
    if words:
        return ELISION.join(words)
    return opening or ("-" if text.strip(ELISION) else "")


def _joined(first: Syllable, second: Syllable) -> Syllable:
    if not (first.is_word and second.is_word):
        return first if first.is_word else second
    joint = "" if second.after(first).continues_word else ELISION
    return replace(
        second,
        text=(first.text + joint + second.text)[:_ENOUGH],
        continues_word=first.continues_word,
        typed_hyphen=first.typed_hyphen,
    )
