"""The losses of an MDN head, on the plain path and the fused one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ampkit.numerics import MDNHead, bernoulli_kl, fp32_island, mdn_nll
from ampkit.numerics.islands import matmul_dtype
from ampkit.precision.execution import on_plain_path
from ampkit.recipes.mdn_svs.fused.head import Costs, fused_losses, voicing_sign


class HeadLosses(NamedTuple):
    """Three losses, which must be minimised as one sum, and the mixture mean less the target."""

    nll: Tensor
    mean_error: Tensor
    voicing: Tensor
    miss: Tensor  # (N, D), with no gradient. The voicing column means nothing.


def tie_voicing(head: MDNHead, column: int) -> None:
    """Give all components one mean in `column`. Equal gradients then keep them equal."""
    for parameter in head.mu.parameters():
        rows = parameter.detach().unflatten(0, (head.components, head.out_features))
        rows[1:, column] = rows[0, column]


def head_losses(
    head: MDNHead, hidden: Tensor, target: Tensor, shares: Tensor, costs: Costs
) -> HeadLosses:
    """Score (N, H) states against (N, D) targets. Frames are summed with the weights `shares`.

    The likelihood alone moves the means slowly, since a wide component gets small gradients. The
    error of the mixture mean, squared and absolute, speeds that up. Both are averaged over columns.

    The voicing column is left out of both, since a Gaussian collapses on a binary target. Its mean
    is trained as a logit against the sign of its target.
    """
    if on_plain_path():
        return _plain(head, hidden, target, shares, costs)
    dtype = matmul_dtype(head, hidden.device)
    return HeadLosses(*fp32_island(fused_losses)(head, hidden, target, shares, costs, dtype))


@fp32_island
def _plain(
    head: MDNHead, hidden: Tensor, target: Tensor, shares: Tensor, costs: Costs
) -> HeadLosses:
    mixture, column = head(hidden), costs.voicing
    logits, log_sigma, mu = (_without(x, column) if x.dim() == 3 else x for x in mixture)
    continuous, miss = _without(target, column), mixture.mean() - target
    nll = mdn_nll(logits, log_sigma, mu, continuous, log_sigma_min=head.log_sigma_min)
    nll = (nll.sum(1) if head.dim_wise else nll) / continuous.shape[1]
    error = voicing = torch.zeros_like(nll)
    if costs.error_weight is not None:
        squared, absolute = costs.error_weight
        error = _without(squared * miss * miss + absolute * miss.abs(), column).mean(1)
    if column is not None:
        logit, sign = mixture.mu[..., column].mean(1), voicing_sign(target[:, column])
        voicing = costs.voicing_weight * bernoulli_kl(sign * math.inf, logit)
    nll, error, voicing = ((x * shares).sum() for x in (nll, error, voicing))
    return HeadLosses(nll, error, voicing, miss.detach())


def _without(x: Tensor, column: int | None) -> Tensor:
    return x if column is None else torch.cat([x[..., :column], x[..., column + 1 :]], -1)
