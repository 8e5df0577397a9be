"""Masks, the prenet, and the stacks of convolutions in the encoder and the postnet."""

import itertools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ampkit.numerics import MaskedBatchNorm1d
from ampkit.numerics.islands import matmul_dtype
from ampkit.precision.execution import on_plain_path
from ampkit.recipes.tacotron2.dropout import dropout
from ampkit.recipes.tacotron2.fused.norm import Activation, Rows, norm_layer
from ampkit.recipes.winograd import TILE_OUTPUTS, ZEROS, Tiles, convolve_tiles, suits_tiles
from ampkit.torch_private import has_forward_hooks

_KERNEL_SIZE = 5


class Prenet(nn.Module):
    """Two linear layers with ReLU and dropout. The dropout stays on in eval mode."""

    def __init__(self, mels: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(size, width) for size in (mels, width))

    def forward(self, frames: Tensor, rate: float) -> Tensor:
        for layer in self.layers:
            frames = dropout(layer(frames).relu(), rate, active=True)
        return frames


class Convolutions(nn.Module):
    """A stack of convolution, batch norm, activation and dropout, for the encoder and the postnet.

    Padding affects neither the convolutions nor the batch statistics. With `linear_end`, the last
    layer has no activation and no dropout.
    """

    def __init__(
        self,
        widths: Sequence[int],
        activation: Activation,
        rate: float,
        *,
        linear_end: bool = False,
    ) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            _Convolution(inputs, outputs, _KERNEL_SIZE, padding=_KERNEL_SIZE // 2, bias=False)
            for inputs, outputs in itertools.pairwise(widths)
        )
        self.norms = nn.ModuleList(MaskedBatchNorm1d(width) for width in widths[1:])
        self._activation, self._rate, self._linear_end = activation, rate, linear_end

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Map (B, T, inputs) to (B, T, outputs), given a (B, T) mask."""
        x, norms = x * mask[..., None], cast(list[MaskedBatchNorm1d], list(self.norms))
        rows = Rows.of(mask, norms[0]) if self.training and not on_plain_path() else None
        for conv, norm in zip(self.convs, norms, strict=True):
            linear = self._linear_end and conv is self.convs[-1]
            activation, rate = (None, 0.0) if linear else (self._activation, self._rate)
            x = conv(x.mT)
            # Use the fused layer only if `norm` has no hooks, since it never calls `norm`.
            if rows and norm.training and not has_forward_hooks(norm):
                x = norm_layer(norm, x.mT, rows, activation, rate)
            else:
                x = norm(x, mask).mT
                x = dropout(activation(x), rate, self.training) if activation else x
        return x


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """Return (B, size), true within each length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


class _Convolution(nn.Conv1d):
    """A Conv1d for inputs whose channels are last in memory, as they are in `Convolutions`."""

    def forward(self, input: Tensor) -> Tensor:
        if on_plain_path():
            return super().forward(input)
        if suits_tiles(input, self.weight):
            return self._by_winograd(input)
        dtype, layout = matmul_dtype(self, input.device), torch.channels_last
        if not input.is_cuda or dtype == self.weight.dtype:
            return super().forward(input)
        # Tensor cores read this layout, but conv1d would transpose it. A CPU is slower with it.
        weight = self.weight[:, :, None].to(dtype, memory_format=layout)
        image = input.mT[:, None].permute(0, 3, 1, 2)
        return functional.conv2d(image, weight, padding=(0, _KERNEL_SIZE // 2)).squeeze(2)

    def _by_winograd(self, input: Tensor) -> Tensor:
        (batch, _, frames), hop = input.shape, TILE_OUTPUTS[_KERNEL_SIZE]
        reach, starts = _KERNEL_SIZE // 2, frames * torch.arange(batch)[:, None, None]
        times = torch.arange(0, frames, hop)[:, None] + torch.arange(-reach, hop + reach)
        reads = torch.where((times >= 0) & (times < frames), starts + times, ZEROS).flatten(0, 1)
        tiles = Tiles(reads, reads[:, reach:-reach].contiguous())
        return convolve_tiles(input.mT.flatten(0, 1), self.weight, tiles).view(batch, frames, -1).mT
