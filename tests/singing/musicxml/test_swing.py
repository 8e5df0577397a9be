import pytest

from tests.singing.musicxml.notation import direction, metre, read, words
from tests.singing.songs import note

SWING = words("Swing")


def sound(inside):
    return f"<sound><swing>{inside}</swing></sound>"


def rhythm(*quarters):
    return "".join(note("C4", length, "ら") for length in quarters)


def twelfths(folder, *bars):
    """Return the lengths of the notes and rests, in twelfths of a quarter note."""
    notes, causes = read(folder, bars)
    assert [x.seconds for x in notes] == pytest.approx([x.quarters / 2 for x in notes])
    assert causes == []
    return [round(12 * x.quarters, 6) for x in notes]


def printed(kind, tuplet=""):
    return f"<metronome-note><metronome-type>{kind}</metronome-type>{tuplet}</metronome-note>"


TRIPLET = (
    "<metronome-tuplet><actual-notes>3</actual-notes><normal-notes>2</normal-notes>"
    "</metronome-tuplet>"
)
EQUATION = direction(
    f"<metronome>{printed('eighth') * 2}<metronome-relation>equals</metronome-relation>"
    f"{printed('quarter', TRIPLET)}{printed('eighth', TRIPLET)}</metronome>"
)


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        (sound("<first>2</first><second>1</second><swing-type>eighth</swing-type>"), [8, 4]),
        (SWING + sound("<first>3</first><second>1</second>"), [9, 3]),
        (SWING + sound("<straight/>"), [6, 6]),
        (words("Medium Swing ♩ = 120"), [8, 4]),
        (words("Shuffle feel"), [8, 4]),
        (words("Triplet feel"), [8, 4]),
        (words("Swing 3:1"), [9, 3]),
        (words("Swing (75%)"), [9, 3]),
        (words("♫ = ♩♪"), [8, 4]),
        (words("♫ = ♩♪ 3"), [8, 4]),
        (EQUATION, [8, 4]),
    ],
)
def test_each_way_to_ask_for_swing(tmp_path, mark, expected):
    assert twelfths(tmp_path, mark + rhythm(0.5, 0.5, 3)) == [*expected, 36]


@pytest.mark.parametrize("end", [sound("<straight/>"), words("Straight 8ths"), words("no swing")])
def test_swing_ends(tmp_path, end):
    bar = rhythm(0.5, 0.5, 3)
    assert twelfths(tmp_path, SWING + bar, end + bar) == [8, 4, 36, 6, 6, 36]


@pytest.mark.parametrize(
    ("written", "sung"),
    [
        ((0.5, 1, 0.5, 1.5, 0.5), [8, 12, 4, 20, 4]),
        ((0.75, 0.25, 0.5, 0.25, 0.25, 2), [9, 3, 6, 3, 3, 24]),
        ((0.5, 3.5), [8, 40]),
    ],
)
def test_only_offbeats_move(tmp_path, written, sung):
    assert twelfths(tmp_path, SWING + rhythm(*written)) == sung


def test_tuplets_are_not_swung(tmp_path):
    twelve = "<attributes><divisions>12</divisions></attributes>"
    assert twelfths(tmp_path, SWING + twelve + rhythm(1, 1, 1, *[0.5] * 6)) == [4] * 3 + [2] * 6


def test_sixteenths(tmp_path):
    mark = sound("<first>2</first><second>1</second><swing-type>16th</swing-type>")
    assert twelfths(tmp_path, mark + rhythm(0.25, 0.25, 0.5, 3)) == [4, 2, 6, 36]


def test_an_upbeat_is_counted_from_its_end(tmp_path):
    assert twelfths(tmp_path, SWING + rhythm(0.5, 0.5, 0.5), rhythm(4)) == [2, 4, 8, 4, 48]


@pytest.mark.parametrize(
    ("mark", "named"),
    [(words("Swing low, sweet chariot"), "a direction in words"), (metre(6, 8) + SWING, "swing")],
)
def test_what_is_not_swung_is_named(tmp_path, mark, named):
    notes, (cause,) = read(tmp_path, [mark + rhythm(0.5, 0.5, 2)])
    assert [x.quarters for x in notes] == [0.5, 0.5, 2]
    assert cause.startswith(f"bar 1 has {named}")
