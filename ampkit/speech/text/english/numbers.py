"""The ways to say a number, and the patterns for a written one."""

import functools
import re
from typing import Any

# A number is never matched from its middle, which would take quadratic time on a long one.
EDGE = r"(?<!\d)(?<!\d[.,])"
NUMBER = r"(?:(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)|\d++)(?:\.\d++)?+|(?<![\w.])\.\d++)"
FRACTION = r"(?:(?:\d{1,3}[ -])?\d{1,3}/\d{1,4}(?![\d/]))"
DASH = r"(?: ?[-–] ?|—)"
ORDINAL_ENDING = r"(?ai:st|nd|rd|th)"

_LONGEST_NUMBER = 15  # More digits than this, with no commas, are read one by one.
_DENOMINATORS = {"2": ("half", "halves"), "4": ("quarter", "quarters")}


def cardinal(written: str) -> str:
    """Read a whole number. One with a leading zero, as in 007, is read digit by digit."""
    is_too_long = len(written) > _LONGEST_NUMBER and "," not in written
    if is_too_long or (len(written) > 1 and written[0] == "0"):
        return digits(written)
    return _number_to_words(written.replace(",", ""))


def ordinal(written: str) -> str:
    return _inflect().ordinal(cardinal(written.lstrip("0") or "0"))


def decimal(written: str) -> str:
    whole, point, fraction = written.partition(".")
    parts = [cardinal(whole)] if whole else []
    if point:
        parts += ["point", digits(fraction)]
    return " ".join(parts)


def digits(written: str) -> str:
    """Read each digit, and skip whatever lies between them."""
    return " ".join(map(_number_to_words, re.findall(r"\d", written)))


def pair(written: str) -> str:
    """Read the last two digits of a year or a time: 05 is "oh five"."""
    return f"oh {cardinal(written[1])}" if written[0] == "0" else cardinal(written)


def in_pairs(written: str) -> str:
    """Read a year, a room or a house: 1905 is "nineteen oh five", and 221 "two twenty one"."""
    if len(written) > 4 or written[0] == "0":
        return digits(written)
    if len(written) < 3 or re.fullmatch(r"\d00\d", written):
        return cardinal(written)
    rest = "hundred" if written.endswith("00") else pair(written[-2:])
    return f"{cardinal(written[:-2])} {rest}"


def fraction(numerator: str, denominator: str) -> str:
    part = ordinal(denominator).removeprefix("one ")
    one, several = _DENOMINATORS.get(denominator, (part, f"{part}s"))
    return f"{cardinal(numerator)} {one if numerator == '1' else several}"


def plural(number_words: str) -> str:
    if number_words.endswith("y"):
        return f"{number_words[:-1]}ies"
    return f"{number_words}es" if number_words.endswith("x") else f"{number_words}s"


def with_article(noun: str) -> str:
    return _inflect().a(noun)


@functools.lru_cache(maxsize=4096)
def _number_to_words(written: str) -> str:
    return re.sub(r",? |-", " ", _inflect().number_to_words(written, andword=""))


@functools.cache
def _inflect() -> Any:
    import inflect  # Imported late, since it takes seconds and only text with numbers needs it.

    return inflect.engine()
