"""Tacotron 2's loss terms, unweighted. Each is computed in fp32 and ignores padding."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ampkit.data.dataset import Batch
from ampkit.numerics import fp32_island, gaussian_kl
from ampkit.precision.execution import on_plain_path
from ampkit.recipes.kernels import suits_kernels
from ampkit.recipes.tacotron2.config import LossConfig
from ampkit.recipes.tacotron2.fused.cpu.mel_losses import (
    SSIM_C1,
    SSIM_C2,
    SSIM_STRIDE,
    SSIM_WINDOW,
    CpuMelLosses,
)
from ampkit.recipes.tacotron2.layers import length_mask
from ampkit.recipes.tacotron2.model import OVERRUN, Prediction, Tacotron2, steps_for
from ampkit.speech.dataset import MelScaler

_MEL_LOSSES = ("mel", "diff", "ssim")


@fp32_island
def loss_terms(
    model: Tacotron2, out: Prediction, batch: Batch, scaler: MelScaler, config: LossConfig
) -> dict[str, Tensor]:
    """Compute the terms that apply to this model and have a nonzero weight in `config`."""
    target, frames, symbols = batch["mel"], batch["mel_lengths"], batch["text_lengths"]
    steps = steps_for(frames, model.r)
    alignments = [(out.alignment, steps)]
    of_mels = _mel_terms({"decoder": out.decoder, "postnet": out.postnet}, batch, scaler, config)
    terms: dict[str, Callable[[], Tensor]] = {}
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
    return of_mels | {name: term() for name, term in terms.items() if getattr(config, name)}


@fp32_island
def ssim_loss(predicted: Tensor, target: Tensor, lengths: Tensor) -> Tensor:
    """Return 1 - SSIM, over the windows of (..., B, T, bins) that lie wholly within `lengths`.

    The usual code computes E[x²] - E[x]² with convolutions. In half precision or TF32, its error
    is many times SSIM's stabiliser, and the denominator can reach 0. Here every value is centred
    before it is squared, and there is no matmul. Windows are uniform, 8 × 8, with a stride of 4.
    """
    # 2 cov(x, y) is var(x) + var(y) - var(x - y), and likewise for the product of the means.
    images = torch.stack([predicted, target.expand_as(predicted), predicted - target])
    if images.shape[-2] < SSIM_WINDOW:
        images = functional.pad(images, (0, 0, 0, SSIM_WINDOW - images.shape[-2]))
    windows = images.unfold(-2, SSIM_WINDOW, SSIM_STRIDE).unfold(-2, SSIM_WINDOW, SSIM_STRIDE)
    var, mean = torch.var_mean(windows, dim=(-2, -1), correction=0)
    x, y, error = torch.stack([mean * mean, var], dim=1)
    luminance, structure = (
        1 - gap / (both + stabiliser)
        for gap, both, stabiliser in zip(error, x + y, (SSIM_C1, SSIM_C2), strict=True)
    )
    return masked_mean((1 - luminance * structure).mean(dim=-1), lengths // SSIM_STRIDE - 1)


def align_error(alignment: Tensor, steps: Tensor) -> Tensor:
    """Return 1 minus the largest attention weight, averaged over real steps."""
    return 1 - masked_mean(alignment.amax(dim=-1), steps)


def masked_mean(values: Tensor, lengths: Tensor) -> Tensor:
    """Average (..., B, T) over the positions within `lengths`."""
    real = length_mask(lengths, values.shape[-1])
    return torch.where(real, values, 0.0).sum((-2, -1)) / real.sum().clamp_min(1)


def mean_absolute(error: Tensor, lengths: Tensor) -> Tensor:
    return masked_mean(error.abs().mean(dim=-1), lengths)


def _mel_terms(
    mels: dict[str, Tensor], batch: Batch, scaler: MelScaler, config: LossConfig
) -> dict[str, Tensor]:
    """Return each mel's error, the error in its change from frame to frame, and 1 - SSIM."""
    target, frames, (offset, scale) = batch["mel"], batch["mel_lengths"], scaler.to_image()
    wanted = {
        f"{name}_{kind}": (kind, index)
        for index, name in enumerate(mels)
        for kind in _MEL_LOSSES
        if getattr(config, f"{name}_{kind}")
    }
    values: dict[str, Sequence[Tensor]]
    if suits_kernels(target) and not on_plain_path():
        each = (CpuMelLosses.apply(mel, target, frames, offset, scale) for mel in mels.values())
        values = dict(zip(_MEL_LOSSES, zip(*each, strict=True), strict=True))
    else:
        # Stack the mels, so that each operation is launched once.
        stacked = torch.stack(list(mels.values()))
        error, as_image = stacked - target, functools.partial(offset.add, alpha=scale)
        losses: dict[str, Callable[[], Tensor]] = {
            "mel": lambda: mean_absolute(error, frames),
            "diff": lambda: mean_absolute(error.diff(dim=-2), frames - 1),
            "ssim": lambda: ssim_loss(as_image(stacked), as_image(target), frames),
        }
        kinds = dict.fromkeys(kind for kind, _ in wanted.values())
        values = {kind: losses[kind]().unbind() for kind in kinds}
    return {name: values[kind][index] for name, (kind, index) in wanted.items()}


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
