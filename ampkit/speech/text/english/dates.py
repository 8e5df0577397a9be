"""Rules for dates, decades and years."""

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
from ampkit.speech.text.english.times import MERIDIEM

_MONTH_NAMES = tuple(dict.fromkeys(tables.MONTHS.values()))
_MONTH = any_case(_MONTH_NAMES)
_CALENDAR_NAME = one_of(tables.CALENDAR_NAMES)
_DAY = rf"(?:(?:3[01]|[12]\d|0?[1-9]){ORDINAL_ENDING}?(?!\w|[.,:]\d\d(?!\d\d)| ?%| ?{MERIDIEM}))"
_DAYS = rf"{_DAY}(?:(?:{DASH}| (?:to|through|and|or|&) ){_DAY})?"
_YEAR = r"(?:[12]\d{3}(?!\d|[.,]\d))"

# These short names of months and weekdays are also words or people's names.
_ALSO_WORDS = words("jan mar jun mon wed sat sun thu")
_DAY_OR_TIME = re.compile(r",? (?:(?:at )?\d\d?(?!\d)|morning|afternoon|evening|night)")
_LINKS = words("- – / , & to and")
_DATE_CUES = words("on by due until till from since before after dated born next last this every")
_MONTH_CUES = words("in until since early late mid last next")
_DECADE_CUES = grammar.POSSESSIVES | words("the early late mid low high upper lower roaring")
_TIMED = words("ago later flat left timeout delay timer interval pause clip video ad break rest")
_YEAR_CUES = words(
    """in since until till during before after circa year born died established early late mid
    spring summer autumn fall winter copyright"""
)
# A count never comes straight after these.
_BEFORE_YEAR = re.compile(r"\b(?:In|By|AD|year|[Ss]ince|[Uu]ntil|(?:[Ee]arly|[Ll]ate)(?: in)?) \Z")
# Years are written after these, where counts are written after a verb, or a verb and "to".
_MAY_LEAD_TO_YEAR = re.compile(
    r"(?i)(?:\b(?:of|from|by|around|between|and|or|for|through|(?:it|year|date) (?:is|was)"
    r"|years|built|erected|founded|published|dated|lived|reigned|ruled"
    r"|(?:\d{4}|back|prior|dat\w+) to|(?:in|from|until) about)|[^\w\s]|\A) ?\Z"
)
_COUNT_CUES = words(
    """than nearly almost approximately roughly exactly only least most some another all over minus
    plus times equals scored cost costs paid totalled totaled reached page pages number = + × *"""
)
_AFTER_COUNT = re.compile(
    rf" ?(?:[=+]|by \d|in {_YEAR}|(?:more|fewer|of (?:them|us|which|whom))\b)"
)
_ERA = re.compile(r" (?:A ?D|B ?C|C ?E)")
_RECENT = 1800  # An earlier year is rare enough to need a clear sign that it is one.
_TOTALS = words("total population crowd capacity score sum average maximum minimum rating army")
# A year dates these plurals more often than a number counts them.
_DATED_NOUNS = words("levels prices standards figures elections results earnings olympics")


@rule(rf"{START}(?P<short>{any_case(tables.CALENDAR.keys() - {'may'})}){END}{DOT}?")
def month_or_weekday(match: Match) -> str | None:
    short = match["short"]
    is_doubtful = short.lower() in _ALSO_WORDS or not short.istitle()
    if is_doubtful and not _is_in_date(match):
        return None
    stop = "" if _is_part_of_date(word_after(match)) else full_stop(match)
    return tables.CALENDAR[short.lower()] + stop


def _is_in_date(match: Match) -> bool:
    """Tell "Sun. 5 Jan." from "Jan sat in the sun"."""
    short, previous, following = match["short"], word_before(match), word_after(match)
    is_weekday = short.lower() in tables.WEEKDAYS
    if short.islower() and short in ("mar", "wed", "sat", "sun"):
        return False
    if is_weekday and previous.lower() == "the":
        return False
    cues = _DATE_CUES if is_weekday else _MONTH_CUES
    if short.istitle() and previous.lower() in cues and not grammar.is_name(following):
        return True
    if previous in _LINKS and _is_calendar_name(word_before(match, 2)):
        return True
    if following in _LINKS and _is_calendar_name(word_after(match, 2)):
        return True
    if is_weekday:
        return bool(_DAY_OR_TIME.match(text_after(match))) or _is_calendar_name(following)
    is_hyphenated = re.search(r"\d-\Z", text_before(match)) or re.match(r"-\d", text_after(match))
    return bool(is_hyphenated) or _is_part_of_date(previous) or following[:1].isdigit()


