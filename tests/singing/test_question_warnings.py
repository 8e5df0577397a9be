from pathlib import Path

import numpy as np
import pytest

from ampkit.io import read_text
from ampkit.singing.features.questions import (
    answer_all,
    default_questions,
    parse_questions,
    question_warnings,
    unanswered_in_enunu,
)
from ampkit.singing.labels import read_labels

CLEAN = """# 質問ファイル
QS "rest" {*-sil+*,*-pau+*}
QS "open" {*-a+*,*-o+*}
CQS "d1" {/D:(\\NOTE)!}
CQS "e1" {/E:(\\NOTE)]}
CQS "e7" {@(\\d+)#}
"""
CONTEXT = "v@x^x-o+x=x/D:C4!/E:Gb4]x@25#"


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "q.hed").write_bytes(text.encode(encoding))
    questions = parse_questions(text := read_text(path), path)
    return questions, [(x.line, x.cause) for x in question_warnings(path, text, questions)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp932", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_encoding_gives_the_same_features(tmp_path, encoding, newline):
    questions, found = read(tmp_path, CLEAN.replace("\n", newline), encoding)
    assert answer_all(questions, [CONTEXT]).tolist() == [[0, 1, 60, 66, 25]]
    assert len(found) == (encoding != "utf-8")


def test_seconds_a_sharp_and_a_space_after_a_comma_are_read_as_meant(tmp_path):
    (tmp_path / "x.lab").write_text(f"0.5 0.75 {CONTEXT.replace('Gb4', 'F#4')}")
    (label,) = read_labels(tmp_path / "x.lab")
    questions, _ = read(tmp_path, CLEAN.replace("a+*,", "a+*, "))
    assert (label.start_frame, label.end_frame) == (100, 150)
    assert answer_all(questions, [label.text]).tolist() == [[0, 1, 60, 66, 25]]
    assert str(questions[1]) == 'QS "open" {*-a+*,*-o+*}'


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("a+*,", "a+*, ", 3, "space beside a comma"),
        ("-a+", "-?+", 3, "no wildcard"),
        ('QS "open"', 'QS\t"open"', 3, "tab"),
        ('QS "open"', '  \nQS "open"', 3, "stray space"),
        ('"open"', '"LL-open"', 3, "LL-"),
        ('"open"', '"C-VUV_Voiced"', 3, "force voicing"),
        ("@(\\d+)#", "~([pm]\\d+)+", 6, "semitone down"),
        ('CQS "d1"', 'CQS "b1" {/B:(\\d+)_}\nCQS "d1"', 5, "pitch questions"),
        ('QS "rest"', 'QS "i" {*-i+*}\nQS "rest"', 2, "question for a rest"),
        ("# 質問ファイル", "# in_lf0_idx: 2", 1, "the patterns say [3]"),
    ],
)
def test_each_quirk_has_one_warning_at_its_line(tmp_path, old, new, line, words):
    ((where, cause),) = read(tmp_path, CLEAN.replace(old, new))[1]
    assert (where, words in cause) == (line, True)


def test_the_default_questions_suit_enunu_and_nnsvss_own_do_not(shared):
    default = parse_questions(default_questions(["a", "k"], "a"), Path("x"))
    path = shared / "user-files" / "nnsvs" / "jp_dev_latest.hed"
    names = unanswered_in_enunu(parse_questions(read_text(path), path))
    assert unanswered_in_enunu(default) == []
    assert [name.partition("_")[0] for name in names] == [f"e{n}" for n in (2, *range(10, 18))]


@pytest.mark.parametrize(
    ("name", "rest", "pitch"),
    [
        ("nnsvs/jp_dev_latest", 0, 51),
        ("nnsvs/zh_opencpop", 0, 62),
        ("enunu-training-kit/jp_etk_002", 0, 264),
    ],
)
def test_rest_and_pitch_columns_are_found_from_the_patterns(shared, name, rest, pitch):
    path = shared / "user-files" / f"{name}.hed"
    questions = parse_questions(read_text(path), path)
    assert np.flatnonzero([q.is_rest for q in questions])[0] == rest
    assert np.flatnonzero([q.is_own_pitch for q in questions]).tolist() == [pitch]
