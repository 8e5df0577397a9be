"""Using a trained voice: synthesis, export and fine-tuning."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch

from ampkit.audio.mel import PRESETS, log_mel
from ampkit.cli import export, synthesise
from ampkit.inference import open_run
from tests.helpers import SENTENCES, last_checkpoint, write_speech

pytestmark = pytest.mark.usefixtures("no_previews")


def set_stop(run, logit):
    path = run / "checkpoints" / "best.pt"
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["ema"]["tacotron.stop.2.bias"].fill_(logit)
    torch.save(checkpoint, path)


@pytest.fixture
def say(train_speech, call, speech, tmp_path):
    """Call `ampkit-synth` on a voice that never stops, and whose corpus and cache are gone."""
    train_speech(f"data.root={speech}", "data.cache=cache")
    set_stop(tmp_path / "run", -100.0)
    for folder in (speech, tmp_path / "cache"):
        shutil.rmtree(folder)
    return lambda *arguments: call(synthesise, *arguments, usual=["run=run", "out=x.npy"])


def test_the_sound_and_the_mel_agree_in_length_and_follow_the_seed(say, tmp_path):
    for out, seed in (("a.npy", 1), ("b.npy", 1), ("c.npy", 2), ("new/a.wav", 1)):
        assert say("text=No, she ran?", f"out={out}", f"seed={seed}")[0] == 0
    a, b, c = (np.load(tmp_path / f"{name}.npy") for name in "abc")
    samples, rate = soundfile.read(tmp_path / "new" / "a.wav")
    assert (a.dtype, len(a), rate, len(samples)) == (np.float32, 80, 22_050, 256 * a.shape[1])
    assert -11.6 < a.mean() < -2  # Natural logs, not normalised.
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)


def test_the_cap_follows_the_text_and_a_cut_is_reported(say, tmp_path):
    frames = []
    for text in ("No", "No she ran", "no she ran " * 12):
        status, output = say(f"text={text}")
        assert (status, "did not stop, and was cut off after" in output) == (0, True)
        frames.append(np.load(tmp_path / "x.npy").shape[1])
    assert frames[0] < 0.7 * frames[1] < 0.07 * frames[2]
    set_stop(tmp_path / "run", 100.0)
    assert "cut off" not in say("text=No")[1]
    assert np.load(tmp_path / "x.npy").shape == (80, 6)


def test_a_text_file_gives_one_file_or_one_for_each_line(say, tmp_path):
    (tmp_path / "lines.txt").write_text("No.\r\n\r\nA sun.\r\n", "utf-16")
    for out in ("all.npy", "each/{n}.npy", "folder"):
        assert say("text_file=lines.txt", f"out={out}")[0] == 0
    say("text=A sun.")
    joined, first, second = (
        np.load(tmp_path / f"{x}.npy") for x in ("all", "each/0001", "each/0002")
    )
    assert np.array_equal(second, np.load(tmp_path / "x.npy"))
    assert np.array_equal(joined[:, : first.shape[1]], first)
    assert np.array_equal(joined[:, -second.shape[1] :], second)
    assert sorted(x.name for x in (tmp_path / "folder").iterdir()) == ["0001.wav", "0002.wav"]


def test_mistakes_are_explained_and_nothing_is_written(say, tmp_path):
    (tmp_path / "lines.txt").write_text("No.\nA zoo.\nSun\n...\n")
    cases = {
        ("text_file=lines.txt",): ["lines.txt:2: has `z`", "lines.txt:4: has nothing to say"],
        ("text=lines.txt",): ["set text_file=lines.txt"],
        ("text=",): ["nothing to say"],
        (): ["Give either text"],
        ("text=No", "out=x.mp3"): ["must end in .wav"],
        ("text=No", "seed=-1"): ["seed must be from 0"],
        ("text=No", "speaker=ann"): ["Did you mean anna?"],
        ("txt=No",): ["Did you mean text?"],
    }
    for arguments, messages in cases.items():
        status, output = say(*arguments)
        assert (status, [x for x in messages if x not in output]) == (2, [])
    assert not list(tmp_path.glob("x.*"))


def test_each_speaker_has_a_voice_and_one_must_be_named(train_speech, call, tmp_path):
    for name, pitch in (("anna", 220), ("ben", 100)):
        write_speech(tmp_path / "both" / name, SENTENCES, pitch=pitch)
    train_speech("data.root=both")
    held = last_checkpoint(tmp_path / "run")["prepared"]["held_out"]
    assert [held[f"anna/{x}"] for x in SENTENCES] == [held[f"ben/{x}"] for x in SENTENCES]
    status, output = call(synthesise, "run=run", "text=No", "out=x.npy")
    assert (status, "Choose from anna, ben" in output) == (2, True)
    for name in ("anna", "ben"):
        call(synthesise, "run=run", "text=No", f"speaker={name}", f"out={name}.npy")
    assert not np.array_equal(np.load(tmp_path / "anna.npy"), np.load(tmp_path / "ben.npy"))


@pytest.mark.parametrize("name", ["hifigan", "vocos"])
def test_exported_mels_match_their_audio(train_speech, call, tmp_path, name):
    train_speech(f"features.mel={name}")
    assert call(export, "run=run", "format=mels", "out=out")[0] == 0
    out, preset, recipe = tmp_path / "out", PRESETS[name], open_run({"run": "run", "device": "cpu"})
    lines = [(out / f"{x}.txt").read_text().splitlines() for x in ("training", "validation")]
    assert dict(line.split("|") for line in lines[0] + lines[1]) == SENTENCES
    assert json.loads((out / "mels.json").read_text())["sample_rate"] == preset.sample_rate
    clips = recipe.eval().dataset("all")
    for item in map(clips.__getitem__, range(len(clips))):
        samples, rate = soundfile.read(out / "wavs" / f"{item['id']}.wav")
        mel = np.load(out / "mels" / f"{item['id']}.npy")
        assert (rate, len(samples)) == (preset.sample_rate, 256 * (mel.shape[1] - preset.centred))
        np.testing.assert_allclose(np.exp(log_mel(samples, preset)), item["mel"].exp(), atol=5e-3)
        forced = (
            recipe.voice.teacher_force(recipe.collate([item]))
            .postnet[0, : len(item["mel"])]
            .detach()
        )
        np.testing.assert_allclose(mel.T, forced, atol=1e-4)


def test_an_export_overwrites_only_an_earlier_one(train_speech, call, speech):
    train_speech()
    status, output = call(export, "run=run", "format=mels", f"out={speech}")
    assert (status, "is not an earlier export" in output) == (2, True)
    assert [call(export, "run=run", "format=mels", "out=out")[0] for _ in range(2)] == [0, 0]
    assert "Did you mean mels?" in call(export, "run=run", "format=mel", "out=out")[1]


def test_each_recipe_refuses_what_is_for_the_other(train, train_speech, call):
    train("train.max_steps=1")
    train_speech("run=speech")
    assert "recipe mdn_svs" in call(synthesise, "run=run", "text=No", "out=x.wav")[1]
    assert "recipe mdn_svs" in call(export, "run=run", "format=mels", "out=out")[1]
    assert "recipe tacotron2" in call(synthesise, "run=speech", "score=x.ust", "out=x.wav")[1]
    assert "has recipe=mdn_svs" in train_speech("run=child", "init_from=run")[1]


def test_fine_tuning_maps_by_name_inherits_and_lists_the_rest(train_speech, tmp_path, cache):
    for corpus, speakers in (("old", ("ben", "cy")), ("new", ("anna", "ben"))):
        for speaker in speakers:
            texts = SENTENCES if corpus == "old" else {"a": "Ab sun", "b": "A bus", "c": "Sub"}
            write_speech(tmp_path / corpus / speaker, texts, pitch=100 + 30 * len(speaker))
    schedule = ["model.r=6,4", "model.r_every=1", "train.max_steps=2"]
    train_speech("data.root=old", "features.mel=vocos", *schedule)
    arguments = ["init_from=run", "data.root=new", f"data.cache={cache}", "run=child", "device=cpu"]
    arguments += ["optimizer.lr=1e-12", "model.prosody_size=2", "model.ddc=false"]
    status, output = train_speech(*arguments, "train.max_steps=1", bare=True)
    old, new = last_checkpoint(tmp_path / "run"), last_checkpoint(tmp_path / "child")
    assert (status, new["config"]["features"]["mel"], new["config"]["model"]["r"]) == (
        0,
        "vocos",
        [4],
    )
    assert new["prepared"]["mel"] == old["prepared"]["mel"]
    for table, names in (("symbols", "as?"), ("speakers", ["ben"])):
        rows = [
            x["ema"][f"tacotron.encoder.{table}.weight"][
                [x["prepared"][table].index(n) for n in names]
            ]
            for x in (old, new)
        ]
        torch.testing.assert_close(*rows)
    for name in ("decoder.projection.weight", "decoder.lstm.weight_hh_l0", "stop.0.weight"):
        torch.testing.assert_close(
            new["ema"][f"tacotron.{name}"], old["ema"][f"tacotron.{name}"][:400]
        )
    for note in ("new symbols: `b`.", "new speakers: anna.", "lacks: cy.", "prosody.", "coarse."):
        assert note in output
    shutil.rmtree(tmp_path / "run")
    assert "Resuming from step 1" in train_speech(*arguments, "train.max_steps=2", bare=True)[1]


def test_fine_tuning_refuses_another_size_or_mel(train_speech):
    train_speech()
    for argument in ("size=base", "features.mel=vocos", "recipe=mdn_svs"):
        status, output = train_speech("init_from=run", "run=child", argument)
        assert (status, f"{argument}: the voice in init_from" in output) == (2, True)


@pytest.mark.parametrize(("text", "phonemes"), [("She had the rose.", True), ("Die Rose.", False)])
def test_fine_tuning_keeps_the_default_phonemes_only_for_english(
    train_speech, no_previews, tmp_path, monkeypatch, text, phonemes
):
    with monkeypatch.context() as patch:
        patch.setattr("ampkit.speech.corpus.clips.suits_phonemes", lambda _: True)
        train_speech("run=parent")
    corpus = write_speech(tmp_path / "new", {"a": text, "b": f"{text} So."})
    assert train_speech("init_from=parent", f"data.root={corpus}")[0] == 0
    assert last_checkpoint(tmp_path / "run")["prepared"]["text_rules"]["phonemes"] == phonemes
