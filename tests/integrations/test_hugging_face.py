"""`GuardedTrainer`, and `StepGuard` on what Accelerate has prepared, beside their own AMP."""

import json

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from ampkit import StepGuard
from ampkit.integrations.transformers import GuardedTrainer
from tests.helpers import assert_same
from tests.integrations.nets import NAN, OVERFLOW, Net, batches, error, same_kernels

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["bf16", "fp16"])
def precision(request, device):
    if (request.param, device.type) == ("fp16", "cpu"):
        pytest.skip("On a CPU, Accelerate's fp16 is fp32")
    return request.param


def prepared(precision, device, data, count):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(
        cpu=device.type == "cpu", mixed_precision=precision, gradient_accumulation_steps=count
    )
    net = Net()
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return accelerator, *accelerator.prepare(net, optimizer, scheduler, DataLoader(data, None))


def test_accelerates_loop_gives_the_same_weights(precision, device):
    seen = []
    for guarded in (False, True):
        accelerator, net, optimizer, scheduler, loader = prepared(precision, device, batches(11), 3)
        guard = StepGuard(net, optimizer, precision="auto", scheduler=scheduler)
        results, basis = [], torch.eye(4, device=device) * 1.001
        for x in loader:
            with accelerator.accumulate(net), same_kernels(precision, device):
                if guarded:
                    results.append(guard.step(lambda: error(net(x) @ basis)))  # noqa: B023
                    continue
                accelerator.backward(error(net(x) @ basis))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        seen.append([net.state_dict(), scheduler.get_last_lr()])
    assert_same(*seen)
    assert [n for n, x in enumerate(results) if x.applied] == [2, 5, 8, 10]
    assert all(x.applied != x.accumulated for x in results)
    assert (guard.precision, guard.scaler is accelerator.scaler) == (precision, precision == "fp16")
    assert all(x.grad is None for x in net.parameters())


def test_under_accelerate_the_retry_is_in_fp32(precision, device):
    _, net, optimizer, _, loader = prepared(precision, device, batches(1), 1)
    net.first.register_forward_hook(lambda *call: call[2] / (call[2].element_size() - 2))
    result = StepGuard(net, optimizer, precision=precision).step(lambda: error(net(*loader)))
    assert (result.applied, result.retried) == (True, True)
    assert "keep first in fp32" in result.diagnosis


def test_another_precision_than_accelerates_is_refused():
    _, net, optimizer, *_ = prepared("bf16", torch.device("cpu"), batches(1), 1)
    with pytest.raises(ValueError, match="Accelerate has mixed_precision='bf16'"):
        StepGuard(net, optimizer, precision="fp16")


class Model(Net):
    def forward(self, x):
        return {"loss": error(super().forward(x[0]))}


def train(kind, folder, precision, data, device="cpu", resume=None, callbacks=None, **settings):
    AcceleratorState._reset_state(reset_partial_state=True)
    settings = {"num_train_epochs": 1, "save_strategy": "no", "logging_steps": 1} | settings
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        learning_rate=1e-2,
        train_sampling_strategy="sequential",
        use_cpu=torch.device(device).type == "cpu",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        **{precision: True},
        **settings,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # With more, the Trainer would use DataParallel.
    trainer = kind(Model(), arguments, train_dataset=[{"x": x} for x in data], callbacks=callbacks)
    with same_kernels(precision, device):
        trainer.train(resume)
    return trainer


def test_the_trainer_gives_the_same_weights_logs_and_callbacks(tmp_path, precision, device):
    seen = []
    for kind in (Trainer, GuardedTrainer):
        calls = []

        class Noting(TrainerCallback):
            def on_pre_optimizer_step(self, *_, model, calls=calls, **__):
                calls.append(model.last.bias.grad.clone())

        settings = {"gradient_accumulation_steps": 3, "max_grad_norm": 0.05, "num_train_epochs": 2}
        trainer = train(
            kind, tmp_path, precision, batches(11), device, callbacks=[Noting], **settings
        )
        logs = [[row[x] for x in ("loss", "grad_norm")] for row in trainer.state.log_history[:-1]]
        seen.append([trainer.model.state_dict(), calls, logs])
    assert len(calls) == 8
    assert_same(*seen)


def test_the_trainer_rescues_skips_and_holds_its_schedule(tmp_path, device, caplog):
    trainer = train(GuardedTrainer, tmp_path, "fp16", batches(4, {1: OVERFLOW, 2: NAN}), device)
    assert "Step 2 was rescued in fp32" in caplog.text
    assert "Step 3 was skipped" in caplog.text
    assert {int(x["step"]) for x in trainer.optimizer.state.values()} == {3}
    assert (trainer.state.global_step, trainer.lr_scheduler.last_epoch) == (4, 3)
    assert all(x.isfinite().all() for x in trainer.model.state_dict().values())


def test_a_resumed_trainer_has_the_guards_state_and_a_plain_one_can_go_on(tmp_path, device):
    data = batches(6, dict.fromkeys(range(6), OVERFLOW))
    saving = {"save_strategy": "steps", "save_steps": 4}
    whole = train(GuardedTrainer, tmp_path, "fp16", data, device, **saving)
    path = tmp_path / "checkpoint-4"
    stored = json.loads((path / "trainer_state.json").read_text())["stateful_callbacks"]
    assert stored["StepGuard"]["doctor"]["names"] == list(whole.guard.promoted) != []
    resumed = train(GuardedTrainer, tmp_path, "fp16", data, device, resume=str(path))
    assert_same(*([x.model.state_dict(), x.guard.state_dict()] for x in (whole, resumed)))
    assert train(Trainer, tmp_path, "fp16", data, device, resume=str(path)).state.global_step == 6


def test_a_step_that_goes_round_the_guard_is_refused(tmp_path):
    class Own(GuardedTrainer):
        def training_step(self, model, inputs, *_):
            loss = self.compute_loss(model, inputs)
            self.accelerator.backward(loss)
            return loss.detach()

    with pytest.raises(RuntimeError, match="gone round the guard"):
        train(Own, tmp_path, "bf16", batches(1))
    theirs = type("Theirs", (Trainer,), {"training_step": Own.training_step})
    with pytest.raises(TypeError, match="Put Theirs first"):
        train(type("Mine", (GuardedTrainer, theirs), {}), tmp_path, "bf16", batches(1))


def test_a_bare_guard_in_a_training_step_is_not_applied_twice(tmp_path):
    class Own(Trainer):
        def training_step(self, model, inputs, *_):
            guard = StepGuard(model, self.optimizer, precision="bf16")
            return torch.tensor(guard.step(lambda: self.compute_loss(model, inputs)).loss)

    trainer = train(Own, tmp_path, "bf16", batches(4), gradient_accumulation_steps=1)
    assert {int(x["step"]) for x in trainer.optimizer.state.values()} == {4}
