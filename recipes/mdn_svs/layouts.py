"""Two ways to convolve a batch of clips, each reflected at its own ends.

Both take and return the clips' frames end to end, as (frames, channels).
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ampkit.numerics import fp32_island
from ampkit.recipes.winograd import TILE_OUTPUTS, convolve_tiles, suits_tiles

# A CPU generates half-precision kernels for each new shape, so frames come in multiples of this.
_CPU_HALF_FRAMES = 128


class Layout(Protocol):
    def arrange(self, frames: Tensor) -> Tensor: ...

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor: ...

    def collect(self, x: Tensor) -> Tensor: ...


class PackedLayout:
    """The fast path: the clips stay end to end, and only the last may be followed by zeros."""

    def __init__(self, lengths: Tensor, frames: int) -> None:
        self._frames, self._filler = frames, 0
        if lengths.device.type == "cpu" and torch.is_autocast_enabled("cpu"):
            self._filler = -frames % _CPU_HALF_FRAMES
            lengths = functional.pad(lengths, (0, 1), value=self._filler)
            frames += self._filler
        clip, self._position = _locate(lengths, frames)
        self._length = lengths[clip]
        self._index = torch.arange(frames, device=lengths.device)

    def arrange(self, frames: Tensor) -> Tensor:
        return functional.pad(frames, (0, 0, 0, self._filler)) if self._filler else frames

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
        if weight.shape[2] == 1:
            return functional.linear(x, weight[..., 0], bias)
        if suits_tiles(x, weight):
            return self._convolve_in_tiles(x, weight, dilation).add_(bias)
        if x.device.type == "cpu":
            return self._convolve_as_one_clip(x, weight, bias, dilation)
        return _project(self._windows(x, self._index, weight.shape[2], dilation), weight, bias)

    def collect(self, x: Tensor) -> Tensor:
        return x[: self._frames] if self._filler else x

    def _convolve_as_one_clip(
        self, x: Tensor, weight: Tensor, bias: Tensor, dilation: int
    ) -> Tensor:
        """Run across the clips' ends, which copies no windows, and do the frames there again."""
        reach = weight.shape[2] // 2 * dilation
        filters = weight[:, :, None].contiguous(memory_format=torch.channels_last)
        image = x[None, None].movedim(3, 1)
        image = functional.conv2d(image, filters, bias, padding=(0, reach), dilation=(1, dilation))
        ends = self._index[torch.minimum(self._position, self._length - 1 - self._position) < reach]
        # In fp32, since their number changes with every batch.
        again = fp32_island(_project)(
            self._windows(x, ends, weight.shape[2], dilation), weight, bias
        )
        image[..., ends] = again.T[None, :, None].to(image.dtype)
        return image.movedim(1, 3).flatten(0, 2)

    def _windows(self, x: Tensor, frames: Tensor, taps: int, dilation: int) -> Tensor:
        rows = self._reads(frames, torch.arange(taps, device=x.device) - taps // 2, dilation)
        return x.index_select(0, rows.flatten()).view(len(frames), -1)

    def _convolve_in_tiles(self, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
        """A tile is a few output frames of one clip, `dilation` apart, which share their inputs."""
        reach, outputs = weight.shape[2] // 2, TILE_OUTPUTS[weight.shape[2]]
        place = self._position // dilation % outputs
        starts = self._index[place == 0]
        rows = self._reads(starts, torch.arange(-reach, outputs + reach), dilation).T
        tile = torch.searchsorted(starts, self._index - place * dilation)
        return convolve_tiles(x, weight, rows.contiguous(), place * len(starts) + tile)

    def _reads(self, frames: Tensor, taps: Tensor, dilation: int) -> Tensor:
        """Return (frames, taps): the frame that each tap reads."""
        position, length = self._position[frames, None], self._length[frames, None]
        return frames[:, None] - position + _reflect(position + taps * dilation, length)


class PaddedLayout:
    """The plain path: (clips, channels, time), and torch's own convolution."""

    def __init__(self, lengths: Tensor, frames: int, longest: int) -> None:
        self._clip, self._position = _locate(lengths, frames)
        self._lengths, self._longest = lengths.unsqueeze(1), longest

    def arrange(self, frames: Tensor) -> Tensor:
        padded = frames.new_zeros(len(self._lengths), self._longest, frames.shape[1])
        return padded.index_put((self._clip, self._position), frames).transpose(1, 2)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
        if reach := weight.shape[2] // 2 * dilation:
            times = torch.arange(-reach, self._longest + reach, device=x.device)
            x = x.gather(2, _reflect(times, self._lengths).unsqueeze(1).expand(-1, x.shape[1], -1))
        return functional.conv1d(x, weight, bias, dilation=dilation)

    def collect(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)[self._clip, self._position]


def _project(windows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(windows, weight.mT.flatten(1), bias)


def _locate(lengths: Tensor, frames: int) -> tuple[Tensor, Tensor]:
    """Return each frame's clip, and its position in that clip, without a host sync."""
    index, ends = torch.arange(frames, device=lengths.device), lengths.cumsum(0)
    clip = torch.bucketize(index, ends, right=True)
    return clip, index - (ends - lengths)[clip]


def _reflect(position: Tensor, length: Tensor) -> Tensor:
    """Fold positions into [0, length), as often as a short clip needs."""
    period = (2 * (length - 1)).clamp_min(1)
    phase = position % period
    return torch.minimum(phase, period - phase)
