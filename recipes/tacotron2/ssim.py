"""Structural similarity of spectrograms, with variances that cannot cancel.

The usual code takes E[x²] - E[x]² through convolutions. In half precision, or in TF32, its error
is many times SSIM's stabiliser, and the denominator reaches 0. Here every value is centred before
it is squared, and there is no matmul. Windows are uniform, 8 × 8 and 4 apart, so each is four
blocks of 4 × 4, and its variance is the blocks' mean variance plus the variance of their means.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ampkit.numerics import fp32_island
from ampkit.recipes.tacotron2.layers import length_mask

_BLOCK = 4
_HALVES = slice(None, -1), slice(1, None)
_STABILISERS = 0.01**2, 0.03**2  # For values from 0 to 1.


class _Centred(NamedTuple):
    mean: Tensor  # Of each window.
    blocks: Tensor  # The four blocks' means, less the window's.
    cells: Tensor  # The values, less their block's mean.


@fp32_island
def ssim_loss(predicted: Tensor, target: Tensor, lengths: Tensor) -> Tensor:
    """Return 1 - SSIM, over the windows of (B, T, bins) that lie wholly within `lengths`."""
    x, y = _centre(predicted), _centre(target)
    c1, c2 = _STABILISERS
    level = (2 * x.mean * y.mean + c1) / (x.mean.square() + y.mean.square() + c1)
    structure = (2 * _covariance(x, y) + c2) / (_covariance(x, x) + _covariance(y, y) + c2)
    real = length_mask(lengths // _BLOCK - 1, level.shape[1])
    return ((1 - level * structure).mean(dim=-1) * real).sum() / real.sum().clamp_min(1)


def _centre(image: Tensor) -> _Centred:
    batch, frames, bins = image.shape
    image = functional.pad(image, (0, 0, 0, max(frames - frames % _BLOCK, 2 * _BLOCK) - frames))
    # Blocks come first, so that sums run over whole planes, which is far quicker than over 4.
    cells = image.reshape(batch, -1, _BLOCK, bins // _BLOCK, _BLOCK).permute(2, 4, 0, 1, 3)
    cells = cells.flatten(0, 1).contiguous()
    means = cells.mean(dim=0)
    blocks = _windows(means)
    mean = blocks.mean(dim=0)
    return _Centred(mean, blocks - mean, cells - means)


def _covariance(x: _Centred, y: _Centred) -> Tensor:
    return (_windows((x.cells * y.cells).mean(dim=0)) + x.blocks * y.blocks).mean(dim=0)


def _windows(blocks: Tensor) -> Tensor:
    """Stack the four blocks of each window."""
    return torch.stack([blocks[:, rows, columns] for rows in _HALVES for columns in _HALVES])
