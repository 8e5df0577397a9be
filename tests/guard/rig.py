"""A small model under a guard, with ways to make its steps fail."""

import math

import torch
from torch import nn

from ampkit import StepGuard
from tests.helpers import state_of


class Rig:
    def __init__(self, precision, device="cpu", optimizer=None, **options):
        torch.manual_seed(0)
        layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)]
        self.model = nn.Sequential(*layers).to(device)
        self.x, self.y = torch.randn(32, 4).to(device), torch.randn(32, 1).to(device)
        self.optimizer = (optimizer or (lambda p: torch.optim.Adam(p, 1e-2)))(
            self.model.parameters()
        )
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.guard = StepGuard(
            self.model, self.optimizer, precision=precision, scheduler=self.scheduler, **options
        )

    def state(self):
        return state_of(self.model, self.optimizer, self.scheduler)

    def loss(self, gain=1.0):
        return 0.1 * nn.functional.mse_loss(self.model(gain * self.x).float(), self.y)

    def forward_overflow(self):
        return self.loss(gain=1e6)

    def backward_overflow(self):
        return 1e9 * self.loss()

    def nan_input(self):
        return self.loss(gain=math.nan)

    def nan_loss_with_finite_gradients(self):
        return self.loss() + math.nan

    def finite_loss_with_nan_gradient(self):
        return (0 * self.loss()).sqrt()

    def gradient_norm_overflow(self):
        return 1e25 * self.loss()

    def poisoned_buffer(self):
        loss = self.loss()
        self.model[1].running_var.data[0] = math.inf
        return loss
