"""LSTMs whose matmuls may be in half precision while their cell state stays in fp32.

A cell adds small updates to a large sum, and in bf16, 8 + 0.02 is 8. Sequences are time-major,
and gates are in torch's order: input, forget, candidate, output.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ampkit.numerics import fp32_island
from ampkit.numerics._islands import autocast_off, matmul_dtype, widen
from ampkit.precision.path import on_plain_path


@fp32_island
def update_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next output and cell state, given the gates before their activations."""
    admit, keep, candidate, show = gates.chunk(4, dim=-1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


class Lstm(nn.LSTM):
    """One layer in one direction, which starts from zeros."""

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
        dtype = matmul_dtype(self, x.device)
        if x.device.type != "cpu" or dtype == self.weight_hh_l0.dtype:
            # A GPU is bound by launches, so one fused call in fp32 beats a loop in half. Under
            # autocast, cuDNN would keep the cell in fp16, even in a bf16 run.
            return fp32_island(super().forward)(x)[0]
        gates = functional.linear(x, self.weight_ih_l0, self.bias_ih_l0 + self.bias_hh_l0)
        with autocast_off():
            return _Recurrence.apply(gates, self.weight_hh_l0.to(dtype))

    def start(self, batch: int) -> tuple[Tensor, Tensor]:
        zeros = self.weight_hh_l0.new_zeros(batch, self.hidden_size)
        return zeros, zeros

    def step(self, x: Tensor, output: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        fed = functional.linear(x, self.weight_ih_l0, self.bias_ih_l0)
        fed_back = functional.linear(output, self.weight_hh_l0, self.bias_hh_l0)
        return update_cell(fed + fed_back, cell)


class CellTape:
    """A cell's forward pass without autograd, which records what `CellGradients` needs."""

    def __init__(self, like_gates: Tensor) -> None:
        steps, batch, size = like_gates.shape
        dtype = torch.promote_types(like_gates.dtype, torch.float32)
        self.gates = like_gates.new_empty(steps, batch, size, dtype=dtype)
        self.cells = like_gates.new_zeros(steps + 1, batch, size // 4, dtype=dtype)
        self._candidate = slice(size // 2, 3 * size // 4)
        # Views are made once: in a loop of small operations, indexing costs as much as they do.
        parts = (part.unbind() for part in self.gates.chunk(4, dim=-1))
        self._steps = list(zip(self.gates.unbind(), *parts, strict=True))
        self._cells = self.cells.unbind()

    def step(self, t: int, gates: Tensor, output: Tensor) -> None:
        """Do what `update_cell` does, writing into `output`."""
        active, admit, keep, candidate, show = self._steps[t]
        gates = widen(gates)
        torch.sigmoid(gates, out=active)
        candidate.copy_(gates[:, self._candidate].contiguous().tanh_())
        cell = torch.mul(keep, self._cells[t], out=self._cells[t + 1]).addcmul_(admit, candidate)
        torch.mul(show, cell.tanh(), out=output)


class CellGradients:
    """A cell's backward pass. Whatever does not depend on a later step is computed at once."""

    def __init__(self, gates: Tensor, cells: Tensor) -> None:
        admit, keep, candidate, show = gates.chunk(4, dim=-1)
        shown = cells[1:].tanh()
        self.gates = torch.addcmul(gates, gates, gates, value=-1)  # The sigmoid's slope.
        by_gate = self.gates.unflatten(-1, (4, -1))
        by_gate[:, :, 0] *= candidate
        by_gate[:, :, 1] *= cells[:-1]
        by_gate[:, :, 2] = admit * (1 - candidate * candidate)
        by_gate[:, :, 3] *= shown
        parts = (self.gates, by_gate[:, :, :3], by_gate[:, :, 3], show * (1 - shown * shown), keep)
        self._steps = list(zip(*(part.unbind() for part in parts), strict=True))
        self._cell = torch.zeros_like(cells[0])

    def step(self, t: int, output: Tensor) -> Tensor:
        """Turn the output's gradient into the gates'. Steps must come last to first."""
        gates, into_cell, into_output, through_output, keep = self._steps[t]
        into_cell.mul_(self._cell.addcmul_(output, through_output)[:, None])
        into_output.mul_(output)
        self._cell.mul_(keep)
        return gates


def weight_gradient(outputs: Tensor, inputs: Tensor) -> Tensor:
    """Sum a linear layer's weight gradient over all steps in one matmul."""
    return outputs.flatten(0, 1).T @ inputs.flatten(0, 1).to(outputs.dtype)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fed: Tensor, weight: Tensor) -> Tensor:
        tape = CellTape(fed)
        outputs, transposed = torch.zeros_like(tape.cells), weight.T
        rows = outputs.unbind()
        for t, row in enumerate(fed.unbind()):
            tape.step(t, torch.addmm(row, rows[t].to(weight.dtype), transposed), rows[t + 1])
        ctx.save_for_backward(weight, outputs, tape.gates, tape.cells)
        return outputs[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        weight, outputs, *tape = ctx.saved_tensors
        cell, later = CellGradients(*tape), torch.zeros_like(outputs[0])
        for t in reversed(range(len(gradient))):
            later = cell.step(t, gradient[t] + later).to(weight.dtype) @ weight
        gates = cell.gates.to(weight.dtype)
        return gates, weight_gradient(gates, outputs[:-1])
