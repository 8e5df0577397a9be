"""Winograd's convolution, which needs under half of the multiplications.

A short convolution is a product of polynomials, so it can be done by evaluating both sides at a
few points, multiplying there, and interpolating back. For 3 taps, 8 products then give 6 outputs
where 18 would be needed; for 7 taps, 10 give 4 in place of 28. In fp32 the result differs from
the direct one by about 1e-6 of its size. Half precision and TF32 have too few digits for it.
"""

import functools

import torch
from torch import Tensor

TILE_OUTPUTS = {3: 6, 7: 4}  # By number of taps.
# Points near 1 in size and far from each other keep the rounding errors small.
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, -0.75, 4 / 3)


def convolve_tiles(tiles: Tensor, weight: Tensor) -> Tensor:
    """Convolve (frames, tiles, inputs) with (outputs, inputs, taps), with no padding or bias.

    Returns (frames - taps + 1, tiles, outputs).
    """
    size, count, _ = tiles.shape
    to_points, weight_to_points, from_points = _transforms(size, weight.shape[2], tiles.dtype)
    signal = (to_points @ tiles.flatten(1)).view_as(tiles)
    filters = (weight_to_points @ weight.permute(2, 1, 0).flatten(1)).view(size, -1, len(weight))
    return (from_points @ torch.bmm(signal, filters).flatten(1)).view(-1, count, len(weight))


@functools.cache
@torch.inference_mode(False)  # The first caller's mode must not stick to the cached tensors.
def _transforms(size: int, taps: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    points = torch.tensor(_POINTS[: size - 1], dtype=torch.float64, device="cpu")

    def evaluation(coefficients: int) -> Tensor:
        powers = torch.linalg.vander(points, N=coefficients)
        at_infinity = torch.eye(coefficients, dtype=points.dtype, device="cpu")[-1:]
        return torch.cat([powers, at_infinity])

    matrices = (evaluation(size).inverse().T, evaluation(taps), evaluation(size - taps + 1).T)
    return tuple(matrix.to(dtype).contiguous() for matrix in matrices)
