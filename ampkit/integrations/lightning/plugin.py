"""`GuardedPrecision`, the precision plugin that puts a `StepGuard` in a Lightning `Trainer`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from torch import Tensor, nn

from ampkit.guard.faults.promotion import Promotions
from ampkit.guard.step import StepGuard
from ampkit.integrations.lightning.steps import AutomaticStep, ManualStep, Step, parameters_of
from ampkit.integrations.options import check_options
from ampkit.precision.autocast import autocast, imposing
from ampkit.precision.hardware import choose_precision

_LIGHTNINGS_NAMES = {"fp16": "16-mixed", "bf16": "bf16-mixed", "fp32": "32-true"}
# Lightning is published under two names, whose classes do not recognise each other.
_PACKAGES: tuple[Any, ...] = (lightning.pytorch, pytorch_lightning)


class GuardedPrecision(  # type: ignore[misc]
    lightning.pytorch.plugins.Precision, pytorch_lightning.plugins.Precision
):
    """Takes the place of a `Trainer`'s `precision`: `Trainer(plugins=[GuardedPrecision("fp16")])`.

    Args:
        precision: "fp16", "bf16", "fp32" or "auto", or Lightning's name for one of them.
        options: Those of `StepGuard`, except that clipping and schedulers stay the Trainer's.
    """

    def __init__(self, precision: str = "auto", **options: Any) -> None:
        self._asked = {x: name for name, x in _LIGHTNINGS_NAMES.items()}.get(precision, precision)
        if self._asked not in ("auto", *_LIGHTNINGS_NAMES):
            raise ValueError(
                f'precision must be "fp16", "bf16", "fp32" or "auto", not {precision!r}.'
            )
        check_options(options, clipping="gradient_clip_val")
        self.precision: Any = _LIGHTNINGS_NAMES.get(self._asked, "32-true")
        self.guard: StepGuard | None = None  # It exists while the Trainer is fitting.
        self._options, self._state = options, dict[str, Any]()
        self._module: Any = None
        self._step: Step | None = None
        self._guarded: tuple[object, ...] = ()  # What the guard was made for.

    def connect(self, model: nn.Module, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        package, self._module = next(
            (package, module)
            for module in model.modules()
            for package in _PACKAGES
            if isinstance(module, package.LightningModule)
        )
        self._stock = package.plugins.Precision()  # It calls the hooks, and clips.
        trainer = self._module.trainer
        self._chosen = choose_precision(self._asked, trainer.strategy.root_device)
        self.precision = _LIGHTNINGS_NAMES[self._chosen.name]
        if trainer.state.fn == "fit":
            _refuse_unsupported(package, self._module)
            self._renew_guard()
            # Lightning does not show a plugin the forward pass, which a retry has to run again.
            trainer.strategy.training_step = self._training_step
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        if self._module is not None:
            vars(self._module.trainer.strategy).pop("training_step", None)
        self._state = self.state_dict()
        self.guard = self._module = self._step = None
        self._guarded = ()

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Surround validation, testing and prediction."""
        device = self._module.device
        with imposing(self._chosen, device), autocast(self._chosen, device):
            yield

    # A compiled training_step calls the next four, and the guard must run outside its graph.
    @torch.compiler.disable
    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        self._current().before_backward(lambda: self._stock.pre_backward(tensor, module))
        return tensor

    @torch.compiler.disable
    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._current().backward(tensor, *args, **kwargs)

    @torch.compiler.disable
    def post_backward(self, tensor: Tensor, module: Any) -> Tensor:
        self._current().after_backward(lambda: self._stock.post_backward(tensor, module))
        return tensor.detach()

    @torch.compiler.disable
    def optimizer_step(
        self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        losses = [closure()]

        def loss_once() -> Any:
            if not losses:
                name = type(optimizer).__name__
                raise ValueError(f"{name} runs the closure twice, so its steps cannot be guarded.")
            return losses.pop()

        def step() -> Any:
            gradients = (x.grad for x in self.main_params(optimizer))
            if self._step and self._step.skipped and all(x is None for x in gradients):
                return losses[0]
            return self._stock.optimizer_step(optimizer, model, loss_once, **kwargs)

        return self._step.optimizer_step(step) if self._step else step()

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict() if self.guard else self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict
        if self.guard:
            self.guard.load_state_dict(state_dict)
        elif self._module is not None and "doctor" in state_dict:
            # Layers that were trained in fp32 are validated in fp32 too.
            promote = self._options.get("promote", True)
            Promotions(self._module).load_state_dict(state_dict["doctor"], promote=promote)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take over the loss scale of a run that began with `precision="16-mixed"`."""
        if "MixedPrecision" in checkpoint:
            self.load_state_dict(checkpoint["MixedPrecision"])

    def _renew_guard(self) -> StepGuard:
        """Make the guard, and again if a callback has changed the optimizers."""
        optimizers = self._module.trainer.optimizers
        owned = parameters_of(optimizers)
        rest = [x for x in self._module.parameters() if x not in owned and x.element_size() >= 4]
        guarded = (*optimizers, *map(id, rest))
        if self.guard and guarded == self._guarded:
            return self.guard
        named = {str(index): optimizer for index, optimizer in enumerate(optimizers)}
        # An optimizer that Lightning does not know of needs checked gradients too. This one only
        # names its parameters to the guard, and is never stepped.
        if rest:
            named["other"] = torch.optim.SGD(rest, 0.0)
        state, self._guarded = self.state_dict(), guarded
        self.guard = StepGuard(
            self._module.trainer.strategy.model,
            named if len(named) > 1 else optimizers[0],
            precision=self._chosen.name,
            **self._options,
        )
        self.guard.load_state_dict(state)
        return self.guard

    def _training_step(self, *arguments: Any) -> Any:
        module, guard = self._module, self._renew_guard()
        if module.automatic_optimization:
            self._step = AutomaticStep(guard, module, arguments)
            return self._step.run()
        self._step = ManualStep(guard, module, arguments)
        try:
            return self._step.run()
        finally:
            self._step = None

    def _current(self) -> Step:
        if self._step is None:
            raise RuntimeError("GuardedPrecision guards manual_backward only inside training_step.")
        return self._step


def _refuse_unsupported(package: Any, module: Any) -> None:
    strategy, allowed = module.trainer.strategy, package.strategies
    if type(strategy).training_step is not allowed.Strategy.training_step or (
        strategy.handles_gradient_accumulation
    ):
        raise ValueError(
            f"{type(strategy).__name__} runs the step itself, so GuardedPrecision cannot guard it. "
            'Use strategy="ddp", or one device.'
        )
    if not parameters_of(module.trainer.optimizers):
        raise ValueError(
            "GuardedPrecision has nothing to guard: configure_optimizers returns None."
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise ValueError(
            "training_step takes dataloader_iter, so a retry would fetch another batch. Give it "
            "the usual argument, batch."
        )
