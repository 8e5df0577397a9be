import zipfile

import pytest

from ampkit.errors import BadFile
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import lyric_phonemes
from tests.singing.songs import musicxml, note, tempo


def melody(tmp_path, text, encoding="utf-8"):
    (tmp_path / "x.musicxml").write_bytes(text.encode(encoding))
    notes, problems = read_score(tmp_path / "x.musicxml", None)
    return [(n.pitch, n.lyric, n.start, n.seconds) for n in notes], [p.cause for p in problems]


def test_ties_rests_and_a_tempo_change(tmp_path):
    bars = [
        note(None) + note(None) + note("C4", 2, "か", '<tie type="start"/>'),
        tempo(60) + note("C4", 1, "", '<tie type="stop"/>') + note("C4", 3, "ら"),
    ]
    expected = [(None, "", 0, 1), (60, "か", 1, 2), (60, "ら", 3, 3)]
    assert melody(tmp_path, musicxml(bars)) == (expected, [])


def test_the_sung_part_is_found_and_takes_its_tempo_from_another(tmp_path):
    text = musicxml([tempo(60) + note("C3", 4)], [note("G4", 4, "あ")])
    assert melody(tmp_path, text)[0] == [(67, "あ", 0, 4)]


def test_repeats_are_played_out(tmp_path):
    repeat = '<barline location="right"><repeat direction="backward"/></barline>'
    text = musicxml([tempo(60) + note("C4", 4, "あ") + repeat, tempo(120) + note("D4", 4, "い")])
    assert melody(tmp_path, text)[0] == [(60, "あ", 0, 4), (60, "あ", 4, 4), (62, "い", 8, 2)]


def test_each_pass_of_a_repeat_takes_its_verse(tmp_path):
    verses = "".join(f'<lyric number="{n}"><text>{x}</text></lyric>' for n, x in ("1か", "2そ"))
    repeat = '<barline location="right"><repeat direction="backward"/></barline>'
    text = musicxml([note("C4", 2, extra=verses) + note("D4", 2, "ら") + repeat])
    assert [row[1] for row in melody(tmp_path, text)[0]] == list("からそら")


def verse(number, text):
    return f'<lyric number="{number}">{f"<text>{text}</text>" if text else "<extend/>"}</lyric>'


REPEAT = '<barline location="right"><repeat direction="backward"/></barline>'


@pytest.mark.parametrize("extender", ["", verse(2, "")])
def test_a_note_that_one_verse_holds_does_not_take_the_others_syllable(tmp_path, extender):
    both = note("C4", 1, extra=verse(1, "あ") + verse(2, "か"))
    bar = (
        both + note("D4", 1, extra=verse(1, "ら") + extender) + note("E4", 1, extra=verse(2, "き"))
    )
    sung = [row[1] for row in melody(tmp_path, musicxml([bar + both + REPEAT]))[0]]
    assert sung == ["あ", "ら", "", "あ", "か", "", "き", "か"]
    assert melody(tmp_path, musicxml([bar]))[1] == ["has more verses than repeats from bar 1"]


def test_endings_and_tempi_in_the_top_part_hold_for_the_sung_one(tmp_path):
    def ending(number, inside, repeat=""):
        start = f'<barline location="left"><ending number="{number}" type="start"/></barline>'
        stop = f'<ending number="{number}" type="stop"/>{repeat}'
        return f'{start}{inside}<barline location="right">{stop}</barline>'

    rest, back = note(None, 4), '<repeat direction="backward"/>'
    top = [rest, ending(1, tempo(60) + rest, back), ending(2, rest)]
    sung = [note("C4", 4, "か"), note("C4", 4, "き") + REPEAT, note("C4", 4, "く")]
    notes, _ = melody(tmp_path, musicxml(top, sung))
    assert [row[1:] for row in notes] == [("か", 0, 2), ("き", 2, 4), ("か", 6, 2), ("く", 8, 4)]


def test_a_grace_notes_syllable_and_a_transposing_part(tmp_path):
    grace = (
        note("D4", 1, "き")
        .replace("<pitch>", "<grace/><pitch>")
        .replace("<duration>4</duration>", "")
    )
    down = "<transpose><chromatic>0</chromatic><octave-change>-1</octave-change></transpose>"
    text = musicxml([grace + note("C4", 4)]).replace("</time>", f"</time>{down}")
    assert melody(tmp_path, text)[0] == [(48, "き", 0, 2)]


