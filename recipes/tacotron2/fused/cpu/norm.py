"""Masked batch norm, an activation and dropout. Each thread takes its own channels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from ampkit.recipes.kernels import Floats, f32, fill, in_parallel, kernel, tanh

Mask = NDArray[np.bool_]

_LINEAR, _RELU, _TANH = range(3)
_KINDS: dict[object, int] = {None: _LINEAR, torch.relu: _RELU, torch.tanh: _TANH}
_LEAST_CHANNELS = 32  # For a thread. With fewer, threads would write to the same cache lines.


class CpuNormLayer(torch.autograd.Function):
    """Does what the torch version does, in three passes over memory and two for backward."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        rows: Any,
        kept: Tensor | None,
        eps: float,
        activation: Callable[[Tensor], Tensor] | None,
        rate: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, real = x.detach(), rows.real[:, 0]
        kept = torch.ones_like(x, dtype=torch.bool) if kept is None else kept
        output, mean, var = torch.empty_like(x), torch.empty_like(bias), torch.empty_like(bias)
        ctx.settings = (rows.total.item(), _KINDS[activation], f32(1 / (1 - rate)))
        tensors = (x, real, kept, weight, bias, output, mean, var)
        in_parallel(_forward, len(bias), _LEAST_CHANNELS, *tensors, eps, *ctx.settings)
        ctx.save_for_backward(x, output, real, kept, weight * (var + eps).rsqrt())
        ctx.mark_non_differentiable(mean, var)
        return output, mean, var

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        normalised, *_rest, factor = saved = ctx.saved_tensors
        results = [torch.empty_like(x) for x in (normalised, factor, factor)]
        tensors = (d_output.contiguous(), *saved, *results)
        in_parallel(_backward, len(factor), _LEAST_CHANNELS, *tensors, *ctx.settings)
        return *results, *[None] * 5


@kernel
def _forward(
    start: int,
    stop: int,
    x: Floats,
    real: Mask,
    kept: Mask,
    weight: Floats,
    bias: Floats,
    output: Floats,
    mean: Floats,
    var: Floats,
    eps: float,
    count: float,
    kind: int,
    scale: f32,
) -> None:
    """Write the last three arrays, and normalise `x` in place."""
    width = stop - start
    # The moments are float64, since an fp32 mean's rounding error can exceed the std.
    centre, spread = np.zeros(width), np.zeros(width)
    for index in range(len(x)):
        row = x[index, start:stop]
        for unit in range(width if real[index] else 0):
            centre[unit] += row[unit]
    for unit in range(width):
        centre[unit] /= count
    for index in range(len(x)):
        row = x[index, start:stop]
        for unit in range(width if real[index] else 0):
            spread[unit] += (row[unit] - centre[unit]) ** 2
    for unit in range(width):
        mean[start + unit], var[start + unit] = centre[unit], spread[unit] / count
        spread[unit] = 1 / np.sqrt(var[start + unit] + eps)
    weight, bias = weight[start:stop], bias[start:stop]
    for index in range(len(x)):
        row, out, keep = x[index, start:stop], output[index, start:stop], kept[index, start:stop]
        if not real[index]:
            fill(out, f32(0))
            continue
        for unit in range(width):
            row[unit] = (row[unit] - centre[unit]) * spread[unit]
        for unit in range(width):
            out[unit] = row[unit] * weight[unit] + bias[unit]
        for unit in range(width if kind == _TANH else 0):
            out[unit] = tanh(out[unit])
        for unit in range(width if kind == _RELU else 0):
            out[unit] = f32(0) if out[unit] < 0 else out[unit]
        for unit in range(width):
            out[unit] *= scale if keep[unit] else f32(0)


@kernel
def _backward(
    start: int,
    stop: int,
    d_output: Floats,
    normalised: Floats,
    output: Floats,
    real: Mask,
    kept: Mask,
    factor: Floats,
    d_x: Floats,
    d_weight: Floats,
    d_bias: Floats,
    count: float,
    kind: int,
    scale: f32,
) -> None:
    """Write the last three arrays."""
    width, share = stop - start, f32(1 / count)
    by_weight, by_bias, unscale = np.zeros(width), np.zeros(width), f32(1) / scale
    for index in range(len(d_x)):
        d_row, given = d_x[index, start:stop], d_output[index, start:stop]
        if not real[index]:
            fill(d_row, f32(0))
            continue
        row, out = normalised[index, start:stop], output[index, start:stop]
        keep = kept[index, start:stop]
        for unit in range(width):
            d_row[unit] = given[unit] * (scale if keep[unit] else f32(0))
        for unit in range(width if kind == _TANH else 0):
            d_row[unit] *= f32(1) - (out[unit] * unscale) ** 2
        for unit in range(width if kind == _RELU else 0):
            d_row[unit] *= f32(1) if out[unit] > 0 else f32(0)
        for unit in range(width):
            by_weight[unit] += d_row[unit] * row[unit]
            by_bias[unit] += d_row[unit]
    d_weight, d_bias, factor = d_weight[start:stop], d_bias[start:stop], factor[start:stop]
    for unit in range(width):
        d_weight[unit], d_bias[unit] = by_weight[unit], by_bias[unit]
    for index in range(len(d_x)):
        d_row, row = d_x[index, start:stop], normalised[index, start:stop]
        for unit in range(width if real[index] else 0):
            shift = (d_bias[unit] + row[unit] * d_weight[unit]) * share
            d_row[unit] = (d_row[unit] - shift) * factor[unit]
