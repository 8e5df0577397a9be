"""A small GAN whose generator slices at random, as VITS's does."""

import random

import numpy as np
import torch
from torch import nn


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)
        self.slices = []

    def forward(self, x):
        start = int(torch.randint(5, ())) + random.randrange(5) + np.random.randint(5)
        self.slices.append(start)
        return self.last(self.norm(self.first(x[start : start + 16])).relu())


def make_gan(device="cpu"):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    critic = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(), nn.Linear(8, 1))
    return nn.ModuleDict({"generator": Generator(), "critic": critic}).to(device)


def critic_loss(critic, real, fake):
    return (critic(real).float() - 1).square().mean() + critic(
        fake.detach()
    ).float().square().mean()


def generator_loss(critic, fake):
    return (critic(fake).float() - 1).square().mean()
