"""Deriving seeds from a run's, and giving them to the generators of torch, numpy and `random`."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """Hash `parts`, such as (seed, "epoch", 3), into a 63-bit seed."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def seed_everything(seed: int) -> None:
    seed_cpu(seed)
    # torch.manual_seed takes milliseconds: it formats a traceback for each kind of absent device.
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def seed_cpu(seed: int) -> None:
    """Seed every global generator but a GPU's."""
    torch.default_generator.manual_seed(seed)
    # With one seed, the three would draw related numbers, since all are Mersenne Twisters.
    random.seed(derive_seed(seed, "random"))
    np.random.seed(derive_seed(seed, "numpy") % 2**32)
