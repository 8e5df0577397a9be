"""What a `training_step` changes besides weights and buffers, which a rerun must not repeat."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from ampkit.guard.snapshot import changed_scalars
from ampkit.tensors import map_tensors

_PLAIN = (bool, int, float, str, type(None), list, dict, set, Tensor)
_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}
_LARGE = 4096  # A tensor attribute with more elements is taken for a constant, and is not copied.


class StepState:
    """A `LightningModule`'s counters, lists, metrics, schedulers and toggles, as they are now."""

    def __init__(self, module: Any) -> None:
        trainer, layers = module.trainer, list(module.modules())
        owners = [module, *(x for x in layers if isinstance(x, Metric))]
        self._attributes = [(owner, _copied(_plain_attributes(owner))) for owner in owners]
        self._layers = [(x, dict(vars(x))) for x in layers]
        self._trainable = [(x, x.requires_grad) for x in module.parameters()]
        parts = [config.scheduler for config in trainer.lr_scheduler_configs]
        parts.append(trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress)
        # Under automatic optimization, none of these moves during a training_step.
        parts = [] if module.automatic_optimization else parts
        self._parts = [(part, copy.deepcopy(part.state_dict())) for part in parts]
        groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
        self._groups = [(group, dict(group)) for group in groups]

    def restore(self) -> None:
        for layer, before in self._layers:
            vars(layer).update(changed_scalars(layer, before))
        for owner, saved in self._attributes:
            for name in _plain_attributes(owner).keys() - saved.keys():
                del vars(owner)[name]
            for name, (value, content) in saved.items():
                vars(owner)[name] = _refilled(value, content)
        for parameter, trainable in self._trainable:
            parameter.requires_grad_(trainable)
        for part, state in self._parts:
            part.load_state_dict(copy.deepcopy(state))
        for group, settings in self._groups:
            group.update(settings)


class DeferredLog:
    """Holds back a module's `self.log` calls, until it is known which pass counts."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def holding(self) -> AbstractContextManager[None]:
        return self._as_log(self._hold)

    def passing(self) -> AbstractContextManager[None]:
        """Let calls through again, for a hook, whose logging has other defaults."""
        return self._as_log(None)

    def commit(self) -> None:
        for args, kwargs in self.calls:
            self._module.log(*args, **kwargs)

    @torch.compiler.disable
    def _hold(self, *args: Any, **kwargs: Any) -> None:
        # Copy the values, since the step may go on to add to them in place.
        self.calls.append(map_tensors(lambda x: x.detach().clone(), (args, kwargs)))

    @contextmanager
    def _as_log(self, log: Callable[..., None] | None) -> Iterator[None]:
        attributes = vars(self._module)
        before = attributes.pop("log", None)
        attributes.update({"log": log} if log else {})
        try:
            yield
        finally:
            attributes.pop("log", None)
            attributes.update({"log": before} if before else {})


def _plain_attributes(owner: nn.Module) -> dict[str, Any]:
    return {k: x for k, x in vars(owner).items() if isinstance(x, _PLAIN) and k not in _TORCHS_OWN}


def _copied(attributes: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Pair each value with a copy of its content, if it can be changed in place."""

    def content(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone() if value.numel() <= _LARGE and not value.requires_grad else None
        return copy.copy(value) if type(value) in (list, dict, set) else None

    return {name: (value, content(value)) for name, value in attributes.items()}


def _refilled(value: Any, content: Any) -> Any:
    if isinstance(content, Tensor):
        return content.clone()
    if isinstance(content, list):
        value[:] = content
    elif content is not None:
        value.clear()
        value.update(content)
    return value
