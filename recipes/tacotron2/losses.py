"""The loss terms, before their weights. Each is in fp32, and no padding enters any."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ampkit.data.clips import Batch
from ampkit.numerics import fp32_island, gaussian_kl
from ampkit.recipes.tacotron2.config import LossConfig
from ampkit.recipes.tacotron2.features import MelScaler
from ampkit.recipes.tacotron2.layers import length_mask
from ampkit.recipes.tacotron2.model import OVERRUN, Prediction, Tacotron2, steps_for
from ampkit.recipes.tacotron2.ssim import ssim_loss


@fp32_island
def loss_terms(
    model: Tacotron2, out: Prediction, batch: Batch, scaler: MelScaler, config: LossConfig
) -> dict[str, Tensor]:
    """Return each term that the model has and `config` gives a weight."""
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
    if (coarse := out.coarse) is not None:
        alignments.append((coarse.alignment, coarse_steps := steps_for(frames, model.coarse_r)))
        terms["coarse_mel"] = lambda: mean_absolute(
            coarse.frames[:, : target.shape[1]] - target, frames
        )
        terms["ddc_attention"] = lambda: _disagreement(
            out.alignment, coarse.alignment, steps, coarse_steps, model.r / model.coarse_r
        )
    terms["guided_attention"] = lambda: torch.stack(
        [_off_diagonal(*each, symbols, config.guide_sigma) for each in alignments]
    ).sum()
    if (posterior := out.posterior) is not None:
        # By frame, like the likelihood that it is set against.
        terms["prosody_kl"] = lambda: gaussian_kl(*posterior, 0.0, 0.0).sum() / frames.sum()
    return {name: term() for name, term in terms.items() if getattr(config, name)}


def align_error(alignment: Tensor, steps: Tensor) -> Tensor:
    """Return 1 minus the largest attention weight, averaged over real steps."""
    return 1 - masked_mean(alignment.amax(dim=-1), steps)


def masked_mean(values: Tensor, lengths: Tensor) -> Tensor:
    """Average (B, T) over the positions within `lengths`."""
    real = length_mask(lengths, values.shape[1])
    return torch.where(real, values, 0.0).sum() / real.sum().clamp_min(1)


def mean_absolute(error: Tensor, lengths: Tensor) -> Tensor:
    return masked_mean(error.abs().mean(dim=-1), lengths)


def _differential(error: Tensor, frames: Tensor) -> Tensor:
    """The error in how the spectrum changes from frame to frame."""
    return mean_absolute(error.diff(dim=1), frames - 1)


def _ssim(mel: Tensor, target: Tensor, frames: Tensor, scaler: MelScaler) -> Tensor:
    return ssim_loss(scaler.as_image(mel), scaler.as_image(target), frames)


def _stop(logits: Tensor, steps: Tensor, emphasis: float) -> Tensor:
    ended = ~length_mask(steps - 1, logits.shape[1])
    surprise = torch.where(
        ended, emphasis * functional.softplus(-logits), functional.softplus(logits)
    )
    return masked_mean(surprise, steps + OVERRUN)


def _disagreement(
    fine: Tensor, coarse: Tensor, steps: Tensor, coarse_steps: Tensor, pace: float
) -> Tensor:
    """Compare each fine step's attention with the coarse decoder's at the same moment."""
    middles = (torch.arange(fine.shape[1], device=fine.device) + 0.5) * pace - 0.5
    moments = torch.minimum(middles.clamp_min(0), coarse_steps[:, None] - 1)[..., None]
    before, after = (
        coarse.gather(1, index.long().expand_as(fine))
        for index in (moments.floor(), moments.ceil())
    )
    between = torch.lerp(before, after, moments.frac().to(fine.dtype))
    return masked_mean((fine - between).abs().sum(dim=-1), steps)


def _off_diagonal(alignment: Tensor, steps: Tensor, symbols: Tensor, sigma: float) -> Tensor:
    """Guided attention: the share of each step's weight that lies far from the diagonal."""
    time, place = (
        (torch.arange(size, device=steps.device) + 0.5) / lengths[:, None]
        for size, lengths in zip(alignment.shape[1:], (steps, symbols), strict=True)
    )
    penalty = -torch.expm1((time[:, :, None] - place[:, None]).square() / (-2 * sigma**2))
    return masked_mean((alignment * penalty).sum(dim=-1), steps)
