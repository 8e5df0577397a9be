import math

import mpmath
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, kl_divergence

from ampkit.numerics import (
    bernoulli_kl,
    full_gaussian_kl,
    gaussian_kl,
    lowrank_gaussian_kl,
    stable_cholesky,
)
from tests.helpers import DTYPES, autocast, relative_error

mpmath.mp.dps = 120
LOGITS = st.floats(-60, 60, width=32) | st.floats(-1e4, 1e4, width=32)


def with_gradients(kernel, *values):
    leaves = [torch.tensor(float(value), requires_grad=True) for value in values]
    with torch.autograd.set_detect_anomaly(True):
        result = kernel(*leaves)
        result.backward()
    return [result.item(), *(leaf.grad.item() for leaf in leaves)]


def sigmoid(x):
    return 1 / (1 + mpmath.exp(-mpmath.mpf(x)))


@given(LOGITS, LOGITS)
@example(30.0, 0.0)
@example(40.0, 40.0)
@example(40.0, 30.0)
@example(1e4, 1e4)
@example(1e4, -1e4)
@example(0.0, 1e4)
@example(3.0, 3.0 + 2**-18)
def test_bernoulli_is_exact_to_single_precision(p, q):
    value = sum(sigmoid(s * p) * mpmath.log(sigmoid(s * p) / sigmoid(s * q)) for s in (1, -1))
    want = [value, sigmoid(p) * sigmoid(-p) * (p - q), sigmoid(q) - sigmoid(p)]
    got = with_gradients(bernoulli_kl, p, q)
    assert got == pytest.approx([float(x) for x in want], rel=2e-5, abs=1e-33)
    assert got[0] >= 0


@pytest.mark.parametrize("q", [-1e4, -40.0, 0.0, 2.0, 1e4])
def test_bernoulli_with_a_hard_target_is_cross_entropy(q):
    want = [float(-mpmath.log(sigmoid(q))), 0.0, float(-sigmoid(-q))]
    assert with_gradients(bernoulli_kl, math.inf, q) == pytest.approx(want, rel=1e-5)
    assert with_gradients(bernoulli_kl, -math.inf, -q)[0] == pytest.approx(want[0], rel=1e-5)


def test_bernoulli_at_infinity_and_nan():
    p = torch.tensor([math.inf, math.inf, 0.0, math.nan, 0.0, math.inf])
    q = torch.tensor([math.inf, -math.inf, math.inf, 0.0, math.nan, math.nan])
    want = torch.tensor([0.0, math.inf, math.inf, math.nan, math.nan, math.nan])
    torch.testing.assert_close(bernoulli_kl(p, q), want, equal_nan=True)


