"""English numbers, abbreviations and symbols, as a person would read them."""

import itertools
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ampkit.speech.text.english import looks_english, numbers, spell_out
from tests.helpers import ROOT

SENTENCE_FILES = sorted((Path(__file__).parent / "english").glob("*.txt"))


def sentences(path):
    """Return each sentence of a file with its reading."""
    lines = path.read_text(encoding="utf-8").splitlines()
    lines = [line for line in lines if line and not line.startswith("# ")]
    return list(zip(lines[::2], lines[1::2], strict=True))


def heard(text):
    return " ".join(re.findall(r"\w+(?:'\w+)*|[^\w\s,\"'-]", text.lower()))


def allowed(reading):
    choices = [part.split("|") for part in re.split(r"[{}]", reading)]
    return {heard("".join(parts)) for parts in itertools.product(*choices)}


@pytest.mark.parametrize("path", SENTENCE_FILES, ids=lambda path: path.stem)
def test_sentences_are_read_as_a_person_would(path):
    said = [(spell_out(written), reading) for written, reading in sentences(path)]
    assert len(said) == 100
    assert [(ours, reading) for ours, reading in said if heard(ours) not in allowed(reading)] == []


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("1/2 cup", "half a cup"),
        ("1250 people", "one thousand two hundred fifty people"),
        ("took 30s", "took thirty seconds"),
        ("1 000 000", "one million"),
        ("1\u2009000\u00a0000\nkm", "one million kilometers"),
        ("$5-10", "five to ten dollars"),
        ("14:00", "fourteen hundred"),
        ("Elm Dr.", "Elm Drive."),
        ("Mr Jones", "Mister Jones"),
        ("World War II", "World War two"),
        ("5 kg", "five kilograms"),
        ("July 4, 1976", "July fourth, nineteen seventy six"),
        ("No. 5", "Number five"),
        ("25°C", "twenty five degrees Celsius"),
        ("5€", "five euros"),
        ("1/5 the size, 1/2 price", "one fifth the size, half price"),
        ("Take 2 500 mg tablets", "Take two five hundred milligram tablets"),
        (
            "99c, $A8 and $US1.5 billion",
            "ninety nine cents, eight Australian dollars and one point five billion U S dollars",
        ),
        ("6-4, 3-6", "six four, three six"),
        ("a war ending in 1945", "a war ending in nineteen forty five"),
        ("By 2150, N/A", "By twenty one fifty, Not applicable"),
        ("Gen. 1:3", "Genesis one, three"),
        ("Paul V. Smith", "Paul V Smith"),
        ("At Oxford Dr. Lee taught", "At Oxford Doctor Lee taught"),
        ("Gen. A. P. Hill", "General A P Hill"),
        (
            "a 3d printer, a 12 pt font, 1 pt milk",
            "a three d printer, a twelve point font, one pint milk",
        ),
        ("in 1945 more came", "in nineteen forty five more came"),
        ("A US firm", "a U S firm"),
        ("(ii) ５", "(two) five"),
        ("About 1250 attended", "About one thousand two hundred fifty attended"),
        ("The toll rose to 1432.", "The toll rose to one thousand four hundred thirty two."),
        ("It sold 1150 in a week", "It sold one thousand one hundred fifty in a week"),
        ("It dates to 1432.", "It dates to fourteen thirty two."),
        ("He reigned 1509-1547.", "He reigned fifteen oh nine to fifteen forty seven."),
        ("It was 1492.", "It was fourteen ninety two."),
        ("july 1506", "july fifteen oh six"),
        ("Early in 1776 colonists met", "Early in seventeen seventy six colonists met"),
        ("After 1945 things changed", "After nineteen forty five things changed"),
        ("The $3 billion went", "The three billion dollars went"),
        ("Wait a sec. 2 more.", "Wait a sec. two more."),
        ("I met Max. 5 minutes passed.", "I met Max. five minutes passed."),
        ("The answer was no. 20 people left.", "The answer was no. twenty people left."),
        ("He left at 5.30.", "He left at five thirty."),
        ("then Charles I ruled", "then Charles the first ruled"),
        ("1:50,000", "one to fifty thousand"),
        ("50/60Hz", "fifty or sixty hertz"),
        ("2.4/5 GHz", "two point four or five gigahertz"),
        ("Rated 4.5/5", "Rated four point five out of five"),
        ("Page 1/3", "Page one of three"),
        ("Version 2.10", "Version two point ten"),
        ("10W-30", "ten W-thirty"),
        ("Copyright © Acme", "Copyright Acme"),
        ("Settings > General", "Settings , General"),
    ],
)
def test_each_kind_is_read(written, read):
    assert spell_out(written) == read


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("0, 7 or 21.", "zero, seven or twenty one."),
        ("1,234,567", "one million two hundred thirty four thousand five hundred sixty seven"),
        ("1,2,3", "one,two,three"),
        ("in 1455, 1900, 1905", "in fourteen fifty five, nineteen hundred, nineteen oh five"),
        ("2000, 2007, 2024", "two thousand, two thousand seven, twenty twenty four"),
        ("the 1990s, 80's and 6s", "the nineteen nineties, eighties and sixes"),
        ("66s", "sixty sixes"),
        ("1st, 22nd, 103rd, 12th", "first, twenty second, one hundred third, twelfth"),
        ("3.14 and .5", "three point one four and point five"),
        ("$1, $2.50, $0.01", "one dollar, two dollars fifty cents, one cent"),
        ("£1.5 million", "one point five million pounds"),
        ("Ms. Lee won $5M in 1.5s", "Miz Lee won five million dollars in one point five seconds"),
        ("$1999", "one thousand nine hundred ninety nine dollars"),
        ("50% at -3", "fifty percent at minus three"),
        ("9:05 or 12:00", "nine oh five or twelve o'clock"),
        ("B12 and 007", "B twelve and zero zero seven"),
        ("Dr. Lee & Mrs. Day, etc.", "Doctor Lee and Missus Day, et cetera."),
        ("gen. lee met mr. day", "general lee met mister day"),
    ],
)
def test_the_readings_that_stored_voices_learned_are_kept(written, read):
    assert spell_out(written) == read


