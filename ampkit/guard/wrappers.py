"""What other libraries wrap around a model or an optimizer, and what that means for the guard.

Wrappers are recognised by their names and attributes, so that none of those libraries is imported.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

# With these, a rank holds only a part of each weight, or the wrapper runs backward itself.
_SHARDING = {
    "DTensor",
    "DeepSpeedEngine",
    "FSDPModule",
    "FlatParameter",
    "FullyShardedDataParallel",
}


@dataclass(frozen=True)
class Accelerate:
    """The settings of the `Accelerator` that has prepared an optimizer."""

    optimizer: Any

    @classmethod
    def of(cls, optimizers: Iterable[Optimizer]) -> "Accelerate | None":
        return next((cls(x) for x in optimizers if _is_accelerated(x)), None)

    @property
    def scaler(self) -> GradScaler | None:
        return self.optimizer.scaler

    @property
    def micro_batches(self) -> int:
        """How many calls `accelerator.accumulate` makes into one step."""
        return self.optimizer.gradient_state.num_steps

    @property
    def is_last(self) -> bool:
        return self.optimizer.gradient_state.sync_gradients

    def precision(self, asked: str) -> str:
        """Return the guard's precision, which must be the Accelerator's if that has one."""
        mixed = str(self.optimizer.accelerator_state.mixed_precision)
        if mixed in ("no", asked):
            return asked
        if mixed not in ("fp16", "bf16"):
            raise ValueError(f'StepGuard cannot guard Accelerate\'s {mixed}. Use "bf16" or "fp16".')
        if asked != "auto":
            raise ValueError(
                f"Accelerate has mixed_precision={mixed!r}, and StepGuard has precision={asked!r}. "
                f"Pass precision={mixed!r} to StepGuard."
            )
        return mixed


def has_own_autocast(model: nn.Module) -> bool:
    """Tell whether Accelerate has wrapped a `forward` in autocast, and so left the loss in fp32."""
    return any("_original_forward" in vars(module) for module in model.modules())


def refuse_sharding(model: nn.Module) -> None:
    parts: list[nn.Module | Tensor] = [*model.modules(), *model.parameters()]
    names = {base.__name__ for kind in set(map(type, parts)) for base in kind.__mro__}
    if names & _SHARDING:
        raise ValueError(
            f"The model is sharded, with {min(names & _SHARDING)}, and StepGuard needs whole "
            "weights on each rank to check and undo a step. Use DistributedDataParallel."
        )


def step(optimizer: Any) -> None:
    """Step an optimizer, and raise if it is a wrapper that has not stepped the one inside it."""
    while _is_accelerated(optimizer):  # It would have its GradScaler unscale the gradients again.
        optimizer = optimizer.optimizer
    *wrappers, inner = _layers(optimizer)
    if not wrappers or not isinstance(inner, Optimizer):
        optimizer.step()
        return
    steps: list[None] = []
    with inner.register_step_post_hook(lambda *_: steps.append(None)):
        optimizer.step()
    if not steps:
        raise RuntimeError(
            f"{type(optimizer).__name__}.step() did not step its {type(inner).__name__}, so this "
            "batch would be lost. Give StepGuard the optimizer inside it. To accumulate "
            "gradients, pass guard.step a list of closures, or use guard.backward."
        )


def _layers(optimizer: Any) -> Iterator[Any]:
    """Yield an optimizer, and each that it wraps under the customary name."""
    seen: list[Any] = []
    while hasattr(optimizer, "step") and not any(optimizer is x for x in seen):
        seen.append(optimizer)
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)


def _is_accelerated(optimizer: object) -> bool:
    return any(kind.__name__ == "AcceleratedOptimizer" for kind in type(optimizer).__mro__)
