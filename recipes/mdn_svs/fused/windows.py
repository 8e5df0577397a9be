"""Which frames a convolution reads when clips lie end to end, and the direct convolution."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, leaky_relu_, pad

from ampkit.recipes.winograd import TILE_OUTPUTS, ZEROS, Tiles

_THREAD_FRAMES = 256  # The fewest frames that are worth a thread of their own.


class Windows(NamedTuple):
    """A convolution as a gather and one matmul. It has the methods of `Tiles`, on any device."""

    rows: Tensor  # (frames * taps,): the frame that each tap of each frame reads.

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor, before: float, after: float
    ) -> tuple[Tensor, Tensor]:
        active = x if before == 1 else leaky_relu(x, before)
        windows = active.index_select(0, self.rows).view(len(x), -1)
        y = torch.addmm(bias, windows, weight.mT.flatten(1).T)
        return y if after == 1 else leaky_relu_(y, after), windows

    def backward(
        self,
        gradient: Tensor,
        x: Tensor,
        weight: Tensor,
        windows: Tensor,
        before: float,
        wanted: bool,
    ) -> tuple[Tensor | None, Tensor]:
        d_weight = (gradient.T @ windows).view(weight.mT.shape).mT
        if not wanted:
            return None, d_weight
        d_taps = (gradient @ weight.mT.flatten(1)).view(len(self.rows), -1)
        if x.is_cpu and x.dtype == torch.bfloat16:  # torch's scatter takes as long as the matmul.
            # Imported late, since numba takes a while and a GPU has no use for it.
            from ampkit.recipes.kernels import in_parallel
            from ampkit.recipes.mdn_svs.fused.scatter_kernel import scatter

            d_x = x.new_empty(x.shape)
            arguments = (d_taps, self.rows, x.contiguous(), np.float32(before), d_x)
            in_parallel(scatter, len(x), _THREAD_FRAMES, *arguments)
            return d_x, d_weight
        d_x = x.new_zeros(x.shape).index_add_(0, self.rows, d_taps)
        return rectifier_backward(d_x, x, before), d_weight


def rectifier_backward(gradient: Tensor, signs: Tensor, slope: float) -> Tensor:
    """Take a gradient through a leaky ReLU, in place. `signs` is its input or its output."""
    backward = torch.ops.aten.leaky_relu_backward.grad_input
    return backward(gradient, signs, slope, False, grad_input=gradient)


class Frames:
    """Each frame's place in its clip, found without a host sync.

    Frames after the last clip are filler. Each is a clip of its own.
    """

    def __init__(self, lengths: Tensor, count: int) -> None:
        self._index, ends = torch.arange(count, device=lengths.device), lengths.cumsum(0)
        self.clip = torch.bucketize(self._index, ends, right=True)
        # Give the filler a clip that has one frame, and that starts no earlier than any frame.
        starts = pad(ends - lengths, (0, 1), value=count)
        self._start = torch.minimum(starts[self.clip], self._index)
        self._length = pad(lengths, (0, 1), value=1)[self.clip]
        self.position = self._index - self._start

    def windows(self, taps: int, layers: int) -> list[Windows]:
        """Return a convolution for each of `layers`, whose dilations are 1, 2, 4 and so on."""
        device = self._index.device
        offsets = torch.arange(-(taps // 2), taps // 2 + 1, device=device)
        offsets = offsets << torch.arange(layers, device=device)[:, None, None]
        places = reflect(self.position[:, None] + offsets, self._length[:, None])
        return [Windows(rows) for rows in places.add_(self._start[:, None]).flatten(1)]

    def tiles(self, taps: int, layers: int) -> list[Tiles]:
        """Return the same for Winograd's algorithm. A tile's frames are a dilation apart."""
        return [self._tiles(taps // 2, TILE_OUTPUTS[taps], 2**n) for n in range(layers)]

    def _tiles(self, reach: int, outputs: int, dilation: int) -> Tiles:
        firsts = (self.position % (outputs * dilation) < dilation).nonzero()
        start, length = self._start[firsts], self._length[firsts]
        places = self.position[firsts] + dilation * torch.arange(-reach, outputs + reach)
        given = places[:, reach:-reach]
        return Tiles(
            start + reflect(places, length), (start + given).masked_fill(given >= length, ZEROS)
        )


def reflect(position: Tensor, length: Tensor) -> Tensor:
    """Fold positions into [0, length), as often as a short clip needs."""
    period = (2 * length - 2).clamp_min_(1)
    phase = position % period
    return torch.minimum(phase, period - phase)
