"""From a note's lyric to phonemes: kana, or the phonemes themselves."""

import re
import unicodedata
from collections.abc import Collection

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
# Long-vowel marks add no phoneme, and neither does punctuation.
_SILENT_MARKS = re.compile(r"[\s\-ー―‐~〜+_、。,.!?'’・「」]")


def lyric_phonemes(lyric: str, known: Collection[str]) -> list[str] | None:
    """Return a lyric's phonemes: none if it holds the last vowel, None if it cannot be read.

    `known` is the phoneme set in which a lyric such as "k a" may be written.
    """
    if all(word in known for word in lyric.split()):
        return lyric.split()
    kana = _SILENT_MARKS.sub("", unicodedata.normalize("NFKC", lyric)).translate(_HIRAGANA)
    if not all(character in _MORAE for character in kana):
        return None
    return [phoneme for mora in _MORA.findall(kana) for phoneme in _mora(*mora) if phoneme]


def _mora(kana: str, small: str) -> tuple[str, str]:
    consonant, vowel = _MORAE[kana]
    new_vowel = _MORAE[small][1] if small else vowel
    if new_vowel == vowel and small not in _GLIDES:
        return consonant, vowel
    if small in _GLIDES or vowel == "i":
        return consonant if consonant in ("sh", "ch", "j", "y") else f"{consonant}y", new_vowel
    return "w" if kana == "う" else consonant, new_vowel
