"""Preparing a run from a list of segments, whose notes have no tempo."""

import re
import shutil

import pytest

from ampkit.cli.hydra_app import compose
from ampkit.engine.registry import typed
from ampkit.singing.align import match_labels
from ampkit.singing.labels import read_labels
from ampkit.singing.prepare import check_corpus, prepare
from ampkit.singing.score import read_score
from tests.singing import converters
from tests.singing.songs import JAPANESE


@pytest.fixture
def settings(songs, cache, tmp_path):
    """Song `a` as the two segments of each of seven songs, and a row with the wrong audio."""
    notes = read_score(songs / "a.musicxml", None)[0]
    sung = match_labels(read_labels(songs / "a.lab"), notes, JAPANESE).notes
    header, row = converters.diffsinger("", sung, JAPANESE.vowels).splitlines()
    audio = {f"{song}_{part}": "a" for song in "abcdefg" for part in (1, 2)} | {"wrong": "b"}
    (root := tmp_path / "anna").mkdir()
    for name, source in audio.items():
        shutil.copy(songs / f"{source}.wav", root / f"{name}.wav")
    (root / "transcriptions.csv").write_text("\n".join([header, *(name + row for name in audio)]))
    return ["recipe=mdn_svs", f"data.root={root}", f"data.cache={cache}", "data.prepare_workers=1"]


def test_the_check_shows_the_singer_the_classes_and_the_flawed_row(settings):
    report = check_corpus(typed(compose(settings)))
    assert report.speakers == {"anna": 14}
    assert report.phoneme_classes["vowels"] == sorted(JAPANESE.vowels.intersection(report.symbols))
    assert report.understood["Songs"][0].startswith("14 from DiffSinger's list")
    assert re.search(r"csv:16: only \d+% of its notes are sung near", str(report.excluded["wrong"]))


def test_segments_split_by_song_and_questions_of_tempo_are_left_out(settings, tmp_path, caplog):
    kept = 'QS "rest" {*-pau+*}\nCQS "e1" {/E:(\\NOTE)]}\nCQS "e7" {@(\\d+)#}\n'
    (tmp_path / "q.hed").write_text(kept + 'CQS "e8" {#(\\d+)+}\nQS "slow" {*~60!*}\n')
    config = typed(compose([*settings, f"features.questions={tmp_path / 'q.hed'}"]))
    source, prepared = prepare(config, {})
    assert prepared["questions"] == kept
    assert "these questions are left out: slow, e8." in caplog.text
    assert {source.ticket(name) for name in source.names} == set("abcdefg")
