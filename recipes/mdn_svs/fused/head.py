"""The MDN head and its losses in one pass, with analytic gradients.

With weights pi, responsibilities r, z = (mu - y) / sigma, and the mixture mean's miss m - y, whose
cost has the slope s, the gradients are:

    logits: pi - r + s pi (mu - m)      log sigma: r (1 - z²)      mu: s pi + r z / sigma

In fp32 on a CPU, head_kernel.py computes them. The torch operations here serve other devices.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import softplus

from ampkit.numerics import MDNHead
from ampkit.numerics.mdn import HALF_LOG_2PI
from ampkit.precision.execution import Fusable


@dataclass(frozen=True)
class Costs:
    """What is added to the likelihood. losses.py defines each term."""

    error_weight: Tensor | None = None  # (2, D): of each column's squared and absolute error.
    voicing: int | None = None  # The column that is trained as a logit.
    voicing_weight: float = 1.0


class Problem(NamedTuple):
    """A head's weights, with rows for the logits, log sigma and mu, and what it should predict."""

    hidden: Tensor  # (N, H)
    weight: Tensor
    bias: Tensor
    target: Tensor  # (N, D)
    shares: Tensor  # (N,): each frame's weight in the losses.
    components: int
    log_sigma_min: float
    costs: Costs
    backward_dtype: torch.dtype  # The dtype of the two matmuls in the backward pass.


class Solution(NamedTuple):
    """A `Problem`'s losses, summed over columns, and the gradients of their total."""

    losses: Tensor  # (3,): the NLL without its constant, the mean's error and the voicing's.
    miss: Tensor  # (N, D): the mixture mean less the target.
    d_hidden: Tensor
    d_weight: Tensor
    d_bias: Tensor


