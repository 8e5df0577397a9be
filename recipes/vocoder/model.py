"""The generator: networks that predict a pitch and two filters, and the synthesis that uses them.

In shapes, B is the batch, T the frames, and N = T × hop the samples.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ampkit.numerics import fp32_island
from ampkit.recipes.vocoder.config import ModelConfig
from ampkit.recipes.vocoder.inputs import Inputs
from ampkit.recipes.vocoder.pitch import HIGHEST_HZ, LOWEST_HZ

_KERNEL = 7
_PITCH_BINS = 216  # 25 cents each.
_PITCH_NEIGHBOURS = 5  # The pitch is the mean over this many bins on each side of the likeliest.
_MOST_DEVIATIONS = 6.0  # Inputs are clamped to this many standard deviations.
# The cepstral orders of the harmonic filter's minimum-phase part, of its all-pass part, and of the
# noise filter.
_ORDERS = (64, 32, 40)
# The all-pass constant that warps the cepstra's frequency axis to about the mel scale, by rate.
_WARPING = ((16_000, 22_050, 24_000, 44_100, 48_000, 96_000), (0.41, 0.46, 0.47, 0.54, 0.55, 0.63))
_LOUDEST = 5.0  # A cap on a filter's log gain, far above any real sound's.
_EQUALISER_RATE = 10.0  # The equaliser learns this much faster, since it has far to go.


class Block(nn.Module):
    """A ConvNeXt block over (B, T, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width, width, _KERNEL, padding=_KERNEL // 2, groups=width)
        self.norm = nn.LayerNorm(width)
        self.expand, self.project = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)
        self.gain = nn.Parameter(torch.full((width,), 0.25))

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.norm(self.conv(x.mT).mT)
        return x + self.gain * self.project(functional.gelu(self.expand(mixed)))


class ConvNeXt(nn.Module):
    """Maps (B, T, inputs) to (B, T, outputs). A frame sees `reach` others on each side."""

    def __init__(self, inputs: int, width: int, blocks: int, outputs: int) -> None:
        super().__init__()
        self.reach = blocks * (_KERNEL // 2)
        self.first = nn.Linear(inputs, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.first(x))))


