from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from ampkit.precision.emulation import emulated_half, wrap_kernels
from tests.helpers import DTYPES, autocast, relative_error


def forward_and_backward(layer, x, dtype):
    x = x.clone().requires_grad_()
    with autocast("cpu", dtype):
        y = layer(x)
    y = y[0] if isinstance(y, tuple) else y
    return [y, *torch.autograd.grad(y.float().square().sum(), [x, *layer.parameters()])]


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("kind", [nn.Linear, nn.Conv1d, nn.ConvTranspose1d])
def test_it_agrees_with_torchs_own_half_kernels(kind, dtype):
    layer, x = kind(8, 8, 3), torch.randn(2, 8, 8)
    native = forward_and_backward(layer, x, dtype)
    with emulated_half():
        emulated = forward_and_backward(layer, x, dtype)
    assert emulated[0].dtype == dtype
    for got, want in zip(emulated, native, strict=True):
        assert relative_error(got, want) < 2 * torch.finfo(dtype).eps


def test_the_work_is_done_in_fp32_inside_the_block_and_only_there():
    def casts():
        with torch.profiler.profile() as profile:
            torch.ones(4, 4).half() @ torch.ones(4, 4).half()
        return sum(event.name == "aten::_to_copy" for event in profile.events())

    before = casts()
    with emulated_half():
        assert casts() == before + 3  # Two operands up, and the result down.
    with pytest.raises(KeyError), emulated_half():
        raise KeyError
    assert casts() == before


def test_overflow_and_underflow_are_real_in_both_directions():
    weight = torch.full((1, 1), 300.0, dtype=torch.float16, requires_grad=True)
    tiny = torch.full((1, 1), 1e-4, dtype=torch.float16)
    with emulated_half():
        assert (weight @ weight).isinf()
        assert (tiny @ tiny) == 0
        assert torch.autograd.grad(weight @ weight.detach(), weight, weight.detach())[0].isinf()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_an_lstm_with_fp32_input_runs(dtype):
    layer, x = nn.LSTM(8, 8), torch.randn(5, 2, 8)
    with emulated_half():
        half = forward_and_backward(layer, x, dtype)
    for got, want in zip(half, forward_and_backward(layer, x, torch.float32), strict=True):
        assert relative_error(got, want) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_attention_agrees_with_fp32(dtype):
    layer, x = (
        nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, norm_first=True),
        torch.randn(5, 2, 8),
    )
    with emulated_half():
        half = forward_and_backward(layer, x, dtype)
    for got, want in zip(half[:3], forward_and_backward(layer, x, torch.float32), strict=False):
        assert relative_error(got, want) < 4 * torch.finfo(dtype).eps


def test_another_threads_matmuls_are_not_disturbed():
    x = torch.eye(64)
    wrap_kernels()
    with ThreadPoolExecutor(1) as pool:
        products = pool.submit(lambda: [torch.equal(x @ x, x) for _ in range(3000)])
        while not products.done():
            with emulated_half():
                x.half() @ x.half()
    assert all(products.result())


def test_mixed_dtypes_are_still_refused():
    with emulated_half(), pytest.raises(RuntimeError, match="dtype"):
        torch.ones(2, 2).half() @ torch.ones(2, 2)
