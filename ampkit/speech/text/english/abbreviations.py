"""Rules for titles, shortened words, initials and initialisms."""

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
from ampkit.speech.text.english.tables import table, words

# The article in "A U.S. firm" is put in lower case, so that it is not taken for one more letter.
_ARTICLE = r"(?P<article>A )?"
_AFTER_ORDINAL = table("c cent: century, min: minute, ed edn: edition, fl: floor, st: street")
_ALSO_NOUNS = words("art chap ex fig figs ref sec sect")
# In capitals and with no dot, these stand for something else.
_OTHER_INITIALISMS = words("DR DRS MT LT CDR EG CF ESP B/C")
# These are initialisms in ordinary text, and words among other words in capitals.
_WORDS_IF_SHOUTED = words("US IT LED RIP SAT LAX AD")
# The consonants that can open an English word, and those that can close one.
_ONSET = re.compile(
    r"(?:[^AEIOUY]|[BCFGP]L|[BCDFGPTW]R|[CGPRSTW]H|[DST]W|S[CKLMNPQT]|[GK]N|PS|MC.|S[CPT]R|SPL"
    r"|[CPST]HR|S[CP]H)?[AEIOUY]"
)
_CODA = re.compile(
    r"[AEIOUY][WH]?(?:[LRMN]?[^AEIOUY]?|[LRMN]?[CGPST]H|CK|S[KMPT]|[BCFPX]T|[LRMN][CNPS]T|[GT]N"
    r"|[CG]HTH?|RLD|[LR]?TCH|[DFX]TH|NGTH|THM|([^AEIOUY])\1)S?\Z"
)


@rule(rf"{START}(?P<short>{any_case(tables.NUMBERED)})(?:\. ?| )(?=[#$£€]?\d|[IVX]+\b)")
def label_before_number(match: Match) -> str | None:
    """Read "No. 5" and "Fig. 3"."""
    short = match["short"].lower()
    if "." not in match[0] and short not in tables.NUMBERED_WITHOUT_DOT:
        return None
    if word_before(match).isdigit() and short in ("min", "sec", "pt", "fl", "max"):
        return None  # It belongs to the number before it.
    if word_after(match) == "I" and match["short"] not in ("Vol", "Ch", "Chap", "Pt"):
        return None
    if _is_plain_word(match):
        return None
    return cased_like(match["short"], tables.NUMBERED[short]) + " "


def _is_plain_word(match: Match) -> bool:
    """Tell "No. 5" from "She said no. 5 more asked" and from "No 5 year old would"."""
    short, previous = match["short"], word_before(match)
    if "." not in match[0]:
        return short in ("no", "NO") or (short == "No" and previous in ("", ".", '"'))
    if short in ("Max", "Art", "Min") and previous.islower() and grammar.may_be_noun(previous):
        return grammar.is_plural(word_after(match, 2))  # It is a name, and a count follows.
    if short.lower() == "no":
        is_answer = previous in ("is", "was") and grammar.is_plural(word_after(match, 2))
        return is_answer or previous in ("said", "say", "says", "or")
    return short in _ALSO_NOUNS and (grammar.is_determiner(previous) or previous == "of")


@rule(rf"(?<![\w./'])(?P<short>{one_of(tables.NUMBERED_LETTERS)})\. ?(?=\d)")
def letter_before_number(match: Match) -> str | None:
    """Read "p. 5" and "c. 1250"."""
    fits = match["short"] in ("p", "v") or re.match(r"\d{3}", text_after(match))
    if not fits or word_before(match).isdigit():
        return None
    return tables.NUMBERED_LETTERS[match["short"]] + " "


@rule(rf"(?<=\d(?:st|nd|rd|th)[ -])(?P<short>{one_of(_AFTER_ORDINAL)}){END}{DOT}?")
def after_ordinal(match: Match) -> str:
    return _AFTER_ORDINAL[match["short"]] + full_stop(match, name_may_follow=True)


@rule(rf"{START}(?P<short>{any_case(tables.TITLES)}){END}{DOT}?")
def title(match: Match) -> str | None:
    if match[0] in _OTHER_INITIALISMS:
        return None
    # Any word after a title may be a name, as in "Dr. No", unless the title stands alone.
    stands_alone = word_before(match) in grammar.ARTICLES or not word_after(match).isalpha()
    stop = full_stop(match, name_may_follow=True) if stands_alone else ""
    return cased_like(match["short"], tables.TITLES[match["short"].lower()]) + stop


@rule(rf"{START}(?P<short>{any_case(tables.DOUBTFUL_TITLES)})(?:\. ?| )(?=[^\W\d])")
def title_before_name(match: Match) -> str | None:
    short, name, is_dotted = match["short"], word_after(match), "." in match[0]
    if short.istitle():
        is_initial = re.match(r"[A-Z]\.", text_after(match)) is not None
        is_title = is_initial or (grammar.is_name(name) and (is_dotted or len(name) > 1))
    else:
        # A text that is all in one case gives no sign of a name but the dot.
        is_one_case = (short + name).isupper() or (short + name).islower()
        is_title = is_dotted and is_one_case and grammar.may_be_noun(name)
        is_title &= short.lower() in ("ms", "col", "gen", "rev", "sen", "gov")
    is_senior = short == "Sr" and grammar.is_name(word_before(match))
    if not is_title or is_senior:
        return None
    return cased_like(short, tables.DOUBTFUL_TITLES[short.lower()]) + " "


