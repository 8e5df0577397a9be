"""The pitch model: flow matching over the contour, which draws a new take from each noise.

A model of the mean cannot sing vibrato, since vibrato's phase differs from take to take.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ampkit.numerics import fp32_island

_PATCH = 4  # Frames in one position of the network. Longer patches make it cheaper.
_EMBEDDING = 16
_DILATIONS = (1, 2, 4, 8, 16, 1)  # These reach 0.64 s to each side.
_STRETCH = 160  # In training, this many frames share a flow time.
_STEPS = 12


@fp32_island  # The model's matmuls are too small to gain from half precision.
class PitchModel(nn.Module):
    """Gated dilated convolutions that carry noise, at time 0, to a contour, at time 1.

    `inputs` are the acoustic model's, (frames, columns). `steps` and a contour are (frames,), as
    `ampkit.singing.features.contour` defines them.
    """

    taps: Tensor

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, _EMBEDDING)
        self.first = nn.Linear(_PATCH * (_EMBEDDING + 4), width)
        # A linear layer over gathered taps, since a convolution is slow on each new length.
        self.blocks = nn.ModuleList(nn.Linear(3 * width, 2 * width) for _ in _DILATIONS)
        self.last = nn.Linear(width, _PATCH)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)
        taps = torch.tensor(_DILATIONS)[:, None, None] * torch.arange(-1, 2)
        self.register_buffer("taps", taps, persistent=False)

    def forward(self, x: Tensor, time: Tensor, inputs: Tensor, steps: Tensor) -> Tensor:
        """Return the flow's velocity at `x`, with a `time` for each frame."""
        centred = 2 * time - 1
        # For a contour of white noise, `x` would have this variance, and the velocity would be
        # `centred * x / variance`. The network learns only what differs from that.
        square = centred * centred
        scaled = 2 * x / (1 + square)
        frames = torch.cat(
            [self.embed(inputs), torch.stack([steps, scaled, centred, square], 1)], 1
        )
        frames = functional.pad(frames, (0, 0, 0, -len(x) % _PATCH))
        hidden = self.first(frames.view(-1, self.first.in_features))
        places = torch.arange(len(hidden), device=x.device)[:, None]
        reads = (places + self.taps).clamp(0, len(hidden) - 1).flatten(1)
        for block, rows in zip(self.blocks, reads, strict=True):
            windows = hidden.index_select(0, rows).view(len(hidden), -1)
            hidden = hidden + functional.glu(block(windows))
        return self.last(hidden).flatten()[: len(x)] + centred * scaled

    def loss(self, contour: Tensor, inputs: Tensor, steps: Tensor, shares: Tensor) -> Tensor:
        """Return the velocity's squared error, summed over frames with the weights `shares`.

        Phrases may lie end to end, since rests separate them.
        """
        stretches = -(-len(contour) // _STRETCH)
        time = torch.rand(stretches, 1, device=contour.device).expand(-1, _STRETCH)
        time, noise = time.flatten()[: len(contour)], torch.randn_like(contour)
        velocity = self(torch.lerp(noise, contour, time), time, inputs, steps)
        return (functional.mse_loss(velocity, contour - noise, reduction="none") * shares).sum()

    def sample(self, inputs: Tensor, steps: Tensor, seed: int) -> Tensor:
        """Draw a contour by the midpoint method. A seed gives the same noise on every device."""
        # Draw whole blocks of 16, or torch would give other numbers at the end of another length.
        size, generator = len(steps) + -len(steps) % 16, torch.Generator().manual_seed(seed)
        x = torch.randn(size, generator=generator)[: len(steps)].to(steps)
        for step in range(_STEPS):
            time = torch.full_like(x, step / _STEPS)
            middle = x + self(x, time, inputs, steps) / (2 * _STEPS)
            x = x + self(middle, time + 0.5 / _STEPS, inputs, steps) / _STEPS
        return x
