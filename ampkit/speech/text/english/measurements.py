"""Rules for units.

They write only the unit, and leave the digits to the later rules. A range or a fraction is then
read in one way, whatever it measures.
"""

import re

from ampkit.speech.text.english import grammar, tables, units
from ampkit.speech.text.english.numbers import DASH, EDGE, FRACTION, NUMBER
from ampkit.speech.text.english.rule import (
    DOT,
    END,
    START,
    Match,
    follows_label,
    full_stop,
    is_attributive,
    one_of,
    rule,
    text_after,
    text_before,
    word_after,
    word_before,
)
from ampkit.speech.text.english.tables import words

_AMOUNT = rf"(?:{FRACTION}|{NUMBER}(?:\^-?\d+|⁻?[⁰¹²³⁴-⁹]+)?+)"
_AMOUNTS = rf"{_AMOUNT}(?:(?:{DASH}| to | ?[x×] ?){_AMOUNT})?"
_UNIT = (
    rf"(?:(?P<modifier>{one_of(units.MODIFIERS)})(?:\. ?| ))?(?P<unit>{one_of(units.UNITS)})"
    rf"(?P<power>{one_of(units.POWERS)}(?![\d\"]))?"
)
# What would make a unit's letters the start of something else, as in "5 miles" or "3 A.D.".
_UNIT_END = r"(?![^\W\d]|'\w|&|/A\b|\.[A-Za-z]\.)"
_DIMENSIONS = words("long wide tall deep thick x ×")
_SOLD_BY_THE_PINT = words("of milk cream water stock beer strawberries")
# The rest of an amount such as "5 ft. 4 in.".
_SMALLER_UNIT = re.compile(r" \d\d? ?(?:in|oz|lb|min|sec)")


@rule(rf"{START}{EDGE}(?P<feet>\d\d?)['′] ?(?P<inches>\d\d?(?:\.\d)?)(?:[\"″]|''|(?![\w']))")
def height(match: Match) -> str:
    return f"{match['feet']} foot {match['inches']}"


@rule(rf"(?:{START}|(?<=x)){EDGE}(?P<length>{_AMOUNT})(?P<mark>[\"″′]|'(?![\w']))")
def feet_or_inches(match: Match) -> str | None:
    """Tell the marks for feet and inches from the end of a quotation."""
    mark, following = match["mark"], word_after(match)
    if mark == "'" and not (is_attributive(match) or following in _DIMENSIONS):
        return None
    if mark in "'\"" and _is_quoting(match.string, match.start(), mark):
        return None
    plural = _is_plural(match["length"]) and not is_attributive(match)
    unit = "inch" if mark in '"″' else "foot"
    return f"{match['length']} {units.name(unit, plural=plural)}"


def _is_quoting(text: str, position: int, mark: str) -> bool:
    """Tell whether the last such mark before `position` opened a quotation."""
    last = text.rfind(mark, 0, position)
    return last == 0 or (last > 0 and (text[last - 1].isspace() or text[last - 1] in "([—"))


@rule(
    r"(?<=\d[°º]) ?(?P<minutes>\d\d?)['′](?: ?(?P<seconds>\d\d?(?:\.\d+)?)[\"″])?"
    r"(?: ?(?P<side>[NSEW])\b)?"
)
def minutes_of_arc(match: Match) -> str:
    said = f" {match['minutes']} minutes"
    if match["seconds"]:
        said += f" {match['seconds']} seconds"
    return f"{said} {tables.DIRECTIONS[match['side']].lower()}" if match["side"] else said


@rule(rf"{START}{EDGE}(?P<amount>{NUMBER})(?P<scale>[kKmMB]| ?[bmt]n)\b")
def scaled_count(match: Match) -> str | None:
    """Read "10k followers" and "5m people", but not "a 10k run" or "5m deep"."""
    scale = match["scale"].strip()
    counts = grammar.is_plural(word_after(match)) and not is_attributive(match)
    if follows_label(match) or match[0] in ("4K", "8K"):
        return None
    if scale in ("m", "K", "B") and not counts:
        return None
    if scale == "k" and grammar.is_determiner(word_before(match).lower()):
        return None
    return f"{match['amount']} {units.SCALES[scale.lower()]}"


@rule(
    rf"{START}{EDGE}(?P<start>{NUMBER}(?: ?(?P<unit>°?[^\W\d]{{1,4}}|°)))[-–]"
    rf"(?={NUMBER}(?: ?(?P=unit)|(?<=\d)[a-z])(?!\w))"
)
def unit_range(match: Match) -> str | None:
    """Read the dash of "2kg-5kg" and "figures 2a-2c"."""
    is_word = match["unit"] in grammar.FUNCTION_WORDS - {"a", "in"}
    return None if is_word else f"{match['start']} to "


