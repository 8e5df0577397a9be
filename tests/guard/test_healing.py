import copy

import pytest
import torch
from torch import nn

from ampkit import StepGuard
from ampkit.numerics import MDNHead, mdn_nll
from tests.guard.rig import Rig


class Loud(nn.Module):
    """`big`'s output always passes 65,504, and only `small` brings it down again."""

    def __init__(self):
        super().__init__()
        self.first, self.big, self.relu = nn.Linear(4, 16), nn.Linear(16, 16), nn.ReLU()
        self.small, self.norm, self.last = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1)
        with torch.no_grad():
            self.big.weight *= 2e5
            self.first.weight *= 10

    def forward(self, x):
        return self.last(self.norm(self.small(self.relu(self.big(self.first(x))))))


def fit(model, steps, state=None, **options):
    device = model.first.weight.device
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(1)).to(device)
    guard = StepGuard(model, torch.optim.Adam(model.parameters(), 3e-3), **options)
    if state:
        guard.load_state_dict(state)
    return guard, [
        guard.step(lambda: (model(x).float() - x[:, :1]).square().mean()) for _ in range(steps)
    ]


def test_a_layer_that_always_overflows_is_promoted_and_the_loss_follows_fp32(device, caplog):
    model, dtypes = Loud().to(device), {}
    _, exact = fit(copy.deepcopy(model), 80, precision="fp32")
    guard, results = fit(model, 80)
    assert {"big", "small"} <= set(guard.promoted) <= {"big", "small", "norm"}
    assert [x.retried for x in results[:3]] == [True] * 3
    assert not any(x.retried for x in results[10:])
    assert results[-1].loss == pytest.approx(exact[-1].loss, rel=0.05)
    assert results[-1].loss < results[0].loss / 5
    assert "Promoted to fp32 from now on" in results[2].notices[0] in caplog.text
    for name in ("first", "last"):
        model.get_submodule(name).register_forward_hook(lambda m, _, y: dtypes.update({m: y.dtype}))
    fit(model, 1)
    assert list(dtypes.values()) == [torch.float16] * 2


def test_a_promotion_survives_a_resume_and_can_be_turned_off(device):
    guard, _ = fit(Loud().to(device), 10)
    resumed, results = fit(Loud().to(device), 3, guard.state_dict())
    assert (resumed.promoted, any(x.diagnosis for x in results)) == (guard.promoted, False)
    off, results = fit(Loud().to(device), 6, guard.state_dict(), promote=False)
    assert (off.promoted, all(x.retried for x in results)) == ((), True)


def test_an_overflow_between_layers_promotes_the_layer_before_and_not_the_model(device):
    class Squares(Loud):
        def forward(self, x):
            hidden = 100 * self.first(x)
            return self.last(hidden * hidden / 1e6)

    assert fit(Squares().to(device), 5)[0].promoted == ("first",)


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_overflow_in_the_loss_promotes_only_the_last_layer(wrapped):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
    model = nn.Sequential(model) if wrapped else model
    guard, x = StepGuard(model, torch.optim.SGD(model.parameters(), 1e-9)), torch.randn(8, 4)
    for _ in range(3):
        guard.step(lambda: ((model(x) - 400) * (model(x) - 400)).float().mean())
    assert guard.promoted == ("0." * wrapped + "1.1",)


def test_earlier_rescues_do_not_put_a_promotion_off(device):
    rig = Rig("fp16", device)
    for _ in range(30):
        rig.guard.step(rig.backward_overflow)
        rig.guard.step(rig.loss)
    steps = [rig.guard.step(rig.forward_overflow) for _ in range(8)]
    assert (rig.guard.promoted, steps[-1].retried) == (("0",), False)


