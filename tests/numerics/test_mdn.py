import math

import pytest
import torch
from torch import distributions

from ampkit.numerics import MDNHead, mdn_nll
from tests.helpers import DTYPES, autocast, relative_error


def reference(logit_pi, log_sigma, mu, target):
    log_prob = distributions.Normal(mu, log_sigma.exp()).log_prob(target.unsqueeze(2))
    log_prob = log_prob.sum(3) if logit_pi.dim() == 3 else log_prob
    return -(log_prob + logit_pi.log_softmax(2)).logsumexp(2)


def one_gaussian(log_sigma, target):
    leaves = [torch.full((1, 1, 1, 1), value, requires_grad=True) for value in (log_sigma, 0.0)]
    with torch.autograd.set_detect_anomaly(True):
        loss = mdn_nll(torch.zeros(1, 1, 1), *leaves, torch.full((1, 1, 1), target))
        loss.sum().backward()
    return loss.item(), leaves[0].grad.item(), leaves[1].grad.item()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim_wise", [False, True])
@pytest.mark.parametrize(("log_sigma", "spread"), [(0, 1), (-3, 8), (20, 100), (100, 100)])
def test_values_and_gradients_match_float64(device, dtype, dim_wise, log_sigma, spread):
    shape = (2, 3, 4, 199)
    inputs = [
        torch.randn(shape if dim_wise else shape[:3]),
        log_sigma + torch.rand(shape) + torch.arange(4.0).view(4, 1),
        spread * torch.randn(shape),
        torch.randn(2, 3, 199),
    ]
    ours = [x.to(device, dtype).requires_grad_() for x in inputs]
    exact = [x.detach().cpu().double().requires_grad_() for x in ours]
    with torch.autograd.set_detect_anomaly(True):
        with autocast(device, dtype):
            got = mdn_nll(*ours)
        got.sum().backward()
    want = reference(*exact)
    want.sum().backward()
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.cpu().double(), want, rtol=1e-4, atol=1e-4)
    for leaf, true in zip(ours, exact, strict=True):
        tolerance = max(1e-3, 2 * torch.finfo(dtype).eps) * true.grad.norm() + 1e-5
        assert (leaf.grad.cpu().double() - true.grad).norm() <= tolerance


def test_a_huge_sigma_falls():
    loss, by_log_sigma, by_mu = one_gaussian(90.0, 100.0)
    assert (loss, by_log_sigma, by_mu) == pytest.approx((90.9189, 1.0, 0.0), abs=1e-3)


def test_a_collapsed_sigma_rises_and_the_mean_moves_toward_the_target():
    loss, by_log_sigma, by_mu = one_gaussian(-90.0, 100.0)
    z = 100 * math.exp(7)
    assert (loss, by_log_sigma, by_mu) == pytest.approx((z * z / 2, -z * z, -z * z / 100), rel=1e-4)


def test_a_floored_sigma_is_not_pushed_further_down():
    assert one_gaussian(-8.0, 0.0) == pytest.approx((-7 + 0.9189, 0.0, 0.0), abs=1e-3)


def test_the_mean_still_learns_beyond_five_sigma():
    assert one_gaussian(0.0, 6.0) == pytest.approx((18.9189, -35.0, -6.0), abs=1e-3)


def test_equal_components_share_a_far_target_by_their_weights():
    mu = torch.zeros(1, 1, 2, 1, requires_grad=True)
    weights = torch.tensor([[[0.25, 0.75]]])
    mdn_nll(weights.log(), torch.zeros_like(mu), mu, torch.full((1, 1, 1), 1e6)).backward()
    assert mu.grad.flatten().tolist() == pytest.approx([-0.25e6, -0.75e6])


def test_nan_is_not_hidden():
    shape = (1, 1, 2, 3)
    for position in range(4):
        inputs = [torch.zeros(shape), torch.zeros(shape), torch.zeros(shape), torch.zeros(1, 1, 3)]
        inputs[position].view(-1)[0] = math.nan
        assert mdn_nll(*inputs).isnan().tolist() == [[[True, False, False]]]


def test_float64_stays_float64_and_differentiates_twice():
    shapes = [(1, 2, 3), (1, 2, 3, 2), (1, 2, 3, 2), (1, 2, 2)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert mdn_nll(*inputs).dtype == torch.float64
    assert torch.autograd.gradgradcheck(mdn_nll, inputs)


def test_a_shape_that_would_broadcast_is_refused():
    mu = torch.zeros(2, 5, 4, 3)
    with pytest.raises(ValueError, match=r"target \(B, T, D\)"):
        mdn_nll(torch.zeros(2, 5, 4), mu, mu, torch.zeros(2, 5, 1))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("dim_wise", [False, True])
def test_the_head_projects_in_fp32_under_autocast(device, dtype, dim_wise):
    head = MDNHead(8, 5, 3, dim_wise=dim_wise).to(device)
    x = torch.randn(2, 7, 8, device=device).to(dtype)
    with autocast(device, dtype):
        mixture = head(x)
    assert all(map(torch.equal, mixture, head(x.float())))
    assert mdn_nll(*mixture, torch.zeros(2, 7, 5, device=device)).dim() == 2 + dim_wise
    assert head.to(dtype)(x).mu.dtype == torch.float32


@pytest.mark.parametrize("dim_wise", [False, True])
def test_the_head_gives_the_heaviest_component_the_mean_and_samples(dim_wise):
    head = MDNHead(1, 1, 2, dim_wise=dim_wise).requires_grad_(False)
    head.log_pi.bias.copy_(torch.tensor([0.25, 0.75]).log())
    head.log_sigma.bias.copy_(torch.tensor([0.1, 0.5]).log())
    head.mu.bias.copy_(torch.tensor([-4.0, 4.0]))
    mixture = head(torch.zeros(20_000, 1))
    assert [x[0].item() for x in mixture.heaviest()] == pytest.approx([4.0, 0.5])
    assert mixture.mean()[0].item() == pytest.approx(2.0)
    samples = mixture.sample(generator=torch.Generator().manual_seed(1))
    assert (samples > 0).float().mean() == pytest.approx(0.75, abs=0.01)
    assert relative_error(samples[samples > 0].std(), torch.tensor(0.5)) < 0.03
