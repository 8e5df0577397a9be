"""Making a user's text into pieces that a voice can say."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterator

from ampkit.errors import UsageError
from ampkit.speech.text import END, TextRules, is_spoken, show, unknown_symbols

log = logging.getLogger(__name__)

# A full stop after an initial or St ends no sentence.
_SENTENCE_END = re.compile(
    r"(?<!\b\w\.)(?<!\b[sS]t\.)(?<=[.!?])\s+|(?<=[.!?][\"')])\s+|(?<=[。！？।؟])\s*"
)
# Where to divide a long sentence, the best first.
_BREAKS = (re.compile(r"[,;:—、，；،]\s*"), re.compile(r"\s+"), re.compile(r"\B|\b"))


def read_aloud(
    text: str, rules: TextRules, vocabulary: Collection[str], longest: int, place: str
) -> list[list[str]]:
    """Return the symbols of each sentence, or of each part of one that has over `longest`.

    `place` says where the text is from, for messages.
    """
    text = _within(rules.normalise(text), rules, vocabulary, place)
    parts = (part for one in _SENTENCE_END.split(text) for part in _divide(one, rules, longest))
    pieces = [symbols for symbols in map(rules.symbols, parts) if any(map(is_spoken, symbols))]
    if not pieces:
        raise UsageError(f"{place}: has nothing to say. Write at least one word.")
    return pieces


def _within(text: str, rules: TextRules, vocabulary: Collection[str], place: str) -> str:
    """Drop unknown punctuation and accents, and say so. Any other unknown symbol is refused."""
    unknown = unknown_symbols(rules.symbols(text), vocabulary)
    bare = {x: unicodedata.normalize("NFD", x)[0] for x in unknown if len(x) == 1}
    swaps = {x: letter for x, letter in bare.items() if letter in vocabulary}
    gap = " " if " " in vocabulary else ""
    swaps |= {x: "" if x == "'" else gap for x in unknown if not is_spoken(x)}
    swaps |= {x: "" for x in bare if unicodedata.category(x) == "Mn" and unicodedata.combining(x)}
    if refused := [symbol for symbol in unknown if symbol not in swaps]:
        known = "".join(x for x in vocabulary if len(x) == 1 and x != END)
        listed = f" It knows: {known.strip()}" if len(known) <= 100 else ""
        raise UsageError(
            f"{place}: has {show(refused)}, which this voice never learned. Write that in other "
            f"letters.{listed}"
        )
    for symbol, swap in swaps.items():
        outcome = f"is read as `{swap}`" if swap.strip() else "is left out"
        log.warning("%s: this voice never learned %s, so it %s.", place, show([symbol]), outcome)
    return text.translate(str.maketrans(swaps))


def _divide(sentence: str, rules: TextRules, longest: int) -> Iterator[str]:
    """Attention loses its way in a text much longer than any that it was trained on."""
    if len(sentence) < 2 or len(rules.symbols(sentence)) <= longest:
        yield sentence
        return
    size = len(sentence)
    cuts = (
        [match.end() for match in kind.finditer(sentence) if size / 5 <= match.end() <= size * 0.8]
        for kind in _BREAKS
    )
    cut = min(next(filter(None, cuts)), key=lambda cut: abs(cut - size / 2))
    yield from _divide(sentence[:cut], rules, longest)
    yield from _divide(sentence[cut:], rules, longest)
