"""What a rule is, and what it can ask about the words around its match.

Every question looks a fixed distance from the match, so a text takes time in proportion to its
length.
"""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ampkit.speech.text.english import grammar, tables

Match = re.Match[str]
Reader = Callable[[Match], str | None]

# The dot of an abbreviation, which the first dot of an ellipsis is not.
DOT = r"(?:\.(?!\.\.))"
# The edges of a word. Unlike \b, they do not fall inside "o'clock" or "don't".
START = r"(?<!\w)(?<!\w')"
END = r"(?!\w|'(?!s\b)\w)"

_REACH = 60  # How many characters of context a rule sees on each side.
_TOKEN = re.compile(r"\w+(?:'\w+)?|\S")
_TEXT_END = re.compile(r"""["')\]\s]*\Z""")
_NEXT_WORD = re.compile(r"""["')\]]*\s+["'(\[]*(\w+)""")
# A phrase that opens a sentence and cannot be the whole of it, such as "At 5 p.m.".
_OPENING_PHRASE = re.compile(r"\b(?:At|By|In|On|Around|After|Before|From|Until)(?: \S+){0,2} \Z")


@dataclass(frozen=True)
class Rule:
    """A pattern, and a function that gives a match's reading, or None to leave it as it is."""

    pattern: str
    read: Reader

    def apply(self, text: str) -> str:
        return self._compiled.sub(self._replace, text)

    @functools.cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    def _replace(self, match: Match) -> str:
        """Put a space between the reading and a word that it would touch, as in `B12`."""
        reading = self.read(match)
        if reading is None:
            return match[0]
        if reading[:1].isalnum() and text_before(match)[-1:].isalnum():
            reading = f" {reading}"
        if reading[-1:].isalnum() and text_after(match)[:1].isalnum():
            reading = f"{reading} "
        return reading


def rule(pattern: str) -> Callable[[Reader], Rule]:
    """Make a rule of the decorated function."""
    return functools.partial(Rule, pattern)


def one_of(words: Iterable[str]) -> str:
    """Return a pattern for any of the words, which tries the longest first."""
    longest_first = sorted(words, key=lambda word: (-len(word), word))
    return f"(?:{'|'.join(map(re.escape, longest_first))})"


def any_case(words: Iterable[str]) -> str:
    """Return a pattern for any of the words, in upper or lower case."""
    return f"(?ai:{one_of(words)})"


def cased_like(written: str, reading: str) -> str:
    return reading[0].upper() + reading[1:] if written[0].isupper() else reading


def text_before(match: Match) -> str:
    return match.string[max(match.start() - _REACH, 0) : match.start()]


def text_after(match: Match) -> str:
    return match.string[match.end() : match.end() + _REACH]


def word_before(match: Match, distance: int = 1) -> str:
    """Return a word or punctuation mark before the match, or "" at the start of the text."""
    tokens = _TOKEN.findall(text_before(match))
    return tokens[-distance] if distance <= len(tokens) else ""


def word_after(match: Match, distance: int = 1) -> str:
    """Return a word or punctuation mark after the match, or "" at the end of the text."""
    tokens = _TOKEN.findall(text_after(match))
    return tokens[distance - 1] if distance <= len(tokens) else ""


def follows_label(match: Match) -> bool:
    """Tell whether the match names one of a series, as in "plan B" or "seats 14A and 14C"."""
    label = word_before(match)
    if label in ("and", "or", "to") and word_before(match, 2)[:1].isdigit():
        label = word_before(match, 3)
    return not tables.LABELS.isdisjoint((label.lower(), label.lower().removesuffix("s")))


def is_attributive(match: Match) -> bool:
    """Tell whether an amount describes the next noun, as in "a 5 kg bag" or "a new $5 bill"."""
    if re.match(r"-(?!to-)[a-z]", text_after(match)):
        return True
    if not grammar.may_be_noun(word_after(match)) or full_stop(match):
        return False
    previous = word_before(match).lower()
    if grammar.is_determiner(previous) or previous in tables.NUMBER_WORDS or previous.isdigit():
        return True
    is_adjective = previous.isalpha() and previous not in grammar.FUNCTION_WORDS
    return is_adjective and word_before(match, 2).lower() in ("a", "an", "its")


def full_stop(match: Match, *, name_may_follow: bool = False) -> str:
    """Return "." if the match ends in an abbreviation's dot that also ends the sentence.

    A capital after the dot shows that it does, unless a name may follow, as in "U.S. Army". Then
    it takes a word that is never a name.
    """
    if not match[0].endswith("."):
        return ""
    rest = text_after(match)
    if _TEXT_END.match(rest):
        return "."
    following = _NEXT_WORD.match(rest)
    if not following or not following[1][0].isupper():
        return ""
    word = following[1]
    may_be_subject = word.lower() in tables.TITLES or not grammar.opens_sentence(word)
    if may_be_subject and _OPENING_PHRASE.search(text_before(match)):
        return ""
    return "" if name_may_follow and grammar.is_name(word) else "."
