"""Optimizers, learning-rate schedules and the weight average."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ampkit.engine.config import AdamConfig, SchedulerConfig, SgdConfig
from ampkit.engine.recipe import Recipe
from ampkit.guard.optimizers import MAIN


def make_optimizers(
    recipe: Recipe, config: AdamConfig | SgdConfig
) -> dict[str, torch.optim.Optimizer]:
    """Make one for each of the recipe's objectives. "main" has what no other claims."""
    groups = {name: list(part.parameters()) for name, part in recipe.objectives().items()}
    claimed = {parameter for group in groups.values() for parameter in group}
    rest = [parameter for parameter in recipe.parameters() if parameter not in claimed]
    return {name: _make_optimizer(x, config) for name, x in {MAIN: rest, **groups}.items()}


def _make_optimizer(
    parameters: list[nn.Parameter], config: AdamConfig | SgdConfig
) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    decay = config.weight_decay
    if isinstance(config, SgdConfig):
        return torch.optim.SGD(parameters, config.lr, config.momentum, weight_decay=decay)
    betas = (config.betas[0], config.betas[1])
    if config.name == "radam":
        return torch.optim.RAdam(parameters, config.lr, betas, config.eps, decay)
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    return kind(parameters, config.lr, betas, config.eps, decay, fused=True)


def rate_factor(config: SchedulerConfig, applied: int) -> float:
    if applied < config.warmup:
        return (applied + 1) / config.warmup
    done = min((applied - config.warmup) / max(config.steps - config.warmup, 1), 1.0)
    match config.name:
        case "constant":
            return 1.0
        case "exponential":
            return config.final_ratio**done
        case "linear":
            left = 1 - done
        case "cosine":
            left = (1 + math.cos(math.pi * done)) / 2
    return config.final_ratio + (1 - config.final_ratio) * left


class WeightAverage:
    """An exponential moving average of the parameters. Buffers are averages already."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        self._live = {name: parameter.detach() for name, parameter in model.named_parameters()}
        self._mean = {name: tensor.clone() for name, tensor in self._live.items()}

    def update(self, applied: int) -> None:
        # The decay starts low, or a short run's average would be mostly its initial weights.
        decay = min(self._decay, (1 + applied) / (10 + applied))
        torch._foreach_lerp_(list(self._mean.values()), list(self._live.values()), 1 - decay)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Put the average in the model for the length of the block."""
        kept = {name: tensor.clone() for name, tensor in self._live.items()}
        try:
            _copy(self._live, self._mean)
            yield
        finally:
            _copy(self._live, kept)

    def state_dict(self) -> dict[str, Tensor]:
        return self._mean

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        _copy(self._mean, state)


def _copy(targets: dict[str, Tensor], sources: dict[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])
