"""Turning text in any script into a model's symbols: letters, or phonemes."""

import re
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from ampkit.dictionary import pronounce
from ampkit.speech.text import espeak
from ampkit.speech.text.english import spell_out
from ampkit.speech.text.sentences import BRACES, split_sentences

# This symbol ends every text, and gives attention a place to stay when the speech is over.
END = "<end>"
PHONEME = "@"  # The prefix that tells a phoneme from a letter.
HANGUL = re.compile("[가-힣]+")

# Replace typographic punctuation with ASCII, and remove invisible characters.
_PLAIN = str.maketrans(
    dict.fromkeys("‘’‚", "'")
    | dict.fromkeys("“”„", '"')
    | dict.fromkeys("‐‑", "-")
    | dict.fromkeys("\0\u00ad\u200b\u200e\u200f\u2060\ufeff", "")
    | {"…": "..."}
)
# While English is spelled out, a character of a private-use plane stands for each pair of braces.
_PLACEHOLDERS = 0xF0000
_WORD = re.compile(r"([^\W\d_]+(?:'[^\W\d_]+)*)")
_SPELLED_ONE_IN = 8  # One training word in this many keeps its letters.
_WORDS_FOR_PHONEMES = 3000  # About 20 minutes of speech.
_ARPABET_PHONEMES = 39
# A capital A is the letter, and not the article, in `plan A` and in `U S A` or `A M`.
_LETTER_A = re.compile(r"(?:(?<=[a-z] )|(?<=\b[A-Z] ))A\b(?!')|\bA(?= [A-Z]\b(?![-']))")
# espeak-ng drops punctuation, so a text is given to it in clauses.
_PAUSE = re.compile(
    r"""( \ ?(?:
        [!?"()\[\]«»¿¡—–、。，！？；：「」،؟।] | (?<!\S)-(?!\S)
        | [,;:](?!\d)                                    # But not within 3,50 or 9:30.
        | (?<!\b\w)(?<!\b\d\d)\.(?!\w) | \.(?![\w\ ])    # Nor after an initial or an ordinal.
    )\ ? | ^\  | \ $ )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class TextRules:
    """How a voice turns text into symbols. A checkpoint stores these."""

    lowercase: bool
    english: bool
    phonemes: bool  # Whether words are looked up in CMUdict.
    dotless_i: bool  # In Turkish and Azeri, the lower case of I is ı.
    espeak: str | None = None  # The language in which espeak-ng gives the phonemes.
    jamo: bool = True  # Whether a Hangul syllable is taken apart into its letters.
    braces: bool = True  # Whether `{HH AH0}` is read as phonemes.

    def normalise(self, text: str) -> str:
        """Write a text as it is said. Its capitals stay, and so does whatever is in braces."""
        text = unicodedata.normalize("NFC", text).translate(_PLAIN)
        if self.english:
            spans = dict.fromkeys(span[0] for span in BRACES.finditer(text) if self.braces)
            marks = {span: chr(_PLACEHOLDERS + number) for number, span in enumerate(spans)}
            text = spell_out(BRACES.sub(lambda span: marks.get(span[0], span[0]), text))
            text = text.translate({ord(mark): span for span, mark in marks.items()})
        return " ".join(text.split())

    def sentences(self, words: str) -> list[str]:
        """Split a normalised text. In English it has no abbreviation left."""
        return split_sentences(words, abbreviated=not self.english)

    def symbols(self, text: str, *, training: bool = False) -> list[str]:
        """Return the symbols of a text as it is written."""
        return self.encode(self.normalise(text), training=training)

    def encode(self, words: str, *, training: bool = False) -> list[str]:
        """Return the symbols of a normalised text."""
        symbols: list[str] = []
        for part, is_phonemes in self.parts(words):
            if is_phonemes:
                symbols += self._written_phonemes(part)
            elif self.espeak:
                symbols += self._espeak_phonemes(part, self.espeak)
            elif self.phonemes:
                symbols += self._dictionary_phonemes(part, training)
            else:
                symbols += self._letters(part)
        return [*symbols, END]

    def parts(self, words: str) -> list[tuple[str, bool]]:
        """Divide a text into parts, each with whether it was in braces."""
        parts = BRACES.split(words) if self.braces else [words]
        return [(part, index % 2 == 1) for index, part in enumerate(parts)]

    def fold_case(self, words: str) -> str:
        if not self.lowercase:
            return words
        # Replace İ and I first: str.lower turns İ into two characters, and never gives ı.
        words = words.replace("İ", "i").replace("I", "ı" if self.dotless_i else "i").lower()
        return unicodedata.normalize("NFC", words)

    def _letters(self, words: str) -> str:
        words = self.fold_case(words)
        if self.jamo:
            return HANGUL.sub(lambda syllables: unicodedata.normalize("NFD", syllables[0]), words)
        return words

    def _written_phonemes(self, phonemes: str) -> list[str]:
        names = phonemes.split()
        if self.espeak:
            names = espeak.split_phonemes("_".join(names))
        return [PHONEME + (name.upper() if self.phonemes else name) for name in names]

    def _dictionary_phonemes(self, words: str, training: bool) -> Iterator[str]:
        """Yield CMUdict's phonemes, or the letters of a word that it lacks."""
        letter_names = {match.start() for match in _LETTER_A.finditer(words)}
        position, folded = 0, self.fold_case(words)
        for index, part in enumerate(_WORD.split(words)):
            # Train on some words as letters, so that the voice can read words outside CMUdict.
            spelled = training and zlib.crc32(f"{index} {folded}".encode()) % _SPELLED_ONE_IN == 0
            entry = "a." if position in letter_names and part == "A" else _unaccented(part.lower())
            phonemes = pronounce(entry) if index % 2 and not spelled else None
            yield from [PHONEME + x for x in phonemes] if phonemes else self._letters(part)
            position += len(part)

    def _espeak_phonemes(self, words: str, language: str) -> Iterator[str]:
        """Yield espeak-ng's phonemes, with the punctuation and any script that it cannot read."""
        for index, clause in enumerate(_PAUSE.split(words)):
            parts = [(clause, False)] if index % 2 else espeak.readable_parts(clause, language)
            for part, readable in parts:
                if readable:
                    yield from _spaced(espeak.phonemize(part, language))
                else:
                    yield from self._letters(part)


def suits_phonemes(texts: Iterable[str]) -> bool:
    """Tell whether English transcripts can teach all of CMUdict's phonemes, and some spelling."""
    words = [word for text in texts for word in _WORD.findall(text.translate(_PLAIN).lower())]
    if len(words) < _WORDS_FOR_PHONEMES:
        return False
    used = {phoneme.rstrip("012") for word in set(words) for phoneme in pronounce(word) or []}
    return len(used) == _ARPABET_PHONEMES


def is_spoken(symbol: str) -> bool:
    """Tell whether a symbol is pronounced, unlike punctuation and spaces."""
    return symbol != END and (len(symbol) > 1 or unicodedata.category(symbol)[0] not in "PZC")


def is_phoneme(symbol: str) -> bool:
    return len(symbol) > 1 and symbol.startswith(PHONEME)


def unknown_symbols(text: str, rules: TextRules, vocabulary: Collection[str]) -> list[str]:
    """Return the symbols that a transcript needs and `vocabulary` lacks, each once.

    These include the letters of the words that training leaves spelled out.
    """
    symbols = rules.symbols(text)
    if rules.phonemes:
        symbols += rules.symbols(text, training=True)
    return list(dict.fromkeys(symbol for symbol in symbols if symbol not in vocabulary))


def format_symbols(symbols: Iterable[str]) -> str:
    """List symbols so that look-alikes and invisible ones can be told apart."""
    return ", ".join(map(_format_symbol, symbols))


def _format_symbol(symbol: str) -> str:
    if is_phoneme(symbol):
        return f"`{{{symbol[1:]}}}`"
    if symbol.isascii() and symbol.isprintable():
        return f"`{symbol}`"
    return f"`{symbol}` (U+{ord(symbol):04X})"


def _spaced(words: Iterable[Iterable[str]]) -> list[str]:
    return [symbol for word in words for symbol in (" ", *(PHONEME + x for x in word))][1:]


def _unaccented(word: str) -> str:
    """Spell a loanword as CMUdict does, which has cafe and facade."""
    return "".join(x for x in unicodedata.normalize("NFD", word) if not unicodedata.combining(x))
