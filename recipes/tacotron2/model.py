"""The Tacotron 2 model, which predicts normalised mels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ampkit.data.dataset import Batch
from ampkit.numerics import fp32_island, masked_moments
from ampkit.recipes.tacotron2.attention import Aligner, AlignerState, Memory
from ampkit.recipes.tacotron2.config import ModelConfig
from ampkit.recipes.tacotron2.dropout import dropout
from ampkit.recipes.tacotron2.fused.lstm import Lstm
from ampkit.recipes.tacotron2.layers import Convolutions, Prenet, length_mask
from ampkit.recipes.tacotron2.window import AttentionWindow

_CONVOLUTIONS = 3
_REFERENCE_WIDTH = 64
_MAX_LOGVAR = 10.0

# Teacher forcing runs this many steps past a clip's end, with a stop target of 1. In inference,
# a model that misses the end can then still stop on the next step.
OVERRUN = 1
_STOP_WIDTH = 64
_STEPS_BETWEEN_SYNCS = 8


class Encoder(nn.Module):
    """Symbol embeddings, convolutions and a bidirectional LSTM, plus a speaker embedding."""

    def __init__(self, symbols: int, speakers: int, config: ModelConfig) -> None:
        super().__init__()
        width = config.encoder_width
        self.symbols = nn.Embedding(symbols, width)
        self.speakers = nn.Embedding(speakers, width)
        widths = [width] * (_CONVOLUTIONS + 1)
        self.convolutions = Convolutions(widths, torch.relu, config.encoder_dropout)
        self.forwards, self.backwards = Lstm(width, width // 2), Lstm(width, width // 2)
        for table in (self.symbols, self.speakers):
            nn.init.normal_(table.weight, std=0.3)

    def forward(self, text: Tensor, lengths: Tensor, speaker: Tensor) -> Tensor:
        """Map symbol ids (B, L) to (B, L, width) in fp32."""
        size = text.shape[1]
        x = self.convolutions(self.symbols(text), length_mask(lengths, size)).transpose(0, 1)
        # Reverse each text within its own length. A PackedSequence would need a host sync.
        reverse = ((lengths - 1 - torch.arange(size, device=text.device)[:, None]) % size)[
            ..., None
        ]
        backward = self.backwards(x.gather(0, reverse.expand_as(x)))
        both = torch.cat(
            [self.forwards(x), backward.gather(0, reverse.expand_as(backward))], dim=-1
        )
        return both.transpose(0, 1).contiguous() + self.speakers(speaker)[:, None]


class Posterior(NamedTuple):
    """The diagonal Gaussian that the reference encoder infers for the prosody latent."""

    mean: Tensor  # (B, size)
    logvar: Tensor


class Prosody(nn.Module):
    """A reference encoder with a Gaussian posterior. Inference uses the prior's mean, 0."""

    def __init__(self, mels: int, config: ModelConfig) -> None:
        super().__init__()
        self.convolutions = Convolutions([mels, _REFERENCE_WIDTH, _REFERENCE_WIDTH], torch.relu, 0)
        self.posterior = fp32_island(nn.Linear(_REFERENCE_WIDTH, 2 * config.prosody_size))
        self.projection = nn.Linear(config.prosody_size, config.encoder_width, bias=False)
        with torch.no_grad():
            # The latent starts as noise, so keep it small beside the encoded text.
            self.projection.weight /= 10

    def forward(self, mel: Tensor, mask: Tensor) -> tuple[Tensor, Posterior]:
        """Return what to add to the encoded text, (B, 1, width), and the posterior."""
        pooled, _ = masked_moments(self.convolutions(mel, mask), mask[..., None], dim=1)
        mean, logvar = self.posterior(pooled).chunk(2, dim=-1)
        logvar = _MAX_LOGVAR - nn.functional.softplus(_MAX_LOGVAR - logvar)
        latent = mean + torch.randn_like(mean) * (logvar / 2).exp() if self.training else mean
        return self.projection(latent)[:, None], Posterior(mean, logvar)


class Decoded(NamedTuple):
    """A decoder's output over S steps."""

    frames: Tensor  # (B, S × r, mels), fp32.
    alignment: Tensor  # (B, S, L)
    features: Tensor  # (B, S, encoder width + decoder width), which the stop network reads.


class DecoderState(NamedTuple):
    """What the decoder carries from one step to the next."""

    aligner: AlignerState
    lstm: tuple[Tensor, Tensor]


class Decoder(nn.Module):
    """The autoregressive decoder. Each step reads the last frame and emits r <= `max_r` more."""

    def __init__(self, mels: int, width: int, max_r: int, config: ModelConfig) -> None:
        super().__init__()
        self.prenet = Prenet(mels, config.prenet_width)
        self.aligner = Aligner(width, config)
        self.lstm = Lstm(config.encoder_width + width, width)
        self.projection = nn.Linear(config.encoder_width + width, mels * max_r)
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
        frames = frames.reshape(len(frames), -1, self._mels)
        return Decoded(frames, weights.transpose(0, 1), features)


class Prediction(NamedTuple):
    """Teacher-forced outputs. Mels are (B, T, mels), like their target."""

    decoder: Tensor
    postnet: Tensor
    alignment: Tensor  # (B, S, L)
    stop: Tensor  # Logits, (B, S).
    coarse: Decoded | None
    posterior: Posterior | None


