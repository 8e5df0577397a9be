"""What a recipe for someone's real model needs: a GAN's turns, optimizers, batches and limits."""

import functools
import math
import random
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn

from ampkit import Loss, Recipe, UsageError
from ampkit.cli import audit, replay, train
from tests.engine.toy import training_state
from tests.guard.foreign import Aligner, Flow
from tests.guard.gan import critic_loss, generator_loss, make_gan
from tests.helpers import PINNED, assert_same, last_checkpoint, logged, summary


class Waves:
    """Twelve waveforms, each cropped and scaled at random by a different library."""

    drawn: ClassVar = []

    def __len__(self):
        return 12

    def __getitem__(self, index):
        start, gain = random.randrange(100), np.random.rand() + torch.rand(())
        self.drawn.append((index, start, float(gain)))
        return {"id": index, "wave": torch.arange(start, start + 4096.0).sin() * gain}


class Base(Recipe):
    defaults: ClassVar = {"scheduler.warmup": 0, "train.log_every": 1}

    def __init__(self, config, prepared):
        super().__init__(config, prepared)
        self.net = nn.Linear(4, 4)

    def dataset(self, split):
        return Waves()

    def set_step(self, applied):
        self.step = applied

    def loss(self, batch):
        x = batch["wave"].view(-1, 4)[:32] * random.random()
        return Loss({"error": (self.net(x).float() - 1).square().mean()}, len(batch["id"]))


class Gan(Base):
    gains: ClassVar = {}

    def __init__(self, config, prepared):
        Recipe.__init__(self, config, prepared)
        self.generator, self.critic = make_gan().values()
        type(self).slices = self.generator.slices

    def objectives(self):
        return {"critic": self.critic}

    def turns(self):
        return {"critic": self.critic_loss}

    def shared_forward(self, batch):
        real = batch["wave"].view(-1, 4)[:32]
        return {"real": real, "fake": self.generator(real * self.gains.get(self.step, 1))}

    def critic_loss(self, batch):
        return Loss({"scores": critic_loss(self.critic, batch["real"], batch["fake"])}, 1)

    def loss(self, batch):
        return Loss({"fooling": 45 * generator_loss(self.critic, batch["fake"])}, 1)


@pytest.fixture
def run(call, monkeypatch, tmp_path):
    """Run a command on a recipe class of this file's."""

    def start(kind, *arguments, command=train, status=0):
        (tmp_path / "chosen.py").write_text("")
        monkeypatch.setattr("ampkit.engine.registry._import", lambda _: Module(kind))
        usual = (
            [*PINNED, "recipe=chosen.py:Chosen"]
            if command is train
            else ["recipe=chosen.py:Chosen"]
        )
        ended, output = call(command, *arguments, usual=usual)
        assert ended == status, output
        return output

    return start


class Module:
    def __init__(self, kind):
        self.Chosen = kind


def steps_of(path, objective):
    return int(last_checkpoint(path)["optimizers"][objective]["state"][0]["step"])


def variant(base, **members):
    return type("Variant", (base,), members)


