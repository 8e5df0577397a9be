"""Steps that are finite, but far outside their recent history."""

import copy

import pytest
import torch
from torch import nn

from ampkit import Loss, StepGuard
from tests.guard.rig import Rig
from tests.helpers import PRECISIONS, assert_same


def warmed_up(precision="fp32", **options):
    rig = Rig(precision, **options)
    for _ in range(15):
        assert rig.guard.step(rig.loss).applied
    return rig


def fit(precision, distance, wild_step, **options):
    """Fit a line with Adam. Return the results, of which one had its targets times 10,000."""
    torch.manual_seed(0)
    model, truth = nn.Linear(8, 1), torch.randn(8, 1)
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    guard, results = StepGuard(model, optimizer, precision=precision, **options), []
    for step in range(250):
        x = torch.randn(32, 8)
        y = (x @ truth + 0.1 * torch.randn(32, 1)) * (1e4 if step == wild_step else 1)
        results.append(guard.step(lambda x=x, y=y: distance(model(x).float(), y), ids=[step]))
    return results


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("distance", [nn.functional.mse_loss, nn.functional.l1_loss])
def test_a_wild_batch_is_named_and_not_applied(caplog, precision, distance):
    results = fit(precision, distance, wild_step=40)
    assert [step for step, result in enumerate(results) if not result.applied] == [40]
    assert results[40].retried == (precision != "fp32")
    assert "Step 41 (40) was skipped: the loss is" in caplog.text
    assert "times its recent peak" in results[40].diagnosis
    assert results[-1].loss == pytest.approx(fit(precision, distance, None)[-1].loss, rel=0.1)


def test_with_the_check_off_a_wild_batch_is_applied_and_does_harm():
    results = fit("fp32", nn.functional.mse_loss, wild_step=40, spike_factor=None)
    assert all(result.applied for result in results)
    assert results[-1].loss > 10 * fit("fp32", nn.functional.mse_loss, 40)[-1].loss


@pytest.mark.parametrize("precision", PRECISIONS)
def test_healthy_steps_have_the_same_bits_with_the_check_on_or_off(precision):
    states = [warmed_up(precision, spike_factor=factor).state() for factor in (50.0, None)]
    assert_same(*states)


@pytest.mark.parametrize("retry", [True, False])
def test_a_gradient_spike_with_an_ordinary_loss_changes_nothing(retry):
    rig = warmed_up("fp16", retry=retry)
    before, scale, bias = rig.state(), rig.guard.scale, rig.model[3].bias
    result = rig.guard.step(lambda: rig.loss() + 1e3 * (bias - bias.detach()).sum())
    assert (result.applied, rig.guard.scale) == (False, scale)
    assert "the gradient norm is 1e+03" in result.reason
    assert "The largest gradient is 3.bias's" in result.diagnosis
    assert_same(rig.state(), before)


def test_a_spike_that_only_half_precision_has_is_rescued():
    rig = warmed_up("bf16")
    results = [
        rig.guard.step(lambda: rig.loss() * (1e3 if torch.is_autocast_enabled("cpu") else 1))
        for _ in range(6)
    ]
    assert all(x.applied and x.retried and x.loss < 1 for x in results)
    assert 'use precision="fp32"' in results[0].diagnosis


@pytest.mark.parametrize("every", [1, 2, 4])
def test_a_lasting_change_is_accepted_after_three_steps(every):
    rig = warmed_up(max_skips_in_a_row=2)
    gains = [1e3 if step % every == 0 else 1 for step in range(40)]
    results = [rig.guard.step(lambda gain=gain: gain * rig.loss()) for gain in gains]
    assert [n for n, x in enumerate(results) if not x.applied] == [0, every, 2 * every]
    assert not rig.guard.step(lambda: 1e6 * rig.loss()).applied


def test_a_wild_batch_that_comes_every_epoch_is_never_accepted():
    rig = warmed_up()
    gains = [1e4 if step % 8 == 0 else 1 for step in range(64)]
    results = [rig.guard.step(lambda gain=gain: gain * rig.loss()) for gain in gains]
    assert [x.applied for x in results] == [gain == 1 for gain in gains]


def test_a_size_that_the_run_has_lived_through_is_no_spike():
    rig = warmed_up()
    gains = [1e-4] * 250 + [1]
    assert all(rig.guard.step(lambda gain=gain: gain * rig.loss()).applied for gain in gains)


def test_a_loss_that_crosses_zero_or_rests_there_has_no_spike():
    rig = Rig("fp32")
    offsets = [*torch.linspace(2, -2, 80).tolist()]
    assert all(rig.guard.step(lambda x=x: rig.loss() + x).applied for x in offsets)
    hinge = Rig("fp32")
    weights = [1] * 5 + [0] * 60 + [1] * 3
    assert all(hinge.guard.step(lambda x=x: x * hinge.loss()).applied for x in weights)


def test_an_objective_that_starts_late_is_no_spike():
    model = nn.ModuleDict({"a": nn.Linear(2, 1), "b": nn.Linear(2, 1)})
    optimizers = {name: torch.optim.SGD(x.parameters(), 1e-3) for name, x in model.items()}
    guard, x = StepGuard(model, optimizers, precision="fp32"), torch.ones(1, 2)
    for step in range(30):
        names = "ab" if step > 20 else "a"
        assert guard.step(lambda n=names: Loss({k: model[k](x).square() for k in n}, 1)).applied


def test_the_history_is_in_the_guards_state():
    state, fresh = copy.deepcopy(warmed_up().guard.state_dict()), Rig("fp32")
    fresh.guard.load_state_dict(state)
    assert not fresh.guard.step(lambda: 1e4 * fresh.loss()).applied


@pytest.mark.parametrize("factor", [0, 1, -3])
def test_a_factor_that_would_refuse_ordinary_steps_is_refused(factor):
    with pytest.raises(ValueError, match="spike_factor must be above 1"):
        Rig("fp32", spike_factor=factor)
