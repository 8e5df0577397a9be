"""Rules for the symbols that are said as words."""

import re

from ampkit.speech.text.english import grammar, units
from ampkit.speech.text.english.rule import (
    Match,
    one_of,
    rule,
    text_after,
    text_before,
    word_after,
    word_before,
)
from ampkit.speech.text.english.tables import table, words

_SIGNS = table(
    """&: and, %: percent, ‰: per mille, +: plus, = ==: equals, @: at, ×: times, ÷: divided by,
    ± +/-: plus or minus, ≠ !=: is not equal to, ≈: approximately, ≤ <=: less than or equal to,
    ≥ >=: greater than or equal to, °: degrees, °C ℃: degrees Celsius, °F ℉: degrees Fahrenheit,
    §: section, §§: sections, ¶: paragraph, №: number, ©: copyright, √: the square root of,
    ∞: infinity, π: pi, → ->: to, ♯: sharp, ♭: flat, $: dollars, £: pounds, €: euros, ¥: yen,
    ¢: cents"""
)
_ALTERNATIVES = grammar.FUNCTION_WORDS | words("hers true pass on sir")


@rule(r"\s{2,}|[^\S ]")
def white_space(match: Match) -> str:
    """Let no line break or no-break space part a number from its unit."""
    return " "


@rule(r"[™®]|(?<=[Cc]opyright) ©")
def trademark(match: Match) -> str:
    return ""


@rule(r"#(?=\w)|(?<=\b[A-G])#|(?<=\s)#(?=\s)")
def hash_sign(match: Match) -> str:
    if re.search(r"\b[A-G]\Z", text_before(match)):
        return "sharp"
    if text_after(match)[:1].isalpha():
        return "hashtag"
    return "" if word_before(match).lower() in ("number", "apartment", "suite") else "number"


@rule(r"~(?=\s?[$£€]?\d)")
def tilde(match: Match) -> str:
    return "to" if word_before(match).isdigit() else "about"


@rule(r"(?<=\s)[<>](?=\s)|(?<![<>-])[<>](?=\s?[$£€-]?\.?\d)")
def comparison(match: Match) -> str:
    if match[0] == ">" and re.fullmatch(r"[A-Z][a-z]+", word_after(match)):
        return ","  # It leads through menus, as in "Settings > General".
    return "less than" if match[0] == "<" else "greater than"


@rule(one_of(_SIGNS))
def sign(match: Match) -> str:
    # Two signs in a row, as in C++, both need a space after them.
    return _SIGNS[match[0]] + (" " if text_after(match)[:1] in _SIGNS else "")


@rule(r"(?<=\w)/(?=\w)")
def slash(match: Match) -> str:
    previous, following = word_before(match), word_after(match)
    if (previous.isupper() and following.isupper()) or (previous + following).isdigit():
        return " "
    if previous in units.AMOUNT_WORDS | {"Celsius", "Fahrenheit"} and following.isdigit():
        return "per" if following == "100" or previous == "milligrams" else "or"
    return "or" if previous.lower() in _ALTERNATIVES else "slash"
