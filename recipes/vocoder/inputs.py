"""A voice's frames as the generator reads them, and the spectrum that they imply.

The generator's frame t covers samples t × hop to (t + 1) × hop, and has two halves. Pitch and
filters are given for each half.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import librosa
import numpy as np
from numpy.typing import NDArray

from ampkit.audio import world
from ampkit.audio.mel import MelPreset, mel_filters
from ampkit.audio.world import FRAMES_PER_SECOND, MGC_SIZE, Array, Streams
from ampkit.vocoding import Features, WorldFeatures

_USUAL_HZ = 200.0  # The pitch of a stretch that has no voiced frame.
_FRAME_SECONDS = 0.011  # For singing, the hop is the power of two that is nearest to this.
# The generator starts from these gains, in nepers, and learns what to add to them.
_MEL_HARMONIC, _MEL_NOISE, _UNVOICED_HARMONIC = -0.2, -1.5, -4.0


class Envelopes(NamedTuple):
    """Affine maps from a half frame's columns to the log amplitude in each FFT bin.

    Each is (columns + 1, bins), and its last row is the constant.
    """

    harmonic: Array
    noise: Array
    order: int | None  # The cepstral order above which they show harmonics, and not the envelope.


class Inputs(ABC):
    """One kind of frames. `columns` is the width of a row, which may hold both of its halves."""

    sample_rate: int
    hop: int
    columns: int
    has_pitch: bool  # If so, a row is two halves side by side. If not, it is one for both.

    @property
    def fft(self) -> int:
        """The length of the generator's filters."""
        return 4 * self.hop

    @abstractmethod
    def rows(self, frames: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return (T, columns) for a voice's frames."""

    @abstractmethod
    def samples_in(self, frames: NDArray[np.float32]) -> int:
        """Return how many samples a voice's frames stand for."""

    def pitch(self, frames: NDArray[np.float32]) -> NDArray[np.float32] | None:
        """Return (T, 2) in Hz, 0 where unvoiced, if the frames hold a pitch."""
        return None

    @abstractmethod
    def envelopes(self) -> Envelopes:
        """Return the filters with which the generator starts."""

    def _bins_hz(self) -> Array:
        return np.fft.rfftfreq(self.fft, 1 / self.sample_rate).astype(np.float64)

    def _spread(self, centres_hz: Array) -> Array:
        """Return (centres, bins): the weights that interpolate values at these frequencies."""
        return np.stack(
            [np.interp(self._bins_hz(), centres_hz, x) for x in np.eye(len(centres_hz))]
        )


class MelInputs(Inputs):
    """Log-mels. The generator finds their pitch itself."""

    has_pitch = False

    def __init__(self, preset: MelPreset) -> None:
        self.sample_rate, self.hop, self.columns = preset.sample_rate, preset.hop, preset.mels
        self._preset = preset

    def rows(self, frames: NDArray[np.float32]) -> NDArray[np.float32]:
        return frames

    def samples_in(self, frames: NDArray[np.float32]) -> int:
        return len(frames) * self.hop

    def envelopes(self) -> Envelopes:
        preset = self._preset
        edges = librosa.mel_frequencies(preset.mels + 2, fmax=preset.top_hz, htk=preset.htk)
        spread = self._spread(edges[1:-1])
        # This is the log-mel of white noise with a power of 1, under a Hann window.
        white = np.log(mel_filters(preset).sum(axis=1) * math.sqrt(3 * preset.fft / 8))
        level = -white @ spread
        harmonic, noise = (np.vstack([spread, level + x]) for x in (_MEL_HARMONIC, _MEL_NOISE))
        return Envelopes(harmonic, noise, order=24)


class WorldInputs(Inputs):
    """WORLD's streams. A half frame has the mgc, the aperiodicity if it is voiced, and a flag."""

    has_pitch = True

    def __init__(self, features: WorldFeatures) -> None:
        self.sample_rate = features.sample_rate
        self.hop = 2 ** round(math.log2(_FRAME_SECONDS * self.sample_rate))
        self._bands = world.bands_at(self.sample_rate)
        self.columns = 2 * (MGC_SIZE + self._bands + 1)

    def rows(self, frames: NDArray[np.float32]) -> NDArray[np.float32]:
        streams = Streams.unpack(frames)
        voiced = (streams.f0 > 0)[:, None]
        table = np.hstack([streams.mgc, np.clip(streams.bap, -60.0, 0.0) * voiced, voiced])
        return self._halves(table).reshape(-1, self.columns).astype(np.float32)

    def samples_in(self, frames: NDArray[np.float32]) -> int:
        return len(frames) * self.sample_rate // FRAMES_PER_SECOND

    def pitch(self, frames: NDArray[np.float32]) -> NDArray[np.float32]:
        f0 = frames[:, MGC_SIZE]
        log_f0, voiced = self._halves(np.column_stack([continuous_log_f0(f0), f0 > 0])).T
        return np.where(voiced > 0, np.exp(log_f0), 0.0).reshape(-1, 2).astype(np.float32)

    def envelopes(self) -> Envelopes:
        # WORLD's codec is linear in the log spectrum, so decoding each coefficient gives its map.
        decoded = np.log(world.spectral_envelope(np.eye(MGC_SIZE), self.sample_rate)) / 2
        spectrum = decoded @ self._spread(np.linspace(0, self.sample_rate / 2, decoded.shape[1]))
        # WORLD's aperiodicity is in dB, at each multiple of 3 kHz. It is -60 at 0 Hz, and 0 on top.
        centres = np.array([*(3000.0 * np.arange(self._bands + 1)), self.sample_rate / 2])
        bands = self._spread(centres) * math.log(10) / 20
        noise = np.vstack([spectrum, bands[1:-1], -60 * bands[0], 0 * bands[0]])
        gate = np.full_like(bands[0], _UNVOICED_HARMONIC)
        return Envelopes(np.vstack([spectrum, 0 * bands[1:-1], -gate, gate]), noise, order=None)

    def _halves(self, table: Array) -> Array:
        """Interpolate WORLD's frames at the centre of each half frame."""
        count = 2 * math.ceil(len(table) * self.sample_rate / FRAMES_PER_SECOND / self.hop)
        times = (np.arange(count) + 0.5) * self.hop / 2 * FRAMES_PER_SECOND / self.sample_rate
        return np.column_stack([np.interp(times, np.arange(len(table)), x) for x in table.T])


def inputs_for(features: Features) -> Inputs:
    return MelInputs(features) if isinstance(features, MelPreset) else WorldInputs(features)


def continuous_log_f0(f0: NDArray[np.floating]) -> NDArray[np.float32]:
    """Return the log of a pitch in Hz, of any shape, with its unvoiced gaps bridged."""
    flat = f0.ravel()
    voiced = np.flatnonzero(flat > 0)
    if not len(voiced):
        return np.full(f0.shape, math.log(_USUAL_HZ), dtype=np.float32)
    bridged = np.interp(np.arange(len(flat)), voiced, np.log(flat[voiced]))
    return bridged.reshape(f0.shape).astype(np.float32)