@rule(rf"{START}(?:St\.?|ST\.|st\.)(?= [^\W\d])")
def saint(match: Match) -> str | None:
    name = word_after(match)
    is_saint = grammar.is_name(name) if match[0].istitle() else grammar.may_be_noun(name)
    return cased_like(match[0], "saint") if is_saint else None


@rule(rf"{START}(?P<short>{any_case(tables.CONNECTIVES)})(?:(?<=/)|{END}{DOT}?)")
def connective(match: Match) -> str | None:
    is_initials = match[0] in ("E.G.", "I.E.") and grammar.is_name(word_after(match))
    if is_initials or match[0] in _OTHER_INITIALISMS:
        return None
    stop = "" if word_after(match).isalnum() else full_stop(match)
    return cased_like(match["short"], tables.CONNECTIVES[match["short"].lower()]) + stop


@rule(r"(?<= )v\.?(?= [A-Z])")
def versus(match: Match) -> str | None:
    return "versus" if word_before(match)[:1].isupper() or word_before(match) == "." else None


@rule(rf"{START}(?P<short>{any_case(tables.SHORT_FORMS)}){END}{DOT}?")
def short_form(match: Match) -> str | None:
    short = match["short"]
    if re.fullmatch(r"[A-Z]+s", short):  # It is the plural of an initialism, as HRs is.
        return None
    is_in_name = short[0].isupper() and short.lower() != "etc"
    stop = full_stop(match, name_may_follow=is_in_name)
    return cased_like(short, tables.SHORT_FORMS[short.lower()]) + stop


@rule(rf"{START}(?P<short>{one_of(tables.DOTTED_FORMS)}){DOT}(?!\w)")
def dotted_form(match: Match) -> str:
    short = match["short"]
    return tables.DOTTED_FORMS[short] + full_stop(match, name_may_follow=short.istitle())


@rule(rf"(?<=\bet )al{DOT}")
def et_al(match: Match) -> str:
    return "al" + full_stop(match)


@rule(
    rf"{START}(?<!\.){_ARTICLE}"
    rf"(?P<letters>(?:[A-Za-z]\.){{1,8}}[A-Za-z]\b|(?:[A-Z]\. ){{1,5}}[A-Z](?=\.)){DOT}?"
)
def dotted_letters(match: Match) -> str:
    """Read "U.S." and "J. R. R."."""
    letters = " ".join(re.findall(r"\w", match["letters"].upper()))
    stop = full_stop(match, name_may_follow=letters not in ("B C", "A D"))
    return _article(match) + letters + stop


@rule(rf"{START}(?<![&/°-])(?P<letter>[A-Z])\.(?= ?[^\W\d])")
def initial(match: Match) -> str | None:
    """Drop the dot of "John F. Kennedy" and "E. coli", but not that of "plan B. John left"."""
    previous = word_before(match)
    is_in_code = re.fullmatch(r"[A-Z]|\d{1,3}", previous) or previous in tables.NUMBER_WORDS
    if is_in_code or follows_label(match) or previous in ("a", "an"):
        return None
    is_between_names = grammar.is_name(previous) and grammar.is_name(word_after(match))
    if match["letter"] == "I" and not is_between_names:
        return None
    return match["letter"] + full_stop(match, name_may_follow=True)


@rule(rf"{START}(?P<short>[A-Za-z]{{2,6}})\.(?=[,;:]| [a-z])")
def other_dot(match: Match) -> str | None:
    """Drop the dot of any other abbreviation that the sentence plainly goes on after.

    Some people open a sentence in lower case, so the word itself must look like an abbreviation.
    """
    short, following = match["short"], word_after(match)
    if following in tables.NUMBER_WORDS:  # It may have been digits, which have no case.
        return None
    may_be_word = short.lower() in ("no", "nos") and following != "of"
    may_be_word |= (text_before(match) + match[0] + text_after(match)).islower()
    if short.lower() in tables.DOUBTFUL_FORMS and not may_be_word:
        return cased_like(short, tables.DOUBTFUL_FORMS[short.lower()])
    has_no_vowel = not re.search(r"[aeiouy]|^[hms]+$", short.lower()) and not short.isupper()
    return short if has_no_vowel or following in ",;:" else None


@rule(rf"{START}{_ARTICLE}(?P<letters>[A-Z]{{2,6}})(?P<plural>s)?{END}")
def initialism(match: Match) -> str | None:
    """Spell FBI, and leave NASA and words that are only written in capitals."""
    letters = match["letters"]
    is_agency = letters == "WHO" and word_before(match) in ("the", "The")
    if not (_is_spelled(letters) or is_agency):
        return None
    may_be_word = letters in _WORDS_IF_SHOUTED or (len(letters) > 3 and _ONSET.match(letters))
    if may_be_word and (_is_shouted(word_before(match)) or _is_shouted(word_after(match))):
        return None
    return _article(match) + " ".join(letters) + ("'s" if match["plural"] else "")


def _is_spelled(letters: str) -> bool:
    if letters in tables.INITIALISMS:
        return True
    if len(letters) > 3:
        return not (_ONSET.match(letters) and _CODA.search(letters))
    is_syllable = re.fullmatch(r"[^AEIOU][AEIOU][^AEIOU]", letters)
    return not is_syllable and letters not in tables.SHORT_WORDS


def _is_shouted(word: str) -> bool:
    """Tell whether a word is an ordinary one in capitals."""
    if not re.fullmatch(r"[A-Z][A-Z']+", word):
        return False
    return "'" in word or len(word) > 6 or not _is_spelled(word)


def _article(match: Match) -> str:
    return "a " if match["article"] else ""
