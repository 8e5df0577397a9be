"""Validation is guarded as training is."""

import math

import pytest
import torch

from ampkit import Loss
from ampkit.engine.checkpoint import load_checkpoint
from ampkit.engine.recipe import restore
from ampkit.engine.run_dir import RunDir
from ampkit.engine.validation import evaluate
from tests.engine.toy import Toy, configure, run, training_state
from tests.helpers import assert_same, events, logged


def spoiled(names, base=Toy):
    class Spoiled(base):
        def dataset(self, split):
            items = super().dataset(split)
            for item in items:
                item["id"] = f"{split}-{item['id']}"
                item["x"][0, 0] += math.nan if item["id"] in names else 0
            return items

    return Spoiled


class Distributed(Toy):
    def loss(self, batch):
        x = batch["x"].flatten(0, 1)
        normal = torch.distributions.Normal(self.net(x).float(), 1.0)
        return Loss({"nll": -normal.log_prob(x.sum(1, keepdim=True)).mean()}, len(x))


class Measured(Toy):
    """Only its metric meets the NaN."""

    metric_names = ("size",)

    def loss(self, batch):
        return super().loss(batch | {"x": batch["x"].nan_to_num()})

    def metrics(self, batches):
        return {"size": sum(batch["x"].abs().sum() for batch in batches)}


@pytest.mark.parametrize("base", [Toy, Distributed, Measured])
def test_a_clip_that_fails_is_named_and_scored_as_if_it_were_excluded(tmp_path, caplog, base):
    kind = spoiled({"valid-clip7"}, base)
    usual = ["train.max_steps=4", f"train.monitor={(*base.metric_names, 'loss')[0]}"]
    result = run(tmp_path / "spoiled", *usual, kind=kind)
    assert "Left out of the validation score: valid-clip7 (" in caplog.text
    assert (result["status"], result["valid_left_out"]) == ("finished", ["valid-clip7"])
    clean = run(tmp_path / "clean", *usual, "data.exclude=[valid-clip7]", kind=kind)
    assert (result["valid"], result["best"]) == (clean["valid"], clean["best"])
    tags = events(tmp_path / "spoiled" / "tensorboard").Tags()["tensors"]
    assert "guard/validation/text_summary" in tags
    best = load_checkpoint(RunDir(tmp_path / "spoiled").best)
    assert evaluate(restore(kind, configure(*usual), best), "valid") == clean["valid"] | {
        "clips": 10
    }


def test_weights_that_fail_on_most_clips_get_no_score(tmp_path, caplog):
    kind = spoiled({f"valid-clip{n}" for n in range(4, 10)})
    result = run(tmp_path, "train.max_steps=2", kind=kind)
    assert (result["best"]["step"], math.isnan(result["valid"]["loss"])) == (None, True)
    assert "6 of the 11 clips fail on their own" in caplog.text


def test_failing_on_the_hardest_clip_does_not_make_a_checkpoint_the_best(tmp_path):
    class Dodging(Toy):
        def loss(self, batch):
            if self.training:
                return super().loss(batch)
            hardest = math.nan if self.applied > 2 else 100.0
            sizes = [hardest if name == "clip7" else 1.0 + self.applied for name in batch["id"]]
            return Loss({"error": torch.tensor(sizes).mean()}, len(sizes))

    result = run(tmp_path, "train.max_steps=4", "train.validate_every=2", kind=Dodging)
    scores = logged(tmp_path, "valid/loss")
    assert scores[4] < scores[2]
    assert result["best"] == {"metric": "loss", "value": 2.0, "step": 2}


def test_a_validation_changes_nothing_that_is_trained(tmp_path):
    class Careless(Toy):
        def loss(self, batch):
            self.net[1].running_mean += batch["x"].mean()
            return super().loss(batch)

    kind = spoiled({"valid-clip7"}, Careless)
    for every in (2, 50):
        run(tmp_path / str(every), "train.max_steps=5", f"train.validate_every={every}", kind=kind)
    assert_same(training_state(tmp_path / "2"), training_state(tmp_path / "50"))