def test_an_unclosed_repeat_is_ignored_and_reported(tmp_path):
    repeat = '<barline location="left"><repeat direction="forward"/></barline>'
    notes, causes = melody(tmp_path, musicxml([repeat + note("C4", 4, "あ"), note(None, 4)]))
    assert (len(notes), causes) == (2, ["has repeat signs that do not pair up"])


def test_the_sounding_tempo_wins_over_the_printed_one(tmp_path):
    mark = "<metronome><beat-unit>quarter</beat-unit><per-minute>ca. 60</per-minute></metronome>"
    text = musicxml([tempo(60).replace("<words/>", mark) + note("C4", 4, "あ")])
    assert melody(tmp_path, text)[0] == [(60, "あ", 0, 4)]


def test_a_metronome_mark_of_zero_is_no_tempo(tmp_path):
    mark = "<metronome><beat-unit>quarter</beat-unit><per-minute>0</per-minute></metronome>"
    bar = f"<direction><direction-type>{mark}</direction-type></direction>" + note("C4", 4, "あ")
    assert melody(tmp_path, musicxml([bar]))[0] == [(60, "あ", 0, 2)]


def test_a_chord_is_reported_by_bar(tmp_path):
    chord = note("C4", 4, "あ") + note("E4", 4).replace("<pitch>", "<chord/><pitch>")
    notes, causes = melody(tmp_path, musicxml([note(None, 4), chord]))
    assert (notes[1], causes) == ((64, "あ", 2, 2), ["bar 2 has more than one note at a time"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "Shift_JIS"])
def test_any_usual_encoding(tmp_path, encoding):
    declaration = f'<?xml version="1.0" encoding="{encoding.removesuffix("-sig")}"?>'
    text = declaration + musicxml([note("C4", 4, "きょ")])
    assert melody(tmp_path, text, encoding)[0] == [(60, "きょ", 0, 2)]


@pytest.mark.parametrize(
    ("declared", "encoding", "lyric"),
    [
        ("ISO-8859-1", "cp1252", "I’m"),
        ("windows-1250", "cp1250", "łąka"),
        ("windows-1251", "cp1251", "ля"),
        ("GB2312", "gb18030", "啦"),
        ("Big5", "big5", "啦"),
        ("EUC-KR", "cp949", "라"),
        ("Shift_JIS", "cp932", "③あ～"),
        ("windows-1251", "utf-8", "ля"),
    ],
)
def test_a_declared_code_page(tmp_path, declared, encoding, lyric):
    text = f'<?xml version="1.0" encoding="{declared}"?>' + musicxml([note("C4", 4, lyric)])
    assert melody(tmp_path, text, encoding)[0] == [(60, lyric, 0, 2)]


@pytest.mark.parametrize("name", ["x.mxl", "X.MXL"])
def test_a_compressed_score(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("META-INF/container.xml", '<rootfile full-path="score.xml"/>')
        archive.writestr("score.xml", musicxml([note("C4", 4, "あ")]))
    assert [n.lyric for n in read_score(tmp_path / name, None)[0]] == ["あ"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (musicxml([note("C4")])[:-30], "x.musicxml:2: cannot be read as MusicXML"),
        ("<html></html>", "cannot be read as MusicXML"),
        (musicxml([note(None, 4)]), "has no notes"),
    ],
)
def test_a_broken_score_is_refused(tmp_path, text, message):
    with pytest.raises(BadFile, match=message):
        melody(tmp_path, text)


@pytest.mark.parametrize(
    ("lyric", "phonemes"),
    [
        ("か", "k a"),
        ("シャー", "sh a"),
        ("きょっ", "ky o cl"),
        ("ふぃ", "f i"),
        ("てぃ", "t i"),
        ("でゅ", "dy u"),
        ("うぇ", "w e"),
        ("ちぇ", "ch e"),
        ("か\u3099ん", "g a N"),
        ("ｶﾞ", "g a"),
        ("せ－", "s e"),
        ("ー", ""),
        ("l aa", "l aa"),
    ],
)
def test_lyrics(lyric, phonemes):
    assert lyric_phonemes(lyric, {"l", "aa"}) == phonemes.split()


def test_a_lyric_that_cannot_be_read_is_not_guessed():
    assert lyric_phonemes("love", {"l", "aa"}) is None
