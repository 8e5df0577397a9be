"""One clip's audio: trimmed, analysed and cached."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import librosa
import numpy as np
from numpy.typing import NDArray

from ampkit.audio.io import probe, read_audio
from ampkit.audio.levels import Levels, measure_levels
from ampkit.audio.mel import log_mel
from ampkit.audio.presets import MelPreset
from ampkit.data.cache import (
    entry_path,
    file_digest,
    load_array_entry,
    read_array,
    store_array_entry,
)
from ampkit.errors import BadFile, Problem
from ampkit.speech.listing import Utterance

_KIND = "mel-3"
_MARGIN_SECONDS = 0.05  # Kept on each side, since a soft consonant is below the threshold.
_SILENT = 1e-4  # A peak of three steps of 16-bit audio.
_SHORTEST_SECONDS = 0.1


@dataclass(frozen=True)
class Measured:
    frames: int  # Once trimmed.
    levels: Levels
    digest: str  # Of the mel.


@dataclass(frozen=True)
class Analysis:
    preset: MelPreset
    trim_db: float | None

    def samples(self, utterance: Utterance) -> NDArray[np.float64]:
        """Return the audio that the mel is taken from: a whole number of hops."""
        preset, path = self.preset, utterance.audio
        samples = read_audio(path, preset.sample_rate, utterance.span)
        if np.abs(samples).max(initial=0.0) < _SILENT:
            mixed = " once its channels are mixed" * (probe(path).channels > 1)
            raise BadFile(path, f"is silent{mixed}", "Record it again, or remove the line")
        if self.trim_db:
            _, (start, stop) = librosa.effects.trim(
                samples - samples.mean(),
                top_db=self.trim_db,
                frame_length=preset.fft,
                hop_length=preset.hop,
            )
            margin = round(_MARGIN_SECONDS * preset.sample_rate)
            samples = samples[max(start - margin, 0) : stop + margin]
        if len(samples) < _SHORTEST_SECONDS * preset.sample_rate:
            cause = f"holds only {len(samples) / preset.sample_rate:.2f} s of sound"
            raise BadFile(path, cause, "Record it again, or remove the line")
        samples = samples[: len(samples) - len(samples) % preset.hop]
        peak = max(np.abs(samples).max(), _SILENT)
        return samples * (preset.peak or min(peak, 1.0)) / peak

    def entry(self, cache: Path, utterance: Utterance, digest: Callable[[Path], str]) -> Path:
        settings = asdict(self) | {"span": utterance.span, "audio": digest(utterance.audio)}
        return entry_path(cache, _KIND, settings, [])

    def job(self, utterance: Utterance, entry: Path) -> Callable[[], Problem | None]:
        """Return picklable work that fills `entry`, or else returns what is wrong."""
        return functools.partial(_analyse, self, utterance, entry)

    def read_mel(self, utterance: Utterance, entry: Path) -> NDArray[np.float32]:
        locate = functools.partial(self.entry, utterance=utterance, digest=file_digest)
        return np.array(read_array(entry, utterance.audio, locate, self.job(utterance, entry)))


def load_measured(entry: Path) -> Measured | None:
    record = load_array_entry(entry)
    if record is None:
        return None
    return Measured(record["frames"], Levels(**record["levels"]), record["digest"])


def _analyse(analysis: Analysis, utterance: Utterance, entry: Path) -> Problem | None:
    try:
        mel = log_mel(analysis.samples(utterance), analysis.preset)
        levels = measure_levels(utterance.audio, utterance.span)
    except BadFile as error:
        return error.problem
    store_array_entry(entry, mel, {"frames": len(mel), "levels": asdict(levels)})
    return None
