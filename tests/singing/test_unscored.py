"""Corpora whose songs, or some of them, have labels but no score."""

import re
import shutil

import numpy as np
import pytest
import soundfile

from ampkit.audio.world import Streams, synthesise
from ampkit.cli import check
from ampkit.errors import NothingUsable
from ampkit.recipes.mdn_svs import recipe
from ampkit.singing.corpus.demo import SAMPLE_RATE
from ampkit.singing.corpus.discovery import find_songs
from ampkit.singing.corpus.recorded import RecordedSongs, store_corpus
from ampkit.singing.corpus.singers import Singers
from ampkit.singing.corpus.strays import check_strays
from ampkit.singing.labels import TICKS_PER_SECOND, read_labels
from ampkit.singing.score.melody import hz_to_midi
from tests.helpers import assert_same, last_checkpoint, summary
from tests.singing.songs import read


@pytest.fixture
def bare(corpus):
    for path in corpus.glob("*.musicxml"):
        path.unlink()
    return corpus


def notes(song):
    return [(x.phoneme, x.start, x.pitch, x.written) for x in song.labels]


def causes(corpus):
    return "\n".join(str(x) for x in corpus.warnings if "rare phoneme" not in x.cause)


def sing_again(song, path, factor):
    streams = song.acoustics.read(0, song.acoustics.frames)
    samples = synthesise(Streams(streams.mgc, streams.f0 * factor, streams.bap), SAMPLE_RATE)
    soundfile.write(path, samples / 2, SAMPLE_RATE)


def recorded(corpus, cache):
    return RecordedSongs(store_corpus(corpus, Singers({"one": list(corpus.songs)}, "")), cache)


def test_the_pitch_gives_the_notes_that_the_scores_had(songs, bare, cache):
    scored, found = read(songs, cache), read(bare, cache)
    assert (found.excluded, causes(found)) == ({}, "")
    assert found.classification.by_kind() == scored.classification.by_kind()
    for name, song in found.songs.items():
        assert notes(song) == notes(scored.songs[name])
        assert re.search(r"/E:\w+\]xx\^xx=xx~xx!1@\d+#xx", song.labels[2].text)
    assert not recorded(found, cache).has_scores()


def test_scores_are_used_where_they_are_and_the_check_counts_both(corpus, cache, call):
    (corpus / "b.musicxml").unlink()
    status, output = call(check, "recipe=mdn_svs", f"data.root={corpus}", f"data.cache={cache}")
    assert status == 0
    assert "2 from HTS labels, with notes from a score" in output
    assert "1 from HTS labels, with notes from the recorded pitch" in output
    assert re.search(r"b, by its pitch, begins: pau \| [a-z ]+ \([A-G]b?\d\) \|", output)


def test_a_voice_learns_a_sharp_recording_in_tune_and_a_vocoder_as_it_is(songs, bare, cache):
    scored = read(songs, cache).songs["a"]
    sing_again(scored, bare / "a.wav", 2 ** (0.4 / 12))
    found = read(bare, cache)
    assert notes(found.songs["a"]) == notes(scored)
    assert re.search(r"a.wav: is tuned (3[6-9]|4[0-4]) cents above A440", causes(found))
    phrase = recorded(found, cache).phrases("a", [], 1600)[0]
    written = hz_to_midi(np.exp(phrase.labels.written_log_f0(phrase.frames)))
    for streams, expected in ((phrase.streams(), 0), (phrase.recorded_streams(), 0.4)):
        voiced = streams.f0 > 0
        error = np.median(hz_to_midi(streams.f0[voiced]) - written[voiced])
        assert error == pytest.approx(expected, abs=0.05)


def test_a_whisper_and_silence_are_excluded_with_their_causes(songs, bare, cache):
    sing_again(read(songs, cache).songs["a"], bare / "a.wav", 0)
    soundfile.write(bare / "b.wav", np.zeros(4 * SAMPLE_RATE), SAMPLE_RATE)
    found = read(bare, cache)
    assert list(found.songs) == ["c"]
    assert re.search(r"a.wav: has a pitch for only \d+% .*whispered", str(found.excluded["a"]))
    assert found.excluded["b"].cause == "is digital silence throughout"


def test_an_unreadable_or_misnamed_score_is_not_replaced(corpus, cache):
    (corpus / "a.musicxml").write_text("<score-partwise")
    (corpus / "b.musicxml").rename(corpus / "b_final.musicxml")
    found = read(corpus, cache)
    assert list(found.songs) == ["c"]
    assert found.excluded["a"].file.name == "a.musicxml"
    assert re.search(r"b_final.musicxml pairs with no song.*b.musicxml", str(found.excluded["b"]))


