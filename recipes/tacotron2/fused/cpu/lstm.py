"""An LSTM's cell and its loop over time."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ampkit.recipes.kernels import Floats, add, arrays, f32, fill, helper, kernel, sigmoid, tanh
from ampkit.recipes.tacotron2.fused.cpu.loops import gates_for_loop, run_backward, run_forward
from ampkit.recipes.tacotron2.fused.cpu.matmul import add_product
from ampkit.recipes.tacotron2.fused.tensors import weight_gradient


class LstmLoop(torch.autograd.Function):
    """An LSTM's loop over time, as one autograd operation."""

    @staticmethod
    def forward(ctx: Any, input_gates: Tensor, weight: Tensor) -> Tensor:
        """Map `input_gates`, (S, B, 4 × width), to the outputs, overwriting `input_gates`."""
        gates = gates_for_loop(input_gates, weight)
        shape = len(gates) + 1, gates.shape[1], weight.shape[1]
        outputs, cells = (gates.new_zeros(shape, dtype=torch.float32) for _ in range(2))
        run_forward(_forward, gates, weight, outputs, *arrays(cells))
        ctx.save_for_backward(weight, outputs, gates, cells)
        return outputs[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor]:
        weight, outputs, gates, cells = ctx.saved_tensors
        rest = arrays(cells, torch.zeros_like(cells[0]))
        run_backward(_backward, gates, weight, d_outputs, *rest)
        # Kernels write behind autograd's back. This makes a second backward pass raise.
        torch.autograd.graph.increment_version(gates)
        d_gates = gates.to(weight.dtype)
        return d_gates, weight_gradient(d_gates, outputs[:-1])


@helper
def cell_forward(gates: Floats, before: Floats, cell: Floats, output: Floats) -> None:
    """Write one clip's next `cell` and `output`, given its gates before their activations."""
    width = len(cell)
    i, f, g, o = gates[:width], gates[width:], gates[2 * width :], gates[3 * width :]
    for unit in range(width):
        cell[unit] = sigmoid(f[unit]) * before[unit] + sigmoid(i[unit]) * tanh(g[unit])
    for unit in range(width):
        output[unit] = sigmoid(o[unit]) * tanh(cell[unit])


@helper
def cell_backward(
    gates: Floats, before: Floats, cell: Floats, d_output: Floats, d_cell: Floats
) -> None:
    """In place, turn one clip's `gates` into their gradient and move `d_cell` one step back."""
    width = len(cell)
    i, f, g, o = gates[:width], gates[width:], gates[2 * width :], gates[3 * width :]
    # These are three loops since LLVM vectorises none that has many arrays which might overlap.
    for unit in range(width):
        gate, shown = sigmoid(o[unit]), tanh(cell[unit])
        d_cell[unit] += d_output[unit] * gate * (f32(1) - shown * shown)
        o[unit] = d_output[unit] * shown * gate * (f32(1) - gate)
    for unit in range(width):
        gate, update = sigmoid(i[unit]), tanh(g[unit])
        i[unit] = d_cell[unit] * update * gate * (f32(1) - gate)
        g[unit] = d_cell[unit] * gate * (f32(1) - update * update)
    for unit in range(width):
        gate = sigmoid(f[unit])
        f[unit] = d_cell[unit] * before[unit] * gate * (f32(1) - gate)
        d_cell[unit] *= gate


@kernel
def _forward(
    start: int, stop: int, first: int, gates: Floats, panels: Floats, outputs: Floats, cells: Floats
) -> None:
    for t in range(first, first + len(gates)):
        rows = gates[t - first]
        if len(panels):
            add_product(rows[start:stop], outputs[t, start:stop], panels)
        for clip in range(start, stop):
            cell_forward(rows[clip], cells[t, clip], cells[t + 1, clip], outputs[t + 1, clip])


@kernel
def _backward(
    start: int,
    stop: int,
    first: int,
    gates: Floats,
    panels: Floats,
    d_outputs: Floats,
    carried: Floats,
    cells: Floats,
    d_cells: Floats,
) -> None:
    for t in range(first + len(gates) - 1, first - 1, -1):
        rows = gates[t - first]
        for clip in range(start, stop):
            before, cell = cells[t, clip], cells[t + 1, clip]
            add(carried[clip], d_outputs[t, clip])
            cell_backward(rows[clip], before, cell, carried[clip], d_cells[clip])
            fill(carried[clip], f32(0))
        if len(panels) and t > 0:
            add_product(carried[start:stop], rows[start:stop], panels)