class Generated(NamedTuple):
    """The output for one text, generated without teacher forcing."""

    mel: Tensor  # (T, mels)
    alignment: Tensor  # (S, L)
    stopped: bool  # False if it was cut off at the length limit.


def steps_for(frames: Tensor, r: int) -> Tensor:
    """Return the number of decoder steps that cover `frames`."""
    return (frames + (r - 1)) // r


class Tacotron2(nn.Module):
    """Tacotron 2, with an optional coarse decoder (DDC) and prosody encoder.

    In shapes, B is the batch, L the symbols, T the mel frames, and S the decoder steps, each of
    which emits `r` frames.
    """

    def __init__(self, symbols: int, speakers: int, mels: int, config: ModelConfig) -> None:
        super().__init__()
        self.r, self.coarse_r, self._mels = config.r[0], config.coarse_r, mels
        self.encoder = Encoder(symbols, speakers, config)
        self.decoder = Decoder(mels, config.decoder_width, self.r, config)
        widths = [mels, *[config.postnet_width] * (config.postnet_layers - 1), mels]
        self.postnet = Convolutions(widths, torch.tanh, config.postnet_dropout, linear_end=True)
        self.stop = nn.Sequential(
            nn.Linear(config.encoder_width + config.decoder_width, _STOP_WIDTH),
            nn.ReLU(),
            nn.Linear(_STOP_WIDTH, 1),
        )
        self.coarse = (
            Decoder(mels, config.coarse_width, self.coarse_r, config) if config.ddc else None
        )
        self.prosody = Prosody(mels, config) if config.prosody_size else None
        # Start the postnet's residual small, by scaling down its last batch norm.
        nn.init.constant_(self.postnet.get_parameter(f"norms.{len(widths) - 2}.weight"), 0.1)

    def forward(self, batch: Batch, mel: Tensor) -> Prediction:
        """Predict `mel`, (B, T, mels), under teacher forcing."""
        lengths, size = batch["mel_lengths"], mel.shape[1]
        mask = length_mask(lengths, size)
        encoded, symbols = self._encode(batch)
        posterior = coarse = None
        if self.prosody is not None:
            shift, posterior = self.prosody(mel, mask)
            encoded = encoded + shift
        fine = self.decoder(_previous(mel, lengths, self.r, OVERRUN), encoded, symbols, self.r)
        if self.coarse is not None:
            previous = _previous(mel, lengths, self.coarse_r, 0)
            coarse = self.coarse(previous, encoded, symbols, self.coarse_r)
        frames = fine.frames[:, :size]
        refined = frames + self.postnet(frames, mask)
        return Prediction(frames, refined, fine.alignment, self._stop(fine), coarse, posterior)

    def infer(
        self, batch: Batch, max_frames: Tensor, window: AttentionWindow | None = None
    ) -> list[Generated]:
        """Decode until each text's stop token fires or it reaches its `max_frames`, (B,)."""
        encoded, symbols = self._encode(batch)
        memory = self.decoder.aligner.memory(encoded, symbols)
        state, frame = self.decoder.start(memory), encoded.new_zeros(len(encoded), self._mels)
        ends = steps_for(max_frames, self.r)
        stopped, steps = torch.zeros_like(ends, dtype=torch.bool), []
        for step in range(1, int(ends.max()) + 1):
            visible = window.restrict(memory) if window else memory
            decoded, state = self.decoder.step(frame, visible, state, self.r)
            steps.append(decoded)
            frame = decoded.frames[:, -1]
            stopping = (self._stop(decoded)[:, 0] > 0) & (step <= ends)
            if window:
                stopping = window.advance(state.aligner.weights, stopping)
            ends, stopped = torch.where(stopping, step, ends), stopped | stopping
            if step % _STEPS_BETWEEN_SYNCS == 0 and bool((ends <= step).all()):
                break
        frames = torch.cat([decoded.frames for decoded in steps], dim=1)
        alignments = torch.cat([decoded.alignment for decoded in steps], dim=1)
        mels = frames + self.postnet(frames, length_mask(ends * self.r, frames.shape[1]))
        per_text = (ends.tolist(), batch["text_lengths"].tolist(), stopped.tolist())
        return [
            Generated(mel[: end * self.r], alignment[:end, :length], has_stopped)
            for mel, alignment, end, length, has_stopped in zip(
                mels, alignments, *per_text, strict=True
            )
        ]

    def _encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        text, lengths = batch["text"], batch["text_lengths"]
        return self.encoder(text, lengths, batch["speaker"]), length_mask(lengths, text.shape[1])

    def _stop(self, decoded: Decoded) -> Tensor:
        # The stop network has its own optimizer, and its gradient must not reach the decoder.
        return self.stop(decoded.features.detach())[..., 0].to(decoded.features.dtype)


def _previous(mel: Tensor, lengths: Tensor, r: int, overrun: int) -> Tensor:
    """Return each step's input frame: zeros at step 0, and the last frame after a clip ends."""
    steps = -(-mel.shape[1] // r) + overrun
    index = torch.minimum(torch.arange(1, steps, device=mel.device) * r, lengths[:, None]) - 1
    taken = mel.gather(1, index[..., None].expand(-1, -1, mel.shape[2]))
    return nn.functional.pad(taken, (0, 0, 1, 0))
