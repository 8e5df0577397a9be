"""`GuardedPrecision`, beside Lightning's own mixed precision."""

import math

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from ampkit.integrations.lightning import GuardedPrecision
from tests.distributed.launch import torchrun
from tests.guard.foreign import Aligner, Spline
from tests.helpers import assert_same
from tests.integrations.modules import Gan, Module, Regression, fit
from tests.integrations.nets import NAN, OVERFLOW, batches, error, same_kernels

pytestmark = pytest.mark.filterwarnings("ignore")
HOOKS = ("before_zero_grad", "before_backward", "after_backward", "before_optimizer_step")


def own_plugin(precision):
    return MixedPrecision({"fp16": "16-mixed", "bf16": "bf16-mixed"}[precision], "cpu")


def recorder(calls):
    """Note each hook, and whether the parameters then have gradients."""

    def hook(name):
        def note(self, trainer, module, *_):
            calls.append((name, [x.grad is not None for x in module.parameters()]))
            if name == "after_backward":
                module.log("from a hook", 1.0)

        return note

    return type("Recorder", (lightning.Callback,), {f"on_{x}": hook(x) for x in HOOKS})()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("make", [Module, Gan])
def test_healthy_steps_are_those_of_lightnings_own_mixed_precision(precision, make):
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05} if make is Module else {}
    seen = []
    for plugin in (own_plugin(precision), GuardedPrecision(precision)):
        module, calls = make(), []
        with same_kernels(precision):
            trainer = fit(
                module, plugin, batches(11), max_epochs=3, callbacks=recorder(calls), **options
            )
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        metrics = dict(trainer.callback_metrics)
        seen.append([module.state_dict(), calls, trainer.global_step, rate, metrics, module.count])
    assert_same(*seen)


@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_rescued_micro_batch_counts_once_and_logs_its_fp32_loss(index):
    module, exact, data = Module(), Module(), batches(3, {index: OVERFLOW})
    trainer = fit(module, GuardedPrecision("fp16"), data, accumulate_grad_batches=3)
    wanted = fit(exact, None, data, accumulate_grad_batches=3)
    assert (module.count, trainer.global_step, trainer.callback_metrics["rows"]) == (3, 1, 96)
    assert module.losses == pytest.approx(exact.losses, rel=1e-3)
    logged = (x.callback_metrics["loss"] for x in (trainer, wanted))
    torch.testing.assert_close(*logged, rtol=1e-3, atol=0)
    torch.testing.assert_close(
        *([x.grad for x in m.parameters()] for m in (module, exact)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_a_nan_is_skipped_blamed_and_kept_out_of_the_logs(package, caplog):
    module = type("Module", (Regression, package.LightningModule), {})()
    trainer = fit(
        module, GuardedPrecision("bf16"), batches(4, {3: NAN}), package, gradient_clip_val=1e-3
    )
    clean = Module()
    fit(clean, GuardedPrecision("bf16"), batches(3), gradient_clip_val=1e-3)
    assert_same(module.state_dict(), clean.state_dict())
    assert (module.count, math.isfinite(trainer.callback_metrics["loss"])) == (3, True)
    assert "Step 4 was skipped" in caplog.text
    assert "net.first, in the forward pass" in caplog.text


def test_a_step_may_return_none():
    class Choosy(Module):
        def training_step(self, batch, index):
            return super().training_step(batch, index) if index % 3 == 1 else None

    modules = Choosy(), Choosy()
    for module, plugin in zip(modules, (None, GuardedPrecision("fp32")), strict=True):
        fit(module, plugin, batches(6), accumulate_grad_batches=2)
    assert_same(*(x.state_dict() for x in modules))


def test_a_checkpoint_holds_the_scale_and_the_promotions(tmp_path):
    data, path = batches(4, dict.fromkeys(range(4), OVERFLOW)), tmp_path / "x.ckpt"
    plugin = GuardedPrecision("fp16", growth_interval=1)
    fit(Module(), plugin, data).save_checkpoint(path)
    stored = torch.load(path)["GuardedPrecision"]
    assert (stored["doctor"]["names"] != [], stored["scale"]) == (True, 2**17)

    resumed = GuardedPrecision("fp16")
    trainer = fit(Module(), resumed, data, resume=path, max_epochs=2)
    state = resumed.state_dict()
    assert (trainer.global_step, state["scale"], state["doctor"]) == (8, 2**17, stored["doctor"])
    trainer = lightning.Trainer(plugins=[GuardedPrecision("fp16")], logger=False, accelerator="cpu")
    (scores,) = trainer.validate(Module(), DataLoader(data, None), ckpt_path=path)
    assert math.isfinite(scores["valid"])


def test_a_run_of_lightnings_own_fp16_resumes_with_its_scale(tmp_path):
    own = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 128.0))
    fit(Module(), own, batches(1)).save_checkpoint(tmp_path / "x.ckpt")
    plugin = GuardedPrecision("16-mixed")
    fit(Module(), plugin, batches(1), resume=tmp_path / "x.ckpt", max_epochs=2)
    assert plugin.state_dict()["scale"] == 128


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("side", ["both", "generator", "gradient", "exception"])
def test_either_side_of_a_manual_gan_is_rescued_and_stepped_once(side, raw, caplog):
    seen = []
    for plugin in (GuardedPrecision("fp16", spike_factor=None), None):
        module = Gan(raw)
        module.gains = {1: {"generator": OVERFLOW, "gradient": 1e3}.get(side, 1)}
        if side == "exception":
            module.gan.generator.norm.register_forward_hook(lambda *call: Spline()(call[2].float()))
        data = batches(3, {1: OVERFLOW} if side in ("both", "exception") else {})
        trainer = fit(module, plugin, data)
        steps = [[int(x["step"]) for x in each.state.values()] for each in trainer.optimizers]
        counts = [
            module.count,
            trainer.global_step,
            int(module.gan.generator.norm.num_batches_tracked),
        ]
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        seen.append(
            ([steps, counts, rate], dict(trainer.callback_metrics), module.gan.critic.state_dict())
        )
        if plugin:
            assert (plugin.state_dict()["scale"] < 2**16) == (side == "gradient")
    assert seen[0][0] == seen[1][0]
    torch.testing.assert_close(seen[0][1:], seen[1][1:], atol=2e-3, rtol=5e-2)
    assert ("was rescued in fp32" in caplog.text) == (side != "gradient")


