"""Optimizers, learning-rate schedules and the weight average."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ampkit.config.sections import AdamConfig, SchedulerConfig, SgdConfig
from ampkit.engine.recipe import Recipe
from ampkit.guard.optimizers import MAIN
from ampkit.torch_private import foreach_lerp_

_RECOVERY_START, _RECOVERY_STEPS = 1e-3, 50


class ObjectiveOptimizers(dict[str, torch.optim.Optimizer]):
    """One optimizer for each of a recipe's objectives. "main" has all remaining parameters.

    Frozen parameters are included, since a recipe may release them later.
    """

    def __init__(self, recipe: Recipe, config: AdamConfig | SgdConfig) -> None:
        groups = {name: list(part.parameters()) for name, part in recipe.objectives().items()}
        claimed = {parameter for group in groups.values() for parameter in group}
        rest = [parameter for parameter in recipe.parameters() if parameter not in claimed]
        super().__init__({n: _make_optimizer(x, config) for n, x in {MAIN: rest, **groups}.items()})
        self._recipe = recipe
        # True from the start of an optimizer update to the end of its step, when the weights must
        # not be saved.
        self.mid_update = False
        for optimizer in self.values():
            optimizer.register_step_pre_hook(self._before_update)

    @property
    def rate(self) -> float:
        """The learning rate, which all objectives share."""
        return self[MAIN].param_groups[0]["lr"]

    @rate.setter
    def rate(self, rate: float) -> None:
        for optimizer in self.values():
            optimizer.param_groups[0]["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {n: x.state_dict() | {"parameter_names": self._names(x)} for n, x in self.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load each parameter's state by its name. The settings stay those of the config."""
        for objective, optimizer in self.items():
            stored, names = state[objective], self._names(optimizer)
            stored_names = stored["parameter_names"]
            if stored_names is None:
                # Checkpoint format 1 has no names. Its indices count only the parameters that are
                # trainable after construction.
                stored_names = [x for x in names if self._recipe.get_parameter(x).requires_grad]
            by_name = {stored_names[number]: x for number, x in stored["state"].items()}
            moments = {number: by_name[x] for number, x in enumerate(names) if x in by_name}
            groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict({"state": moments, "param_groups": groups})

    def _names(self, optimizer: torch.optim.Optimizer) -> list[str]:
        names = {parameter: name for name, parameter in self._recipe.named_parameters()}
        return [names[parameter] for parameter in optimizer.param_groups[0]["params"]]

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.mid_update = True
        # Make gradients dense, since Adam and weight decay reject those of
        # `nn.Embedding(sparse=True)`.
        for parameter in optimizer.param_groups[0]["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()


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


def rate_factor(config: SchedulerConfig, applied: int) -> float:
    """Return the share of the peak learning rate to use after `applied` steps."""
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
    """An exponential moving average of the parameters. With no `decay`, it holds nothing.

    Buffers are left out, since running statistics are averages already.
    """

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self._decay = decay
        # Hold the parameters and not their `.data`, which a forward pass may replace.
        self._live = {name: x for name, x in model.named_parameters() if decay and _can_learn(x)}
        self._mean = {name: tensor.detach().clone() for name, tensor in self._live.items()}

    @torch.no_grad()
    def update(self, applied: int) -> None:
        if not self._decay:
            return
        # The decay starts low, or a short run's average would be mostly its initial weights.
        decay = min(self._decay, (1 + applied) / (10 + applied))
        foreach_lerp_(list(self._mean.values()), list(self._live.values()), 1 - decay)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Put the average in the model for the length of the block."""
        kept = {name: tensor.detach().clone() for name, tensor in self._live.items()}
        try:
            _copy(self._live, self._mean)
            yield
        finally:
            _copy(self._live, kept)

    def state_dict(self) -> dict[str, Tensor] | None:
        return self._mean or None

    def load_state_dict(self, state: dict[str, Tensor] | None) -> None:
        # With no stored average, as when a resume turns it on, start from the current weights.
        if state:
            _copy(self._mean, state)


def _copy(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.detach().copy_(sources[name])
