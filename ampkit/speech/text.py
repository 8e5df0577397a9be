"""From text in any script to the symbols that a model reads."""

import re
import unicodedata
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ampkit.speech.english import pronounce, spell_out

END = "<end>"  # Closes every text, so that attention has somewhere to rest.

# Marks that word processors put in place of the plain ones, and some that are not seen at all.
_PLAIN = str.maketrans(
    dict.fromkeys("‘’‚", "'")
    | dict.fromkeys("“”„", '"')
    | dict.fromkeys("‐‑", "-")
    | dict.fromkeys("\0\u00ad\u200b\u200e\u200f\u2060\ufeff", "")
    | {"…": "..."}
)
_WORD = re.compile(r"([a-zA-Z]+(?:'[a-zA-Z]+)*)")
_PHONEME = "@"
_SPELLED_ONE_IN = 8


@dataclass(frozen=True)
class TextRules:
    """How a voice reads. It is stored with the voice."""

    lowercase: bool
    english: bool
    phonemes: bool
    dotless_i: bool  # In Turkish and Azeri, the lower case of I is ı.

    def normalise(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text).translate(_PLAIN)
        if self.english:
            text = spell_out(text)
        if self.lowercase:
            # str.lower makes two characters of İ.
            text = text.replace("İ", "i").replace("I", "ı" if self.dotless_i else "i").lower()
        return " ".join(unicodedata.normalize("NFC", text).split())

    def symbols(self, text: str, *, training: bool = False) -> list[str]:
        """Return characters, or phonemes for the words that the dictionary has."""
        text = self.normalise(text)
        symbols: list[str] = []
        for index, part in enumerate(_WORD.split(text) if self.phonemes else [text]):
            # Training leaves some words in letters, or the voice could read no unknown word.
            spelled = training and zlib.crc32(f"{index} {text}".encode()) % _SPELLED_ONE_IN == 0
            phonemes = pronounce(part.lower()) if index % 2 and not spelled else None
            symbols += [_PHONEME + phoneme for phoneme in phonemes] if phonemes else part
        return [*symbols, END]


def all_symbols(text: str, rules: TextRules) -> list[str]:
    """Return what a model must know to take `text` both in training and outside it."""
    return rules.symbols(text) + rules.symbols(text, training=True) * rules.phonemes


def is_spoken(symbol: str) -> bool:
    """Tell a symbol that is pronounced from punctuation and spaces."""
    return symbol != END and (len(symbol) > 1 or unicodedata.category(symbol)[0] not in "PZC")


def unknown_symbols(symbols: Iterable[str], vocabulary: Collection[str]) -> list[str]:
    return list(dict.fromkeys(symbol for symbol in symbols if symbol not in vocabulary))


def show(symbols: Iterable[str]) -> str:
    """List symbols so that look-alikes and invisible ones can be told apart."""
    return ", ".join(
        f"`{x}`" if x.isascii() and x.isprintable() else f"`{x}` (U+{ord(x):04X})" for x in symbols
    )
