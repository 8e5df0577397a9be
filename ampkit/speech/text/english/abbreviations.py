"""Rules for titles, shortened words and initials."""

import re

from ampkit.speech.text.english import grammar, tables
from ampkit.speech.text.english.rule import (
    DOT,
    END,
    START,
    Match,
    any_case,
    cased_like,
    follows_label,
    full_stop,
    one_of,
    rule,
    text_after,
    text_before,
    word_after,
    word_before,
)

# The article in "A U.S. firm" is put in lower case, so that it is not taken for one more letter.
_ARTICLE = r"(?P<article>A )?"
_AFTER_ORDINAL = tables.table(
    "c cent: century, min: minute, ed edn: edition, fl: floor, st: street, ave: avenue"
)
# These are initialisms in ordinary text, and words among other words in capitals.
_WORDS_IF_SHOUTED = tables.words("US IT LED RIP SAT LAX AD")
# The consonants that can open an English word, and those that can close one.
_ONSET = re.compile(
    r"(?:[^AEIOUY]|[BCFGP]L|[BCDFGPTW]R|[CGPRSTW]H|[DST]W|S[CKLMNPQT]|[GK]N|PS|MC.|S[CPT]R|SPL"
    r"|[CPST]HR|S[CP]H)?[AEIOUY]"
)
_CODA = re.compile(
    r"[AEIOUY][WH]?(?:[LRMN]?[^AEIOUY]?|[LRMN]?[CGPST]H|CK|S[KMPT]|[CFPX]T|[LRMN][CPS]T|[GT]N"
    r"|GHT|[LR]?TCH|[DFX]TH|NGTH|THM|([^AEIOUY])\1)S?\Z"
)


@rule(
    rf"{START}(?P<short>{any_case(tables.NUMBERED)})(?P<dot>\.)?(?:\s?(?=[#$£€]?\d)| (?=[IVX]+\b))"
)
def label_before_number(match: Match) -> str | None:
    short, previous, following = match["short"].lower(), word_before(match), word_after(match)
    if not match["dot"] and (short not in tables.NUMBERED_WITHOUT_DOT or match[0][-1] != " "):
        return None
    if previous.isdigit() and short in ("min", "sec", "pt", "fl", "max"):
        return None
    if following == "I" and not (match["short"].istitle() and short in ("vol", "ch", "chap", "pt")):
        return None
    if short == "no" and not _means_number(match):
        return None
    return cased_like(match["short"], tables.NUMBERED[short]) + " "


def _means_number(match: Match) -> bool:
    """Tell "No. 5" from "She said no. 5 more asked" and "no 5 year old"."""
    if match["dot"]:
        return word_before(match) not in ("said", "say", "says", "or")
    return match["short"] == "No" and word_before(match) not in ("", ".", '"')


@rule(rf"(?<![\w./'])(?P<short>{one_of(tables.NUMBERED_LETTERS)})\.\s?(?=\d)")
def letter_before_number(match: Match) -> str | None:
    is_dated = match["short"] in ("p", "v") or re.match(r"\d{3}", text_after(match))
    if not is_dated or word_before(match).isdigit():
        return None
    return tables.NUMBERED_LETTERS[match["short"]] + " "


@rule(rf"{START}(?P<short>{any_case(tables.TITLES)}){END}{DOT}?")
def title(match: Match) -> str | None:
    short = match["short"]
    # Without its dot, DR or MT is as likely to be an initialism.
    if not match[0].endswith(".") and not short.istitle() and short.lower() not in ("mr", "mrs"):
        if not (short.islower() and grammar.is_name(word_after(match))):
            return None
    stop = (
        full_stop(match, name_may_follow=True)
        if word_before(match) == "the" or not word_after(match).isalpha()
        else ""
    )
    return cased_like(short, tables.TITLES[short.lower()]) + stop


@rule(rf"{START}(?P<short>{any_case(tables.DOUBTFUL_TITLES)})(?P<dot>\.\s?|\s)(?=[^\W\d])")
def title_before_name(match: Match) -> str | None:
    short, name = match["short"], word_after(match)
    if short.istitle():
        is_title = grammar.is_name(name) and ("." in match["dot"] or len(name) > 1)
    else:
        # A text all in one case gives no sign of a name but the dot.
        is_same_case = name.isupper() == short.isupper() and name.islower() == short.islower()
        is_title = "." in match["dot"] and is_same_case and grammar.may_be_noun(name)
        is_title &= short.lower() in ("ms", "col", "gen", "rev", "sen", "gov")
    is_suffix = short == "Sr" and grammar.is_name(word_before(match))
    if not is_title or is_suffix:
        return None
    return cased_like(short, tables.DOUBTFUL_TITLES[short.lower()]) + " "


@rule(rf"{START}(?:St{DOT}?|ST\.|st\.)(?=\s[^\W\d])")
def saint(match: Match) -> str | None:
    name = word_after(match)
    is_saint = grammar.is_name(name) if match[0].istitle() else grammar.may_be_noun(name)
    return cased_like(match[0], "saint") if is_saint else None


