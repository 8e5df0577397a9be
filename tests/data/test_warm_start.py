"""With a warm cache no recipe opens its corpus, and each still follows every change to it."""

import os
import shutil

import numpy as np
import pytest
import soundfile

from ampkit.audio import io
from ampkit.audio.levels import measure_levels, read_with_levels
from ampkit.cli import train as train_command
from ampkit.cli.hydra_app import compose
from ampkit.engine.registry import typed
from ampkit.errors import BadFile
from ampkit.inference import open_voice
from ampkit.recipes.vocoder.dataset import load_tracks
from ampkit.recipes.vocoder.inputs import inputs_for
from ampkit.recipes.vocoder.sources import VoiceSource
from ampkit.singing.corpus import recorded
from ampkit.singing.prepare import load_source
from tests.data.opened import opened
from tests.helpers import PINNED, SENTENCES, TINY, TINY_SPEECH, TINY_VOCODER, last_checkpoint
from tests.mdn_svs.nnsvs_folders import write_prepared
from tests.speech.corpora import json_lines, put
from tests.speech.test_corpus import read

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has every file hashed")

KEYS = {"tacotron2": TINY_SPEECH, "mdn_svs": TINY, "vocoder": TINY_VOCODER}
LAYOUTS = {
    "ljspeech": {"metadata.csv": "a|The sun.\nb|A rose.\n"},
    "jsonl": {
        "manifest.jsonl": json_lines(
            {"audio_filepath": "wavs/a.wav", "text": "The sun."},
            {"audio_filepath": "wavs/b.wav", "text": "A rose."},
        )
    },
    "kaldi": {"wav.scp": "a wavs/a.wav\nb wavs/b.wav\n", "text": "a The sun.\nb A rose.\n"},
    "text_files": {"wavs/a.txt": "The sun.", "wavs/b.txt": "A rose."},
}


