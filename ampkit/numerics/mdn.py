"""Mixture density networks: the likelihood, and a head that predicts a mixture."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ampkit.numerics.islands import common_float, fp32_island

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


@fp32_island
def mdn_nll(
    logit_pi: Tensor, log_sigma: Tensor, mu: Tensor, target: Tensor, *, log_sigma_min: float = -7.0
) -> Tensor:
    """Return the negative log-likelihood of `target` under a mixture of diagonal Gaussians.

    `log_sigma` and `mu` are (B, T, G, D), and `target` is (B, T, D). Weights shaped (B, T, G)
    mix whole vectors and give (B, T); weights shaped (B, T, G, D) mix each dimension separately
    and give (B, T, D). (B, T) may be any leading dimensions.

    `log_sigma` is floored at `log_sigma_min`. Below the floor it still gets any gradient that
    would raise it. Nothing else is clipped.
    """
    _check_shapes(logit_pi, log_sigma, mu, target)
    logit_pi, log_sigma, mu, target = common_float(logit_pi, log_sigma, mu, target)
    log_sigma = _Floor.apply(log_sigma, log_sigma_min)
    z = (target.unsqueeze(-2) - mu) * torch.exp(-log_sigma)
    log_prob = -0.5 * z * z - (log_sigma + HALF_LOG_2PI)
    joint = logit_pi.dim() < mu.dim()
    if joint:
        log_prob, logit_pi = log_prob.sum(-1, keepdim=True), logit_pi.unsqueeze(-1)
    # Subtract the maximum first: for a distant target, the weights would be lost in rounding.
    best = log_prob.detach().amax(-2, keepdim=True).nan_to_num(neginf=0.0)
    nll = -best.squeeze(-2) - torch.logsumexp((log_prob - best) + logit_pi.log_softmax(-2), -2)
    return nll.squeeze(-1) if joint else nll


def _check_shapes(logit_pi: Tensor, log_sigma: Tensor, mu: Tensor, target: Tensor) -> None:
    # Broadcasting would turn most of these mistakes into a wrong loss instead of an error.
    if (
        mu.dim() < 2
        or log_sigma.shape != mu.shape
        or logit_pi.shape not in (mu.shape, mu.shape[:-1])
        or target.shape != (*mu.shape[:-2], mu.shape[-1])
    ):
        shapes = ", ".join(str(tuple(x.shape)) for x in (logit_pi, log_sigma, mu, target))
        raise ValueError(
            "mdn_nll needs logit_pi (B, T, G) or (B, T, G, D), log_sigma and mu (B, T, G, D) "
            f"and target (B, T, D), but got {shapes}."
        )


class _Floor(torch.autograd.Function):
    """clamp_min, except that a value under the floor keeps a gradient that would raise it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, floor: float) -> Tensor:
        return x.clamp_min(floor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        x, floor = inputs
        ctx.save_for_backward(x < floor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (under,) = ctx.saved_tensors
        return grad.masked_fill(under & (grad > 0), 0.0), None


class Mixture(NamedTuple):
    """A mixture of Gaussians from `MDNHead`. The fields are `mdn_nll`'s first three arguments."""

    logit_pi: Tensor  # (..., G), or (..., G, D) if dimension-wise
    log_sigma: Tensor  # (..., G, D), floored
    mu: Tensor  # (..., G, D)

    def mean(self) -> Tensor:
        """Return the mixture's mean, (..., D)."""
        return (self._logits().softmax(-2) * self.mu).sum(-2)

    def heaviest(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the sigma of the component with the largest weight, (..., D)."""
        return self._component(self._logits())

    def sample(self, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw one sample, (..., D)."""
        logits = self._logits()
        # The Gumbel-max trick picks a component with no reshaping and no host sync.
        gumbel = -torch.empty_like(logits).exponential_(generator=generator).log()
        mu, sigma = self._component(logits + gumbel)
        return mu + sigma * torch.empty_like(mu).normal_(generator=generator)

    def _logits(self) -> Tensor:
        joint = self.logit_pi.dim() < self.mu.dim()
        return self.logit_pi.unsqueeze(-1) if joint else self.logit_pi

    def _component(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        index = scores.argmax(-2, keepdim=True).expand_as(self.mu[..., :1, :])
        mu, log_sigma = self.mu.gather(-2, index), self.log_sigma.gather(-2, index)
        return mu.squeeze(-2), log_sigma.squeeze(-2).exp()


class MDNHead(nn.Module):
    """Project (..., in_features) to a mixture of `components` Gaussians over `out_features`.

    The projections run in fp32 too: between 1 and 2, bf16 has a spacing of 8e-3, nine times the
    default floor of sigma. Parameters have the names and layout of nnsvs's `MDNLayer`.
    Give `mdn_nll` the same `log_sigma_min`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        components: int,
        *,
        dim_wise: bool = False,
        log_sigma_min: float = -7.0,
    ) -> None:
        super().__init__()
        self.out_features, self.components = out_features, components
        self.dim_wise, self.log_sigma_min = dim_wise, log_sigma_min
        self.log_pi = nn.Linear(in_features, components * (out_features if dim_wise else 1))
        self.log_sigma = nn.Linear(in_features, components * out_features)
        self.mu = nn.Linear(in_features, components * out_features)

    @fp32_island
    def forward(self, x: Tensor) -> Mixture:
        x, _ = common_float(x, self.mu.weight)
        shape = (self.components, self.out_features)
        logit_pi = _project(self.log_pi, x)
        return Mixture(
            logit_pi.unflatten(-1, shape) if self.dim_wise else logit_pi,
            _Floor.apply(_project(self.log_sigma, x), self.log_sigma_min).unflatten(-1, shape),
            _project(self.mu, x).unflatten(-1, shape),
        )


def _project(layer: nn.Linear, x: Tensor) -> Tensor:
    if layer.weight.dtype == x.dtype:
        return layer(x)
    return nn.functional.linear(x, layer.weight.to(x.dtype), layer.bias.to(x.dtype))
