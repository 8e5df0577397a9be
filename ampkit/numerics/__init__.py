"""Losses and layers that stay accurate under autocast. They need nothing but torch.

Each takes any float dtype, computes in fp32 (float64 stays float64) and does not reduce.
"""

from ampkit.numerics.islands import fp32_island
from ampkit.numerics.kl import (
    bernoulli_kl,
    full_gaussian_kl,
    gaussian_kl,
    lowrank_gaussian_kl,
    stable_cholesky,
)
from ampkit.numerics.mdn import MDNHead, mdn_nll
from ampkit.numerics.norm import MaskedBatchNorm1d, StableLayerNorm, masked_moments

__all__ = [
    "MDNHead",
    "MaskedBatchNorm1d",
    "StableLayerNorm",
    "bernoulli_kl",
    "fp32_island",
    "full_gaussian_kl",
    "gaussian_kl",
    "lowrank_gaussian_kl",
    "masked_moments",
    "mdn_nll",
    "stable_cholesky",
]
