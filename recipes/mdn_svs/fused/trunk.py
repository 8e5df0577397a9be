"""The acoustic model's convolutions as one autograd node, on clips that lie end to end.

Activations are (frames, channels), so every layer is a matmul, and none computes on padding. The
weights of all layers are normalised and cast together, and the indices are built once a batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ampkit.numerics.islands import autocast_off
from ampkit.recipes.mdn_svs.fused.windows import Frames, Windows, rectifier_backward
from ampkit.recipes.winograd import Tiles, suits_tiles
from ampkit.torch_private import weight_norm


class Layer(Protocol):
    """A weight-normalised convolution."""

    weight_v: Any
    weight_g: Any
    bias: Any


def run_trunk(
    layers: Sequence[Layer], x: Tensor, lengths: Tensor, slope: float, dtype: torch.dtype
) -> Tensor:
    """Map (frames, inputs) to (frames, width) in `dtype`, as model.py's layers do one by one.

    `layers` are the first, each block's dilated, pointwise and shortcut ones, and the last. Block n
    has the dilation 2**n.
    """
    with autocast_off([x.device.type]):
        tiled = dtype == torch.float32 and suits_tiles(x, layers[0].weight_v)
        frames, blocks = Frames(lengths, len(x)), len(layers) // 3
        arrange = frames.tiles if tiled else frames.windows
        (end,) = arrange(layers[0].weight_v.shape[2], 1)
        plan = [end, *arrange(layers[1].weight_v.shape[2], blocks), end]
        biases = torch.cat([layer.bias for layer in layers]).to(dtype).chunk(len(layers))
        weights = _weights(layers, dtype, taps_first=not tiled)
        return _Trunk.apply(x.to(dtype), plan, slope, *weights, *biases)


def _weights(layers: Sequence[Layer], dtype: torch.dtype, *, taps_first: bool) -> list[Tensor]:
    """Return each layer's (outputs, inputs, taps), made in one go for all layers of a shape."""
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.weight_v.shape].append(layer)
    weights: dict[Layer, Tensor] = {}
    for group in groups.values():
        v, g = _joined([x.weight_v for x in group]), _joined([x.weight_g for x in group])
        stacked = weight_norm(v, g, 0)
        if taps_first:
            stacked = stacked.mT.to(dtype, memory_format=torch.contiguous_format).mT
        parts = stacked.chunk(len(group)) if len(group) > 1 else [stacked]
        weights.update(zip(group, parts, strict=True))
    return [weights[layer] for layer in layers]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


class _Trunk(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, plan: Sequence[Tiles | Windows], slope: float, *parameters: Tensor
    ) -> Tensor:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        saved: list[Tensor] = []

        def convolve(index: int, layer: int, x: Tensor, before: float, after: float) -> Tensor:
            y, kept = plan[index].forward(x, weights[layer], biases[layer], before, after)
            if any(ctx.needs_input_grad):
                saved.extend([x, kept, y])
            return y

        x = convolve(0, 0, x, 1.0, 1.0)
        for index, layer in enumerate(range(1, len(weights) - 1, 3), 1):
            inner = convolve(index, layer, x, slope, slope)
            pointwise, shortcut = (weights[layer + n][..., 0] for n in (1, 2))
            x = torch.addmm(biases[layer + 1] + biases[layer + 2], x, shortcut.T)
            x.addmm_(inner, pointwise.T)
        x = convolve(-1, -1, x, slope, 1.0)
        ctx.plan, ctx.slope, ctx.layers = plan, slope, len(weights)
        # The result is left out, so that the caller may change it in place.
        ctx.save_for_backward(*weights, *saved[:-1])
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, slope, plan = ctx.saved_tensors, ctx.slope, list(ctx.plan)
        weights, saved = list(tensors[: ctx.layers]), list(tensors[ctx.layers :])
        d_weights: list[Tensor] = []  # These are filled from the last layer to the first.
        d_biases: list[Tensor] = []

        def through_convolution(d_y: Tensor, before: float, wanted: bool = True) -> Any:
            kept, x = saved.pop(), saved.pop()
            d_x, d_weight = plan.pop().backward(d_y, x, weights.pop(), kept, before, wanted)
            d_weights.append(d_weight)
            d_biases.append(d_y.sum(0))
            return d_x

        gradient = through_convolution(gradient, slope)
        while len(plan) > 1:
            inner, x = saved.pop(), saved[-2]
            shortcut, pointwise = weights.pop()[..., 0], weights.pop()[..., 0]
            d_weights += [(gradient.T @ source)[..., None] for source in (x, inner)]
            d_biases += [gradient.sum(0)] * 2
            d_inner = rectifier_backward(gradient @ pointwise, inner, slope)
            gradient = through_convolution(d_inner, slope).addmm_(gradient, shortcut)
        saved.pop()
        d_x = through_convolution(gradient, 1.0, ctx.needs_input_grad[0])
        return d_x, None, None, *reversed(d_weights), *reversed(d_biases)
