"""Faults that do not show as a NaN loss: an exception of any kind, and a hidden overflow."""

import copy
import math

import pytest
import torch
from torch import nn

from ampkit import StepGuard
from tests.guard.foreign import Aligner, Flow
from tests.helpers import PRECISIONS, assert_same


def guard_for(model, precision="fp16", **options):
    return StepGuard(
        model, torch.optim.SGD(model.parameters(), 1e-3), precision=precision, **options
    )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_exception_that_follows_from_a_nan_is_blamed_on_its_origin(precision, device):
    model, faults = Flow().to(device), []
    guard, before = guard_for(model, precision, on_fault=faults.append), copy.deepcopy(model)
    hook = model.encoder.register_forward_hook(lambda *call: (call[2] - 100).log())
    result = guard.step(lambda: model(torch.ones(3, 4, device=device)))
    assert (result.skipped, "min()" in result.reason) == (True, True)
    assert (faults[0].cause.module, faults[0].cause.repeatable) == ("encoder", True)
    assert faults[0].cause.what.startswith("log gave NaN")
    assert_same(model.state_dict(), before.state_dict())
    assert not guard.probe(lambda: model(torch.ones(3, 4, device=device))).bug
    hook.remove()


def test_an_exception_that_follows_from_an_overflow_is_rescued_and_healed():
    model = Flow()
    guard = guard_for(model)
    results = [guard.step(lambda: model(torch.full((3, 4), 1e6)) / 100) for _ in range(4)]
    assert [(x.applied, x.retried) for x in results] == [(True, True)] * 3 + [(True, False)]
    assert "encoder, in the forward pass" in results[0].diagnosis
    assert guard.promoted == ("encoder",)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: [0][int(x.long()[0])],
        lambda x: {True: 0}[bool(x[0] == x[0])],
        lambda x: x[x > 0].view(2),
    ],
)
def test_a_nan_in_the_data_may_raise_anything(use):
    model = nn.Linear(2, 1)
    x = torch.full((2,), math.nan)

    def closure(x):
        use(x - 0.5)
        return model(x).sum()

    guard = guard_for(model, "fp32")
    assert guard.step(lambda: closure(torch.ones(2))).applied
    assert "was given an input of shape (2,)" in guard.step(lambda: closure(x)).diagnosis


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_bug_is_still_raised_beside_a_mask_and_a_harmless_nan(precision):
    model = nn.Linear(4, 4)

    def closure():
        x = model(torch.randn(3, 4)).float()
        weights = x.masked_fill(x < 0, -math.inf).softmax(0)
        logs = x.log()
        return (torch.where(x > 0, logs, 0) + weights).view(5).sum()

    with pytest.raises(RuntimeError, match=r"shape '\[5\]' is invalid"):
        guard_for(model, precision).step(closure)


def train(model, steps=11, **options):
    guard = guard_for(model, **options)
    x = torch.randn(30, 4, device=next(model.parameters()).device)
    results = [guard.step(lambda: model(x)) for _ in range(steps)]
    assert not any(result.retried for result in results)
    return guard, [notice for result in results for notice in result.notices], (x @ x.T).argmax(1)


def test_a_hidden_overflow_gets_an_island_that_spares_the_layers(device):
    model = nn.Sequential(Aligner()).to(device)
    _, notices, path = train(model, steps=9)
    assert (notices, (model[0].path == path).float().mean() < 0.5) == ([], True)
    dtypes = {}
    for name in ("text", "exact", "decoders.0"):
        layer = model[0].get_submodule(name)
        layer.forward = lambda x, name=name, stock=layer.forward: (
            dtypes.setdefault(name, []).append(y := stock(x)) or y
        )
    guard, (notice,), path = train(model)
    assert "without reaching the loss, in 0.forward (foreign.py:" in notice
    assert guard.promoted == ("0.forward",)
    assert torch.equal(model[0].path, path)
    assert [x[-1].dtype for x in dtypes.values()] == [torch.float16, torch.float32, torch.float16]

    fresh = nn.Sequential(Aligner())
    guard_for(fresh).load_state_dict(guard.state_dict())
    assert train(copy.deepcopy(fresh))[1] == []


def test_an_island_that_would_break_a_checkpoint_is_passed_over():
    model = nn.Sequential(Aligner(checkpointed=True))
    model.register_parameter("other", nn.Parameter(torch.ones(1)))
    assert train(model)[0].promoted == ("0",)


def test_without_promotion_a_hidden_overflow_is_only_named():
    guard, (notice,), _ = train(Aligner(), promote=False)
    assert ("Put that code in an fp32_island" in notice, guard.promoted) == (True, ())


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float16).min])
def test_a_mask_is_no_hidden_overflow(fill):
    class Masked(nn.Linear):
        def forward(self, x):
            scores = super().forward(x) - 100
            mask = torch.zeros_like(scores).masked_fill(torch.arange(4) > 1, fill)
            return (scores + mask).softmax(1)[:, 0].float().mean() / 100

    assert train(Masked(4, 4))[1] == []


def test_a_backward_overflow_that_no_scale_avoids_gets_an_island_and_the_scale_back():
    class Norm(nn.Module):
        """On padding its variance is 0, and the cube in rsqrt's derivative overflows fp16."""

        def forward(self, x):
            return x * (x.square().mean(1, keepdim=True) + 1e-4).rsqrt()

    model = nn.Sequential(nn.Linear(4, 4, bias=False), Norm(), nn.Linear(4, 1))
    guard, x = guard_for(model), torch.randn(3, 4) * torch.arange(3)[:, None]
    results = [guard.step(lambda: model(x).float().mean() / 1000) for _ in range(22)]
    assert all(result.applied for result in results)
    assert (guard.promoted, results[-1].retried, guard.scale) == (("1",), False, 2**16)


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.initialized = nn.Parameter(torch.ones(())), False

    def forward(self, x):
        if not self.initialized:
            self.gain.data, self.initialized = 1 / x.detach().float().abs().max(), True
        return x * self.gain


def test_a_rescue_keeps_a_data_dependent_initialisation():
    model = nn.Sequential(ActNorm(), nn.Linear(1, 1))
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), 0.0))
    assert guard.step(lambda: 1e3 * model(torch.full((1,), 50.0)).float().sum()).retried
    assert (model[0].gain.item(), model[0].initialized) == (pytest.approx(0.02), True)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("is_part", [False, True])
def test_a_frozen_model_with_half_weights_runs_in_an_fp32_pass(precision, is_part, device):
    model, frozen = (
        nn.Linear(4, 4).to(device),
        nn.Linear(4, 4).half().requires_grad_(False).to(device),
    )
    whole = nn.Sequential(model, frozen) if is_part else model

    def closure():
        x = torch.full((4,), 1e6, device=device)
        if is_part:
            return whole(x).float().mean()
        with torch.no_grad(), torch.autocast(device.type, torch.float16):
            target = frozen(x)
        return (model(x).float() - target).abs().mean()

    result = StepGuard(whole, torch.optim.SGD(model.parameters(), 0.0), precision=precision).step(
        closure
    )
    assert (result.applied, result.retried) == (True, precision == "fp16")


def test_a_bug_whose_shape_depends_on_a_mask_is_raised():
    model = nn.Linear(4, 4)

    def closure():
        scores = model(torch.ones(4)).masked_fill(torch.arange(4) > 1, -math.inf)
        return scores[scores.isfinite()].view(4).sum()

    with pytest.raises(RuntimeError, match="is invalid for input of size 2"):
        guard_for(model).step(closure)
