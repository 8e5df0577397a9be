"""The backward pass of a leaky ReLU and a gather of windows, in bf16 on a CPU."""

import numpy as np
from numpy.typing import NDArray

from ampkit.recipes.kernels import f32, from_bf16, kernel, to_bf16

Bits = NDArray[np.uint16]


@kernel
def scatter(
    start: int, stop: int, taps: Bits, rows: NDArray[np.int64], x: Bits, slope: f32, out: Bits
) -> None:
    """Sum into rows `start` to `stop` of `out` the `taps` that read them, in fp32."""
    sums = np.zeros((stop - start, out.shape[1]), f32)
    for tap in range(len(rows)):
        if start <= rows[tap] < stop:
            total, source = sums[rows[tap] - start], taps[tap]
            for c in range(len(total)):
                total[c] += from_bf16(source[c])
    for frame in range(start, stop):
        total, sign, result = sums[frame - start], x[frame], out[frame]
        for c in range(len(total)):
            result[c] = to_bf16(total[c] if from_bf16(sign[c]) > 0 else total[c] * slope)
