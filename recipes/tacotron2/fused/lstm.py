"""The LSTM of the encoder and of the decoder's second layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ampkit.numerics import fp32_island
from ampkit.numerics.islands import autocast_off, matmul_dtype
from ampkit.precision.execution import on_plain_path
from ampkit.recipes.kernels import suits_kernels
from ampkit.recipes.tacotron2.fused.cpu.lstm import LstmLoop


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
        # Synthesis runs only the encoder's, once, and should not wait for a kernel to compile.
        is_synthesis = dtype == weight.dtype and not torch.is_grad_enabled()
        if is_synthesis or not suits_kernels(weight):
            # Kernel launches dominate on a GPU, so one fused fp32 call beats a half-precision
            # loop. Under autocast, cuDNN would keep the cell in fp16, even in a bf16 run.
            return fp32_island(super().forward)(x)[0]
        gates = functional.linear(x, self.weight_ih_l0, self.bias_ih_l0 + self.bias_hh_l0)
        with autocast_off():
            return LstmLoop.apply(gates, weight.to(dtype))

    def start(self, batch: int) -> tuple[Tensor, Tensor]:
        zeros = self.weight_hh_l0.new_zeros(batch, self.hidden_size)
        return zeros, zeros

    def step(self, x: Tensor, output: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        input_gates = functional.linear(x, self.weight_ih_l0, self.bias_ih_l0)
        recurrent_gates = functional.linear(output, self.weight_hh_l0, self.bias_hh_l0)
        return update_cell(input_gates + recurrent_gates, cell)


@fp32_island
def update_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next output and cell state, given the gates before their activations."""
    i, f, g, o = gates.chunk(4, dim=-1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell
