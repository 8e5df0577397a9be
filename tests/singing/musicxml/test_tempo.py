import pytest

from ampkit.errors import BadFile
from tests.singing.musicxml.notation import REPEAT, WHOLE, direction, flagged, metre, read, words
from tests.singing.songs import note, tempo

QUARTER, DOT = "<beat-unit>quarter</beat-unit>", "<beat-unit-dot/>"


def metronome(per_minute, unit=QUARTER):
    return f"<metronome>{unit}<per-minute>{per_minute}</per-minute></metronome>"


def tempi(folder, *marks):
    """Put each mark over a bar of its own, and return the bars' tempi and the warnings."""
    notes, causes = read(folder, [mark + WHOLE for mark in marks], marked=False)
    assert [x.seconds for x in notes] == pytest.approx([240 / x.tempo for x in notes])
    return [x.tempo for x in notes], causes


@pytest.mark.parametrize(
    "text",
    [
        "c. 60",
        "ca.60",
        "circa 60",
        "60-66",
        "60–66",
        "60 to 66",
        "~60",
        "(60)",
        "６０",
        "60,0",
        "≈ 60",
        "±60",
        "aprox. 60",
        "大约60",
    ],
)
def test_the_number_of_a_metronome_mark(tmp_path, text):
    assert tempi(tmp_path, direction(metronome(text))) == ([60], [])


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        (metronome("62,5"), 62.5),
        (metronome(40, QUARTER + DOT), 60),
        (metronome(40, QUARTER + DOT + DOT), 70),
        (metronome(30, "<beat-unit>half</beat-unit>"), 60),
        (metronome(30, f"{QUARTER}<beat-unit-tied>{QUARTER}{DOT}</beat-unit-tied>"), 75),
        (f"<words>Gehend (</words>{metronome('')}<words>ca. 60)</words>", 60),
        ("<symbol>metNoteQuarterUp</symbol><words> = 60</words>", 60),
        ("<symbol>metNote8thUp</symbol><symbol>metAugmentationDot</symbol><words>=80</words>", 60),
        (
            "<words>Lento</words><words>q</words><words>=</words><words>6</words><words>0</words>",
            60,
        ),
    ],
)
def test_the_note_of_a_metronome_mark(tmp_path, inside, expected):
    assert tempi(tmp_path, direction(inside)) == ([expected], [])


@pytest.mark.parametrize(
    "text",
    [
        *(
            "♩ = 60",
            "♩=60",
            "♩＝６０",
            "♩≒60",
            "♩ ca. 60",
            "♩. = 40",
            "♪ = 120",
            "𝅗𝅥 = 30",
            "𝅘𝅥 = 60",
        ),
        *(
            "Andante (q = 60)",
            "q. = 40",
            "h = c. 30",
            "e=120",
            "\ueca5\u00a0= 60",
            "Allegro ♩ = 60",
        ),
        *("\ueca5 \uecb7 = 40", "&lt;sym&gt;metNoteQuarterUp&lt;/sym&gt; = 60", "Adagio = 60"),
        *("quarter note = 60", "dotted crotchet = 40", "Viertel = 60", "四分音符=60", "1/4=60"),
        *(
            "60 = ♩",
            "M.M. 60",
            "M.M. ♩ = 60",
            "MM=60",
            "60 bpm",
            "60-66 BPM",
            "BPM=60",
            "BPM 60",
            "Tempo: 60",
        ),
        *("Andante 60", "Slowly (c. 60-66)", "ca. 60", "♩: 60", "¼ = 60", "速度=60", "J = 60"),
        *("negra = 60", "quarter note 60", "crotchet equals 60", "60 quarter notes per minute"),
    ],
)
def test_a_tempo_in_words(tmp_path, text):
    assert tempi(tmp_path, words(text)) == ([60], [])


@pytest.mark.parametrize(
    "text", ["see mm. 12-16", "Verse 2", "La = 440", "fast gesprochen", "c. 1820"]
)
def test_other_words_are_no_tempo(tmp_path, text):
    expected = [f"bar 2 has a direction in words ({text!r})"]
    assert tempi(tmp_path, tempo(90), words(text)) == ([90, 90], expected)


@pytest.mark.parametrize("text", ["c. 60", "60-66", "6e1"])
def test_a_sounding_tempo_that_is_not_a_plain_number(tmp_path, text):
    assert tempi(tmp_path, tempo(90), tempo(text)) == ([90, 60], [])


@pytest.mark.parametrize("text", ["Andante 2", "Andante to bar 60", "Andante (1820)"])
def test_another_number_after_a_term_is_not_its_rate(tmp_path, text):
    assert tempi(tmp_path, words(text))[0] == [84]


def test_a_link_is_no_tempo(tmp_path):
    assert tempi(tmp_path, tempo(90), words("https://example.org/?q=60")) == ([90, 90], [])


def test_a_mark_that_is_split_over_directions(tmp_path):
    assert tempi(tmp_path, words("♩") + words("= 60")) == ([60], [])