@fp32_island
class SourceFilter(nn.Module):
    """Filters a pulse train and noise, half a frame at a time, by FFT and overlap-add.

    The filters are mel-cepstra, which are added to those of the envelope that the frames imply.
    So an untrained generator already sounds like its input, and follows it to any level or pitch.
    """

    window: Tensor
    prior: Tensor
    magnitudes: Tensor
    phases: Tensor

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._inputs = inputs
        harmonic, all_pass, noise = _ORDERS
        omega = np.linspace(0, np.pi, inputs.fft // 2 + 1)
        alpha = np.interp(inputs.sample_rate, *_WARPING)
        warped = omega + 2 * np.arctan(alpha * np.sin(omega) / (1 - alpha * np.cos(omega)))
        orders = np.arange(harmonic)[:, None]
        # A real cepstrum falls off with its order, so the network's outputs are scaled to match.
        cosines, sines = (f(orders * warped) / np.sqrt(orders.clip(1)) for f in (np.cos, np.sin))
        envelopes, weight = inputs.envelopes(), np.sqrt(np.gradient(warped))
        prior = np.zeros((len(envelopes.harmonic), sum(_ORDERS)))
        for start, size, envelope in (
            (0, harmonic, envelopes.harmonic),
            (harmonic + all_pass, noise, envelopes.noise),
        ):
            basis = cosines[: envelopes.order or size] * weight
            prior[:, start : start + len(basis)] = envelope * weight @ np.linalg.pinv(basis)
        phases = np.vstack([-sines, sines[1 : all_pass + 1]])
        for name, table in (("prior", prior), ("magnitudes", cosines), ("phases", phases)):
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32), persistent=False)
        self.register_buffer("window", torch.hann_window(inputs.hop), persistent=False)
        # A gain for each bin makes what a cepstrum cannot, such as the edge of a corpus's band.
        self.equaliser = nn.Parameter(torch.zeros(len(omega)))

    def forward(self, rows: Tensor, cepstra: Tensor, pulses: Tensor, noise: Tensor) -> Tensor:
        """Return (B, N) from the frames, (B, 2T, orders), and the two (B, N) sources."""
        inputs, (harmonic, all_pass, _) = self._inputs, _ORDERS
        hop, fft, count = inputs.hop, inputs.fft, cepstra.shape[1]
        halves = rows.reshape(len(rows), count, -1) if inputs.has_pitch else doubled(rows)
        cepstra = cepstra + halves @ self.prior[:-1] + self.prior[-1]
        phase = cepstra[..., : harmonic + all_pass] @ self.phases
        gain = self._gain(cepstra[..., :harmonic])
        spectra = self._spectra(pulses) * torch.complex(gain * phase.cos(), gain * phase.sin())
        spectra = spectra + self._spectra(noise) * self._gain(cepstra[..., harmonic + all_pass :])
        pieces = torch.fft.irfft(spectra, fft).mT
        length = (count - 1) * hop // 2 + fft
        samples = functional.fold(pieces, (1, length), (1, fft), stride=(1, hop // 2))
        return samples[:, 0, 0, hop + hop // 4 :][:, : pulses.shape[1]]

    def _gain(self, cepstra: Tensor) -> Tensor:
        log_gain = cepstra @ self.magnitudes[: cepstra.shape[-1]] + _EQUALISER_RATE * self.equaliser
        return log_gain.clamp(max=_LOUDEST).exp()

    def _spectra(self, source: Tensor) -> Tensor:
        """Transform a window around each half frame, delayed by a hop to leave room before it."""
        hop = self._inputs.hop
        pieces = functional.pad(source, (hop // 4, hop // 4)).unfold(-1, hop, hop // 2)
        return torch.fft.rfft(functional.pad(pieces * self.window, (hop, 0)), self._inputs.fft)


class Generator(nn.Module):
    """The source-filter generator. `statistics` describe the training set's rows and pitch."""

    mean: Tensor
    std: Tensor
    pitch_bins: Tensor

    def __init__(self, inputs: Inputs, statistics: Mapping[str, Any], config: ModelConfig) -> None:
        super().__init__()
        self.inputs, self._pitch_range = inputs, statistics["log_f0_range"]
        self.register_buffer("mean", torch.tensor(statistics["mean"]), persistent=False)
        self.register_buffer("std", torch.tensor(statistics["std"]), persistent=False)
        bins = torch.linspace(math.log(LOWEST_HZ), math.log(HIGHEST_HZ), _PITCH_BINS)
        self.register_buffer("pitch_bins", bins, persistent=False)
        sizes = (inputs.columns, config.pitch_width, config.pitch_blocks, _PITCH_BINS)
        self.pitch = None if inputs.has_pitch else ConvNeXt(*sizes)
        self.filters = ConvNeXt(inputs.columns + 2, config.width, config.blocks, 2 * sum(_ORDERS))
        with torch.no_grad():
            self.filters.head.weight *= 0.05
            self.filters.head.bias.zero_()
        self.source_filter = SourceFilter(inputs)

    def forward(self, rows: Tensor, log_f0: Tensor, cycles: Tensor, noise: Tensor) -> Tensor:
        """Return (B, N) samples.

        Args:
            rows: (B, T, columns).
            log_f0: (B, T, 2), for each half frame.
            cycles: (B, N), the phase of that pitch, from `cycles_of`.
            noise: (B, N), Gaussian.
        """
        low, high = self._pitch_range
        # The network sees only pitches that it was trained on. The source has the true one.
        pitch = 3 * (log_f0.clamp(low, high) - (low + high) / 2)
        cepstra = self.filters(torch.cat([self._normalise(rows), pitch], dim=-1))
        pulses = _pulses(cycles, self._frequency(log_f0))
        return self.source_filter(rows, cepstra.reshape(len(rows), -1, sum(_ORDERS)), pulses, noise)

    def cycles_of(self, log_f0: Tensor) -> Tensor:
        """Return the phase at each sample, in periods from 0 to 1."""
        # The sum needs fp64, or it would drift within a second. Apple's GPUs lack that.
        frequency = self._frequency(log_f0)
        wide = (frequency.cpu() if frequency.is_mps else frequency).double()
        return (wide.cumsum(-1) % 1).float().to(frequency.device)

    def pitch_logits(self, rows: Tensor) -> Tensor:
        """Score each of `pitch_bins` for each frame of a mel, in fp32."""
        assert self.pitch is not None
        return self.pitch(self._normalise(rows)).float()

    def find_pitch(self, rows: Tensor) -> Tensor:
        """Return the log F0 of a mel, (B, T, 2)."""
        logits = self.pitch_logits(rows)
        distance = torch.arange(_PITCH_BINS, device=rows.device) - logits.argmax(-1, keepdim=True)
        weights = logits.masked_fill(distance.abs() > _PITCH_NEIGHBOURS, -math.inf).softmax(-1)
        return doubled((weights * self.pitch_bins).sum(-1, keepdim=True)).reshape(len(rows), -1, 2)

    def _normalise(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) / self.std).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def _frequency(self, log_f0: Tensor) -> Tensor:
        """Return the pitch at each sample, in cycles a sample."""
        halves, inputs = log_f0.flatten(1)[:, None], self.inputs
        smooth = functional.interpolate(halves, scale_factor=inputs.hop // 2, mode="linear")
        return smooth[:, 0].exp() / inputs.sample_rate


def doubled(frames: Tensor) -> Tensor:
    """Interpolate (B, T, columns) at the centre of each half frame."""
    return functional.interpolate(frames.mT, scale_factor=2, mode="linear").mT


@fp32_island
def _pulses(cycles: Tensor, frequency: Tensor) -> Tensor:
    """Return a band-limited pulse train with a power of 1 and no DC."""
    offset = cycles - cycles.round()
    pulses = torch.sinc(offset / frequency) * torch.cos(math.pi * offset).square()
    return (pulses - frequency) * frequency.rsqrt()
