"""A step's optimizers, one for each objective. They all step, or none does.

No optimizer has a scaler of its own. With two, an overflow can be charged to the wrong one, whose
scale then halves until its gradients are all 0.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ampkit.guard import wrappers
from ampkit.guard.gradients import gradients_of
from ampkit.torch_private import foreach_mul_

MAIN = "main"


class Optimizers:
    """Applies a step's update: clipping, every optimizer's step, and then the schedulers'."""

    def __init__(
        self,
        optimizer: Optimizer | Mapping[str, Optimizer],
        scheduler: LRScheduler | Sequence[LRScheduler] | None,
        max_grad_norm: float | None,
    ) -> None:
        self._optimizers = dict(optimizer) if isinstance(optimizer, Mapping) else {MAIN: optimizer}
        several = scheduler if isinstance(scheduler, Sequence) else [scheduler]
        self._schedulers = [each for each in several if each is not None]
        self._max_grad_norm = max_grad_norm
        self.accelerate = wrappers.Accelerate.of(self._optimizers.values())
        self._check()

    @property
    def device(self) -> torch.device:
        return next(iter(self._optimizers.values())).param_groups[0]["params"][0].device

    def parameters(self) -> dict[str, list[Tensor]]:
        """Return each objective's parameters as they are now, since a group may have been added."""
        return {
            name: [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for name, optimizer in self._optimizers.items()
        }

    def groups(self) -> dict[str, dict[str, Any]]:
        return {
            f"{index} of optimizer {name}": group
            for name, optimizer in self._optimizers.items()
            for index, group in enumerate(optimizer.param_groups)
        }

    def step(self, grad_norms: Mapping[str, float]) -> None:
        for name, parameters in self.parameters().items():
            if self._max_grad_norm is not None and grad_norms[name] > self._max_grad_norm:
                foreach_mul_(
                    gradients_of(parameters), self._max_grad_norm / (grad_norms[name] + 1e-6)
                )
            wrappers.step(self._optimizers[name])
        for scheduler in self._schedulers:
            scheduler.step()

    def _check(self) -> None:
        if not self._optimizers:
            raise ValueError("StepGuard needs at least one optimizer.")
        unwrapped = (getattr(each, "scheduler", each) for each in self._schedulers)
        if any(isinstance(each, ReduceLROnPlateau) for each in unwrapped):
            raise ValueError(
                "ReduceLROnPlateau needs a metric: step it yourself, outside the guard."
            )
        if any(isinstance(each, torch.optim.LBFGS) for each in self._optimizers.values()):
            raise ValueError("LBFGS runs the closure itself, so its steps cannot be guarded.")
        owners: dict[Tensor, str] = {}
        for name, parameters in self.parameters().items():
            for parameter in parameters:
                owner = owners.setdefault(parameter, name)
                if owner != name:
                    raise ValueError(
                        f"The optimizers of {owner} and {name} share a parameter, which would be "
                        "stepped twice. Give each parameter to one of them."
                    )
        if any(p.requires_grad and p.element_size() < 4 for p in owners):
            raise ValueError(
                "StepGuard needs fp32 parameters, and does the casting to half precision itself. "
                "Remove model.half() or model.bfloat16()."
            )
