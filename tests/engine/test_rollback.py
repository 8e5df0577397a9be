"""Runs whose loss blows up, and runs that only look as if it had."""

import math
from dataclasses import replace

import pytest
import torch
from blow_up_check import CHECKS_OFF, surge
from torch import nn

from ampkit import Loss, TrainingDiverged
from ampkit.analysis.replay import replay
from ampkit.cli import train as command
from ampkit.engine.checkpoint import load_checkpoint
from ampkit.engine.faults.divergence import LossHistory
from ampkit.engine.faults.incidents import load_incident
from ampkit.engine.recipe import restore
from ampkit.engine.run_dir import RunDir
from ampkit.engine.validation import evaluate
from tests.engine.toy import Toy, configure, run, training_state
from tests.helpers import PINNED, assert_same, events, last_checkpoint, logged, summary

USUAL = [
    "scheduler=constant",
    "optimizer.weight_decay=0",
    "optimizer.lr=0.01",
    "train.validate_every=1000",
]


class Smooth(Toy):
    """With no normalization to hold its output down, and a loss that has a floor."""

    def __init__(self, config, prepared):
        super().__init__(config, prepared)
        self.net = nn.Sequential(nn.Linear(3, 16), nn.Linear(16, 16), nn.Linear(16, 1))

    def loss(self, batch):
        loss = super().loss(batch)
        return replace(loss, terms={"error": loss.terms["error"] + 0.1})


def raw_scores(path):
    """Score the weights that each checkpoint would resume from."""
    checkpoints = (load_checkpoint(x) | {"ema": None} for x in RunDir(path).checkpoints())
    return [evaluate(restore(Smooth, configure(), x), "valid")["loss"] for x in checkpoints]


def sabotaged(act, start=70):
    class Sabotaged(Smooth):
        def set_step(self, applied):
            if self.training and applied > max(start, getattr(self, "latest", 0)):
                self.latest = applied
                act(self.net[2].weight.data)
            super().set_step(applied)

    return Sabotaged


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_surge_of_the_rate_is_rolled_back_and_a_resume_keeps_that(tmp_path, caplog, precision):
    usual = [*USUAL, f"precision={precision}", "train.log_every=1"]
    with surge(start=70):
        result = run(tmp_path, *usual, "train.max_steps=160", kind=Smooth)
    assert (result["status"], result["rollbacks"]) == ("finished", 1)
    assert result["steps_attempted"] == result["steps_applied"] + result["steps_skipped"] == 160
    assert max(raw_scores(tmp_path)) < 0.11
    assert "Rolled back to the weights of step 70" in caplog.text
    board = events(tmp_path / "tensorboard")
    assert board.Scalars("guard/rollbacks")[-1].value == 1
    assert (
        b"Rolled back" in board.Tensors("guard/notices/text_summary")[-1].tensor_proto.string_val[0]
    )

    assert run(tmp_path, *usual, "train.max_steps=162", kind=Smooth)["rollbacks"] == 1
    run(tmp_path, *usual, "train.max_steps=163", "optimizer.lr=0.02", kind=Smooth)
    rates = logged(tmp_path, "train/learning_rate")
    assert [rates[step] for step in (60, 160, 162, 163)] == [0.01, 0.005, 0.005, 0.02]


def test_with_the_checks_off_the_same_surge_ruins_the_run(tmp_path):
    with surge(start=70):
        result = run(tmp_path, *USUAL, *CHECKS_OFF, "train.max_steps=160", kind=Smooth)
    assert (result["rollbacks"], result["valid"]["loss"] > 10) == (0, True)


@pytest.mark.parametrize("more", [1, 6, 80])
def test_a_resume_at_too_high_a_rate_never_saves_blown_up_weights(tmp_path, monkeypatch, more):
    run(tmp_path, *USUAL, "train.max_steps=60", kind=Smooth)
    seen = []

    class Watched(Smooth):
        def tamper(self, x):
            seen.append(last_checkpoint(tmp_path)["model"]["net.2.weight"].abs().max())
            return x

    limits = [f"train.max_steps={60 + more}", "train.checkpoint_every=1", "train.keep=1"]
    result = run(tmp_path, *USUAL, *limits, "optimizer.lr=20", kind=Watched)
    assert (result["status"], result["rollbacks"]) == ("finished", 1)
    assert (max(seen) < 1, max(raw_scores(tmp_path)) < 0.11) == (True, True)


@pytest.mark.usefixtures("no_previews")
@pytest.mark.parametrize("recipe", ["minimal", "mdn_svs"])
@pytest.mark.slow
def test_the_recipes_survive_a_resume_at_a_rate_of_2(call, train, tmp_path, recipe):
    def resume(*keys):
        keys = ["scheduler.warmup=2", "train.checkpoint_every=10", *keys]
        return (
            train(*keys) if recipe == "mdn_svs" else call(command, "recipe=minimal", *PINNED, *keys)
        )

    resume("train.max_steps=30")
    before = summary(tmp_path / "run")["valid"]["loss"]
    status, output = resume("train.max_steps=100", "optimizer.lr=2")
    result = summary(tmp_path / "run")
    assert (status, result["rollbacks"], "Rolled back" in output) == (0, 1, True)
    assert result["valid"]["loss"] < before


