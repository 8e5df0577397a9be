"""Romaji: which voices and scores they are read for, and their kana."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import jaconv

from ampkit.singing.phonemes import UNDEFINED
from ampkit.singing.score.lyrics.kana import is_kana, lyric_phonemes
from ampkit.singing.score.lyrics.words import APOSTROPHES, PAUSES, PUNCTUATION

_PHONEMES = {*"aiueokstnhmyrwgzdbpfjv", "sh", "ch", "ts", *(f"{x}y" for x in "ktnhmrgdbpfv")}
_SYLLABLE = r"(?:[kgnhbpmrsztdjf]y[auo]|(?:sh|ch|ts|dz|[kgsztdnhbpmyrwfjv])?[aiueo])"
# jaconv reads any letters, such as "love", as something, and misreads "kanna". So words are checked
# and cut into morae here, and jaconv gets one at a time.
_MORA = re.compile(
    rf"(?P<syllable>{_SYLLABLE})"
    r"|(?P<nasal>nn(?![aiueoy])|n'?|m(?=[bpm]))"
    r"|(?P<closure>(?P<doubled>[kstpgzdbfhj])(?=(?P=doubled))|t(?=ch))"
)
# jaconv has no kana, or the wrong ones, for these.
_MISREAD = {"we": "うぇ", "dzu": "づ", "yi": "い"}
_LOANS = {"ti": "てぃ", "tu": "とぅ", "di": "でぃ", "du": "どぅ", "dyu": "でゅ", "tyu": "てゅ"}
_HEPBURN = re.compile("sh|ch|tsu|j[aiuo]|fu")
_KUNREI = re.compile("[sz][iy]|ty[ao]|(?<![sc])hu")
_LONG_VOWELS = str.maketrans(dict.fromkeys("\u0302\u0304", "ー"))  # A circumflex or a macron.


def is_japanese(known: Collection[str], vowels: Collection[str]) -> bool:
    """Tell whether a voice has Japanese's own `N`, or else no sound of another language."""
    if "N" in vowels or {*"aiueoN"}.issubset(known):
        return True
    others = set(known) - _PHONEMES - PAUSES - {UNDEFINED, "rest", "vf"}
    # Marks such as `GlottalStop` belong to no language.
    return set(vowels) <= set("aiueoAIUEO") and not any(x.islower() for x in others)


def to_kana(word: str, *, hepburn: bool = False) -> str | None:
    """Return a word's hiragana, or None if it is not romaji.

    With `hepburn`, "ti" is てぃ, since ち would be written "chi".
    """
    word = unicodedata.normalize("NFKD", word).translate(_LONG_VOWELS | APOSTROPHES)
    exceptions = _MISREAD | _LOANS if hepburn else _MISREAD

    def convert(mora: re.Match[str]) -> str:
        if mora["syllable"]:
            return exceptions.get(mora[0]) or jaconv.alphabet2kana(mora[0])
        return "ん" if mora["nasal"] else "っ"

    # "la" is sung as ら. A longer word with an l, such as "love", is not Japanese.
    word = re.sub("^l(?=[aiueo]$)", "r", word.strip(PUNCTUATION).lower())
    kana, morae = _MORA.subn(convert, word)
    return kana if morae and is_kana(kana) else None


@dataclass(frozen=True)
class Romaji:
    """How far one score's Latin lyrics are read as romaji.

    An English word such as "time" is valid romaji too, so the other lyrics have to bear it out.
    """

    syllables: bool = False  # Whether a lyric of one syllable is read.
    words: bool = False  # Whether a longer one is.
    hepburn: bool = False

    @classmethod
    def of(cls, words: Sequence[str], known: Collection[str]) -> "Romaji":
        """Judge a score by its words, for a Japanese voice whose phonemes are `known`."""
        written = [x for x in words if to_kana(x)]
        others = [x for x in words if not to_kana(x) and lyric_phonemes(x, known) is None]
        kana = [x for x in words if is_kana(x)]
        text = " ".join(written).lower()
        hepburn = bool(_HEPBURN.search(text)) and not _KUNREI.search(text)
        return cls(len(written) >= len(others), len(written) > 2 * len(others + kana), hepburn)

    def read(self, word: str) -> str | None:
        kana = to_kana(word, hepburn=self.hepburn)
        if kana is None or self.words:
            return kana
        vowels = sum(name in "aiueo" for name in lyric_phonemes(kana, ()) or [])
        return kana if kana == "ん" or (self.syllables and vowels == 1) else None
