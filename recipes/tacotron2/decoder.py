"""The decoder: over a whole sequence for training, and step by step for synthesis."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ampkit.recipes.tacotron2.attention import Aligner, AlignerState, Memory
from ampkit.recipes.tacotron2.config import ModelConfig
from ampkit.recipes.tacotron2.layers import Prenet, dropout
from ampkit.recipes.tacotron2.lstm import Lstm


class Decoded(NamedTuple):
    frames: Tensor  # (B, S × r, mels), fp32.
    alignment: Tensor  # (B, S, L)
    features: Tensor  # (B, S, encoder width + decoder width), which the stop network reads.


class DecoderState(NamedTuple):
    aligner: AlignerState
    lstm: tuple[Tensor, Tensor]


class Decoder(nn.Module):
    """Emits r frames a step, for any r up to `most_r`, from the last frame of the step before."""

    def __init__(self, mels: int, width: int, most_r: int, config: ModelConfig) -> None:
        super().__init__()
        self.prenet = Prenet(mels, config.prenet_width)
        self.aligner = Aligner(width, config)
        self.lstm = Lstm(config.encoder_width + width, width)
        self.projection = nn.Linear(config.encoder_width + width, mels * most_r)
        self._mels, self._config = mels, config

    def forward(self, previous: Tensor, encoded: Tensor, mask: Tensor, r: int) -> Decoded:
        """Decode under teacher forcing. `previous` is (B, S, mels): the frame before each step."""
        config = self._config
        frames = self.prenet(previous.transpose(0, 1), config.prenet_dropout * self.training)
        attended, weights = self.aligner(frames, encoded, mask)
        output = self.lstm(dropout(attended, config.decoder_dropout, self.training))
        output = dropout(output, config.decoder_dropout, self.training)
        return self._emit(attended[..., : config.encoder_width], output, weights, r)

    def start(self, memory: Memory) -> DecoderState:
        return DecoderState(self.aligner.start(memory), self.lstm.start(len(memory.values)))

    def step(
        self, previous: Tensor, memory: Memory, state: DecoderState, r: int
    ) -> tuple[Decoded, DecoderState]:
        """Take one step from a (B, mels) frame."""
        frame = self.prenet(previous, self._config.synthesis_dropout)
        aligner = self.aligner.step(frame, memory, state.aligner)
        lstm = self.lstm.step(torch.cat([aligner.context, aligner.output], dim=-1), *state.lstm)
        decoded = self._emit(aligner.context[None], lstm[0][None], aligner.weights[None], r)
        return decoded, DecoderState(aligner, lstm)

    def _emit(self, context: Tensor, output: Tensor, weights: Tensor, r: int) -> Decoded:
        features = torch.cat([context.transpose(0, 1), output.transpose(0, 1)], dim=-1)
        frames = self.projection(features)[..., : r * self._mels].to(features.dtype)
        return Decoded(
            frames.reshape(len(frames), -1, self._mels), weights.transpose(0, 1), features
        )