def test_a_gan_runs_its_generator_once_skips_nothing_and_validates_both_sides(run, tmp_path):
    counts = []

    def set_step(self, applied):
        self.step = applied
        counts.append(len(self.generator.slices))

    run(variant(Gan, set_step=set_step), "precision=fp16", "train.max_steps=30")
    result = summary(tmp_path / "run")
    assert (result["steps_skipped"], result["overflows"]["main"] > 2) == (0, True)
    retries = sum(result["overflows"].values())
    assert 30 + retries in counts
    assert {"loss", "fooling", "critic_loss", "critic_scores"} == result["valid"].keys()
    assert result["valid"]["loss"] == result["valid"]["fooling"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_gans_overflow_is_rescued_on_one_slice_and_replayed(run, tmp_path, accumulate):
    kind = variant(Gan, gains={0: 1e6})
    output = run(kind, "precision=fp16", "train.max_steps=1", f"train.accumulate={accumulate}")
    assert "generator.first, in the forward pass" in output
    assert kind.slices[: 3 * accumulate] == kind.slices[:accumulate] * 3
    assert (
        last_checkpoint(tmp_path / "run")["model"]["generator.norm.num_batches_tracked"]
        == accumulate
    )
    assert summary(tmp_path / "run")["steps_applied"] == 1
    for incident in (tmp_path / "run" / "incidents").glob("*.pt"):
        assert (
            "rescued" in run(kind, f"incident={incident}", command=replay).partition("Now, in")[2]
        )


def late(result):
    return {"critic_loss": lambda self, x: Gan.critic_loss(self, x) if self.step >= 30 else result}


def releasing(self, applied):
    self.step = applied
    self.critic.requires_grad_(applied >= 30)


@pytest.mark.parametrize(
    "members",
    [
        late(None),
        late(Loss({"scores": torch.zeros(())}, 1)),
        late(Loss({"scores": torch.ones(())}, 0)),
        {"turns": lambda self: Gan.turns(self) if self.step >= 30 else {}},
        {"set_step": releasing},
    ],
)
def test_a_discriminator_may_start_late(run, tmp_path, members):
    run(variant(Gan, **members), "train.max_steps=33", "train.validate_every=20")
    assert summary(tmp_path / "run")["steps_skipped"] == 0
    assert [steps_of(tmp_path / "run", x) for x in ("main", "critic")] == [33, 3]
    assert list(logged(tmp_path / "run", "train/critic_scores")) == [31, 32, 33]


def test_best_and_patience_start_afresh_when_the_loss_gains_a_term(run, tmp_path):
    def loss(self, batch):
        falling = self.net.bias.sum() * 0 + 1 / (1 + self.step)
        return Loss({"l1": falling} | ({"late": falling + 9} if self.step > 3 else {}), 1)

    run(
        variant(Base, loss=loss), "train.max_steps=12", "train.validate_every=2", "train.patience=2"
    )
    assert summary(tmp_path / "run")["best"]["step"] == 12


@pytest.mark.parametrize(
    "members",
    [
        {"loss": lambda self, x: None if self.training and self.step % 3 else Gan.loss(self, x)},
        {
            "set_step": lambda self, n: (
                Base.set_step(self, n) or self.generator.requires_grad_(n % 3 == 0)
            )
        },
    ],
)
def test_the_generator_may_sit_steps_out(run, tmp_path, members):
    run(variant(Gan, **members), "train.max_steps=6")
    assert [steps_of(tmp_path / "run", x) for x in ("main", "critic")] == [2, 6]
    assert list(logged(tmp_path / "run", "train/loss")) == [1, 4]


@pytest.mark.parametrize("both_turns", [False, True])
def test_both_networks_may_be_named(run, tmp_path, both_turns):
    kind = variant(
        Gan,
        objectives=lambda self: {"critic": self.critic, "generator": self.generator},
        turns=lambda self: Gan.turns(self) | ({"generator": self.loss} if both_turns else {}),
    )
    run(kind, "train.max_steps=2", "optimizer.critic.lr=0.5", "scheduler=constant")
    run(kind, "train.max_steps=3")
    assert [steps_of(tmp_path / "run", x) for x in ("generator", "critic")] == [3, 3]
    groups = {
        k: x["param_groups"] for k, x in last_checkpoint(tmp_path / "run")["optimizers"].items()
    }
    assert {name: x["lr"] for name, (x,) in groups.items()} == {"critic": 0.5, "generator": 1e-3}
    assert "Did you mean critic?" in run(kind, "run=other", "optimizer.critik.lr=1", status=2)


def test_a_recipe_whose_objectives_all_have_turns_is_rolled_back(run, tmp_path):
    def set_step(self, applied):
        self.step, self.blows = (
            applied,
            getattr(self, "blows", 0) + (applied == 40 and self.training),
        )
        if applied == 40 and self.blows == 1:
            self.critic[0].weight.data *= 1e4

    kind = variant(
        Gan,
        objectives=lambda self: {"critic": self.critic, "generator": self.generator},
        turns=lambda self: Gan.turns(self) | {"generator": self.loss},
        set_step=set_step,
    )
    run(kind, "train.max_steps=50", "guard.spike_factor=null")
    assert summary(tmp_path / "run")["rollbacks"] == 1


class Counting(torch.optim.SGD):
    """It keeps state in its groups, as Prodigy does, and beside them."""

    total = 0

    def state_dict(self):
        return super().state_dict() | {"total": self.total}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.total = state["total"]

    def step(self):
        self.total += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["momentum"] = 0.9 * (1 - 1 / group["count"]) + 0.01
        super().step()


class Tuned(Base):
    def parameter_groups(self, objective, parameters):
        return [
            {"params": [parameters["net.weight"]]},
            {"params": [parameters["net.bias"]], "lr": 0.1},
        ]

    def make_optimizer(self, objective, groups, settings):
        return Counting(groups, settings.lr)

    def make_scheduler(self, objective, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def plateau(self, objective, optimizer):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=0, threshold=0.99
    )


@pytest.mark.parametrize(
    ("kind", "halvings"),
    [
        (Tuned, [0, 1, 2, 3, 4, 5, 6]),
        (variant(Tuned, make_scheduler=plateau), [0, 0, 0, 0, 1, 1, 2]),
    ],
)
def test_a_recipes_own_groups_optimizer_and_scheduler_resume_exactly(run, tmp_path, kind, halvings):
    output = run(kind, "run=whole", "train.max_steps=7", "train.validate_every=2")
    assert "Counting, rate 0.001 and 0.1, weight decay 0, the recipe's" in output
    for steps in (3, 4, 7):
        run(kind, f"train.max_steps={steps}", "train.validate_every=2")
    assert_same(training_state(tmp_path / "run"), training_state(tmp_path / "whole"))
    rates = logged(tmp_path / "run", "train/learning_rate").values()
    assert list(rates) == pytest.approx([1e-3 / 2**n for n in halvings])


def test_a_validation_that_was_cut_short_is_made_up_on_resume(run, tmp_path):
    def metrics(self, batches):
        raise UsageError("Cut short.")

    kind, keys = (
        variant(Tuned, make_scheduler=plateau),
        ["train.max_steps=7", "train.validate_every=2"],
    )
    run(kind, "run=whole", *keys)
    run(variant(kind, metrics=metrics), *keys, status=2)
    run(kind, *keys)
    assert_same(training_state(tmp_path / "run"), training_state(tmp_path / "whole"))


def test_a_parameter_that_no_group_has_is_refused(run):
    kind = variant(Base, parameter_groups=lambda self, *_: [{"params": [self.net.bias]}])
    assert "parameter_groups leaves out net.weight" in run(kind, status=2)


def test_the_noam_schedule(run, tmp_path):
    run(Base, "scheduler=noam", "scheduler.warmup=2", "train.max_steps=8")
    rates = logged(tmp_path / "run", "train/learning_rate")
    assert [rates[n] for n in (1, 2, 8)] == pytest.approx([5e-4, 1e-3, 5e-4])


def test_random_crops_follow_the_seed_differ_by_epoch_and_resume_exactly(run, tmp_path):
    crops = {}

    def note(self, name, batch):
        crops.setdefault(name, []).extend(batch["wave"][:, 1].tolist() if self.training else [])
        return Base.loss(self, batch)

    plans = {"whole": [[]], "resumed": [["train.max_steps=3"], []], "other": [["seed=1"]]}
    for name, starts in (plans | {"workers": [["data.workers=1"]]}).items():
        for keys in starts:
            random.seed(len(crops) + len(keys))
            np.random.seed(len(crops) + len(keys))
            kind = variant(Base, loss=functools.partialmethod(note, name))
            run(kind, f"run={name}", "train.max_steps=6", *keys)
    assert crops["whole"] == crops["resumed"] == crops["workers"]
    assert len({*crops["whole"], *crops["other"]}) == 2 * 36
    assert_same(training_state(tmp_path / "resumed"), training_state(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("members", "keys", "size", "said"),
    [
        ({}, [], 8, "6 items of 4,096 frames on average (data.batch_size=8)"),
        ({}, ["data.batch_size=3"], 3, "3 items"),
        ({}, ["data.batch_frames=2000"], 1, "1 items"),
        ({"length_of": lambda self, item: len(item["wave"]) // 8}, [], 3, "3 items of 512 frames"),
    ],
)
def test_a_batch_of_waveforms_has_a_stated_size(run, members, keys, size, said):
    sizes = set()

    def loss(self, batch):
        sizes.add(len(batch["id"]))
        return Base.loss(self, batch)

    output = run(variant(Base, loss=loss, **members), "train.max_steps=2", *keys)
    assert (max(sizes), said in output) == (size, True)
    assert "to a gradient norm of 1 (guard.max_grad_norm)" in output
    assert "decay 0.999" in output


def test_epochs_set_the_length_and_the_schedule(run, tmp_path):
    kind = variant(Base, defaults={"data.batch_size": 5, "train.max_steps": 1})
    run(kind, "train.max_epochs=2", "train.accumulate=2")
    stored = last_checkpoint(tmp_path / "run")
    assert (stored["progress"]["position"], stored["config"]["scheduler"]["steps"]) == (24, 3)
    run(kind, "train.max_epochs=4")
    assert last_checkpoint(tmp_path / "run")["progress"]["position"] == 48
    assert "data.batch_frames=9000" in run(kind, "train.max_steps=7", "data.batch_frames=9000")
    assert summary(tmp_path / "run")["steps_attempted"] == 7
    run(kind, "run=short", "train.max_epochs=400", "train.max_steps=2")
    assert summary(tmp_path / "short")["steps_attempted"] == 2
    assert "1,200 steps" in run(kind, "run=long", "train.max_epochs=400", "train.max_minutes=1e-4")


def test_patience_stops_a_run_that_no_longer_improves(run, tmp_path):
    scores = [5, 4, 4.5, 3, 3, 3.5, 1]
    kind = variant(Base, metric_names=("x",), metrics=lambda self, _: {"x": scores[self.step // 2]})
    output = run(kind, "train.monitor=x", "train.validate_every=2", "train.patience=2")
    result = summary(tmp_path / "run")
    assert (result["status"], result["steps_attempted"], result["best"]["step"]) == (
        "finished",
        12,
        8,
    )
    assert "It stopped early: 2 validations in a row brought no better x." in output
    run(kind, "train.patience=3", "train.max_steps=14")
    assert summary(tmp_path / "run")["best"]["step"] == 14


class Foreign(Base):
    def __init__(self, config, prepared):
        Recipe.__init__(self, config, prepared)
        self.flow, self.aligner = Flow(), Aligner()

    def loss(self, batch):
        x = batch["wave"].view(-1, 4)[:32]
        return Loss({"flow": self.flow(x) / 100, "aligned": self.aligner(x)}, 1)


def test_an_exception_from_a_nan_gets_a_diagnosis_an_incident_and_a_checkpoint(run, tmp_path):
    def dataset(self, split):
        return [
            {"id": n, "wave": torch.full((128,), math.nan if n == 3 else n / 9)} for n in range(9)
        ]

    output = run(variant(Foreign, dataset=dataset), "data.batch_size=1", "train.max_steps=18")
    assert "Where:    flow.encoder, in the forward pass" in output
    result = summary(tmp_path / "run")
    assert (result["steps_skipped"], result["quarantined"], result["valid_left_out"]) == (
        2,
        ["3"],
        ["3"],
    )
    assert len(list((tmp_path / "run" / "incidents").glob("*.pt"))) == 2


def test_the_audit_names_a_hidden_overflow_and_an_island_that_stops_it(run):
    run(Foreign, "train.max_steps=1")
    output = run(Foreign, "run=run", command=audit)
    assert "without reaching the loss, in aligner.forward (foreign.py:" in output
    assert "In fp16, aligner.forward overflows. Set guard.islands=aligner.forward" in output
    keys = ["precision=fp16", "train.max_steps=11"]
    assert "overflows" not in run(Foreign, *keys, "guard.islands=aligner.forward")
    assert "Promoted to fp32: aligner.forward." in run(Foreign, *keys, "run=other")
