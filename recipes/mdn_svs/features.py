"""The model's inputs and outputs, and their normalization.

Outputs are in nnsvs's order: mgc, lf0 relative to the score, vuv, bap.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.world import FRAMES_PER_SECOND, MGC_SIZE, Streams, interpolate
from ampkit.singing.acoustics import Acoustics
from ampkit.singing.corpus import Song
from ampkit.singing.frames import LabelFrames
from ampkit.singing.phrases import divide
from ampkit.singing.questions import Question

LF0, VUV = MGC_SIZE, MGC_SIZE + 1
Array = NDArray[np.float64]

_OCTAVE = np.log(2)


@dataclass(frozen=True)
class Phrase:
    """Some frames of a song, computed when asked for so that memory stays flat."""

    song: str
    audio: Path
    labels: LabelFrames
    acoustics: Acoustics
    frames: range

    @property
    def name(self) -> str:
        return f"{self.song}@{self.frames.start / FRAMES_PER_SECOND:.1f}s"

    def streams(self) -> Streams:
        return self.acoustics.read(self.frames.start, self.frames.stop)

    def outputs(self, streams: Streams) -> Array:
        """Return (T, outputs), not normalised."""
        voiced = streams.f0 > 0
        relative = np.log(np.maximum(streams.f0, 1.0)) - self.labels.written_log_f0(self.frames)
        # A pitch that is found in a rest is room noise, or the tail of a note that has ended.
        trusted = voiced & self.labels.in_note(self.frames)
        relative = interpolate(np.clip(relative, -_OCTAVE, _OCTAVE)[:, None], trusted)
        return np.column_stack([streams.mgc, relative, voiced, streams.bap])


def song_phrases(song: Song, questions: Sequence[Question], most_frames: int) -> list[Phrase]:
    labels = LabelFrames(song.labels, questions)
    parts = (part for whole in song.phrases for part in divide(whole, most_frames))
    return [
        Phrase(song.files.name, song.files.audio, labels, song.acoustics, part) for part in parts
    ]


def to_streams(outputs: Array, written_log_f0: Array) -> Streams:
    """Undo `Phrase.outputs`."""
    f0 = np.exp(written_log_f0 + np.clip(outputs[:, LF0], -_OCTAVE, _OCTAVE))
    return Streams(
        outputs[:, :LF0], np.where(outputs[:, VUV] < 0.5, 0.0, f0), outputs[:, VUV + 1 :]
    )


class Scaler:
    """Shifts and scales columns by stored statistics."""

    def __init__(self, statistics: Mapping[str, Any]) -> None:
        self.mean, self.std = np.array(statistics["mean"]), np.array(statistics["std"])

    def normalise(self, values: NDArray[np.floating]) -> NDArray[np.float32]:
        return ((values - self.mean) / self.std).astype(np.float32)

    def restore(self, values: NDArray[np.floating]) -> Array:
        return values * self.std + self.mean
