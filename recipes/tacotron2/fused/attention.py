"""The aligner's loop under teacher forcing, in as few torch operations a step as possible.

Whatever does not depend on the previous step is done outside the loop, for many steps at once. In
the backward pass, that is every local derivative. The rest of a step is one forward and one
backward function, which torch.compile can fuse.

Attention weights are kept with K // 2 zeros at each end, which is the location convolution's
padding. The softmax makes those zeros itself, from scores of -inf.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ampkit.numerics.islands import widen
from ampkit.precision.execution import Fusable
from ampkit.recipes.tacotron2.fused.tensors import Layers, values_gradient, weight_gradient
from ampkit.torch_private import softmax_backward

# The backward pass holds the local derivatives of this many steps at once.
_CHUNK_STEPS = 64

_aten = torch.ops.aten


class AttentionLoop(torch.autograd.Function):
    """The aligner's whole loop under teacher forcing, as one autograd operation."""

    @staticmethod
    def forward(
        ctx: Any, input_gates: Tensor, feedback: Tensor, *rest: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return what `Aligner.forward` does. `rest` holds the fields of `Layers`.

        `input_gates` is the frames' term of the gates, (S, B, gates). It is the largest tensor,
        so it is overwritten: with the whole gates here, and with their gradient in `backward`.
        """
        layers = Layers(*(x.detach().contiguous() for x in rest))
        gates, zeros = input_gates.detach(), layers.values.new_zeros
        steps, (batch, symbols), margin = len(gates), layers.mask_bias.shape, _margin(layers)
        states = zeros(steps + 1, batch, feedback.shape[1])
        scores = functional.pad(layers.mask_bias, (margin, margin), value=-torch.inf)
        windows = zeros(batch, symbols, 2, 2 * margin + 1)
        # `summed` is [0, 1], so weights + windows * summed replaces row 0 and adds to row 1.
        summed = torch.arange(2, dtype=states.dtype, device=states.device)[:, None]
        tape = [(zeros(batch, len(feedback) // 4), zeros(scores.shape))]
        step, transposed, queries = _step_forward.choose(), feedback.T, []
        for row, before, after, own in zip(
            gates, states[:-1], states[1:], scores.repeat(steps, 1, 1), strict=True
        ):
            row.addmm_(before.to(row.dtype), transposed)
            cell, weights, query = step(row, *tape[-1], after, own, windows, summed, layers)
            tape.append((cell, weights))
            queries.append(query)
        cells, padded = map(torch.stack, zip(*tape, strict=True))
        weights = padded[1:, :, margin : margin + symbols].contiguous()
        saved = (gates, states, cells, padded, weights, torch.stack(queries), summed)
        ctx.save_for_backward(feedback, *saved, *layers)
        ctx.step = _step_backward.choose()
        return states[1:], weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_states: Tensor, d_weights: Tensor) -> tuple[Tensor | None, ...]:
        feedback, gates, states, cells, padded, weights, queries, summed, *rest = ctx.saved_tensors
        layers = Layers(*rest)
        size, taps = layers.values.shape[2], 2 * _margin(layers) + 1
        flipped = layers.location.unflatten(1, (2, taps)).flip(-1).flatten(1)
        histories = torch.stack([padded[:-1], padded[:-1].cumsum(0)], dim=-1)
        d_states = d_states.clone(memory_format=torch.contiguous_format)
        d_windows = padded.new_zeros(*padded.shape[1:], 2, taps)
        d_lstm = cells.new_zeros(cells.shape[1], 5, cells.shape[2])
        d_location, d_energy, d_keys = map(
            torch.zeros_like, (layers.location, layers.energy, layers.keys)
        )
        d_queries: list[Tensor] = []
        for start in reversed(range(0, len(gates), _CHUNK_STEPS)):
            chunk = slice(start, start + _CHUNK_STEPS)
            windows = histories[chunk].unfold(2, taps, 1).reshape(-1, 2 * taps)
            hidden = layers.keys + queries[chunk, :, None]
            hidden.flatten(0, 2).addmm_(windows, layers.location.T).sigmoid_()
            slopes = _aten.sigmoid_backward(layers.energy, hidden)
            by_cell, by_output = _cell_derivatives(gates[chunk], cells[start : chunk.stop + 1])
            by_window = (slopes @ flipped).unflatten(-1, (2, taps))
            local = (weights[chunk], slopes, by_window, by_cell, by_output)
            rows, tape = zip(d_states[chunk], d_weights[chunk], *local, strict=True), []
            for d_state, d_own, *own in reversed(list(rows)):
                _add_product(d_state, d_lstm[:, 1:].flatten(1), feedback)
                d_lstm, d_scores, d_query = ctx.step(
                    d_state, d_own, _Local(*own), d_lstm, d_windows, summed, layers
                )
                tape.append((d_lstm, d_scores))
                d_queries.append(d_query)
            d_lstms, d_scores = map(torch.stack, zip(*reversed(tape), strict=True))
            gates[chunk].copy_(d_lstms[:, :, 1:].flatten(2))
            d_energy.addmv_(hidden.flatten(0, 2).T, d_scores.flatten())
            d_hidden = slopes.mul_(d_scores[..., None])
            d_keys.add_(d_hidden.sum(0))
            d_location.addmm_(d_hidden.flatten(0, 2).T, windows)
        return (
            gates,
            weight_gradient(gates, states[:-1]),
            weight_gradient(torch.stack(d_queries[::-1]), states[1:, :, size:]),
            d_location,
            d_energy,
            values_gradient(weights, d_states[..., :size]),
            d_keys,
            None,
        )


class _Local(NamedTuple):
    """One step's weights and local derivatives."""

    weights: Tensor  # (B, L)
    slopes: Tensor  # (B, L, A): d score / d the hidden layer's input.
    by_window: Tensor  # (B, L, 2, K): d score / d its window of the history, with the taps flipped.
    by_cell: Tensor  # (B, 5, width): d cell / d (previous cell, i, f, g, o).
    by_output: Tensor  # The same for the LSTM's output.


@Fusable
def _step_forward(
    gates: Tensor,
    cell: Tensor,
    weights: Tensor,
    state: Tensor,
    scores: Tensor,
    windows: Tensor,
    summed: Tensor,
    layers: Layers,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the next cell and weights, and the query.

    This writes [context, output] to `state`, adds to `scores`, and adds `weights` to `windows`,
    the unfolded history, (B, L, 2, K).
    """
    batch, symbols, size = layers.values.shape
    real = slice(_margin(layers), _margin(layers) + symbols)
    gates = widen(gates)
    i, f, _, o = gates.sigmoid().chunk(4, dim=-1)
    cell = (f * cell).addcmul_(i, gates.chunk(4, dim=-1)[2].tanh())
    output = _into(state[:, size:], torch.mul, o, cell.tanh())
    query = functional.linear(output, layers.query)
    latest = weights.unfold(1, windows.shape[3], 1)[:, :, None]
    windows = _into(windows, torch.addcmul, latest, windows, summed)
    hidden = layers.keys + query[:, None]
    hidden.flatten(0, 1).addmm_(windows.view(batch * symbols, -1), layers.location.T).sigmoid_()
    scores[:, real, None].baddbmm_(hidden, layers.energy[:, None].expand(batch, -1, 1))
    weights = scores.softmax(-1)
    _into(state[:, None, :size], torch.bmm, weights[:, None, real], layers.values)
    return cell, weights, query


@Fusable
def _step_backward(
    d_state: Tensor,
    d_weights: Tensor,
    local: _Local,
    d_lstm: Tensor,
    d_windows: Tensor,
    summed: Tensor,
    layers: Layers,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of (previous cell, i, f, g, o), of the scores and of the query.

    `d_lstm` is the first of those for the next step. `d_windows` is the gradient of the unfolded
    history, (B, L + K - 1, 2, K), and is moved one step back.
    """
    (batch, symbols, size), taps = layers.values.shape, d_windows.shape[3]
    # With the taps flipped, the backward of unfolding is a sum along diagonals.
    strides = (d_windows.stride(0), 2 * taps, taps, 2 * taps + 1)
    later = d_windows.as_strided((batch, symbols, 2, taps), strides).sum((2, 3))
    later.add_(d_weights)[:, None].baddbmm_(d_state[:, None, :size], layers.values.mT)
    d_scores = softmax_backward(later, local.weights, 1, later.dtype)
    real = d_windows.mul_(summed)[:, taps // 2 : taps // 2 + symbols]
    real.addcmul_(local.by_window, d_scores[..., None, None])
    d_query = torch.bmm(d_scores[:, None], local.slopes)[:, 0]
    d_output = d_state[:, size:].addmm_(d_query, layers.query)
    d_lstm = (local.by_output * d_output[:, None]).addcmul_(local.by_cell, d_lstm[:, :1])
    return d_lstm, d_scores, d_query


def _cell_derivatives(gates: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Return `_Local.by_cell` and `by_output`, given S steps' raw gates and S + 1 cells."""
    gates = widen(gates)
    i, f, _, o = gates.sigmoid().chunk(4, dim=-1)
    tanh_g, tanh_cell = gates.chunk(4, dim=-1)[2].tanh(), cells[1:].tanh()
    by_cell = f.new_zeros(*f.shape[:2], 5, f.shape[2])
    by_cell[:, :, 0] = f
    _aten.sigmoid_backward(tanh_g, i, grad_input=by_cell[:, :, 1])
    _aten.sigmoid_backward(cells[:-1], f, grad_input=by_cell[:, :, 2])
    _aten.tanh_backward(i, tanh_g, grad_input=by_cell[:, :, 3])
    by_output = by_cell * _aten.tanh_backward(o, tanh_cell)[:, :, None]
    _aten.sigmoid_backward(tanh_cell, o, grad_input=by_output[:, :, 4])
    return by_cell, by_output


def _margin(layers: Layers) -> int:
    return layers.location.shape[1] // 4


def _add_product(out: Tensor, x: Tensor, weight: Tensor) -> None:
    """Add x @ weight to `out`, multiplying in the weight's dtype."""
    if weight.dtype == out.dtype:
        out.addmm_(x, weight)
    else:
        out.add_(x.to(weight.dtype) @ weight)


def _into(out: Tensor, operation: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Write a result to a view. torch.compile refuses `out=` there, but fuses a copy."""
    if torch.compiler.is_compiling():
        return out.copy_(operation(*operands))
    return operation(*operands, out=out)