def test_a_promotion_survives_a_change_of_wrapper():
    guard, _ = fit(Loud(), 4)
    wrapped = nn.ModuleDict({"module": Loud()})
    resumed = StepGuard(wrapped, torch.optim.Adam(wrapped.parameters()))
    resumed.load_state_dict(guard.state_dict())
    assert resumed.promoted == tuple(f"module.{name}" for name in guard.promoted)


def test_a_generators_overflow_does_not_poison_the_critic_of_another_guard(device):
    critic, generator = Rig("fp16", device), nn.Linear(4, 4).to(device)
    guard = StepGuard(generator, torch.optim.Adam(generator.parameters()))
    critic.guard.step(critic.loss)
    assert guard.step(lambda: critic.model(generator(1e6 * critic.x)).float().mean()).retried
    assert all(buffer.isfinite().all() for buffer in critic.model.buffers())


def test_a_buffer_that_was_poisoned_outside_the_guard_is_named():
    rig = Rig("bf16")
    rig.nan_input()
    (notice,) = notices(rig.guard, rig.loss, 10)
    assert "Buffer 1.running_mean holds NaN" in notice


def test_one_batch_with_no_gradient_and_a_probe_that_does_not_fit_are_no_alarm():
    rig = Rig("fp16")

    def half_only():
        if not torch.is_autocast_enabled("cpu"):
            raise torch.OutOfMemoryError
        return 0 * rig.loss()

    given = [notices(rig.guard, closure, n) for closure, n in ((rig.loss, 9), (half_only, 2))]
    assert given == [[], []]


def test_one_rescue_promotes_nothing_and_neither_do_skips():
    rig = Rig("fp16")
    for closure in (rig.forward_overflow, *[rig.nan_input] * 5):
        rig.guard.step(closure)
    assert rig.guard.promoted == ()


def notices(guard, closure, steps):
    return [notice for _ in range(steps) for notice in guard.step(closure).notices]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_gradients_that_underflow_are_warned_of_once(device, precision):
    rig = Rig(precision, device)
    given = [x for x in notices(rig.guard, lambda: 1e-14 * rig.loss(), 12) if "underflow" in x]
    assert len(given) == (precision == "fp16")
    assert all("such as 0.weight" in x and "Use precision=" in x for x in given)


def test_a_scale_that_is_stuck_at_its_floor_is_warned_of_once():
    rig = Rig("fp16")
    (notice,) = notices(rig.guard, rig.backward_overflow, 35)
    assert "stuck at its floor" in notice


@pytest.mark.parametrize(
    ("cause", "message"), [("rate", "learning rate of 0"), ("detach", "no gradient")]
)
def test_a_group_that_never_updates_is_named(cause, message):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(8, 4)
    rate = 0.0 if cause == "rate" else 0.01
    groups = [{"params": model[1].parameters()}, {"params": model[0].parameters(), "lr": rate}]
    guard = StepGuard(model, torch.optim.AdamW(groups), precision="bf16")
    between = torch.Tensor.detach if cause == "detach" else torch.Tensor.clone
    (notice,) = notices(guard, lambda: model[1](between(model[0](x))).float().square().mean(), 45)
    assert "group 1 of optimizer main, which holds 0.weight, never updates" in notice
    assert message in notice


@pytest.mark.parametrize("dim_wise", [False, True])
def test_sigmas_at_their_floor_are_named_by_output(dim_wise):
    head, x = MDNHead(4, 3, 2, dim_wise=dim_wise), torch.randn(1, 20, 4)
    with torch.no_grad():
        head.log_sigma.bias.view(2, 3)[:, 1] = -20.0
    guard = StepGuard(head, torch.optim.Adam(head.parameters()), precision="fp32")
    (notice,) = notices(guard, lambda: mdn_nll(*head(x), x[..., :3]).mean(), 10)
    assert "collapsed to their floor for 1 of 3 outputs, such as 1." in notice


def test_a_healthy_run_has_no_alarm(device):
    rig = Rig("fp16", device)
    assert notices(rig.guard, rig.loss, 45) == []
