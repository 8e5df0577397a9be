"""Several optimizers under one guard, as for Tacotron's stop network."""

import pytest
import torch
from torch import nn

from ampkit import Loss, StepGuard, TrainingDiverged
from tests.helpers import assert_same, state_of


class Pair:
    def __init__(self, precision="fp16", device="cpu", **options):
        self.model = nn.ModuleDict({"voice": nn.Linear(4, 4), "stop": nn.Linear(4, 1)}).to(device)
        self.x = torch.randn(16, 4).to(device)
        self.optimizers = {
            name: torch.optim.SGD(part.parameters(), 0.01) for name, part in self.model.items()
        }
        self.guard = StepGuard(self.model, self.optimizers, precision=precision, **options)

    def step(self, stop_gain=1.0):
        def loss():
            hidden = self.model["voice"](self.x)
            stop = self.model["stop"](hidden.detach()).float()
            terms = {"mel": hidden.float().square().mean(), "stop": stop_gain * stop.mean()}
            return Loss(terms, 16)

        return self.guard.step(loss)


def test_an_overflowing_stop_network_is_named_and_harms_nothing(device, caplog):
    pair = Pair(device=device, max_grad_norm=1.0, growth_interval=10)
    results = [pair.step(stop_gain=1e7) for _ in range(200)]
    assert all(x.applied and x.overflowed == ("stop",) for x in results)
    assert all(x.grad_norms["voice"] > 0 for x in results)
    assert results[-1].terms["mel"] < results[0].terms["mel"] / 2
    assert pair.guard.scale == 1.0
    assert all(parameter.isfinite().all() for parameter in pair.model.parameters())
    assert "gradient norm of objective stop" in caplog.text
    assert "voice" not in caplog.text
    assert not any(pair.step().retried for _ in range(30))
    assert pair.guard.scale == 8.0


def test_without_retries_neither_optimizer_steps_and_the_run_stops_by_name():
    pair = Pair(retry=False)
    before = state_of(pair.model)
    with pytest.raises(TrainingDiverged, match="objective stop"):
        any(pair.step(stop_gain=1e7).applied for _ in range(200))
    assert_same(state_of(pair.model), before)
    assert pair.guard.scale == 1.0


def test_each_objective_is_clipped_by_its_own_norm():
    pair = Pair("fp32", max_grad_norm=5.0)
    before = [parameter.clone() for parameter in pair.model.parameters()]
    result = pair.step(stop_gain=1000.0)
    moves = [
        (new - old).flatten() for new, old in zip(pair.model.parameters(), before, strict=True)
    ]
    assert torch.cat(moves[:2]).norm().item() == pytest.approx(
        0.01 * result.grad_norms["voice"], 1e-3
    )
    assert torch.cat(moves[2:]).norm().item() == pytest.approx(0.01 * 5.0, 1e-3)
    assert result.grad_norm == pytest.approx(sum(x**2 for x in result.grad_norms.values()) ** 0.5)


def test_optimizers_that_share_a_parameter_are_refused():
    model = nn.Linear(1, 1)
    both = {name: torch.optim.SGD(model.parameters(), 0.1) for name in ("main", "stop")}
    with pytest.raises(ValueError, match="main and stop share a parameter"):
        StepGuard(model, both)