def test_a_nan_in_a_manual_step_changes_nothing_and_a_bug_is_raised():
    module, clean = Gan(), None
    trainer = fit(module, GuardedPrecision("fp16"), batches(3, {2: NAN}))
    clean = Gan()
    wanted = fit(clean, GuardedPrecision("fp16"), batches(2))
    assert_same(module.state_dict(), clean.state_dict())
    assert_same(dict(trainer.callback_metrics), dict(wanted.callback_metrics))
    module.gains = None
    with pytest.raises(AttributeError, match="has no attribute 'get'"):
        fit(module, GuardedPrecision("fp16"), batches(1))


@pytest.mark.parametrize("make", [Module, Gan])
def test_a_hidden_overflow_is_found(make, caplog):
    class Aligning(make):
        def __init__(self):
            super().__init__()
            self.aligner = Aligner().requires_grad_(False)

        def training_step(self, batch, index):
            self.aligner(batch)
            return super().training_step(batch, index)

    fit(Aligning(), GuardedPrecision("fp16"), batches(10))
    assert "Promoted to fp32 from now on: aligner.forward." in caplog.text


def test_what_cannot_be_guarded_is_refused_by_name():
    class Fetching(Module):
        def training_step(self, dataloader_iter):
            return super().training_step(*next(dataloader_iter)[:2])

    with pytest.raises(ValueError, match="takes dataloader_iter"):
        fit(Fetching(), GuardedPrecision(), batches(1))
    with pytest.raises(TypeError, match="gradient_clip_val"):
        GuardedPrecision(max_grad_norm=1)
    with pytest.raises(TypeError, match="retyr"):
        GuardedPrecision(retyr=False)
    with pytest.raises(ValueError, match="16-true"):
        GuardedPrecision("16-true")


def test_what_a_step_does_in_place_counts_once():
    class InPlace(Module):
        def training_step(self, batch, index):
            self.net.calls = getattr(self.net, "calls", 0) + 1
            loss = error(self.net(batch.mul_(2)))
            self.log_dict({"first": loss, "size": batch.abs().mean()})
            loss += 100
            return loss

    module, data = InPlace(), batches(2, {1: OVERFLOW})
    logged = fit(module, GuardedPrecision("fp16"), data).callback_metrics
    assert (module.net.calls, logged["first"] < 1) == (2, True)
    assert logged["size"] == 2 * batches(2, {1: OVERFLOW})[1].abs().mean()


def test_an_optimizer_that_lightning_does_not_know_learns_too():
    class Hidden(Gan):
        def configure_optimizers(self):
            (known, self.hidden), schedulers = super().configure_optimizers()
            return [known], schedulers

        def optimizers(self, use_pl_optimizer):
            return super().optimizers(), self.hidden

    weights = []
    for make in (Gan, Hidden):
        module = make()
        fit(module, GuardedPrecision("fp16"), batches(3, {1: OVERFLOW}))
        weights.append(module.state_dict())
    assert_same(*weights)


def test_a_loss_of_zero_passes_a_batch_over():
    class Zero(Module):
        def training_step(self, batch, index):
            return torch.tensor(0.0, requires_grad=True)

    assert fit(Zero(), GuardedPrecision("fp16"), batches(2)).global_step == 2


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda self, x: self.gan.critic(x).sum().backward(), "Call self.manual_backward"),
        (lambda self, x: self.manual_backward(self.gan.critic(x), x[:, :1]), "needs a scalar"),
        (lambda self, x: self.gan.critic(x).detach().bfloat16().numpy(), "BFloat16"),
    ],
)
def test_a_mistake_in_a_manual_step_is_named(after, message):
    class Mistaken(Gan):
        def training_step(self, batch, index):
            super().training_step(batch, index)
            after(self, batch)

    with pytest.raises(Exception, match=message):
        fit(Mistaken(), GuardedPrecision("bf16"), batches(1))


@pytest.mark.slow
def test_two_ranks(tmp_path):
    result = torchrun("tests.integrations.modules", tmp_path)
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert_same(first, second)
    for kind, count in (("Module", 8), ("OwnStep", 8), ("Gan", 10)):
        assert_same(first["healthy", kind], first["own", kind])
        assert all(x.isfinite().all() for x in first["faults", kind][0])
        assert first["faults", kind][1] == count
    assert "Step 2 was rescued in fp32: on rank 1" in result.stderr
