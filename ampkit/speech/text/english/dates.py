"""Rules for dates, times, decades and years."""

import re

from ampkit.speech.text.english import grammar, numbers, tables, units
from ampkit.speech.text.english.numbers import DASH, EDGE, NUMBER, ORDINAL_ENDING
from ampkit.speech.text.english.rule import (
    DOT,
    END,
    START,
    Match,
    any_case,
    follows_label,
    full_stop,
    one_of,
    rule,
    text_after,
    text_before,
    word_after,
    word_before,
)
from ampkit.speech.text.english.tables import words

_MONTH_NAMES = tuple(dict.fromkeys(tables.MONTHS.values()))
# In lower case, "may" and "march" are verbs.
_MONTH = rf"(?:May|MAY|March|MARCH|{any_case(set(_MONTH_NAMES) - {'May', 'March'})})"
_CALENDAR_NAME = one_of(tables.CALENDAR_NAMES)
_DAY = rf"(?:(?:3[01]|[12]\d|0?[1-9]){ORDINAL_ENDING}?(?!\w|[.,:]\d\d(?!\d\d)|\s?%))"
_DAYS = rf"{_DAY}(?:(?:{DASH}| (?:to|through|and|or|&) ){_DAY}(?! ?[ap]\.?m\b))?"
_YEAR = r"(?:[12]\d{3}(?!\d|[.,]\d))"
_MERIDIEM = rf"(?ai:[ap]\.\s?m\b{DOT}?|[ap]m\b)"
_CLOCK = rf"\d{{1,2}}(?:[:.]\d\d)?\s?{_MERIDIEM}|\d{{1,2}}:\d\d|noon|midnight"

_ALSO_WORDS = words("jan mar may jun mon wed sat sun thu")
_DATE_CUES = words("on by due until till from since before after dated born next last this every")
_MONTH_CUES = words("in until since early late mid last next")
_YEAR_CUES = words(
    """in since until till during circa year born died established early late mid spring summer
    autumn fall winter copyright"""
)
_COUNT_CUES = words(
    """than nearly almost approximately roughly exactly only least most some another all over minus
    plus times equals scored cost costs paid totalled totaled reached page pages number = + × *"""
)
_TOTALS = words("total population crowd capacity score sum average maximum minimum rating army")
_DECADE_CUES = grammar.POSSESSIVES | words("the early late mid low high upper lower roaring")
_TIMED = words("ago later flat left timeout delay timer interval pause clip video ad break rest")


@rule(rf"{START}(?P<short>{any_case(tables.CALENDAR)}){END}{DOT}?")
def month_or_weekday(match: Match) -> str | None:
    short = match["short"]
    previous, following = word_before(match), word_after(match)
    if short.lower() == "may":
        return None
    if short.lower() in _ALSO_WORDS or not short.istitle():
        neighbours = [word_before(match, 2) if previous in "-–/,&" else previous]
        neighbours.append(word_after(match, 2) if following in "-–/,&" else following)
        if previous in ("to", "and") or following in ("to", "and"):
            neighbours += [word_before(match, 2), word_after(match, 2)]
        is_dated = any(map(_is_part_of_date, neighbours))
        cues = _MONTH_CUES if short.lower() in tables.MONTHS else _DATE_CUES
        is_cued = short.istitle() and previous.lower() in cues and not grammar.is_name(following)
        is_word = short.lower() in _ALSO_WORDS and (short.islower() or previous.lower() == "the")
        if is_word or not (is_dated or is_cued):
            return None
    stop = "" if _is_part_of_date(following) else full_stop(match)
    return tables.CALENDAR[short.lower()] + stop


def _is_part_of_date(word: str) -> bool:
    is_short_name = word.istitle() and word.lower() in tables.CALENDAR
    return word[:1].isdigit() or is_short_name or word in tables.CALENDAR_NAMES


@rule(
    rf"{START}(?P<first>{_CALENDAR_NAME}(?: {_DAY})?|{_DAY} {_MONTH}){DASH}"
    rf"(?={_CALENDAR_NAME}|{_DAY} {_MONTH})"
)
def date_range(match: Match) -> str:
    return f"{match['first']} to "


@rule(
    rf"{START}(?P<year>{_YEAR})([-/.])(?P<month>0[1-9]|1[0-2])\2(?P<day>0[1-9]|[12]\d|3[01])"
    r"(?:(?P<time>T)(?=\d\d:)|(?![\d-]))"
)
def iso_date(match: Match) -> str:
    month = _MONTH_NAMES[int(match["month"]) - 1]
    said = f"{month} {numbers.ordinal(match['day'])}, {numbers.in_pairs(match['year'])}"
    return f"{said} at" if match["time"] else said


@rule(
    rf"{START}(?<![./-])(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)"
    rf"(?P<year>{_YEAR}|(?<=/)\d\d)(?![\d/])"
)
def numeric_date(match: Match) -> str | None:
    """Read the month first, as in the US, unless there are dots or it cannot be a month."""
    month, day = match["first"], match["second"]
    day_first = int(month) > 12 or (match["mark"] == "." and int(day) <= 12)
    if day_first:
        month, day = day, month
    if not (1 <= int(month) <= 12 and 1 <= int(day) <= 31):
        return None
    name = _MONTH_NAMES[int(month) - 1]
    date = _day_of_month(match, day, name) if day_first else f"{name} {numbers.ordinal(day)},"
    return f"{date} {_read_year(match['year'])}"