def fused_losses(
    head: MDNHead, hidden: Tensor, target: Tensor, shares: Tensor, costs: Costs, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the NLL, the mean's error, the voicing loss and the mean's miss, as losses.py does.

    Only the sum of the three losses has the right gradient. The first carries the gradient of all,
    since separate ones would cost three times as much. `dtype` is that of the step's matmuls.
    """
    layers = (head.log_pi, head.log_sigma, head.mu)
    weight, bias = torch.cat([x.weight for x in layers]), torch.cat([x.bias for x in layers])
    # Use half precision in the backward pass only for bf16, which has fp32's range. In fp16, a
    # gradient such as z / sigma would overflow.
    backward = dtype if dtype == torch.bfloat16 else hidden.dtype
    settings = (head.components, head.log_sigma_min, costs, backward)
    return _FusedLosses.apply(hidden, weight, bias, target, shares, *settings)


class _FusedLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *fields: Any) -> tuple[Tensor, ...]:
        problem = Problem(*fields)
        if problem.hidden.is_cpu and problem.hidden.dtype == torch.float32:
            # Imported late, since numba takes a while and a GPU has no use for it.
            from ampkit.recipes.mdn_svs.fused.head_kernel import solve_in_chunks

            solution = solve_in_chunks(problem, gradients=any(ctx.needs_input_grad))
        else:
            solution = _solve(problem)
        ctx.columns = _likelihood_columns(problem)
        ctx.save_for_backward(solution.d_hidden, solution.d_weight, solution.d_bias)
        ctx.set_materialize_grads(False)
        nll, error, voicing = solution.losses / ctx.columns
        ctx.mark_non_differentiable(error, voicing, solution.miss)
        return nll.add(problem.shares.sum(), alpha=HALF_LOG_2PI), error, voicing, solution.miss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        # The loss scale enters here, in fp32, before anything is rounded to fp16.
        scale = (gradient / ctx.columns).view(1)
        return *(saved * scale for saved in ctx.saved_tensors), *[None] * 6


def _likelihood_columns(problem: Problem) -> int:
    return problem.target.shape[1] - (problem.costs.voicing is not None)


def voicing_weight(problem: Problem) -> float:
    """Return the voicing's weight among losses that are yet to be averaged over columns."""
    return problem.costs.voicing_weight * _likelihood_columns(problem)


def voicing_sign(target: Tensor) -> Tensor:
    """Return 1 or -1, never 0. Unlike `torch.sign`, it gives NaN for what is not finite."""
    return (target - target).add_(1).copysign_(target)


def _solve(problem: Problem) -> Solution:
    hidden, weight, costs = problem.hidden, problem.weight, problem.costs
    losses, miss, gradient = mixture_gradients.choose()(
        torch.addmm(problem.bias, hidden, weight.T),
        problem.target,
        problem.shares,
        problem.components,
        problem.log_sigma_min,
        costs.error_weight,
        costs.voicing,
        voicing_weight(problem),
    )
    d_bias, gradient = gradient.sum(0), gradient.to(problem.backward_dtype)
    d_hidden, d_weight = gradient @ weight.to(gradient), gradient.T @ hidden.to(gradient)
    return Solution(losses, miss, d_hidden, d_weight, d_bias)


@Fusable
def mixture_gradients(
    rows: Tensor,
    target: Tensor,
    shares: Tensor,
    components: int,
    log_sigma_min: float,
    error_weight: Tensor | None,
    voicing: int | None,
    voicing_weight: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three losses, the mean's miss, and the gradient for `rows`, the head's outputs."""
    width = components * target.shape[1]
    parts = rows.split([rows.shape[1] - 2 * width, width, width], 1)
    logits, log_sigma, mu = (x.unflatten(1, (components, -1)) for x in parts)
    mu.unbind(1)  # Makes the number of components static when compiled, so that its sums unroll.
    floored, log_sigma = log_sigma < log_sigma_min, log_sigma.clamp_min(log_sigma_min)
    sigma, offset = log_sigma.exp(), mu - target[:, None]
    z = offset / sigma
    distance = log_sigma.addcmul_(z, z, value=0.5)
    if voicing is not None:
        distance[..., voicing].zero_()
        offset[..., voicing].zero_()
    joint = logits.shape != mu.shape
    pi, r, nll = _posterior(logits, distance.sum(2, keepdim=True) if joint else distance)
    del log_sigma, distance

    miss, pull_to_target = (pi * offset).sum(1), r * z
    d_logits, d_log_sigma = pi - r, torch.addcmul(r, pull_to_target, z, value=-1)
    # Below its floor, sigma gets only a gradient that would raise it.
    d_log_sigma.masked_fill_(floored.logical_and_(d_log_sigma > 0), 0)
    d_mu = pull_to_target.div_(sigma)
    del sigma, z, r

    losses = rows.new_zeros(3, len(rows))
    losses[0] = nll.sum((1, 2))
    if error_weight is not None:
        squared, absolute = error_weight[0] * miss, error_weight[1]
        rate = torch.addcmul(squared, absolute, miss.sign())
        losses[1] = (rate * miss).sum(1)
        pull = pi * rate.add_(squared)[:, None]
        d_mu += pull
        shift = offset.sub_(miss[:, None]).mul_(pull)
        d_logits += shift.sum(2, keepdim=True) if joint else shift
    if voicing is not None:
        sign = voicing_sign(target[:, voicing])
        wrong = mu[..., voicing].mean(1).mul_(sign).neg_()
        losses[2] = softplus(wrong).mul_(voicing_weight)
        d_mu[..., voicing] = wrong.sigmoid_().mul_(sign).mul_(-voicing_weight / components)[:, None]
        d_log_sigma[..., voicing].zero_()
        if not joint:  # It is already 0 but for rounding, which Adam would magnify.
            d_logits[..., voicing].zero_()
    gradient = torch.cat([x.flatten(1) for x in (d_logits, d_log_sigma, d_mu)], 1)
    return (losses * shares).sum(1), miss, gradient.mul_(shares[:, None])


def _posterior(logits: Tensor, distance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights, the responsibilities and the NLL, from each component's own NLL."""
    # Subtract the least first: for a distant target, the weights would be lost in rounding.
    least, log_pi = distance.amin(1, keepdim=True), logits.log_softmax(1)
    scores = (least - distance).add_(log_pi)
    log_r = scores.log_softmax(1)
    # Any score less its log softmax is their logsumexp, which by itself would take ten launches.
    nll = least.sub_(scores.amax(1, keepdim=True)).add_(log_r.amax(1, keepdim=True))
    return log_pi.exp_(), log_r.exp_(), nll
