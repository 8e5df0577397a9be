"""The recipe from raw recordings, through the command."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

from ampkit.cli import evaluate
from ampkit.cli.hydra_app import compose
from ampkit.engine.registry import typed
from ampkit.recipes.mdn_svs.evaluation import Prediction, score
from ampkit.recipes.mdn_svs.recipe import SingingRecipe
from ampkit.report.tensorboard import SOUND
from ampkit.singing import prepare
from ampkit.singing.corpus.demo import SAMPLE_RATE, write_song
from tests.helpers import PRECISIONS, TINY, assert_same, events, last_checkpoint, logged, summary


def build_recipe(root, cache, *overrides):
    config = typed(compose(["recipe=mdn_svs", *TINY, *overrides]))
    config = replace(config, data=replace(config.data, root=str(root), cache=str(cache)))
    return SingingRecipe(config, SingingRecipe.prepare(config))


@pytest.mark.usefixtures("no_previews")
def test_a_new_a_resumed_and_a_fine_tuned_run_each_read_the_corpus_once(train, monkeypatch):
    reads, read = [], prepare.open_recordings
    monkeypatch.setattr(prepare, "open_recordings", lambda *x: reads.append(x) or read(*x))
    runs = [
        ["train.max_steps=1"],
        ["train.max_steps=2"],
        ["train.max_steps=1", "init_from=run", "run=child"],
    ]
    for count, arguments in enumerate(runs, start=1):
        assert (train(*arguments)[0], len(reads)) == (0, count)
    assert {settings.analysis for settings, *_ in reads} == {"quick"}


def test_a_run_leaves_curves_pictures_sound_and_scores(train, tmp_path, capsys):
    status, output = train("train.max_steps=10")
    run = tmp_path / "run"
    assert status == 0
    assert "ampkit-train run=run" in output
    assert "tensorboard --logdir run" in output
    tags = events(run / "tensorboard").Tags()
    assert set(tags["scalars"]) >= {
        *("train/nll", "train/mean_error", "train/voicing", "train/learning_rate"),
        *("train/grad_norm", "train/frames_per_second", "valid/mcd_db"),
        *("guard/loss_scale", "guard/steps_skipped", "guard/steps_retried"),
    }
    assert sorted(tags["images"]) == [f"{SOUND}/f0", f"{SOUND}/spectrogram"]
    assert sorted(tags["audio"]) == [f"{SOUND}/predicted", f"{SOUND}/recording"]
    wave, rate = soundfile.read(run / "samples" / "predicted.wav")
    assert (rate, len(wave) > rate, wave.std() > 1e-3) == (SAMPLE_RATE, True, True)
    counts = [summary(run)[f"clips_{kind}"] for kind in ("train", "valid", "excluded")]
    assert counts == [2, 1, 0]

    assert evaluate.main(["run=run", "device=cpu", "out=out/scores.json"]) == 0
    scores = json.loads((tmp_path / "out" / "scores.json").read_text())
    assert scores == pytest.approx(summary(run)["valid"] | {"clips": 1})
    assert json.loads(capsys.readouterr().out) == scores
    root = last_checkpoint(run)["config"]["data"]["root"]
    assert evaluate.main(["run=run", "checkpoint=last", f"data.root={root}"]) == 0
    assert json.loads(capsys.readouterr().out)["clips"] == 3


@pytest.mark.usefixtures("no_previews")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_one_clip_alone_trains(train, tmp_path, device, precision):
    options = [f"precision={precision}", f"device={device}", "scheduler.warmup=0"]
    status, output = train("data.exclude=b,c", "train.max_steps=40", *options)
    losses = list(logged(tmp_path / "run", "train/loss").values())
    assert status == 0
    assert "validates itself" in output
    assert losses[-1] < 0.7 * losses[0]
    assert summary(tmp_path / "run")["steps_skipped"] == 0


@pytest.mark.usefixtures("no_previews")
@pytest.mark.slow
def test_a_resume_needs_only_the_run_and_spawned_loaders_change_nothing(train, tmp_path):
    train("run=whole", "train.max_steps=6", "precision=fp16")
    train("run=halves", "train.max_steps=3", "precision=fp16")
    assert train("run=halves", "train.max_steps=6", "data.workers=1", bare=True)[0] == 0
    whole, halves = (last_checkpoint(tmp_path / name) for name in ("whole", "halves"))
    for key in ("steps_attempted", "model", "ema", "optimizers", "guard"):
        assert_same(whole[key], halves[key])


@pytest.mark.usefixtures("no_previews")
def test_the_plain_path_follows_the_same_curve(train, tmp_path):
    for name in ("none", "plain"):
        train(f"run={name}", f"debug={name}", "train.max_steps=10", "train.log_every=1")
    fast, plain = (logged(tmp_path / name, "train/loss") for name in ("none", "plain"))
    assert fast != plain
    assert fast == pytest.approx(plain, rel=1e-4)


@pytest.mark.usefixtures("no_previews")
def test_islands_hold_on_the_fast_path(train, monkeypatch):
    dtypes, stock = [], SingingRecipe.loss

    def watched(recipe, batch):
        blocks = recipe.acoustic.blocks
        hooks = [
            b.register_forward_hook(lambda *args: dtypes.append(args[2].dtype)) for b in blocks
        ]
        try:
            return stock(recipe, batch)
        finally:
            for hook in hooks:
                hook.remove()

    monkeypatch.setattr(SingingRecipe, "loss", watched)
    train("precision=bf16", "guard.islands=[acoustic.blocks.0]", "train.max_steps=1")
    assert dtypes[:2] == [torch.float32, torch.bfloat16]


@pytest.mark.slow
def test_a_five_minute_song_is_split_at_rests_within_the_budget(corpus, cache):
    write_song(corpus / "long", seed=9, phrases=75)
    recipe = build_recipe(corpus, cache, "data.batch_frames=1000")
    clips = recipe.dataset("all")
    phrases = [phrase for phrase in clips.items.phrases if phrase.song == "long"]
    assert (len(clips.recordings), len(phrases)) == (4, 75)
    assert max(clips.lengths) <= 1000
    sung = sum(phrase.labels.in_note(phrase.frames).sum() for phrase in phrases)
    assert sung == phrases[0].labels.in_note(range(60_000)).sum()
    assert {x for p in phrases for x in p.labels.phonemes(p.frames)[[0, -1]]} == {"pau"}


def test_a_phrase_with_no_rest_is_divided(songs, cache):
    whole, divided = (
        build_recipe(songs, cache, f"data.batch_frames={n}").dataset("all") for n in (3200, 200)
    )
    assert max(divided.lengths) <= 200 < max(whole.lengths)
    assert sum(divided.lengths) == sum(whole.lengths)


def test_items_are_kept_only_up_to_a_limit(songs, cache, monkeypatch):
    monkeypatch.setattr("ampkit.singing.dataset._KEPT_BYTES", 200_000)
    clips = build_recipe(songs, cache).dataset("all")
    first, second = ([clips[index] for index in range(len(clips))] for _ in range(2))
    kept = [a for a, b in zip(first, second, strict=True) if a is b]
    assert 0 < sum(x["inputs"].nbytes + x["targets"].nbytes for x in kept) <= 200_000
    assert len(kept) < len(clips)
    assert_same([x["targets"] for x in first], [x["targets"] for x in second])


def test_silent_rests_and_excluded_songs_leave_the_statistics_alone(corpus, cache):
    clean = build_recipe(corpus, cache, "data.valid=[c]").prepared["outputs"]
    wave, rate = soundfile.read(corpus / "a.wav")
    wave[: rate // 8] = 0
    soundfile.write(corpus / "a.wav", wave, rate)
    write_song(corpus / "mute", seed=5, phrases=1)
    soundfile.write(corpus / "mute.wav", 0 * wave, rate)
    flawed = build_recipe(corpus, cache, "data.valid=[c]").prepared["outputs"]
    assert np.abs(np.subtract(flawed["mean"], clean["mean"]) / clean["std"]).max() < 0.05
    assert flawed["std"] == pytest.approx(clean["std"], rel=0.05)


def test_metrics_have_their_units_and_see_only_notes(songs, cache):
    recipe = build_recipe(songs, cache)
    phrase, layout = recipe.dataset("valid").items.phrases[0], recipe.voice.spec.layout
    real, in_note = phrase.streams(), phrase.labels.in_note(phrase.frames)
    outputs = phrase.outputs(real, layout)
    outputs[:, :3] += [9.0, 0.3, 0.4]
    outputs[:, 60] += math.log(2) / 12
    outputs[~in_note] = 99.0
    sung = layout.decode(outputs, phrase.labels.written_log_f0(phrase.frames))
    classes = recipe.voice.spec.repertoire.classes
    scores = score([Prediction(phrase, sung, real, sung)], {}, np.zeros(60), classes)
    expected = {
        "mcd_db": 0.5 * 6.14185,
        "mcd_heaviest_db": 0,
        "sung_mcd_db": 0.5 * 6.14185,
        "sung_f0_cents": 100,
        "vuv_error": 0,
        "f0_median_cents": 100,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("no_previews")
def test_a_users_questions_are_stored_and_their_gaps_named(train, tmp_path):
    hed = tmp_path / "my questions.hed"
    hed.write_bytes('# 質問ファイル\nQS "rest" {*-pau+*}\nCQS "e1" {/E:(\\NOTE)]}'.encode("cp932"))
    assert (
        "No question asks about phoneme `o`"
        in train(f"features.questions={hed}", "train.max_steps=1")[1]
    )
    hed.unlink()
    assert train("run=run", "train.max_steps=2", bare=True)[0] == 0
    assert last_checkpoint(tmp_path / "run")["model"]["acoustic.first.weight_v"].shape[1] == 2 + 4