@rule(rf"{START}(?<!/)(?P<month>0?[1-9]|1[0-2])/(?P<rest>{_YEAR}|{_DAY})(?![\d/])")
def short_date(match: Match) -> str | None:
    """Read 3/2024, and 3/15 where the word before shows that it is not a fraction."""
    month, rest = _MONTH_NAMES[int(match["month"]) - 1], match["rest"]
    if re.fullmatch(r"(?:19|20)\d\d", rest) and rest != "2000":
        return f"{month} {numbers.in_pairs(rest)}"
    previous, following = word_before(match), word_after(match)
    if previous == ",":
        previous = word_before(match, 2)
    is_cued = previous.lower() in _DATE_CUES or previous in tables.WEEKDAYS.values()
    is_fraction = following == "of" or grammar.may_be_noun(following)
    is_fraction |= previous in ("by", "from") and len(match[0]) == 3
    if not is_cued or is_fraction or not rest.isdigit() or len(rest) > 2 or match[0] == "9/11":
        return None
    return f"{month} {numbers.ordinal(rest)}"


@rule(
    rf"{START}{EDGE}(?P<days>{_DAYS})(?: of | |-)(?P<month>{_MONTH})\b(?! {_DAY})"
    rf"(?:(?P<gap>,? |-)(?P<year>{_YEAR}|(?<=-)\d\d\b))?"
)
def day_and_month(match: Match) -> str | None:
    if follows_label(match):
        return None
    said = _day_of_month(match, match["days"], match["month"])
    if match["year"]:
        said += match["gap"].replace("-", " ") + _read_year(match["year"])
    return said


@rule(rf"{START}(?P<month>{_MONTH}(?: the)?) (?P<days>{_DAYS})(?:(?P<gap>,? )(?P<year>{_YEAR}))?")
def month_and_day(match: Match) -> str | None:
    following = word_after(match)
    if word_before(match).lower() == "in" and grammar.is_plural(following) and not match["year"]:
        return None
    said = f"{match['month']} {_read_days(match['days'])}"
    if match["year"]:
        is_count = following in units.AMOUNT_WORDS or int(match["year"]) > 2099
        said += match["gap"] + (match["year"] if is_count else numbers.in_pairs(match["year"]))
    return said


def _day_of_month(match: Match, days: str, month: str) -> str:
    article = "" if grammar.is_determiner(word_before(match).lower()) else "the "
    return f"{article}{_read_days(days)} of {month}"


def _read_days(days: str) -> str:
    days = re.sub(DASH, " to ", days)
    return re.sub(rf"(\d+){ORDINAL_ENDING}?", lambda day: numbers.ordinal(day[1]), days)


def _read_year(written: str) -> str:
    return numbers.pair(written) if len(written) == 2 else numbers.in_pairs(written)


@rule(rf"{START}{EDGE}(?P<chapter>\d{{1,3}}):(?P<verses>\d{{1,3}})\b")
def bible_verse(match: Match) -> str | None:
    if word_before(match) not in tables.BIBLE_BOOKS or re.match(
        rf" ?{_MERIDIEM}", text_after(match)
    ):
        return None
    return f"{match['chapter']} {match['verses']}"


@rule(rf"{START}{EDGE}(?P<first>{_CLOCK}|\d{{1,2}}(?:\.\d\d)?){DASH}(?={_CLOCK})")
def time_range(match: Match) -> str:
    return f"{match['first'].replace('.', ':') if match['first'][-1].isdigit() else match['first']} to "


@rule(
    rf"(?<![\d:]){EDGE}(?P<hours>\d{{1,3}}):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:\.\d+)?)"
    rf"(?![\d:])(?P<utc>Z\b)?(?:\s?(?P<meridiem>{_MERIDIEM}))?"
)
def time_with_seconds(match: Match) -> str:
    """Read a time of day if the words around say so, and otherwise a duration."""
    amounts = {
        unit: re.sub(r"^0+(?=\d)", "", match[f"{unit}s"]) for unit in ("hour", "minute", "second")
    }
    parts = {
        unit: f"{numbers.decimal(amount)} {units.name(unit, plural=amount != '1')}"
        for unit, amount in amounts.items()
        if amount != "0"
    }
    is_cued = word_before(match).lower() == "at" or word_after(match) in tables.TIME_ZONES
    if not (is_cued or match["meridiem"] or match["utc"]):
        return " ".join(parts.values()) or "zero seconds"
    said = _read_clock(match["hours"], match["minutes"], bare=bool(match["meridiem"]))
    if "second" in parts:
        said += f" and {parts['second']}"
    return said + (" U T C" if match["utc"] else "") + _read_meridiem(match)


