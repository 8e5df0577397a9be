"""Fitting a user's text to the symbols that a voice learned. Every change is named."""

import logging
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

from ampkit.errors import UsageError
from ampkit.speech.text.sentences import BRACES, split_long
from ampkit.speech.text.symbols import END, TextRules, format_symbols, is_phoneme, is_spoken

log = logging.getLogger(__name__)

_ARPABET = re.compile(r"( *\b[A-Z]{1,2}[012]?\b)+ *")
_STRESSED = re.compile(r"(@[AEIOU][A-Z])([012]?)")
_NEAREST_STRESS = {"": "102", "0": "21", "1": "20", "2": "10"}

_VOWELS = frozenset("aeiouyаеиоуыэюяіїєαεηιουω")
_STRESS_MARKS = "\u0300\u0301\u0302"  # Grave, acute and circumflex.
# English does not sound these in a loanword either: a tilde, a macron, a diaeresis and a ring.
_ENGLISH_MARKS = _STRESS_MARKS + "\u0303\u0304\u0308\u030a"
# These marks do change the sound, which English spells in another way.
_ENGLISH_SPELLINGS = {"ç": "s", "ñ": "ny", "š": "sh", "ş": "sh", "č": "ch", "ć": "ch", "ž": "zh"}
# ASCII, Latin ligatures, and the full-width and half-width forms.
_TYPOGRAPHIC = re.compile("[!-~\ufb00-\ufb06\uff01-\uff9f]")
_MARKED_LATIN = re.compile("[À-ÖØ-öø-ɏḀ-ỿ]")
_LONGEST_LIST = 300  # The most characters for which a message lists the known symbols.


@dataclass(frozen=True)
class FittedText:
    """A normalised text that a voice can say."""

    words: str
    rules: TextRules
    replacements: dict[str, list[str]]  # For each symbol that the voice never learned.

    def __str__(self) -> str:
        """Return the words that are said, before any phonemes."""
        # espeak-ng reads the text as it is, with the comma of 3,50.
        replacements = {} if self.rules.espeak else self.replacements
        table = {ord(old): "".join(new) for old, new in replacements.items() if len(old) == 1}
        parts = (
            f"{{{part}}}" if is_phonemes else self.rules.fold_case(part).translate(table)
            for part, is_phonemes in self.rules.parts(self.words)
        )
        return " ".join("".join(parts).split())

    def sentences(self, longest: int) -> list[list[str]]:
        """Return the symbols of each sentence. One with more than `longest` symbols is split."""
        parts = (
            part
            for sentence in self.rules.sentences(self.words)
            for part in split_long(sentence, lambda x: len(self._symbols(x)) <= longest)
        )
        return [symbols for symbols in map(self._symbols, parts) if any(map(is_spoken, symbols))]

    def _symbols(self, words: str) -> list[str]:
        symbols: list[str] = []
        for old in self.rules.encode(words)[:-1]:
            for symbol in self.replacements.get(old, [old]):
                if symbol != " " or symbols[-1:] not in ([], [" "]):
                    symbols.append(symbol)
        return [*symbols[:-1], END] if symbols[-1:] == [" "] else [*symbols, END]


def fit_text(text: str, rules: TextRules, vocabulary: Collection[str], place: str) -> FittedText:
    """Normalise a text, and warn of each symbol that is replaced. Raise if it cannot be spoken.

    `place` says where the text is from, for messages.
    """
    if rules.braces and not any(map(is_phoneme, vocabulary)):
        text = BRACES.sub(lambda span: _as_letters(span, place), text)
    words = rules.normalise(text)
    symbols = dict.fromkeys(rules.encode(words))
    found = {x: _replacement(x, rules, vocabulary) for x in symbols if x not in vocabulary}
    refused = [symbol for symbol, replacement in found.items() if replacement is None]
    if refused:
        raise UsageError(f"{place}: {_refusal(refused, words, rules, vocabulary)}")
    replacements = {symbol: new for symbol, new in found.items() if new is not None}
    if not any(is_spoken(x) for symbol in symbols for x in replacements.get(symbol, [symbol])):
        raise UsageError(f"{place}: has nothing to say. Write at least one word.")
    for symbol, new in replacements.items():
        shown = format_symbols(new) if any(map(is_phoneme, new)) else f"`{''.join(new)}`"
        outcome = f"is read as {shown}" if "".join(new).strip() else "is left out"
        name = format_symbols([symbol])
        log.warning("%s: this voice never learned %s, so it %s.", place, name, outcome)
    return FittedText(words, rules, replacements)


