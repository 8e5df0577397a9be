"""Spectrograms at several resolutions, the losses on them, and the critic that judges them."""

from collections.abc import Sequence

import librosa
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from ampkit.numerics import fp32_island
from ampkit.recipes.vocoder.config import ModelConfig
from ampkit.recipes.vocoder.inputs import Inputs

# Each resolution's FFT size in hops, and its number of mel bands.
_RESOLUTIONS = ((1, 24), (2, 48), (4, 96), (8, 160))
# Of these, the critic sees one that shows each glottal pulse and one that shows each harmonic.
_JUDGED = (0, 2)
_POWER_FLOOR, _MEL_FLOOR, _MAGNITUDE_FLOOR = 1e-7, 1e-5, 1e-3
_PITCH_SIGMA = 0.015  # The width of the pitch target, in natural logs: about one bin.
_UNVOICED_WEIGHT = 0.2  # Unvoiced frames have an interpolated pitch, which keeps the curve smooth.
_PATCH = (16, 8)  # The bins and frames over which `texture_error` averages.

Spectrograms = list[Tensor]  # Magnitudes, (B, bins, frames), at each resolution.


class Spectra(nn.Module):
    """Computes spectrograms, and compares them. All of this runs in fp32."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._sizes = [hops * inputs.hop for hops, _ in _RESOLUTIONS]
        for size, (_, bands) in zip(self._sizes, _RESOLUTIONS, strict=True):
            filters = librosa.filters.mel(sr=inputs.sample_rate, n_fft=size, n_mels=bands)
            self.register_buffer(f"filters{size}", torch.tensor(filters), persistent=False)
            self.register_buffer(f"window{size}", torch.hann_window(size), persistent=False)

    @fp32_island
    def forward(self, samples: Tensor) -> Spectrograms:
        """Analyse (B, N) samples."""
        spectrograms = []
        for size in self._sizes:
            window = self.get_buffer(f"window{size}")
            spectrum = torch.stft(samples, size, size // 4, window=window, return_complex=True)
            power = spectrum.real.square() + spectrum.imag.square()
            spectrograms.append((power + _POWER_FLOOR).sqrt())
        return spectrograms

    @fp32_island
    def errors(self, generated: Spectrograms, real: Spectrograms) -> dict[str, Tensor]:
        """Return the mean absolute errors of the log-mels, and of the magnitudes' fourth roots."""
        mel, magnitude = [], []
        for size, *pair in zip(self._sizes, generated, real, strict=True):
            filters = self.get_buffer(f"filters{size}")
            ours, theirs = ((filters @ x + _MEL_FLOOR).log() for x in pair)
            mel.append(functional.l1_loss(ours, theirs))
            ours, theirs = ((x + _MAGNITUDE_FLOOR).sqrt().sqrt() for x in pair)
            magnitude.append(functional.l1_loss(ours, theirs))
        return {"mel": torch.stack(mel).mean(), "magnitude": torch.stack(magnitude).mean()}


class Critic(nn.Module):
    """One small convolutional discriminator for each spectrogram that is judged."""

    def __init__(self, inputs: Inputs, config: ModelConfig) -> None:
        super().__init__()
        width, self._share = config.critic_width, config.critic_top_hz / (inputs.sample_rate / 2)
        self.judges = nn.ModuleList(
            nn.Sequential(
                weight_norm(nn.Conv2d(1, width, (5, 3), (2, 1), (2, 1))),
                nn.LeakyReLU(0.2),
                weight_norm(nn.Conv2d(width, width, (5, 3), 2, (2, 1))),
                nn.LeakyReLU(0.2),
                weight_norm(nn.Conv2d(width, 2 * width, (5, 3), 2, (2, 1))),
                nn.LeakyReLU(0.2),
                weight_norm(nn.Conv2d(2 * width, 1, 3, 1, 1)),
            )
            for _ in _JUDGED
        )

    def forward(self, spectrograms: Sequence[Tensor], target: float) -> Tensor:
        """Return the least-squares loss for `target`: 1 for a recording, 0 for generated sound."""
        losses = []
        for judge, index in zip(self.judges, _JUDGED, strict=True):
            magnitudes = spectrograms[index]
            image = magnitudes[:, None, : round(self._share * magnitudes.shape[1])].log() / 2 + 1
            scores = judge(image.contiguous(memory_format=torch.channels_last))
            losses.append((scores.float() - target).square().mean())
        return torch.stack(losses).mean()


@fp32_island
def pitch_loss(logits: Tensor, bins: Tensor, log_f0: Tensor, voiced: Tensor) -> Tensor:
    """Return the cross-entropy of (B, T, bins) against a Gaussian around the (B, T, 2) pitch."""
    target = (-(((bins - log_f0.mean(-1, keepdim=True)) / _PITCH_SIGMA) ** 2) / 2).softmax(-1)
    entropy = -(target * logits.log_softmax(-1)).sum(-1)
    return (entropy * (voiced.all(-1) + _UNVOICED_WEIGHT)).mean()


def texture_error(generated: Spectrograms, real: Spectrograms) -> Tensor:
    """Compare how rough two sounds' spectrograms are, patch by patch, wherever their peaks fall.

    The spectral losses favour a sound that is too smooth, which is heard as a buzz. This measures
    that, and does not count the random detail that the critic asks for as an error.
    """
    errors = []
    for index in _JUDGED:
        for dim in (1, 2):
            steps = (x[index].log().diff(dim=dim).abs() for x in (generated, real))
            ours, theirs = (functional.avg_pool2d(x, _PATCH, ceil_mode=True) for x in steps)
            errors.append(functional.l1_loss(ours, theirs))
    return torch.stack(errors).mean()
