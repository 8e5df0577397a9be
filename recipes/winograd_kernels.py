"""The transforms of Winograd's convolution, fused with their gathers and activations.

`frames` is (tiles, places): the row that each place of a tile stands for, or -1 for none. A matrix
has its columns padded with zeros to a multiple of 4.
"""

import numpy as np
from numpy.typing import NDArray

from ampkit.recipes.kernels import Floats, compile_now, f32, fill, inlined, kernel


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
def write(
    start: int,
    stop: int,
    points: Floats,
    frames: NDArray[np.int64],
    matrix: Floats,
    bias: Floats,
    slope: f32,
    out: Floats,
) -> None:
    """Write the outputs of tiles `start` to `stop` of `points`, with `bias` and a leaky ReLU."""
    tile, total = np.zeros((matrix.shape[1], out.shape[1]), f32), np.empty(out.shape[1], f32)
    for t in range(start, stop):
        for point in range(len(points)):
            _copy(points[point, t], tile[point])
        for place in range(frames.shape[1]):
            if frames[t, place] >= 0:
                _combine(matrix[place], tile, total, False)
                row = out[frames[t, place]]
                for c in range(len(row)):
                    value = total[c] + bias[c]
                    row[c] = value * slope if value < 0 else value


@kernel
def collect(
    start: int,
    stop: int,
    points: Floats,
    frames: NDArray[np.int64],
    matrix: Floats,
    slope: f32,
    x: Floats,
    out: Floats,
) -> None:
    """Do the backward pass of `spread` for rows `start` to `stop` of `x`.

    `points` and `frames` have a first dimension for blocks. Tiles overlap, so a thread has its own
    rows, and not its own tiles.
    """
    tile = np.zeros((matrix.shape[1], out.shape[1]), f32)
    for frame in range(start, stop):
        fill(out[frame], f32(0))
    for block in range(len(frames)):
        for t in range(frames.shape[1]):
            loaded = False
            for place in range(frames.shape[2]):
                frame = frames[block, t, place]
                if start <= frame < stop:
                    if not loaded:
                        for point in range(points.shape[1]):
                            _copy(points[block, point, t], tile[point])
                        loaded = True
                    _combine(matrix[place], tile, out[frame], True)
    if slope != 1:
        for frame in range(start, stop):
            row, source = out[frame], x[frame]
            for c in range(len(row)):
                row[c] *= f32(1) if source[c] > 0 else slope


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


# These two are called from other threads, which cannot compile.
compile_now(spread, "f4[:, ::1], i8[:, ::1], f4[:, ::1], f4, f4[:, :, ::1]")
compile_now(write, "f4[:, :, ::1], i8[:, ::1], f4[:, ::1], f4[::1], f4, f4[:, ::1]")
