"""Rules for sums of money."""

import re

from ampkit.speech.text.english import numbers, units
from ampkit.speech.text.english.numbers import DASH, EDGE, NUMBER
from ampkit.speech.text.english.rule import (
    START,
    Match,
    any_case,
    follows_label,
    is_attributive,
    one_of,
    rule,
)

CURRENCY = one_of(units.CURRENCIES)
_SCALE_WORD = any_case(scale for scale in units.SCALES if len(scale) > 1)
_SCALE = rf"(?:[ -]?{_SCALE_WORD}\b|(?ai:[kmbt])\b| (?ai:[mb])(?![\w'./]))"
_VIDEO_HEIGHTS = ("144", "240", "360", "480", "720")


@rule(
    rf"(?:{START}|(?=[$£€]))(?P<currency>{CURRENCY}) ?(?P<low>{NUMBER})(?P<low_scale>{_SCALE})?"
    rf"(?:(?:{DASH}| to )(?P=currency)?(?P<high>{NUMBER})(?! ?%)(?P<high_scale>{_SCALE})?)?"
    rf"(?P<plus>\+(?![$£€\d]))?(?: (?P<code>(?=[A-Z]){CURRENCY})\b(?! ?\d)| dollars?\b)?"
)
def currency_first(match: Match) -> str:
    currency = units.CURRENCIES[match["code"] or match["currency"]]
    amount = match["low"] + _read_scale(match["low_scale"])
    if not match["high"]:
        return _read_money(match, amount, currency) + (" plus" if match["plus"] else "")
    high = match["high"] + _read_scale(match["high_scale"])
    # "From $5 to $8" gives two prices, where "$5 to $8 million" gives a range.
    is_two_prices = " to " in match[0] or _has_cents(amount) or _has_cents(high)
    if is_two_prices and not match["high_scale"]:
        return f"{_read_money(match, amount, currency)} to {_read_money(match, high, currency)}"
    return _read_money(match, f"{amount} to {high}", currency)


@rule(
    rf"{EDGE}(?P<amount>\d{{1,3}}(?:\.\d{{3}}){{0,4}},\d\d|{NUMBER}(?:{DASH}{NUMBER})?)"
    rf"(?P<scale>{_SCALE})? ?(?P<currency>{CURRENCY})(?!\w|(?<=\.))"
)
def currency_last(match: Match) -> str:
    amount = match["amount"]
    if re.fullmatch(r"[\d.]+,\d\d", amount):  # Europe's decimal comma, as in 1.250,50 €.
        amount = amount.replace(".", "").replace(",", ".")
    amount += _read_scale(match["scale"])
    return _read_money(match, amount, units.CURRENCIES[match["currency"]])


@rule(rf"{START}{EDGE}(?P<amount>\d{{1,3}}(?:\.\d\d?)?)(?P<coin>p|(?<=\d[059])c)\b")
def small_change(match: Match) -> str | None:
    """Read 50p and 99c, but not 720p."""
    if follows_label(match) or match["amount"] in _VIDEO_HEIGHTS:
        return None
    if match["coin"] == "c" and len(match["amount"]) > 2:
        return None
    coin = "penny" if match["coin"] == "p" else "cent"
    return f"{match['amount']} {units.name(coin, plural=match['amount'] != '1')}"


def _read_scale(written: str | None) -> str:
    return f" {units.SCALES[written.strip(' -').lower()]}" if written else ""


def _has_cents(amount: str) -> bool:
    return bool(re.fullmatch(r"[\d,]*\.\d\d?", amount))


def _read_money(match: Match, amount: str, currency: units.Currency) -> str:
    parts = [(amount, currency.unit)]
    if currency.cent and _has_cents(amount):
        whole, cents = amount.split(".")
        parts = [(whole, currency.unit), (cents.ljust(2, "0"), currency.cent)]
        parts = [(number.lstrip("0"), unit) for number, unit in parts if number.strip("0")]
    said = []
    for number, unit in parts or [("0", currency.unit)]:
        name = units.name(unit, plural=number != "1" and not is_attributive(match))
        # A whole number is read now, so that no later rule takes it for a year.
        said.append(f"{numbers.cardinal(number) if number.isdigit() else number} {name}")
    return " ".join(said)