@rule(rf"{START}(?P<short>{any_case(tables.CONNECTIVES)})(?:(?<=/)|{END}{DOT}?)")
def connective(match: Match) -> str | None:
    if match["short"] in ("EG", "CF", "ESP", "B/C") or (
        match["short"].isupper() and "." in match["short"] and grammar.is_name(word_after(match))
    ):
        return None
    stop = "" if word_after(match).isalnum() else full_stop(match)
    return tables.CONNECTIVES[match["short"].lower()] + stop


@rule(r"(?<=\s)v\.?(?=\s[A-Z])")
def versus(match: Match) -> str | None:
    return "versus" if word_before(match)[:1].isupper() or word_before(match) == "." else None


@rule(rf"(?<=\d(?:st|nd|rd|th)[ -])(?P<short>{one_of(_AFTER_ORDINAL)}){END}{DOT}?")
def after_ordinal(match: Match) -> str:
    return _AFTER_ORDINAL[match["short"]] + full_stop(match, name_may_follow=True)


@rule(rf"{START}(?P<short>{any_case(tables.SHORT_FORMS)}){END}{DOT}?")
def short_form(match: Match) -> str | None:
    short = match["short"]
    if re.fullmatch(r"[A-Z]+s", short):  # It is the plural of an initialism, as HRs is.
        return None
    reading = cased_like(short, tables.SHORT_FORMS[short.lower()])
    return reading + full_stop(
        match, name_may_follow=short.lower() != "etc" and not short.islower()
    )


@rule(rf"{START}(?P<short>{one_of(tables.DOTTED_FORMS)}){DOT}(?!\w)")
def dotted_form(match: Match) -> str | None:
    short = match["short"]
    if short == "al" and word_before(match) != "et":
        return None
    return tables.DOTTED_FORMS[short] + full_stop(match, name_may_follow=short.istitle())


@rule(
    rf"{START}(?<!\.){_ARTICLE}(?P<letters>(?:[A-Za-z]\.){{1,8}}[A-Za-z]\b|(?:[A-Z]\. ){{1,5}}[A-Z](?=\.)){DOT}?"
)
def dotted_letters(match: Match) -> str:
    """Read U.S. and J. R. R."""
    letters = " ".join(re.findall(r"\w", match["letters"].upper()))
    return (
        _article(match) + letters + full_stop(match, name_may_follow=letters not in ("B C", "A D"))
    )


@rule(rf"{START}(?<![&/°-])(?P<letter>[A-Z])\.(?=\s?[^\W\d])")
def initial(match: Match) -> str | None:
    """Drop the dot of "John F. Kennedy" and "E. coli", but not that of "plan B. Then"."""
    previous = word_before(match)
    is_letter = len(previous) == 1 and previous.isupper()
    is_code = (
        is_letter or previous.isdigit() and len(previous) < 4 or previous in tables.NUMBER_WORDS
    )
    if follows_label(match) or is_code or previous in ("a", "an"):
        return None
    if match["letter"] == "I" and not (
        grammar.is_name(previous) and grammar.is_name(word_after(match))
    ):
        return None
    return None if full_stop(match, name_may_follow=True) else match["letter"]


@rule(rf"{START}(?P<short>[A-Za-z]{{2,6}})\.(?=[,;:]| [a-z\d])")
def other_dot(match: Match) -> str | None:
    """Drop the dot of any other abbreviation that the sentence plainly goes on after.

    Some people open a sentence in lower case, so the word itself must look like an abbreviation.
    """
    short, following = match["short"], word_after(match)
    reading = tables.DOUBTFUL_FORMS.get(short.lower())
    if short.lower() in ("no", "nos") and following != "of":
        reading = None
    if reading and not _is_all_lower_case(match):
        return cased_like(short, reading)
    has_no_vowel = not re.search(r"[aeiouy]|^[hm]+$", short.lower()) and not short.isupper()
    return short if following in ",;:" or (has_no_vowel and following.islower()) else None


def _is_all_lower_case(match: Match) -> bool:
    before = text_before(match)
    return before.islower() and len(before) == match.start()


@rule(rf"{START}{_ARTICLE}(?P<letters>[A-Z]{{2,6}})(?P<plural>s)?{END}")
def initialism(match: Match) -> str | None:
    """Spell FBI, and leave NASA and words that are only written in capitals."""
    letters = match["letters"]
    is_shouted = any(map(_is_shouted, (word_before(match), word_after(match))))
    may_be_word = letters in _WORDS_IF_SHOUTED or (len(letters) > 3 and _ONSET.match(letters))
    is_agency = letters == "WHO" and word_before(match) in ("the", "The")
    if not (_is_spelled(letters) or is_agency) or (is_shouted and may_be_word):
        return None
    return _article(match) + " ".join(letters) + ("'s" if match["plural"] else "")


def _is_spelled(letters: str) -> bool:
    if letters in tables.INITIALISMS or letters in tables.SHORT_WORDS:
        return letters in tables.INITIALISMS
    if len(letters) > 3:
        return not (_ONSET.match(letters) and _CODA.search(letters))
    return not re.fullmatch(r"[^AEIOU][AEIOU][^AEIOU]", letters)


def _is_shouted(word: str) -> bool:
    is_capitals = len(word) > 1 and word.isupper() and word.replace("'", "").isalpha()
    return is_capitals and ("'" in word or len(word) > 6 or not _is_spelled(word))


def _article(match: Match) -> str:
    return "a " if match["article"] else ""