def _is_calendar_name(word: str) -> bool:
    return word in tables.CALENDAR_NAMES or (word.istitle() and word.lower() in tables.CALENDAR)


def _is_part_of_date(word: str) -> bool:
    return word[:1].isdigit() or _is_calendar_name(word)


@rule(
    rf"{START}(?P<start>{_CALENDAR_NAME}(?: {_DAY})?(?:,? {_YEAR})?|{_DAY} {_MONTH}){DASH}"
    rf"(?={_CALENDAR_NAME}|{_DAY} {_MONTH})"
)
def date_range(match: Match) -> str:
    return f"{match['start']} to "


@rule(
    rf"{START}(?P<year>{_YEAR})(?P<mark>[-/.])(?P<month>0?[1-9]|1[0-2])(?P=mark)"
    r"(?P<day>0?[1-9]|[12]\d|3[01])(?:(?P<time>[T ])(?=\d\d:)|(?!-?\d))"
)
def iso_date(match: Match) -> str:
    month = _MONTH_NAMES[int(match["month"]) - 1]
    said = f"{month} {numbers.ordinal(match['day'])}, {numbers.in_pairs(match['year'])}"
    return f"{said} at" if match["time"] else said


@rule(
    rf"{START}(?<![./])(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)"
    rf"(?P<year>{_YEAR}|(?<=/)\d\d)(?![\d/])(?P<range>{DASH}(?=\d\d?/))?"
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
    return f"{date} {_read_year(match['year'])}{' to ' if match['range'] else ''}"


@rule(rf"{START}(?<!/)(?P<first>\d\d?)/(?P<second>(?:19|20)\d\d|\d\d?)(?![\w/])")
def short_date(match: Match) -> str | None:
    """Read 3/2024, and 3/15 where the word before shows that it is not a fraction."""
    first, second = int(match["first"]), int(match["second"])
    if second > 99:
        is_date = 1 <= first <= 12 and match[0] != "1/2000"
        return f"{_MONTH_NAMES[first - 1]} {numbers.in_pairs(match['second'])}" if is_date else None
    previous, following = word_before(match), word_after(match)
    if previous == ",":
        previous = word_before(match, 2)
    is_cued = previous.lower() in _DATE_CUES or previous in tables.WEEKDAYS.values()
    is_fraction = following == "of" or grammar.may_be_noun(following)
    is_fraction |= previous in ("by", "from") and len(match[0]) == 3
    if not is_cued or is_fraction or match[0] in tables.NUMBER_PAIRS:
        return None
    if 1 <= first <= 12 and 1 <= second <= 31:
        return f"{_MONTH_NAMES[first - 1]} {numbers.ordinal(match['second'])}"
    if 1 <= first <= 31 and 1 <= second <= 12:
        return _day_of_month(match, match["first"], _MONTH_NAMES[second - 1])
    return None


@rule(
    rf"{START}{EDGE}(?P<days>{_DAYS})(?: of | |-)(?P<month>{_MONTH})\b(?! {_DAY})"
    rf"(?:(?P<gap>,? |-)(?P<year>{_YEAR}|(?<=-)\d\d\b))?"
)
def day_and_month(match: Match) -> str | None:
    if follows_label(match) or _is_verb(match):
        return None
    return _day_of_month(match, match["days"], match["month"]) + _year_of_date(match)


@rule(
    rf"{START}(?P<month>{_MONTH}(?: the)?)[ -](?P<days>{_DAYS})"
    rf"(?:(?P<gap>,? ?|-)(?P<year>{_YEAR}))?"
)
def month_and_day(match: Match) -> str | None:
    is_count = word_before(match).lower() == "in" and grammar.is_plural(word_after(match))
    if _is_verb(match) or (is_count and not match["year"]):
        return None
    return f"{match['month']} {_read_days(match['days'])}{_year_of_date(match)}"


def _is_verb(match: Match) -> bool:
    return match["month"].split()[0] in ("may", "march") and not match["year"]


def _day_of_month(match: Match, days: str, month: str) -> str:
    article = "" if grammar.is_determiner(word_before(match).lower()) else "the "
    return f"{article}{_read_days(days)} of {month}"


def _read_days(days: str) -> str:
    days = re.sub(DASH, " to ", days)
    return re.sub(rf"(\d+){ORDINAL_ENDING}?", lambda day: numbers.ordinal(day[1]), days)


def _year_of_date(match: Match) -> str:
    if not match["year"]:
        return ""
    gap = ", " if "," in match["gap"] else " "
    is_old = len(match["year"]) == 4 and int(match["year"]) <= _RECENT
    if is_old and grammar.is_plural(word_after(match)):  # "On May 5, 1200 people came."
        return gap + numbers.cardinal(match["year"])
    return gap + _read_year(match["year"])


def _read_year(written: str) -> str:
    return numbers.pair(written) if len(written) == 2 else numbers.in_pairs(written)


@rule(
    rf"(?P<clipped>(?<!\w)')?{EDGE}(?P<number>\d++)(?P<apostrophe>')?s\b"
    rf"(?:(?:{DASH}|/)'?(?P<last>\d{{1,3}}0)'?s\b)?"
)
def decade_or_plural(match: Match) -> str | None:
    """Read "the 1990s", "her 30s" and "1s and 0s", and leave "took 30s" to the units."""
    if not (match["clipped"] or match["apostrophe"] or _is_plural_number(match)):
        return None
    return " to ".join(_read_plural(x) for x in (match["number"], match["last"]) if x)


def _read_plural(number: str) -> str:
    if number == "00":
        return "two thousands"
    if re.fullmatch(r"10+", number):
        return numbers.plural(numbers.cardinal(number).removeprefix("one "))
    return numbers.plural(numbers.in_pairs(number))


def _is_plural_number(match: Match) -> bool:
    number, previous, following = match["number"], word_before(match), word_after(match)
    if following in _TIMED:
        return False
    if re.search(r"(?:[A-Za-z]-|the (?:over|under) |[A-Za-z])\Z", text_before(match)):
        return True
    if re.fullmatch(r"[12]\d\d0", number) or previous.lower() in _DECADE_CUES or not previous:
        return True
    if re.fullmatch(r"[5-9]0", number) and grammar.may_be_noun(following):
        return True
    is_listed = re.search(r"\d'?s,? (?:and |or |to )?\Z", text_before(match))
    is_listed = is_listed or re.match(r",? (?:and|or) \d+s\b", text_after(match))
    is_model = grammar.is_name(previous) and word_before(match, 2).isalnum()
    is_counted = previous in tables.NUMBER_WORDS or (following == "of" and number[0] == "1")
    return bool(is_listed or is_model or is_counted)


@rule(r"(?<![\w'])'(?P<year>\d\d)(?![\w'])")
def clipped_year(match: Match) -> str | None:
    """Read "class of '09", but not a quotation that opens with a number."""
    return None if grammar.is_plural(word_after(match)) else numbers.pair(match["year"])


@rule(
    rf"{START}{EDGE}(?P<start>1[1-9]\d\d|20\d\d)"
    rf"(?:[-–/](?P<last>\d\d)\b|{DASH}(?=present)|/(?={_YEAR}))"
)
def year_span(match: Match) -> str:
    last = numbers.pair(match["last"]) if match["last"] else ""
    return f"{numbers.in_pairs(match['start'])} to {last}"


@rule(rf"{EDGE}(?<!\.)[12]\d{{3}}(?!\d|[.,]\d|{ORDINAL_ENDING}\b)")
def year(match: Match) -> str | None:
    """Tell "in 1250" from "1250 people"."""
    return numbers.in_pairs(match[0]) if _is_year(match) else None


def _is_year(match: Match) -> bool:
    value, previous = int(match[0]), word_before(match)
    if previous.title() in tables.CALENDAR_NAMES or _BEFORE_YEAR.search(text_before(match)):
        return True
    if value > 2100:
        return False
    # What follows a range, as in "1200 to 1500 people", follows both of its ends.
    rest = re.sub(rf"\A (?:to|and|or) {NUMBER}", "", text_after(match))
    following, next_but_one = [*re.findall(r"\w+|\S", rest), "", ""][:2]
    is_cued = previous.lower() in _YEAR_CUES or grammar.is_determiner(previous.lower())
    if following in units.AMOUNT_WORDS or (_AFTER_COUNT.match(rest) and not is_cued):
        return False
    is_adjective = following.islower() and grammar.may_be_noun(following)
    if grammar.is_plural(following) or (is_adjective and grammar.is_plural(next_but_one)):
        is_span = re.search(r"\b(?:[Bb]etween|[Ff]rom) (?:\d{4} \w+ )?\Z", text_before(match))
        is_dated = following.lower() in _DATED_NOUNS or grammar.is_name(following)
        return value > _RECENT and bool(is_cued or is_dated or (is_span and value % 50))
    is_total = previous == "of" and word_before(match, 2) in _TOTALS
    if is_total or previous.lower() in _COUNT_CUES:
        return False
    if value > _RECENT or is_cued or _ERA.match(rest):
        return True
    if value < 1100 and previous not in ("of", "from", "to", "("):
        return False
    return grammar.is_name(previous) or bool(_MAY_LEAD_TO_YEAR.search(text_before(match)))
