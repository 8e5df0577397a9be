"""A small network and its batches, for every framework."""

import math
from contextlib import nullcontext

import torch
from torch import nn

from ampkit.precision.emulation import emulated_half
from ampkit.precision.hardware import choose_precision

OVERFLOW, NAN = 1e6, math.nan


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Linear(4, 8), nn.BatchNorm1d(8)
        self.twice, self.last = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        x = nn.functional.dropout(self.norm(self.first(x)), 0.1, self.training)
        return self.last(self.twice(self.twice(x).tanh()))


def error(prediction):
    return (prediction.float() - 1).square().mean() / 10


def batches(count, faults=None):
    """`faults` gives some of the batches a factor, by their index."""
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randn(32, 4, generator=generator) * (faults or {}).get(n, 1) for n in range(count)
    ]


def same_kernels(precision, device="cpu"):
    """Give a framework's own mixed precision the kernels that the guard uses on this machine."""
    emulated = choose_precision(precision, torch.device(device)).emulated
    return emulated_half() if emulated else nullcontext()
