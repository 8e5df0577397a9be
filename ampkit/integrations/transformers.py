"""The guard in a Transformers `Trainer`."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from transformers import Trainer, TrainerCallback
from transformers.training_args import OptimizerNames

from ampkit.guard.step import StepGuard
from ampkit.integrations.options import check_options

_KEY = "StepGuard"  # Of the guard's state, among the callbacks' in trainer_state.json.


class GuardedTrainer(Trainer):
    """A `Trainer` whose steps are guarded, in the precision that its arguments set.

    It takes `Trainer`'s arguments, and `guard_options`, a dict of `StepGuard`'s.
    """

    def __init__(
        self, *args: Any, guard_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._guard_options = dict(guard_options or {})
        check_options(self._guard_options, clipping="max_grad_norm")
        bases = type(self).__mro__
        for base in bases[bases.index(GuardedTrainer) + 1 : bases.index(Trainer)]:
            if "training_step" in vars(base):
                inner = base.__name__
                raise TypeError(
                    f"{inner}.training_step would run before the backward pass that it asks for. "
                    f"Put {inner} first, as in class Mine({inner}, GuardedTrainer)."
                )
        super().__init__(*args, **kwargs)
        sharded = {"fsdp": self.is_fsdp_enabled, "deepspeed": self.is_deepspeed_enabled}
        for name in filter(sharded.__getitem__, sharded):
            raise ValueError(f"GuardedTrainer needs whole weights on each rank. Drop {name}.")
        if any(part in self.args.optim for part in ("lomo", "layerwise")):
            raise ValueError(
                f"optim={OptimizerNames(self.args.optim).value} changes the weights during the "
                "backward pass, before they can be checked. Choose another optimizer."
            )
        self.guard: StepGuard | None = None  # It exists once training has begun.
        self._gate = _Gate(self.accelerator.scaler)
        self.add_callback(_OnTrainBegin(self))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.scaler = self._gate  # The optimizer takes it, when that is prepared.
        self.accelerator.backward = _refuse_backward
        try:
            return super().train(*args, **kwargs)
        finally:
            del self.accelerator.backward

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        assert self.guard
        step, accelerator = super().training_step, self.accelerator

        def closure() -> Tensor:
            # Run the usual step, with all its weighting of the loss, up to its backward pass.
            losses: list[Tensor] = []
            accelerator.backward = lambda loss, **_: losses.append(loss)
            try:
                step(model, inputs.copy(), *args, **kwargs)
            finally:
                accelerator.backward = _refuse_backward
            return sum(losses[1:], losses[0]) / accelerator.gradient_accumulation_steps

        number = self.state.global_step + 1
        result = self.guard.backward(closure, last=accelerator.sync_gradients, number=number)
        self._gate.is_open = result.applied
        stored: Any = self.state.stateful_callbacks
        stored[_KEY] = self.guard.state_dict()
        return torch.full((), math.nan if result.skipped else result.loss, device=self.args.device)

    def _make_guard(self) -> None:
        precision = "fp16" if self.args.fp16 else "bf16" if self.args.bf16 else "fp32"
        # `accelerate launch --mixed_precision` sets it too.
        mixed = self.accelerator.mixed_precision
        precision = precision if mixed == "no" else mixed
        own = self._gate.scaler
        # A scaler on the Accelerator is saved as scaler.pt, which only an fp16 Trainer can load.
        self.accelerator.scaler = self._gate if own else None
        options: dict[str, Any] = {"scaler": own} | self._guard_options
        optimizer: Any = self.optimizer
        self.guard = StepGuard(
            self.model_wrapped, optimizer.optimizer, precision=precision, **options
        )
        stored: Any = self.state.stateful_callbacks
        self.guard.load_state_dict(stored.get(_KEY, {}))


def _refuse_backward(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "A backward pass has gone round the guard. Have your training_step leave it to "
        "super().training_step, and add any further loss in compute_loss."
    )


class _OnTrainBegin(TrainerCallback):
    """Makes the guard, once the model and the optimizer are prepared and a checkpoint is loaded."""

    def __init__(self, trainer: GuardedTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._make_guard()


class _Gate(GradScaler):
    """Stands in for the Accelerator's scaler, and lets the optimizer step only after a good step.

    The gradients are unscaled already. The Trainer holds its scheduler if the optimizer is not
    stepped, as it does after an overflow.
    """

    def __init__(self, scaler: GradScaler | None) -> None:
        super().__init__("cpu", enabled=False)
        self.scaler = scaler
        self.is_open: bool | None = None  # None until the guard has judged the step.

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        is_open, self.is_open = self.is_open, None
        if is_open is None:
            _refuse_backward()
        return optimizer.step(*args, **kwargs) if is_open else None

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler:
            self.scaler.load_state_dict(state_dict)
