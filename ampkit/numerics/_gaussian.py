"""KL divergences between Gaussians, in closed form."""

import math

import torch
from torch import Tensor

from ampkit.numerics._cholesky import stable_cholesky
from ampkit.numerics._islands import common_float, fp32_island
from ampkit.numerics._series import exp_excess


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
    # Grouped so that no term is negative: trace - D - log det would cancel for close Gaussians.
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
    No D × D matrix is formed. Its terms cancel, so they are taken in float64 where the device has
    it; that holds until q's diagonal falls to about exp(-45) of its factor's variance.
    """
    inputs = common_float(p_mean, p_factor, p_logvar, q_mean, q_factor, q_logvar)
    wide = inputs if p_mean.device.type == "mps" else [x.double() for x in inputs]
    p_mean, p_factor, p_logvar, q_mean, q_factor, q_logvar = wide
    whiten = _inverse_std(q_logvar)[..., None]
    top, bottom, q_logdet = _capacitance(q_factor * whiten)
    *_, p_logdet = _capacitance(p_factor * _inverse_std(p_logvar)[..., None])

    def mahalanobis(columns: Tensor) -> Tensor:
        # Woodbury's |v|² - |top.T @ v|² cancels when the factor dominates; squares cannot.
        weights = top.mT @ columns
        return _sum_of_squares(columns - top @ weights) + _sum_of_squares(bottom @ weights)

    log_ratio = p_logvar - q_logvar
    diagonal = (exp_excess(log_ratio) - log_ratio.exp() * top.square().sum(-1)).sum(-1)
    shift = mahalanobis((p_mean - q_mean)[..., None] * whiten)
    total = diagonal + mahalanobis(p_factor * whiten) + shift + q_logdet - p_logdet
    return 0.5 * total.clamp_min(0).to(inputs[0].dtype)


def _capacitance(factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the two blocks of Q in QR = [factor; I], and log det(I + factor.T @ factor).

    Forming that product for Cholesky would square the condition number, and can overflow.
    """
    *batch, size, rank = factor.shape
    identity = torch.eye(rank, dtype=factor.dtype, device=factor.device).expand(*batch, rank, rank)
    q, r = torch.linalg.qr(torch.cat([factor, identity], dim=-2))
    return q[..., :size, :], q[..., size:, :], 2 * _log_diagonal(r).sum(-1)


def _inverse_std(logvar: Tensor) -> Tensor:
    # Kept finite, so that equal means are at distance 0 even when the variance has collapsed.
    largest = math.floor(math.log(torch.finfo(logvar.dtype).max))
    return torch.exp((-0.5 * logvar).clamp_max(largest))


def _log_diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1).abs().log()


def _sum_of_squares(matrix: Tensor) -> Tensor:
    return matrix.square().sum((-2, -1))