def _as_letters(span: re.Match[str], place: str) -> str:
    """Read a pair of braces for a voice that knows no phonemes."""
    if _ARPABET.fullmatch(span[1]) and re.search(r"[ \d]", span[1]):
        raise UsageError(
            f"{place}: has the phonemes {span[0][:40]}, but this voice learned only letters. "
            "Spell the word as it sounds, or train with features.phonemes=true."
        )
    log.warning(
        "%s: this voice never learned phonemes, so %s is read as text.", place, span[0][:40]
    )
    return f" {span[1]} "


def _replacement(symbol: str, rules: TextRules, vocabulary: Collection[str]) -> list[str] | None:
    """Return what to say for an unknown symbol, or None if anything else would sound wrong."""
    stressed = _STRESSED.fullmatch(symbol)
    if stressed:
        others = (stressed[1] + stress for stress in (*_NEAREST_STRESS[stressed[2]], ""))
        return next(([other] for other in others if other in vocabulary), None)
    if is_phoneme(symbol):
        return [] if symbol[1:] in "ˈˌ" else None
    plain = _plain_form(symbol, vocabulary)
    if plain:
        return plain
    if not is_spoken(symbol):
        within_word = symbol == "'" or unicodedata.category(symbol) == "Cf"
        return [] if within_word or " " not in vocabulary else [" "]
    letters = _without_accent(symbol, rules.english, vocabulary)
    return list(letters) if letters is not None and all(x in vocabulary for x in letters) else None


def _plain_form(symbol: str, vocabulary: Collection[str]) -> list[str]:
    """Return the letters of a ligature, or the same character at a width that the voice knows."""
    if not _TYPOGRAPHIC.match(symbol):
        return []
    plain = unicodedata.normalize("NFKC", symbol)
    if all(x in vocabulary for x in plain):
        return list(plain)
    wide = (x for x in vocabulary if _TYPOGRAPHIC.fullmatch(x))
    return [x for x in wide if unicodedata.normalize("NFKC", x) == plain][:1]


def _without_accent(symbol: str, english: bool, vocabulary: Collection[str]) -> str | None:
    """Take off a mark that only shows stress. Any other, as in パ, й or ñ, makes another letter."""
    if english and symbol.lower() in _ENGLISH_SPELLINGS:
        return _ENGLISH_SPELLINGS[symbol.lower()]
    # A language that writes marks, as French or Vietnamese does, also sounds those that a small
    # corpus happens to lack.
    if not english and _MARKED_LATIN.match(symbol) and any(map(_MARKED_LATIN.match, vocabulary)):
        return None
    used = unicodedata.normalize("NFD", "".join(vocabulary))
    accents = set(_ENGLISH_MARKS) if english else set(_STRESS_MARKS) - set(used)
    if symbol in accents:  # It follows a letter with which it has no composed form.
        return ""
    decomposed = unicodedata.normalize("NFD", symbol)
    letter, marks = decomposed[0], decomposed[1:]
    return letter if marks and letter.lower() in _VOWELS and accents.issuperset(marks) else None


def _refusal(refused: list[str], words: str, rules: TextRules, vocabulary: Collection[str]) -> str:
    cause = f"has {format_symbols(refused)}, which this voice never learned"
    first = refused[0]
    word = next((x for x in words.split() if first not in x and first in rules.encode(x)), None)
    if word:  # The user wrote neither a phoneme nor a jamo, so show where it comes from.
        cause += f", as in `{word[:40]}`"
    if is_phoneme(first):
        known = " ".join(symbol[1:] for symbol in vocabulary if is_phoneme(symbol))
        remedy = "Use another word, or write its nearest phonemes in braces"
    else:
        known = "".join(symbol for symbol in vocabulary if len(symbol) == 1).strip()
        remedy = "Write that in other letters"
    listed = f" It knows: {known}" if len(known) <= _LONGEST_LIST else ""
    return f"{cause}. {remedy}.{listed}"
