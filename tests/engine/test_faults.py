"""Faults in the data and in the model, as the trainer meets them."""

import math

import pytest
import torch
from torch import nn

from ampkit import Loss, TrainingDiverged
from ampkit.engine.faults.incidents import load_incident
from tests.engine.toy import Toy, run, training_state
from tests.helpers import PRECISIONS, assert_same, events, last_checkpoint, logged


def spoiled(*names):
    class Spoiled(Toy):
        def dataset(self, split):
            items = super().dataset(split)
            for item in items * (split == "train"):
                item["x"][0, 0] += math.nan if item["id"] in names else 0
            return items

    return Spoiled


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_clip_that_keeps_failing_is_quarantined_through_a_resume(tmp_path, caplog, precision):
    kind, usual = spoiled("clip7"), [f"precision={precision}"]
    result = run(tmp_path / "whole", "train.max_steps=24", *usual, kind=kind)
    assert (result["quarantined"], result["steps_skipped"]) == (["clip7"], 2)
    assert "Quarantined clip7" in caplog.text
    assert "data.exclude=clip7" in caplog.text
    for steps in (5, 14, 24):
        run(tmp_path / "parts", f"train.max_steps={steps}", *usual, kind=kind)
    assert_same(training_state(tmp_path / "whole"), training_state(tmp_path / "parts"))
    again = run(tmp_path / "whole", "train.max_steps=34", "guard.quarantine=0", *usual, kind=kind)
    assert (again["quarantined"], again["steps_skipped"] > 3) == ([], True)


def test_the_quarantine_has_a_cap(tmp_path, caplog):
    kind = spoiled("clip5", "clip9", "clip14")
    result = run(tmp_path, "train.max_steps=30", "guard.quarantine=0.15", kind=kind)
    assert len(result["quarantined"]) == 2
    assert caplog.text.count("the quarantine is full") == 1


def test_a_clip_that_has_left_the_corpus_frees_its_place(tmp_path):
    class Mended(spoiled("clip9")):
        def dataset(self, split):
            return [item for item in super().dataset(split) if item["id"] != "clip7"]

    run(tmp_path, "train.max_steps=16", kind=spoiled("clip7"))
    assert run(tmp_path, "train.max_steps=36", kind=Mended)["quarantined"] == ["clip9"]


def test_bad_clips_at_the_start_of_the_corpus_are_found(tmp_path):
    usual = ["data.batch_frames=1", "guard.quarantine=0.3", "train.max_steps=44"]
    result = run(tmp_path, *usual, kind=spoiled("clip4", "clip5", "clip6"))
    assert sorted(result["quarantined"]) == ["clip4", "clip5", "clip6"]


def test_a_fault_that_comes_by_chance_quarantines_nothing(tmp_path):
    class Moody(Toy):
        def tamper(self, x):
            return x.masked_fill(torch.rand(len(x), 1) < 0.015, math.nan)

    result = run(tmp_path, "guard.quarantine=0.3", "train.max_steps=80", kind=Moody)
    assert (result["steps_skipped"] > 10, result["quarantined"]) == (True, [])


def test_a_last_checkpoint_that_holds_the_diverged_weights_gives_way(tmp_path):
    """With no rollback to stand in its way."""
    run(tmp_path, "train.max_steps=3", "train.checkpoint_every=1")
    with pytest.raises(TrainingDiverged, match=r"optimizer\.lr=0\.001$"):
        run(tmp_path, "train.checkpoint_every=1", "optimizer.lr=1e30", "guard.max_rollbacks=null")
    assert run(tmp_path, "train.max_steps=8", "optimizer.lr=0.001")["steps_skipped"] == 0


def test_a_broken_model_blames_no_clip(tmp_path, caplog):
    class Doomed(Toy):
        def tamper(self, x):
            return x * math.nan if self.applied >= 2 else x

    with pytest.raises(
        TrainingDiverged, match=r"(?s)no single clip causes this.*optimizer\.lr=0\.0002$"
    ):
        run(tmp_path, "guard.quarantine=0.5", kind=Doomed)
    assert "Quarantined" not in caplog.text


def test_a_promotion_is_part_of_an_exact_resume(tmp_path):
    class Loud(Toy):
        def __init__(self, config, prepared):
            super().__init__(config, prepared)
            self.net[0].weight.data *= 1e5

    for name, limits in (("whole", [12]), ("parts", [2, 5, 12])):
        for steps in limits:
            result = run(tmp_path / name, "precision=fp16", f"train.max_steps={steps}", kind=Loud)
        assert (result["promoted"], result["steps_retried"] < 8) == (["net.0"], True)
    assert_same(training_state(tmp_path / "whole"), training_state(tmp_path / "parts"))
    assert (
        "guard/notices/text_summary" in events(tmp_path / "whole" / "tensorboard").Tags()["tensors"]
    )


