"""Winograd's convolution, which needs under half of the multiplications.

A short convolution is a product of polynomials, so it can be done by evaluating both sides at a
few points, multiplying there, and interpolating back. For 3 taps, 8 products then give 6 outputs
where 18 would be needed; for 7 taps, 10 give 4 in place of 28. In fp32 the result differs from
the direct one by about 1e-6 of its size. Half precision and TF32 have too few digits for it.

The kernels are imported late, since numba takes a while and a GPU has no use for it.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ampkit.precision.memory import scratch

TILE_OUTPUTS = {3: 6, 5: 4, 7: 4}  # The outputs of one tile, for each number of taps.
ZEROS = -1  # An index that stands for a frame of zeros, or for an output that is not wanted.
# The evaluation points for each tile size are these, their negatives, 0 and infinity. Among sets
# that include each point's reciprocal, these give nearly the smallest rounding error.
_POINTS = {8: (1.0, 2.0, 0.5), 10: (1.25, 0.8, 2.4, 1 / 2.4)}
_THREAD_TILES = 32  # The fewest tiles that are worth a thread of their own.
_BLOCK_TILES = 160  # The fewest tiles in a block, if a thread has several.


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
        from ampkit.recipes.kernels import arrays, in_parallel
        from ampkit.recipes.winograd_kernels import spread, write

        matrices, (reads, writes) = _matrices(weight.shape[2]), self._blocks(weight)
        out, tiles = x.new_empty(len(x), len(weight)), reads.shape[1]
        rows, biases, out_rows = arrays(x.contiguous(), bias.contiguous(), out)
        filters, signals, results = _spaces(
            weight, reads, (tiles, x.shape[1]), (tiles, len(weight))
        )
        transposed = _transform(weight, matrices.filter, filters).mT
        source = (matrices.input, np.float32(before))
        target = (matrices.output, biases, np.float32(after), out_rows)

        def run(start: int, stop: int) -> None:
            signal, products = signals[start // (stop - start)], results[start // (stop - start)]
            first, second = signal.numpy(), products.numpy()
            for block in range(start, stop):
                in_parallel(spread, tiles, _THREAD_TILES, rows, reads[block], *source, first)
                torch.bmm(signal, transposed, out=products)
                in_parallel(write, tiles, _THREAD_TILES, second, writes[block], *target)

        in_parallel(run, len(reads), 1)
        return out, x

    def backward(
        self, gradient: Tensor, x: Tensor, weight: Tensor, kept: Tensor, before: float, wanted: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Take the gradient ahead of `after`, and return x's, if it is `wanted`, and weight's."""
        from ampkit.recipes.kernels import arrays, in_parallel
        from ampkit.recipes.winograd_kernels import collect, spread

        matrices, (reads, writes) = _matrices(weight.shape[2]), self._blocks(weight)
        (rows, d_rows), tiles = arrays(x.contiguous(), gradient.contiguous()), reads.shape[1]
        (outputs, inputs, _), slope = weight.shape, np.float32(before)
        shapes = (tiles, outputs), (outputs, inputs)
        filters, *spaces, signals = _spaces(weight, reads, *shapes, by_block=(tiles, inputs))
        _transform(weight, matrices.filter, filters)
        blocks, second = signals.unbind(), signals.numpy()
        source, target = (matrices.input, slope), (matrices.d_output, np.float32(1))

        def run(start: int, stop: int) -> Tensor:
            d_products, d_filters = (each[start // (stop - start)] for each in spaces)
            first, transposed = d_products.numpy(), d_products.mT
            for n in range(start, stop):
                in_parallel(spread, tiles, _THREAD_TILES, d_rows, writes[n], *target, first)
                in_parallel(spread, tiles, _THREAD_TILES, rows, reads[n], *source, second[n])
                d_filters.baddbmm_(transposed, blocks[n], beta=int(n > start))
                if wanted:  # The block's signal has been used, so its gradient takes its place.
                    torch.bmm(d_products, filters, out=blocks[n])
            return d_filters.flatten(1).T @ matrices.filter

        d_weight = functools.reduce(Tensor.add_, in_parallel(run, len(reads), 1)).view(weight.shape)
        if not wanted:
            return None, d_weight
        d_x = x.new_empty(x.shape)
        arguments = (signals, reads, matrices.d_input, slope, rows, d_x)
        in_parallel(collect, len(x), _THREAD_TILES * writes.shape[2], *arguments)
        return d_x, d_weight

    def _blocks(self, weight: Tensor) -> list[NDArray[np.int64]]:
        """Return `reads` and `writes`, with the tiles divided among blocks of one size.

        Each thread gets equally many, and takes a block through every stage while it is in that
        core's cache. If the filters would outweigh a thread's tiles there is one block, and the
        threads share each stage.
        """
        tiles, threads, channels = len(self.reads), torch.get_num_threads(), max(weight.shape[:2])
        count = 1
        if 2 * tiles >= threads * channels:
            count = threads * max(tiles // (threads * max(_BLOCK_TILES, channels)), 1)
        filled = (pad(x, (0, 0, 0, -tiles % count), value=ZEROS) for x in self)
        return [x.unflatten(0, (count, -1)).numpy() for x in filled]


def convolve_tiles(x: Tensor, weight: Tensor, tiles: Tiles) -> Tensor:
    """Convolve under autograd, with no bias and no activation."""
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


def _spaces(
    weight: Tensor,
    reads: NDArray[np.int64],
    *by_thread: tuple[int, int],
    by_block: tuple[int, int] | None = None,
) -> list[Tensor]:
    """Return scratch memory for the filters, and for a matrix of each shape at each point."""
    blocks, _, points = reads.shape
    shapes = [(min(blocks, torch.get_num_threads()), points, *shape) for shape in by_thread]
    shapes += [(blocks, points, *by_block)] if by_block else []
    return scratch(weight.dtype, (points, *weight.shape[:2]), *shapes)


def _transform(weight: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
    """Take the filters to the points, as (points, outputs, inputs)."""
    torch.mm(matrix, weight.flatten(0, 1).T, out=out.flatten(1))
    return out


class _Matrices(NamedTuple):
    """The transforms. Those for the kernels have their columns padded to a multiple of 4."""

    filter: Tensor  # Takes a filter to the points.
    input: NDArray[np.float32]  # Takes a tile to the points.
    output: NDArray[np.float32]  # Takes the products back.
    d_input: NDArray[np.float32]  # These two are the transposes, for the backward pass.
    d_output: NDArray[np.float32]


@functools.cache
# Leave inference mode, or the cached tensors could not be used in training.
@torch.inference_mode(False)
def _matrices(taps: int) -> _Matrices:
    size = TILE_OUTPUTS[taps] + taps - 1
    signed = [sign * point for point in _POINTS[size] for sign in (1, -1)]
    points = torch.tensor([0.0, *signed], dtype=torch.float64, device="cpu")

    def evaluation(coefficients: int) -> Tensor:
        powers = torch.linalg.vander(points, N=coefficients)
        at_infinity = torch.eye(coefficients, dtype=points.dtype, device="cpu")[-1:]
        return torch.cat([powers, at_infinity])

    d_input, d_output = evaluation(size).inverse(), evaluation(TILE_OUTPUTS[taps])
    padded = (pad(x, (0, -x.shape[1] % 4)) for x in (d_input.T, d_output.T, d_input, d_output))
    return _Matrices(evaluation(taps).float(), *(x.float().contiguous().numpy() for x in padded))
