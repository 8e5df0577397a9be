"""The networks: nnsvs's Conv1dResnetMDN on clips of any length, and two small timing models.

Both take and return the clips' frames end to end, as (frames, channels).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import leaky_relu

from ampkit.numerics import MDNHead, fp32_island, mdn_nll
from ampkit.numerics.mdn import Mixture
from ampkit.precision.execution import on_plain_path
from ampkit.recipes.mdn_svs.config import ModelConfig
from ampkit.recipes.winograd import TILE_OUTPUTS, convolve_tiles, suits_tiles

# A CPU generates half-precision kernels for each new shape, so pad frames to a multiple of this.
_CPU_HALF_FRAMES = 128

_SLOPE = 0.2
_RECTIFIER_GAIN = math.sqrt(2)

TIMING_WIDTH, TIMING_LAYERS, TIMING_COMPONENTS, TIMING_DROPOUT = 64, 2, 2, 0.1
_LOG_SIGMA_MIN = -4.0  # Without a floor, a Gaussian collapses on durations rounded to frames.


class PackedLayout:
    """The fast path: (frames, channels), with the clips end to end and no padding between them."""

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
        """Convolve all clips as one, and then recompute the frames near each clip's ends."""
        reach = weight.shape[2] // 2 * dilation
        filters = weight[:, :, None].contiguous(memory_format=torch.channels_last)
        image = x[None, None].movedim(3, 1)
        image = functional.conv2d(image, filters, bias, padding=(0, reach), dilation=(1, dilation))
        ends = self._index[torch.minimum(self._position, self._length - 1 - self._position) < reach]
        # Use fp32, since a new shape in every batch would need a new half-precision kernel.
        windows = self._windows(x, ends, weight.shape[2], dilation)
        again = fp32_island(_project)(windows, weight, bias)
        image[..., ends] = again.T[None, :, None].to(image.dtype)
        return image.movedim(1, 3).flatten(0, 2)

    def _windows(self, x: Tensor, frames: Tensor, taps: int, dilation: int) -> Tensor:
        rows = self._reads(frames, torch.arange(taps, device=x.device) - taps // 2, dilation)
        return x.index_select(0, rows.flatten()).view(len(frames), -1)

    def _convolve_in_tiles(self, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
        """Use Winograd's algorithm. A tile is a few frames of one clip, `dilation` apart."""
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
        reach = weight.shape[2] // 2 * dilation
        if reach:
            times = torch.arange(-reach, self._longest + reach, device=x.device)
            x = x.gather(2, _reflect(times, self._lengths).unsqueeze(1).expand(-1, x.shape[1], -1))
        return functional.conv1d(x, weight, bias, dilation=dilation)

    def collect(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)[self._clip, self._position]


Layout = PackedLayout | PaddedLayout  # How a batch's clips are held inside the trunk.


class Convolution(nn.Module):
    """A weight-normalised convolution that keeps a clip's length."""

    def __init__(
        self, inputs: int, outputs: int, taps: int, gain: float, dilation: int = 1
    ) -> None:
        super().__init__()
        self.dilation = dilation
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.weight_g = nn.Parameter(torch.full((outputs, 1, 1), gain))
        self.weight_v = nn.Parameter(torch.randn(outputs, inputs, taps) / math.sqrt(inputs * taps))

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        norms = torch.linalg.vector_norm(self.weight_v, dim=(1, 2), keepdim=True)
        weight = self.weight_v * (self.weight_g / norms)
        return layout.convolve(x, weight, self.bias, self.dilation)


class Block(nn.Module):
    """A residual block: a dilated and a pointwise convolution, with a learned shortcut."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilated = Convolution(width, width, 3, _RECTIFIER_GAIN, dilation)
        # Initialise the block close to the identity. With torch's default weights, each block would
        # shrink its input by a third, and early training would be spent undoing that.
        self.pointwise = Convolution(width, width, 1, 0.3)
        self.shortcut = Convolution(width, width, 1, 1.0)
        nn.init.dirac_(self.shortcut.weight_v)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        inner = self.dilated(leaky_relu(x, _SLOPE), layout)
        return self.shortcut(x, layout) + self.pointwise(leaky_relu(inner, _SLOPE), layout)


class Conv1dResnetMDN(nn.Module):
    """The acoustic model. `forward` stops before `head`, which may be fused with the loss."""

    def __init__(self, inputs: int, outputs: int, config: ModelConfig) -> None:
        super().__init__()
        width, self._relu = config.width, config.relu
        self.reach = 2**config.blocks + 5  # Frames on each side that an output depends on.
        self.first = Convolution(inputs, width, 7, _RECTIFIER_GAIN)
        self.blocks = nn.ModuleList(Block(width, 2**n) for n in range(config.blocks))
        self.last = Convolution(width, width, 7, _RECTIFIER_GAIN)
        self.head = MDNHead(
            width,
            outputs,
            config.components,
            dim_wise=config.dim_wise,
            log_sigma_min=config.log_sigma_min,
        )

    def forward(self, frames: Tensor, lengths: Tensor, longest: int) -> Tensor:
        """Map (frames, inputs), which holds clips of `lengths` end to end, to (frames, width)."""
        if on_plain_path():
            layout: Layout = PaddedLayout(lengths, len(frames), longest)
        else:
            layout = PackedLayout(lengths, len(frames))
        x = self.first(layout.arrange(frames), layout)
        for block in self.blocks:
            x = block(x, layout)
        x = layout.collect(self.last(leaky_relu(x, _SLOPE), layout))
        return x.relu() if self._relu else x


def nnsvs_keys(blocks: int, *, relu: bool) -> dict[str, str]:
    """Map each state-dict key to that of the same tensor in nnsvs's model."""
    trunk, head = ("model.0.model", "model.2") if relu else ("model", "mdn_layer")
    layers = {"first": f"{trunk}.1", "last": f"{trunk}.{blocks + 4}"}
    for n in range(blocks):
        parts = {"dilated": "block.2", "pointwise": "block.4", "shortcut": "shortcut"}
        layers |= {f"blocks.{n}.{ours}": f"{trunk}.{n + 2}.{x}" for ours, x in parts.items()}
    tensors = ("bias", "weight_g", "weight_v")
    keys = {f"{ours}.{x}": f"{theirs}.{x}" for ours, theirs in layers.items() for x in tensors}
    ends = [f"{name}.{x}" for name in ("log_pi", "log_sigma", "mu") for x in ("weight", "bias")]
    return keys | {f"head.{end}": f"{head}.{end}" for end in ends}


@fp32_island  # The model's matmuls are too small to gain from half precision.
class TimingModel(nn.Module):
    """Predicts a mixture over one number: a note's time lag or a phoneme's duration."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        sizes = [inputs, *[TIMING_WIDTH] * (TIMING_LAYERS - 1)]
        # Build the head first: another order would change the initial weights that a seed gives.
        head = MDNHead(TIMING_WIDTH, 1, TIMING_COMPONENTS, log_sigma_min=_LOG_SIGMA_MIN)
        layers = []
        for size in sizes:
            layers += [nn.Linear(size, TIMING_WIDTH), nn.ReLU(), nn.Dropout(TIMING_DROPOUT)]
        self.model = nn.Sequential(*layers, head)

    def forward(self, x: Tensor) -> Mixture:
        return self.model(x)


def total_nll(mixture: Mixture, targets: Tensor) -> Tensor:
    return mdn_nll(*mixture, targets, log_sigma_min=_LOG_SIGMA_MIN).sum()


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
