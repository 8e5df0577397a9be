"""Rules for plain numbers, fractions, ranges, scores and arithmetic."""

import re
import unicodedata

from ampkit.speech.text.english import grammar, numbers, tables, units
from ampkit.speech.text.english.money import CURRENCY
from ampkit.speech.text.english.numbers import DASH, EDGE, FRACTION, NUMBER, ORDINAL_ENDING
from ampkit.speech.text.english.rule import (
    START,
    Match,
    follows_label,
    rule,
    text_after,
    text_before,
    word_after,
    word_before,
)

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_EQUATION = re.compile(r"[\d\s.+*/×÷()–-]*(?:=|equals)")
# Marks are given out of these, so 8/10 is a fraction only where it is a share of something.
_FULL_MARKS = (5, 10)
_SCORING = tables.words("got scored shot rated went made hit")
_HALVED = tables.words("a an the price full empty off way")
_TENNIS_SETS = re.compile(r"(?:\b(?:[67][-–][0-7]|[0-5][-–][67])\b(?:, | |\Z|(?=\W))){2}")
_SHORTEST_CODE = 10  # This many digits with no commas are a code, unless they are round.


@rule(r"[^\D0-9]|[₀-₉]")
def foreign_digit(match: Match) -> str:
    return str(unicodedata.digit(match[0]))


@rule(r"[¼-¾⅐-⅞]|⁄")
def fraction_character(match: Match) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")


@rule(
    rf"(?<![\w/:]){EDGE}[1-9]\d{{0,2}}"
    r"(?:(?: \d{3}){1,6}|(?:,\d\d){1,4},\d{3})(?!\d|[/:]\d)"
)
def digit_groups(match: Match) -> str | None:
    """Join the groups of 1 000 000, and of India's 10,00,000."""
    # The first number of "2 500 mg tablets" counts the tablets.
    is_count = word_after(match) in units.UNITS and grammar.is_plural(word_after(match, 2))
    if " " in match[0] and (is_count or follows_label(match)):
        return None
    joined = re.sub(r"\D", "", match[0])
    return f"{int(joined):,}"


@rule(rf"(?<![^\s(\[=/~,:])(?<!\d )[-–](?={CURRENCY}?\.?\d)|−")
def minus(match: Match) -> str:
    return "minus"


@rule(rf"{START}{EDGE}(?P<mantissa>{NUMBER})[eE]\+?(?P<exponent>-?\d{{1,3}})\b")
def e_notation(match: Match) -> str:
    return f"{match['mantissa']} times 10^{match['exponent']}"


@rule(r"(?<=[\w)])(?:\^(?P<typed>-?\d+)|(?P<raised>⁻?[⁰¹²³⁴-⁹]+))")
def power(match: Match) -> str | None:
    if match["raised"] and re.search(r"[a-z⁰¹²³⁴-⁹]{3}\Z", text_before(match)):
        return None  # After a word, it marks a footnote.
    exponent = match["typed"] or match["raised"].translate(_SUPERSCRIPTS)
    if exponent in ("2", "3"):
        return "squared" if exponent == "2" else "cubed"
    sign = "minus " if exponent[0] == "-" else ""
    return f"to the power of {sign}{numbers.cardinal(exponent.lstrip('-'))}"


@rule(r"(?:(?<=\d) ?[x×*] ?|(?<=[a-z]) [x×] )(?=\.?\d)")
def times_or_by(match: Match) -> str:
    """Read "3 x 4 = 12" with "times", and "a 9x13 pan" with "by"."""
    rest = text_after(match)
    is_product = _EQUATION.match(rest) or re.match(r"10 to the|[\d.]+ is\b", rest)
    is_pack = word_after(match, 2).removesuffix("s") in ("gram", "milliliter", "ounce", "milligram")
    return " times " if is_product or is_pack or "*" in match[0] else " by "


@rule(r"(?<=\d)[x×](?!\w)|(?<=\s)x(?=\d\b)")
def multiple(match: Match) -> str:
    return "times"


