import pytest

from ampkit.singing.score import read_score
from tests.singing.musicxml.notation import direction
from tests.singing.songs import musicxml, note


def barline(place, inside):
    return f'<barline location="{place}">{inside}</barline>'


BEFORE = {
    "|:": barline("left", '<repeat direction="forward"/>'),
    "implied": '<sound forward-repeat="yes"/>',
    "segno": direction("<segno/>"),
    **{f"segno-{n}": direction("<segno/>", f'<sound segno="{n}"/>') for n in "12"},
    "coda": direction("<coda/>"),
    **{
        f"[{n}": barline("left", f'<ending number="{n}" type="start"/>')
        for n in ("1", "2", "3", "1,2", "")
    },
}
AFTER = {
    ":|": barline("right", '<repeat direction="backward"/>'),
    ":|x3": barline("right", '<repeat direction="backward" times="3"/>'),
    "]": barline("right", '<ending number="1" type="stop"/>'),
    "ds-1": direction("<words>D.S.</words>", '<sound dalsegno="1"/>'),
    "sound-dc": direction("<words>最初へ</words>", '<sound dacapo="yes"/>'),
    **{
        words.replace(" ", "_"): direction(f"<words>{words}</words>")
        for words in ("D.C.", "D.C. al Fine", "Fine", "D.S.", "D.S. al Coda", "To Coda")
    },
}


def played(tmp_path, written):
    """Each bar is a letter, which is its lyric."""
    bars, waiting = [], ""
    for word in written.split():
        if word in AFTER:
            bars[-1] += AFTER[word]
        elif word in BEFORE:
            waiting += BEFORE[word]
        else:
            bars, waiting = [*bars, waiting + note("C4", 4, word)], ""
    (tmp_path / "x.xml").write_text(musicxml(bars), "utf-8")
    notes, problems = read_score(tmp_path / "x.xml", None)
    return "".join(x.lyric for x in notes), len(problems)


@pytest.mark.parametrize(
    ("written", "order"),
    [
        ("a |: b c :| d", "abcbcd"),
        ("a implied b :| c", "abbc"),
        ("a :| b :| c", "aabbc"),
        ("|: a :|x3 b", "aaab"),
        ("|: a |: b :| c :| d", "abbcabbcd"),
        ("|: a [1 b c ] :| [2 d ] e", "abcade"),
        ("|: a [1 b ] :| c", "abac"),
        ("|: a [1,2 b ] :| [3 c ]", "ababac"),
        ("|: a [1 b ] :| [2 c ] :| [3 d ]", "abacad"),
        ("a [1 b ] :| [2 c ] |: d [1 e ] :| [2 f ]", "abacdedf"),
        ("|: a [1 b ] :| [2 |: c ] d :| e", "abacdcde"),
        ("|: a [1 b ] :| [2 c d |: e :| f", "abacdeef"),
        ("|: a [1 b ] c :| [2 d", "abcad"),
        ("|: a [ b ] :| [ c ] d", "abacd"),
        ("a segno b segno c D.S. d", "abcbcd"),
        ("segno |: a [1 b ] :| [2 c ] D.S. [3 d ] e", "abacade"),
        ("segno-1 a segno-2 b ds-1 c", "ababc"),
        ("a b D.C.", "abab"),
        ("a b sound-dc c", "ababc"),
        ("|: a :| b Fine c D.C._al_Fine", "aabcab"),
        ("|: a [1 b ] :| [2 c ] Fine d D.C._al_Fine", "abacdac"),
        ("a segno b c D.S. d", "abcbcd"),
        ("a segno b To_Coda c D.S._al_Coda coda |: d :|", "abcbdd"),
        ("segno a coda b c D.S._al_Coda coda d", "abcabd"),
    ],
)
def test_bars_are_played_as_a_musician_would(tmp_path, written, order):
    assert played(tmp_path, written) == (order, 0)


@pytest.mark.parametrize(
    ("written", "order"),
    [("a b D.S.", "ab"), ("|: a |: b :|", "abb"), ("|: a [1 b ] :| [3 c ] d", "abad")],
)
def test_a_sign_with_no_partner_is_reported(tmp_path, written, order):
    assert played(tmp_path, written) == (order, 1)
