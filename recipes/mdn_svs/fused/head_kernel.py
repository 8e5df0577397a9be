"""The fused head on a CPU: a matmul, one numba kernel and two more matmuls for each chunk.

A chunk's outputs stay in cache until their gradients have been used. Frames are the innermost
dimension, so that every loop, sums over components included, is a vector loop over frames.
head.py gives the formulas.
"""

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ampkit.recipes.kernels import (
    Floats,
    arrays,
    compile_now,
    exp,
    f32,
    fill,
    in_parallel,
    inlined,
    kernel,
    log,
    to_bf16,
    total,
)
from ampkit.recipes.mdn_svs.fused.head import Problem, Solution, voicing_weight

# A thread works on this many frames at a time. A power of 2 would put all rows in the same few sets
# of the cache.
_BLOCK = 224
_BLOCKS_A_THREAD = 2  # In one chunk.
# Probabilities under exp of this become 0. They would cause denormals, which slow many CPUs.
_NEGLIGIBLE = -57.0


def solve_in_chunks(problem: Problem, *, gradients: bool) -> Solution:
    hidden, target, costs = problem.hidden, problem.target.contiguous(), problem.costs
    (frames, columns), dtype = target.shape, problem.backward_dtype
    # Softmax ignores a shift, so the first component's logits can be 0, and need no matmul.
    logits = len(problem.weight) - 2 * problem.components * columns
    zeros = logits // problem.components
    weight, bias = _shifted(problem.weight, zeros, logits), problem.bias
    narrow_weight, in_bf16 = weight.to(dtype), dtype == torch.bfloat16
    error_weight = torch.zeros(2, columns) if costs.error_weight is None else costs.error_weight
    voicing = -1 if costs.voicing is None else costs.voicing
    settings = (
        problem.components,
        f32(problem.log_sigma_min),
        voicing,
        f32(voicing_weight(problem)),
    )

    given = arrays(*(x.contiguous() for x in (bias, target, problem.shares, error_weight)))
    losses, miss = torch.zeros(3, frames), torch.empty(columns, frames)
    inputs, outputs = (*given, *settings), (losses.numpy(), miss.numpy())
    d_hidden = torch.empty_like(hidden)

    def run(start: int, stop: int, blocks: int) -> tuple[Tensor, Tensor]:
        """Solve a range of the frames, in chunks of `blocks`. Return the parameters' gradients."""
        d_weight, d_biases = torch.zeros_like(problem.weight), np.zeros((blocks, len(bias)), f32)
        d_projection, height = d_weight[zeros:], len(bias)
        space = torch.empty(height * min(blocks * _BLOCK, stop - start)).numpy()
        halves = torch.empty(len(space) if in_bf16 else 0, dtype=torch.uint16).numpy()
        for first in range(start, stop, blocks * _BLOCK):
            count = min(blocks * _BLOCK, stop - first)
            x, d_x = hidden[first : first + count], d_hidden[first : first + count]
            rows = space[: height * count].reshape(height, count)
            narrow = halves[: height * count].reshape(-1, count)
            rows[:zeros] = 0
            gradient = torch.mm(weight, x.T, out=torch.from_numpy(rows[zeros:]))
            results = (rows, narrow, *outputs, d_biases)
            in_parallel(_differentiate, -(-count // _BLOCK), 1, first, *inputs, *results)
            if gradients and in_bf16:
                gradient = torch.from_numpy(narrow[zeros:]).view(dtype)
                d_x.copy_(gradient.T @ narrow_weight)
                d_projection += gradient @ x.to(dtype)
            elif gradients:
                torch.mm(gradient.T, weight, out=d_x)
                d_projection.addmm_(gradient, x)
        return d_weight, torch.from_numpy(d_biases.sum(0))

    if in_bf16:  # oneDNN's bf16 matmuls plan for all the threads, so those share each stage.
        d_weight, d_bias = run(0, frames, _BLOCKS_A_THREAD * torch.get_num_threads())
    else:
        parts = in_parallel(run, frames, _BLOCK // 2, _BLOCKS_A_THREAD)
        d_weight, d_bias = (functools.reduce(Tensor.add_, x) for x in zip(*parts, strict=True))
    d_weight[:zeros] = -d_weight[zeros:logits].unflatten(0, (-1, zeros)).sum(0)
    return Solution(losses @ problem.shares, miss.T, d_hidden, d_weight, d_bias)


def _shifted(x: Tensor, zeros: int, logits: int) -> Tensor:
    """Subtract the first component's rows of logits from the others', and leave them out."""
    by_component = x[:logits].unflatten(0, (-1, zeros))
    return torch.cat([(by_component[1:] - by_component[0]).flatten(0, 1), x[logits:]])


@kernel
def _differentiate(
    start: int,
    stop: int,
    first: int,
    bias: Floats,
    target: Floats,
    shares: Floats,
    error_weight: Floats,
    components: int,
    floor: f32,
    voicing: int,
    voicing_weight: f32,
    rows: Floats,
    narrow: NDArray[np.uint16],
    losses: Floats,
    misses: Floats,
    d_biases: Floats,
) -> None:
    """Overwrite blocks `start` to `stop` of a chunk's `rows` with their gradients.

    The chunk begins at frame `first`. If `narrow` has rows, it gets the gradients in bf16. The
    columns of a group share their weights: each is its own group, or all are one.
    """
    columns = target.shape[1]
    sigmas = len(rows) - 2 * components * columns  # The first row of log sigma.
    means, groups = sigmas + components * columns, sigmas // components
    span = columns // groups
    for block in range(start, stop):
        a, b = block * _BLOCK, min((block + 1) * _BLOCK, rows.shape[1])
        here = slice(first + a, first + b)
        pi, r = np.empty((components, b - a), f32), np.empty((components, b - a), f32)
        work = np.empty((5, b - a), f32)
        share, y, slope, d_bias = shares[here], work[2], work[2], d_biases[block]
        for group in range(groups):
            for g in range(components):
                fill(r[g], f32(0))
                fill(pi[g], f32(0))
            for d in range(group * span, (group + 1) * span):
                if d != voicing:
                    _gather(target[here], d, y)
                    for g in range(components):
                        s, m = sigmas + g * columns + d, means + g * columns + d
                        _score(rows[s, a:b], bias[s], rows[m, a:b], bias[m], y, floor, r[g])
            for g in range(components):
                _add(rows[g * groups + group, a:b], bias[g * groups + group], pi[g])
            _posterior(pi, r, losses[0, here], work)
            for g in range(components):
                _weigh(pi[g], r[g], work, share, rows[g * groups + group, a:b])

            for d in range(group * span, (group + 1) * span):
                miss = misses[d, here]
                fill(miss, f32(0))
                if d == voicing:
                    continue
                for g in range(components):
                    _add_product(pi[g], rows[means + g * columns + d, a:b], miss)
                _cost(miss, error_weight[0, d], error_weight[1, d], share, losses[1, here], slope)
                for g in range(components):
                    s, m = sigmas + g * columns + d, means + g * columns + d
                    d_logit = rows[g * groups + group, a:b]
                    _gradients(pi[g], r[g], miss, slope, d_logit, rows[s, a:b], rows[m, a:b])
                    _finish(s, a, b, rows, narrow, d_bias)
                    _finish(m, a, b, rows, narrow, d_bias)
            for g in range(components):
                _finish(g * groups + group, a, b, rows, narrow, d_bias)

        if voicing >= 0:
            _gather(target[here], voicing, y)
            logit = work[1]
            fill(logit, f32(0))
            for m in range(means + voicing, len(rows), columns):
                _add(rows[m, a:b], bias[m], logit)
            _voicing(logit, y, f32(components), voicing_weight, share, losses[2, here])
            for s in range(sigmas + voicing, means, columns):
                m = s + means - sigmas
                fill(rows[s, a:b], f32(0))
                fill(rows[m, a:b], f32(0))
                _add(logit, f32(0), rows[m, a:b])
                _finish(s, a, b, rows, narrow, d_bias)
                _finish(m, a, b, rows, narrow, d_bias)


@inlined
def _gather(table: Floats, column: int, out: Floats) -> None:
    for n in range(len(out)):
        out[n] = table[n, column]


@inlined
def _add(x: Floats, offset: f32, out: Floats) -> None:
    for n in range(len(out)):
        out[n] += x[n] + offset


@inlined
def _add_product(x: Floats, y: Floats, out: Floats) -> None:
    for n in range(len(out)):
        out[n] += x[n] * y[n]


@inlined
def _score(
    log_sigma: Floats, sigma_bias: f32, mu: Floats, mu_bias: f32, y: Floats, floor: f32, out: Floats
) -> None:
    """Add a component's log density to `out`.

    This leaves mu - y in `mu`, and 1 / sigma in `log_sigma`, negated where sigma is floored.
    """
    for n in range(len(out)):
        raw = log_sigma[n] + sigma_bias
        floored = floor if raw < floor else raw
        precision, offset = exp(-floored), mu[n] + mu_bias - y[n]
        z = offset * precision
        out[n] -= floored + f32(0.5) * z * z
        log_sigma[n], mu[n] = -precision if raw < floor else precision, offset


@inlined
def _posterior(pi: Floats, r: Floats, nll: Floats, work: Floats) -> None:
    """Turn logits into weights and log densities into responsibilities, and add to the NLL.

    They are not yet normalised. The first two rows of `work` get the factors that do that.
    """
    prior, evidence, top_logit, best, top_score = work[0], work[1], work[2], work[3], work[4]
    fill(prior, f32(0))
    fill(evidence, f32(0))
    _largest(pi, top_logit)
    _largest(r, best)
    for g in range(len(pi)):
        logit, score = pi[g], r[g]
        for n in range(len(nll)):
            # Subtract the best density first: for a distant target, the weights would be lost in
            # rounding.
            shifted = logit[n] - top_logit[n]
            score[n] = (score[n] - best[n]) + shifted
            logit[n] = _probability(shifted)
            prior[n] += logit[n]
    _largest(r, top_score)
    for g in range(len(r)):
        score = r[g]
        for n in range(len(nll)):
            score[n] = _probability(score[n] - top_score[n])
            evidence[n] += score[n]
    for n in range(len(nll)):
        inverse = f32(1) / evidence[n]
        nll[n] += log(prior[n] * inverse) - top_score[n] - best[n]
        prior[n], evidence[n] = f32(1) / prior[n], inverse


@inlined
def _largest(scores: Floats, out: Floats) -> None:
    """A NaN may be left out, since it comes back when the result is subtracted from `scores`."""
    fill(out, f32(-np.inf))
    for g in range(len(scores)):
        row = scores[g]
        for n in range(len(out)):
            out[n] = max(out[n], row[n]) + f32(0)  # The sum keeps it from being a masked store.


@inlined
def _probability(score: f32) -> f32:
    return f32(0) if score < f32(_NEGLIGIBLE) else exp(score)


@inlined
def _weigh(pi: Floats, r: Floats, factors: Floats, share: Floats, d_logit: Floats) -> None:
    """Normalise, begin the logit's gradient, and weight `r`, which carries the other gradients."""
    of_pi, of_r = factors[0], factors[1]
    for n in range(len(r)):
        weight, responsibility = pi[n] * of_pi[n], r[n] * of_r[n]
        d_logit[n] = (weight - responsibility) * share[n]
        pi[n], r[n] = weight, responsibility * share[n]


@inlined
def _cost(
    miss: Floats, squared: f32, absolute: f32, share: Floats, loss: Floats, slope: Floats
) -> None:
    for n in range(len(miss)):
        signed = absolute if miss[n] > 0 else -absolute if miss[n] < 0 else f32(0)
        rate = squared * miss[n] + signed
        loss[n] += rate * miss[n]
        slope[n] = (rate + squared * miss[n]) * share[n]


@inlined
def _gradients(
    pi: Floats, r: Floats, miss: Floats, slope: Floats, d_logit: Floats, sigma: Floats, mu: Floats
) -> None:
    """Replace what `_score` left in `sigma` and `mu` by the gradients of log sigma and mu."""
    for n in range(len(miss)):
        offset, precision, pull = mu[n], abs(sigma[n]), slope[n] * pi[n]
        z = offset * precision
        d_log_sigma = r[n] - r[n] * z * z
        # Below its floor, sigma gets only a gradient that would raise it.
        sigma[n] = f32(0) if (sigma[n] < 0) & (d_log_sigma > 0) else d_log_sigma
        mu[n] = pull + r[n] * z * precision
        d_logit[n] += pull * (offset - miss[n])


@inlined
def _voicing(
    mu: Floats, y: Floats, components: f32, weight: f32, share: Floats, loss: Floats
) -> None:
    """Add the voicing loss, and replace the sum of the means by the gradient of each."""
    for n in range(len(y)):
        sign = np.copysign(y[n] - y[n] + f32(1), y[n])
        wrong = -sign * mu[n] / components
        small = np.exp(-abs(wrong))
        loss[n] += weight * ((f32(0) if wrong < 0 else wrong) + np.log1p(small))
        chance = (small if wrong < 0 else f32(1)) / (f32(1) + small)
        mu[n] = -sign * chance * weight * share[n] / components


@inlined
def _finish(
    row: int, a: int, b: int, rows: Floats, narrow: NDArray[np.uint16], d_bias: Floats
) -> None:
    gradient = rows[row, a:b]
    d_bias[row] += total(gradient)
    if len(narrow):
        rounded = narrow[row, a:b]
        for n in range(len(gradient)):
            rounded[n] = to_bf16(gradient[n])


_INPUTS = "i8, f4[::1], f4[:, ::1], f4[::1], f4[:, ::1], i8, f4, i8, f4"
compile_now(
    _differentiate, f"{_INPUTS}, f4[:, ::1], u2[:, ::1], f4[:, ::1], f4[:, ::1], f4[:, ::1]"
)
