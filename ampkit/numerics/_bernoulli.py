"""KL divergence between Bernoulli distributions, from logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ampkit.numerics._islands import common_float, fp32_island
from ampkit.numerics._series import exp_excess


@fp32_island
def bernoulli_kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """Return KL(p || q) per element. A logit of p may be ±inf, which is a hard target."""
    return _BernoulliKL.apply(*torch.broadcast_tensors(*common_float(p_logits, q_logits)))


class _BernoulliKL(torch.autograd.Function):
    """Autograd's own gradients would meet 0 × inf at hard targets and cancel near p = q."""

    generate_vmap_rule = True

    @staticmethod
    def forward(p: Tensor, q: Tensor) -> Tensor:
        # Swapping the outcomes changes nothing, so let the first be p's rarer one: its
        # probability is then never rounded to 1.
        p, q = -p.abs(), torch.where(p > 0, -q, q)
        rare, usual, gap = torch.sigmoid(p), torch.sigmoid(-p), _gap(p, q)
        rare_term = torch.where(rare == 0, 0.0, rare * (logsigmoid(p) - logsigmoid(q)))
        far = rare_term + usual * (logsigmoid(-p) - logsigmoid(-q))
        # For close logits those two terms cancel. This form sums two that are not negative.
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
        by_p = -torch.sigmoid(p) * torch.sigmoid(-p) * torch.where(p.isinf(), 0.0, gap)
        # sigmoid(q) - sigmoid(p), as a product that keeps its digits when both are saturated.
        sign = torch.where(gap < 0, -1.0, 1.0)
        by_q = -sign * torch.sigmoid(sign * q) * torch.sigmoid(-sign * p) * torch.expm1(-sign * gap)
        return grad * by_p, grad * by_q


def _gap(p: Tensor, q: Tensor) -> Tensor:
    """Return q - p, which is 0 for equal infinities."""
    return torch.where(p.isinf() & (p == q), 0.0, q - p)
