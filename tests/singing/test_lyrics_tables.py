import pytest

from ampkit.errors import BadFile
from ampkit.singing.score.lyrics import fit_table, read_table

CMUDICT = {"déjà": "D EY2 JH AA1", "read": "R EH1 D"}
PINYIN = {"a": "a", "no": "n o"}
DSDICT = """%YAML 1.2
---
symbols:
  - {symbol: a, type: vowel}
entries:
  - {grapheme: a, phonemes: [a]}
  - phonemes:
      - n
      - o
    grapheme: no
"""


def read(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return {lyric: " ".join(phonemes) for lyric, phonemes in read_table(path, None).items()}


@pytest.mark.parametrize(
    ("name", "text", "encoding", "table"),
    [
        (
            "cmudict-0.7b",
            ";;; # CMUdict\n;;;\nDÉJÀ  D EY2 JH AA1\nREAD  R EH1 D\nREAD(1)  R IY1 D\n",
            "latin-1",
            CMUDICT | {"read(1)": "R IY1 D"},
        ),
        (
            "cmudict.dict",
            "déjà D EY2 JH AA1 # foreign, french\nread R EH1 D\nread(2) R IY1 D\n",
            "utf-8",
            CMUDICT | {"read(2)": "R IY1 D"},
        ),
        ("x.table", "A A\nN n\nN N\n", "utf-8", {"A": "A", "N": "N"}),
        ("x.txt", "a\ta\nno\tn o\n", "utf-8", PINYIN),
        ("x.txt", "sep=|\na|a\n|\nno|n o\n", "utf-8", PINYIN),
        ("x.txt", "| pinyin| phonemes |\n|---|---|\n| a | a |\n| no | n o |\n", "utf-8", PINYIN),
        ("dsdict.yaml", DSDICT, "utf-8-sig", PINYIN),
        ("dsdict.YML", DSDICT.replace("\n", "\r\n"), "utf-16", PINYIN),
    ],
)
def test_other_programs_dictionaries_are_read(tmp_path, name, text, encoding, table):
    assert read(tmp_path / name, text, encoding) == table


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DSDICT.replace("[a]", "[]"), "yaml:6: 'a' has no phonemes"),
        (DSDICT.replace("grapheme: no", "word: no"), "yaml:7: has an entry with no grapheme"),
        (DSDICT.replace("[a]", "[a"), "yaml:6: is not valid YAML"),
        (DSDICT.replace("[a]", "*a"), "yaml:6: has an alias"),
        (50 * "[", "nested too deeply"),
        ("name: singer\n", "holds no lyrics"),
    ],
)
def test_a_broken_yaml_dictionary_is_refused_by_line(tmp_path, text, message):
    with pytest.raises(BadFile, match=message):
        read(tmp_path / "x.yaml", text)


def test_replacements_are_named_as_not_followed(tmp_path, caplog):
    assert read(tmp_path / "x.yaml", f"{DSDICT}replacements:\n- {{from: a, to: o}}\n") == PINYIN
    assert "replacements are not followed" in caplog.text


def test_an_exported_table_is_in_the_voices_own_phonemes():
    table = {"read": ["R", "EH1", "D"], "read(2)": ["R", "IY1", "D"]}
    assert fit_table(table, {"r", "eh", "iy", "d"}, {"eh", "iy"}) == {"read": ["r", "eh", "d"]}


def test_a_long_reading_in_kana_is_not_a_header(tmp_path):
    (tmp_path / "x.table").write_text("誕生日 たんじょうび\n", "utf-8")
    assert read_table(tmp_path / "x.table", None) == {"誕生日": ["たんじょうび"]}
