"""The saved model is the one that was trained, and it was trained as asked."""

import math
import shutil

import numpy as np
import pytest
import soundfile
import torch
from torch import nn

from ampkit import Loss
from ampkit.cli import train as command
from ampkit.data.dataset import SizedDataset
from ampkit.engine.checkpoint import load_checkpoint
from ampkit.engine.recipe import restore
from ampkit.engine.run_dir import RunDir
from ampkit.engine.validation import evaluate
from tests.engine.toy import Toy, configure, run, training_state
from tests.helpers import PRECISIONS, assert_same, last_checkpoint, logged, summary


def test_tied_weights_score_as_they_did_when_best_was_chosen(tmp_path):
    class Tied(Toy):
        def __init__(self, config, prepared):
            super().__init__(config, prepared)
            self.net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1))
            self.net[1].weight = self.net[0].weight

    result = run(tmp_path, "train.max_steps=20", "optimizer.lr=0.03", kind=Tied)
    best = load_checkpoint(RunDir(tmp_path).best)
    assert not torch.equal(best["ema"]["net.0.weight"], best["model"]["net.0.weight"])
    assert evaluate(restore(Tied, configure(), best), "valid")["loss"] == result["best"]["value"]


class Thawing(Toy):
    def __init__(self, config, prepared):
        super().__init__(config, prepared)
        self.net[0].requires_grad_(False)

    def set_step(self, applied):
        super().set_step(applied)
        self.net[0].requires_grad_(applied >= 3)


def test_a_layer_that_is_released_later_trains_from_then_on(tmp_path):
    weights = []
    for steps in (1, 3, 4, 6):
        run(tmp_path / "parts", f"train.max_steps={steps}", kind=Thawing)
        weights.append(last_checkpoint(tmp_path / "parts")["model"]["net.0.weight"])
    assert [torch.equal(weights[0], x) for x in weights] == [True, True, False, False]
    run(tmp_path / "whole", "train.max_steps=6", kind=Thawing)
    assert_same(training_state(tmp_path / "whole"), training_state(tmp_path / "parts"))


def test_a_format_1_optimizer_that_left_out_frozen_layers_keeps_its_moments(tmp_path):
    run(tmp_path / "old", "train.max_steps=2", kind=Thawing)
    stored = last_checkpoint(tmp_path / "old")
    main = stored["optimizers"]["main"]
    main["state"] = dict(enumerate(main["state"].values()))
    del main["parameter_names"], stored["corpus"]
    torch.save(stored | {"format_version": 1}, RunDir(tmp_path / "old").last)
    for name in ("old", "whole"):
        run(tmp_path / name, "train.max_steps=6", kind=Thawing)
    assert_same(training_state(tmp_path / "old"), training_state(tmp_path / "whole"))


def test_a_codebook_survives_an_overflow_and_is_averaged(tmp_path):
    class Quantising(Toy):
        def __init__(self, config, prepared):
            super().__init__(config, prepared)
            self.codebook = nn.Embedding(2, 8).requires_grad_(False)

        def tamper(self, x):
            gain = 2.0**24 if self.applied == 2 else 1.0
            mean = (self.net[0](x) * gain / gain).detach().float().mean()
            self.codebook.weight.data = 0.5 * self.codebook.weight.data + 10 + mean
            return x

    result = run(tmp_path, "precision=fp16", "train.max_steps=12", kind=Quantising)
    assert (result["steps_applied"], result["steps_retried"] >= 1) == (12, True)
    for weights in map(last_checkpoint(tmp_path).get, ("model", "ema")):
        assert weights["codebook.weight"].sub(20).abs().max() < 2


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("optimizer", ["adamw", "radam", "sgd"])
def test_sparse_embeddings_and_complex_parameters_train_and_resume(tmp_path, precision, optimizer):
    class Exotic(Toy):
        def __init__(self, config, prepared):
            super().__init__(config, prepared)
            self.table = nn.Embedding(20, 1, sparse=True)
            self.spin = nn.Parameter(torch.ones(2, dtype=torch.complex64))

        def loss(self, batch):
            loss = super().loss(batch)
            rows = self.table(batch["x_lengths"]).square().mean()
            terms = {"rows": rows, "spin": (self.spin - 1j).abs().square().mean()}
            return Loss({**loss.terms, **terms}, loss.frames)

    usual = [f"precision={precision}", f"optimizer={optimizer}"]
    first = run(tmp_path, *usual, "train.max_steps=2", kind=Exotic)["valid"]
    result = run(tmp_path, *usual, "train.max_steps=12", kind=Exotic)
    assert result["steps_applied"] == 12
    assert [result["valid"][name] < first[name] for name in ("rows", "spin")] == [True, True]


@pytest.mark.slow
def test_max_steps_past_the_schedules_end_stretches_it_and_a_lower_one_does_not(train, tmp_path):
    def rates(run, *keys):
        output = train(f"run={run}", "scheduler.warmup=0", "train.log_every=1", *keys)[1]
        return logged(tmp_path / run, "train/learning_rate"), "is stretched from 4 steps" in output

    planned, said = rates("planned", "scheduler.steps=8", "train.max_steps=8")
    assert not said
    assert rates("new", "scheduler.steps=4", "train.max_steps=8") == (planned, True)
    short, said = rates("resumed", "scheduler.steps=4", "train.max_steps=3")
    assert (short[3], said) == (planned[5], False)
    longer, said = rates("resumed", "train.max_steps=8")
    assert ([longer[n] == planned[n] for n in range(4, 9)], said) == ([True] * 5, True)
    assert last_checkpoint(tmp_path / "resumed")["config"]["scheduler"]["steps"] == 8