@pytest.mark.parametrize("recipe", KEYS)
def test_a_resume_and_a_new_run_open_no_file_of_the_corpus(
    recipe, call, cache, tmp_path, request, monkeypatch
):
    root = request.getfixturevalue("corpus" if recipe == "mdn_svs" else "speech")
    if recipe != "mdn_svs":  # Only its preview plays the recording itself.
        monkeypatch.setattr(f"ampkit.recipes.{recipe}.recipe.preview", lambda *_, **__: None)
    usual = [f"recipe={recipe}", f"data.root={root}", f"data.cache={cache}", *KEYS[recipe], *PINNED]
    status, cold = call(train_command, "train.max_steps=1", usual=usual)
    assert status == 0
    with opened(root) as names:
        assert call(train_command, "run=run", "train.max_steps=2")[0] == 0
        status, warm = call(train_command, "train.max_steps=1", "run=new", usual=usual)
    assert (status, names, "preview failed" in warm) == (0, set(), False)
    assert warm.partition("To resume")[0] == cold.partition("To resume")[0]
    old, new = (last_checkpoint(tmp_path / run) for run in ("run", "new"))
    assert (old["prepared"], old["corpus"]) == (new["prepared"], new["corpus"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_speech_follows_its_texts_and_its_audio(layout, speech):
    (speech / "metadata.csv").unlink()
    first = read(put(speech, LAYOUTS[layout]))
    with opened(speech, first.clips["a"].folder) as names:
        assert read(speech) == first
    assert not names
    put(speech, {name: text.replace("sun", "son") for name, text in LAYOUTS[layout].items()})
    shutil.copyfile(speech / "wavs" / "c.wav", speech / "wavs" / "b.wav")
    with opened(speech) as names:
        again = read(speech).clips
    assert {name for name in names if name.endswith(".wav")} == {"b.wav"}
    assert again["a"].utterance.text == "The son."
    assert again["b"].digest != first.clips["b"].digest


def test_flawed_audio_is_opened_again_only_once_it_has_changed(speech):
    wavs = speech / "wavs"
    soundfile.write(wavs / "a.wav", np.zeros(16_000), 16_000)
    (wavs / "b.wav").write_bytes(b"RIFF, but no more")
    (wavs / "c.wav").rename(speech.with_name("c.wav"))
    excluded = read(speech).excluded
    with opened(wavs) as names:
        assert read(speech, ["e"]).excluded.items() > excluded.items()
    assert (sorted(excluded), names) == ([*"abc"], set())
    for name in "abc":
        shutil.copyfile(speech.with_name("c.wav"), wavs / f"{name}.wav")
    assert read(speech).clips.keys() == SENTENCES.keys()


def test_audio_that_a_drive_once_failed_to_read_is_tried_again(speech, monkeypatch):
    decode = soundfile.SoundFile.read

    def fail_on_b(sound, *args, **options):
        if os.fsdecode(sound.name).endswith("b.wav"):
            raise soundfile.LibsndfileError(2)
        return decode(sound, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(soundfile.SoundFile, "read", fail_on_b)
        assert "cannot be read (a system error)" in str(read(speech).excluded["b"])
    assert read(speech).clips.keys() == SENTENCES.keys()


@pytest.mark.parametrize("kind", ["speech", "songs"])
def test_no_recording_is_lost_if_the_cache_is_cleared_during_the_analysis(
    kind, speech, corpus, tmp_path, monkeypatch
):
    def names():
        return list(read(speech).clips) if kind == "speech" else songs_of(corpus, tmp_path).names

    def clearing(jobs, workers):
        for k, (name, job) in enumerate(jobs.items()):
            if k == 1:
                (first,) = tmp_path.rglob("*.npy")
                shutil.rmtree(first.parent)
            yield name, job()

    with monkeypatch.context() as patch:
        patch.setattr("ampkit.speech.corpus.loading.run_jobs", clearing)
        patch.setattr("ampkit.singing.corpus.songs.run_jobs", clearing)
        with pytest.raises(BadFile, match="is gone from the cache"):
            names()
    assert names() == (list(SENTENCES) if kind == "speech" else [*"abc"])


@pytest.mark.parametrize("recipe", ["tacotron2", "mdn_svs"])
def test_a_vocoders_pieces_follow_a_corrected_text_or_label(recipe, call, cache, tmp_path, request):
    root = request.getfixturevalue("corpus" if recipe == "mdn_svs" else "speech")
    usual = [f"recipe={recipe}", f"data.root={root}", f"data.cache={cache}", *KEYS[recipe], *PINNED]
    assert call(train_command, "train.max_steps=1", usual=usual)[0] == 0

    def predicted_rows(folder):
        source = VoiceSource(open_voice("run", "cpu", None, str(cache)))
        data = typed(compose(["recipe=vocoder", f"data.cache={tmp_path / folder}"])).data
        track = load_tracks(source, "all", inputs_for(source.features), data)[0]
        return np.array(track.read(track.rows)[:, 1])

    before = predicted_rows("warm")
    if recipe == "tacotron2":
        path = root / "metadata.csv"
        path.write_text(path.read_text().replace(SENTENCES["a"], SENTENCES["b"]))
    else:
        rows = [line.split() for line in (root / "a.lab").read_text().splitlines()]
        rows[2][1] = rows[3][0] = str(int(rows[3][0]) - 200_000)
        (root / "a.lab").write_text("".join(" ".join(row) + "\n" for row in rows))
    after = predicted_rows("warm")
    assert not np.array_equal(after, before)
    np.testing.assert_allclose(after, predicted_rows("cold"), atol=1e-4)


def test_a_moved_corpus_and_cache_keep_their_features(speech, tmp_path, monkeypatch):
    before = read(speech).clips
    for name in ("anna", "cache"):
        shutil.copytree(tmp_path / name, tmp_path / "moved" / name)
        shutil.rmtree(tmp_path / name)
    monkeypatch.setattr("ampkit.speech.corpus.clips.log_mel", None)
    after = read(tmp_path / "moved" / "anna").clips
    assert [len(x.mel()) for x in after.values()] == [x.frames for x in before.values()]


def songs_of(root, cache, voice=None):
    config = typed(compose(["recipe=mdn_svs", f"data.root={root}", f"data.cache={cache}"]))
    return load_source(config, voice and voice["sample_rate"], [], {}, voice or {})


def test_songs_follow_their_labels_and_lists_and_no_audio_is_opened(songs, cache, tmp_path):
    data = tmp_path / "data"
    write_prepared(songs, cache, data)
    assert songs_of(data, cache).valid == []
    with opened(data / "acoustic" / "wav") as names:
        put(data, {"list/dev.list": "a\n"})
        assert songs_of(data, cache).valid == ["a"]
        put(data, {"acoustic/label_phone_align/b.lab": "nonsense"})
        assert songs_of(data, cache).names == ["a", "c"]
    assert names == {"b.wav"}  # It is checked once, so that all of the song's flaws are reported.


def test_a_voice_with_other_classes_does_not_get_a_new_runs_reading(corpus, cache, monkeypatch):
    new = songs_of(corpus, cache)
    classes = new.classification.classes.stored()
    voice = {"sample_rate": new.sample_rate, "phonemes": [], "phoneme_classes": classes}
    voice |= {"styles": [], "notes_from_pitch": True, "speakers": {"corpus": {"songs": new.names}}}
    with monkeypatch.context() as patch:
        patch.setattr(recorded, "read_corpus", None)
        assert songs_of(corpus, cache, voice).stored == new.stored
    consonant = new.classification.by_kind()["consonants"][0]
    classes["noises"].append(consonant)
    assert songs_of(corpus, cache, voice).classification.by_kind()["noises"] == [consonant]


@pytest.mark.parametrize(("gains", "passes"), [([1], 1), ([1, 0.5], 1), ([0.5, -0.6], 2)])
def test_a_file_is_decoded_once_unless_its_channels_cancel(tmp_path, monkeypatch, gains, passes):
    path, decoded, decode = tmp_path / "x.wav", [], soundfile.SoundFile.read
    soundfile.write(path, np.outer(np.sin(np.arange(9000) / 9), gains), 8000)
    samples, levels = io.read_audio(path, 8000), measure_levels(path)
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda x, n, **y: decoded.append(n) or decode(x, n, **y)
    )
    together = read_with_levels(path, 8000)
    assert (together[0].tolist(), together[1]) == (samples.tolist(), levels)
    assert sum(decoded) == passes * 9000
