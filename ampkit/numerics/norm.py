"""Moments and normalization layers whose variance is never negative and ignores padding."""

import torch
from torch import Tensor, nn

from ampkit.numerics.islands import common_float, fp32_island


@fp32_island
def masked_moments(
    x: Tensor, mask: Tensor, *, dim: int | tuple[int, ...] = (0, 2), keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance of `x` over `dim`, where `mask` is not zero.

    `mask` broadcasts to `x`. Masked elements may hold anything, even NaN, and get no gradient.
    If every element is masked, both moments are 0.
    """
    _, mean, var, _ = _centre(common_float(x)[0], mask, dim)
    return (mean, var) if keepdim else (mean.squeeze(dim), var.squeeze(dim))


def _centre(
    x: Tensor, mask: Tensor | None, dim: int | tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return x minus its mean (0 in the padding), and the mean, variance and count."""
    real = (x.new_ones(()) if mask is None else mask).bool().expand_as(x)
    count = real.sum(dim, keepdim=True)

    def average(values: Tensor) -> Tensor:
        return values.sum(dim, keepdim=True) / count.clamp_min(1)

    # Two passes, because the first mean's rounding error can exceed a small std.
    rough = average(torch.where(real, x.detach(), 0.0))
    shifted = torch.where(real, x - rough, 0.0)
    remainder = average(shifted)
    centred = torch.where(real, shifted - remainder, 0.0)
    return centred, rough + remainder, average(centred * centred), count


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, mask: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    x = x if bias is None else x + bias
    return x if mask is None else torch.where(mask.bool(), x, 0.0)


class MaskedBatchNorm1d(nn.BatchNorm1d):
    """`nn.BatchNorm1d` in fp32, with statistics that ignore padding."""

    @fp32_island
    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalise (B, C, T) or (B, C). `mask` is (B, T), (B, 1, T) or (B,); padding gives 0."""
        if input.dim() not in (2, 3):
            raise ValueError(f"expected 2D or 3D input (got {input.dim()}D input)")
        if input.shape[1] != self.num_features:
            raise ValueError(f"Expected {self.num_features} channels, got {tuple(input.shape)}.")
        # Move the channels last, so that the parameters broadcast without reshaping.
        (x,) = common_float(input.movedim(1, -1))
        if mask is not None:
            mask = (mask if mask.dim() == x.dim() else mask.unsqueeze(1)).movedim(1, -1)
        if self.training or self.running_mean is None or self.running_var is None:
            centred, mean, var, count = _centre(x, mask, tuple(range(x.dim() - 1)))
            if self.training:
                self.update_running_stats(mean.flatten(), var.flatten(), count.flatten()[0])
        else:
            centred = _affine(x, None, -self.running_mean, mask)
            var = self.running_var.to(x.dtype)
        normalised = centred * torch.rsqrt(var + self.eps)
        return _affine(normalised, self.weight, self.bias, mask).movedim(-1, 1)

    @torch.no_grad()
    def update_running_stats(self, mean: Tensor, var: Tensor, count: Tensor) -> None:
        """Update the running statistics from the mean and biased variance of `count` frames."""
        batches = self.num_batches_tracked
        if batches is None or self.running_mean is None or self.running_var is None:
            return
        # Keep the condition as a tensor: branching on it would force a host sync.
        usable = count > 1
        batches += usable
        momentum = 1 / batches.to(var).clamp_min(1) if self.momentum is None else self.momentum
        unbiased = var * count / (count - 1).clamp_min(1)
        for running, value in ((self.running_mean, mean), (self.running_var, unbiased)):
            running += torch.where(usable, momentum * (value - running), 0.0)


class StableLayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` in fp32, which stays accurate when the mean is far larger than the std."""

    @fp32_island
    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalise the trailing dimensions. `mask` has `input`'s rank; padding gives 0."""
        rank = len(self.normalized_shape)
        if input.shape[-rank:] != self.normalized_shape:
            raise ValueError(
                f"Expected a shape ending in {self.normalized_shape}, got {tuple(input.shape)}."
            )
        if mask is not None and mask.dim() != input.dim():
            raise ValueError(f"Expected a mask with {input.dim()} dimensions, such as (B, T, 1).")
        centred, _, var, _ = _centre(common_float(input)[0], mask, tuple(range(-rank, 0)))
        return _affine(centred * torch.rsqrt(var + self.eps), self.weight, self.bias, mask)
