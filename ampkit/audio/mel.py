"""Log-mel spectrograms as neural vocoders expect them, and Griffin-Lim to hear them.

Everything here uses numpy, so autocast cannot lower its precision.
"""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import librosa  # This import is cheap, since librosa loads its submodules lazily.
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ampkit.io import encode_array

PresetName = Literal[
    "hifigan",
    "waveglow",
    "vocos",
    "bigvgan_22k",
    "bigvgan_v2_22k",
    "bigvgan_24k",
    "bigvgan_v2_44k",
    "bigvgan_v2_44k_512",
]

_PHASE_ITERATIONS = 48
_UNMIXING_ITERATIONS = 30
_LEAST_PEAK = 1e-4
_LOUDEST = 10.0  # A cap far above any real log-mel, which keeps exp finite for an untrained model.


@dataclass(frozen=True)
class MelPreset:
    """A vocoder's mel settings. All use natural logs, and a Hann window as long as the FFT."""

    sample_rate: int
    mels: int
    top_hz: float
    fft: int = 1024
    hop: int = 256
    # Whether to use HTK's mel scale with unnormalised filters, instead of Slaney's.
    htk: bool = False
    centred: bool = False  # N samples give N // hop + 1 frames if centred, and otherwise N // hop.
    epsilon: float = 1e-9  # Added under the magnitude's square root.
    floor: float = 1e-5
    peak: float | None = 0.95  # The peak level of the vocoder's training audio.

    @property
    def padding(self) -> int:
        """The samples that are reflected at each end."""
        return self.fft // 2 if self.centred else (self.fft - self.hop) // 2

    @property
    def frames_per_second(self) -> float:
        return self.sample_rate / self.hop


_HIFIGAN = MelPreset(22_050, 80, 8000)


_WAVEGLOW = replace(_HIFIGAN, centred=True, epsilon=0.0, peak=None)


PRESETS: dict[PresetName, MelPreset] = {
    "hifigan": _HIFIGAN,
    "waveglow": _WAVEGLOW,
    "vocos": replace(_WAVEGLOW, sample_rate=24_000, mels=100, top_hz=12_000, htk=True, floor=1e-7),
    "bigvgan_22k": _HIFIGAN,
    "bigvgan_v2_22k": MelPreset(22_050, 80, 11_025),
    "bigvgan_24k": MelPreset(24_000, 100, 12_000),
    "bigvgan_v2_44k": MelPreset(44_100, 128, 22_050),
    "bigvgan_v2_44k_512": MelPreset(44_100, 128, 22_050, fft=2048, hop=512),
}


def log_mel(samples: NDArray[np.float64], preset: MelPreset) -> NDArray[np.float32]:
    """Return (frames, mels) for mono samples at the preset's rate."""
    padded = np.pad(samples, preset.padding, mode="reflect")
    frames = sliding_window_view(padded, preset.fft)[:: preset.hop]
    spectrum = np.fft.rfft(frames * np.hanning(preset.fft + 1)[:-1])
    magnitude = np.sqrt(spectrum.real**2 + spectrum.imag**2 + preset.epsilon)
    return np.log(np.maximum(magnitude @ mel_filters(preset).T, preset.floor)).astype(np.float32)


def at_training_level(samples: NDArray[np.float64], preset: MelPreset) -> NDArray[np.float64]:
    """Scale sound to the preset's peak. If it has none, sound is only kept within full scale."""
    peak = max(np.abs(samples).max(), _LEAST_PEAK)
    return samples * (preset.peak or min(peak, 1.0)) / peak


def griffin_lim(mel: NDArray[np.float32], preset: MelPreset, seed: int) -> NDArray[np.float64]:
    """Return `hop` samples for each frame of a (frames, mels) log-mel."""
    samples = librosa.griffinlim(
        _unmix(np.exp(np.minimum(mel, _LOUDEST)).T, mel_filters(preset)),
        n_iter=_PHASE_ITERATIONS,
        hop_length=preset.hop,
        center=False,
        random_state=np.random.default_rng(seed),
    )
    return samples[preset.padding :][: len(mel) * preset.hop].astype(np.float64)


def encode_mel(mel: NDArray[np.float32]) -> bytes:
    """Return a (frames, mels) log-mel as the .npy file that vocoders read: (mels, frames)."""
    return encode_array(np.ascontiguousarray(mel.T, dtype=np.float32))


@functools.cache
def mel_filters(preset: MelPreset) -> NDArray[np.float32]:
    """Return the filter bank, (mels, bins)."""
    return librosa.filters.mel(
        sr=preset.sample_rate,
        n_fft=preset.fft,
        n_mels=preset.mels,
        fmax=preset.top_hz,
        htk=preset.htk,
        norm=None if preset.htk else "slaney",
    )


def _unmix(bands: NDArray[np.float32], filters: NDArray[np.float32]) -> NDArray[np.float32]:
    """Find magnitudes that give these bands, by Richardson-Lucy's multiplicative updates.

    The result is positive and smooth. librosa's least squares gives spikes, and takes seconds.
    """
    shares = filters.T / np.maximum(filters.sum(axis=0), 1e-12)[:, None]
    magnitude = np.ones((filters.shape[1], bands.shape[1]), dtype=np.float32)
    for _ in range(_UNMIXING_ITERATIONS):
        magnitude *= shares @ (bands / np.maximum(filters @ magnitude, 1e-20))
    return magnitude