@pytest.mark.parametrize(
    "text",
    [
        "He saw the col.",
        "They cut the fig. No. I sat in the sun.",
        "it was no mean feat. then we had a fig. hmm. no.",
        "I told Charles I was late for the part I like.",
        "After the War I met Jan. May I? Mark I said.",
        "THE WORLD OWES US A MIX OF IT",
        "Wait... what?! <b>OK</b>, NASA.",
    ],
)
def test_plain_text_is_unchanged_and_does_not_import_inflect(text, monkeypatch):
    numbers._inflect.cache_clear()
    monkeypatch.setitem(sys.modules, "inflect", None)
    assert spell_out(text) == text


def test_real_transcripts_change_only_where_they_have_something_to_read(shared):
    rows = (shared / "corpora/arctic-slt/metadata.csv").read_text(encoding="utf-8").splitlines()
    texts = [row.split("|")[1].strip() for row in rows[:400]]
    plain = " ".join(text for text in texts if not re.search(r"\d|\bMrs?\b|\betc\b", text))
    assert len(plain) > 15_000
    assert spell_out(plain) == plain


def pieces():
    """Return the numbers, marks and short words of the sentences, from which to make new texts."""
    written = " ".join(text for path in SENTENCE_FILES for text, _ in sentences(path))
    tokens = re.findall(r"\d+|[^\W\d]+|\S", written)
    return sorted({token for token in tokens if len(token) < 5 or not token.islower()})


@given(st.lists(st.sampled_from(pieces()) | st.sampled_from("0123456789.,:/-$%' "), max_size=12))
def test_no_digit_survives_only_words_are_added_and_a_second_pass_changes_nothing(parts):
    for text in ("".join(parts), " ".join(parts)):
        read = spell_out(text)
        assert not re.search(r"\d", read)
        assert re.fullmatch(r"[A-Za-z ',]*", "".join(set(read) - set(text)))
        assert spell_out(read) == read


@pytest.mark.parametrize("form", ["{}", "${}", "{}th", "{}s", "1.{} kg", "1/{}", "{}h 5m", "2^{}"])
def test_a_very_long_number_is_read_digit_by_digit(form):
    assert spell_out(form.format("7" * 100)).count("seven") == 100


def test_only_english_is_taken_for_english():
    assert looks_english(["Not at this particular case, Tom, apologized Whittemore."])
    others = ["Was ist das in der Hand?", "Il a 3 ans.", "He visto a Ana.", "Bu gün hava necədir?"]
    assert not looks_english(others)


def test_the_docs_show_the_real_readings():
    page = (ROOT / "docs" / "english.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| [\w ]+ \| `(.+)` \| (.+) \|$", page, re.MULTILINE)
    assert len(rows) > 10
    assert [spell_out(written) for written, _ in rows] == [read for _, read in rows]
