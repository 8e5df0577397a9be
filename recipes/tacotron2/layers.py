"""Masks, dropout, the prenet, and the stacks of convolutions in the encoder and the postnet."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ampkit.numerics import MaskedBatchNorm1d, fp32_island
from ampkit.precision.execution import on_plain_path
from ampkit.precision.memory import scratch, scratch_like
from ampkit.recipes.winograd import TILE_OUTPUTS, ZEROS, convolve_tiles, suits_tiles
from ampkit.torch_private import has_forward_hooks

Activation = Callable[[Tensor], Tensor]

_INT16_VALUES = 2**16
_KERNEL_SIZE = 5
_IN_PLACE: dict[Activation, Activation] = {torch.tanh: torch.tanh_, torch.relu: torch.relu_}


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
        x = x * mask[..., None]
        for conv, norm in zip(self.convs, self.norms, strict=True):
            linear = self._linear_end and conv is self.convs[-1]
            activation, rate = (None, 0.0) if linear else (self._activation, self._rate)
            x = conv(x.mT)
            # Use the fused layer only if `norm` has no hooks, since it never calls `norm`.
            if norm.training and self.training and not (on_plain_path() or has_forward_hooks(norm)):
                x = _fused_norm_activation(
                    cast(MaskedBatchNorm1d, norm), x.mT, mask, activation, rate
                )
            else:
                x = norm(x, mask).mT
                x = dropout(activation(x), rate, self.training) if activation else x
        return x


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """Return (B, size), true within each length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def dropout(x: Tensor, rate: float, active: bool) -> Tensor:
    if not (active and rate):
        return x
    # This computes x * mask * scale in one operation.
    return torch.ops.aten.native_dropout_backward(x, dropout_mask(x, rate), 1 / (1 - rate))


def dropout_mask(x: Tensor, rate: float) -> Tensor:
    """Return True for what is kept. It ignores x's dtype, so an fp32 retry gets this mask."""
    if x.device.type != "cpu":
        return torch.rand(x.shape, device=x.device) >= rate
    # The CPU generator is slow and single-threaded, so split each random 64-bit integer into four
    # 16-bit ones.
    (bits,) = scratch(torch.int64, [-(-x.numel() // 4)])
    drawn = bits.random_(-(2**63), None).view(torch.int16)[: x.numel()].view(x.shape)
    return drawn >= int(rate * _INT16_VALUES) - _INT16_VALUES // 2


class _Convolution(nn.Conv1d):
    """A Conv1d that uses Winograd's algorithm where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        if on_plain_path() or not suits_tiles(input, self.weight):
            return super().forward(input)
        (batch, _, frames), hop = input.shape, TILE_OUTPUTS[_KERNEL_SIZE]
        clips, times, tiles = torch.arange(batch)[:, None], torch.arange(frames), -(-frames // hop)
        read = (
            torch.arange(hop + _KERNEL_SIZE - 1)[:, None, None] - _KERNEL_SIZE // 2 + times[::hop]
        )
        reads = torch.where((read >= 0) & (read < frames), clips * frames + read, ZEROS)
        rows = input.mT.flatten(0, 1)
        writes = (times % hop * batch + clips) * tiles + times // hop
        outputs = convolve_tiles(rows, self.weight, reads.flatten(1), writes.flatten())
        return outputs.view(batch, frames, -1).mT


@fp32_island
def _fused_norm_activation(
    norm: MaskedBatchNorm1d, x: Tensor, mask: Tensor, activation: Activation | None, rate: float
) -> Tensor:
    """Apply batch norm, the activation and dropout to x, (B, T, channels). This overwrites x."""
    rows, real = x.contiguous().flatten(0, 1), mask.reshape(-1, 1)
    settings = (real, norm.eps, activation, rate)
    output, mean, var = _NormActivationDropout.apply(rows, norm.weight, norm.bias, *settings)
    norm.update_running_stats(mean, var, real.sum())
    return output.unflatten(0, mask.shape)


class _NormActivationDropout(torch.autograd.Function):
    """Masked batch norm, activation and dropout as one operation.

    Each pass allocates one tensor, where autograd would allocate a dozen and keep six.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        real: Tensor,
        eps: float,
        activation: Activation | None,
        rate: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, ones, mean = x.detach().masked_fill_(~real, 0), real.to(x.dtype), torch.zeros_like(bias)
        count = ones.sum().clamp_min(1)
        for _ in range(2):  # Centre twice: the first mean's rounding error can exceed the std.
            remainder = x.sum(0) / count
            x.addcmul_(ones, remainder, value=-1)
            mean += remainder
        output = x.square()  # This tensor is reused below for the result.
        var = output.sum(0) / count
        factor = (var + eps).rsqrt()
        torch.mul(x.mul_(factor), weight, out=output).addcmul_(ones, bias)
        if activation:
            _IN_PLACE[activation](output)
        kept = dropout_mask(x, rate) & real if rate else real
        output.mul_(scratch_like(x).copy_(kept).div_(1 - rate))
        ctx.save_for_backward(x, output, ones, kept, weight * factor, count)
        ctx.activation, ctx.rate = activation, rate
        ctx.mark_non_differentiable(mean, var)
        return output, mean, var

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        normalised, output, ones, kept, factor, count = ctx.saved_tensors
        spare = scratch_like(output)
        gradient = d_output * spare.copy_(kept).div_(1 - ctx.rate)
        if ctx.activation is torch.tanh:
            slope = torch.mul(output, 1 - ctx.rate, out=spare).square_().neg_().add_(1)
            gradient.mul_(slope)
        elif ctx.activation is torch.relu:
            gradient.mul_(torch.sign(output, out=spare))
        d_weight, d_bias = torch.mul(gradient, normalised, out=spare).sum(0), gradient.sum(0)
        gradient.addcmul_(ones, d_bias / count, value=-1)
        gradient.addcmul_(normalised, d_weight / count, value=-1)
        return gradient.mul_(factor), d_weight, d_bias, None, None, None, None
