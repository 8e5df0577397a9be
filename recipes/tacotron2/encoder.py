"""What the decoder attends to: the text, its speaker and its prosody."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ampkit.numerics import fp32_island, masked_moments
from ampkit.recipes.tacotron2.config import ModelConfig
from ampkit.recipes.tacotron2.convolutions import Convolutions
from ampkit.recipes.tacotron2.layers import length_mask
from ampkit.recipes.tacotron2.lstm import Lstm

_CONVOLUTIONS = 3
_REFERENCE_WIDTH = 64
_MOST_LOGVAR = 10.0


class Encoder(nn.Module):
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
        # Each text is mirrored within its own length. Packing would need the lengths on the host.
        mirror = ((lengths - 1 - torch.arange(size, device=text.device)[:, None]) % size)[..., None]
        behind = self.backwards(x.gather(0, mirror.expand_as(x)))
        both = torch.cat([self.forwards(x), behind.gather(0, mirror.expand_as(behind))], dim=-1)
        return both.transpose(0, 1).contiguous() + self.speakers(speaker)[:, None]


class Posterior(NamedTuple):
    mean: Tensor  # (B, size)
    logvar: Tensor


class Prosody(nn.Module):
    """A reference encoder with a Gaussian posterior. Synthesis takes the prior's mean, 0."""

    def __init__(self, mels: int, config: ModelConfig) -> None:
        super().__init__()
        self.convolutions = Convolutions([mels, _REFERENCE_WIDTH, _REFERENCE_WIDTH], torch.relu, 0)
        self.posterior = fp32_island(nn.Linear(_REFERENCE_WIDTH, 2 * config.prosody_size))
        self.projection = nn.Linear(config.prosody_size, config.encoder_width, bias=False)
        with torch.no_grad():
            # At first the latent is noise, and must not drown the text.
            self.projection.weight /= 10

    def forward(self, mel: Tensor, mask: Tensor) -> tuple[Tensor, Posterior]:
        """Return what to add to the encoded text, (B, 1, width), and the posterior."""
        pooled, _ = masked_moments(self.convolutions(mel, mask), mask[..., None], dim=1)
        mean, logvar = self.posterior(pooled).chunk(2, dim=-1)
        logvar = _MOST_LOGVAR - nn.functional.softplus(_MOST_LOGVAR - logvar)
        latent = mean + torch.randn_like(mean) * (logvar / 2).exp() if self.training else mean
        return self.projection(latent)[:, None], Posterior(mean, logvar)
