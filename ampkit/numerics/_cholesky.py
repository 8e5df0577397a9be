"""A Cholesky factorisation for matrices that rounding has left not quite positive definite."""

from typing import NamedTuple

import torch
from torch import Tensor

from ampkit.numerics._islands import common_float, fp32_island


class Cholesky(NamedTuple):
    factor: Tensor  # (..., D, D), lower triangular
    jitter: Tensor  # (...), what was added to each matrix's diagonal


@fp32_island
def stable_cholesky(matrix: Tensor, *, max_jitter: float = 0.1) -> Cholesky:
    """Factor (..., D, D) matrices, adding to each the least jitter that it needs.

    A matrix that factors as it is gets none. For the others the jitter starts at one rounding
    error of their largest diagonal element and doubles, so it is within a factor of two of the
    smallest that works. Past `max_jitter` times that element the matrix is no covariance, and
    `torch.linalg.LinAlgError` is raised. Each attempt synchronises with the device.
    """
    (matrix,) = common_float(matrix)
    if matrix.dim() < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"stable_cholesky needs square matrices, not {tuple(matrix.shape)}.")
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    info = torch.finfo(matrix.dtype)
    size = matrix.detach().diagonal(dim1=-2, dim2=-1).abs().amax(-1).clamp_min(info.tiny / info.eps)
    jitter, relative = torch.zeros_like(size), info.eps
    finite = matrix.isfinite().flatten(-2).all(-1)
    while True:
        factor, status = torch.linalg.cholesky_ex(matrix + jitter[..., None, None] * identity)
        # A denormal pivot factors, but the gradient through it overflows.
        denormal = (factor.diagonal(dim1=-2, dim2=-1).square() < info.tiny).any(-1)
        failed = (status != 0) | denormal | ~finite
        if not failed.any():
            return Cholesky(factor, jitter)
        if not finite.all():
            raise _refusal(~finite, "holds NaN or inf")
        if relative > max_jitter:
            raise _refusal(failed, f"is not positive definite, even with max_jitter={max_jitter}")
        jitter = torch.where(failed, relative * size, jitter)
        relative *= 2


def _refusal(failed: Tensor, cause: str) -> Exception:
    which = f"matrix {failed.nonzero()[0].tolist()}" if failed.dim() else "the matrix"
    return torch.linalg.LinAlgError(f"stable_cholesky: {which} {cause}.")
