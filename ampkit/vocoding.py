"""What a voice and a neural vocoder must agree on, and what they hand to each other."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.mel import PRESETS, MelPreset


@dataclass(frozen=True)
class WorldFeatures:
    """A singing voice's frames: WORLD's mgc, F0 and aperiodicity, as `Streams.packed` has them."""

    sample_rate: int


# What a voice predicts, and its vocoder reads.
Features = MelPreset | WorldFeatures


class Vocoder(Protocol):
    """A trained model that turns a voice's frames into sound."""

    @property
    def features(self) -> Features: ...

    def vocode(self, frames: NDArray[np.float32], seed: int) -> NDArray[np.float64]:
        """Return the samples of (frames, columns), in memory that grows only with the result."""


class Example(NamedTuple):
    """A stretch of a recording, from which a vocoder learns."""

    id: str
    samples: NDArray[np.float64]
    frames: NDArray[np.float32]  # Analysed from the samples.
    predicted: NDArray[np.float32]  # The voice's own, with the recording's timing and pitch.


def store_features(features: Features) -> dict[str, Any]:
    """Return features as the plain data that a checkpoint holds."""
    return {"kind": "mel" if isinstance(features, MelPreset) else "world", **asdict(features)}


def load_features(stored: dict[str, Any]) -> Features:
    values = {key: value for key, value in stored.items() if key != "kind"}
    return MelPreset(**values) if stored["kind"] == "mel" else WorldFeatures(**values)


def mismatch(voice: Features, vocoder: Features) -> str | None:
    """Say how a vocoder's features differ from a voice's, if they do."""
    if isinstance(voice, MelPreset) != isinstance(vocoder, MelPreset):
        return f"it reads {_name(vocoder)}, and the voice makes {_name(voice)}"
    ours, theirs = asdict(voice), asdict(vocoder)
    differences = [
        f"{key} is {theirs[key]} where the voice has {ours[key]}"
        for key in ours
        if ours[key] != theirs[key]
    ]
    if not differences:
        return None
    return f"it reads {_name(vocoder)}, whose {', and '.join(differences)}"


def _name(features: Features) -> str:
    if isinstance(features, WorldFeatures):
        return "a singing voice's features"
    preset = next((name for name, preset in PRESETS.items() if preset == features), None)
    return f"mels (features.mel={preset})" if preset else "mels"
