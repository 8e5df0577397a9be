import math

import pytest
import torch
from torch import nn
from torch.amp import GradScaler

from ampkit import Loss, StepGuard
from ampkit.precision.emulation import emulated_half
from tests.guard.rig import Rig
from tests.helpers import assert_same

ODD = {"init_scale": 1000.0, "growth_factor": 1.7, "backoff_factor": 0.3, "growth_interval": 3}


@pytest.mark.parametrize("settings", [{"init_scale": 64.0, "growth_interval": 2}, ODD])
def test_healthy_steps_have_the_bits_and_the_scale_of_torchs_own_loop(device, settings):
    stock, scaler = Rig("fp16", device), GradScaler(device.type, **settings)
    scales = []
    for _ in range(12):
        stock.optimizer.zero_grad()
        with emulated_half():
            with torch.autocast(device.type, torch.float16):
                loss = stock.loss()
            scaler.scale(loss).backward()
        scaler.step(stock.optimizer)
        scaler.update()
        stock.scheduler.step()
        scales.append(scaler.get_scale())
    own = GradScaler(device.type, **settings)
    rig = Rig("fp16", device, scaler=own)
    for scale in scales:
        with emulated_half():
            assert not rig.guard.step(rig.loss).retried
        assert rig.guard.scale == scale
    assert len(set(scales)) > 3
    assert rig.guard.scaler is own
    assert own.state_dict() == scaler.state_dict()
    assert_same(rig.state(), stock.state())


def test_a_users_scaler_backs_off_by_its_own_factor_and_only_for_the_scale(device):
    rig = Rig("fp16", device, scaler=GradScaler(device.type, **ODD))
    assert rig.guard.step(rig.forward_overflow).retried
    assert rig.guard.scale == 1000
    assert rig.guard.step(rig.backward_overflow).retried
    assert rig.guard.scale == 300
    for _ in range(6):
        rig.guard.step(rig.backward_overflow)
    assert rig.guard.scale == 1


def test_a_scale_that_the_user_sets_between_steps_is_used(device):
    rig, seen = Rig("fp16", device), []
    rig.guard.step(rig.loss)
    rig.guard.scaler.update(8.0)

    def closure():
        loss = rig.loss()
        loss.register_hook(lambda gradient: seen.append(gradient.item()))
        return loss

    rig.guard.step(closure)
    assert seen == [8.0]


@pytest.mark.parametrize(("saved", "loaded"), [(1000.0, 1000.0), (0.0, 1.0), (2.0**100, 2.0**24)])
def test_a_grad_scalers_state_loads_within_the_bounds(saved, loaded):
    state = GradScaler("cpu", **ODD).state_dict() | {"scale": saved, "_growth_tracker": 2}
    rig = Rig("fp16")
    rig.guard.load_state_dict(state)
    assert rig.guard.scaler.state_dict() == state | {"scale": loaded}


def test_the_state_of_a_disabled_scaler_changes_nothing():
    rig = Rig("fp16")
    rig.guard.step(rig.backward_overflow)
    rig.guard.load_state_dict(GradScaler("cpu", enabled=False).state_dict())
    assert rig.guard.scale == 2.0**15


def test_a_scaler_that_cannot_serve_is_refused():
    with pytest.raises(ValueError, match=r'disabled.*Pass GradScaler\("cpu"\)'):
        Rig("fp16", scaler=GradScaler("cpu", enabled=False))
    with pytest.raises(ValueError, match="Give growth_interval to your GradScaler"):
        Rig("fp16", scaler=GradScaler("cpu"), growth_interval=5)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: Loss({"mel": x / 4 + 1}, 10)])
def test_a_closure_that_scales_its_own_loss_is_refused(precision, given, wrap):
    scaler, stock = GradScaler("cpu", 2.0), GradScaler.scale
    rig = Rig(precision, scaler=scaler if given else None)
    before = rig.state()
    with pytest.raises(ValueError, match="Return it unscaled"):
        rig.guard.step(lambda: wrap(scaler.scale(rig.loss())))
    assert_same(rig.state(), before)
    assert GradScaler.scale is stock


def test_a_disabled_scaler_in_the_closure_does_no_harm():
    rig = Rig("bf16")
    assert rig.guard.step(lambda: rig.guard.scaler.scale(rig.loss())).applied


def test_a_gradient_penalty_may_use_the_scaler(device):
    rig = Rig("fp16", device, scaler=GradScaler(device.type, 16.0))
    scaler, weight = rig.guard.scaler, rig.model[3].weight

    def closure():
        loss = rig.loss()
        (gradient,) = torch.autograd.grad(scaler.scale(loss), weight, create_graph=True)
        return loss + (gradient / scaler.get_scale()).square().sum()

    result = rig.guard.step(closure)
    assert (result.applied, result.retried) == (True, False)


def test_complex_and_sparse_gradients_are_unscaled():
    model = nn.Embedding(3, 1, sparse=True)
    model.gain = nn.Parameter(torch.tensor(1 + 0j))
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), 0.1), precision="fp16")
    result = guard.step(lambda: 3 * model(torch.tensor([1])).sum() + 4 * model.gain.real)
    assert (result.grad_norm, result.retried) == (5, False)


def test_the_scale_moves_as_grad_scalers_does():
    rig = Rig("fp16", retry=False, growth_interval=3)
    weight = nn.Parameter(torch.ones(()))
    optimizer, scaler = (
        torch.optim.SGD([weight], 0.0),
        torch.amp.GradScaler("cpu", growth_interval=3),
    )
    for overflows in [0, 0, 1, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 0]:
        rig.guard.step(rig.backward_overflow if overflows else rig.loss)
        optimizer.zero_grad()
        scaler.scale(weight * (math.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert rig.guard.scale == scaler.get_scale()


def test_the_scale_has_a_floor_and_a_cap():
    rig = Rig("fp16", growth_interval=1)
    assert all(rig.guard.step(rig.backward_overflow).applied for _ in range(30))
    assert rig.guard.scale == 1.0
    for _ in range(30):
        rig.guard.step(lambda: 0 * rig.loss())
    assert rig.guard.scale == 2.0**24


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_there_is_no_scale_outside_fp16(precision):
    rig = Rig(precision, growth_interval=1, retry=False)
    for closure in (rig.loss, rig.nan_input):
        rig.guard.step(closure)
        assert rig.guard.scale == 1.0


def test_the_scale_still_grows_after_a_resume_with_a_shorter_interval():
    first, second = Rig("fp16"), Rig("fp16", growth_interval=2)
    second.guard.load_state_dict(first.guard.state_dict() | {"scale": 4.0, "clean_steps": 5})
    second.guard.step(second.loss)
    assert second.guard.scale == 8


def test_a_scale_that_is_counted_on_the_host_moves_as_one_that_the_user_holds(device):
    private, held = (Rig("fp16", device, growth_interval=3) for _ in range(2))
    scaler = held.guard.scaler
    for name in ["loss"] * 4 + ["backward_overflow", "loss", "nan_input"] + ["loss"] * 3:
        for rig in (private, held):
            rig.guard.step(getattr(rig, name))
        assert private.guard.state_dict()["clean_steps"] == scaler.state_dict()["_growth_tracker"]
        assert private.guard.scale == scaler.get_scale()
    assert private.guard.scaler.state_dict() == scaler.state_dict()
