import pytest

from tests.singing.musicxml.notation import REPEAT, backup, flagged, read
from tests.singing.songs import note


def lyric(text, syllabic="", attributes=""):
    kind = f"<syllabic>{syllabic}</syllabic>" if syllabic else ""
    return f"<lyric {attributes}>{kind}<text>{text}</text></lyric>"


def underlaid(*lines, labels=('number="1"', 'number="2"', 'number="3"'), quarters=1, extra=""):
    """Write a note for each column of `lines`. A dot is a note that a line has no syllable for."""
    notes = []
    for column in zip(*(line.split() for line in lines), strict=True):
        pairs = zip(column, labels, strict=False)
        lyrics = "".join(lyric(text, "", label) for text, label in pairs if text != ".")
        notes.append(note("C4", quarters, extra=extra + lyrics))
    return "".join(notes)


def text(notes):
    """Show a word's syllables with = between them, a held vowel as _ and a rest as /."""
    shown = [("=" if x.continues_word else " ") + (x.lyric or "_/"[not x.pitch]) for x in notes]
    return "".join(shown).strip()


def sung(folder, *bars):
    notes, causes = read(folder, bars)
    assert causes == []
    return text(notes)


@pytest.mark.parametrize(
    "labels",
    [
        ('number="1"', 'number="2"'),
        ('number="part1verse1"', 'number="part1verse2"'),
        ('number="part2verse1"', 'number="part2verse2"'),
        ('number="verse"', 'number="verse2"'),
        ('name="Verse 1"', 'name="Verse 2"'),
        ('number="1" name="verse"', 'number="2" name="verse"'),
        ('number="2"', 'number="3"'),
        ('time-only="1"', 'time-only="2"'),
        ('number="first"', 'number="second"'),
        ('number="0"', 'number="1"'),
        ('number="verse1_P1"', 'number="verse2_P1"'),
        ('number="1" name="a"', 'number="1" name="b"'),
        ('number="1" name="chorus"', 'number="2" name="chorus"'),
    ],
)
def test_uneven_verses_under_any_names(tmp_path, labels):
    bar = underlaid("a . b c", "d e f g", labels=labels)
    assert sung(tmp_path, bar + REPEAT) == "a _ b c d e f g"


@pytest.mark.parametrize("label", ["", 'number="1"'])
def test_verses_that_are_not_told_apart_go_by_their_order(tmp_path, label):
    assert sung(tmp_path, underlaid("a b", "c d", labels=[label] * 2) + REPEAT) == "a b c d"


@pytest.mark.parametrize(
    ("written", "read_as"),
    [("1 ら", "ら"), ("①ら", "ら"), ("Verse 1: ら", "ら"), ("1つ", "1つ"), ("さ_い", "さ‿い")],
)
def test_typed_labels_and_elisions_in_a_lone_verse(tmp_path, written, read_as):
    assert sung(tmp_path, note("C4", 4, written)) == read_as


def test_time_only_names_the_passes(tmp_path):
    bar = underlaid("a b", "c .", labels=('number="1" time-only="1, 3"', 'time-only="2"'))
    assert sung(tmp_path, bar + REPEAT.replace("/>", ' times="3"/>')) == "a b c _ a b"


@pytest.mark.parametrize(
    "chorus",
    [
        underlaid("w x y z"),
        underlaid("w x y z", labels=['number="2"']),
        underlaid("w x y z", labels=['number="chorus"']),
        underlaid("w x y z", labels=['number="3" name="Refrain"']),
    ],
)
def test_a_chorus_is_written_once(tmp_path, chorus):
    bars = underlaid("a b", "c d"), chorus, underlaid("e", "f") + REPEAT
    assert sung(tmp_path, *bars) == "a b w x y z e c d w x y z f"


def test_a_second_ending_takes_its_verse_on_whichever_line(tmp_path):
    def ending(number, bar):
        return f'<barline location="left"><ending number="{number}" type="start"/></barline>{bar}'

    for last in (underlaid("d e"), underlaid(". .", "d e"), underlaid(". e", "d .")):
        bars = underlaid("a", "c"), ending(1, underlaid("b") + REPEAT), ending(2, last)
        assert sung(tmp_path, *bars) == "a b c d e"


def test_another_verses_upbeat_is_a_rest(tmp_path):
    bar = note(None) + underlaid(". . a", "b . c")
    assert sung(tmp_path, bar + REPEAT) == "/ a / b _ c"


def test_a_verse_with_its_own_rhythm_in_a_second_voice(tmp_path):
    first = underlaid("a b", ". e", quarters=2)
    second = underlaid(". .", "c d", extra="<voice>2</voice>")
    assert sung(tmp_path, first + backup(4) + second + REPEAT) == "a b c d e"


def test_a_translation_is_named_as_a_verse_that_is_never_reached(tmp_path):
    bar = underlaid("x", "a", labels=('number="1translation"', 'number="1"'))
    notes, causes = read(tmp_path, [bar])
    assert (text(notes), causes) == ("a", ["has more verses than repeats from bar 1"])


@pytest.mark.parametrize(
    "label", ["1.", "1. ", "1.\u00a0", "１．", "(1) ", "1)", "1.-3. ", "1番 ", "I. ", "1 ", "①"]
)
def test_a_verses_number_is_not_sung(tmp_path, label):
    bar = note("C4", 4, extra=lyric(f"{label}ら") + lyric("2.ま"))
    assert sung(tmp_path, bar + REPEAT) == "ら ま"


@pytest.mark.parametrize(
    ("syllables", "expected"),
    [
        ([("man", "begin"), ("y", "end"), ("men", "single")], "man=y men"),
        ([("a", "begin"), ("n", "middle"), ("y", "end")], "a=n=y"),
        ([("man-", ""), ("y", ""), ("men", "")], "man=y men"),
        ([("man", "single"), ("-y", "single")], "man=y"),
        ([("man-", "single"), ("-", "single"), ("y", "single")], "man -=y"),
        ([("a", "begin"), ("-\u00a0long", "single")], "a=long"),
        ([("end", "begin"), ("less", "single")], "end=less"),
        ([("sur", "single"), ("le", "end")], "sur le"),
        ([("man", ""), ("y", "end")], "man=y"),
        ([("せ-", ""), ("- あ", ""), ("み_D#4", "")], "せ- - あ み_D#4"),
    ],
)
def test_words(tmp_path, syllables, expected):
    assert sung(tmp_path, "".join(note("C4", extra=lyric(*x)) for x in syllables)) == expected


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("the</text><elision/><text>old", "the‿old"),
        ("the</text><elision>_</elision><syllabic>single</syllabic><text>old", "the‿old"),
        ("the</text><text>\ue551</text><text>old", "the‿old"),
        ("the‿old", "the‿old"),
        ("the\u00a0old", "the‿old"),
        ("the_old", "the‿old"),
        ("1.</text><elision/><text>old", "old"),
        ("o</text><text>ld", "old"),
        ("«\u00a0oui\u00a0!\u00a0\u00a0", "«oui!"),
        ("l ah v", "l ah v"),
        ("love[l\u00a0ah\u00a0v]", "love[l ah v]"),
        ("____", "-"),
    ],
)
def test_elisions_and_spaces(tmp_path, written, expected):
    assert sung(tmp_path, note("C4", 4, written)) == expected


def test_a_grace_notes_syllable_joins_the_next_notes_across_a_barline(tmp_path):
    grace = flagged("grace", note("D4", 0, extra=lyric("man", "begin")))
    notes, _ = read(tmp_path, [note("C4", 4, "so") + grace, note("C4", extra=lyric("y", "end"))])
    assert text(notes) == "so many"
