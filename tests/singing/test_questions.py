import hashlib
from pathlib import Path

import numpy as np
import pytest

from ampkit.errors import BadFile
from ampkit.io import read_text
from ampkit.singing.features.frames import LabelFrames
from ampkit.singing.features.questions import answer_all, default_questions, parse_questions
from ampkit.singing.labels import Label, read_labels

SOURCE = Path("q.hed")


def test_patterns_and_column_order():
    text = r"""
        CQS "pitch" {/E:(\NOTE)]}
        QS "a or i"	{*-i+*, *-a+*}
        QS "starts with c" {c@*}
        QS "anywhere" {=k}
        QS "question mark" {*-?+*}
        CQS "interval" {~([pm]\d+)+}
        CQS "absent" {/Z:(\d+)}
        CQS "absent and signed" {/Z:([-\d]+)}
    """
    answers = answer_all(parse_questions(text, SOURCE), ["v@c@^x-a+b=k/E:Gb4]~m3+"])
    assert answers.tolist() == [[1, 0, 1, 0, 66, -3, -1, -50]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('# one\nQS "a" *-a+*', "q.hed:2: .* is not a question"),
        ('CQS "n" {/E:}', "q.hed:1: CQS n captures no single number"),
        ("# nothing", "holds no questions"),
    ],
)
def test_a_broken_file_is_refused_by_line(text, message):
    with pytest.raises(BadFile, match=message):
        parse_questions(text, SOURCE)


def test_a_capture_that_is_no_number_is_refused_by_line():
    with pytest.raises(BadFile, match=r"q\.hed:1: CQS x captures '1-1'"):
        answer_all(parse_questions(r'CQS "x" {/A:([-\d]+)}', SOURCE), ["/A:1-1@"])


def test_default_questions_tell_any_phonemes_apart():
    phonemes = ["SP", "a", "a:", "ɕ", "?", "@", "{", "}", "zh/a"]
    flags = [q for q in parse_questions(default_questions(phonemes, "a@"), SOURCE) if not q.numeric]
    answers = answer_all(flags, [f"c@x^x-{phoneme}+x=x" for phoneme in phonemes])
    assert answers[:, 0].tolist() == [1] + [0] * 8
    assert answers[:, ["Phone" in q.name for q in flags]].sum(1).tolist() == [1] * 9
    assert len(np.unique(answers, axis=0)) == 9


def test_frames_interpolate_pitch_across_a_rest_and_slice_consistently():
    contexts = ["x-a+x/E:A3]", "x-pau+x/E:xx]", "x-a+x/E:A4]"]
    labels = [Label(150_000 * i, 150_000 * (i + 1), text, i) for i, text in enumerate(contexts)]
    frames = LabelFrames(labels, parse_questions(r'CQS "e1" {/E:(\NOTE)]}', SOURCE))
    whole = frames.inputs(range(9))
    assert np.log2(np.exp(whole[:, 0]) / 220) == pytest.approx(
        [0, 0, 0, 0.25, 0.5, 0.75, 1, 1, 1], abs=1e-5
    )
    assert whole[:, -1].tolist() == [3] * 9
    assert np.array_equal(frames.inputs(range(4, 8)), whole[4:8])
    assert frames.in_note(range(9)).tolist() == [True] * 3 + [False] * 3 + [True] * 3


# Digests of nnmnkwii 0.1.3's features, with nnsvs's pitch columns, rounded to three decimals.
NNMNKWII = {
    "enunu-training-kit/jp_etk_002.hed": ((6240, 282), "b080fd9ad00ff5ec"),
    "korean/korean_question_v3.1.hed": ((6240, 98), "a8671ee2a1559001"),
    "nnsvs/jp_dev_latest.hed": ((6240, 86), "1ea588c1737a6108"),
    "nnsvs/jp_qst001_nnsvs.hed": ((6240, 424), "440f41ab51c9c463"),
    "nnsvs/zh_opencpop.hed": ((6240, 72), "0f2ba383caa1e7d7"),
}


@pytest.mark.parametrize("name", NNMNKWII)
def test_features_equal_nnmnkwiis(shared, name):
    path = shared / "user-files" / name
    labels = read_labels(next((shared / "corpora" / "nit-song070").glob("*.lab")))
    frames = LabelFrames(labels, parse_questions(read_text(path), path))
    features = frames.inputs(range(labels[-1].end_frame))
    digest = hashlib.sha256(np.round(features * 1000.0).astype("<i8").tobytes()).hexdigest()[:16]
    assert (features.shape, digest) == NNMNKWII[name]
