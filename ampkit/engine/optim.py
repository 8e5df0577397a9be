"""A recipe's optimizers, and the weight average."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampkit.config.sections import AdamConfig, SchedulerConfig, SgdConfig
from ampkit.engine.recipe import Recipe
from ampkit.engine.schedules import OwnSchedule
from ampkit.errors import UsageError, some_of, suggest
from ampkit.guard.optimizers import MAIN
from ampkit.torch_private import foreach_lerp_


class ObjectiveOptimizers(dict[str, Optimizer]):
    """One optimizer for each of a recipe's objectives. "main" has any remaining parameters.

    Frozen parameters are included, since a recipe may release them later.
    """

    def __init__(self, recipe: Recipe, config: AdamConfig | SgdConfig) -> None:
        self._recipe = recipe
        self._names: dict[Any, str] = {x: name for name, x in recipe.named_parameters()}
        parameters = self._by_objective()
        for name in config.objectives.keys() - parameters.keys():
            hint = suggest(name, parameters)
            raise UsageError(f"optimizer.{name}: the recipe has no objective {name}. {hint}")
        super().__init__({n: self._make(n, x, config.of(n)) for n, x in parameters.items()})
        self._peaks = {
            name: [x.get("lr") for x in each.param_groups] for name, each in self.items()
        }
        self._own_schedules = {
            name: OwnSchedule.of(each, functools.partial(recipe.make_scheduler, name, each))
            for name, each in self.items()
        }
        self._as_made = {name: list(map(dict, each.param_groups)) for name, each in self.items()}
        # True from the start of an optimizer update to the end of its step, when the weights must
        # not be saved.
        self.mid_update = False
        for optimizer in self.values():
            optimizer.register_step_pre_hook(self._before_update)

    @property
    def rates(self) -> dict[str, float]:
        """The learning rate of each objective's first group."""
        return {name: float(each.param_groups[0].get("lr") or 0) for name, each in self.items()}

    @property
    def follow_validation(self) -> bool:
        return any(x and x.follows_validation for x in self._own_schedules.values())

    def set_rates(
        self, applied: int, scores: Sequence[float], *, cut: float, shape: float, recovery: float
    ) -> None:
        """Set every rate. `shape` is the config's schedule. The others come from rollbacks."""
        for name, optimizer in self.items():
            own = self._own_schedules[name]
            rates = own.rates(applied, scores) if own else self._peaks[name]
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                if rate is not None:  # Some optimizers choose their rate themselves.
                    group["lr"] = rate * cut * (1 if own else shape) * recovery

    def describe(self, objective: str, config: SchedulerConfig) -> str:
        optimizer, own = self[objective], self._own_schedules[objective]
        decays = [group.get("weight_decay") for group in optimizer.param_groups]
        settings = {"rate": self._peaks[objective], "weight decay": decays}
        parts = [type(optimizer).__name__] + [
            f"{label} {' and '.join(dict.fromkeys(f'{x:g}' for x in values))}"
            for label, values in settings.items()
            if None not in values
        ]
        if own:
            return ", ".join([*parts, f"the recipe's {type(own.scheduler).__name__}"])
        return ", ".join([*parts, f"{config.name} schedule after {config.warmup} steps of warm-up"])

    def state_dict(self) -> dict[str, Any]:
        return {
            name: each.state_dict()
            | {"parameter_names": self._names_in(each), "group_state": self._group_state(name)}
            for name, each in self.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load each parameter's state by its name. The settings stay those of the config."""
        for objective, optimizer in self.items():
            stored, names = state[objective], self._names_in(optimizer)
            stored_names = stored["parameter_names"]
            if stored_names is None:
                # Checkpoint format 1 has no names. Its indices count only the parameters that are
                # trainable after construction.
                stored_names = [x for x in names if self._recipe.get_parameter(x).requires_grad]
            moments = {key: x for key, x in stored["state"].items() if not isinstance(key, int)}
            by_name = {stored_names[n]: x for n, x in stored["state"].items() if n not in moments}
            moments |= {number: by_name[x] for number, x in enumerate(names) if x in by_name}
            groups = optimizer.state_dict()["param_groups"]
            for group, kept in zip(groups, stored.get("group_state", ()), strict=False):
                group.update(kept)
            rest = {k: x for k, x in stored.items() if k not in ("parameter_names", "group_state")}
            optimizer.load_state_dict(rest | {"state": moments, "param_groups": groups})

    def _by_objective(self) -> dict[str, dict[str, nn.Parameter]]:
        owners: dict[Tensor, str] = {}
        for objective, part in self._recipe.objectives().items():
            parameters = list(filter(_can_learn, part.parameters()))
            if not parameters or not self._names.keys() >= set(parameters):
                raise UsageError(
                    f"Objective {objective} has no parameters, or some that are not the recipe's. "
                    "Name a module that is an attribute of the recipe."
                )
            for parameter in parameters:
                if owners.setdefault(parameter, objective) != objective:
                    raise UsageError(
                        f"Objectives {owners[parameter]} and {objective} share "
                        f"{self._names[parameter]}. Give each parameter to one of them."
                    )
        found: dict[str, dict[str, nn.Parameter]] = {x: {} for x in (MAIN, *owners.values())}
        for parameter, name in self._names.items():
            if _can_learn(parameter):
                found[owners.get(parameter, MAIN)][name] = parameter
        return {objective: named for objective, named in found.items() if named}

    def _make(
        self, objective: str, named: dict[str, nn.Parameter], settings: AdamConfig | SgdConfig
    ) -> Optimizer:
        groups = self._recipe.parameter_groups(objective, dict(named))
        groups = [group | {"params": list(group["params"])} for group in groups]
        self._check_groups("parameter_groups", objective, named, groups)
        optimizer = self._recipe.make_optimizer(objective, groups, settings)
        if optimizer is None:
            return _make_optimizer(groups, settings)
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            raise UsageError(f"The recipe's make_optimizer returns a {kind}. Return an Optimizer.")
        self._check_groups("make_optimizer", objective, named, optimizer.param_groups)
        return optimizer

    def _check_groups(
        self,
        hook: str,
        objective: str,
        named: dict[str, nn.Parameter],
        groups: list[dict[str, Any]],
    ) -> None:
        counts = Counter[Tensor](x for group in groups for x in group["params"])
        flaws = {
            "leaves out": [name for name, x in named.items() if x.requires_grad and not counts[x]],
            "repeats": [name for name, x in named.items() if counts[x] > 1],
            "adds": [self._names.get(x, "a tensor") for x in counts.keys() - named.values()],
        }
        for flaw, names in flaws.items():
            if names:
                raise UsageError(
                    f"For objective {objective}, the recipe's {hook} {flaw} {some_of(names)}. Put "
                    "each parameter that it is given in one group. To freeze one, use "
                    "requires_grad_(False)."
                )

    def _group_state(self, objective: str) -> list[dict[str, Any]]:
        """Return what an optimizer keeps in its groups, as Prodigy does with its step size."""
        pairs = zip(self[objective].param_groups, self._as_made[objective], strict=True)
        return [
            {
                key: value
                for key, value in group.items()
                if key not in ("params", "lr")
                and (torch.is_tensor(value) or value != made.get(key))
            }
            for group, made in pairs
        ]

    def _names_in(self, optimizer: Optimizer) -> list[str]:
        return [self._names[x] for group in optimizer.param_groups for x in group["params"]]

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        self.mid_update = True
        if isinstance(optimizer, torch.optim.SparseAdam):
            return
        # Make gradients dense, since Adam and weight decay reject those of
        # `nn.Embedding(sparse=True)`.
        for parameter in (x for group in optimizer.param_groups for x in group["params"]):
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()


def _make_optimizer(groups: list[dict[str, Any]], config: AdamConfig | SgdConfig) -> Optimizer:
    decay = config.weight_decay
    if isinstance(config, SgdConfig):
        return torch.optim.SGD(groups, config.lr, config.momentum, weight_decay=decay)
    betas = (config.betas[0], config.betas[1])
    if config.name == "radam":
        return torch.optim.RAdam(groups, config.lr, betas, config.eps, decay)
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    fused = not any(x.is_complex() for group in groups for x in group["params"])
    return kind(groups, config.lr, betas, config.eps, decay, fused=fused)


def _can_learn(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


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
