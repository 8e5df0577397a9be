"""Optimizers, learning-rate schedules and the weight average."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ampkit.config.sections import AdamConfig, SchedulerConfig, SgdConfig
from ampkit.engine.recipe import Recipe
from ampkit.guard.optimizers import MAIN

_RECOVERY_START, _RECOVERY_STEPS = 1e-3, 50


def make_optimizers(
    recipe: Recipe, config: AdamConfig | SgdConfig
) -> dict[str, torch.optim.Optimizer]:
    """Make one for each of the recipe's objectives. "main" has what no other claims.

    Frozen parameters are included, since a recipe may release them later.
    """
    groups = {name: list(part.parameters()) for name, part in recipe.objectives().items()}
    claimed = {parameter for group in groups.values() for parameter in group}
    rest = [parameter for parameter in recipe.parameters() if parameter not in claimed]
    optimizers = {name: _make_optimizer(x, config) for name, x in {MAIN: rest, **groups}.items()}
    for optimizer in optimizers.values():
        optimizer.register_step_pre_hook(_make_gradients_dense)
    return optimizers


def parameter_names(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[str]:
    """Name the parameters that the optimizer's state refers to by number."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for parameter in optimizer.param_groups[0]["params"]]


def load_optimizer(
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    stored: Mapping[str, Any],
    stored_names: Sequence[str] | None,
) -> None:
    """Load each parameter's state by its name. The settings stay those of the config.

    A format 1 checkpoint has no `stored_names`. It numbers the parameters that the recipe's
    constructor leaves trainable, so `model` must be as that left it.
    """
    names = parameter_names(optimizer, model)
    if stored_names is None:
        stored_names = [name for name in names if model.get_parameter(name).requires_grad]
    by_name = {stored_names[number]: state for number, state in stored["state"].items()}
    state = {number: by_name[name] for number, name in enumerate(names) if name in by_name}
    groups = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _make_optimizer(
    parameters: list[nn.Parameter], config: AdamConfig | SgdConfig
) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in parameters if _can_learn(parameter)]
    decay = config.weight_decay
    if isinstance(config, SgdConfig):
        return torch.optim.SGD(parameters, config.lr, config.momentum, weight_decay=decay)
    betas = (config.betas[0], config.betas[1])
    if config.name == "radam":
        return torch.optim.RAdam(parameters, config.lr, betas, config.eps, decay)
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    fused = not any(parameter.is_complex() for parameter in parameters)
    return kind(parameters, config.lr, betas, config.eps, decay, fused=fused)


def _can_learn(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def _make_gradients_dense(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Adam and weight decay refuse the gradient of an `nn.Embedding(sparse=True)`."""
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()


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


def recovery_factor(steps: int) -> float:
    """Return the share of the rate to use, `steps` applied steps after a rollback.

    It starts at a thousandth, so that whatever blew the run up has time to pass. Otherwise one
    short cause would use up every try, and leave the rate cut to a hundredth.
    """
    return _RECOVERY_START ** max(1 - steps / _RECOVERY_STEPS, 0)


class WeightAverage:
    """An exponential moving average of the parameters. Buffers are averages already."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        # The parameters themselves, since a forward pass may give one new `.data`.
        self._live = {name: x for name, x in model.named_parameters() if _can_learn(x)}
        self._mean = {name: tensor.detach().clone() for name, tensor in self._live.items()}

    @torch.no_grad()
    def update(self, applied: int) -> None:
        # The decay starts low, or a short run's average would be mostly its initial weights.
        decay = min(self._decay, (1 + applied) / (10 + applied))
        torch._foreach_lerp_(list(self._mean.values()), list(self._live.values()), 1 - decay)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Put the average in the model for the length of the block."""
        kept = {name: tensor.detach().clone() for name, tensor in self._live.items()}
        try:
            _copy(self._live, self._mean)
            yield
        finally:
            _copy(self._live, kept)

    def state_dict(self) -> dict[str, Tensor]:
        return self._mean

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        _copy(self._mean, state)


def put_average(model: nn.Module, average: Mapping[str, Tensor]) -> None:
    """Give `model` the stored average of each parameter that has one."""
    _copy({name: x for name, x in model.named_parameters() if name in average}, average)


def _copy(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.detach().copy_(sources[name])
