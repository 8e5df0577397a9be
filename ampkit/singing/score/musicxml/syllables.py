"""The syllables under a note, by the line of text that each is in."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

from ampkit import limits
from ampkit.singing.score.melody import ELISION, ENDS_IN_HYPHEN, LETTER, STARTS_WITH_HYPHEN
from ampkit.singing.score.musicxml.measures import Chord, Measure, times_only

Label = tuple[str, str]  # The number and the name of a <lyric>, in lower case.

CHORUS = 0  # The line of words that every verse shares.
_TRANSLATION = 1000  # Added to the line of a translation, to put it after every verse.
# A lyric is cut here to save time. That is still over the limit, so it will be refused if sung.
_ENOUGH = 5 * limits.LYRIC_CHARACTERS

_LATIN = "A-Za-zÀ-ɏ"
# Underties, SMuFL's elisions, no-break spaces, and the marks that are typed for want of them.
_JOINT = re.compile(
    rf"[‿⁀\u035c\ue550-\ue552\u00a0\u202f]|(?<=[{_LATIN},])[_~](?=[a-zà-ɏ])|(?<=[ぁ-ー])_(?=[ぁ-ー])"
)
_HINT = re.compile(r"\[[^\[\]]*\]")  # Phonemes, as in "read[r eh d]", which no joint divides.
# "1.", "(2)", "1.-3.", "1,2.", "1番", "Verse 1:" or "II." before a verse's first syllable.
_VERSE_LABEL = re.compile(
    r"(?:[(（]|(?i:v|vs|verse)\.? ?)?\d{1,2}(?:[-–.,&+/ ]{1,3}\d{1,2}){0,9}"
    r"[.．)）:：、番]{1,2}(?!\d)[\s‿]*"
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


def number_lines(measures: Sequence[Measure]) -> dict[Label, int]:
    """Give each label of a part's lyrics its line, so that a verse keeps it where others pause.

    Labels that are under one note are of different lines, whatever numbers they hold. So the notes
    with the most lyrics are read first.
    """
    stacks = (note.findall("lyric") for x in measures for note in x.element.iterfind("note"))
    lines: dict[Label, int] = {}
    for stack in sorted(stacks, key=len, reverse=True):
        labels = list(dict.fromkeys(map(_label, stack)))
        # A chorus that has several lines has verses of its own.
        has_verses = len(labels) > 1 and all(map(_is_chorus, labels))
        taken = {lines[label] for label in labels if label in lines}
        for position, label in enumerate(labels, start=1):
            if label not in lines:
                line = CHORUS if _is_chorus(label) and not has_verses else _verse(label, position)
                lines[label] = _free(line, taken)
                taken.add(lines[label])
    return lines


def read_syllables(chord: Chord, numbers: Mapping[Label, int]) -> dict[int, Syllable]:
    """Return a chord's syllables by line. Those of its grace notes are sung with its own."""
    lines: dict[int, Syllable] = {}
    notes = [[grace] for grace in chord.graces] + [[head.element for head in chord.heads]]
    for elements in notes:
        for line, syllable in _by_line(elements, numbers).items():
            lines[line] = _joined(lines[line], syllable) if line in lines else syllable
    return lines


def _by_line(notes: Iterable[Element], numbers: Mapping[Label, int]) -> dict[int, Syllable]:
    lines: dict[int, Syllable] = {}
    for note in notes:
        lyrics = note.findall("lyric")
        own: dict[int, Syllable] = {}
        taken: set[int] = set()
        for lyric in lyrics:
            # Some files give every verse the same label, or none.
            line = _free(numbers[_label(lyric)], taken)
            taken.add(line)
            syllable = _read(lyric, line, stacked=len(lyrics) > 1)
            if syllable.text or lyric.find("extend") is not None:
                own.update(dict.fromkeys(times_only(lyric) or [line], syllable))
        lines = own | lines
    return lines


def _label(lyric: Element) -> Label:
    return lyric.get("number", "")[:100].lower(), lyric.get("name", "")[:100].lower()


def _is_chorus(label: Label) -> bool:
    return any(re.search("chorus|refrain", text) for text in label)


def _verse(label: Label, position: int) -> int:
    """Find the verse in a label such as "2" or "part1verse2", or else go by its `position`."""
    numbers = [re.findall(r"\d{1,3}", re.sub(r"part\d+", "", text)) for text in label]
    line = next((int(found[-1]) for found in numbers if found), position)
    return _TRANSLATION + line if any("transl" in text for text in label) else max(line, 1)


def _free(line: int, taken: Collection[int]) -> int:
    while line in taken:
        line += 1
    return line


def _read(lyric: Element, line: int, *, stacked: bool) -> Syllable:
    """Read a <lyric> of the verse `line`. It is `stacked` if its note has others."""
    parts = [x for x in lyric if x.tag in ("text", "elision")]
    texts = [ELISION if x.tag == "elision" else (x.text or "")[:_ENOUGH] for x in parts]
    text = _without_label("".join(texts)[:_ENOUGH].strip(), line, stacked=stacked)
    kinds = [(x.text or "").strip() for x in lyric.iterfind("syllabic")]
    unfinished = kinds[-1] in ("begin", "middle") if kinds else None
    if ENDS_IN_HYPHEN.search(text):
        unfinished = True
    return Syllable(
        _tidied(text),
        continues_word=kinds[:1] in (["middle"], ["end"]),
        typed_hyphen=bool(STARTS_WITH_HYPHEN.match(text)) and kinds[:1] != ["begin"],
        unfinished=unfinished,
        extended=any(x.get("type") != "stop" for x in lyric.iterfind("extend")),
        exclusive=bool(times_only(lyric)),
    )


def _without_label(text: str, line: int, *, stacked: bool) -> str:
    label = _VERSE_LABEL.match(text)
    if label:
        return text[label.end() :]
    # A bare digit, as in "2 The" or "②ら", is a label only if it is the number of its own verse.
    if len(text) > 1 and unicodedata.digit(text[0], -1) == line:
        in_word = text[1].isascii() and text[1].isalnum()
        # With no verse above or below it, "1つ" is a word too.
        if text[1].isspace() or not text[0].isdecimal() or (stacked and not in_word):
            return text[1:].lstrip()
    return text


def _tidied(text: str) -> str:
    """Join elided syllables in one way, and take off hyphens and the spaces that align a verse."""
    text = _HINT.sub(lambda hint: " ".join(hint[0].split()), text)
    words: list[str] = []
    opening = ""
    for piece in _JOINT.split(text):
        piece = " ".join(piece.split())
        if any(character.isalnum() for character in piece):
            dashes = _DASHES if re.search(LETTER, piece) and not re.search("[ぁ-ー]", piece) else ""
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
