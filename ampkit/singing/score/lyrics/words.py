"""Gathering a score's notes into words."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from ampkit.singing.phonemes import SILENCES, USUAL_BREATHS
from ampkit.singing.score.melody import ENDS_IN_HYPHEN, STARTS_WITH_HYPHEN, Note

AS_PHONEMES = "\0"  # Opens a lyric that must not be taken for words, such as the hint "[ah]".
# Lyrics and phonemes that stand for no sound of any language. "rest" is a word as well.
PAUSES = {name for name in SILENCES if name.lower() != "rest"} | USUAL_BREATHS | {"cl"}

PUNCTUATION = ' ,.!?;:"“”„«»‹›¿¡()…_*♪、。，．！？；：（）「」『』-‐–—―−－─'
APOSTROPHES = str.maketrans("’‘ʼ`´", "'''''")
# Long-vowel marks add no phoneme, and neither does punctuation.
SILENT_MARK = re.compile(rf"[\sー~〜～+'‘’・{re.escape(PUNCTUATION)}]")

_NEXT_SYLLABLE = re.compile(r"[+＋]\d*")
_HOLD = re.compile(rf"\+[~*].*|{SILENT_MARK.pattern}*")


@dataclass(frozen=True)
class Remark:
    """Something that is not sung quite as it is written."""

    what: str  # A sentence that is the same for every remark of its kind.
    lyric: str
    note: Note


@dataclass
class Word:
    """A word's syllables as they are written, and the indices of its notes."""

    syllables: list[str]
    notes: list[int]  # One for each written syllable, then one for each `+` after the last.
    bare: list[int] = field(default_factory=list)  # The notes with no lyric that follow.

    @property
    def name(self) -> str:
        return "-".join(self.syllables).replace(AS_PHONEMES, "")


def holds_vowel(lyric: str) -> bool:
    """Tell whether a lyric has no sound of its own."""
    return bool(_HOLD.fullmatch(lyric) or _NEXT_SYLLABLE.fullmatch(lyric))


def join_at_hyphens(notes: Sequence[Note], as_written: Collection[str]) -> list[Note]:
    """Make one word of "man-" "y" or "man" "-y", unless such a lyric is one of `as_written`."""
    joined, unfinished = [], False
    for note in notes:
        if note.pitch is None or holds_vowel(note.lyric):
            joined.append(note)
            continue
        lyric = note.lyric
        continues = note.continues_word or (unfinished and lyric not in PAUSES)
        unfinished = False
        if lyric not in as_written:
            if STARTS_WITH_HYPHEN.match(lyric):
                lyric, continues = lyric[1:], True
            if ENDS_IN_HYPHEN.search(lyric):
                lyric, unfinished = lyric[:-1].rstrip(), True
        joined.append(replace(note, lyric=lyric, continues_word=continues))
    return joined


def gather_words(notes: Sequence[Note], split: Callable[[str], list[str]]) -> list[Word]:
    """List the words in order. `split` cuts a lyric that has syllables of several words."""
    words: list[Word] = []
    for index, note in enumerate(notes):
        if note.pitch is None:
            continue
        if holds_vowel(note.lyric):
            if words and _NEXT_SYLLABLE.fullmatch(note.lyric):
                words[-1].notes.append(index)
                words[-1].bare.clear()
            elif words and not note.lyric and notes[index - 1].pitch is not None:
                words[-1].bare.append(index)
            continue
        texts = split(note.lyric)
        if words and note.continues_word:
            word = words[-1]
            # Notes between two written syllables only hold the first.
            word.notes[len(word.syllables) :] = [index]
            word.bare.clear()
            word.syllables.append(texts.pop(0))
        words += [Word([text], [index]) for text in texts]
    return words