@rule(
    rf"(?<![\d:$£€]){EDGE}(?P<hour>[01]?\d|2[0-3])(?:[:.](?P<minutes>[0-5]\d))?"
    rf"\s?(?P<meridiem>{_MERIDIEM})"
)
def twelve_hour_time(match: Match) -> str:
    return _read_clock(match["hour"], match["minutes"] or "00", bare=True) + _read_meridiem(match)


@rule(
    rf"(?<![\d:]){EDGE}(?P<hour>\d\d?):(?P<minutes>[0-5]\d)(?!\d|:\d)(?P<rest>\.\d+| ?h(?:rs?)?\b)?"
)
def clock_time(match: Match) -> str | None:
    nearby = f"{text_before(match)[-20:]} {word_after(match)}"
    if re.search(r"\b(?:ratio|scale|odds|dilution)\b", nearby):
        return None
    has_clock = word_after(match) == "o'clock"
    said = _read_clock(match["hour"], match["minutes"], bare=has_clock)
    rest = match["rest"] or ""
    return f"{said} {numbers.decimal(rest)}" if rest.startswith(".") else said


@rule(rf"{START}{EDGE}(?P<hour>[01]\d|2[0-3])(?P<minutes>[0-5]\d) ?(?P<suffix>hours|hrs|GMT|UTC)\b")
def military_time(match: Match) -> str | None:
    if word_before(match).lower() not in ("at", "by", "until") and match[0][0] != "0":
        return None
    minutes = "hundred" if match["minutes"] == "00" else numbers.pair(match["minutes"])
    return f"{numbers.pair(match['hour'])} {minutes} {match['suffix']}"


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


@rule(rf"(?P<clipped>(?<!\w)')?{EDGE}(?P<number>\d++)(?P<apostrophe>')?s\b")
def decade_or_plural(match: Match) -> str | None:
    """Read "the 1990s", "her 30s" and "1s and 0s", and leave "took 30s" to the units."""
    number = match["number"]
    if not (match["clipped"] or match["apostrophe"] or _is_plural_number(match)):
        return None
    if number == "00":
        return "two thousands"
    if re.fullmatch(r"10+", number):
        return numbers.plural(numbers.cardinal(number).removeprefix("one "))
    return numbers.plural(numbers.in_pairs(number))


def _is_plural_number(match: Match) -> bool:
    number, previous, following = match["number"], word_before(match), word_after(match)
    if previous == "-":
        previous = word_before(match, 2)
    if following in _TIMED or re.fullmatch(r"[\d.]+(?:m|min)?", previous):
        return False
    if re.fullmatch(r"[12]\d\d0", number) or previous.lower() in _DECADE_CUES:
        return True
    if re.fullmatch(r"[5-9]0", number) and grammar.may_be_noun(following):
        return True
    is_listed = re.search(r"\d'?s,? (?:and |or |to )?\Z", text_before(match))
    is_listed = is_listed or re.match(r",? (?:and|or) \d+s\b", text_after(match))
    is_model = grammar.is_name(previous) and word_before(match, 2).isalnum()
    is_counted = previous in tables.NUMBER_WORDS or (following == "of" and number[0] == "1")
    return bool(is_listed) or is_model or is_counted or not previous


@rule(r"(?<![\w'])'(?P<year>\d\d)(?![\w'])")
def clipped_year(match: Match) -> str | None:
    """Read "class of '09", but not a quotation that opens with a number."""
    return None if grammar.is_plural(word_after(match)) else numbers.pair(match["year"])


@rule(
    rf"{START}{EDGE}(?P<first>1[1-9]\d\d|20\d\d)(?:[-–/](?P<last>\d\d)\b|{DASH}(?=present)|/(?={_YEAR}))"
)
def year_span(match: Match) -> str:
    return f"{numbers.in_pairs(match['first'])} to {numbers.pair(match['last']) if match['last'] else ''}"


@rule(rf"{EDGE}(?:1\d|20)\d\d(?!\d|[.,]\d|{ORDINAL_ENDING}\b)")
def year(match: Match) -> str | None:
    """Tell "in 1250" from "1250 people"."""
    return numbers.in_pairs(match[0]) if _is_year(match) else None


def _is_year(match: Match) -> bool:
    # What follows a range, as in "1200 to 1500 people", follows both of its ends.
    skip = 2 if re.match(rf" (?:to|and|or) {NUMBER}", text_after(match)) else 0
    following, next_but_one = word_after(match, skip + 1), word_after(match, skip + 2)
    previous = word_before(match)
    if following in units.AMOUNT_WORDS or following in ("=", "+"):
        return False
    if previous in tables.CALENDAR_NAMES or previous in ("In", "By", "Since", "AD"):
        return True
    is_cued = previous.lower() in _YEAR_CUES or grammar.is_determiner(previous.lower())
    is_adjective = following.islower() and grammar.may_be_noun(following)
    if grammar.is_plural(following) or (is_adjective and grammar.is_plural(next_but_one)):
        is_recent = int(match[0]) > 1800
        return is_recent and (is_cued or grammar.is_name(following))
    is_total = previous == "of" and word_before(match, 2) in _TOTALS
    if is_total or previous.lower() in _COUNT_CUES:
        return False
    return int(match[0]) >= 1100 or is_cued or previous in ("of", "from", "to", "(")
