"""The MDN head and its losses in one pass, with analytic gradients.

The plain path writes some thirty tensors of frames × components × dimensions to memory, and
reads them back for the backward pass. Here the frames go through in chunks that stay in cache,
and each chunk's gradients are finished while it is there. Frames are the innermost dimension,
so that every operation, sums over components included, runs on long contiguous rows.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ampkit.numerics._mdn import HALF_LOG_2PI

# Projected values in a chunk. A GPU gains nothing from its cache here, and pays for each launch.
_CPU_CHUNK, _GPU_CHUNK = 900_000, 2**25
# Smaller shares are dropped: they would be denormal in the matmuls, which many CPUs run slowly.
_NEGLIGIBLE = 1e-25


@dataclass(frozen=True)
class MixtureShape:
    components: int
    dimensions: int
    dim_wise: bool
    log_sigma_min: float


def fused_mdn_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    target: Tensor,
    error_weight: Tensor,
    shape: MixtureShape,
) -> tuple[Tensor, Tensor]:
    """Return the NLL and the mixture mean's squared error, averaged over frames and dimensions.

    `hidden` is (N, H), `target` (N, D) and `error_weight` (D,). `weight` and `bias` hold the
    rows of the weight logits, log sigma and mu, in that order. Only the sum of the two results
    has the right gradient: both ride on the first, because separate ones would cost twice.
    """
    total, error = _FusedLosses.apply(hidden, weight, bias, target, error_weight, shape)
    return total - error, error


class _FusedLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        target: Tensor,
        error_weight: Tensor,
        shape: MixtureShape,
    ) -> tuple[Tensor, Tensor]:
        learning = any(ctx.needs_input_grad)
        by_hidden, by_weight = torch.empty_like(hidden), torch.zeros_like(weight)
        by_bias, sums = torch.zeros_like(bias), hidden.new_zeros(2)
        budget = _CPU_CHUNK if hidden.device.type == "cpu" else _GPU_CHUNK
        size = max(64, budget // len(weight) // 16 * 16)
        chunks = zip(hidden.split(size), target.split(size), by_hidden.split(size), strict=True)
        for x, y, by_x in chunks:
            rows = torch.addmm(bias.unsqueeze(1), weight, x.T)
            sums += _losses_in_place(rows, y.T.contiguous(), error_weight.unsqueeze(1), shape)
            if learning:
                torch.mm(rows.T, weight, out=by_x)
                by_weight.addmm_(rows, x)
                by_bias += rows.sum(1)
        ctx.count = target.numel()
        ctx.save_for_backward(by_hidden, by_weight, by_bias)
        nll, error = sums / ctx.count
        ctx.mark_non_differentiable(error := error.clone())
        return nll + HALF_LOG_2PI + error, error

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # The loss scale enters here, in fp32, before anything is rounded to half precision.
        return *(saved * (grad / ctx.count) for saved in ctx.saved_tensors), None, None, None


def _losses_in_place(rows: Tensor, y: Tensor, error_weight: Tensor, shape: MixtureShape) -> Tensor:
    """Return the two losses summed over a chunk, and overwrite `rows` with their gradient.

    With weights pi, responsibilities r, z = (y - mu) / sigma, the mixture mean m and
    pull = 2 w pi (m - y), the gradients are:

        logits: pi - r + pull (mu - m)      log sigma: r (1 - z²)      mu: pull - r z / sigma
    """
    size, frames = shape.components * shape.dimensions, rows.shape[1]
    parts = rows.split([len(rows) - 2 * size, size, size])
    logits, log_sigma, mu = (part.view(shape.components, -1, frames) for part in parts)

    above_floor = torch.ge(log_sigma, shape.log_sigma_min, out=torch.empty_like(log_sigma))
    log_precision = log_sigma.clamp_min_(shape.log_sigma_min).neg_()
    precision = log_precision.exp()
    z = (y - mu).mul_(precision)
    scores = log_precision.addcmul_(z, z, value=-0.5)
    scores = scores if shape.dim_wise else scores.sum(1, keepdim=True)
    pi, log_total = _softmax_and_logsumexp(logits)
    r, log_evidence = _softmax_and_logsumexp(scores.add_(logits))
    nll = log_total.sub_(log_evidence).sum()

    mean = (pi * mu).sum(0)
    miss = mean - y
    weighted_miss = miss * error_weight
    pull = pi * (2 * weighted_miss)

    torch.sub(pi, r, out=logits)
    if shape.dim_wise:
        logits.addcmul_(pull, mu.sub_(mean))
    else:
        logits += mu.sub_(mean).mul_(pull).sum(1, keepdim=True)
    rz = r * z
    torch.addcmul(pull, rz, precision, value=-1, out=mu)
    # This gradient is at most 1, so the minimum only stops a floored sigma from sinking further.
    torch.addcmul(r, rz, z, value=-1, out=log_sigma).clamp_max_(above_floor)
    return torch.stack([nll, miss.mul_(weighted_miss).sum()])


def _softmax_and_logsumexp(scores: Tensor) -> tuple[Tensor, Tensor]:
    shares = torch.threshold_(scores.softmax(0), _NEGLIGIBLE, 0.0)
    # The largest share is exp(largest score - logsumexp), which saves a second pass of exp.
    return shares, scores.amax(0).sub_(shares.amax(0).log_())
