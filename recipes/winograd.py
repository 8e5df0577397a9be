"""Winograd's convolution, which needs under half of the multiplications.

A short convolution is a product of polynomials, so it can be done by evaluating both sides at a
few points, multiplying there, and interpolating back. For 3 taps, 8 products then give 6 outputs
where 18 would be needed; for 7 taps, 10 give 4 in place of 28. In fp32 the result differs from
the direct one by about 1e-6 of its size. Half precision and TF32 have too few digits for it.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ampkit.precision.memory import scratch

TILE_OUTPUTS = {3: 6, 5: 4, 7: 4}  # The outputs of one tile, for each number of taps.
ZEROS = -1  # An index in `reads` that stands for a frame of zeros.
# The evaluation points for each tile size are these, their negatives, 0 and infinity. Among sets
# that include each point's reciprocal, these give nearly the smallest rounding error.
_POINTS = {8: (1.0, 2.0, 0.5), 10: (1.25, 0.8, 2.4, 1 / 2.4)}


def suits_tiles(x: Tensor, weight: Tensor) -> bool:
    """Tell whether `convolve_tiles` applies: on a CPU, without autocast, for 3, 5 or 7 taps."""
    in_full = x.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    return in_full and weight.shape[2] in TILE_OUTPUTS


def convolve_tiles(x: Tensor, weight: Tensor, reads: Tensor, writes: Tensor) -> Tensor:
    """Convolve (frames, inputs) with (outputs, inputs, taps), with no bias.

    `reads`, (tile size, tiles), gives the frames in each tile. The results are (`TILE_OUTPUTS`,
    tiles), and `writes` gives the places among them, flattened, of the rows to return.
    """
    return _Winograd.apply(x, weight, reads, writes)


class _Winograd(torch.autograd.Function):
    """Has its own backward pass, so that it saves only its inputs and reuses scratch memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, reads: Tensor, writes: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, reads, writes)
        to_points, weight_to_points, from_points = _transforms(weight.shape[2], weight.dtype)
        own, first, second = _spaces(weight, reads, 2)
        filters = _apply(weight_to_points, weight.movedim(2, 0), own)
        signal = _apply(to_points, _gather(x, reads, first), second)
        results = _apply(from_points, _multiply(signal, filters.mT, first), second)
        return results.flatten(0, 1).index_select(0, writes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, reads, writes = ctx.saved_tensors
        to_points, weight_to_points, from_points = _transforms(weight.shape[2], weight.dtype)
        own, first, second, third = _spaces(weight, reads, 3)
        d_results = _shaped(first, len(from_points), reads.shape[1], len(weight)).zero_()
        d_results.flatten(0, 1).index_add_(0, writes, gradient)
        d_products, d_x = _apply(from_points.T, d_results, third), None
        signal = _apply(to_points, _gather(x, reads, first), second)
        d_weight = _multiply(d_products.mT, signal, own).flatten(1).T @ weight_to_points
        if ctx.needs_input_grad[0]:
            filters = _apply(weight_to_points, weight.movedim(2, 0), own)
            d_tiles = _apply(to_points.T, _multiply(d_products, filters, first), second)
            rows = _blank(d_tiles, reads).flatten(0, 1)
            d_x = x.new_zeros(x.shape).index_add_(0, reads.flatten().clamp_min(0), rows)
        return d_x, d_weight.view_as(weight), None, None


def _spaces(weight: Tensor, reads: Tensor, count: int) -> list[Tensor]:
    """Return one scratch buffer for the transformed filters, and `count` for the tiles."""
    outputs, inputs, _ = weight.shape
    tiles = [reads.numel() * max(outputs, inputs)]
    return scratch(weight.dtype, [len(reads) * outputs * inputs], *[tiles] * count)


def _shaped(space: Tensor, *shape: int) -> Tensor:
    return space[: math.prod(shape)].view(shape)


def _gather(x: Tensor, reads: Tensor, space: Tensor) -> Tensor:
    tiles = _shaped(space, *reads.shape, x.shape[1])
    torch.index_select(x, 0, reads.flatten().clamp_min(0), out=tiles.flatten(0, 1))
    return _blank(tiles, reads)


def _blank(tiles: Tensor, reads: Tensor) -> Tensor:
    tiles.flatten(0, 1).index_fill_(0, (reads.flatten() == ZEROS).nonzero()[:, 0], 0)
    return tiles


def _apply(matrix: Tensor, x: Tensor, space: Tensor) -> Tensor:
    """Transform the first of three dimensions."""
    result = _shaped(space, len(matrix), *x.shape[1:])
    torch.mm(matrix, x.flatten(1), out=result.flatten(1))
    return result


def _multiply(left: Tensor, right: Tensor, space: Tensor) -> Tensor:
    return torch.bmm(left, right, out=_shaped(space, *left.shape[:2], right.shape[2]))


@functools.cache
# Leave inference mode, or the cached tensors could not be used in training.
@torch.inference_mode(False)
def _transforms(taps: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return the matrices that take a tile and a filter to the points, and products back."""
    size = TILE_OUTPUTS[taps] + taps - 1
    signed = [sign * point for point in _POINTS[size] for sign in (1, -1)]
    points = torch.tensor([0.0, *signed], dtype=torch.float64, device="cpu")

    def evaluation(coefficients: int) -> Tensor:
        powers = torch.linalg.vander(points, N=coefficients)
        at_infinity = torch.eye(coefficients, dtype=points.dtype, device="cpu")[-1:]
        return torch.cat([powers, at_infinity])

    matrices = (evaluation(size).inverse().T, evaluation(taps), evaluation(size - taps + 1).T)
    return tuple(matrix.to(dtype).contiguous() for matrix in matrices)
