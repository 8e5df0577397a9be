"""The one function behind every small divergence."""

import math

import torch
from torch import Tensor

_SERIES_BELOW = 0.25


def exp_excess(x: Tensor) -> Tensor:
    """Return exp(x) - 1 - x, never negative and to full relative accuracy.

    Near zero the subtraction would cancel all but x² / 2, so Taylor's series is used there.
    """
    small = x.abs() < _SERIES_BELOW
    near = torch.where(small, x, 0.0)  # A large x must not overflow the branch that is not taken.
    order = 13 if x.dtype == torch.float64 else 7
    series = near / math.factorial(order)
    for power in range(order - 1, 1, -1):
        series = (series + 1 / math.factorial(power)) * near
    return torch.where(small, series * near, torch.expm1(x) - x)