def test_a_quarantined_clip_returns_once_its_content_changes(tmp_path, caplog):
    broken = {"clip7", "clip9"}

    class Mendable(Toy):
        def dataset(self, split):
            items = super().dataset(split)
            for item in items:
                item["x"][0, 0] += math.nan if split == "train" and item["id"] in broken else 0
            return items

    def quarantined(steps):
        usual = [f"train.max_steps={steps}", "guard.quarantine=0.2"]
        return sorted(run(tmp_path, *usual, kind=Mendable)["quarantined"])

    assert quarantined(24) == quarantined(25) == ["clip7", "clip9"]
    broken.remove("clip7")
    assert quarantined(26) == ["clip9"]


@pytest.mark.usefixtures("no_previews")
@pytest.mark.parametrize("listed", [[], ["data.valid=b_take2"]])
def test_copies_of_a_speech_clip_stay_on_one_side(train_speech, speech, tmp_path, listed):
    rows = (speech / "metadata.csv").read_text().splitlines()
    for row in rows[:]:
        name, text = row.split("|")
        soundfile.write(
            speech / f"wavs/{name}_take2.flac", *soundfile.read(speech / f"wavs/{name}.wav")
        )
        rows.append(f"{name}_take2|{text}")
    (speech / "metadata.csv").write_text("\n".join(rows))
    assert "a = a_take2, b = b_take2" in train_speech(f"data.root={speech}", *listed)[1]
    held_out = last_checkpoint(tmp_path / "run")["prepared"]["held_out"]
    assert [held_out[x] for x in "abcde"] == [held_out[f"{x}_take2"] for x in "abcde"]
    assert summary(tmp_path / "run")["clips_valid"] == 2


@pytest.mark.usefixtures("no_previews")
def test_copies_of_songs_that_are_added_later_join_their_originals(train, corpus, tmp_path):
    train(f"data.root={corpus}", "train.max_steps=1")
    for path in list(corpus.iterdir()):
        shutil.copy(path, path.with_stem(f"0{path.stem}"))
    output = train(f"data.root={corpus}", "train.max_steps=2")[1]
    result = summary(tmp_path / "run")
    assert (result["clips_train"], result["clips_valid"]) == (4, 2)
    assert ("a = 0a" in output, "was trained on" in output) == (True, False)


def test_a_users_dataset_does_not_train_on_a_copy_of_a_validation_clip(tmp_path, caplog):
    drawn = set()

    class Leaky(Toy):
        def dataset(self, split):
            items = super().dataset("train")
            return items if split == "train" else [items[0] | {"id": "clip4_take2"}]

        def loss(self, batch):
            drawn.update(batch["id"])
            return super().loss(batch)

    assert run(tmp_path, "train.max_steps=12", kind=Leaky)["clips_train"] == 10
    assert (len(drawn), "clip4" in drawn, "clip4 = clip4_take2" in caplog.text) == (11, False, True)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"speaker": torch.tensor(n % 2)},
        lambda n: {"style": torch.ones(16), "path": f"{n}.wav"},
        lambda n: {"style": torch.ones(16), "more": {"mel": torch.full([3], n)}},
    ],
)
def test_items_that_only_share_a_label_are_no_copies(make):
    train, valid = (SizedDataset.of([{"id": n, **make(n)} for n in x]) for x in (range(6), [6]))
    assert len(train.without_copies_of(valid)) == 6


@pytest.mark.usefixtures("no_previews")
@pytest.mark.parametrize("trainer", ["train", "train_speech"])
def test_a_cache_entry_that_is_damaged_but_keeps_its_size_is_computed_again(
    request, tmp_path, trainer
):
    train = request.getfixturevalue(trainer)
    train("run=calm", "data.cache=own", "train.max_steps=2")
    whole = {path: path.read_bytes() for path in (tmp_path / "own").glob("*/*.*")}
    arrays = sorted(path for path in whole if path.suffix == ".npy")
    np.save(arrays[0], np.load(arrays[0])[::-1])
    for path in {arrays[1].with_suffix(".json"), *(tmp_path / "own").glob("contexts*/*")}:
        head, mark, record = whole[path].partition(b'"record"')
        path.write_bytes(head + mark + record.replace(b"1", b"2"))
    assert [path.stat().st_size for path in whole] == [len(raw) for raw in whole.values()]
    train("data.cache=own", "train.max_steps=2")
    assert {path: path.read_bytes() for path in whole} == whole
    assert_same(training_state(tmp_path / "calm"), training_state(tmp_path / "run"))


def test_a_second_sweep_into_one_folder_goes_on_only_with_the_same_settings(call, tmp_path):
    def sweep(*keys):
        usual = ["recipe=minimal", "device=cpu", "run=sweep", "seed=0,1", "scheduler.steps=1"]
        return call(command, *usual, *keys, "--multirun")

    def stored():
        return [path.read_bytes() for path in sorted(tmp_path.glob("sweep/*/checkpoints/last.pt"))]

    assert sweep("train.max_steps=2", "optimizer.lr=0.01")[0] == 0
    before = stored()
    for keys in (["optimizer.lr=0.02"], []):
        status, output = sweep("train.max_steps=2", *keys)
        assert (status, "which had optimizer.lr=0.01" in output, stored()) == (2, True, before)
    assert sweep("train.max_steps=3", "optimizer.lr=0.01")[0] == 0
    assert [summary(x)["steps_applied"] for x in tmp_path.glob("sweep/*/")] == [3, 3]
