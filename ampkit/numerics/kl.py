"""KL divergences in closed form: between Bernoulli distributions, and between Gaussians."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ampkit.numerics.islands import common_float, fp32_island

_SERIES_BELOW = 0.25


class Cholesky(NamedTuple):
    """The result of `stable_cholesky`."""

    factor: Tensor  # (..., D, D), lower triangular
    jitter: Tensor  # (...), what was added to each matrix's diagonal


@fp32_island
def bernoulli_kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """Return KL(p || q) per element. A logit of p may be ±inf, which is a hard target."""
    return _BernoulliKL.apply(*torch.broadcast_tensors(*common_float(p_logits, q_logits)))


@fp32_island
def gaussian_kl(
    p_mean: Tensor, p_logvar: Tensor, q_mean: Tensor | float, q_logvar: Tensor | float
) -> Tensor:
    """Return KL(p || q) per element, for Gaussians with diagonal covariance."""
    dtype = torch.promote_types(p_mean.dtype, torch.float32)
    q = (
        x if isinstance(x, Tensor) else p_mean.new_full((), x, dtype=dtype)
        for x in (q_mean, q_logvar)
    )
    p_mean, p_logvar, q_mean, q_logvar = common_float(p_mean, p_logvar, *q)
    distance = (p_mean - q_mean) * _inverse_std(q_logvar)
    return 0.5 * (exp_excess(p_logvar - q_logvar) + distance * distance)


@fp32_island
def full_gaussian_kl(p_mean: Tensor, p_cov: Tensor, q_mean: Tensor, q_cov: Tensor) -> Tensor:
    """Return KL(p || q), shaped (...), for means (..., D) and covariances (..., D, D).

    A singular covariance, whose true divergence is infinite, gets `stable_cholesky`'s jitter.
    """
    p_mean, p_cov, q_mean, q_cov = common_float(p_mean, p_cov, q_mean, q_cov)
    p_factor, q_factor = stable_cholesky(p_cov).factor, stable_cholesky(q_cov).factor
    ratio = torch.linalg.solve_triangular(q_factor, p_factor, upper=False)
    distance = torch.linalg.solve_triangular(q_factor, (p_mean - q_mean)[..., None], upper=False)
    # Group the terms so that none is negative: trace - D - log det would cancel for close
    # Gaussians.
    diagonal = exp_excess(2 * (_log_diagonal(p_factor) - _log_diagonal(q_factor))).sum(-1)
    return 0.5 * (diagonal + _sum_of_squares(ratio.tril(-1)) + _sum_of_squares(distance))


@fp32_island
def lowrank_gaussian_kl(
    p_mean: Tensor,
    p_factor: Tensor,
    p_logvar: Tensor,
    q_mean: Tensor,
    q_factor: Tensor,
    q_logvar: Tensor,
) -> Tensor:
    """Return KL(p || q), shaped (...), where a covariance is factor @ factor.T + diag(exp(logvar)).

    Means and log-variances are (..., D), and factors (..., D, R); the two ranks may differ.
    No D × D matrix is formed. The terms nearly cancel, so they are computed in float64 if the
    device has it. That is accurate until q's diagonal falls to about exp(-45) of its factor's
    variance.
    """
    inputs = common_float(p_mean, p_factor, p_logvar, q_mean, q_factor, q_logvar)
    wide = inputs if p_mean.device.type == "mps" else [x.double() for x in inputs]
    p_mean, p_factor, p_logvar, q_mean, q_factor, q_logvar = wide
    whiten = _inverse_std(q_logvar)[..., None]
    top, bottom, q_logdet = _capacitance(q_factor * whiten)
    *_, p_logdet = _capacitance(p_factor * _inverse_std(p_logvar)[..., None])

    def mahalanobis(columns: Tensor) -> Tensor:
        # Woodbury's |v|² - |top.T @ v|² cancels if the factor dominates, so sum squares.
        weights = top.mT @ columns
        return _sum_of_squares(columns - top @ weights) + _sum_of_squares(bottom @ weights)

    log_ratio = p_logvar - q_logvar
    diagonal = (exp_excess(log_ratio) - log_ratio.exp() * top.square().sum(-1)).sum(-1)
    shift = mahalanobis((p_mean - q_mean)[..., None] * whiten)
    total = diagonal + mahalanobis(p_factor * whiten) + shift + q_logdet - p_logdet
    return 0.5 * total.clamp_min(0).to(inputs[0].dtype)


@fp32_island
def stable_cholesky(matrix: Tensor, *, max_jitter: float = 0.1) -> Cholesky:
    """Factor (..., D, D) matrices, adding to each the least jitter that it needs.

    A matrix that factors as it is gets none. For the others the jitter starts at one rounding
    error of their largest diagonal element and doubles, so it is within a factor of two of the
    smallest that works. Past `max_jitter` times that element the matrix is not a covariance:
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
        # Count a denormal pivot as a failure, since the gradient through it overflows.
        denormal = (factor.diagonal(dim1=-2, dim2=-1).square() < info.tiny).any(-1)
        failed = (status != 0) | denormal | ~finite
        if not failed.any():
            return Cholesky(factor, jitter)
        if not finite.all():
            raise _cholesky_error(~finite, "holds NaN or inf")
        if relative > max_jitter:
            raise _cholesky_error(
                failed, f"is not positive definite, even with max_jitter={max_jitter}"
            )
        jitter = torch.where(failed, relative * size, jitter)
        relative *= 2


