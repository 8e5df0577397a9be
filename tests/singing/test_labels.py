import pytest

from ampkit.errors import BadFile
from ampkit.singing.labels import read_labels

CLEAN = "0 5000000 pau\n5000000 6000000 k\n6000000 15000000 a\n"
VARIANTS = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "cp932 comment": f"# 歌声のラベルです\n\n{CLEAN}\n  \n".encode("cp932"),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "seconds": b"0 0.5 pau\n0.5 0.6 k\n0.6 1.5 a",
    "ticks as floats": b"0.0 5000000.0 pau\n5e+06 6.0e+06 k\n6000000.0 15000000 a",
    "audacity's blank region": b"0.000\t0.500\t\n0.500\t0.600\tk\n0.600\t1.500\ta\n",
    "htk's scores": CLEAN.replace("\n", " -12.5\n").encode(),
    "rounding gap": CLEAN.replace("6000000 k", "5990000 k").encode(),
}


def rows(tmp_path, raw, encoding=None):
    (tmp_path / "x.lab").write_bytes(raw)
    return [(x.start, x.end, x.phoneme) for x in read_labels(tmp_path / "x.lab", encoding)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_variants_read_alike(tmp_path, variant):
    expected = [(0, 5000000, "pau"), (5000000, 6000000, "k"), (6000000, 15000000, "a")]
    assert rows(tmp_path, VARIANTS[variant]) == expected


def test_a_named_encoding_replaces_detection(tmp_path):
    assert rows(tmp_path, "0 1 é".encode("cp1252"), "cp1252") == [(0, 1, "é")]


def test_an_unlabelled_gap_is_a_rest(tmp_path):
    assert [row[2] for row in rows(tmp_path, b"0.0 1.0 a\n2.0 3.0 i")] == ["a", "pau", "i"]


def test_sharps_are_respelled_for_question_files(tmp_path):
    (tmp_path / "x.lab").write_text("0 1 v@x^x-a+x=x/D:Cb4!/E:F#4]/F:G4#1")
    (label,) = read_labels(tmp_path / "x.lab")
    assert (label.text, label.pitch, label.phoneme) == ("v@x^x-a+x=x/D:B3!/E:Gb4]/F:G4#1", 66, "a")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "x.lab: holds no labels"),
        (b"0 10 a\n\nten 20 i", "x.lab:3: 'ten 20 i' is not a start time"),
        (b"0 10 a\ni", "x.lab:2: 'i' is not a start time"),
        (b"0 10", "x.lab:1: "),
        (b"0 10 k a", "x.lab:1: "),
        (b"0 nan a", "x.lab:1: "),
        (b"2.0 1.0 a", "x.lab:1: ends at 1.000 s, before it starts"),
        (b"0.0 2.0 a\n1.0 3.0 i", "x.lab:2: starts at 1.000 s, but the line before ends at 2.000"),
        (b"0.0 2.0 k\n0.0 2.0 a", "x.lab:2: has the same times .* from a score"),
        (b"0 1 a\n1 2 x-a+x/E:C4]", "x.lab:2: mixes plain phonemes"),
        (b"0 1 a+b", "x.lab:1: 'a\\+b' is neither"),
        (bytes(range(256)), "x.lab: is not text"),
    ],
)
def test_a_broken_file_is_refused_by_line(tmp_path, raw, message):
    with pytest.raises(BadFile, match=message):
        rows(tmp_path, raw)
