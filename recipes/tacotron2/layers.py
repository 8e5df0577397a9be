"""The feed-forward parts of the model. Sequences are (B, T, channels)."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ampkit.numerics import MaskedBatchNorm1d

_KERNEL = 5


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """Return (B, size), true within each length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def dropout(x: Tensor, rate: float, active: bool) -> Tensor:
    if not (active and rate):
        return x
    # Drawn in fp32 whatever x is, or a retry would not be the same step.
    kept = torch.rand(x.shape, device=x.device).ge_(rate)
    return x * kept.div_(1 - rate).to(x.dtype)


class Prenet(nn.Module):
    def __init__(self, mels: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(size, width) for size in (mels, width))

    def forward(self, frames: Tensor, rate: float) -> Tensor:
        for layer in self.layers:
            frames = dropout(layer(frames).relu(), rate, active=True)
        return frames


class Convolutions(nn.Module):
    """Convolutions with batch norm. Padding enters neither their windows nor the statistics."""

    def __init__(
        self,
        widths: Sequence[int],
        activation: Callable[[Tensor], Tensor],
        rate: float,
        *,
        linear_end: bool = False,
    ) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv1d(inputs, outputs, _KERNEL, padding=_KERNEL // 2, bias=False)
            for inputs, outputs in itertools.pairwise(widths)
        )
        self.norms = nn.ModuleList(MaskedBatchNorm1d(width) for width in widths[1:])
        self._activation, self._rate, self._linear_end = activation, rate, linear_end

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = (x * mask[..., None]).transpose(1, 2)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x), mask)
            if not (self._linear_end and conv is self.convs[-1]):
                x = dropout(self._activation(x), self._rate, self.training)
        return x.transpose(1, 2)
