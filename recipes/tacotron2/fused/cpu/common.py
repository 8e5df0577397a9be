"""What these kernels share: how they are compiled, when they apply, and scalar functions."""

from typing import Any, cast

import numba
import torch
from torch import Tensor

from ampkit.recipes.kernels import F, Floats, exp, f32, inlined

_HELPER: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def helper(function: F) -> F:
    """Mark a function that only kernels call, and that neither allocates nor returns an array.

    It needs no Python wrapper and no reference counts, which are most of the time to compile it.
    """
    return cast(F, numba.njit(fastmath={"contract"}, **_HELPER)(function))


def suits_kernels(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype != torch.float64


def arrays(*tensors: Tensor) -> list[Floats]:
    """Return views for a kernel, so that a loop does not make them again at each step."""
    return [x.detach().numpy() for x in tensors]


@inlined
def sigmoid(x: f32) -> f32:
    return f32(1) / (f32(1) + exp(-x))


@inlined
def tanh(x: f32) -> f32:
    # Near 0 the subtraction would lose digits, so the Taylor series is used there.
    q = x * x
    series = f32(-1 / 3) + q * (f32(2 / 15) + q * (f32(-17 / 315) + q * f32(62 / 2835)))
    far = f32(1) - f32(2) / (f32(1) + exp(x + x))
    return x + x * q * series if q < f32(0.09) else far


# The sum may be reordered, or it could not be vectorised.
@numba.njit(fastmath={"reassoc", "contract"}, forceinline=True, **_HELPER)  # type: ignore[untyped-decorator]
def dot(left: Floats, right: Floats) -> f32:
    total = f32(0)
    for index in range(len(left)):
        total += left[index] * right[index]
    return total
