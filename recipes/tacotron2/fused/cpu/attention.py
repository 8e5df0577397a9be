"""The aligner's loop under teacher forcing.

A clip's history is (L + K - 1, 2): for each symbol, the latest attention weight and the running
sum, with K // 2 rows of zeros at each end. Each symbol's window is then 2K adjacent numbers, so the
location convolution is a matmul on overlapping rows, and nothing is unfolded.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from ampkit.precision.memory import scratch
from ampkit.recipes.kernels import Floats, add, arrays, dot, exp, f32, fill, helper, kernel, sigmoid
from ampkit.recipes.tacotron2.fused.cpu.loops import gates_for_loop, run_backward, run_forward
from ampkit.recipes.tacotron2.fused.cpu.lstm import cell_backward, cell_forward
from ampkit.recipes.tacotron2.fused.cpu.matmul import LANES, add_product, pack
from ampkit.recipes.tacotron2.fused.tensors import Layers, values_gradient, weight_gradient

_WORTH_FACTORING = 0.7  # The most multiplications, as a share of those in the direct way.


class _Fixed(NamedTuple):
    """`Layers` as a kernel reads them."""

    query: Floats  # Panels, for the forward or for the backward pass.
    location: Floats  # Panels.
    energy: Floats
    values: Floats
    keys: Floats
    lengths: NDArray[np.int64]  # Padding gets no weight, so it is skipped.


class _Tape(NamedTuple):
    """Row t is the state before step t. Only `queries` has no row for the end."""

    cells: Floats
    histories: Floats
    queries: Floats
    windows: Floats  # (S + 1, B, L, 2K), a view of `histories`.

    @classmethod
    def of(cls, cells: Tensor, histories: Tensor, queries: Tensor, layers: Layers) -> "_Tape":
        windows = histories.flatten(2).unfold(2, layers.location.shape[1], 2)
        return cls(*arrays(cells, histories, queries, windows))


class _Gradients(NamedTuple):
    """Each clip has its own sums, so that the result does not depend on the number of threads."""

    weights: Floats  # (S, B, L), the only one that is given.
    contexts: Floats
    queries: Floats
    cell: Floats
    history: Floats
    location: Floats  # (B, 2K, A)
    energy: Floats
    keys: Floats


class CpuAttentionLoop(torch.autograd.Function):
    """Does what `AttentionLoop` does."""

    @staticmethod
    def forward(
        ctx: Any, input_gates: Tensor, feedback: Tensor, *rest: Tensor
    ) -> tuple[Tensor, Tensor]:
        layers = Layers(*(x.detach().contiguous() for x in rest))
        gates, zeros = gates_for_loop(input_gates, feedback), layers.values.new_zeros
        steps, (batch, symbols, width) = len(gates), layers.keys.shape
        margin = layers.location.shape[1] // 4
        states = zeros(steps + 1, batch, feedback.shape[1])
        cells = zeros(steps + 1, batch, len(feedback) // 4)
        histories = zeros(steps + 1, batch, symbols + 2 * margin, 2)
        tape = cells, histories, zeros(steps, batch, width)
        fixed = _fixed(layers, layers.query.T)
        run_forward(_forward, gates, feedback, states, fixed, _Tape.of(*tape, layers))
        weights = histories[1:, :, margin : margin + symbols, 0].contiguous()
        ctx.save_for_backward(feedback, gates, states, weights, *tape, *layers)
        return states[1:], weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_states: Tensor, d_weights: Tensor) -> tuple[Tensor | None, ...]:
        feedback, gates, states, weights, cells, histories, queries, *rest = ctx.saved_tensors
        layers = Layers(*rest)
        batch, _, size = layers.values.shape
        d_contexts = states.new_zeros(len(gates), batch, size)
        d_queries, d_keys = torch.zeros_like(queries), torch.zeros_like(layers.keys)
        d_location = queries.new_zeros(batch, *layers.location.T.shape)
        d_energy = torch.zeros_like(queries[0])
        carried = torch.zeros_like(cells[0]), torch.zeros_like(histories[0])
        by_step = d_weights.contiguous(), d_contexts, d_queries
        sums = arrays(*by_step, *carried, d_location, d_energy, d_keys)
        fixed, tape = _fixed(layers, layers.query), _Tape.of(cells, histories, queries, layers)
        to_windows = pack(_interleaved(layers.location))
        run_backward(
            _backward, gates, feedback, d_states, fixed, tape, to_windows, _Gradients(*sums)
        )
        # Kernels write behind autograd's back. This makes a second backward pass raise.
        torch.autograd.graph.increment_version(gates)
        d_values = values_gradient(weights, d_contexts)
        del d_contexts, by_step, sums
        d_gates = gates.to(feedback.dtype)
        return (
            d_gates,
            _feedback_gradient(d_gates, states, weights, layers.values),
            weight_gradient(d_queries, states[1:, :, size:]),
            d_location.sum(0).unflatten(0, (-1, 2)).permute(2, 1, 0).flatten(1),
            d_energy.sum(0),
            d_values,
            d_keys,
            None,
        )


def _feedback_gradient(d_gates: Tensor, states: Tensor, weights: Tensor, values: Tensor) -> Tensor:
    """Each context is weights @ values, so with few symbols it pays to sum over the steps first."""
    _, symbols, size = values.shape
    # In half precision, that sum would be rounded once more, and might overflow.
    if d_gates.dtype != states.dtype or symbols / len(d_gates) + symbols / size > _WORTH_FACTORING:
        return weight_gradient(d_gates, states[:-1])
    result = d_gates.new_empty(d_gates.shape[2], states.shape[2])
    (by_symbol,) = scratch(d_gates.dtype, (*values.shape[:2], d_gates.shape[2]))
    torch.bmm(weights[:-1].permute(1, 2, 0), d_gates[1:].transpose(0, 1), out=by_symbol)
    torch.mm(by_symbol.flatten(0, 1).T, values.flatten(0, 1), out=result[:, :size])
    # Step 0 is left out, since its state is 0.
    outputs = states[1:-1, :, size:].flatten(0, 1)
    torch.mm(d_gates[1:].flatten(0, 1).T, outputs, out=result[:, size:])
    return result


def _interleaved(location: Tensor) -> Tensor:
    """Put the taps of (A, 2K) in the history's order."""
    return location.unflatten(1, (2, -1)).mT.flatten(1)


