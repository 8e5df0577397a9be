"""Rules for money, measurements, fractions, ranges and plain numbers.

The rules for money and units write only the unit. They leave the digits to the later rules, so a
range or a fraction is read in one way whatever it measures.
"""

import re
import unicodedata

from ampkit.speech.text.english import grammar, numbers, tables, units
from ampkit.speech.text.english.numbers import DASH, EDGE, FRACTION, NUMBER, ORDINAL_ENDING
from ampkit.speech.text.english.rule import (
    DOT,
    END,
    START,
    Match,
    any_case,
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

_AMOUNT = rf"(?:{FRACTION}|{NUMBER})"
_AMOUNTS = rf"{_AMOUNT}(?:(?:{DASH}| to | ?[x×] ?){_AMOUNT})?"
_CURRENCY = one_of(units.CURRENCIES)
_SCALE_WORD = any_case(scale for scale in units.SCALES if len(scale) > 1)
_SCALE = rf"(?:[ -]?{_SCALE_WORD}\b|(?ai:[kmbt])\b| [MB]\b)"
_UNIT = one_of(units.UNITS)
_POWER = one_of(units.POWERS)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SAID_AS_TWO_NUMBERS = tables.words("24/7 9/11 50/50 20/20 60/40 70/30 80/20")
_DIMENSIONS = tables.words("long wide tall high deep thick x × by")
_EQUATION = re.compile(r"[\d\s.+*/×÷()–-]*=")


@rule(r"[^\D0-9]|[₀-₉]")
def foreign_digit(match: Match) -> str:
    return str(unicodedata.digit(match[0]))


@rule(r"[¼-¾⅐-⅞]|⁄")
def fraction_character(match: Match) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")


@rule(
    rf"(?<![\w/:]){EDGE}[1-9]\d{{0,2}}(?:(?:[ \u00a0\u2009\u202f]\d{{3}}){{1,6}}|(?:,\d\d){{1,4}},\d{{3}})(?!\d|[-/:]\d{{4}})"
)
def digit_groups(match: Match) -> str | None:
    """Join the groups of 1 000 000, and of India's 10,00,000."""
    if follows_label(match) and " " in match[0]:
        return None
    joined = re.sub(r"\D", "", match[0])
    return f"{int(joined):,}"


@rule(rf"(?<![^\s(\[=/~,:])(?<!\d )[-−–](?={_CURRENCY}?\.?\d)|−")
def minus(match: Match) -> str:
    return "minus"


@rule(
    rf"(?:{START}|(?=[$£€]))(?P<currency>{_CURRENCY})\s?(?P<low>{NUMBER})(?P<low_scale>{_SCALE})?"
    rf"(?:(?:{DASH}(?P=currency)?| to (?P=currency)?)(?P<high>{NUMBER})(?!\s?%)"
    rf"(?P<high_scale>{_SCALE})?)?(?P<plus>\+)?(?: (?P<code>(?=[A-Z]){_CURRENCY})\b| dollars\b)?"
)
def money(match: Match) -> str:
    currency = units.CURRENCIES[match["code"] or match["currency"]]
    amount = match["low"] + _read_scale(match["low_scale"])
    if match["high"]:
        high = match["high"] + _read_scale(match["high_scale"])
        # "From $5 to $8" gives two prices, where "$5 to $8 million" gives a range.
        is_two_prices = match[0].count(match["currency"]) > 1 and " to " in match[0]
        if _has_cents(amount) or _has_cents(high) or (is_two_prices and not match["high_scale"]):
            return f"{_read_money(match, amount, currency)} to {_read_money(match, high, currency)}"
        amount += f" to {high}"
    return _read_money(match, amount, currency) + (" plus" if match["plus"] else "")


@rule(
    rf"{EDGE}(?P<amount>\d{{1,3}}(?:\.\d{{3}}){{0,4}},\d\d|{NUMBER}(?:{DASH}{NUMBER})?)"
    rf"(?P<scale>{_SCALE})?\s?(?P<currency>{_CURRENCY})(?!\w|(?<=\.))"
)
def money_after_amount(match: Match) -> str:
    amount = match["amount"]
    if re.fullmatch(r"[\d.]+,\d\d", amount):  # Europe's decimal comma, as in 1.250,50 €.
        amount = amount.replace(".", "").replace(",", ".")
    amount += _read_scale(match["scale"])
    return _read_money(match, amount, units.CURRENCIES[match["currency"]])


def _read_scale(written: str | None) -> str:
    return f" {units.SCALES[written.strip(' -').lower()]}" if written else ""


def _has_cents(amount: str) -> bool:
    return bool(re.fullmatch(r"[\d,]*\.\d\d?", amount))


def _read_money(match: Match, amount: str, currency: units.Currency) -> str:
    singular = is_attributive(match) or re.match(r"-[a-z]", text_after(match))
    parts = [(amount, currency.unit)]
    if currency.cent and _has_cents(amount):
        whole, cents = amount.split(".")
        both = [
            (whole.lstrip("0"), currency.unit),
            (cents.ljust(2, "0").lstrip("0"), currency.cent),
        ]
        parts = [part for part in both if part[0]] or [("0", currency.unit)]
    return " ".join(
        f"{_as_count(number)} {units.name(unit, plural=number != '1' and not singular)}"
        for number, unit in parts
    )


def _as_count(amount: str) -> str:
    """Read a bare whole number at once, so that no later rule takes it for a year."""
    return numbers.cardinal(amount) if amount.isdigit() else amount


@rule(rf"{START}{EDGE}(?P<pence>\d\d?)p\b")
def pence(match: Match) -> str | None:
    if follows_label(match):
        return None
    return f"{match['pence']} {units.name('penny', plural=match['pence'] != '1')}"


@rule(
    rf"{START}{EDGE}(?P<feet>\d\d?)(?:['′] ?(?P<inches>\d\d?(?:\.\d)?)(?:[\"″]|''|(?![\w'])))"
    rf"|{START}{EDGE}(?P<length>{_AMOUNT})(?P<mark>[\"″′]|'(?!\w))"
)
def feet_and_inches(match: Match) -> str | None:
    before = text_before(match)
    if re.search(r"° ?(?:\d+['′] ?)?\Z", before):
        return None
    if match["feet"]:
        return f"{match['feet']} foot {match['inches']}"
    mark = match["mark"]
    if re.search(rf"(?<!\w){mark}[^{mark}]*\Z", before):  # The mark closes a quotation.
        return None
    plural = _is_plural(match["length"]) and not is_attributive(match)
    return f"{match['length']} {units.name('foot' if mark in '′' + chr(39) else 'inch', plural=plural)}"


@rule(
    r"(?<=\d°) ?(?P<minutes>\d\d?)['′](?: ?(?P<seconds>\d\d?(?:\.\d+)?)[\"″])?(?: ?(?P<side>[NSEW])\b)?"
)
def minutes_of_arc(match: Match) -> str:
    said = f" {match['minutes']} minutes"
    if match["seconds"]:
        said += f" {match['seconds']} seconds"
    return f"{said} {tables.DIRECTIONS[match['side']].lower()}" if match["side"] else said


@rule(rf"{START}{EDGE}(?:\d+[dhm] ?){{1,3}}\d+(?:[hms]|min)\b")
def duration(match: Match) -> str:
    """Read "2h 45m", in which m is not a meter."""
    names = {"d": "day", "h": "hour", "m": "minute", "s": "second"}
    return " ".join(
        f"{amount.lstrip('0') or 0} {units.name(names[unit], plural=amount.lstrip('0') != '1')}"
        for amount, unit in re.findall(r"(\d+)([dhms])", match[0])
    )


@rule(rf"{START}{EDGE}(?P<amount>{NUMBER})(?P<scale>[kKmMB]|bn|mn|tn)\b")
def scaled_count(match: Match) -> str | None:
    """Read "10k followers" and "5m people", but not "a 10k run" or "5m deep"."""
    scale, following = match["scale"], word_after(match)
    counts = grammar.is_plural(following) and not is_attributive(match)
    if scale in ("m", "K", "B") and not counts:
        return None
    if follows_label(match) or (scale == "k" and word_before(match).lower() in grammar.ARTICLES):
        return None
    if match[0] in ("401k", "4K", "8K") or following in ("hurdles", "finals", "heats"):
        return None
    return match["amount"] + _read_scale(scale)


@rule(rf"{START}{EDGE}(?P<amount>{NUMBER})(?:\s?[°º]\s(?=[CFNSEW]\b)|(?<=\d\d) ?(?=[CF]\b))")
def loose_degrees(match: Match) -> str | None:
    """Rewrite "25° C" and "350F" as the units table has them."""
    return None if follows_label(match) else f"{match['amount']}°"


@rule(
    rf"(?:{START}|(?<=\dx)){EDGE}(?P<amount>{_AMOUNTS}(?: [mb]illion)?)(?P<gap>[\s-]?)"
    rf"(?:(?P<modifier>{one_of(units.MODIFIERS)})\.? ?)?(?P<unit>{_UNIT})"
    rf"(?P<power>{_POWER}(?![\d\"]))?(?:(?<![^\W\d])|(?![^\W\d]|'\w|&|\.[A-Za-z]\.)){DOT}?"
)
def measurement(match: Match) -> str | None:
    if not _is_unit(match):
        return None
    amount, unit = match["amount"], units.UNITS[match["unit"]]
    is_hyphenated = match["gap"] == "-" or re.match(r"-[a-z]", text_after(match))
    is_adjective = is_hyphenated or (is_attributive(match) and not match["modifier"] == "fl")
    said = units.name(unit, plural=_is_plural(amount) and not is_adjective)
    if match["modifier"]:
        said = f"{units.MODIFIERS[match['modifier']]} {said}"
    if match["power"] and match["unit"] in units.LENGTHS:
        said = f"{units.POWERS[match['power']]} {said}"
    elif match["power"]:
        said += f" {match['power']}"
    if match["unit"] != "in" and re.match(r"\s\d", text_after(match)) and match[0].endswith("."):
        # Before a number, the dot of "5 ft. 4 in." goes, and that of "80 kg. 20 came" stays.
        return f"{amount} {said}{'' if unit in ('foot', 'pound', 'hour', 'minute') else '.'}"
    return f"{amount} {said}{full_stop(match, name_may_follow=unit in units.KITCHEN_UNITS)}"


def _is_plural(amount: str) -> bool:
    return not re.fullmatch(r"1|(?:\d+/\d+(?:\W| to ))?\d+/\d+|\d+/\d+(?:\W| to )1", amount)


def _is_unit(match: Match) -> bool:
    """Tell a unit from a word or a letter that happens to follow a number."""
    unit, following = match["unit"], word_after(match)
    if unit == "in":
        is_dotted = match[0].endswith(".") and not full_stop(match)
        is_height = word_before(match) in ("ft", "feet", "foot") or word_before(match, 2) == "ft"
        is_marked = match["gap"] == "" or match["modifier"] or match["power"]
        return bool(
            is_dotted or is_height or is_marked or following in _DIMENSIONS - {"by", "high"}
        )
    if unit == "st":
        return not re.fullmatch(r"(?:[\d,]*[02-9,])?1", match["amount"][-20:])
    if len(unit) == 1 and unit.isalpha():
        is_initial = unit.isupper() and match["gap"] and grammar.is_name(following)
        is_article = unit == "A" and match["gap"] and not is_attributive(match)
        return not (follows_label(match) or is_initial or is_article)
    return True


@rule(rf"(?<=\w)\s?/\s?(?P<unit>{_UNIT}|{one_of(units.PERIODS)})(?P<power>{_POWER})?{END}{DOT}?")
def rate(match: Match) -> str | None:
    previous = word_before(match)
    is_period = units.UNITS.get(match["unit"], match["unit"]) in units.PERIODS
    is_amount = previous in units.AMOUNT_WORDS or previous in units.MEASURES
    if not (
        is_amount
        or (is_period and (grammar.is_plural(previous) or previous in ("dollar", "pence")))
    ):
        return None
    said = units.name(units.UNITS.get(match["unit"], match["unit"]), plural=False)
    if match["power"]:
        said = f"{said} squared" if is_period else f"{units.POWERS[match['power']]} {said}"
    return f" per {said}{full_stop(match)}"


@rule(rf"{EDGE}(?P<mantissa>{NUMBER})[eE](?P<exponent>[-+]?\d{{1,3}})\b")
def e_notation(match: Match) -> str | None:
    if text_before(match)[-1:].isalpha():
        return None
    return f"{match['mantissa']} times 10^{match['exponent'].removeprefix('+')}"


@rule(r"(?<=[\w)])(?:\^(?P<typed>-?\d+)|(?P<raised>⁻?[⁰¹²³⁴-⁹]+))")
def power(match: Match) -> str | None:
    if match["raised"] and re.search(r"[a-z]{3}\Z", text_before(match)):
        return None  # It marks a footnote.
    exponent = match["typed"] or match["raised"].translate(_SUPERSCRIPTS)
    if exponent in ("2", "3"):
        return "squared" if exponent == "2" else "cubed"
    sign = "minus " if exponent[0] == "-" else ""
    return f"to the power of {sign}{numbers.cardinal(exponent.lstrip('-'))}"


@rule(
    rf"(?<=[\da-z%)])\s?(?:×|(?<![a-z])[x*]|(?<=[a-z] )x(?= \d))\s?(?=\.?\d)|(?<=\d)[x×](?!\w)|(?<=\s)x(?=\d\b)"
)
def times_or_by(match: Match) -> str:
    """Read "3 x 4 = 12" and "3x faster" with "times", and "a 9x13 pan" with "by"."""
    rest = text_after(match)
    if (
        not rest[:1].isdigit()
        and not rest.startswith(".")
        or match[0] == "x"
        and text_before(match)[-1:].isspace()
    ):
        return "times"
    is_product = _EQUATION.match(rest) or re.match(r"10 to the|[\d.]+ (?:is|equals)\b", rest)
    return " times " if is_product or "*" in match[0] else " by "


@rule(
    rf"{START}(?<!/){EDGE}(?:(?P<whole>\d{{1,3}})[ -])?(?P<top>\d{{1,3}})/(?P<bottom>\d{{1,4}})(?:{ORDINAL_ENDING}s?\b)?(?![\d/]|\.\d)"
)
def fraction(match: Match) -> str:
    top, bottom, following = match["top"], match["bottom"], word_after(match)
    whole = f"{match['whole']} " if match["whole"] else ""
    if (
        f"{top}/{bottom}" in _SAID_AS_TWO_NUMBERS
        or following == "time"
        or "0" in (top[0], bottom[0])
        and len(top) > 1
    ):
        return f"{whole}{top} {bottom}"
    is_share = following == "of" or following in units.MEASURES or not match[0][-1].isdigit()
    is_mark = bottom in ("5", "10", "20", "50", "100") or (int(bottom) > 16 and int(bottom) % 32)
    if int(top) <= int(bottom) and is_mark and not (is_share or whole):
        return f"{top} out of {bottom}"
    if not 0 < int(top) < int(bottom):
        return f"{whole}{top} over {bottom}"
    said = numbers.fraction(top, bottom)
    if whole:
        return (
            f"{whole}and {numbers.with_article(said.removeprefix('one ')) if top == '1' else said}"
        )
    if (
        word_before(match).lower() in ("a", "an")
        or following == "-"
        and word_after(match, 2).isalpha()
    ):
        return said.removeprefix("one ") if top == "1" else said.removesuffix("s")
    if following in units.MEASURES:
        article = numbers.with_article(following).split()[0]
        return f"half {article}" if said == "one half" else f"{said} of {article}"
    return "half" if said == "one half" and following in grammar.ARTICLES else said


@rule(
    rf"{EDGE}(?P<first>{FRACTION}|{NUMBER}(?:%|{ORDINAL_ENDING}|'?s)?)(?P<dash>{DASH})(?=(?P<second>{NUMBER}))"
)
def range_or_score(match: Match) -> str | None:
    first, rest = match["first"], text_after(match)
    if (
        first.isdigit()
        and re.match(r"1/[2348]\b|[23]/[348]\b|[57]/8\b", rest)
        and match["dash"] == "-"
    ):
        return None  # It is the hyphen of a mixed number, as in 1-1/2.
    if _EQUATION.match(rest):
        return f"{first} minus "
    is_series = re.match(r"\d+-\d+(?![\d/])", rest) or re.search(r"\d-\Z", text_before(match))
    is_code = text_before(match)[-1:].isalpha()
    return f"{first} " if is_series or is_code or first == match["second"] else f"{first} to "


@rule(r"(?<=\d):(?=\d)")
def ratio(match: Match) -> str:
    return "to"


@rule(rf"{EDGE}(?P<number>\d{{1,3}}(?:,\d{{3}}){{1,6}}|\d++){ORDINAL_ENDING}(?P<plural>s)?\b")
def ordinal(match: Match) -> str:
    return numbers.ordinal(match["number"]) + (match["plural"] or "")


@rule(NUMBER)
def number(match: Match) -> str:
    """Read whatever number is left. Ten digits with no commas are a code, unless they are round."""
    is_code = match[0].isdigit() and len(match[0]) >= 10 and not match[0].endswith("000")
    return numbers.digits(match[0]) if is_code else numbers.decimal(match[0])
