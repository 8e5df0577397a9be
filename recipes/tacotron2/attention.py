"""The decoder's first LSTM and its location-sensitive attention, one step at a time."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ampkit.numerics import fp32_island
from ampkit.numerics.islands import autocast_off, matmul_dtype
from ampkit.precision.execution import on_plain_path
from ampkit.recipes.kernels import suits_kernels
from ampkit.recipes.tacotron2.config import ModelConfig
from ampkit.recipes.tacotron2.fused.attention import AttentionLoop
from ampkit.recipes.tacotron2.fused.cpu.attention import CpuAttentionLoop
from ampkit.recipes.tacotron2.fused.lstm import update_cell

_LOCATION_FILTERS = 32


class Memory(NamedTuple):
    """An encoded text, in the form that attention reads. All tensors are fp32."""

    values: Tensor  # (B, L, encoder width)
    keys: Tensor  # (B, L, attention width)
    mask_bias: Tensor  # (B, L): 0 at a symbol, -inf in the padding.


class AlignerState(NamedTuple):
    """What the aligner carries from one decoder step to the next."""

    context: Tensor
    output: Tensor
    cell: Tensor
    weights: Tensor  # (B, L)
    total: Tensor  # The cumulative attention weights.


@fp32_island
class Attention(nn.Module):
    """Location-sensitive attention.

    It runs in fp32: half precision flushes small weights to 0, and stops their running sum growing.
    """

    def __init__(self, query_width: int, width: int, kernel: int) -> None:
        super().__init__()
        self.query = nn.Linear(query_width, width, bias=False)
        self.filters = nn.Conv1d(2, _LOCATION_FILTERS, kernel, padding=kernel // 2, bias=False)
        self.location = nn.Linear(_LOCATION_FILTERS, width, bias=False)
        self.energy = nn.Linear(width, 1, bias=False)
        with torch.no_grad():
            # Start the location term small. If it outweighs content at first, attention learns to
            # advance at a fixed rate whatever the text: align_error is then low, but the speech is
            # unintelligible.
            self.location.weight /= 3

    def forward(
        self, query: Tensor, memory: Memory, weights: Tensor, total: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next context vector, attention weights and cumulative weights."""
        location = self.location(self.filters(torch.stack([weights, total], dim=1)).mT)
        hidden = torch.tanh(memory.keys + location + self.query(query)[:, None])
        weights = (self.energy(hidden)[..., 0] + memory.mask_bias).softmax(dim=-1)
        return (weights[:, None] @ memory.values)[:, 0], weights, total + weights


class Aligner(nn.Module):
    """The attention LSTM together with its attention.

    Each feeds the other, so they run step by step even under teacher forcing.
    """

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__()
        self.keys = nn.Linear(config.encoder_width, config.attention_width)
        self.feed = nn.Linear(config.prenet_width, 4 * width)
        self.feedback = nn.Linear(config.encoder_width + width, 4 * width, bias=False)
        self.attention = Attention(width, config.attention_width, config.attention_kernel)
        self._width = width

    def forward(self, frames: Tensor, encoded: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Run all S steps on the prenet's output, (S, B, prenet width).

        Returns each step's context concatenated with its LSTM output, and the weights (S, B, L).
        """
        memory = self.memory(encoded, mask)
        if on_plain_path():
            states = [self.start(memory)]
            for frame in frames:
                states.append(self.step(frame, memory, states[-1]))
            context, output, _, weights, _ = map(torch.stack, zip(*states[1:], strict=True))
            return torch.cat([context, output], dim=-1), weights
        attention, dtype = self.attention, matmul_dtype(self.feedback, frames.device)
        input_gates = self.feed(frames)
        loop = CpuAttentionLoop if suits_kernels(encoded) else AttentionLoop
        with autocast_off():
            # The two location layers have no activation between them, so fold them into one.
            # `Layers` explains the factors of 2.
            location = attention.location.weight @ attention.filters.weight.flatten(1)
            return loop.apply(
                input_gates.to(dtype),
                self.feedback.weight.to(dtype),
                2 * attention.query.weight,
                2 * location,
                2 * attention.energy.weight[0],
                memory.values,
                2 * memory.keys,
                memory.mask_bias,
            )

    def memory(self, encoded: Tensor, mask: Tensor) -> Memory:
        keys = self.keys(encoded).to(encoded.dtype)
        return Memory(encoded, keys, encoded.new_zeros(mask.shape).masked_fill(~mask, -torch.inf))

    def start(self, memory: Memory) -> AlignerState:
        batch, symbols, size = memory.values.shape
        sizes = (size, self._width, self._width, symbols, symbols)
        return AlignerState(*(memory.values.new_zeros(batch, size) for size in sizes))

    def step(self, frame: Tensor, memory: Memory, state: AlignerState) -> AlignerState:
        gates = self.feed(frame) + self.feedback(torch.cat([state.context, state.output], dim=-1))
        output, cell = update_cell(gates, state.cell)
        context, weights, total = self.attention(output, memory, state.weights, state.total)
        return AlignerState(context, output, cell, weights, total)
