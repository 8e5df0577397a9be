"""The fused head, as a CPU kernel and as torch operations, against the plain one."""

import math

import pytest
import torch
from torch import nn

from ampkit.numerics import MDNHead
from ampkit.precision.emulation import emulated_half
from ampkit.precision.execution import plain_path
from ampkit.recipes.mdn_svs.fused import head as fused
from ampkit.recipes.mdn_svs.fused import head_kernel
from ampkit.recipes.mdn_svs.fused.head import Costs
from ampkit.recipes.mdn_svs.losses import head_losses
from tests.helpers import autocast, relative_error, torch_threads

COLUMNS, VOICING = 5, 3


@pytest.fixture(autouse=True, params=["kernel", "torch"])
def _implementation(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(head_kernel, "solve_in_chunks", lambda x, **_: fused._solve(x))


@pytest.fixture(params=[True, False], ids=["dim_wise", "joint"])
def head(request):
    return MDNHead(8, COLUMNS, 4, dim_wise=request.param)


def results(head, hidden, target, voicing=VOICING, dtype=torch.float32):
    """Return the losses and all gradients. In float64, they are the plain path's."""
    generator = torch.Generator().manual_seed(0)
    shares = torch.rand(len(target), generator=generator).to(dtype)
    costs = Costs(torch.rand(2, COLUMNS, generator=generator).to(dtype), voicing, 0.3)
    hidden, head = hidden.to(dtype, copy=True).requires_grad_(), head.to(dtype)
    with plain_path(dtype == torch.float64):
        *losses, miss = head_losses(head, hidden, target.to(dtype), shares, costs)
    gradients = torch.autograd.grad(512 * sum(losses), [hidden, *head.parameters()])
    kept = [column for column in range(COLUMNS) if column != voicing]
    return [x.detach().double() for x in (*losses, miss[:, kept], *gradients)]


def assert_equals_plain(head, hidden, target, voicing=VOICING, tolerance=2e-5):
    fast = results(head, hidden, target, voicing)
    plain = results(head, hidden, target, voicing, torch.float64)
    # A gradient that cancels to nothing is compared with the size of the others.
    floor = 1e-2 * max(x.norm() for x in plain[4:])
    for index, (ours, theirs) in enumerate(zip(fast, plain, strict=True)):
        assert (ours - theirs).norm() <= tolerance * max(theirs.norm(), floor if index > 3 else 0)


@pytest.mark.parametrize("dim_wise", [True, False])
@pytest.mark.parametrize(
    ("components", "frames", "voicing", "threads"),
    [(1, 1, 0, 1), (2, 225, COLUMNS - 1, 2), (4, 1000, VOICING, 3), (9, 31, None, 1)],
)
def test_any_size_on_any_number_of_threads(dim_wise, components, frames, voicing, threads):
    head = MDNHead(8, COLUMNS, components, dim_wise=dim_wise)
    with torch_threads(threads):
        assert_equals_plain(head, torch.randn(frames, 8), torch.randn(frames, COLUMNS), voicing)


@pytest.mark.parametrize("log_sigma", [90, -90])
def test_an_extreme_sigma_is_pushed_back_by_a_distant_target(head, log_sigma):
    nn.init.constant_(head.log_sigma.bias, log_sigma)
    hidden, target = torch.rand(9, 8), torch.full((9, COLUMNS), 100.0)
    assert_equals_plain(head, hidden, target, None, 1e-4)
    assert results(head, hidden, target, None)[8].sum().sign() == math.copysign(1, log_sigma)


def test_a_floored_sigma_is_not_pushed_lower(head):
    nn.init.constant_(head.log_sigma.bias, -90)
    for parameter in head.mu.parameters():
        nn.init.zeros_(parameter)
    arguments = (head, torch.rand(9, 8), torch.zeros(9, COLUMNS), None)
    fast, plain = results(*arguments), results(*arguments, torch.float64)
    assert relative_error(fast[0], plain[0]) < 1e-6
    assert not fast[8].any()


def test_the_weights_are_not_lost_beside_a_distant_target(head):
    """The components are alike, so the responsibilities are the weights, however far they are."""
    for parameter in (*head.mu.parameters(), *head.log_sigma.parameters()):
        nn.init.zeros_(parameter)
    arguments = (head, torch.randn(9, 8), torch.full((9, COLUMNS), 1e5), None)
    fast, plain = results(*arguments), results(*arguments, torch.float64)
    assert relative_error(fast[10], plain[10]) < 1e-5


def test_extreme_logits_are_exact(head):
    with torch.no_grad():
        head.log_pi.bias.view(4, -1)[1:3] += torch.tensor([[200.0], [-1e4]])
        head.mu.bias.view(4, -1)[:, VOICING] = 120
    assert_equals_plain(head, torch.randn(40, 8), torch.randn(40, COLUMNS), tolerance=1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", ["hidden", "target", "voicing", "log_pi", "log_sigma", "mu"])
def test_nothing_that_spoils_the_plain_loss_is_hidden(head, where, value):
    hidden, target = torch.randn(300, 8), torch.randn(300, COLUMNS)
    places = {"hidden": hidden[-1], "target": target[-1], "voicing": target[-1, VOICING:]}
    places |= {name: layer.bias.detach()[1:] for name, layer in head.named_children()}
    places[where][0] = value
    fast, plain = results(head, hidden, target), results(head, hidden, target, dtype=torch.float64)
    for part in (slice(3), slice(4, None)):
        is_finite = [all(x.isfinite().all() for x in side[part]) for side in (fast, plain)]
        assert is_finite[0] <= is_finite[1]
    assert not (math.isnan(value) and sum(fast[:3]).isfinite())


def test_in_bf16_only_the_backward_matmuls_are_rounded(head):
    hidden, target = torch.randn(300, 8), torch.randn(300, COLUMNS)
    exact = results(head, hidden, target)
    with emulated_half(), autocast("cpu", torch.bfloat16):
        rounded = results(head, hidden, target)
    torch.testing.assert_close(rounded[:4], exact[:4], rtol=0, atol=0)
    assert 1e-4 < relative_error(rounded[4], exact[4]) < 1e-2
    assert all(relative_error(*x) < 1e-2 for x in zip(rounded[5:], exact[5:], strict=True))


def test_no_frames_give_no_loss_and_no_gradient(head):
    assert not any(x.any() for x in results(head, torch.zeros(0, 8), torch.zeros(0, COLUMNS)))