def test_the_sounding_tempo_wins_over_a_printed_one_in_another_part(tmp_path):
    notes, _ = read(tmp_path, [tempo(50) + WHOLE], [words("♩ = 60") + note("C3", 4)], marked=False)
    assert notes[0].tempo == 50


def test_a_rate_with_no_note_counts_the_beats_of_the_metre(tmp_path):
    notes, causes = read(tmp_path, [metre(12, 8) + words("M.M. 60") + WHOLE], marked=False)
    assert notes[0].tempo == 90
    assert causes[0].endswith("60 beats of 12/8 in bar 1 is taken as ♩ = 90")


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        (direction(f"<metronome>{QUARTER}{QUARTER}{DOT}</metronome>"), 90),
        (words("♩ = ♪"), 30),
        (words("q = h"), 120),
        (words("Doppio movimento"), 120),
    ],
)
def test_a_metric_modulation(tmp_path, mark, expected):
    assert tempi(tmp_path, tempo(60), mark) == ([60, expected], [])


def test_a_term_takes_a_usual_tempo_or_the_one_that_the_score_gave_it(tmp_path):
    marks = words("Allegro ♩ = 144"), words("Adagio molto"), words("Allegro")
    cause = "does not give its tempo exactly, so Adagio in bar 2 is taken as ♩ = 70"
    assert tempi(tmp_path, *marks) == ([144, 70, 144], [cause])


def test_a_tempo_and_tempo_primo_go_back(tmp_path):
    slower = direction("<words>rit.</words>", '<sound tempo="70"/>')
    marks = tempo(60), words("♩ = 90"), slower, words("a tempo"), words("Tempo I")
    assert tempi(tmp_path, *marks) == ([60, 90, 70, 90, 60], [])


def test_changes_with_no_number_are_named_once(tmp_path):
    marks = tempo(60), words("poco rit."), words("a tempo"), words("Più lento"), words("accel.")
    cause = "bar 2 has a change of tempo with no number ('poco rit.'), the first of 3"
    assert tempi(tmp_path, *marks) == ([60] * 5, [cause])


def test_only_a_later_number_says_what_a_ritardando_comes_to(tmp_path):
    half, slowing = note("C4", 2, "あ"), words("rit.")
    named = ["bar 1 has a change of tempo with no number ('rit.')"]
    assert read(tmp_path, [half + slowing + half])[1] == named
    assert read(tmp_path, [slowing + half + half])[1] == named
    assert read(tmp_path, [slowing + half + tempo(100) + half])[1] == []


def test_a_mark_that_cannot_be_read_is_named(tmp_path):
    cause = "bar 2 has a metronome mark that cannot be read ('sixty')"
    assert tempi(tmp_path, tempo(90), direction(metronome("sixty"))) == ([90, 90], [cause])


def test_a_missing_tempo_is_named(tmp_path):
    assert tempi(tmp_path, "") == ([120], ["has no tempo"])
    late = ["has no tempo before its mark in bar 2"]
    assert tempi(tmp_path, "", tempo(60), words("Tempo I")) == ([120, 60, 120], late)


def test_an_upbeat_takes_the_tempo_of_the_first_full_bar(tmp_path):
    notes, causes = read(tmp_path, [note("C4", 1, "あ"), tempo(60) + WHOLE], marked=False)
    assert ([x.seconds for x in notes], causes) == ([1, 4], [])


@pytest.mark.parametrize(
    ("after", "seconds"),
    [
        ("<offset>8</offset>", 3),
        ('<offset sound="yes">8</offset><sound tempo="60"/>', 3),
        ('<sound tempo="60"><offset>8</offset></sound>', 3),
        ('<offset>8</offset><sound tempo="60"/>', 4),
    ],
)
def test_an_offset(tmp_path, after, seconds):
    notes, _ = read(tmp_path, [WHOLE, direction(metronome(60), after) + WHOLE])
    assert notes[1].seconds == seconds


def test_a_mark_at_the_end_of_a_repeat_does_not_reach_its_start(tmp_path):
    notes, _ = read(tmp_path, [WHOLE + tempo(60) + REPEAT, WHOLE])
    assert [x.tempo for x in notes] == [120, 120, 60]


def test_marks_between_a_chords_notes_neither_split_it_nor_come_late(tmp_path):
    harmony = "<harmony><root><root-step>C</root-step></root><kind>major</kind></harmony>"
    chord = note("C4", 2, "あ") + harmony + tempo(60) + flagged("chord", note("E4", 2))
    notes, _ = read(tmp_path, [WHOLE, chord + note("D4", 2, "い")])
    assert [(x.pitch, x.chord, x.start, x.seconds) for x in notes[1:]] == [
        (64, True, 2, 2),
        (62, False, 4, 2),
    ]


def test_a_tempo_past_the_limit_is_refused(tmp_path):
    with pytest.raises(BadFile, match="bar 1 has the tempo 6000"):
        tempi(tmp_path, words("♩ = 6000"))