def test_bernoulli_broadcasts_and_differentiates_twice():
    p = torch.tensor([[0.5], [-2.0]], dtype=torch.float64, requires_grad=True)
    q = torch.tensor([0.5, 3.0, -2.1], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(bernoulli_kl, (p, q))
    assert torch.autograd.gradgradcheck(bernoulli_kl, (p, q))


@given(*[st.floats(-limit, limit, width=32) for limit in (100, 30, 100, 30)])
@example(2**-10, 2**-10, 0.0, 0.0)
@example(0.0, 2**-20, 0.0, 0.0)
@example(1.0, -100.0, 0.0, 0.0)
@example(1.0, -900.0, 1.0, -901.0)
def test_gaussian_is_exact_to_single_precision(p_mean, p_logvar, q_mean, q_logvar):
    ratio, shift = mpmath.mpf(p_logvar) - q_logvar, mpmath.mpf(p_mean) - q_mean
    pull, excess = shift * mpmath.exp(-q_logvar), mpmath.expm1(ratio)
    want = [float(x) for x in ((excess - ratio + shift * pull) / 2, pull, excess / 2)]
    got = with_gradients(gaussian_kl, p_mean, p_logvar, q_mean, q_logvar)
    assert got[:3] == pytest.approx(want, rel=2e-5, abs=1e-30)


def lowrank_inputs(rank, batch=(3,), size=12):
    return [torch.randn(*batch, size), torch.randn(*batch, size, rank), torch.randn(*batch, size)]


def covariance(factor, logvar):
    return factor @ factor.mT + torch.diag_embed(logvar.exp())


def torch_kl(p_mean, p_cov, q_mean, q_cov):
    return kl_divergence(MultivariateNormal(p_mean, p_cov), MultivariateNormal(q_mean, q_cov))


def torch_lowrank_kl(*inputs):
    return torch_kl(inputs[0], covariance(*inputs[1:3]), inputs[3], covariance(*inputs[4:]))


def check_against_float64(kernel, reference, inputs, device, dtype, tolerance=1e-5):
    ours = [x.to(device, dtype).requires_grad_() for x in inputs]
    exact = [x.detach().cpu().double().requires_grad_() for x in ours]
    with torch.autograd.set_detect_anomaly(True):
        with autocast(device, dtype):
            got = kernel(*ours)
        got.sum().backward()
    want = reference(*exact)
    want.sum().backward()
    assert (got.dtype, got.shape) == (torch.float32, want.shape)
    assert relative_error(got, want) < tolerance
    for leaf, true in zip(ours, exact, strict=True):
        assert relative_error(leaf.grad, true.grad) < max(20 * tolerance, torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_full_gaussian_matches_float64(device, dtype):
    p, q = lowrank_inputs(3), lowrank_inputs(2, batch=())
    inputs = [p[0], covariance(*p[1:]), q[0], covariance(*q[1:])]
    check_against_float64(full_gaussian_kl, torch_kl, inputs, device, dtype)


def test_full_gaussian_is_accurate_near_1e_6():
    mean, factor, logvar = lowrank_inputs(3)
    inputs = [mean + 3e-4, covariance(factor, logvar + 5e-4), mean, covariance(factor, logvar)]
    want = torch_kl(*(x.double() for x in inputs))
    assert want.max() < 5e-6
    assert relative_error(full_gaussian_kl(*inputs), want) < 2e-3


def test_full_gaussian_has_a_finite_gradient_at_a_denormal_variance():
    logvar = torch.tensor([0.0, -95.0], requires_grad=True)
    full_gaussian_kl(torch.zeros(2), logvar.exp().diag(), torch.zeros(2), torch.eye(2)).backward()
    assert logvar.grad.isfinite().all()


def test_full_gaussian_survives_a_singular_covariance():
    cov = torch.ones(3, 3, requires_grad=True)
    result = full_gaussian_kl(torch.zeros(3), cov, torch.zeros(3), torch.eye(3))
    result.backward()
    assert 10 < result < 20
    assert cov.grad.isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_lowrank_gaussian_matches_float64(device, dtype):
    inputs = [*lowrank_inputs(3), *lowrank_inputs(2, batch=())]
    check_against_float64(lowrank_gaussian_kl, torch_lowrank_kl, inputs, device, dtype)


def test_lowrank_gaussian_is_accurate_where_the_factor_dominates():
    mean, factor, logvar = lowrank_inputs(2)
    inputs = [mean, 1.5 * factor, logvar - 11, mean + factor[..., 0], factor, logvar - 12]
    want = torch_lowrank_kl(*(x.double() for x in inputs))
    assert relative_error(lowrank_gaussian_kl(*inputs), want) < 1e-4


@pytest.mark.parametrize("shift", [0, -30])
def test_lowrank_gaussian_of_equals_is_zero_and_never_negative(shift):
    mean, factor, logvar = lowrank_inputs(4, batch=(200,))
    result = lowrank_gaussian_kl(*[mean, factor, logvar + shift] * 2)
    assert 0 <= result.min() <= result.max() < 1e-9


def test_lowrank_gaussian_with_a_collapsed_posterior():
    zero, factor = torch.zeros(3), torch.tensor([[1.0], [0.0], [0.0]])
    result = lowrank_gaussian_kl(zero, factor, zero - 200, zero, 0 * factor, zero)
    assert result.item() == pytest.approx(199.0)


def test_a_prior_may_be_plain_numbers():
    assert gaussian_kl(torch.tensor([3]), torch.zeros(1).half(), 0.5, 0).tolist() == [3.125]


@pytest.mark.parametrize("dtype", DTYPES)
def test_cholesky_matches_float64(device, dtype):
    inputs = [covariance(*lowrank_inputs(3)[1:])]
    kernel = lambda matrix: stable_cholesky(matrix).factor  # noqa: E731
    check_against_float64(kernel, torch.linalg.cholesky, inputs, device, dtype)


def test_cholesky_gives_each_matrix_the_least_jitter_that_works():
    diagonals = torch.tensor([[1.0, 1.0], [1.0, 0.0], [1.0, -1e-3], [1e6, -1e3], [0.0, 0.0]])
    matrices = torch.diag_embed(diagonals)
    factor, jitter = stable_cholesky(matrices)
    assert jitter[0] == 0
    assert 0 < jitter[1] < 2e-7
    assert 1e-3 < jitter[2] <= 2e-3
    assert 1e3 < jitter[3] <= 2e3
    torch.testing.assert_close(factor @ factor.mT, matrices + jitter.view(-1, 1, 1) * torch.eye(2))


@pytest.mark.parametrize(("bad", "cause"), [(-1.0, "not positive definite"), (math.nan, "NaN")])
def test_cholesky_names_the_matrix_that_is_beyond_help(bad, cause):
    with pytest.raises(torch.linalg.LinAlgError, match=rf"matrix \[1\].*{cause}"):
        stable_cholesky(torch.diag_embed(torch.tensor([[1.0, 1.0], [1.0, bad]])))
