"""Log-mel spectrograms, and Griffin-Lim to hear them. All in numpy, out of autocast's reach."""

import functools

import librosa  # Its parts load when they are first used.
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ampkit.audio.presets import MelPreset
from ampkit.files import encode_array

_PHASE_ITERATIONS = 48
_UNMIXING_ITERATIONS = 30
_LOUDEST = 10.0  # Far above any real log-mel. An untrained model's must not overflow exp.


def log_mel(samples: NDArray[np.float64], preset: MelPreset) -> NDArray[np.float32]:
    """Return (frames, mels) for mono samples at the preset's rate."""
    padded = np.pad(samples, preset.padding, mode="reflect")
    frames = sliding_window_view(padded, preset.fft)[:: preset.hop]
    spectrum = np.fft.rfft(frames * np.hanning(preset.fft + 1)[:-1])
    magnitude = np.sqrt(spectrum.real**2 + spectrum.imag**2 + preset.epsilon)
    return np.log(np.maximum(magnitude @ _filters(preset).T, preset.floor)).astype(np.float32)


def griffin_lim(mel: NDArray[np.float32], preset: MelPreset, seed: int) -> NDArray[np.float64]:
    """Return `hop` samples for each frame of a (frames, mels) log-mel."""
    samples = librosa.griffinlim(
        _unmix(np.exp(np.minimum(mel, _LOUDEST)).T, _filters(preset)),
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
def _filters(preset: MelPreset) -> NDArray[np.float32]:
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

    They stay positive and smooth. librosa's least squares gives spikes, and takes seconds.
    """
    shares = filters.T / np.maximum(filters.sum(axis=0), 1e-12)[:, None]
    magnitude = np.ones((filters.shape[1], bands.shape[1]), dtype=np.float32)
    for _ in range(_UNMIXING_ITERATIONS):
        magnitude *= shares @ (bands / np.maximum(filters @ magnitude, 1e-20))
    return magnitude
