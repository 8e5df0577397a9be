"""Converting a lyric to phonemes. It may be in a user's table, in kana, or phonemes already."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ampkit.errors import BadFile, Problem
from ampkit.io import content_lines, read_text, unquote
from ampkit.singing.score.melody import Note

Table = Mapping[str, Sequence[str]]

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
_SILENT_MARKS = re.compile(r"[\s\-ー―‐~〜+*_、。,.!?'’・「」]")
# UTAU's VCV lyrics name the last vowel first, and a voicebank's suffix may follow: "e み_D#4".
_ALIAS = re.compile(r"(?:[-*aiueonN] +)?([ぁ-ゖァ-ー]+?)(?:[↑↓強弱\d]|[A-G][#b]?\d)*(?:_\S*)?")
_HINT = re.compile(r".*\[(.+)\]")  # OpenUtau's phonetic hint, as in "read[r eh d]".
# A header or title is recognised by a word of five letters or more, which no phoneme has.
_HEADING = re.compile(r"\S{5,}|\S+ (.* )?[^\W\d_]{5,}( .*)?")
_PUNCTUATION = ' ,.!?;:"“”()-'


def read_table(path: Path, encoding: str | None) -> dict[str, list[str]]:
    """Read lines of a lyric and its phonemes. As in ENUNU, the last line for a lyric counts."""
    table: dict[str, list[str]] = {}
    remedy = "Write it like `la l a`"
    for number, line in content_lines(unicodedata.normalize("NFC", read_text(path, encoding))):
        lyric, *phonemes = _cells(line)
        if not table and _HEADING.fullmatch(" ".join([lyric, *phonemes])):
            continue
        if not phonemes:
            raise BadFile(path, f"{lyric[:40]!r} has no phonemes", remedy, number)
        for name in phonemes:
            if re.search('[,;"=]', name):
                raise BadFile(path, f"{name[:40]!r} is not a phoneme", remedy, number)
        table[lyric] = phonemes
    if not table:
        raise BadFile(path, "holds no lyrics", "Write lines like `la l a`")
    return table


def _cells(line: str) -> list[str]:
    line = re.split(r"\s# ", unquote(line))[0]
    # Split at a comma only if no space follows, as in a spreadsheet's export. A lyric may itself
    # end in a comma, as in `la, l a`.
    cells = re.split(r"\t|(?<=.)[,;]+(?=\S|$)", line)
    return [unquote(word) for cell in cells for word in unquote(cell).split()] or [line]


def spell_lyrics(
    notes: Sequence[Note], table: Table, known: Collection[str], vowels: Collection[str], path: Path
) -> tuple[list[Note], list[Problem]]:
    """Rewrite the lyrics of the score at `path` so that `lyric_phonemes` reads each note alone.

    `known` is the phoneme set of the voice or the corpus, and `vowels` are its vowels.
    """
    return [replace(note, lyric=spell(note.lyric, table)) for note in notes], []


def spell(lyric: str, table: Table) -> str:
    """Take an editor's decorations off a lyric, and write its phonemes if `table` has them."""
    lyric = unicodedata.normalize("NFC", lyric)
    if lyric not in table and (found := _HINT.fullmatch(lyric)):
        return found[1]
    if lyric not in table and (found := _ALIAS.fullmatch(lyric)):
        lyric = found[1]
    bare = lyric.strip(_PUNCTUATION)
    return next((" ".join(table[x]) for x in (lyric, bare, bare.lower()) if x in table), lyric)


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
    kana = _SILENT_MARKS.sub("", unicodedata.normalize("NFKC", lyric)).translate(_HIRAGANA)
    if not all(character in _MORAE for character in kana):
        return None
    return [phoneme for mora in _MORA.findall(kana) for phoneme in _mora(*mora) if phoneme]


def stray_marks(lyric: str) -> bool:
    """Tell whether kana come with punctuation, or with a look-alike of the long-vowel mark."""
    marks = _SILENT_MARKS.findall(unicodedata.normalize("NFKC", lyric))
    return not lyric.isascii() and any(mark not in "ー " for mark in marks)


def _mora(kana: str, small: str) -> tuple[str, str]:
    consonant, vowel = _MORAE[kana]
    new_vowel = _MORAE[small][1] if small else vowel
    if new_vowel == vowel and small not in _GLIDES:
        return consonant, vowel
    if small in _GLIDES or vowel == "i":
        return consonant if consonant in ("sh", "ch", "j", "y") else f"{consonant}y", new_vowel
    return "w" if kana == "う" else consonant, new_vowel
