"""The MDN loss and the moments over any input, against torch's own in float64."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, MixtureSameFamily, Normal

from ampkit.numerics import masked_moments, mdn_nll
from tests.helpers import DTYPES, autocast


def floats(low, high):
    return st.floats(low, high, width=32)


@given(
    st.lists(st.tuples(floats(-60, 60), floats(-7, 90), floats(-300, 300)), min_size=1, max_size=4),
    floats(-300, 300),
    st.sampled_from(DTYPES),
)
def test_the_mdn_loss_is_right_and_has_finite_gradients(components, target, dtype):
    parts = [x.to(dtype).float().requires_grad_() for x in torch.tensor(components).T]
    y = torch.tensor([target]).to(dtype)
    with autocast("cpu", dtype):
        nll = mdn_nll(parts[0], parts[1][:, None], parts[2][:, None], y)
    logits, log_sigma, mu = (x.double() for x in parts)
    mixture = MixtureSameFamily(Categorical(logits=logits), Normal(mu, log_sigma.exp()))
    assert torch.allclose(nll.double(), -mixture.log_prob(y.double()[0]), rtol=1e-5, atol=1e-4)
    assert all(x.isfinite().all() for x in torch.autograd.grad(nll, parts))


@given(
    st.lists(st.tuples(floats(-1, 1), st.booleans()), min_size=1, max_size=50),
    floats(-(2**15), 2**15),
    st.sampled_from(DTYPES),
)
def test_moments_are_right_at_any_offset_whatever_the_padding_holds(rows, offset, dtype):
    mask = torch.tensor([True, *(real for _, real in rows)])
    x = (offset + torch.tensor([0.0, *(value for value, _ in rows)])).to(dtype)
    mean, var = masked_moments(x.masked_fill(~mask, torch.nan), mask, dim=0)
    true_var, true_mean = torch.var_mean(x[mask].double(), correction=0)
    assert torch.allclose(mean.double(), true_mean, rtol=1e-6, atol=1e-6)
    assert var >= 0
    assert torch.allclose(var.double(), true_var, rtol=1e-4, atol=1e-12)