@rule(
    rf"{EDGE}(?P<first>{FRACTION}|{NUMBER}(?: ?%|{ORDINAL_ENDING})?)(?P<dash>{DASH})"
    rf"(?=(?P<second>{NUMBER}))"
)
def range_or_score(match: Match) -> str | None:
    first, second, rest = match["first"], match["second"], text_after(match)
    if first.isdigit() and match["dash"] == "-" and re.match(r"[1-7]/[2348]\b", rest):
        return None  # It is the hyphen of a mixed number, as in 1-1/2.
    if _EQUATION.match(rest):
        return f"{first} minus "
    if match["dash"] not in ("-", "–") and len(first) == 4 and len(second) < 3:
        return None  # It is a pause, as in "in 2020 - 5 years ago".
    is_series = re.match(r"\d+-\d+(?![\d/])", rest) or re.search(r"\d-\Z", text_before(match))
    is_code = text_before(match)[-1:].isalpha()
    is_set = _TENNIS_SETS.search(text_before(match)[-5:] + match[0] + rest[:7])
    return f"{first} " if is_series or is_code or is_set or first == second else f"{first} to "


@rule(rf"{START}{EDGE}(?P<whole>\d{{1,3}})[ -](?P<top>\d\d?)/(?P<bottom>\d\d?)(?![\d/])")
def mixed_number(match: Match) -> str | None:
    if not 0 < int(match["top"]) < int(match["bottom"]):
        return None
    part = numbers.fraction(match["top"], match["bottom"])
    if match["top"] == "1":
        part = numbers.with_article(part.removeprefix("one "))
    return f"{match['whole']} and {part}"


@rule(
    rf"{START}(?<!/){EDGE}(?P<top>\d{{1,4}})/(?P<bottom>\d{{1,4}})"
    rf"(?P<ending>{ORDINAL_ENDING}s?\b)?(?![\d/]|\.\d)"
)
def slashed_numbers(match: Match) -> str:
    """Read a fraction, a mark, odds or a blood pressure."""
    top, bottom, following = int(match["top"]), int(match["bottom"]), word_after(match)
    if match[0] in tables.NUMBER_PAIRS or following == "time" or match[0][0] == "0" != match["top"]:
        return f"{match['top']} {match['bottom']}"
    if "odds" in text_before(match)[-12:] or following in ("odds", "favourite", "favorite"):
        return f"{top} to {bottom}"
    if top > bottom:
        return f"{top} over {bottom}"
    if top > 9 and bottom not in (16, 32, 64) and following in units.MEASURES:
        return f"{top} or {bottom}"  # A choice of ratings, as in 50/60 Hz.
    if word_before(match).lower() in ("page", "step", "part", "slide"):
        return f"{top} of {bottom}"
    is_share = following in units.MEASURES | units.AMOUNT_WORDS | grammar.ARTICLES | {"of"}
    is_mark = bottom in _FULL_MARKS or (bottom > 16 and bottom not in (32, 64))
    is_mark |= word_before(match) in _SCORING or grammar.is_plural(following)
    if top in (0, bottom) or (is_mark and not is_share and not match["ending"]):
        return f"{top} out of {bottom}"
    return _read_fraction(match)


@rule(r"(?<=\d\.\d)/(?=\d)")
def slash_after_decimal(match: Match) -> str:
    """Read "rated 4.5/5" and "2.4/5 GHz"."""
    if word_after(match, 2) in units.AMOUNT_WORDS:
        return "or"
    return "out of" if word_after(match) in ("5", "10") else "over"


def _read_fraction(match: Match) -> str:
    said, following = numbers.fraction(match["top"], match["bottom"]), word_after(match)
    is_adjective = word_before(match).lower() in grammar.ARTICLES or following == "-"
    if is_adjective:
        return said.removeprefix("one ").removesuffix("s")
    if following in units.MEASURES:
        article = numbers.with_article(following).split()[0]
        return f"half {article}" if said == "one half" else f"{said} of {article}"
    return "half" if said == "one half" and following in _HALVED else said


@rule(rf"{EDGE}(?P<number>\d{{1,3}}(?:,\d{{3}}){{1,6}}|\d++){ORDINAL_ENDING}(?P<plural>s)?\b")
def ordinal(match: Match) -> str:
    return numbers.ordinal(match["number"]) + (match["plural"] or "")


@rule(rf"(?P<number>{NUMBER})(?P<suffix>ers?\b|ish\b)?")
def number(match: Match) -> str:
    """Read whatever number is left, with the ending of "49ers" or "7ish"."""
    written = match["number"]
    if written.isdigit() and len(written) >= _SHORTEST_CODE and not written.endswith("000"):
        said = numbers.digits(written)
    else:
        said = numbers.decimal(written)
    suffix = match["suffix"] or ""
    return (said.removesuffix("e") if suffix.startswith("e") else said) + suffix
