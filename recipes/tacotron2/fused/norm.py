"""Masked batch norm, an activation and dropout as one operation, for training."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ampkit.numerics import MaskedBatchNorm1d
from ampkit.numerics.islands import autocast_off
from ampkit.recipes.kernels import suits_kernels
from ampkit.recipes.tacotron2.dropout import dropout_mask
from ampkit.recipes.tacotron2.fused.cpu.norm import CpuNormLayer

Activation = Callable[[Tensor], Tensor]

_IN_PLACE: dict[Activation, Activation] = {torch.tanh: torch.tanh_, torch.relu: torch.relu_}
_aten = torch.ops.aten


class Rows(NamedTuple):
    """What the layers of a stack need to know about its B × T rows, worked out once."""

    real: Tensor  # (B × T, 1), false in the padding.
    padding: Tensor
    ones: Tensor  # `real`, as floats.
    shares: Tensor  # `ones` / the number of real rows.
    total: Tensor  # That number, or 1 if it is 0.
    usable: Tensor  # Whether there are enough rows for a variance.
    momentum: Tensor  # The running statistics' momentum, or 0 if the rows are not usable.
    unbias: Tensor  # Bessel's correction.

    @classmethod
    def of(cls, mask: Tensor, norm: MaskedBatchNorm1d) -> "Rows":
        real = mask.reshape(-1, 1)
        ones = real.to(norm.weight.dtype)
        count = ones.sum().clamp_min(1)
        # Keep the condition as a tensor: branching on it would force a host sync.
        usable, unbias = count > 1, count / (count - 1).clamp_min(1)
        momentum = usable.to(ones.dtype) * cast(float, norm.momentum)
        return cls(real, ~real, ones, ones / count, count, usable, momentum, unbias)


def norm_layer(
    norm: MaskedBatchNorm1d, x: Tensor, rows: Rows, activation: Activation | None, rate: float
) -> Tensor:
    """Apply batch norm, the activation and dropout to x, (B, T, channels). This overwrites x."""
    flat = x.to(norm.weight.dtype, memory_format=torch.contiguous_format).contiguous().flatten(0, 1)
    kept = dropout_mask(flat, rate) if rate else None
    layer = CpuNormLayer if suits_kernels(flat) else _NormLayer
    with autocast_off():
        output, mean, var = layer.apply(
            flat, norm.weight, norm.bias, rows, kept, norm.eps, activation, rate
        )
    assert norm.running_mean is not None
    assert norm.running_var is not None
    assert norm.num_batches_tracked is not None
    norm.num_batches_tracked.add_(rows.usable)
    norm.running_mean.lerp_(mean, rows.momentum)
    norm.running_var.lerp_(var * rows.unbias, rows.momentum)
    return output.view(x.shape)


class _NormLayer(torch.autograd.Function):
    """It launches a third of autograd's operations, and keeps two tensors where that keeps six."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        rows: Rows,
        kept: Tensor | None,
        eps: float,
        activation: Activation | None,
        rate: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, shares = x.detach().masked_fill_(rows.padding, 0), rows.shares[:, 0]
        # Centre twice: the first mean's rounding error can exceed the std.
        mean = x.T.mv(shares)
        remainder = x.addcmul_(rows.ones, mean, value=-1).T.mv(shares)
        x.addcmul_(rows.ones, remainder, value=-1)
        output = x.square()  # This tensor is reused below for the result.
        var = output.T.mv(shares)
        factor = (var + eps).rsqrt_()
        torch.addcmul(bias, x.mul_(factor), weight, out=output)
        if activation:
            _IN_PLACE[activation](output)
        kept = rows.real.expand_as(x) if kept is None else kept & rows.real
        output = _aten.native_dropout_backward(output, kept, 1 / (1 - rate))
        ctx.save_for_backward(x, output, kept, weight * factor)
        ctx.rows, ctx.activation, ctx.rate = rows, activation, rate
        ctx.mark_non_differentiable(mean.add_(remainder), var)
        ctx.set_materialize_grads(False)
        return output, mean, var

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        normalised, output, kept, factor = ctx.saved_tensors
        gradient = _aten.native_dropout_backward(d_output, kept, 1 / (1 - ctx.rate))
        if ctx.activation is torch.tanh:
            _aten.tanh_backward(gradient, output * (1 - ctx.rate), grad_input=gradient)
        elif ctx.activation is torch.relu:
            _aten.threshold_backward(gradient, output, 0, grad_input=gradient)
        d_weight, d_bias = (gradient * normalised).sum(0), gradient.sum(0)
        gradient.addcmul_(ctx.rows.shares, d_bias, value=-1)
        gradient.addcmul_(normalised, d_weight / ctx.rows.total, value=-1)
        return gradient.mul_(factor), d_weight, d_bias, *[None] * 5
