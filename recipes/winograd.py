"""Winograd's convolution, which needs under half of the multiplications.

A short convolution is a product of polynomials, so it can be done by evaluating both sides at a
few points, multiplying there, and interpolating back. For 3 taps, 8 products then give 6 outputs
where 18 would be needed; for 7 taps, 10 give 4 in place of 28. In fp32 the result differs from
the direct one by about 1e-6 of its size. Half precision and TF32 have too few digits for it.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ampkit.precision.memory import scratch

TILE_OUTPUTS = {3: 6, 5: 4, 7: 4}  # The outputs of one tile, for each number of taps.
ZEROS = -1  # An index that stands for a frame of zeros, or for an output that is not wanted.
# The evaluation points for each tile size are these, their negatives, 0 and infinity. Among sets
# that include each point's reciprocal, these give nearly the smallest rounding error.
_POINTS = {8: (1.0, 2.0, 0.5), 10: (1.25, 0.8, 2.4, 1 / 2.4)}
_THREAD_WORK = 2**16  # The fewest numbers that are worth a thread of their own.


def suits_tiles(x: Tensor, weight: Tensor) -> bool:
    """Tell whether `Tiles` apply: to training in fp32 on a CPU, with 3, 5 or 7 taps.

    Inference does without them, so that it never waits for a kernel to be compiled.
    """
    in_fp32 = x.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return in_fp32 and torch.is_grad_enabled() and weight.shape[2] in TILE_OUTPUTS


class Tiles(NamedTuple):
    """A convolution of (frames, inputs) with (outputs, inputs, taps), outside autograd.

    A slope is that of a leaky ReLU, `before` or `after` the convolution. With 1 there is none.
    """

    reads: Tensor  # (tiles, tile size): the frames that each tile takes.
    writes: Tensor  # (tiles, `TILE_OUTPUTS`): the frames that it gives.

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor, before: float, after: float
    ) -> tuple[Tensor, Tensor]:
        """Return the result, and what `backward` needs besides `x`."""
        to_points, weight_to_points, from_points = _transforms(weight.shape[2])
        own, first, second = self._spaces(weight, 2)
        signal = _spread(x, self.reads, to_points, before, first)
        products = _multiply(signal, _filters(weight_to_points, weight, own).mT, second)
        out = x.new_empty(len(x), len(weight))
        return _collect(products, self.writes, from_points, bias, after, out, out), x

    def backward(
        self, gradient: Tensor, x: Tensor, weight: Tensor, _: Tensor, before: float, wanted: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Take the gradient ahead of `after`, and return x's, if it is `wanted`, and weight's."""
        to_points, weight_to_points, from_points = _transforms(weight.shape[2])
        own, first, second = self._spaces(weight, 2)
        d_products = _spread(gradient, self.writes, from_points.T, 1.0, first)
        signal = _spread(x, self.reads, to_points, before, second)
        d_filters = _multiply(d_products.mT, signal, own)
        d_weight = (d_filters.flatten(1).T @ weight_to_points).view(weight.shape)
        if not wanted:
            return None, d_weight
        d_signal = _multiply(d_products, _filters(weight_to_points, weight, own), second)
        zeros, d_x = x.new_zeros(x.shape[1]), x.new_empty(x.shape)
        return _collect(d_signal, self.reads, to_points.T, zeros, before, x, d_x), d_weight

    def _spaces(self, weight: Tensor, count: int) -> list[Tensor]:
        """Return one scratch buffer for the transformed filters, and `count` for the tiles."""
        outputs, inputs, _ = weight.shape
        tiles = [self.reads.numel() * max(outputs, inputs)]
        return scratch(weight.dtype, [self.reads.shape[1] * outputs * inputs], *[tiles] * count)


def convolve_tiles(x: Tensor, weight: Tensor, reads: Tensor, writes: Tensor) -> Tensor:
    places = torch.full((TILE_OUTPUTS[weight.shape[2]] * reads.shape[1],), ZEROS)
    places[writes] = torch.arange(len(writes))
    tiles = Tiles(reads.T.contiguous(), places.view(-1, reads.shape[1]).T.contiguous())
    return _Winograd.apply(x, weight, tiles)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, tiles: Tiles) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tiles = tiles
        return tiles.forward(x, weight, x.new_zeros(len(weight)), 1.0, 1.0)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *ctx.tiles.backward(gradient, x, weight, x, 1.0, ctx.needs_input_grad[0]), None


def _spread(x: Tensor, frames: Tensor, matrix: Tensor, slope: float, space: Tensor) -> Tensor:
    # Imported late, since numba takes a while and a GPU has no use for it.
    from ampkit.recipes.kernels import in_parallel
    from ampkit.recipes.winograd_kernels import spread

    out = _shaped(space, len(matrix), len(frames), x.shape[1])
    least = -(-_THREAD_WORK // (len(matrix) * x.shape[1]))
    arguments = (x.contiguous(), frames, _padded(matrix), np.float32(slope), out)
    in_parallel(spread, len(frames), least, *arguments)
    return out


def _collect(
    points: Tensor,
    frames: Tensor,
    matrix: Tensor,
    bias: Tensor,
    slope: float,
    signs: Tensor,
    out: Tensor,
) -> Tensor:
    from ampkit.recipes.kernels import in_parallel
    from ampkit.recipes.winograd_kernels import collect

    arguments = (points, frames, _padded(matrix), bias, np.float32(slope), signs.contiguous(), out)
    in_parallel(collect, len(out), -(-_THREAD_WORK // out.shape[1]), *arguments)
    return out


def _padded(matrix: Tensor) -> Tensor:
    return pad(matrix, (0, -matrix.shape[1] % 4)).contiguous()


def _shaped(space: Tensor, *shape: int) -> Tensor:
    return space[: math.prod(shape)].view(shape)


def _filters(matrix: Tensor, weight: Tensor, space: Tensor) -> Tensor:
    """Return the filters at the points, as (points, outputs, inputs)."""
    result = _shaped(space, len(matrix), *weight.shape[:2])
    torch.mm(matrix, weight.flatten(0, 1).T, out=result.flatten(1))
    return result


def _multiply(left: Tensor, right: Tensor, space: Tensor) -> Tensor:
    return torch.bmm(left, right, out=_shaped(space, *left.shape[:2], right.shape[2]))


@functools.cache
# Leave inference mode, or the cached tensors could not be used in training.
@torch.inference_mode(False)
def _transforms(taps: int) -> tuple[Tensor, ...]:
    """Return the matrices that take a tile and a filter to the points, and products back."""
    size = TILE_OUTPUTS[taps] + taps - 1
    signed = [sign * point for point in _POINTS[size] for sign in (1, -1)]
    points = torch.tensor([0.0, *signed], dtype=torch.float64, device="cpu")

    def evaluation(coefficients: int) -> Tensor:
        powers = torch.linalg.vander(points, N=coefficients)
        at_infinity = torch.eye(coefficients, dtype=points.dtype, device="cpu")[-1:]
        return torch.cat([powers, at_infinity])

    matrices = (evaluation(size).inverse().T, evaluation(taps), evaluation(size - taps + 1).T)
    return tuple(matrix.float().contiguous() for matrix in matrices)