def _fixed(layers: Layers, query: Tensor) -> _Fixed:
    lengths = layers.mask_bias.isfinite().sum(1).numpy()
    energy, values, keys = arrays(layers.energy, layers.values, layers.keys)
    return _Fixed(pack(query), pack(_interleaved(layers.location).T), energy, values, keys, lengths)


@kernel
def _forward(
    start: int,
    stop: int,
    first: int,
    gates: Floats,
    panels: Floats,
    states: Floats,
    fixed: _Fixed,
    tape: _Tape,
) -> None:
    cells, histories, queries, windows = tape
    _, symbols, size = fixed.values.shape
    layer, scores = np.zeros((symbols, len(fixed.location) * LANES), f32), np.zeros(symbols, f32)
    for t in range(first, first + len(gates)):
        rows, state = gates[t - first], states[t + 1]
        if len(panels):
            add_product(rows[start:stop], states[t, start:stop], panels)
        for clip in range(start, stop):
            cell_forward(rows[clip], cells[t, clip], cells[t + 1, clip], state[clip, size:])
        add_product(queries[t, start:stop], state[start:stop, size:], fixed.query)
        for clip in range(start, stop):
            hidden, weights = layer[: fixed.lengths[clip]], scores[: fixed.lengths[clip]]
            _start_hidden(hidden, fixed.keys[clip], queries[t, clip])
            add_product(hidden, windows[t, clip], fixed.location)
            _weigh(weights, hidden, fixed.energy)
            before, after = histories[t, clip], histories[t + 1, clip]
            _attend(weights, fixed.values[clip], state[clip], before, after)


@kernel
def _backward(
    start: int,
    stop: int,
    first: int,
    gates: Floats,
    panels: Floats,
    d_states: Floats,
    d_state: Floats,
    fixed: _Fixed,
    tape: _Tape,
    to_windows: Floats,
    d: _Gradients,
) -> None:
    cells, histories, queries, windows = tape
    (_, symbols, size), width = fixed.values.shape, len(fixed.energy)
    layer, d_scores = np.zeros((symbols, len(fixed.location) * LANES), f32), np.zeros(symbols, f32)
    layer_panels = as_strided(
        layer, (len(fixed.location), symbols, LANES), (4 * LANES, layer.strides[0], 4)
    )
    d_windows = np.zeros((symbols, len(to_windows) * LANES), f32)
    for t in range(first + len(gates) - 1, first - 1, -1):
        rows = gates[t - first]
        for clip in range(start, stop):
            add(d_state[clip], d_states[t, clip])
            add(d.contexts[t, clip], d_state[clip, :size])
            length, d_history = fixed.lengths[clip], d.history[clip]
            hidden, own = layer[:length], windows[t, clip, :length]
            uses = d.weights[t, clip], d_history, d_state[clip, :size]
            _score_gradients(d_scores[:length], histories[t + 1, clip], fixed.values[clip], *uses)
            _start_hidden(hidden, fixed.keys[clip], queries[t, clip])
            add_product(hidden, own, fixed.location)
            sums = d.energy[clip], d.keys[clip], d.queries[t, clip]
            _hidden_gradients(hidden, d_scores, fixed.energy, *sums)
            add_product(d.location[clip], own.T, layer_panels)
            add_product(d_windows[:length], hidden[:, :width], to_windows)
            _fold(d_windows[:length], own.shape[1], d_history.reshape(-1))
        add_product(d_state[start:stop, size:], d.queries[t, start:stop], fixed.query)
        for clip in range(start, stop):
            before, cell = cells[t, clip], cells[t + 1, clip]
            cell_backward(rows[clip], before, cell, d_state[clip, size:], d.cell[clip])
            fill(d_state[clip], f32(0))
        if len(panels) and t > 0:
            add_product(d_state[start:stop], rows[start:stop], panels)


