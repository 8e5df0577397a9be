"""Rules for times of day and durations, and for the other numbers that hold a colon."""

import re

from ampkit.speech.text.english import numbers, tables, units
from ampkit.speech.text.english.numbers import DASH, EDGE
from ampkit.speech.text.english.rule import (
    DOT,
    START,
    Match,
    full_stop,
    one_of,
    rule,
    text_after,
    text_before,
    word_after,
    word_before,
)
from ampkit.speech.text.english.tables import table, words

MERIDIEM = rf"(?ai:[ap]\. ?m\b{DOT}?|[ap]m\b)"
_HOUR = r"(?P<hour>[01]?\d|2[0-4])"
_MINUTES = r"(?P<minutes>[0-5]\d)"
_CLOCK = rf"\d\d?(?:[:.]\d\d)? ?{MERIDIEM}|\d\d?:\d\d|noon|midnight"

_BOOKS = tables.BIBLE_BOOKS | {book: book for book in tables.BIBLE_BOOKS.values()}
_DURATIONS = table("d: day, h: hour, m: minute, s: second")
_TIME_CUES = words("at by until till from before after")
_DAY_WORDS = words("on today tonight tomorrow yesterday this every sharp")
_PAUSES = words(". , ! ? and but so when for with") | {""}
_RATIO_CUE = re.compile(r"(?i)\b(?:ratios?|scale|odds|mix|dilut\w+|split)\b")


@rule(
    rf"{START}(?P<book>{one_of(_BOOKS)})\.? (?P<chapter>\d{{1,3}}):(?P<verse>\d{{1,3}})\b"
    rf"(?! ?{MERIDIEM})"
)
def bible_verse(match: Match) -> str:
    return f"{_BOOKS[match['book']]} {match['chapter']}, {match['verse']}"


@rule(rf"{START}{EDGE}{_HOUR}[.h]{_MINUTES}(?!\w|\.\d)")
def other_separator(match: Match) -> str | None:
    """Give a colon to 14h30, to "at 7.30 on Monday" and to "7.30-9pm"."""
    is_cued = word_before(match).lower() in _TIME_CUES
    is_dated = word_after(match) in _DAY_WORDS or text_after(match).startswith(" in the ")
    # A price after "at" may pass for a time, since it is said in the same way.
    is_dated |= word_before(match) in ("at", "until", "till") and word_after(match) in _PAUSES
    is_dated = is_dated and match["minutes"] in ("00", "15", "30", "45") and match["hour"] != "0"
    opens_range = re.match(rf"(?:{DASH}| to )(?:{_CLOCK})", text_after(match))
    if opens_range or (is_cued and (is_dated or "h" in match[0])):
        return f"{match['hour']}:{match['minutes']}"
    return None


@rule(rf"{START}{EDGE}(?P<start>{_CLOCK}|\d\d?){DASH}(?={_CLOCK})")
def time_range(match: Match) -> str:
    return f"{match['start']} to "


@rule(
    rf"(?<![\d:]){EDGE}(?P<hour>\d{{1,3}}):{_MINUTES}:(?P<seconds>[0-5]\d(?:\.\d+)?)"
    rf"(?!\d|:\d)(?P<utc>Z\b)?(?: ?(?P<meridiem>{MERIDIEM}))?"
)
def time_with_seconds(match: Match) -> str:
    """Read a time of day if the words around it say so, and otherwise a duration."""
    is_cued = word_before(match).lower() == "at" or word_after(match) in tables.TIME_ZONES
    if not (is_cued or match["meridiem"] or match["utc"]):
        return _read_duration({"h": match["hour"], "m": match["minutes"], "s": match["seconds"]})
    said = _read_clock(match["hour"], match["minutes"], bare=bool(match["meridiem"]))
    if float(match["seconds"]):
        said += f" and {_read_duration({'s': match['seconds']})}"
    return said + (" U T C" if match["utc"] else "") + _read_meridiem(match)


@rule(rf"(?<![\d:$£€]){EDGE}{_HOUR}(?:[:.]?{_MINUTES})? ?(?P<meridiem>{MERIDIEM})")
def twelve_hour_time(match: Match) -> str | None:
    if re.match(r"\d{4} ", match[0]):  # It is a year, as in "the 2019 PM".
        return None
    return _read_clock(match["hour"], match["minutes"] or "00", bare=True) + _read_meridiem(match)


@rule(
    rf"(?<![\d:]){EDGE}(?P<hour>\d\d?):{_MINUTES}(?!\d|:\d|,\d{{3}})"
    r"(?:(?P<fraction>\.\d+)| ?h(?:rs?)?\b)?"
)
def clock_time(match: Match) -> str | None:
    """Read 14:05, and a race's 4:12.33."""
    nearby = f"{text_before(match)[-20:]} {word_after(match)}"
    if _RATIO_CUE.search(nearby) and word_before(match) not in _TIME_CUES:
        return None
    said = _read_clock(match["hour"], match["minutes"], bare=word_after(match) == "o'clock")
    return f"{said} {numbers.decimal(match['fraction'])}" if match["fraction"] else said


@rule(rf"{START}{EDGE}(?P<hour>[01]\d|2[0-3]){_MINUTES} ?(?P<suffix>hours|hrs|GMT|UTC)\b")
def military_time(match: Match) -> str | None:
    is_count = word_before(match).lower() not in _TIME_CUES and match[0][0] != "0"
    if is_count and match["suffix"].islower():
        return None
    minutes = "hundred" if match["minutes"] == "00" else numbers.pair(match["minutes"])
    return f"{numbers.pair(match['hour'])} {minutes} {match['suffix']}"


@rule(rf"{START}{EDGE}(?:(?:\d+(?:[dhm]|hrs?) ?){{1,3}}\d+(?:[hms]|mins?)|\d\d?h[0-5]\d)\b")
def duration(match: Match) -> str:
    """Read "2h 45m", in which m is not a meter, and "1h30"."""
    parts = re.findall(r"(\d+)([dhms]?)", match[0])
    return _read_duration({unit or "m": amount for amount, unit in parts})


@rule(r"(?<=\d):(?=\d)")
def ratio(match: Match) -> str:
    return "to"


def _read_clock(hour: str, minutes: str, *, bare: bool) -> str:
    """Read hours and minutes. With `bare`, a full hour has nothing after it."""
    said = numbers.cardinal(str(int(hour)))
    if minutes != "00":
        return f"{said} {numbers.pair(minutes)}"
    if bare:
        return said
    if int(hour) in (0, 24):
        return "midnight"
    return f"{said} o'clock" if int(hour) <= 12 else f"{said} hundred"


def _read_meridiem(match: Match) -> str:
    if not match["meridiem"]:
        return ""
    goes_on = word_after(match) in tables.TIME_ZONES | tables.CALENDAR_NAMES
    return f" {match['meridiem'][0].upper()} M{'' if goes_on else full_stop(match)}"


def _read_duration(amounts: dict[str, str]) -> str:
    """Read the amounts that are not zero. They are keyed by their unit's letter."""
    parts = []
    for letter, written in amounts.items():
        amount = written.lstrip("0")
        if amount:
            unit = units.name(_DURATIONS[letter], plural=amount != "1")
            parts.append(f"{numbers.decimal(amount)} {unit}")
    return " ".join(parts) or "zero seconds"