@pytest.mark.parametrize("factor", [1.5, 1e30])
def test_a_run_that_keeps_blowing_up_stops_with_a_good_checkpoint(tmp_path, factor):
    kind = sabotaged(lambda weight: weight.mul_(factor))
    with pytest.raises(TrainingDiverged, match=r"(?s)after 3 rollbacks.*optimizer\.lr=1e-05$"):
        run(tmp_path, *USUAL, "train.max_steps=600", "train.checkpoint_every=7", kind=kind)
    result = summary(tmp_path)
    assert (result["status"], result["rollbacks"]) == ("diverged", 3)
    assert max(raw_scores(tmp_path)) < 0.11
    assert run(tmp_path, *USUAL, "train.max_steps=99", kind=Smooth)["valid"]["loss"] < 0.11


def test_with_no_rollbacks_allowed_the_first_blow_up_stops_the_run(tmp_path):
    with (
        surge(start=70),
        pytest.raises(TrainingDiverged, match="checkpoint is that of step 70"),
    ):
        run(tmp_path, *USUAL, "guard.max_rollbacks=0", kind=Smooth)
    assert last_checkpoint(tmp_path)["steps_attempted"] == 70


def test_a_run_that_blew_up_from_its_first_step_to_its_last_has_not_finished(tmp_path):
    with pytest.raises(TrainingDiverged, match="ended amid a blow-up"):
        run(tmp_path, *USUAL, "optimizer.lr=20", "train.max_steps=3", kind=Smooth)
    assert last_checkpoint(tmp_path)["steps_attempted"] == 0


class Creeping(Smooth):
    """Its state makes its loss grow by 2% a step, between two steps."""

    span = range(60, 1000)

    def __init__(self, config, prepared):
        super().__init__(config, prepared)
        self.register_buffer("gain", torch.ones(()))

    def loss(self, batch):
        self.gain *= 1.02 if self.training and self.applied in self.span else 1
        loss = super().loss(batch)
        return replace(loss, terms={"error": loss.terms["error"] * self.gain.clone()})


def test_a_slow_divergence_goes_back_to_before_it_began(tmp_path):
    with pytest.raises(TrainingDiverged, match="has blown up"):
        run(tmp_path, *USUAL, "guard.max_rollbacks=0", "train.max_steps=600", kind=Creeping)
    assert last_checkpoint(tmp_path)["model"]["gain"] < 1.5


def test_a_slow_rise_that_levels_off_is_no_divergence(tmp_path):
    class Levelling(Creeping):
        span = range(40, 140)

    assert run(tmp_path, *USUAL, "train.max_steps=170", kind=Levelling)["rollbacks"] == 0


def test_a_schedule_that_is_kept_in_a_buffer_is_no_divergence(tmp_path):
    class Scheduled(Creeping):
        span = ()

        def set_step(self, applied):
            super().set_step(applied)
            self.gain.fill_(10 if applied > 50 else 1)

    assert run(tmp_path, *USUAL, "train.max_steps=100", kind=Scheduled)["rollbacks"] == 0


def test_a_mild_blow_up_is_caught_in_the_first_steps_of_a_format_1_resume(tmp_path):
    run(tmp_path, *USUAL, "train.max_steps=60", kind=Smooth)
    stored = last_checkpoint(tmp_path)
    del stored["progress"]["losses"], stored["progress"]["good_rate"]
    torch.save(stored | {"format_version": 1}, RunDir(tmp_path).last)
    result = run(tmp_path, *USUAL, "train.max_steps=100", "optimizer.lr=0.7", kind=Smooth)
    assert (result["rollbacks"], max(raw_scores(tmp_path)) < 0.11) == (1, True)


def test_a_bug_just_after_the_objective_has_changed_costs_no_step(tmp_path):
    kind = reweighted(lambda self, x: {"error": x + (self.applied >= 50) / (self.applied != 58)})
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, *USUAL, kind=kind)
    assert last_checkpoint(tmp_path)["steps_attempted"] == 58


def test_a_bug_amid_a_blow_up_saves_the_good_state(tmp_path):
    class Buggy(Smooth):
        def tamper(self, x):
            return x if self.applied < 73 else 1 / 0

    with surge(start=70), pytest.raises(ZeroDivisionError):
        run(tmp_path, *USUAL, kind=Buggy)
    assert last_checkpoint(tmp_path)["steps_attempted"] == 60
    assert max(raw_scores(tmp_path)) < 0.11


def reweighted(change):
    class Reweighted(Smooth):
        def loss(self, batch):
            loss = super().loss(batch)
            return replace(loss, terms=change(self, loss.terms["error"]))

    return Reweighted


