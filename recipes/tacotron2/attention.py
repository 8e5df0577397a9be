"""The decoder's first LSTM and its location-sensitive attention, one step at a time."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ampkit.numerics import fp32_island
from ampkit.numerics.islands import autocast_off, matmul_dtype
from ampkit.precision.execution import on_plain_path
from ampkit.recipes.tacotron2.config import ModelConfig
from ampkit.recipes.tacotron2.fused import AttentionLoop, update_cell

_LOCATION_FILTERS = 32


class Memory(NamedTuple):
    """An encoded text, as attention reads it. All fp32."""

    values: Tensor  # (B, L, encoder width)
    keys: Tensor  # (B, L, attention width)
    mask_bias: Tensor  # (B, L): 0 at a symbol, -inf in the padding.


class AlignerState(NamedTuple):
    context: Tensor
    output: Tensor
    cell: Tensor
    weights: Tensor  # (B, L)
    total: Tensor  # The sum of all weights so far.


@fp32_island
class Attention(nn.Module):
    """All in fp32: half precision flushes small weights to 0, and their running sum stalls."""

    def __init__(self, query_width: int, width: int, kernel: int) -> None:
        super().__init__()
        self.query = nn.Linear(query_width, width, bias=False)
        self.filters = nn.Conv1d(2, _LOCATION_FILTERS, kernel, padding=kernel // 2, bias=False)
        self.location = nn.Linear(_LOCATION_FILTERS, width, bias=False)
        self.energy = nn.Linear(width, 1, bias=False)
        with torch.no_grad():
            # If location outweighs content at first, attention learns a fixed staircase, which
            # has a fine align_error and says nothing.
            self.location.weight /= 3

    def forward(
        self, query: Tensor, memory: Memory, weights: Tensor, total: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next context, weights and total."""
        location = self.location(self.filters(torch.stack([weights, total], dim=1)).mT)
        hidden = torch.tanh(memory.keys + location + self.query(query)[:, None])
        weights = (self.energy(hidden)[..., 0] + memory.mask_bias).softmax(dim=-1)
        return (weights[:, None] @ memory.values)[:, 0], weights, total + weights


class Aligner(nn.Module):
    """The only part of the model that is sequential under teacher forcing."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__()
        self.keys = nn.Linear(config.encoder_width, config.attention_width)
        self.feed = nn.Linear(config.prenet_width, 4 * width)
        self.feedback = nn.Linear(config.encoder_width + width, 4 * width, bias=False)
        self.attention = Attention(width, config.attention_width, config.attention_kernel)
        self._width = width

    def forward(self, frames: Tensor, encoded: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Map the prenet's (S, B, P) to contexts joined with outputs, and weights (S, B, L)."""
        memory = self.memory(encoded, mask)
        if on_plain_path():
            states = [self.start(memory)]
            for frame in frames:
                states.append(self.step(frame, memory, states[-1]))
            context, output, _, weights, _ = map(torch.stack, zip(*states[1:], strict=True))
            return torch.cat([context, output], dim=-1), weights
        attention, dtype = self.attention, matmul_dtype(self.feedback, frames.device)
        input_gates = self.feed(frames)
        with autocast_off():
            # Nothing lies between the two location layers, so they are one.
            location = attention.location.weight @ attention.filters.weight.flatten(1)
            return AttentionLoop.apply(
                input_gates.to(dtype),
                self.feedback.weight.to(dtype),
                2 * attention.query.weight,
                2 * location,
                2 * attention.energy.weight[0],
                memory.values,
                2 * memory.keys,
                memory.mask_bias.flatten(),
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