@rule(
    rf"{START}{EDGE}(?P<amount>{NUMBER})"
    r"(?: ?(?:[°º]|deg\.?|degrees)\s(?=[CFNSEW]\b)|(?<=\d[\d.]\d|\D\d\d) ?(?=[CF]\b))"
)
def loose_degrees(match: Match) -> str | None:
    """Rewrite "25° C" and "350F" as the table of units has them."""
    return None if follows_label(match) else f"{match['amount']}°"


@rule(
    rf"(?:{START}|(?<=\dx)){EDGE}(?P<amount>{_AMOUNTS}(?: [mb]illion(?= ))?)(?P<gap>[ -]?)"
    rf"{_UNIT}{_UNIT_END}{DOT}?"
)
def amount_and_unit(match: Match) -> str | None:
    if not _is_unit(match):
        return None
    # The second number of "2 x 400g tins" describes the tins.
    is_pack = bool(re.search("[x×]", match["amount"])) and grammar.is_plural(word_after(match))
    is_adjective = is_pack or match["gap"] == "-" or is_attributive(match)
    said = _read_unit(match, plural=_is_plural(match["amount"]) and not is_adjective)
    return f"{match['amount']} {said}"


@rule(rf"{START}(?<![/°'-]){_UNIT}{END}{DOT}?")
def unit_alone(match: Match) -> str | None:
    """Read a unit with no digits before it, as in "per kg" or "ten km"."""
    if match["unit"] not in units.UNMISTAKABLE and not match["modifier"]:
        return None
    return _read_unit(match, plural=word_before(match).lower() not in ("per", "a", "an", "one"))


@rule(rf"(?<=\w) ?/ ?(?P<unit>[^\W\d²³]{{1,12}})(?P<power>{one_of(units.POWERS)})?(?!\w){DOT}?")
def rate(match: Match) -> str | None:
    """Read the slash of "$5/month" and "m/s²", after the first unit has become a word."""
    previous, unit = word_before(match), units.UNITS.get(match["unit"], match["unit"])
    if word_before(match, 2) == "/" or previous in units.UNMISTAKABLE:
        previous = units.UNITS.get(previous, previous)
    is_amount = previous in units.AMOUNT_WORDS or previous in units.MEASURES
    is_count = previous.isdigit() or grammar.is_plural(previous)
    is_unit = match["unit"] in units.UNITS or unit in units.PERIODS
    is_noun = unit.islower() and grammar.may_be_noun(unit) and not grammar.is_plural(unit)
    if not ((is_amount and is_noun) or ((is_amount or is_count) and is_unit)):
        return None
    said = units.name(unit, plural=False)
    if match["power"]:
        said = f"{said} squared" if unit == "second" else f"{units.POWERS[match['power']]} {said}"
    return f" per {said}{full_stop(match)}"


def _read_unit(match: Match, *, plural: bool) -> str:
    unit = units.UNITS[match["unit"]]
    if match["unit"] == "pt" and word_after(match) in _SOLD_BY_THE_PINT:
        unit = "pint"
    said = units.name(unit, plural=plural)
    if match["modifier"]:
        said = f"{units.MODIFIERS[match['modifier']]} {said}"
    if match["power"]:
        is_length = match["unit"] in units.LENGTHS
        said = f"{units.POWERS[match['power']]} {said}" if is_length else f"{said} {match['power']}"
    if match[0].endswith(".") and word_after(match)[:1].isdigit():
        return said if _SMALLER_UNIT.match(text_after(match)) else f"{said}."
    return said + full_stop(match, name_may_follow=unit in units.KITCHEN_UNITS)


def _is_plural(amount: str) -> bool:
    """Tell whether an amount, or the end of a range, is other than one or a part of one."""
    return not re.fullmatch(r"1|(?:\d+/\d+(?:\W| to ))?\d+/\d+|\d+/\d+(?:\W| to )1", amount)


def _is_unit(match: Match) -> bool:
    """Tell a unit from a word or a letter that happens to follow a number."""
    unit, following = match["unit"], word_after(match)
    is_dotted = match[0].endswith(".") and not full_stop(match)
    if unit == "in":
        is_height = re.search(r"\b(?:ft\.?|feet|foot) \Z", text_before(match))
        is_marked = not match["gap"] or match["modifier"] or match["power"]
        return bool(is_dotted or is_height or is_marked or following in _DIMENSIONS)
    if unit in ("c", "T"):
        return is_dotted and not following.isdigit()
    if unit == "d":
        return not match[0].startswith(("2d", "3d"))
    if unit == "pc":
        return not match["gap"]
    if unit == "st":  # An ordinal's ending, unless the number cannot take it.
        return not match["amount"].endswith("1") or match["amount"].endswith("11")
    if len(unit) == 1 and unit.isalpha():
        is_initial = unit.isupper() and match["gap"] and grammar.is_name(following)
        is_letter = unit == "A" and "." not in match["amount"] and not is_attributive(match)
        is_label = (unit.isupper() or not (match["gap"] or unit == "m")) and follows_label(match)
        is_code = re.match(r"-?\d", text_after(match)) and unit != "m"
        return not (is_initial or is_letter or is_label or is_code)
    return True
