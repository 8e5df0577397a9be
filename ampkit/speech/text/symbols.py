"""Turning text in any script into a model's symbols, and splitting it into sentences."""

import logging
import re
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ampkit.dictionary import pronounce
from ampkit.errors import BadFile, UsageError
from ampkit.io import ALL_CODE_PAGES, numbered_lines, read_text
from ampkit.speech.text.english import spell_out

log = logging.getLogger(__name__)

# This symbol ends every text, and gives attention a place to stay when the speech is over.
END = "<end>"

# Replace typographic punctuation with ASCII, and remove invisible characters.
_PLAIN = str.maketrans(
    dict.fromkeys("‘’‚", "'")
    | dict.fromkeys("“”„", '"')
    | dict.fromkeys("‐‑", "-")
    | dict.fromkeys("\0\u00ad\u200b\u200e\u200f\u2060\ufeff", "")
    | {"…": "..."}
)
_WORD = re.compile(r"([a-zA-Z]+(?:'[a-zA-Z]+)*)")
_PHONEME = "@"  # The prefix that tells a phoneme from a letter.
_SPELLED_ONE_IN = 8  # One training word in this many keeps its letters.

# The full stop of an initial or of "St." does not end a sentence.
_SENTENCE_END = re.compile(
    r"(?<!\b\w\.)(?<!\b[sS]t\.)(?<=[.!?])\s+|(?<=[.!?][\"')])\s+|(?<=[。！？।؟])\s*"
)
# Where to split a long sentence, in order of preference: punctuation, a space, anywhere.
_BREAKS = (re.compile(r"[,;:—、，；،]\s*"), re.compile(r"\s+"), re.compile(r"\B|\b"))


@dataclass(frozen=True)
class TextRules:
    """How a voice turns text into symbols. A checkpoint stores these."""

    lowercase: bool
    english: bool
    phonemes: bool
    dotless_i: bool  # In Turkish and Azeri, the lower case of I is ı.

    def normalise(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text).translate(_PLAIN)
        if self.english:
            text = spell_out(text)
        if self.lowercase:
            # Replace İ and I first: str.lower turns İ into two characters, and never gives ı.
            text = text.replace("İ", "i").replace("I", "ı" if self.dotless_i else "i").lower()
        return " ".join(unicodedata.normalize("NFC", text).split())

    def symbols(self, text: str, *, training: bool = False) -> list[str]:
        """Return characters, or phonemes for the words that the dictionary has."""
        text = self.normalise(text)
        symbols: list[str] = []
        for index, part in enumerate(_WORD.split(text) if self.phonemes else [text]):
            # Train on some words as letters, so that the voice can read words outside CMUdict.
            spelled = training and zlib.crc32(f"{index} {text}".encode()) % _SPELLED_ONE_IN == 0
            phonemes = pronounce(part.lower()) if index % 2 and not spelled else None
            symbols += [_PHONEME + phoneme for phoneme in phonemes] if phonemes else part
        return [*symbols, END]


def is_spoken(symbol: str) -> bool:
    """Tell whether a symbol is pronounced, unlike punctuation and spaces."""
    return symbol != END and (len(symbol) > 1 or unicodedata.category(symbol)[0] not in "PZC")


def unknown_symbols(
    text: str, rules: TextRules, vocabulary: Collection[str], *, training: bool = False
) -> list[str]:
    """Return the symbols of `text` that are not in `vocabulary`, each once.

    With `training`, this includes the letters of the words that training leaves spelled out.
    """
    symbols = rules.symbols(text)
    if training and rules.phonemes:
        symbols += rules.symbols(text, training=True)
    return list(dict.fromkeys(symbol for symbol in symbols if symbol not in vocabulary))


def format_symbols(symbols: Iterable[str]) -> str:
    """List symbols so that look-alikes and invisible ones can be told apart."""
    return ", ".join(
        f"`{x}`" if x.isascii() and x.isprintable() else f"`{x}` (U+{ord(x):04X})" for x in symbols
    )


def read_text_file(path: Path, encoding: str | None) -> dict[str, str]:
    """Return a file's non-blank lines, keyed by `path:number`."""
    lines = numbered_lines(read_text(path, encoding, ALL_CODE_PAGES))
    texts = {f"{path}:{number}": line for number, line in lines if line.strip()}
    if not texts:
        raise BadFile(path, "is empty", "Write one sentence a line")
    return texts


def split_for_synthesis(
    text: str, rules: TextRules, vocabulary: Collection[str], longest: int, place: str
) -> list[list[str]]:
    """Return the symbols of each sentence. One with more than `longest` symbols is split.

    `place` says where the text is from, for messages.
    """
    text = words_to_say(text, rules, vocabulary, place)
    parts = (part for one in _SENTENCE_END.split(text) for part in _split_long(one, rules, longest))
    return [symbols for symbols in map(rules.symbols, parts) if any(map(is_spoken, symbols))]


def words_to_say(text: str, rules: TextRules, vocabulary: Collection[str], place: str) -> str:
    """Normalise a user's text, and fit it to the vocabulary. Raise if it cannot be spoken."""
    text = _fit_to_vocabulary(rules.normalise(text), rules, vocabulary, place)
    if not any(map(is_spoken, text)):
        raise UsageError(f"{place}: has nothing to say. Write at least one word.")
    return text


def _fit_to_vocabulary(text: str, rules: TextRules, vocabulary: Collection[str], place: str) -> str:
    """Drop unknown punctuation and accents with a warning. Raise for any other unknown symbol."""
    unknown = unknown_symbols(text, rules, vocabulary)
    bare = {x: unicodedata.normalize("NFD", x)[0] for x in unknown if len(x) == 1}
    swaps = {x: letter for x, letter in bare.items() if letter in vocabulary}
    gap = " " if " " in vocabulary else ""
    swaps |= {x: "" if x == "'" else gap for x in unknown if not is_spoken(x)}
    swaps |= {x: "" for x in bare if unicodedata.category(x) == "Mn" and unicodedata.combining(x)}
    refused = [symbol for symbol in unknown if symbol not in swaps]
    if refused:
        known = "".join(x for x in vocabulary if len(x) == 1 and x != END)
        listed = f" It knows: {known.strip()}" if len(known) <= 100 else ""
        raise UsageError(
            f"{place}: has {format_symbols(refused)}, which this voice never learned. "
            f"Write that in other letters.{listed}"
        )
    for symbol, swap in swaps.items():
        outcome = f"is read as `{swap}`" if swap.strip() else "is left out"
        log.warning(
            "%s: this voice never learned %s, so it %s.", place, format_symbols([symbol]), outcome
        )
    return text.translate(str.maketrans(swaps))


def _split_long(sentence: str, rules: TextRules, longest: int) -> Iterator[str]:
    """Split near the middle until each part fits: attention fails on unusually long texts."""
    if len(sentence) < 2 or len(rules.symbols(sentence)) <= longest:
        yield sentence
        return
    size = len(sentence)
    cuts = (
        [match.end() for match in kind.finditer(sentence) if size / 5 <= match.end() <= size * 0.8]
        for kind in _BREAKS
    )
    cut = min(next(filter(None, cuts)), key=lambda cut: abs(cut - size / 2))
    yield from _split_long(sentence[:cut], rules, longest)
    yield from _split_long(sentence[cut:], rules, longest)
