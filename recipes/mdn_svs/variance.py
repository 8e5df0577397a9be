"""The variance filter, which gives back what a predicted mean smooths out of the spectrum."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ampkit.audio.world import MGC_SIZE, Array, envelope_bands
from ampkit.numerics import fp32_island
from ampkit.singing.dataset import FeatureSpec
from ampkit.singing.features.filters import blur

_MOMENTUM = 0.01
_MOST_GAIN = 3.0
_MOST_CHANGE = 0.5 * np.log(10)  # 5 dB, at any frequency.
_UNFILTERED = 2  # The first coefficients are the loudness and the tilt.
_VOWEL_SHARE = 0.75  # About how much of singing is vowels.
_SLOW = np.exp(-0.5 * (np.arange(-18, 19) / 6) ** 2)  # A Gaussian window with a σ of 30 ms.


class VarianceFilter(nn.Module):
    """Scales each predicted mgc coefficient about its mean, to the variance of the recordings'.

    Like a batch norm, it gathers its statistics in training, for each speaker. They never depend on
    what is being sung.
    """

    # Running sums, (speakers, 2, 121): of 1, the predicted and the real mgc, and of their squares.
    moments: Tensor

    def __init__(self, spec: FeatureSpec, speakers: int) -> None:
        super().__init__()
        self._spec = spec
        self.register_buffer("moments", torch.zeros(speakers, 2, 1 + 2 * MGC_SIZE))
        self.register_load_state_dict_pre_hook(_without_statistics)

    @fp32_island
    def observe(self, predicted: Tensor, real: Tensor, speakers: Tensor) -> None:
        """Take in normalised (N, 60) frames. `speakers` is (N, speakers), and 0 in a rest."""
        rows = torch.cat([torch.ones_like(real[:, :1]), predicted, real], 1)
        sums = speakers.T @ torch.cat([rows, rows * rows], 1)
        self.moments.lerp_(sums.view_as(self.moments), _MOMENTUM)

    def sharpen(self, mgc: Array, strength: Array, speaker: int) -> Array:
        """Filter (T, 60) frames, each with a strength from 0 to 1."""
        mean, predicted, real = self._statistics(speaker)
        change = (restoring_gain(predicted, real, _MOST_GAIN) - 1) * (mgc - mean)
        return self._changed(mgc, change, strength[:, None])

    def quicken(self, mgc: Array) -> Array:
        """Double the quick movements of the spectrum's shape, and leave a steady one as it is.

        A mean over all the ways to sing a transition is slower than any of them. The gain is 1 dB
        at 3 Hz and 3 dB at 6 Hz, which is about what predictions lack there, and 6 dB at most.
        """
        change = mgc - np.apply_along_axis(blur, 0, mgc, _SLOW / _SLOW.sum())
        change[:, 0] = 0.0
        return self._changed(mgc, change, 1.0)

    def _changed(self, mgc: Array, change: Array, strength: Array | float) -> Array:
        bands, widths = envelope_bands(self._spec.prepared["sample_rate"])
        # Bound the change at each frequency, since a formant that is raised too far whistles.
        limited = _MOST_CHANGE * np.tanh(change @ bands / _MOST_CHANGE)
        change = strength * limited @ bands.T / len(widths)
        before, after = (np.exp(x[:, 1:] @ bands[1:]) @ widths for x in (mgc, mgc + change))
        change[:, 0] = np.log(before / after)  # Keep the frame's power.
        return mgc + change

    def _statistics(self, speaker: int) -> tuple[Array, Array, Array]:
        """Return the predictions' mean and variance, and the recordings' variance."""
        scaler = self._spec.outputs["acoustic"]
        centre, unit = scaler.mean[:MGC_SIZE], scaler.std[:MGC_SIZE]
        sums = self.moments[speaker].cpu().double().numpy()
        if sums[0, 0] < 1e-20:
            return centre, self._variance_of_phonemes(), unit**2
        mean, square = (sums[:, 1:] / sums[0, 0]).reshape(2, 2, MGC_SIZE)
        predicted, real = np.maximum(square - mean**2, 0) * unit**2
        return centre + mean[0] * unit, predicted, real

    def _variance_of_phonemes(self) -> Array:
        """Estimate the predictions' variance from the training set's mean of each phoneme."""
        means = self._spec.prepared["phoneme_mgc"]
        vowel = np.isin(list(means), list(self._spec.repertoire.vowels))
        shares = _VOWEL_SHARE / max(vowel.sum(), 1), (1 - _VOWEL_SHARE) / max((~vowel).sum(), 1)
        offsets = np.array(list(means.values())) - self._spec.outputs["acoustic"].mean[:MGC_SIZE]
        return np.average(offsets**2, axis=0, weights=np.where(vowel, *shares))


def restoring_gain(predicted: Array, real: Array, most: float) -> Array:
    """Return the gain for each mgc coefficient, from its predicted and its real variance."""
    gain = np.clip(np.sqrt(real / np.maximum(predicted, 1e-12)), 1.0, most)
    gain[:_UNFILTERED] = 1.0
    return gain


def _without_statistics(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Open a stored voice that has no statistics, as one that has not gathered any yet."""
    state.setdefault(f"{prefix}moments", torch.zeros_like(module.get_buffer("moments")))
