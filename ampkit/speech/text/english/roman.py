"""Rules for Roman numerals, which look like words and initialisms, and so need context."""

import re

from ampkit.speech.text.english import grammar, numbers, tables
from ampkit.speech.text.english.rule import (
    END,
    START,
    Match,
    rule,
    text_before,
    word_after,
    word_before,
)
from ampkit.speech.text.english.tables import words

_NUMERAL = re.compile(r"M{0,3}(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})")
_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
# These are more often a letter, a word or an initialism, whatever comes before them.
_NEVER = words("C D L M CC CD CI CM CV DC DI MC MD MI MM CLI DIV MIX")
# These are numerals only after a name or a word such as "chapter".
_DOUBTFUL = words("I V X IV VI XI XX XXX")
# Verbs that show "I" to be the pronoun, since a king or a chapter would not take them.
_FIRST_PERSON = words(
    """am have think know love want need hope mean do don't can can't will won't miss see swear feel
    guess wish knew saw said told thought"""
)
_BEFORE_KING = words("of under by when while after before and but then that")
_GRADED = words("diabetes trial trials study error errors cancer")


@rule(rf"{START}WW ?(?P<number>II|I|[12]){END}")
def world_war(match: Match) -> str:
    return "World War one" if match["number"] in ("I", "1") else "World War two"


@rule(rf"{START}(?P<numeral>[IVXLCDM]{{1,15}}|[ivx]{{1,7}})(?P<ordinal>th)?{END}(?![&/]|-\d|\.\w)")
def numeral(match: Match) -> str | None:
    written = match["numeral"]
    if written in _NEVER or not _NUMERAL.fullmatch(written.upper()):
        return None
    previous, value = word_before(match), _value(written.upper())
    if previous.lower() in tables.SERIES and _counts_in_series(match):
        return numbers.cardinal(value)
    if written.islower():
        is_item = re.search(r"(?:\A| )\(\Z", text_before(match)) and word_after(match) == ")"
        return numbers.cardinal(value) if is_item and written != "x" else None
    if _is_regnal(match):
        return f"the {numbers.ordinal(value)}"
    if match["ordinal"] or (written != "I" and word_after(match).lower() == "century"):
        return numbers.ordinal(value)
    if written[0] == "M" and len(written) > 3:
        return numbers.in_pairs(value)
    is_sequel = grammar.is_name(previous) and written in ("IV", "VI")
    is_plain = written not in _DOUBTFUL and set(written) <= set("IVX")
    return numbers.cardinal(value) if is_sequel or is_plain else None


def _value(written: str) -> str:
    values = [_VALUES[letter] for letter in written]
    pairs = zip(values, [*values[1:], 0], strict=True)
    return str(sum(-value if value < following else value for value, following in pairs))


def _counts_in_series(match: Match) -> bool:
    """Tell "Part I" and "type I diabetes" from "the part I like"."""
    noun, earlier = word_before(match), word_before(match, 2).lower()
    if noun == "Mark" or match["numeral"] in ("x", "i"):  # Mark may be a man, and x a variable.
        return len(match["numeral"]) > 1 or noun.lower() == "scene"
    if match["numeral"] != "I" or word_after(match) in _GRADED:
        return True
    if noun.lower() == "war":
        return earlier == "world"
    is_heading = noun[0].isupper() and not grammar.is_determiner(earlier)
    return is_heading and word_after(match) not in _FIRST_PERSON


def _is_regnal(match: Match) -> bool:
    """Tell "Charles I was king" from "I told Charles I was late"."""
    name, earlier, following = word_before(match), word_before(match, 2), word_after(match)
    if not grammar.is_name(name):
        return False
    if match["numeral"] == "I" and following in _FIRST_PERSON:
        return False
    if earlier in tables.RULERS_TITLES:
        return True
    if name not in tables.RULERS:
        # An heir, as in "John Smith III".
        is_named = earlier in tables.RULERS or word_before(match, 3) in tables.RULERS
        return is_named and match["numeral"] in ("II", "III", "IV")
    if len(match["numeral"]) > 1:
        return True
    if grammar.is_name(word_after(match, 2) if following == "." else following):
        return earlier.lower() in grammar.PREPOSITIONS  # Or else it is a middle initial.
    is_subject = not earlier.isalpha() or earlier.lower() in _BEFORE_KING
    return match["numeral"] != "I" or is_subject or not following.isalpha() or following == "of"