@pytest.mark.parametrize(
    ("files", "suspects", "warnings"),
    [
        ("song02_score.ust", "song02", 1),
        ("xml/Track 2.musicxml", "song02", 1),
        ("song02.ust.txt", "song02", 1),
        ("song02.muscxml", "song02", 1),
        ("moonligth.mid", "moonlight", 1),
        ("x/one.ust x/two.ust x/three.ust", "moonlight song01 song02", 0),
        ("song20.ust", "", 1),
        ("song01.txt README.md settings.xml other.wav other.ust", "", 0),
    ],
)
def test_which_songs_a_stray_score_may_belong_to(tmp_path, files, suspects, warnings):
    songs = [f"{x}.{kind}" for x in ("song01", "song02", "moonlight") for kind in ("wav", "lab")]
    for name in songs + re.split(r"(?<=[a-z]) (?!\d)", files):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    pairing = find_songs(tmp_path)
    refused, reported = check_strays(pairing, pairing.songs)
    assert (sorted(refused), len(reported)) == (suspects.split(), warnings)


def test_labels_with_notes_come_first_and_are_reported_if_unreadable(songs, bare, cache):
    (bare / "with notes").mkdir()
    for name, song in read(songs, cache).songs.items():
        text = "".join(f"{x.start} {x.end} {x.text}\n" for x in song.labels)
        (bare / "with notes" / f"{name}.lab").write_text(text + ("oops" if name == "b" else ""))
    (bare / "plain").mkdir()
    for path in bare.glob("*.lab"):
        path.rename(bare / "plain" / path.name)
    found = read(bare, cache)
    assert [song.transcribed for song in found.songs.values()] == [False, True, False]
    assert re.search(r"with notes.b.lab:\d+: 'oops'", causes(found))


def test_a_rest_of_another_name_is_known_by_its_silence(songs, bare, cache):
    (bare / "a.lab").write_text((bare / "a.lab").read_text().replace("pau", "R"))
    assert notes(read(bare, cache).songs["a"]) == notes(read(songs, cache).songs["a"])


@pytest.mark.slow
def test_real_labels_are_shifted_to_their_audio_and_refused_for_another(shared, tmp_path, cache):
    source = shared / "corpora" / "pjs"
    samples, rate = soundfile.read(source / "pjs001" / "pjs001_song.flac")
    soundfile.write(tmp_path / "x.wav", samples[3 * rate :: 3], rate // 3)

    def relabel(name, early):
        rows = [(x.start - early, x.end - early, x.text) for x in read_labels(source / name)]
        (tmp_path / "x.lab").write_text("".join(f"{max(a, 0)} {b} {p}\n" for a, b, p in rows))

    # This song's labels are 0.24 s early, as its melody shows when it is read with its score.
    relabel("pjs001/pjs001.lab", 3 * TICKS_PER_SECOND)
    assert re.search(r"has the singing 0.2\d s earlier", causes(read(tmp_path, cache)))
    relabel("pjs002/pjs002.lab", 0)
    with pytest.raises(NothingUsable, match="phonemes do not start where the sound changes"):
        read(tmp_path, cache)


@pytest.mark.usefixtures("no_previews")
def test_a_run_that_excluded_such_songs_resumes_without_them(train, corpus, tmp_path, monkeypatch):
    def as_before(*arguments, prepare=recipe.prepare):
        source, prepared = prepare(*arguments)
        del prepared["notes_from_pitch"]
        return source, prepared

    spare = shutil.move(corpus / "c.wav", tmp_path)
    (corpus / "c.musicxml").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "prepare", as_before)
        assert train(f"data.root={corpus}", "train.max_steps=1")[0] == 0
    shutil.copytree(tmp_path / "run", tmp_path / "same")
    assert train("run=same", "train.max_steps=2", bare=True)[0] == 0
    shutil.move(spare, corpus)
    status, output = train("run=run", "train.max_steps=2", bare=True)
    assert (status, "this run began without such songs" in output) == (0, True)
    assert_same(*(last_checkpoint(tmp_path / run)["model"] for run in ("run", "same")))
    for steps in (1, 2):
        assert train(f"data.root={corpus}", "run=new", f"train.max_steps={steps}")[0] == 0
        assert summary(tmp_path / "new")["clips_excluded"] == 0
