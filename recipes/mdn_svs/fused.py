"""The MDN head and its losses in one pass, with analytic gradients.

The plain path writes some thirty tensors of frames × components × dimensions to memory, and
reads them back for the backward pass. Here the frames go through in chunks that stay in cache,
and each chunk's gradients are finished while it is there. Frames are the innermost dimension,
so that every operation, sums over components included, runs on long contiguous rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ampkit.numerics.mdn import HALF_LOG_2PI
from ampkit.precision.execution import Fusable

# The number of head outputs in a chunk. A GPU's chunks are large, since extra kernel launches cost
# more than staying in cache saves.
_CPU_CHUNK, _GPU_CHUNK = 1_200_000, 2**25
# Smaller probabilities become 0. They would cause denormals in the matmuls, which slow many CPUs.
_NEGLIGIBLE = 1e-25


class HeadSettings(NamedTuple):
    """The settings of an `MDNHead` that the fused losses need."""

    components: int
    dim_wise: bool
    log_sigma_min: float
    backward_dtype: torch.dtype  # The dtype of the two matmuls in the backward pass.


def fused_mdn_losses(
    hidden: Tensor,
    layers: Sequence[Sequence[Tensor]],
    target: Tensor,
    error_weight: Tensor,
    settings: HeadSettings,
) -> tuple[Tensor, Tensor]:
    """Return the NLL and the mixture mean's squared error, averaged over frames and dimensions.

    `hidden` is (N, H), `target` (N, D) and `error_weight` (D,). `layers` are the weights and
    biases that project to the weight logits, log sigma and mu, with rows by component. Only the
    sum of the two results has the right gradient. The first carries the gradient of both, since
    computing them separately would cost twice as much.
    """
    weight, bias = (_stack(settings.components, *parts) for parts in zip(*layers, strict=True))
    total, error = _FusedLosses.apply(hidden, weight, bias, target, error_weight, settings)
    return total - error, error


def _stack(components: int, logits: Tensor, log_sigma: Tensor, mu: Tensor) -> Tensor:
    # Softmax ignores a shift, so the first component's logits can be 0, and need no matmul.
    logits = logits.unflatten(0, (components, -1))
    return torch.cat([(logits[1:] - logits[0]).flatten(0, 1), -log_sigma, mu])


class _FusedLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        target: Tensor,
        error_weight: Tensor,
        settings: HeadSettings,
    ) -> tuple[Tensor, Tensor]:
        # The number of rows for the first component's logits, which are all 0.
        zeros = target.shape[1] if settings.dim_wise else 1
        budget = _CPU_CHUNK if hidden.device.type == "cpu" else _GPU_CHUNK
        size = max(64, budget // len(weight) // 16 * 16)
        d_hidden, d_weight, d_bias = map(torch.zeros_like, (hidden, weight, bias))
        sums, ceiling = hidden.new_zeros(2), hidden.new_full((), -settings.log_sigma_min)
        losses, backward_weight = mdn_losses.choose(), weight.to(settings.backward_dtype)
        # Fold the bias into the matmul as one more input, padded to 4 columns for tensor cores.
        affine = pad(torch.cat([weight, bias[:, None]], dim=1), (0, 3))
        for x, y, d_x in zip(*(x.split(size) for x in (hidden, target, d_hidden)), strict=True):
            rows = x.new_empty(zeros + len(weight), len(x))
            rows[:zeros] = 0
            projected = torch.mm(affine, pad(x, (0, 4), value=1.0).T, out=rows[zeros:])
            both = losses(rows, settings.components, y.T.contiguous(), error_weight, ceiling)
            sums += both.sum((1, 2))
            if any(ctx.needs_input_grad):
                d_bias += projected.sum(1)
                gradient = projected.to(backward_weight.dtype)
                d_x.copy_(gradient.T @ backward_weight)
                d_weight += gradient @ x.to(backward_weight.dtype)
        ctx.count = target.numel()
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        nll, error = sums / ctx.count
        error = error.clone()
        ctx.mark_non_differentiable(error)
        return nll + HALF_LOG_2PI + error, error

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # The loss scale enters here, in fp32, before anything is rounded to fp16.
        return *(saved * (grad / ctx.count) for saved in ctx.saved_tensors), None, None, None


@Fusable
def mdn_losses(
    rows: Tensor, components: int, y: Tensor, error_weight: Tensor, ceiling: Tensor
) -> Tensor:
    """Return the two losses as (2, D, frames), and overwrite `rows` with their gradients.

    The rows are the logits, -log sigma and mu, each by component, and `y` is (D, frames).
    """
    height = components * len(y)
    parts = [rows[: -2 * height], rows[-2 * height : -height], rows[-height:]]
    compiled = torch.compiler.is_compiling()
    if compiled:  # The compiler cannot fuse in-place writes to slices, so write back once instead.
        parts = [x.clone() for x in parts]
    logits, log_precision, mu = (x.unflatten(0, (components, -1)) for x in parts)
    mu.unbind()  # Makes the number of components static when compiled, so that its sums unroll.
    losses = _differentiate(logits, log_precision, mu, y, error_weight, ceiling)
    if compiled:
        rows.copy_(torch.cat(parts))
    return losses


def _differentiate(
    logits: Tensor,
    log_precision: Tensor,
    mu: Tensor,
    y: Tensor,
    error_weight: Tensor,
    ceiling: Tensor,
) -> Tensor:
    """Compute the losses and gradients, in place where possible so that they stay in cache.

    With weights pi, responsibilities r, z = (mu - y) / sigma, the mixture mean m and
    pull = 2 w pi (m - y), the gradients are:

        logits: pi - r + pull (mu - m)      -log sigma: r (z² - 1)      mu: pull + r z / sigma
    """
    joint = logits.shape[1] == 1
    # A lower bound for the gradient of -log sigma: -1 where sigma is above its floor, and otherwise
    # 0.
    least = torch.gt(log_precision, ceiling, out=torch.empty_like(log_precision)).sub_(1)
    precision, offset = log_precision.clamp_max_(ceiling).exp(), mu.sub_(y)
    z = offset * precision
    scores = log_precision.addcmul_(z, z, value=-0.5)
    pi, log_total = _softmax_and_logsumexp(logits)
    r, log_evidence = _softmax_and_logsumexp(
        (scores.sum(1, keepdim=True) if joint else scores).add_(logits)
    )
    nll = log_total.sub_(log_evidence)

    miss = torch.mul(pi, offset, out=log_precision).sum(0)
    weighted_miss = miss * error_weight[:, None]
    torch.sub(pi, r, out=logits)
    pull = torch.mul(pi, 2 * weighted_miss, out=log_precision)
    if joint:
        logits += offset.sub_(miss).mul_(pull).sum(1, keepdim=True)
    else:
        logits.addcmul_(pull, offset.sub_(miss))
    torch.addcmul(pull, precision.mul_(r), z, out=mu)
    # The gradient for -log sigma, r (z² - 1), is at least -1, so the clamp acts only where sigma
    # is floored. There `least` is 0, which stops sigma from sinking further.
    torch.mul(r, z, out=log_precision).mul_(z).sub_(r).clamp_min_(least)
    return torch.stack([nll.expand_as(y) / len(y) if joint else nll, miss.mul_(weighted_miss)])


def _softmax_and_logsumexp(scores: Tensor) -> tuple[Tensor, Tensor]:
    shares = torch.threshold_(scores.softmax(0), _NEGLIGIBLE, 0.0)
    # The largest share is exp(largest score - logsumexp), which saves a second pass of exp.
    return shares, scores.amax(0).sub_(shares.amax(0).log_())
