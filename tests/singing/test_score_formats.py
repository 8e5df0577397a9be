"""A song trains alike, whichever format its score is in."""

import numpy as np
import pytest

from ampkit.singing.corpus.discovery import SongFiles
from ampkit.singing.features.frames import LabelFrames
from ampkit.singing.features.questions import default_questions, parse_questions
from ampkit.singing.score import read_score
from tests.singing.sequences import as_midi, as_ustx
from tests.singing.songs import annotate, as_ust


def features(labels, score, seconds, cache):
    labels = annotate(SongFiles("x", labels, labels, score), seconds, cache, None, {})[1]
    questions = parse_questions(default_questions({x.phoneme for x in labels}, "aiueoN"), score)
    return LabelFrames(labels, questions).inputs(range(labels[-1].end_frame))


def places(notes):
    return [(x.pitch or 0, x.start, x.seconds, x.tempo) for x in notes]


@pytest.mark.parametrize("name", ["pjs001", "pjs008", "pjs046", "pjs049", "pjs078"])
def test_a_pjs_song_gives_the_same_notes_and_features_in_every_format(shared, tmp_path, name):
    stem = shared / "corpora" / "pjs" / name / name
    original, labels = stem.with_suffix(".musicxml"), stem.with_suffix(".lab")
    notes, _ = read_score(original, None)
    expected = features(labels, original, notes[-1].end, tmp_path)
    ust = as_ust(notes).encode("cp932")
    for file, content in {"x.ust": ust, "x.ustx": as_ustx(notes), "x.mid": as_midi(notes)}.items():
        score = tmp_path / file
        score.write_bytes(content)
        np.testing.assert_allclose(places(read_score(score, None)[0]), places(notes), atol=1e-9)
        np.testing.assert_array_equal(features(labels, score, notes[-1].end, tmp_path), expected)
