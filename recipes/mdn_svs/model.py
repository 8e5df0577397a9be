"""The networks: nnsvs's Conv1dResnetMDN on clips of any length, and two small timing models.

Both take and return the clips' frames end to end, as (frames, channels).
"""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import leaky_relu

from ampkit.numerics import MDNHead, fp32_island
from ampkit.numerics.islands import matmul_dtype
from ampkit.numerics.mdn import Mixture
from ampkit.precision.execution import on_plain_path
from ampkit.recipes.mdn_svs.config import ModelConfig
from ampkit.recipes.mdn_svs.fused.head import Costs
from ampkit.recipes.mdn_svs.fused.trunk import run_trunk
from ampkit.recipes.mdn_svs.fused.windows import Frames, reflect
from ampkit.recipes.mdn_svs.losses import head_losses
from ampkit.torch_private import has_forward_hooks

_SLOPE = 0.2
_RECTIFIER_GAIN = math.sqrt(2)

TIMING_WIDTH, TIMING_LAYERS, TIMING_COMPONENTS, TIMING_DROPOUT = 64, 2, 2, 0.1
_LOG_SIGMA_MIN = -4.0  # Without a floor, a Gaussian collapses on durations rounded to frames.


class PaddedLayout:
    """The plain path: (clips, channels, time), and torch's own convolution."""

    def __init__(self, lengths: Tensor, frames: int, longest: int) -> None:
        places, self._longest = Frames(lengths, frames), longest
        # The filler copies the last clip's first frame.
        self._clip, self._position = places.clip.clamp_max(len(lengths) - 1), places.position
        self._lengths = lengths.unsqueeze(1)

    def arrange(self, frames: Tensor) -> Tensor:
        starts = self._lengths.cumsum(0) - self._lengths
        times = torch.arange(self._longest, device=frames.device)
        return frames[starts + reflect(times, self._lengths)].transpose(1, 2)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
        reach = weight.shape[2] // 2 * dilation
        if reach:
            times = torch.arange(-reach, self._longest + reach, device=x.device)
            x = x.gather(2, reflect(times, self._lengths).unsqueeze(1).expand(-1, x.shape[1], -1))
        return functional.conv1d(x, weight, bias, dilation=dilation)

    def collect(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)[self._clip, self._position]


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

    def forward(self, x: Tensor, layout: PaddedLayout) -> Tensor:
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

    def forward(self, x: Tensor, layout: PaddedLayout) -> Tensor:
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

    def forward(
        self, frames: Tensor, lengths: Tensor, longest: int, clips: int | None = None
    ) -> Tensor:
        """Map (frames, inputs), which holds clips of `lengths` end to end, to (frames, width).

        Frames after the last clip are filler, as are the lengths after the first `clips`.
        """
        layers = [self.first, *(x for block in self.blocks for x in block.children()), self.last]
        if on_plain_path() or any(map(_must_be_called, [*layers, *self.blocks])):
            x = self._layer_by_layer(frames, PaddedLayout(lengths[:clips], len(frames), longest))
        else:
            dtype = matmul_dtype(self.first, frames.device)
            x = run_trunk(cast(list[Convolution], layers), frames, lengths, _SLOPE, dtype)
        return x.relu_() if self._relu else x

    def _layer_by_layer(self, frames: Tensor, layout: PaddedLayout) -> Tensor:
        x = self.first(layout.arrange(frames), layout)
        for block in self.blocks:
            x = block(x, layout)
        return layout.collect(self.last(leaky_relu(x, _SLOPE), layout))


def _must_be_called(layer: nn.Module) -> bool:
    """Tell whether a layer has a hook, or a wrapper such as an fp32 island."""
    return has_forward_hooks(layer) or "forward" in vars(layer)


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

    @fp32_island
    def nll(self, x: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        """Return the sum of the rows' negative log-likelihoods, weighted by `shares`."""
        *layers, head = self.model
        for layer in layers:
            x = layer(x)
        return head_losses(cast(MDNHead, head), x, targets, shares, Costs()).nll
