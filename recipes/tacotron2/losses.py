"""Tacotron 2's loss terms, unweighted. Each is computed in fp32 and ignores padding."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ampkit.data.dataset import Batch
from ampkit.numerics import fp32_island, gaussian_kl
from ampkit.recipes.tacotron2.config import LossConfig
from ampkit.recipes.tacotron2.layers import length_mask
from ampkit.recipes.tacotron2.model import OVERRUN, Prediction, Tacotron2, steps_for
from ampkit.speech.dataset import MelScaler

_BLOCK = 4
_HALVES = slice(None, -1), slice(1, None)
_STABILISERS = 0.01**2, 0.03**2  # SSIM's C1 and C2, for values from 0 to 1.


@fp32_island
def loss_terms(
    model: Tacotron2, out: Prediction, batch: Batch, scaler: MelScaler, config: LossConfig
) -> dict[str, Tensor]:
    """Compute the terms that apply to this model and have a nonzero weight in `config`."""
    target, frames, symbols = batch["mel"], batch["mel_lengths"], batch["text_lengths"]
    steps = steps_for(frames, model.r)
    alignments = [(out.alignment, steps)]
    terms: dict[str, Callable[[], Tensor]] = {}
    for name, mel in (("decoder", out.decoder), ("postnet", out.postnet)):
        error = mel - target
        terms[f"{name}_mel"] = functools.partial(mean_absolute, error, frames)
        terms[f"{name}_diff"] = functools.partial(_differential, error, frames)
        terms[f"{name}_ssim"] = functools.partial(_ssim, mel, target, frames, scaler)
    terms["stop"] = lambda: _stop(out.stop, steps, config.stop_emphasis)
    coarse, posterior = out.coarse, out.posterior
    if coarse is not None:
        coarse_steps = steps_for(frames, model.coarse_r)
        alignments.append((coarse.alignment, coarse_steps))
        terms["coarse_mel"] = lambda: mean_absolute(
            coarse.frames[:, : target.shape[1]] - target, frames
        )
        terms["ddc_attention"] = lambda: _ddc_attention(
            out.alignment, coarse.alignment, steps, coarse_steps, model.r / model.coarse_r
        )
    terms["guided_attention"] = lambda: torch.stack(
        [_guided_attention(*each, symbols, config.guide_sigma) for each in alignments]
    ).sum()
    if posterior is not None:
        # Divide by the number of frames, as the reconstruction terms do.
        terms["prosody_kl"] = lambda: gaussian_kl(*posterior, 0.0, 0.0).sum() / frames.sum()
    return {name: term() for name, term in terms.items() if getattr(config, name)}


@fp32_island
def ssim_loss(predicted: Tensor, target: Tensor, lengths: Tensor) -> Tensor:
    """Return 1 - SSIM, over the windows of (B, T, bins) that lie wholly within `lengths`.

    The usual code computes E[x²] - E[x]² with convolutions. In half precision or TF32, its error
    is many times SSIM's stabiliser, and the denominator can reach 0. Here every value is centred
    before it is squared, and there is no matmul.

    Windows are uniform, 8 × 8, with a stride of 4. Each is therefore four 4 × 4 blocks, and its
    variance is the mean of the blocks' variances plus the variance of their means.
    """
    x, y = _centre(predicted), _centre(target)
    c1, c2 = _STABILISERS
    luminance = (2 * x.mean * y.mean + c1) / (x.mean.square() + y.mean.square() + c1)
    structure = (2 * _covariance(x, y) + c2) / (_covariance(x, x) + _covariance(y, y) + c2)
    real = length_mask(lengths // _BLOCK - 1, luminance.shape[1])
    return ((1 - luminance * structure).mean(dim=-1) * real).sum() / real.sum().clamp_min(1)


def align_error(alignment: Tensor, steps: Tensor) -> Tensor:
    """Return 1 minus the largest attention weight, averaged over real steps."""
    return 1 - masked_mean(alignment.amax(dim=-1), steps)


def masked_mean(values: Tensor, lengths: Tensor) -> Tensor:
    """Average (B, T) over the positions within `lengths`."""
    real = length_mask(lengths, values.shape[1])
    return torch.where(real, values, 0.0).sum() / real.sum().clamp_min(1)


def mean_absolute(error: Tensor, lengths: Tensor) -> Tensor:
    return masked_mean(error.abs().mean(dim=-1), lengths)


class _Centred(NamedTuple):
    mean: Tensor  # Each window's mean.
    blocks: Tensor  # The four blocks' means, minus the window's.
    cells: Tensor  # The values, minus their block's mean.


def _centre(image: Tensor) -> _Centred:
    batch, frames, bins = image.shape
    image = functional.pad(image, (0, 0, 0, max(frames - frames % _BLOCK, 2 * _BLOCK) - frames))
    # Put the position within a block first: summing whole planes is far faster than runs of 4.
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


def _differential(error: Tensor, frames: Tensor) -> Tensor:
    """The error in how the spectrum changes from frame to frame."""
    return mean_absolute(error.diff(dim=1), frames - 1)


def _ssim(mel: Tensor, target: Tensor, frames: Tensor, scaler: MelScaler) -> Tensor:
    return ssim_loss(scaler.as_image(mel), scaler.as_image(target), frames)


def _stop(logits: Tensor, steps: Tensor, emphasis: float) -> Tensor:
    """Binary cross-entropy of the stop token, with `emphasis` as the positive weight."""
    ended = ~length_mask(steps - 1, logits.shape[1])
    if_ended, if_not = emphasis * functional.softplus(-logits), functional.softplus(logits)
    return masked_mean(torch.where(ended, if_ended, if_not), steps + OVERRUN)


def _ddc_attention(
    fine: Tensor, coarse: Tensor, steps: Tensor, coarse_steps: Tensor, pace: float
) -> Tensor:
    """The L1 distance between the two decoders' attention, with the coarse one interpolated."""
    middles = (torch.arange(fine.shape[1], device=fine.device) + 0.5) * pace - 0.5
    moments = torch.minimum(middles.clamp_min(0), coarse_steps[:, None] - 1)[..., None]
    before, after = (
        coarse.gather(1, index.long().expand_as(fine))
        for index in (moments.floor(), moments.ceil())
    )
    between = torch.lerp(before, after, moments.frac().to(fine.dtype))
    return masked_mean((fine - between).abs().sum(dim=-1), steps)


def _guided_attention(alignment: Tensor, steps: Tensor, symbols: Tensor, sigma: float) -> Tensor:
    """Guided attention: the share of each step's weight that lies far from the diagonal."""
    time, place = (
        (torch.arange(size, device=steps.device) + 0.5) / lengths[:, None]
        for size, lengths in zip(alignment.shape[1:], (steps, symbols), strict=True)
    )
    penalty = -torch.expm1((time[:, :, None] - place[:, None]).square() / (-2 * sigma**2))
    return masked_mean((alignment * penalty).sum(dim=-1), steps)
