"""A model together with all that it needs to go from text to natural-log mels and sound."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ampkit.audio.mel import MelPreset
from ampkit.data.dataset import Batch, pad_collate
from ampkit.errors import UsageError, suggest
from ampkit.recipes.tacotron2.model import Generated, Prediction, Tacotron2
from ampkit.speech.dataset import MelScaler, Vocabulary
from ampkit.speech.text.symbols import split_for_synthesis

log = logging.getLogger(__name__)

# A voice that has not stopped by then is cut off: this many times its usual pace, and a second.
_SLOWEST_PACE = 2.5


@dataclass(frozen=True)
class Voice:
    model: Tacotron2
    scaler: MelScaler
    vocabulary: Vocabulary
    preset: MelPreset
    prepared: Mapping[str, Any]

    def teacher_force(self, batch: Batch) -> Prediction:
        """Predict a batch's mels under teacher forcing. Only `postnet` is restored to logs."""
        out = self.model(batch, self.scaler.normalise(batch["mel"]))
        return out._replace(postnet=self.scaler.restore(out.postnet))

    def infer_batch(self, batch: Batch) -> list[Generated]:
        """Say a batch's texts with no teacher."""
        pace = _SLOWEST_PACE * self.prepared["frames_per_symbol"]
        caps = (batch["text_lengths"] * pace + self.preset.frames_per_second).long()
        spoken = self.model.infer(batch, caps)
        return [speech._replace(mel=self.scaler.restore(speech.mel)) for speech in spoken]

    def read(self, text: str, place: str) -> list[list[str]]:
        """Return a user's text as pieces to `infer`. `place` is where it is from, for messages."""
        known = self.vocabulary
        return split_for_synthesis(
            text, known.rules, known.symbols, self.prepared["longest_text"], place
        )

    def infer(
        self, symbols: list[str], speaker: str, seed: int
    ) -> tuple[NDArray[np.float32], bool]:
        """Return a (frames, mels) mel, and whether the voice stopped by itself."""
        torch.manual_seed(seed)
        batch = pad_collate([self.vocabulary.item(symbols, speaker)])
        (speech,) = self.infer_batch(
            {key: x.to(self.scaler.mean.device) for key, x in batch.items()}
        )
        return speech.mel.cpu().numpy(), speech.stopped

    def choose_speaker(self, name: str | None) -> str:
        speakers = list(self.vocabulary.speakers)
        if name is None and len(speakers) > 1:
            raise UsageError(
                f"This voice has several speakers. Set speaker. {suggest('', speakers)}"
            )
        if name is not None and name not in speakers:
            raise UsageError(f"This voice has no speaker {name}. {suggest(name, speakers)}")
        return name or speakers[0]
