"""The transforms of Winograd's convolution, fused with their gathers and activations.

`frames` is (tiles, places): the row that each place of a tile stands for, or -1 for none. A matrix
has its columns padded with zeros to a multiple of 4.
"""

import numpy as np
from numpy.typing import NDArray

from ampkit.recipes.kernels import Floats, f32, fill, inlined, kernel


@kernel
def spread(
    start: int,
    stop: int,
    x: Floats,
    frames: NDArray[np.int64],
    matrix: Floats,
    slope: f32,
    out: Floats,
) -> None:
    """Fill tiles `start` to `stop` of `out`, (points, tiles, channels), from leaky_relu(x)."""
    tile = np.zeros((matrix.shape[1], x.shape[1]), f32)
    for t in range(start, stop):
        for place in range(frames.shape[1]):
            row = tile[place]
            if frames[t, place] < 0:
                fill(row, f32(0))
                continue
            source = x[frames[t, place]]
            for c in range(len(row)):
                row[c] = source[c] * slope if source[c] < 0 else source[c]
        for point in range(len(matrix)):
            _combine(matrix[point], tile, out[point, t], False)


@kernel
def collect(
    start: int,
    stop: int,
    points: Floats,
    frames: NDArray[np.int64],
    matrix: Floats,
    bias: Floats,
    slope: f32,
    signs: Floats,
    out: Floats,
) -> None:
    """Fill rows `start` to `stop` of `out` with `bias` and all that the tiles hold for them.

    They are then multiplied by `slope` where `signs`, which may be `out` itself, is not positive.
    Tiles may overlap, so a thread has its own rows, and not its own tiles.
    """
    tile = np.zeros((matrix.shape[1], out.shape[1]), f32)
    for frame in range(start, stop):
        _copy(bias, out[frame])
    for t in range(len(frames)):
        loaded = False
        for place in range(frames.shape[1]):
            if start <= frames[t, place] < stop:
                if not loaded:
                    for point in range(len(points)):
                        _copy(points[point, t], tile[point])
                    loaded = True
                _combine(matrix[place], tile, out[frames[t, place]], True)
    if slope != 1:
        for frame in range(start, stop):
            row, sign = out[frame], tile[0]
            _copy(signs[frame], sign)  # A loop over arrays that overlap would not vectorise.
            for c in range(len(row)):
                row[c] *= f32(1) if sign[c] > 0 else slope


@inlined
def _copy(source: Floats, out: Floats) -> None:
    for c in range(len(out)):
        out[c] = source[c]


@inlined
def _combine(weights: Floats, tile: Floats, out: Floats, adding: bool) -> None:
    for j in range(0, len(weights), 4):
        w, x, y, z = weights[j], weights[j + 1], weights[j + 2], weights[j + 3]
        p, q, r, s = tile[j], tile[j + 1], tile[j + 2], tile[j + 3]
        if adding or j:
            for c in range(len(out)):
                out[c] = out[c] + w * p[c] + x * q[c] + y * r[c] + z * s[c]
        else:
            for c in range(len(out)):
                out[c] = w * p[c] + x * q[c] + y * r[c] + z * s[c]
