"""The three losses of a predicted mel: its error, the error of its differences, and SSIM."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from ampkit.recipes.kernels import Floats, f32, helper, in_parallel, kernel

SSIM_WINDOW, SSIM_STRIDE = 8, 4
SSIM_C1, SSIM_C2 = 0.01**2, 0.03**2  # The stabilisers, for values from 0 to 1.


class CpuMelLosses(torch.autograd.Function):
    """Maps a mel and its target, (B, T, bins), to the three losses, (3,).

    SSIM compares the images `offset + scale * mel`, where `offset` is (bins,).
    """

    @staticmethod
    def forward(
        ctx: Any, mel: Tensor, target: Tensor, lengths: Tensor, offset: Tensor, scale: float
    ) -> Tensor:
        batch, frames, bins = mel.shape
        lengths = lengths.clamp(0, frames)
        rows = torch.stack([lengths, lengths - 1, lengths // SSIM_STRIDE - 1]).clamp_min(0).sum(1)
        counts = rows.clamp_min(1) * rows.new_tensor([bins, bins, bins // SSIM_STRIDE - 1])
        inputs, sums = (
            (mel.contiguous(), target.contiguous(), lengths, offset),
            mel.new_zeros(batch, 3),
        )
        unused = mel.new_zeros(3), mel.new_empty(batch, 0, bins)
        in_parallel(_losses, batch, 1, *inputs, f32(scale), sums, *unused)
        ctx.save_for_backward(*inputs, counts)
        ctx.scale = f32(scale)
        return sums.sum(0) / counts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, counts = ctx.saved_tensors
        d_mel = torch.zeros_like(inputs[0])
        sums = d_mel.new_zeros(len(d_mel), 3)
        in_parallel(_losses, len(d_mel), 1, *inputs, ctx.scale, sums, d_losses / counts, d_mel)
        return d_mel, None, None, None, None


@kernel
def _losses(
    start: int,
    stop: int,
    mels: Floats,
    targets: Floats,
    lengths: NDArray[np.int64],
    offset: Floats,
    scale: f32,
    sums: Floats,
    factors: Floats,
    gradients: Floats,
) -> None:
    """Write each clip's `sums`, and the gradient of sums @ factors unless `gradients` is empty."""
    work = np.zeros((7, mels.shape[2]), f32)
    for clip in range(start, stop):
        x, y, d_x = mels[clip, : lengths[clip]], targets[clip], gradients[clip]
        work.fill(0)
        _absolute_errors(x, y, factors, work, sums[clip], d_x)
        total = 0.0
        for first in range(0, len(x) - SSIM_WINDOW + 1, SSIM_STRIDE):
            last = first + SSIM_WINDOW
            work.fill(0)
            own = x[first:last], y[first:last], d_x[first:last]
            total += _ssim(offset, scale, factors[2], work, *own)
        sums[clip, 2] = total


@helper
def _sign(x: f32) -> f32:
    return f32(1) if x > 0 else (f32(-1) if x < 0 else x)


@helper
def _absolute_errors(
    x: Floats, y: Floats, factors: Floats, work: Floats, sums: Floats, d_x: Floats
) -> None:
    """Add to the first two `sums`, and write `d_x` unless it is empty. `work` holds zeros."""
    bins, of_error, of_change = x.shape[1], factors[0], factors[1]
    errors, changes, before, slopes = work[0], work[1], work[2], work[3]
    for t in range(len(x)):
        for k in range(bins if t > 0 else 0):
            change = x[t, k] - y[t, k] - before[k]
            changes[k] += abs(change)
            slopes[k] = of_change * _sign(change)
        for k in range(bins):
            before[k] = x[t, k] - y[t, k]
            errors[k] += abs(before[k])
        if len(d_x):
            row, earlier = d_x[t], d_x[max(t - 1, 0)]
            for k in range(bins):
                row[k] = of_error * _sign(before[k]) + slopes[k]
            for k in range(bins):
                earlier[k] -= slopes[k]
    for k in range(bins):
        sums[0] += errors[k]
        sums[1] += changes[k]


@helper
def _ssim(
    offset: Floats, scale: f32, factor: f32, work: Floats, x: Floats, y: Floats, d_x: Floats
) -> float:
    """Sum 1 - SSIM over one row of windows, and add to `d_x`. `work` holds zeros.

    Each bin is centred on its own mean over the frames, and a window's variance is the mean of its
    bins' variances plus the variance of their means. So nothing is squared before it is centred.
    """
    frames, bins = x.shape
    mean_x, mean_y, both, apart = work[0], work[1], work[2], work[3]
    constant, by_x, by_error = work[4], work[5], work[6]  # The gradient's coefficients.
    for t in range(frames):
        for k in range(bins):
            mean_x[k] += x[t, k] * f32(1 / SSIM_WINDOW)
            mean_y[k] += y[t, k] * f32(1 / SSIM_WINDOW)
    for t in range(frames):
        for k in range(bins):
            a, b = x[t, k] - mean_x[k], y[t, k] - mean_y[k]
            both[k] += a * a + b * b
            apart[k] += (a - b) * (a - b)
    total, share, gain = 0.0, 1 / SSIM_WINDOW, np.float64(scale)
    for first in range(0, bins - SSIM_WINDOW + 1, SSIM_STRIDE):
        level_x = level_y = spread = error = 0.0
        for k in range(first, first + SSIM_WINDOW):
            level_x += (offset[k] + gain * mean_x[k]) * share
            level_y += (offset[k] + gain * mean_y[k]) * share
        for k in range(first, first + SSIM_WINDOW):
            u, v = offset[k] + gain * mean_x[k] - level_x, offset[k] + gain * mean_y[k] - level_y
            spread += (gain * gain * share * both[k] + u * u + v * v) * share
            error += (gain * gain * share * apart[k] + (u - v) * (u - v)) * share
        over_level = 1 / (level_x * level_x + level_y * level_y + SSIM_C1)
        over_spread, gap = 1 / (spread + SSIM_C2), level_x - level_y
        luminance, structure = 1 - gap * gap * over_level, 1 - error * over_spread
        total += 1 - luminance * structure
        if len(d_x):
            outer = 2 * factor * gain * share * share
            of_level = outer * structure * over_level * (gap - (1 - luminance) * level_x)
            of_error = outer * luminance * over_spread
            of_x = -of_error * (1 - structure)
            for k in range(first, first + SSIM_WINDOW):
                u = offset[k] + gain * mean_x[k] - level_x
                v = offset[k] + gain * mean_y[k] - level_y
                constant[k] += of_level + of_x * u + of_error * (u - v)
                by_x[k] += gain * of_x
                by_error[k] += gain * of_error
    for t in range(len(d_x)):
        for k in range(bins):
            a, b = x[t, k] - mean_x[k], y[t, k] - mean_y[k]
            d_x[t, k] += constant[k] + by_x[k] * a + by_error[k] * (a - b)
    return total
