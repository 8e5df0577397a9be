"""The training losses, on the plain path and the fused one."""

import math

import torch
from torch import Tensor
from torch.nn.functional import linear

from ampkit.numerics import MDNHead, bernoulli_kl, fp32_island, mdn_nll
from ampkit.precision.path import on_plain_path
from ampkit.recipes.mdn_svs.fused import MixtureShape, fused_mdn_losses


def tie_voicing(head: MDNHead, column: int) -> None:
    """Give all components one mean in `column`. Equal gradients then keep them equal."""
    for parameter in head.mu.parameters():
        rows = _by_component(head, parameter.detach())
        rows[1:, column] = rows[0, column]


@fp32_island
def mixture_losses(
    head: MDNHead, hidden: Tensor, target: Tensor, error_weight: Tensor, voicing: int | None
) -> dict[str, Tensor]:
    """Return `nll`, `mean_error` and `voicing`, for (N, H) states and (N, D) targets.

    Likelihood alone moves the means slowly, since a wide component gets small gradients; the
    squared error of the mixture mean, weighted by the (D,) `error_weight`, does not wait for it.

    Column `voicing` is left out of both: a Gaussian on a flag collapses. Its mean is trained as
    a logit, against the sign of its target. With None it is a column like any other.
    """
    continuous, weights = _without(target, voicing, 1), _without(error_weight, voicing, 0)
    path = _plain if on_plain_path() else _fused
    nll, mean_error = path(head, hidden, continuous, weights, voicing)
    terms = {"nll": nll, "mean_error": mean_error}
    if voicing is not None:
        weight, bias = (_by_component(head, p)[:, voicing].mean(0) for p in head.mu.parameters())
        logit = linear(hidden, weight.unsqueeze(0), bias.unsqueeze(0)).squeeze(1)
        terms["voicing"] = bernoulli_kl(target[:, voicing] * math.inf, logit).mean()
    return terms


def _plain(
    head: MDNHead, hidden: Tensor, target: Tensor, error_weight: Tensor, voicing: int | None
) -> tuple[Tensor, Tensor]:
    mixture = head(hidden)
    logits, log_sigma, mu = (_without(x, voicing, 2) if x.dim() == 3 else x for x in mixture)
    nll = mdn_nll(logits, log_sigma, mu, target, log_sigma_min=head.log_sigma_min)
    miss = _without(mixture.mean(), voicing, 1) - target
    return nll.sum() / target.numel(), (error_weight * miss * miss).mean()


def _fused(
    head: MDNHead, hidden: Tensor, target: Tensor, error_weight: Tensor, voicing: int | None
) -> tuple[Tensor, Tensor]:
    def rows(logits: Tensor, *others: Tensor) -> Tensor:
        wide = [logits, *others] if head.dim_wise else others
        kept = [_without(_by_component(head, x), voicing, 1).flatten(0, 1) for x in wide]
        return torch.cat(kept if head.dim_wise else [logits, *kept])

    weight = rows(head.log_pi.weight, head.log_sigma.weight, head.mu.weight)
    bias = rows(head.log_pi.bias, head.log_sigma.bias, head.mu.bias)
    shape = MixtureShape(head.components, target.shape[1], head.dim_wise, head.log_sigma_min)
    return fused_mdn_losses(hidden, weight, bias, target, error_weight, shape)


def _by_component(head: MDNHead, rows: Tensor) -> Tensor:
    return rows.unflatten(0, (head.components, head.out_features))


def _without(x: Tensor, index: int | None, dim: int) -> Tensor:
    if index is None:
        return x
    before, _, after = x.tensor_split([index, index + 1], dim)
    return torch.cat([before, after], dim)
