"""Rules for what names and does not count: web and street addresses, phones and other codes."""

import re

from ampkit.speech.text.english import grammar, numbers, tables, units
from ampkit.speech.text.english.numbers import EDGE, ORDINAL_ENDING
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

_ADDRESS_MARKS = {
    ".": "dot",
    "@": "at",
    "/": "slash",
    ":": "colon",
    "-": "dash",
    "_": "underscore",
    "+": "plus",
    "=": "equals",
    "&": "and",
    "%": "percent",
    "#": "hash",
    "~": "tilde",
    "?": "question mark",
}
_SPELLED_PARTS = tables.words("uk us io ai au ca de eu edu")
_HOST = r"[\w-]{1,63}+(?:\.[\w-]{1,63}){0,8}"
_PATH = r"(?:(?::\d{1,5})?(?:/(?:[\w./?=&%#~+-]*[\w/])?)?)"
_ADDRESS_START = r"(?<![\w.@+-])"

_DIRECTION = one_of(tables.DIRECTIONS)
_STREET = one_of(tables.STREET_WORDS | tables.STREETS.keys() | {"Blvd", "Hwy", "Pkwy", "Expy"})
_STREET_NAME = rf"(?:(?:[A-Z][a-z]{{1,20}}|\d{{1,3}}{ORDINAL_ENDING}) ){{1,3}}"
_ENDS_IN_STREET_NAME = re.compile(rf"\b(?:\d+[A-Z]?|on|down|along|onto|off) {_STREET_NAME}\Z")
_ENDS_IN_PLACE = re.compile(rf"\b(?:{one_of(tables.STATES.values())}|D\.?C\.?),? \Z")
_ENDS_IN_CODE_LABEL = re.compile(
    rf"\b(?:{any_case(tables.CODE_LABELS)}(?: number)?(?: is|:)?"
    r"|(?:card|account|number) end(?:ing|s)(?: in)?) ?\Z"
)
_PHONE_FORMS = (
    r"\+\d{1,3}(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d{1,5}+){2,5}",  # +44 20 7946 0958
    r"(?:1[ .-])?(?:\(\d{3}\)[ -]?|\d{3}[ .-])\d{3}[ .-]\d{4}(?!-\d)",  # (212) 555-0147
    r"(?:\(0\d{1,4}\)|0\d{1,4})(?:[ -]\d{3,6}){1,3}",  # 020 7946 0958
    r"\d{1,5}(?:-\d{1,7}){2,6}",  # 978-0-306-40615-7
    r"1-8\d\d(?=-[A-Z])",  # 1-800-FLOWERS
    r"[2-9]\d\d-(?!\d\d[05]0)\d{4}",  # 555-0147, but not the range 500-1000
)
_SHORT_PHONES = tables.words("911 999 112 111 311 411 988")
_NUMBERED_IN_PARTS = tables.words("version section clause figure table python")
_CALLS = tables.words("call called calling dial dialed dialled ring rang phoned text")


@rule(rf"{_ADDRESS_START}[\w.+-]{{1,64}}+@{_HOST}\.[A-Za-z]{{2,12}}\b")
def email(match: Match) -> str:
    return _read_address(match[0])


@rule(rf"{_ADDRESS_START}(?:[a-z]{{3,5}}:///?|www\.){_HOST}{_PATH}")
def url(match: Match) -> str:
    return _read_address(match[0].removesuffix("/"))


@rule(rf"{_ADDRESS_START}{_HOST}\.{one_of(tables.DOMAINS | tables.FILE_TYPES)}\b{_PATH}")
def domain_or_file(match: Match) -> str:
    return _read_address(match[0].removesuffix("/"))


def _read_address(address: str) -> str:
    said = []
    for part in re.findall(r"\d+|[^\W\d_]+|.", address):
        if part.isdecimal():
            said.append(numbers.in_pairs(part) if len(part) in (2, 4) else numbers.digits(part))
        elif part in _SPELLED_PARTS or re.fullmatch(r"(?ai:[^\W\d_aeiouy]+)", part):
            said.append(" ".join(part.upper()))
        else:
            said.append(_ADDRESS_MARKS.get(part, part))
    return " ".join(said)


@rule(rf"(?<![\w.,$£€/-])(?:{'|'.join(_PHONE_FORMS)})(?!\d)")
def phone(match: Match) -> str | None:
    """Read a phone, card or serial number digit by digit, with a pause between its groups."""
    groups = re.findall(r"\d+", match[0])
    if sum(map(len, groups)) < 7 and not match[0].startswith("1-8"):
        return None
    if word_after(match) in units.AMOUNT_WORDS or max(map(len, groups)) < 3:
        return None
    said = ["eight hundred" if group == "800" else numbers.digits(group) for group in groups]
    return ("plus " if match[0][0] == "+" else "") + ", ".join(said)


@rule(rf"{START}(?P<v>v(?=\d)|V(?=\d+\.\d))?(?<!\.)(?P<parts>\d++(?:\.\d++)*+)")
def version(match: Match) -> str | None:
    """Read a version, a section number or an IP address."""
    parts = match["parts"].split(".")
    is_labelled = word_before(match).lower() in _NUMBERED_IN_PARTS and len(parts) == 2
    if not (match["v"] or is_labelled or len(parts) > 2):
        return None
    if len(parts) == 4 and max(map(len, parts)) == 3:
        return " dot ".join(map(numbers.digits, parts))
    said = " point ".join(map(numbers.cardinal, parts))
    return f"version {said}" if match["v"] and word_before(match).lower() != "version" else said


