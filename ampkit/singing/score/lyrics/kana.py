"""Kana, and the phonemes of a lyric that is in kana or is phonemes already."""

import re
import unicodedata
from collections.abc import Collection

from ampkit.singing.score.lyrics.words import SILENT_MARK

_ROWS = {
    "": "あいうえお",
    "k": "かきくけこ",
    "s": "さしすせそ",
    "t": "たちつてと",
    "n": "なにぬねの",
    "h": "はひふへほ",
    "m": "まみむめも",
    "y": "や_ゆ_よ",
    "r": "らりるれろ",
    "w": "わ____",
    "g": "がぎぐげご",
    "z": "ざじずぜぞ",
    "d": "だぢづでど",
    "b": "ばびぶべぼ",
    "p": "ぱぴぷぺぽ",
}
_IRREGULAR = {
    "し": ("sh", "i"),
    "ち": ("ch", "i"),
    "つ": ("ts", "u"),
    "ふ": ("f", "u"),
    "じ": ("j", "i"),
    "ぢ": ("j", "i"),
    "づ": ("z", "u"),
    "ゔ": ("v", "u"),
    "ゐ": ("", "i"),
    "ゑ": ("", "e"),
    "を": ("", "o"),
    "ん": ("", "N"),
    "っ": ("", "cl"),
}
_SMALL_VOWELS = dict(zip("ぁぃぅぇぉゎ", "aiueoa", strict=True))
_GLIDES = dict(zip("ゃゅょ", "auo", strict=True))
_MORAE = {
    **{
        kana: (consonant, vowel)
        for consonant, row in _ROWS.items()
        for kana, vowel in zip(row, "aiueo", strict=True)
        if kana != "_"
    },
    **{kana: ("", vowel) for kana, vowel in _SMALL_VOWELS.items()},
    **{kana: ("y", vowel) for kana, vowel in _GLIDES.items()},
    **_IRREGULAR,
}
_MORA = re.compile(f"(.)([{''.join([*_SMALL_VOWELS, *_GLIDES])}]?)")
_HIRAGANA = {code: code - 0x60 for code in range(ord("ァ"), ord("ヴ") + 1)}
# Small kana belong to the mora before them, and ん, っ and ー to the syllable before them.
_WRITTEN_MORA = re.compile(".[ぁぃぅぇぉゎゃゅょァィゥェォヮャュョ]*")
_WRITTEN_SYLLABLE = re.compile(".[ぁぃぅぇぉゎゃゅょァィゥェォヮャュョんっンッー]*")


def kana_table() -> dict[str, list[str]]:
    """List every mora, in hiragana and in katakana, for a program that reads only tables."""
    morae = [kana + small for kana in _MORAE for small in ("", *_SMALL_VOWELS, *_GLIDES)]
    katakana = {low: high for high, low in _HIRAGANA.items()}
    return {
        spelling + mark: lyric_phonemes(mora, ()) or []
        for mora in morae
        if len(mora) == 1 or mora[0] not in {*_SMALL_VOWELS, *_GLIDES, "ん", "っ"}
        for spelling in (mora, mora.translate(katakana))
        for mark in ("", "ー")
    }


def lyric_phonemes(lyric: str, known: Collection[str]) -> list[str] | None:
    """Return a lyric's phonemes: [] if it holds the last vowel, or None if it cannot be read.

    `known` is the phoneme set in which a lyric such as "k a" may be written.
    """
    if all(word in known for word in lyric.split()):
        return lyric.split()
    kana = SILENT_MARK.sub("", unicodedata.normalize("NFKC", lyric)).translate(_HIRAGANA)
    if not all(character in _MORAE for character in kana):
        return None
    return [phoneme for mora in _MORA.findall(kana) for phoneme in _mora(*mora) if phoneme]


def is_kana(lyric: str) -> bool:
    return bool(lyric_phonemes(lyric, ()))


def divide_kana(word: str, notes: int) -> list[str]:
    """Divide a word between at most `notes` notes: by morae if each gets one, else by syllables."""
    word = unicodedata.normalize("NFKC", word)
    word = "".join(x for x in word if x == "ー" or not SILENT_MARK.match(x))
    parts, morae = _WRITTEN_SYLLABLE.findall(word), _WRITTEN_MORA.findall(word)
    if len(parts) > 1 and len(morae) <= notes:
        return morae
    if len(parts) > notes:
        parts[notes - 1 :] = ["".join(parts[notes - 1 :])]
    return parts


def stray_marks(lyric: str) -> bool:
    """Tell whether kana come with punctuation, or with a look-alike of the long-vowel mark."""
    marks = SILENT_MARK.findall(unicodedata.normalize("NFKC", lyric))
    return not lyric.isascii() and any(mark not in "ー " for mark in marks)


def _mora(kana: str, small: str) -> tuple[str, str]:
    consonant, vowel = _MORAE[kana]
    new_vowel = _MORAE[small][1] if small else vowel
    if new_vowel == vowel and small not in _GLIDES:
        return consonant, vowel
    if small in _GLIDES or vowel == "i":
        return consonant if consonant in ("sh", "ch", "j", "y") else f"{consonant}y", new_vowel
    return "w" if kana == "う" else consonant, new_vowel
