import math

import pytest
import torch
from torch import nn

from ampkit.numerics import MaskedBatchNorm1d, StableLayerNorm, masked_moments
from tests.helpers import DTYPES, autocast, relative_error

MASK = torch.arange(50) < torch.tensor([[50], [32], [7]])


def real_frames(x):
    return x.transpose(1, 2)[MASK.to(x.device)]


def padded(mean=0.0, spread=1.0):
    return torch.where(MASK[:, None], mean + spread * torch.randn(3, 4, 50), math.nan)


def randomised(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1e3, 1e-2), (777.7, 0), (0, 1e4)])
def test_moments_match_float64_and_ignore_padding(device, dtype, mean, spread):
    x = padded(mean, spread).to(device, dtype).requires_grad_()
    with torch.autograd.set_detect_anomaly(True):
        with autocast(device, dtype):
            got_mean, got_var = masked_moments(x, MASK[:, None].to(device), dim=(0, 2))
        (got_mean + got_var).sum().backward()
    var, want_mean = torch.var_mean(real_frames(x).double(), 0, correction=0)
    torch.testing.assert_close(got_var, var.float(), rtol=1e-5, atol=1e-12)
    torch.testing.assert_close(got_mean, want_mean.float(), rtol=1e-5, atol=1e-6 * spread)
    assert x.grad[2, :, 7:].abs().sum() == 0


def test_moments_of_nothing_are_zero():
    mean, var = masked_moments(torch.ones(2, 3), torch.tensor([[0.0], [1.0]]), dim=1, keepdim=True)
    assert (mean.tolist(), var.tolist()) == ([[0.0], [1.0]], [[0.0], [0.0]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}])
def test_batch_norm_equals_torchs_in_float64_on_the_real_frames(device, dtype, options):
    ours = randomised(MaskedBatchNorm1d(4, **options)).to(device)
    stock = nn.BatchNorm1d(4, **options).to(device)
    stock.load_state_dict(ours.state_dict())
    stock.double()
    for training in (True, True, False):
        x = padded(100, 2).to(device, dtype).requires_grad_()
        exact = real_frames(x).detach().double().requires_grad_()
        direction = torch.randn_like(exact)
        with torch.autograd.set_detect_anomaly(True):
            with autocast(device, dtype):
                got = ours.train(training)(x, MASK.to(device))
            real_frames(got).backward(direction)
        want = stock.train(training)(exact)
        want.backward(direction)
        assert got.dtype == torch.float32
        assert got[2, :, 7:].abs().sum() == 0
        assert relative_error(real_frames(got), want) < 1e-5
        assert relative_error(real_frames(x.grad), exact.grad) < max(1e-5, torch.finfo(dtype).eps)
    assert relative_error(ours.weight.grad, stock.weight.grad) < 1e-5
    torch.testing.assert_close(ours.state_dict(), stock.float().state_dict())


def test_batch_norm_without_a_mask_is_torchs():
    for x in (torch.randn(6, 4), torch.randn(2, 4, 9)):
        torch.testing.assert_close(MaskedBatchNorm1d(4)(x), nn.BatchNorm1d(4)(x))


def test_batch_norm_learns_nothing_from_an_empty_batch():
    layer = MaskedBatchNorm1d(4)
    assert layer(padded(), torch.zeros(3, 1, 50)).abs().sum() == 0
    torch.testing.assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1e3, 1e-2), (0, 1e4)])
def test_layer_norm_equals_torchs_in_float64(device, dtype, mean, spread):
    ours, stock = randomised(StableLayerNorm((4, 8))).to(device), nn.LayerNorm((4, 8)).to(device)
    stock.load_state_dict(ours.state_dict())
    x = (mean + spread * torch.randn(3, 4, 8)).to(device, dtype).requires_grad_()
    exact = x.detach().double().requires_grad_()
    with torch.autograd.set_detect_anomaly(True):
        with autocast(device, dtype):
            got = ours(x)
        got.sum().backward()
    want = stock.double()(exact)
    want.sum().backward()
    assert got.dtype == torch.float32
    assert relative_error(got, want) < 1e-5
    assert relative_error(x.grad, exact.grad) < max(1e-5, torch.finfo(dtype).eps)


def test_layer_norm_over_time_ignores_padding():
    x = padded()
    got = StableLayerNorm((4, 50))(x, MASK[:, None])
    torch.testing.assert_close(got[2, :, :7], nn.LayerNorm((4, 7))(x[2, :, :7]))


@pytest.mark.parametrize("layer", [MaskedBatchNorm1d(1), StableLayerNorm(1)])
def test_a_size_that_would_broadcast_is_refused(layer):
    with pytest.raises(ValueError, match="Expected"):
        layer(torch.zeros(2, 3, 4))


def test_torchs_batch_norm_still_has_its_private_check_of_the_rank():
    """If this fails after an upgrade of torch, update MaskedBatchNorm1d.forward."""
    with pytest.raises(ValueError, match="2D or 3D"):
        MaskedBatchNorm1d(2)(torch.ones(2, 2, 2, 2))
