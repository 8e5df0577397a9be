"""Dropout whose mask is the same in every precision, and is quick to draw on a CPU."""

from typing import Any

import torch
from torch import Tensor

from ampkit.precision.memory import scratch

_INT16_VALUES = 2**16


def dropout(x: Tensor, rate: float, active: bool) -> Tensor:
    if not (active and rate):
        return x
    kept, scale = dropout_mask(x, rate), 1 / (1 - rate)
    if x.is_cpu:
        return _CpuDropout.apply(x, kept, scale)
    # This computes x * kept * scale in one operation.
    return torch.ops.aten.native_dropout_backward(x, kept, scale)


class _CpuDropout(torch.autograd.Function):
    """Computes x * kept * scale in one new tensor. On a CPU, torch's operation makes three."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return kept.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _CpuDropout.apply(gradient, *ctx.saved_tensors, ctx.scale), None, None


def dropout_mask(x: Tensor, rate: float) -> Tensor:
    """Return True for what is kept. It ignores x's dtype, so an fp32 retry gets this mask."""
    if x.device.type != "cpu":
        return torch.rand(x.shape, device=x.device) >= rate
    # The CPU generator is slow and single-threaded, so split each random 64-bit integer into four
    # 16-bit ones.
    (bits,) = scratch(torch.int64, [-(-x.numel() // 4)])
    drawn = bits.random_(-(2**63), None).view(torch.int16)[: x.numel()].view(x.shape)
    return drawn >= int(rate * _INT16_VALUES) - _INT16_VALUES // 2