def exp_excess(x: Tensor) -> Tensor:
    """Return exp(x) - 1 - x, never negative and to full relative accuracy.

    Near zero the subtraction would cancel all but x² / 2, so Taylor's series is used there.
    """
    small = x.abs() < _SERIES_BELOW
    # Zero the large values, which would overflow the unused series branch.
    near = torch.where(small, x, 0.0)
    order = 13 if x.dtype == torch.float64 else 7
    series = near / math.factorial(order)
    for power in range(order - 1, 1, -1):
        series = (series + 1 / math.factorial(power)) * near
    return torch.where(small, series * near, torch.expm1(x) - x)


def _cholesky_error(failed: Tensor, cause: str) -> Exception:
    which = f"matrix {failed.nonzero()[0].tolist()}" if failed.dim() else "the matrix"
    return torch.linalg.LinAlgError(f"stable_cholesky: {which} {cause}.")


class _BernoulliKL(torch.autograd.Function):
    """Has its own backward: autograd's hits 0 × inf at hard targets, and cancels near p = q."""

    generate_vmap_rule = True

    @staticmethod
    def forward(p: Tensor, q: Tensor) -> Tensor:
        # KL is unchanged if the outcomes are swapped. Put p's rarer outcome first, so that its
        # probability never rounds to 1.
        p, q = -p.abs(), torch.where(p > 0, -q, q)
        rare, usual, gap = torch.sigmoid(p), torch.sigmoid(-p), _gap(p, q)
        rare_term = torch.where(rare == 0, 0.0, rare * (logsigmoid(p) - logsigmoid(q)))
        far = rare_term + usual * (logsigmoid(-p) - logsigmoid(-q))
        # For close logits those two terms cancel. This form sums two nonnegative terms.
        drop = torch.log1p(rare * torch.expm1(gap))
        near = rare * exp_excess(gap - drop) + usual * exp_excess(-drop)
        return torch.where(gap.abs() < 1, near, far.clamp_min(0))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        p, q = ctx.saved_tensors
        gap = _gap(p, q)
        d_p = -torch.sigmoid(p) * torch.sigmoid(-p) * torch.where(p.isinf(), 0.0, gap)
        # sigmoid(q) - sigmoid(p), as a product that stays accurate when both are saturated.
        sign = torch.where(gap < 0, -1.0, 1.0)
        d_q = -sign * torch.sigmoid(sign * q) * torch.sigmoid(-sign * p) * torch.expm1(-sign * gap)
        return grad * d_p, grad * d_q


def _gap(p: Tensor, q: Tensor) -> Tensor:
    """Return q - p, which is 0 for equal infinities."""
    return torch.where(p.isinf() & (p == q), 0.0, q - p)


def _capacitance(factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the two blocks of Q in QR = [factor; I], and log det(I + factor.T @ factor).

    Forming that product for Cholesky would square the condition number, and can overflow.
    """
    *batch, size, rank = factor.shape
    identity = torch.eye(rank, dtype=factor.dtype, device=factor.device).expand(*batch, rank, rank)
    q, r = torch.linalg.qr(torch.cat([factor, identity], dim=-2))
    return q[..., :size, :], q[..., size:, :], 2 * _log_diagonal(r).sum(-1)


def _inverse_std(logvar: Tensor) -> Tensor:
    # Clamp to a finite value, so that equal means give 0 and not NaN when the variance collapses.
    largest = math.floor(math.log(torch.finfo(logvar.dtype).max))
    return torch.exp((-0.5 * logvar).clamp_max(largest))


def _log_diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1).abs().log()


def _sum_of_squares(matrix: Tensor) -> Tensor:
    return matrix.square().sum((-2, -1))
