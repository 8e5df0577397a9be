"""The fast path of the recurrent layers: whole sequences, with hand-written backward passes.

Sequences are time-major, (S, B, ...). The gates are in torch's order: i, f, g, o.

Only the LSTM's matmuls run in half precision. The cell state stays in fp32, because it adds small
updates to a large sum, and in bf16, 8 + 0.02 is 8. The rest of a step is one forward and one
backward function, which torch.compile can fuse.

Autograd would compute and accumulate each weight's gradient at every step, and would keep
(S, B, L, attention width) activations. Here the LSTM's and the query's weight gradients each take
one matmul after the loop, and the backward pass recomputes those activations.

The attention's hidden layer uses a sigmoid, which is several times faster than tanh on a CPU.
Since tanh(x) = 2 sigmoid(2x) - 1 and softmax ignores a constant, the result is the same once the
caller doubles the weights before and after that layer.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ampkit.numerics import fp32_island
from ampkit.numerics.islands import autocast_off, matmul_dtype, widen
from ampkit.precision.emulation import is_emulating
from ampkit.precision.execution import Fusable, on_plain_path
from ampkit.precision.hardware import has_onednn
from ampkit.precision.memory import scratch_like
from ampkit.torch_private import onednn_linear

Matmul = Callable[[Tensor], Tensor]

# A weight with fewer elements stays in a core's cache, so packing it for oneDNN gains nothing.
_WORTH_PACKING = 400_000

# A CPU computes the local derivatives of this many steps at once, so that they stay in cache.
_CPU_STEPS = 8


class Lstm(nn.LSTM):
    """A single-layer, unidirectional LSTM with a zero initial state and an fp32 cell."""

    weight_ih_l0: Tensor
    weight_hh_l0: Tensor
    bias_ih_l0: Tensor
    bias_hh_l0: Tensor

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, width)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Map (S, B, inputs) to (S, B, width)."""
        if on_plain_path():
            state, outputs = self.start(x.shape[1]), []
            for row in x:
                state = self.step(row, *state)
                outputs.append(state[0])
            return torch.stack(outputs)
        dtype, weight = matmul_dtype(self, x.device), self.weight_hh_l0
        if x.device.type != "cpu" or (dtype == weight.dtype and not worth_packing(weight)):
            # Kernel launches dominate on a GPU, so one fused fp32 call beats a half-precision
            # loop. Under autocast, cuDNN would keep the cell in fp16, even in a bf16 run.
            return fp32_island(super().forward)(x)[0]
        gates = functional.linear(x, self.weight_ih_l0, self.bias_ih_l0 + self.bias_hh_l0)
        with autocast_off():
            return _Recurrence.apply(gates, weight.to(dtype))

    def start(self, batch: int) -> tuple[Tensor, Tensor]:
        zeros = self.weight_hh_l0.new_zeros(batch, self.hidden_size)
        return zeros, zeros

    def step(self, x: Tensor, output: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        input_gates = functional.linear(x, self.weight_ih_l0, self.bias_ih_l0)
        recurrent_gates = functional.linear(output, self.weight_hh_l0, self.bias_hh_l0)
        return update_cell(input_gates + recurrent_gates, cell)


class AttentionLoop(torch.autograd.Function):
    """The aligner's whole loop under teacher forcing, as one autograd operation."""

    @staticmethod
    def forward(
        ctx: Any, input_gates: Tensor, feedback: Tensor, *rest: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return what `Aligner.forward` does. `rest` holds the fields of `_Layers`.

        `input_gates` is the frames' term of the gates, (S, B, gates). It is the largest tensor,
        so it is overwritten: with the whole gates here, and with their gradient in `backward`.
        """
        layers = _Layers(*(x.detach().contiguous() for x in rest))
        batch, symbols, _ = layers.values.shape
        state = layers.values.new_zeros(batch, feedback.shape[1])
        cell = state.new_zeros(batch, len(feedback) // 4)
        # Row 0 holds the latest attention weights, and row 1 their cumulative sum.
        history = state.new_zeros(batch, 2, symbols)
        # `summed` is [0, 1], so that weights + history * summed replaces row 0 and adds to row 1.
        summed = torch.arange(2, device=input_gates.device).to(state)[:, None]
        recurrent, step = recurrent_matmul(feedback, batch), decoder_forward.choose()
        # tape[t] is the state before step t.
        gates, tape, queries = input_gates.detach(), [(state, cell, history)], []
        for row in gates:
            row.add_(recurrent(state))
            state, cell, history, query = step(row, cell, history, summed, layers)
            tape.append((state, cell, history))
            queries.append(query)
        states, cells, histories = map(torch.stack, zip(*tape, strict=True))
        ctx.save_for_backward(
            feedback, gates, cells, states, histories, torch.stack(queries), summed, *layers
        )
        ctx.step = decoder_backward.choose()
        return states[1:], histories[1:, :, 0].contiguous()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_states: Tensor, d_weights: Tensor) -> tuple[Tensor | None, ...]:
        feedback, gates, cells, states, histories, queries, summed, *rest = ctx.saved_tensors
        layers = _Layers(*rest)
        size, energy = layers.values.shape[2], layers.energy[:, None]
        # Every gradient through the hidden layer has the factor `energy`, so apply it only once.
        scaled = layers._replace(
            query=energy * layers.query,
            location=(energy * layers.location).unflatten(1, (2, -1)).flip(-1).flatten(1),
        )
        sums = _Sums(*map(torch.zeros_like, (cells[0], layers.location, energy[:, 0], layers.keys)))
        recurrent = recurrent_matmul(feedback.T, gates.shape[1])
        d_states = scratch_like(d_states).copy_(d_states)
        d_history, d_queries = torch.zeros_like(histories[0]), []
        rows = (d_states, d_weights.contiguous(), histories[:-1], histories[1:, :, 0], queries)
        later, steps = None, reversed(list(zip(*rows, strict=True)))
        for local, row in zip(reversed_derivatives(gates, cells), steps, strict=True):
            if later is not None:
                row[0].add_(recurrent(later))
            d_history, d_query = ctx.step(*row, local, d_history, summed, sums, layers, scaled)
            d_queries.append(d_query)
            later = local.gates
        del recurrent
        d_gates = gates.to(feedback.dtype)
        return (
            d_gates,
            weight_gradient(d_gates, states[:-1]),
            weight_gradient(torch.stack(d_queries[::-1]), states[1:, :, size:]) * energy,
            sums.location * energy,
            sums.energy,
            histories[1:, :, 0].permute(1, 2, 0) @ d_states[..., :size].transpose(0, 1),
            sums.keys * layers.energy,
            None,
        )


class CellDerivatives(NamedTuple):
    """An LSTM cell's local derivatives, which can be computed for many steps at once."""

    gates: Tensor  # d cell / d (i, f, g) and d output / d o, all before the activations.
    cell: Tensor  # d output / d cell
    forget: Tensor  # d cell / d previous cell

    @classmethod
    def of(cls, gates: Tensor, cells: Tensor) -> "CellDerivatives":
        """Take pre-activation gates (S, B, 4 × width), overwriting them, and S + 1 cells."""
        local = widen(gates)
        i, f, g, o = local.chunk(4, dim=-1)
        tanh_g, tanh_cell = g.contiguous().tanh(), cells[1:].tanh()
        local.sigmoid_()
        result = cls(local, torch.ops.aten.tanh_backward(o, tanh_cell), f.clone())
        torch.ops.aten.tanh_backward(i, tanh_g, grad_input=g)
        for gate, factor in ((i, tanh_g), (f, cells[:-1]), (o, tanh_cell)):
            torch.ops.aten.sigmoid_backward(factor, gate, grad_input=gate)
        return result


class _Layers(NamedTuple):
    """The tensors that every step reads. A is the attention's width, and K its kernel size."""

    query: Tensor  # (A, decoder width)
    location: Tensor  # (A, 2K)
    energy: Tensor  # (A,)
    values: Tensor  # (B, L, encoder width)
    keys: Tensor  # (B, L, A)
    mask_bias: Tensor  # (B × L,)


class _Sums(NamedTuple):
    """The gradients that the backward loop accumulates in place."""

    cell: Tensor
    location: Tensor
    energy: Tensor
    keys: Tensor


def worth_packing(weight: Tensor) -> bool:
    large = weight.device.type == "cpu" and weight.numel() >= _WORTH_PACKING
    return large and has_onednn(weight.dtype)


def packed_linear(weight: Tensor, rows: int) -> Matmul:
    """Return x -> x @ weight.T, with the weight reordered once into oneDNN's layout."""
    if not weight.is_contiguous():
        weight = scratch_like(weight).copy_(weight)
    return onednn_linear(weight.detach(), rows)


def recurrent_matmul(weight: Tensor, rows: int) -> Matmul:
    """Return x -> x @ weight.T in the weight's dtype, for a loop over (rows, inputs) tensors.

    A CPU matmul first copies the weight into the layout that its kernel reads, which takes half
    of its time when there are few rows. Here that copy is made once for the whole loop.
    """
    dtype = weight.dtype
    if is_emulating() and weight.device.type == "cpu":
        # Convert the weight to fp32 once, or emulation would do so at every step.
        weight = widen(weight)
    transposed = weight.T
    multiply = packed_linear(weight, rows) if worth_packing(weight) else lambda x: x @ transposed
    return lambda x: multiply(x.to(dtype).to(transposed.dtype)).to(dtype)


def weight_gradient(outputs: Tensor, inputs: Tensor) -> Tensor:
    """Sum a linear layer's weight gradient over all steps in one matmul."""
    return outputs.flatten(0, 1).T @ inputs.flatten(0, 1).to(outputs.dtype)


@fp32_island
def update_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next output and cell state, given the gates before their activations."""
    i, f, g, o = gates.chunk(4, dim=-1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def reversed_derivatives(gates: Tensor, cells: Tensor) -> Iterator[CellDerivatives]:
    """Yield each step's local derivatives, last step first.

    The caller turns their `gates` into gradients in place, and these are copied back into `gates`.
    """
    size = _CPU_STEPS if gates.device.type == "cpu" else len(gates)
    for start in reversed(range(0, len(gates), size)):
        part = gates[start : start + size]
        local = CellDerivatives.of(part, cells[start : start + size + 1])
        yield from reversed([CellDerivatives(*row) for row in zip(*local, strict=True)])
        part.copy_(local.gates)  # A no-op in fp32, where the two share memory.


@Fusable
def cell_forward(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Do what `update_cell` does, in fewer operations."""
    gates = widen(gates)
    i, f, _, o = gates.sigmoid().chunk(4, dim=-1)
    # Make the gate contiguous, since a CPU's tanh is vectorised only on contiguous memory.
    cell = (f * cell).addcmul_(i, gates.chunk(4, dim=-1)[2].contiguous().tanh())
    return cell.tanh().mul_(o), cell


@Fusable
def cell_backward(d_output: Tensor, local: CellDerivatives, d_cell: Tensor) -> None:
    """In place, turn `local.gates` into the gates' gradient and move `d_cell` one step back."""
    d_cell.addcmul_(d_output, local.cell)
    local.gates.mul_(torch.cat([d_cell, d_cell, d_cell, d_output], dim=1))
    d_cell.mul_(local.forget)


@Fusable
def decoder_forward(
    gates: Tensor, cell: Tensor, history: Tensor, summed: Tensor, layers: _Layers
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run one step. Return [context, output], the cell, the weight history and the query."""
    output, cell = cell_forward.function(gates, cell)
    query = functional.linear(output, layers.query)
    hidden, _ = _hidden(history, query, layers)
    scores = torch.addmv(layers.mask_bias, hidden, layers.energy)
    weights = scores.view(len(cell), 1, -1).softmax(-1)
    state = torch.cat([torch.bmm(weights, layers.values)[:, 0], output], dim=1)
    return state, cell, torch.addcmul(weights, history, summed), query


@Fusable
def decoder_backward(
    d_state: Tensor,
    d_weights: Tensor,
    history: Tensor,
    weights: Tensor,
    query: Tensor,
    local: CellDerivatives,
    d_history: Tensor,
    summed: Tensor,
    sums: _Sums,
    layers: _Layers,
    scaled: _Layers,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `history` and of `query`, and write the gates' to `local.gates`."""
    size = layers.values.shape[2]
    read = torch.bmm(d_state[:, None, :size], layers.values.mT)[:, 0]
    d_score = read.add_(d_weights).add_(d_history.sum(1)).mul_(weights)
    d_score = d_score.addcmul_(weights, d_score.sum(1, keepdim=True), value=-1).view(-1, 1)
    hidden, windows = _hidden(history, query, layers)
    sums.energy.addmv_(hidden.T, d_score[:, 0])
    d_hidden = torch.ops.aten.sigmoid_backward(d_score, hidden)
    sums.location.addmm_(d_hidden.T, windows)
    sums.keys.add_(d_hidden.view_as(sums.keys))
    d_query = d_hidden.view_as(sums.keys).sum(1)
    cell_backward.function(torch.addmm(d_state[:, size:], d_query, scaled.query), local, sums.cell)
    return _spread(d_hidden @ scaled.location, history.shape).addcmul_(d_history, summed), d_query


class _Recurrence(torch.autograd.Function):
    """An LSTM's loop over time, as one autograd operation."""

    @staticmethod
    def forward(ctx: Any, input_gates: Tensor, weight: Tensor) -> Tensor:
        """Map `input_gates`, (S, B, 4 × width), to the outputs, overwriting `input_gates`."""
        output = cell = widen(weight.new_zeros(input_gates.shape[1], weight.shape[1]))
        recurrent, step = recurrent_matmul(weight, len(cell)), cell_forward.choose()
        gates, tape = input_gates.detach(), [(output, cell)]
        for row in gates:
            output, cell = step(row.add_(recurrent(output)), cell)
            tape.append((output, cell))
        outputs, cells = map(torch.stack, zip(*tape, strict=True))
        ctx.save_for_backward(weight, outputs, gates, cells)
        ctx.step = cell_backward.choose()
        return outputs[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor]:
        weight, outputs, gates, cells = ctx.saved_tensors
        d_cell = torch.zeros_like(cells[0])
        recurrent, later = recurrent_matmul(weight.T, len(d_cell)), torch.zeros_like(d_cell)
        for local, d_output in zip(
            reversed_derivatives(gates, cells), reversed(d_outputs.unbind()), strict=True
        ):
            ctx.step(d_output + later, local, d_cell)
            later = recurrent(local.gates)
        del recurrent
        d_gates = gates.to(weight.dtype)
        return d_gates, weight_gradient(d_gates, outputs[:-1])


def _hidden(history: Tensor, query: Tensor, layers: _Layers) -> tuple[Tensor, Tensor]:
    """Return the attention's hidden layer and the unfolded history, with one row per symbol."""
    kernel = layers.location.shape[1] // 2
    padded = functional.pad(history, (kernel // 2, kernel // 2))
    windows = padded.unfold(-1, kernel, 1).transpose(1, 2).reshape(-1, 2 * kernel)
    hidden = (layers.keys + query[:, None]).flatten(0, 1)
    return hidden.addmm_(windows, layers.location.T).sigmoid_(), windows


def _spread(d_windows: Tensor, shape: torch.Size) -> Tensor:
    """The backward of `_hidden`'s unfold. With flipped windows, it is a sum along diagonals."""
    batch, _, symbols = shape
    kernel = d_windows.shape[1] // 2
    padded = functional.pad(d_windows.view(batch, symbols, -1), (0, 0, kernel // 2, kernel // 2))
    strides = (padded.stride(0), kernel, 2 * kernel, 2 * kernel + 1)
    return padded.as_strided((*shape, kernel), strides).sum(-1)
