"""What a forward pass may change besides ordinary buffers, and micro-batches with no frames."""

import math

import pytest
import torch
from torch import nn

from ampkit import Loss, StepGuard
from tests.guard.rig import Rig
from tests.helpers import PRECISIONS, assert_same, state_of


class Quantiser(nn.Module):
    def __init__(self, codebook, update):
        super().__init__()
        self.encoder, self.codebook, self._update = nn.Linear(4, 4), codebook, update

    def forward(self, x, gain=1.0):
        hidden = self.encoder(x)
        loss = (hidden.float() - self.codebook.weight[0].detach()).square().mean()
        self._update(self.codebook.weight, (hidden * gain / gain).detach().float().mean(0))
        return loss


def in_place(weight, mean):
    weight.data.lerp_(mean, 0.1)


def by_assignment(weight, mean):
    weight.data = weight.data.lerp(mean, 0.1)


def without_gradients(weight, mean):
    with torch.no_grad():
        weight.lerp_(mean, 0.1)


@pytest.mark.parametrize("update", [in_place, by_assignment, without_gradients])
@pytest.mark.parametrize("make", [lambda: nn.Embedding(40_000, 4), lambda: nn.Linear(4, 8)])
def test_a_codebook_that_overflows_is_restored_and_updated_once(update, make):
    states = []
    for precision in ("fp16", "fp32"):
        torch.manual_seed(0)
        model, x = Quantiser(make(), update), torch.randn(8, 4)
        guard = StepGuard(
            model, torch.optim.SGD(model.encoder.parameters(), 0.1), precision=precision
        )
        result = guard.step(lambda model=model, x=x: model(x, gain=2.0**24))
        states.append(model.state_dict())
        if precision == "fp16":
            assert (result.applied, result.retried) == (True, True)
            assert result.reason == "parameter codebook.weight became non-finite"
    assert_same(*states)


def test_a_parameter_that_was_infinite_all_along_is_no_fault():
    rig = Rig("fp32")
    rig.model.mask = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    assert rig.guard.step(rig.loss).applied


def test_nan_in_a_complex_buffer_is_found_and_undone():
    rig = Rig("fp32")
    rig.model.register_buffer("spectrum", torch.ones(3, dtype=torch.complex64))
    before = state_of(rig.model)

    def poisoning():
        rig.model.spectrum[1] = complex(1, math.nan)
        return rig.loss()

    assert rig.guard.step(poisoning).reason == "buffer spectrum became non-finite"
    assert_same(state_of(rig.model), before)
    assert rig.guard.step(rig.loss).applied


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_micro_batch_whose_count_is_a_tensor_of_zero_has_no_weight(precision, place):
    def step(empty):
        rig = Rig(precision)
        closures = [lambda: Loss({"x": rig.loss()}, torch.tensor(32))] * 2
        if empty:
            closures.insert(place, lambda: Loss({"x": rig.loss() * 0 / 0}, torch.tensor(0)))
        result = rig.guard.step(closures)
        return [result.applied, result.retried, result.frames, result.loss, rig.state()]

    assert_same(step(empty=True), step(empty=False))
    assert step(empty=True)[:3] == [True, False, 64]


@pytest.mark.parametrize("frames", [0, torch.tensor(0)])
def test_a_step_with_no_frames_at_all_is_skipped_as_such(frames):
    rig = Rig("fp32")
    result = rig.guard.step(lambda: Loss({"x": rig.loss() * 0 / 0}, frames))
    assert (result.applied, result.reason) == (False, "the batch has no frames")
