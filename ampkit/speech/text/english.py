"""English text normalisation: numbers and abbreviations as words."""

import functools
import re
from collections.abc import Iterable
from typing import Any

# Words that are common in English and rare in other languages, which rules out `a`, `in`, `is` and
# `was`.
_COMMON = re.compile(r"they?|and|that|with|you|this|from|had|have|his|she|not|but|what")
# In English prose, the `_COMMON` words make up about a fifth of all words.
_MIN_COMMON_SHARE = 0.06
_ABBREVIATIONS = {
    "capt": "captain",
    "col": "colonel",
    "dr": "doctor",
    "gen": "general",
    "jr": "junior",
    "lt": "lieutenant",
    "ltd": "limited",
    "mr": "mister",
    "mrs": "missus",
    "ms": "miz",
    "mt": "mount",
    "prof": "professor",
    "rev": "reverend",
    "sgt": "sergeant",
    "vs": "versus",
}
_ABBREVIATION = re.compile(rf"\b({'|'.join(_ABBREVIATIONS)})\.(?=\s*\S)", re.IGNORECASE)
_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
}
_NUMBER = re.compile(
    r"(?P<minus>(?<!\S)[-−])?(?P<currency>[$£€])?"
    r"(?:(?P<hour>[012]?\d):(?P<minute>[0-5]\d)(?!\d)|"
    r"(?P<whole>\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.(?P<fraction>\d+))?)"
    r"(?P<suffix>(?:st|nd|rd|th|'?s)\b|\s?%|(?(currency)(?:\s(?:thousand|[mb]illion|trillion)|k|m|bn?)\b|(?!)))?",
    re.IGNORECASE | re.ASCII,
)
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_LONGEST_NUMBER = 15  # More digits than this are read one by one.


def looks_english(texts: Iterable[str]) -> bool:
    """Guess whether a corpus is English from its share of common English words."""
    words = [word for text in texts for word in re.findall(r"[^\W\d]+", text.lower())]
    return sum(bool(_COMMON.fullmatch(x)) for x in words) > _MIN_COMMON_SHARE * len(words)


def spell_out(text: str) -> str:
    """Write numbers and abbreviations as words."""
    text = _ABBREVIATION.sub(_abbreviation, text)
    text = text.replace("&", " and ").replace("etc.", "et cetera.")
    return _NUMBER.sub(_replace_number, text)


def _abbreviation(match: re.Match[str]) -> str:
    word = _ABBREVIATIONS[match[1].lower()]
    return f"{word.capitalize() if match[1][0].isupper() else word} "


def _replace_number(match: re.Match[str]) -> str:
    """Spell a number out, with a space between it and any adjacent letter, as in `B12`."""
    before = " " if match.string[: match.start()][-1:].isalnum() else ""
    after = " " if match.string[match.end() :][:1].isalnum() else ""
    sign = "minus " if match["minus"] else ""
    return before + sign + _number_words(match) + after


def _number_words(match: re.Match[str]) -> str:
    suffix = (match["suffix"] or "").strip().lower()
    if match["hour"]:
        return _in_pairs(int(match["hour"]), int(match["minute"]), "o'clock")
    whole, fraction = match["whole"].replace(",", ""), match["fraction"]
    if match["currency"]:
        return _money(whole or "0", fraction, suffix, _CURRENCIES[match["currency"]])
    if suffix in ("st", "nd", "rd", "th") and not fraction:
        return str(_inflect().ordinal(_cardinal(whole)))
    year = re.fullmatch(r"1[1-9]\d\d|20[1-9]\d", match["whole"]) and not match["minus"]
    if year and not fraction and suffix != "%":
        words = _in_pairs(int(whole[:2]), int(whole[2:]), "hundred")
    else:
        words = _decimal(whole, fraction)
    if suffix == "s" and fraction:
        return f"{words} seconds"
    if suffix.endswith("s"):  # A plural, as in the 1990s.
        return re.sub(r"y$", "ie", words) + ("es" if words.endswith("six") else "s")
    return f"{words} percent" if suffix == "%" else words


def _money(whole: str, fraction: str | None, scale: str, names: tuple[str, ...]) -> str:
    scale = _SCALES.get(scale, scale)
    if scale.endswith(("thousand", "illion")):
        return f"{_decimal(whole, fraction)} {scale} {names[1]}"
    if fraction and len(fraction) > 2:
        return f"{_decimal(whole, fraction)} {names[1]}"
    amounts = (whole.lstrip("0"), (fraction or "").ljust(2, "0").lstrip("0"))
    parts = [
        f"{_cardinal(amount)} {names[2 * index + (amount != '1')]}"
        for index, amount in enumerate(amounts)
        if amount
    ]
    return " ".join(parts) or f"zero {names[1]}"


def _in_pairs(first: int, second: int, round_word: str) -> str:
    """Read a year or a time as two numbers. `round_word` replaces a second number of 0."""
    oh = "oh " if second < 10 else ""
    rest = oh + _cardinal(str(second)) if second else round_word
    return f"{_cardinal(str(first))} {rest}"


def _decimal(whole: str, fraction: str | None) -> str:
    words = [_cardinal(whole)] if whole else []
    return " ".join([*words, "point", *map(_cardinal, fraction)] if fraction else words)


def _cardinal(digits: str) -> str:
    if len(digits) > _LONGEST_NUMBER or (len(digits) > 1 and digits[0] == "0"):
        return " ".join(map(_cardinal, digits))
    return re.sub(r",? |-", " ", _inflect().number_to_words(digits, andword=""))


@functools.cache
def _inflect() -> Any:
    import inflect  # Imported late, since it takes seconds and only text with numbers needs it.

    return inflect.engine()
