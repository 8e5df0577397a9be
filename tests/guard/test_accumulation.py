"""`guard.backward`, which is a step without the update, and what a step leaves behind."""

import math
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ampkit import Loss, StepGuard
from tests.guard.rig import Rig
from tests.helpers import PRECISIONS, assert_same


def gradients(rig):
    return [None if x.grad is None else x.grad.clone() for x in rig.model.parameters()]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_gradients_add_up_unscaled_and_the_weights_wait(precision, device):
    rig = Rig(precision, device)
    weights, parts = [x.detach().clone() for x in rig.model.parameters()], []
    for seed in range(3):
        torch.manual_seed(seed)
        rig.guard.backward(rig.loss)
        parts.append(gradients(rig))
        rig.optimizer.zero_grad()
    results = []
    for seed in range(3):
        torch.manual_seed(seed)
        results.append(rig.guard.backward(rig.loss, last=seed == 2))
    assert [(x.accumulated, x.applied) for x in results] == [(True, False)] * 2 + [(False, True)]
    assert_same(gradients(rig), [a + b + c for a, b, c in zip(*parts, strict=True)])
    assert_same(list(rig.model.parameters()), weights)


def test_a_rescue_keeps_the_earlier_micro_batches_and_step_finishes_them(device):
    rig, exact = (
        Rig("fp16", device, optimizer=lambda x: torch.optim.SGD(x, 1e-9)),
        Rig("fp32", device),
    )
    seen = []
    rig.optimizer.register_step_pre_hook(lambda *_: seen.append(gradients(rig)))
    for each in (rig, exact):
        torch.manual_seed(1)
        each.guard.backward(each.loss, last=False)
        torch.manual_seed(2)
        finish = each.guard.step if each is rig else each.guard.backward
        assert finish(each.forward_overflow).retried == (each is rig)
    torch.testing.assert_close(seen[0], gradients(exact), atol=2e-3, rtol=0)
    assert max(x.abs().max() for x in seen[0]) > 0.1


def test_a_bad_micro_batch_is_left_out_and_a_bad_last_one_leaves_no_gradients():
    rig = Rig("fp16")
    rig.guard.backward(rig.loss, last=False)
    before = gradients(rig)
    assert rig.guard.backward(rig.nan_input, last=False).skipped
    with pytest.raises(ZeroDivisionError):
        rig.guard.backward(lambda: 1 / 0, last=False)
    assert_same(gradients(rig), before)
    assert rig.guard.backward(rig.nan_input).skipped
    assert gradients(rig) == [None] * 6


def test_the_scale_grows_by_steps_and_not_by_micro_batches():
    rig = Rig("fp16", growth_interval=2)
    for index in range(6):
        rig.guard.backward(lambda: rig.loss() / 100, last=index % 3 == 2)
    assert rig.guard.scale == 2**17


def test_an_idle_closure_is_no_skip_and_still_ends_a_step():
    rig = Rig("fp16", max_skips_in_a_row=1)
    before, result = rig.state(), rig.guard.step(Loss.idle)
    assert (result.idle, result.applied, result.skipped, result.reason) == (
        True,
        False,
        False,
        None,
    )
    assert_same(rig.state(), before)
    rig.guard.backward(rig.loss, last=False)
    earlier = gradients(rig)
    assert rig.guard.backward(Loss.idle).applied
    assert_same(gradients(rig), earlier)


def test_a_step_leaves_no_gradient_and_spares_those_of_other_optimizers():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))
    guard = StepGuard(model, torch.optim.SGD(model[0].parameters(), 0.1))
    model[1].bias.grad = torch.ones(2)
    assert guard.step(lambda: model(torch.ones(2)).float().sum() / 100).applied
    left = {name: x.grad.tolist() for name, x in model.named_parameters() if x.grad is not None}
    assert left == {"1.bias": [1, 1]}


class Batching:
    """An optimizer wrapper that steps on every other call."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups, self.calls = optimizer, optimizer.param_groups, 0

    def step(self):
        self.calls += 1
        if self.calls % 2:
            self.optimizer.step()


def test_a_wrapper_that_swallows_a_step_is_refused_by_name():
    rig = Rig("fp32")
    guard = StepGuard(rig.model, Batching(rig.optimizer), precision="fp32")
    assert guard.step(rig.loss).applied
    with pytest.raises(RuntimeError, match=r"Batching.step\(\) did not step its Adam"):
        guard.step(rig.loss)
    assert gradients(rig) == [None] * 6


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_autocast_block_in_the_closure_follows_the_guard(precision, device):
    rig, seen = Rig(precision, device), []

    def closure():
        with torch.autocast(device.type, torch.bfloat16):
            seen.append(rig.model[0](rig.x).dtype)
            return rig.loss() * (1 if seen[-1] == torch.float32 else math.inf)

    assert rig.guard.step(closure).applied
    first = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[precision]
    assert (seen[0], seen[:2][-1]) == (first, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        assert rig.model[0](rig.x).dtype == torch.bfloat16


def test_a_sharded_model_is_refused_by_name(monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
        with pytest.raises(ValueError, match="sharded, with DTensor"):
            StepGuard(model, torch.optim.SGD(model.parameters(), 0.1))
    finally:
        distributed.destroy_process_group()