# The rest is for one clip at one step. `hidden` has a row for each of its real symbols, and the
# attention's width is rounded up to whole panels.


@helper
def _start_hidden(hidden: Floats, keys: Floats, query: Floats) -> None:
    for symbol in range(len(hidden)):
        for unit in range(len(query)):
            hidden[symbol, unit] = keys[symbol, unit] + query[unit]


@helper
def _weigh(weights: Floats, hidden: Floats, energy: Floats) -> None:
    """Write the attention weights, given the hidden layer's input."""
    largest, total = f32(-np.inf), f32(0)
    for symbol in range(len(weights)):
        for unit in range(len(energy)):
            hidden[symbol, unit] = sigmoid(hidden[symbol, unit])
    for symbol in range(len(weights)):
        weights[symbol] = dot(energy, hidden[symbol])
        largest = weights[symbol] if weights[symbol] > largest else largest
    for symbol in range(len(weights)):
        weights[symbol] = exp(weights[symbol] - largest)
    for symbol in range(len(weights)):
        total += weights[symbol]
    for symbol in range(len(weights)):
        weights[symbol] /= total


@helper
def _attend(
    weights: Floats, values: Floats, context: Floats, before: Floats, after: Floats
) -> None:
    """Add the weighted values to `context`, and write the next history."""
    margin = (len(before) - len(values)) // 2
    for symbol in range(len(weights)):
        weight = weights[symbol]
        after[margin + symbol, 0] = weight
        after[margin + symbol, 1] = before[margin + symbol, 1] + weight
        for unit in range(values.shape[1]):
            context[unit] += weight * values[symbol, unit]


@helper
def _score_gradients(
    d_scores: Floats,
    history: Floats,
    values: Floats,
    d_weights: Floats,
    d_history: Floats,
    d_context: Floats,
) -> None:
    """Go back through the uses of the weights, which are in `history`, and through the softmax."""
    margin, mean = (len(history) - len(values)) // 2, f32(0)
    for symbol in range(len(d_scores)):
        later = d_history[margin + symbol, 0] + d_history[margin + symbol, 1]
        d_scores[symbol] = d_weights[symbol] + later + dot(d_context, values[symbol])
        mean += history[margin + symbol, 0] * d_scores[symbol]
    for symbol in range(len(d_scores)):
        d_scores[symbol] = history[margin + symbol, 0] * (d_scores[symbol] - mean)


@helper
def _hidden_gradients(
    hidden: Floats,
    d_scores: Floats,
    energy: Floats,
    d_energy: Floats,
    d_keys: Floats,
    d_query: Floats,
) -> None:
    """Turn the hidden layer's input into its gradient, and add to the last three arrays."""
    for symbol in range(len(hidden)):
        d_score = d_scores[symbol]
        for unit in range(len(energy)):
            value = sigmoid(hidden[symbol, unit])
            d_energy[unit] += d_score * value
            hidden[symbol, unit] = d_score * energy[unit] * value * (f32(1) - value)
        for unit in range(len(energy)):
            d_keys[symbol, unit] += hidden[symbol, unit]
            d_query[unit] += hidden[symbol, unit]


@helper
def _fold(d_windows: Floats, taps: int, d_history: Floats) -> None:
    """Move the flat history's gradient one step back, and clear `d_windows`."""
    # The running sum is passed on to the next step, but the latest weights are replaced.
    for index in range(0, len(d_history), 2):
        d_history[index] = 0
    for symbol in range(len(d_windows)):
        window = d_history[2 * symbol :]
        for tap in range(taps):
            window[tap] += d_windows[symbol, tap]
            d_windows[symbol, tap] = 0