@pytest.mark.parametrize(
    "change",
    [
        lambda self, x: {"error": x * (1e3 if self.applied > 60 else 1)},
        lambda self, x: {"error": x + (5 if self.applied > 60 else 0)},
        lambda self, x: {"error": x, "kl": 0 * x + self.applied / 20},
        lambda self, x: {"error": x - self.applied / 100},
        # A term that rises with the weights while the main one falls, as a commitment loss does.
        lambda self, x: {"error": x, "commitment": self.count.add_(0.01 * self.training).clone()},
    ],
    ids=["scaled", "shifted", "annealed", "through zero", "rising term"],
)
def test_a_loss_that_changes_for_a_reason_of_its_own_is_left_alone(tmp_path, change):
    class Counting(reweighted(change)):
        def __init__(self, config, prepared):
            super().__init__(config, prepared)
            self.register_buffer("count", torch.zeros(()))

    result = run(
        tmp_path, *USUAL, "train.max_steps=180", "train.checkpoint_every=70", kind=Counting
    )
    assert (result["rollbacks"], result["steps_skipped"] <= 3) == (0, True)
    assert [x.stem for x in RunDir(tmp_path).checkpoints()[1:3]] == [
        "step-00000140",
        "step-00000180",
    ]


class Overfitting(Smooth):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss if self.training else Loss({"error": torch.tensor(2.0**self.applied)}, 1)


class Adversarial(Toy):
    """A discriminator that learns faster than its generator, whose loss swings widely."""

    def __init__(self, config, prepared):
        super().__init__(config, prepared)
        self.net = nn.Linear(3, 3)
        self.judge = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1))

    def objectives(self):
        return {"judge": self.judge}

    def turns(self):
        return {"judge": self.judging}

    def judging(self, batch):
        real, fake = self.judge(batch["x"] + 12), self.judge(self.net(batch["x"]).detach())
        return Loss({"x": (nn.functional.softplus(-real) + nn.functional.softplus(fake)).mean()}, 1)

    def loss(self, batch):
        return Loss({"x": nn.functional.softplus(-self.judge(self.net(batch["x"]))).mean()}, 1)


@pytest.mark.parametrize("kind", [Toy, Overfitting, Adversarial])
def test_a_healthy_run_has_the_same_bits_with_the_checks_off(tmp_path, kind):
    usual = [*USUAL, "train.max_steps=120", "train.validate_every=30", "train.log_every=1"]
    assert run(tmp_path / "on", *usual, kind=kind)["rollbacks"] == 0
    run(tmp_path / "off", *usual, *CHECKS_OFF, kind=kind)
    assert_same(training_state(tmp_path / "on"), training_state(tmp_path / "off"))
    losses = list(logged(tmp_path / "on", "train/loss").values())
    assert kind is not Adversarial or max(losses) > 5 * losses[0]


def test_a_gan_that_does_blow_up_is_rolled_back(tmp_path):
    with surge(start=70):
        result = run(tmp_path, *USUAL, "train.max_steps=150", kind=Adversarial)
    assert result["rollbacks"] == 1
    assert last_checkpoint(tmp_path)["model"]["net.weight"].abs().max() < 10


@pytest.mark.parametrize("level", [1e-4, 1.0, -60.0, 3e4])
def test_a_loss_is_high_by_its_own_scale(level):
    history = LossHistory()
    for step in range(100):
        history = history.add(level + 0.02 * abs(level) * math.sin(step))
    assert (history.high, history.is_high(level + 0.2 * abs(level))) == ([], False)
    assert history.is_high(level + abs(level))


@pytest.mark.parametrize(
    ("now", "worse"),
    [
        ({"mel": 0.9, "codebook": 4.0, "commitment": 1.0}, False),
        ({"mel": 1.5, "codebook": 4.0, "commitment": 0.0}, True),
        ({"mel": 0.9, "codebook": 4e4, "commitment": 1.0}, True),
    ],
)
def test_one_substantial_term_that_has_improved_clears_the_weights(now, worse):
    before = {"mel": 1.0, "codebook": 0.2, "commitment": 0.05}
    assert LossHistory().add(1.25).is_worse(now, before, share=1.0) == worse


def test_a_wild_clip_is_named_quarantined_and_can_be_replayed(tmp_path, caplog):
    class Wild(Smooth):
        def loss(self, batch):
            wild = self.training and self.applied > 15 and "clip7" in batch["id"]
            loss = super().loss(batch)
            return replace(loss, terms={"error": loss.terms["error"] * (1e4 if wild else 1)})

    result = run(tmp_path, *USUAL, "train.max_steps=40", kind=Wild)
    assert (result["quarantined"], result["steps_skipped"]) == (["clip7"], 2)
    assert "Clips:    clip7\n" in caplog.text
    assert "data.exclude=clip7" in caplog.text

    incident = load_incident(min((tmp_path / "incidents").iterdir()))
    assert "times its recent peak" in replay(Wild, configure(), incident).reason
