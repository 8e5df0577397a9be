"""`Aligner.step` over a whole sequence, with a hand-written backward pass.

Autograd would multiply out and add up each weight's gradient at every step, and keep
(S, B, L, attention width) of activations. Here the LSTM's and the query's weight gradients are one
matmul each, and those activations are computed again. Only the LSTM's matmuls are ever in half.

The energies' hidden layer is a sigmoid here, which a CPU computes several times as fast as tanh.
The caller doubles the weights on both sides of it, since tanh(x) = 2 sigmoid(2x) - 1, and softmax
ignores the constant.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ampkit.recipes.tacotron2.lstm import CellGradients, CellTape, weight_gradient


class _Scorer:
    """The hidden layer of the attention energies, in buffers that every step uses again."""

    def __init__(self, history: Tensor, keys: Tensor, location: Tensor) -> None:
        kernel = location.shape[1] // 2
        self._windows = history.unfold(-1, kernel, 1).transpose(2, 3).unbind()
        self._gathered = keys.new_empty(*keys.shape[:2], 2, kernel)
        self._keys, self._location = keys, location.T.contiguous()
        self._hidden = torch.empty_like(keys, memory_format=torch.contiguous_format)
        self.windows = self._gathered.view(-1, 2 * kernel)  # Of the latest step, by symbol.
        self._rows = self._hidden.flatten(0, 1)

    def hidden(self, t: int, query: Tensor) -> Tensor:
        """Return (B × L, attention width), given a (B, 1, attention width) query."""
        self._gathered.copy_(self._windows[t])
        torch.add(self._keys, query, out=self._hidden)
        return self._rows.addmm_(self.windows, self._location).sigmoid_()


class AttentionLoop(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        fed: Tensor,
        feedback: Tensor,
        query: Tensor,
        location: Tensor,
        energy: Tensor,
        values: Tensor,
        keys: Tensor,
        veil: Tensor,
    ) -> tuple[Tensor, Tensor]:
        steps, (batch, symbols, size), reach = len(fed), values.shape, location.shape[1] // 4
        # Row t of these is what step t starts from.
        states = values.new_zeros(steps + 1, batch, feedback.shape[1])
        history = values.new_zeros(steps + 1, batch, 2, symbols + 2 * reach)
        queries = values.new_empty(steps, batch, len(query))
        weights, totals = history[..., reach : reach + symbols].unbind(2)
        tape, scorer = CellTape(fed), _Scorer(history, keys, location)
        to_gates, to_query, veil = feedback.T, query.T, veil.flatten()
        rows = (fed, states[:-1], states[1:, :, :size], states[1:, :, size:], queries, weights[1:])
        for t, (gates, state, context, output, asked, weight) in enumerate(zip(*rows, strict=True)):
            tape.step(t, torch.addmm(gates, state.to(fed.dtype), to_gates), output)
            hidden = scorer.hidden(t, torch.mm(output, to_query, out=asked)[:, None])
            attended = torch.addmv(veil, hidden, energy).view(batch, 1, symbols).softmax(dim=-1)
            context.copy_(torch.bmm(attended, values)[:, 0])
            torch.add(totals[t], weight.copy_(attended[:, 0]), out=totals[t + 1])
        inputs = (feedback, query, location, energy, values, keys)
        ctx.save_for_backward(*inputs, states, history, queries, tape.gates, tape.cells)
        return states[1:], weights[1:].contiguous()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_states: Tensor, d_weights: Tensor) -> tuple[Tensor | None, ...]:
        feedback, query, location, energy, values, keys, states, history, queries, *tape = (
            ctx.saved_tensors
        )
        (batch, symbols, size), reach = values.shape, location.shape[1] // 4
        weights = history[1:, :, 0, reach : reach + symbols]
        cell, scorer = CellGradients(*tape), _Scorer(history, keys, location)
        spread = _Spreader(location, energy, batch, symbols)
        d_states = d_states.clone(memory_format=torch.contiguous_format)
        d_contexts, d_outputs = d_states[..., :size], d_states[..., size:]
        # `energy` scales all that reaches the hidden layer, so it is applied once, at the end.
        d_queries, d_keys = torch.empty_like(queries), keys.new_zeros(keys.shape)
        d_location, d_energy = torch.zeros_like(location), torch.zeros_like(energy)
        d_last, d_total = values.new_zeros(2, batch, symbols)
        from_query, transposed = energy[:, None] * query, values.mT
        for t in reversed(range(len(queries))):
            weight, read = weights[t], torch.bmm(d_contexts[t, :, None], transposed)[:, 0]
            d_score = read.add_(d_weights[t]).add_(d_last).add_(d_total).mul_(weight)
            d_score = d_score.addcmul_(weight, d_score.sum(1, keepdim=True), value=-1).view(-1, 1)
            hidden = scorer.hidden(t, queries[t, :, None])
            d_energy.addmv_(hidden.T, d_score[:, 0])
            d_hidden = torch.ops.aten.sigmoid_backward(d_score, hidden)
            d_location.addmm_(d_hidden.T, scorer.windows)
            d_last, from_total = spread(d_hidden)
            d_total += from_total
            d_hidden = d_hidden.view_as(d_keys)
            d_keys += d_hidden
            d_query = torch.sum(d_hidden, dim=1, out=d_queries[t])
            d_gates = cell.step(t, torch.addmm(d_outputs[t], d_query, from_query))
            if t:
                d_states[t - 1].add_(d_gates.to(feedback.dtype) @ feedback)
        d_fed = cell.gates.to(feedback.dtype)
        return (
            d_fed,
            weight_gradient(d_fed, states[:-1]),
            weight_gradient(d_queries, states[1:, :, size:]) * energy[:, None],
            d_location * energy[:, None],
            d_energy,
            weights.permute(1, 2, 0) @ d_contexts.transpose(0, 1),
            d_keys * energy,
            None,
        )


class _Spreader:
    """The location layer's transposed convolution, as one matmul and a sum along diagonals."""

    def __init__(self, location: Tensor, energy: Tensor, batch: int, symbols: int) -> None:
        kernel = location.shape[1] // 2
        self._flipped = (location * energy[:, None]).unflatten(1, (2, kernel)).flip(-1).flatten(1)
        padded = location.new_zeros(batch, symbols + kernel - 1, 2, kernel)
        self._middle = padded[:, kernel // 2 : kernel // 2 + symbols]
        self._diagonals = padded.unfold(1, kernel, 1).diagonal(dim1=-2, dim2=-1)

    def __call__(self, d_hidden: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of the last weights and of their total, each (B, L)."""
        self._middle.copy_((d_hidden @ self._flipped).view_as(self._middle))
        return self._diagonals.sum(-1).unbind(-1)
