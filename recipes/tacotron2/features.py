"""Between natural-log mels and the normalised ones that the model works in."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_LOUDEST = 2.0  # About the largest log-mel of speech at full scale.


def mel_statistics(mels: Iterable[NDArray[np.float32]]) -> dict[str, Any]:
    """Return each bin's mean, and one spread for all: an empty top band would have none."""
    count, total, squares = 0, np.zeros(1), np.zeros(1)
    for mel in mels:
        wide = mel.astype(np.float64)
        count, total, squares = count + len(mel), total + wide.sum(0), squares + (wide**2).sum(0)
    mean = total / count
    variance = (squares / count - mean**2).mean()
    return {"mean": mean.tolist(), "std": math.sqrt(max(variance, 1e-4))}


class MelScaler(nn.Module):
    mean: Tensor

    def __init__(self, statistics: dict[str, Any], floor: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(statistics["mean"]), persistent=False)
        self.std: float = statistics["std"]
        self._silence = math.log(floor)

    def normalise(self, mel: Tensor) -> Tensor:
        return (mel - self.mean) / self.std

    def restore(self, mel: Tensor) -> Tensor:
        return mel * self.std + self.mean

    def as_image(self, mel: Tensor) -> Tensor:
        """Map a normalised mel to about 0 for silence and 1 for full scale."""
        span = _LOUDEST - self._silence
        return torch.add((self.mean - self._silence) / span, mel, alpha=self.std / span)