@rule(rf"{START}(?P<direction>[NSEW]\.[EW]|{_DIRECTION})\.? (?={_STREET_NAME}{_STREET}\b)")
def direction_before_street(match: Match) -> str:
    return tables.DIRECTIONS[match["direction"].replace(".", "")] + " "


@rule(r"(?<=\d\d )(?P<direction>[NSEW])\.(?= [A-Z])")
def direction_after_house(match: Match) -> str | None:
    """Read "4500 S. Main", but not the initial in "In 1950 W. Smith"."""
    is_year = re.fullmatch(r"1[5-9]\d\d|20\d\d", word_before(match))
    if is_year or not grammar.is_name(word_after(match)):
        return None
    return tables.DIRECTIONS[match["direction"]]


@rule(rf"\b(?P<street>{_STREET})\.?,? (?P<direction>[NS]\.[EW]|{_DIRECTION}){END}{DOT}?")
def direction_after_street(match: Match) -> str | None:
    is_initial = len(match["direction"]) == 1 and grammar.is_name(word_after(match))
    if is_initial or not word_before(match)[:1].isalnum():
        return None
    direction = tables.DIRECTIONS[match["direction"].replace(".", "")]
    return f"{tables.STREETS.get(match['street'], match['street'])} {direction}{full_stop(match)}"


@rule(rf"{START}(?P<street>{one_of(tables.STREETS)}){END}{DOT}?")
def street(match: Match) -> str | None:
    """Tell "Elm Dr." from "Dr. Lee", and "Main St." from "St. Louis"."""
    previous = word_before(match)
    is_numbered = re.fullmatch(rf"\d+{ORDINAL_ENDING}", previous)
    if not (is_numbered or grammar.is_name(previous)) or previous in tables.CALENDAR_NAMES:
        return None
    reading = tables.STREETS[match["street"]]
    if (previous in tables.STREET_NAMES and match["street"] == "St") or is_numbered:
        return reading + full_stop(match, name_may_follow=previous == "Wall")
    if match["street"] in ("St", "Dr") and grammar.is_name(word_after(match)):
        is_address = _ENDS_IN_STREET_NAME.search(text_before(match))
        if not is_address or previous in ("Mount", "Lake", "Port"):
            return None
    return reading + full_stop(match)


@rule(rf"{START}{EDGE}\d{{3,5}}(?=[A-Za-z]? (?:St\.? )?{_STREET_NAME}{_STREET}\b)")
def house_number(match: Match) -> str:
    return numbers.in_pairs(match[0])


@rule(rf"(?:(?<=[a-z], )|(?<=\b[DR]-))(?P<state>{one_of(tables.STATES)}){END}{DOT}?")
def state(match: Match) -> str | None:
    written = match["state"]
    if not grammar.is_name(word_before(match, 2)) or not (written.isupper() or "." in match[0]):
        return None
    if written in tables.DOUBTFUL_STATES and not re.match(r" \d{5}\b", text_after(match)):
        return None
    stop = match[0].removeprefix(written) if written.isupper() else full_stop(match)
    return tables.STATES[written] + stop


@rule(rf"{START}{EDGE}\d{{5}}(?:-\d{{4}})?\b")
def zip_code(match: Match) -> str | None:
    is_count = grammar.is_plural(word_after(match))
    if "-" not in match[0] and (is_count or not _ENDS_IN_PLACE.search(text_before(match))):
        return None
    return ", ".join(map(numbers.digits, match[0].split("-")))


@rule(rf"{START}(?:[A-Z]{{1,2}}\d[A-Z\d]? \d[A-Z]{{2}}|[A-Z]\d[A-Z] \d[A-Z]\d){END}")
def postcode(match: Match) -> str:
    """Read a British or a Canadian postcode."""
    parts = re.findall(r"\d+|[A-Z]", match[0])
    return " ".join(numbers.cardinal(part) if part.isdigit() else part for part in parts)


@rule(rf"{START}{EDGE}\d{{3,}}+(?![.,:/–-]\d|{ORDINAL_ENDING}|s\b)")
def labelled_number(match: Match) -> str | None:
    """Read a number that names something, as in "room 101" or "PIN 4821"."""
    label, following = word_before(match).lower(), word_after(match)
    if following in units.AMOUNT_WORDS:
        return None
    if label in tables.PAIRED_LABELS and not grammar.is_plural(following):
        return numbers.in_pairs(match[0])
    is_phone = label in _CALLS and match[0] in _SHORT_PHONES
    is_long = len(match[0]) > 4 and re.search(r"(?i)\bnumber(?: is|:)? ?\Z", text_before(match))
    is_code = _ENDS_IN_CODE_LABEL.search(text_before(match))
    return numbers.digits(match[0]) if is_phone or is_long or is_code else None


@rule(rf"{START}(?P<number>40[13]|457)(?:\((?P<bracketed>[kb])\)|(?P<letter>[kK])\b)")
def savings_plan(match: Match) -> str:
    return f"{numbers.in_pairs(match['number'])} {(match['bracketed'] or match['letter']).upper()}"


@rule(r"(?<=[A-Za-z])\d++(?![.,]\d)|(?<!\d)(?<!\d[.,])\d{3,4}(?=[A-Zpi]\b)")
def model_number(match: Match) -> str | None:
    """Read digits that are joined to letters, as in A380 or 1080p."""
    if re.match(rf"(?:{ORDINAL_ENDING}|s)\b", text_after(match)) or follows_label(match):
        return None
    return numbers.in_pairs(match[0])