def test_the_remedy_for_a_divergence_is_not_that_of_a_fault_long_past(tmp_path):
    class Twice(Toy):
        def set_step(self, applied):
            super().set_step(applied)
            if applied == 41:
                self.net[3].bias.data.fill_(math.inf)

        def tamper(self, x):
            return x * 1e6 if self.applied == 2 else x

    with pytest.raises(TrainingDiverged, match=r"last good checkpoint: .* optimizer\.lr="):
        run(tmp_path, "precision=fp16", "train.max_steps=41", kind=Twice)


def test_an_incident_holds_the_weights_from_before_its_rescue(tmp_path):
    class Loud(Toy):
        def tamper(self, x):
            return x * 1e6 if self.applied == 2 else x

    run(tmp_path, "precision=fp16", "train.max_steps=2", kind=Loud)
    before = last_checkpoint(tmp_path)["model"]
    run(tmp_path, "precision=fp16", "train.max_steps=3", kind=Loud)
    (path,) = (tmp_path / "incidents").iterdir()
    assert_same(load_incident(path)["model"], before)
    (text,) = events(tmp_path / "tensorboard").Tensors("guard/incidents/text_summary")
    assert (text.step, b"net.0" in text.tensor_proto.string_val[0]) == (3, True)


def test_incidents_keep_within_their_cap_and_the_first_stays(tmp_path):
    usual = ["train.max_steps=40", "guard.quarantine=0"]
    run(tmp_path / "all", *usual, kind=spoiled("clip7"))
    every = sorted((tmp_path / "all" / "incidents").iterdir())
    megabytes = 2.5 * every[0].stat().st_size / 1e6
    for name, cap in (("few", megabytes), ("none", 0)):
        run(tmp_path / name, *usual, f"guard.incident_mb={cap}", kind=spoiled("clip7"))
    kept = sorted(path.name for path in (tmp_path / "few" / "incidents").iterdir())
    assert (len(every), kept) == (4, [every[0].name, every[-1].name])
    assert not (tmp_path / "none" / "incidents").exists()


class Gan(Toy):
    """Learns to shift its input by 2. `faults` maps (side, applied step) to a gain."""

    faults = {}  # noqa: RUF012

    def __init__(self, config, prepared):
        super().__init__(config, prepared)
        self.net = nn.Linear(3, 3)
        self.critic = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))

    def objectives(self):
        return {"critic": self.critic}

    def turns(self):
        return {"critic": self.critic_loss}

    def critic_loss(self, batch):
        x = batch["x"][:, :4].flatten(0, 1)
        real, fake = self.judge(x + 2, "critic"), self.judge(self.net(x).detach(), "critic")
        return Loss({"judgement": (real - 1).square().mean() + fake.square().mean()}, len(x))

    def loss(self, batch):
        x = batch["x"][:, :4].flatten(0, 1)
        fake = self.net(x)
        gap = (fake.float().mean() - 2).abs().detach()
        deceit = (self.judge(fake, "main") - 1).square().mean()
        return Loss({"deceit": deceit}, len(x), {"curves": {"gap": gap}})

    def judge(self, x, side):
        gain = self.faults.get((side, self.applied), 1.0) if self.training else 1.0
        return self.critic(x * gain / gain).float()


def test_a_gan_learns_in_fp16_through_overflows_on_each_side(tmp_path, caplog):
    class Shaken(Gan):
        faults = {("critic", 20): 1e6, ("main", 30): 1e6}  # noqa: RUF012

    usual = ["precision=fp16", "optimizer=adam", "optimizer.lr=0.02", "optimizer.betas=[0.5,0.9]"]
    result = run(tmp_path / "whole", *usual, "train.max_steps=150", kind=Shaken)
    gaps = list(logged(tmp_path / "whole", "train/gap").values())
    assert (result["steps_skipped"], gaps[0] > 1.5, gaps[-1] < 0.5) == (0, True, True)
    names = sorted(path.name for path in (tmp_path / "whole" / "incidents").iterdir())
    assert names == ["step-00000021-critic.pt", "step-00000031-main.pt"]
    assert logged(tmp_path / "whole", "guard/loss_scale_critic")
    assert logged(tmp_path / "whole", "train/critic_judgement")
    for steps in (25, 150):
        run(tmp_path / "parts", *usual, f"train.max_steps={steps}", kind=Shaken)
    assert_same(training_state(tmp_path / "whole"), training_state(tmp_path / "parts"))


@pytest.mark.parametrize("side", ["critic", "main"])
def test_a_gan_whose_side_fails_for_good_stops_by_its_term_with_that_side_unharmed(tmp_path, side):
    class Broken(Gan):
        faults = {(side, 3): math.nan}  # noqa: RUF012

    term = "judgement" if side == "critic" else "deceit"
    run(tmp_path, "precision=fp16", "train.max_steps=3", kind=Broken)
    before = last_checkpoint(tmp_path)["model"]
    run(tmp_path, "precision=fp16", "train.max_steps=6", kind=Broken)
    after = last_checkpoint(tmp_path)["model"]
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == (set() if side == "critic" else {"critic"})
    with pytest.raises(TrainingDiverged, match=f"Terms:    {term}"):
        run(tmp_path, "precision=fp16", kind=Broken)
