"""Running one `training_step` under the guard, with automatic and with manual optimization."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ampkit.flags import Flag, Replacement
from ampkit.guard.ddp.buckets import local_passes
from ampkit.guard.runner import current_pass
from ampkit.guard.step import StepGuard
from ampkit.integrations.lightning.state import DeferredLog, StepState
from ampkit.loss import Loss
from ampkit.tensors import map_tensors

Gradients = dict[Tensor, Tensor | None]


def parameters_of(optimizers: Sequence[torch.optim.Optimizer]) -> set[Tensor]:
    return {x for each in optimizers for group in each.param_groups for x in group["params"]}


class Step:
    """One batch. The plugin passes on each of Lightning's calls to it."""

    def __init__(self, guard: StepGuard, module: Any, arguments: Sequence[Any]) -> None:
        self._guard, self._module, self._arguments = guard, module, arguments
        self._trainer, self._log = module.trainer, DeferredLog(module)
        self._start = StepState(module)
        self._owned = parameters_of(self._trainer.optimizers)
        self._parameters = list(dict.fromkeys([*module.parameters(), *self._owned]))
        self.skipped = False

    def run(self) -> Any:
        """Return what `training_step` does."""
        raise NotImplementedError

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def before_backward(self, hooks: Callable[[], object]) -> None:
        hooks()

    def after_backward(self, hooks: Callable[[], object]) -> None:
        hooks()

    def optimizer_step(self, step: Callable[[], Any]) -> Any:
        return step()

    def _training_step(self) -> Any:
        # Like Lightning, cache no casts, since weights may be stepped within the autocast block.
        torch.set_autocast_cache_enabled(False)
        # Pass a copy of the batch, since the step may change it.
        return self._module.training_step(*map_tensors(Tensor.clone, self._arguments))

    def _swap_gradients(self, gradients: Gradients) -> Gradients:
        before = {parameter: parameter.grad for parameter in self._parameters}
        for parameter in self._parameters:
            parameter.grad = gradients.get(parameter)
        return before


class AutomaticStep(Step):
    """`training_step` is the guard's closure.

    So backward has run by the time that Lightning asks for it. The gradients are held back until
    then, and every hook sees what it would without the guard.
    """

    def __init__(self, guard: StepGuard, module: Any, arguments: Sequence[Any]) -> None:
        super().__init__(guard, module, arguments)
        self._passes: list[_AutomaticPass] = []
        self._gradients: Gradients = {}

    def run(self) -> Any:
        trainer, count = self._trainer, self._trainer.accumulate_grad_batches
        index = trainer.fit_loop.epoch_loop.batch_idx
        ends_epoch = trainer.is_last_batch or index + 1 == trainer.num_training_batches
        # Lightning clears the last step's gradients only after the next forward pass.
        stale = self._owned if index % count == 0 else set()
        before = self._swap_gradients({x: x.grad for x in self._parameters if x not in stale})
        result = self._guard.backward(
            self._closure,
            last=ends_epoch or (index + 1) % count == 0,
            number=trainer.global_step + 1,
            call=lambda loss: self._module.backward(loss / count),
        )
        self._gradients, self.skipped = self._swap_gradients(before), result.skipped
        if result.skipped:
            self._start.restore()
            counted = result.outputs.get("pass")
            return counted.output if counted else torch.tensor(math.nan, device=self._module.device)
        counted = result.outputs.get("pass") or self._passes[0]
        if len(self._passes) > 1:
            counted.state.restore()
        counted.log.commit()
        return counted.output

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._swap_gradients(self._gradients)
        self._gradients = {}

    def _closure(self) -> Loss:
        if _is_rerun():
            self._start.restore()
        log = DeferredLog(self._module)
        with log.holding():
            output = self._training_step()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        self._passes.append(_AutomaticPass(output, log, StepState(self._module)))
        # Lightning passes over a step that returns None, and explains any other output itself.
        if not isinstance(loss, Tensor):
            return Loss.idle()
        return Loss({"loss": loss}, 1, {"pass": self._passes[-1]})


class _AutomaticPass:
    """What one call of `training_step` has returned, logged and changed. It holds no graph."""

    def __init__(self, output: Any, log: DeferredLog, state: StepState) -> None:
        self.output, self.log, self.state = map_tensors(Tensor.detach, output), log, state


class _Reached(BaseException):
    """A replay has come to the `manual_backward` that it was run for."""

    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


class _Restart(BaseException):
    """The forward pass has overflowed, so the rest of the step is to be run in fp32."""


class ManualStep(Step):
    """`training_step` runs as it is written, and the guard judges each `manual_backward`.

    Its backward passes and optimizer steps are called events here. To compute a loss again, the
    guard replays `training_step` from the top, with the events that are done left out.
    """

    def __init__(self, guard: StepGuard, module: Any, arguments: Sequence[Any]) -> None:
        super().__init__(guard, module, arguments)
        self._model = guard.snapshot()  # As it was after the latest event.
        self._random = self._model.random
        self._done = 0  # The events so far.
        self._logged = 0  # The calls of `log` before the latest event.
        self._passed = 0  # The events that the present call of `training_step` has come past.
        self._in_fp32 = self._in_event = False
        self._waiting: Gradients | None = None  # Set aside until a restart has caught up.

    def run(self) -> Any:
        with local_passes(), register_optimizer_step_post_hook(self._after_raw_step):
            try:
                output = self._attempt()
            except _Restart:
                self._in_fp32, self._waiting = True, self._swap_gradients({})
                self._rewind()
                output = self._attempt()
        if not self.skipped:
            self._log.commit()
        return output

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._passed < self._done:
            return
        if _is_rerun():
            raise _Reached(loss)
        with self._event():
            if loss.numel() != 1:
                raise ValueError(
                    "GuardedPrecision needs a scalar in manual_backward. For a tensor and its "
                    "gradient, pass (tensor * gradient).sum()."
                )
            self._judge(lambda: loss, lambda x: self._module.backward(x, *args, **kwargs))

    def before_backward(self, hooks: Callable[[], object]) -> None:
        self._unless_replaying(hooks)

    def after_backward(self, hooks: Callable[[], object]) -> None:
        self._unless_replaying(hooks)
        self._finish_event()

    def optimizer_step(self, step: Callable[[], Any]) -> Any:
        output = self._unless_replaying(step)
        self._finish_event()
        return output

    def _unless_replaying(self, action: Callable[[], Any]) -> Any:
        if self._passed != self._done or _is_rerun():
            return None
        with self._event():
            return action()

    def _attempt(self) -> Any:
        try:
            with (
                self._guard.autocast(fp32=self._in_fp32),
                self._log.holding(),
                _in_manual_step(),
                _checked_backward(),
            ):
                return self._training_step()
        except Exception as error:
            if self._in_event or isinstance(error, _UnguardedBackward):
                raise
            failure = error

        def fail() -> Tensor:
            raise failure

        # The guard raises the exception again, unless it is about numbers.
        self._judge(fail, self._module.backward)
        self.skipped = True
        return None

    def _judge(self, first_pass: Callable[[], Tensor], call: Callable[[Tensor], object]) -> None:
        before = {parameter: parameter.grad for parameter in self._parameters}
        result = self._guard.backward(
            lambda: self._replay(first_pass) if _is_rerun() else first_pass(),
            number=self._trainer.global_step + 1,
            call=call,
            start=self._model,
        )
        self.skipped |= result.skipped
        # After an overflow in the forward pass, the step's own variables hold inf. It would log
        # them, and compute its next loss from them.
        if result.applied and result.retried and not (result.overflowed or self._in_fp32):
            self._swap_gradients(before)
            raise _Restart

    def _replay(self, first_pass: Callable[[], Tensor]) -> Tensor:
        """Return the loss of the next backward pass, and leave the real call as it was."""
        now, passed = StepState(self._module), self._passed
        self._rewind()
        try:
            with DeferredLog(self._module).holding():
                self._training_step()
        except _Reached as reached:
            return reached.loss
        finally:
            now.restore()
            self._passed = passed
        first_pass()  # If the step has raised after its last backward pass, raise that again.
        raise RuntimeError("training_step made fewer backward passes when it was run again.")

    def _rewind(self) -> None:
        self._start.restore()
        self._random.restore()
        self._passed = 0
        self._resume_if_caught_up()

    def _finish_event(self) -> None:
        self._passed += 1
        if self._passed <= self._done:
            self._resume_if_caught_up()
        elif not _is_rerun():
            self._done, self._logged = self._passed, len(self._log.calls)
            self._model = self._guard.snapshot()

    def _resume_if_caught_up(self) -> None:
        if self._passed != self._done:
            return
        self._model.restore_model()
        if self._waiting is not None:
            self._swap_gradients(self._waiting)
            self._waiting = None
            del self._log.calls[self._logged :]

    def _after_raw_step(self, *_: object) -> None:
        """Count the step of an optimizer that is not Lightning's. A replay has no gradients."""
        if not self._in_event or _is_rerun():
            self._finish_event()

    @contextmanager
    def _event(self) -> Iterator[None]:
        """Run what is not `training_step`'s own code. After an exception, `_in_event` stays set."""
        self._in_event = True
        try:
            with self._log.passing(), _in_manual_step(False):
                yield
        except _Restart:
            self._in_event = False
            raise
        self._in_event = False


class _UnguardedBackward(RuntimeError):
    """A manual step has called `backward` itself."""


@torch.compiler.disable
def _backward(loss: Tensor, *args: Any, **kwargs: Any) -> Any:
    if _in_manual_step.is_on() and kwargs.get("inputs") is None:
        raise _UnguardedBackward(
            "training_step calls loss.backward(), which GuardedPrecision can neither scale nor "
            "check. Call self.manual_backward(loss)."
        )
    return _checked_backward.stock(loss, *args, **kwargs)


_in_manual_step = Flag("in_manual_step")
_checked_backward: Replacement = Replacement(Tensor, "backward", _backward)


def _is_rerun() -> bool:
    now = current_pass()
    return now is not None and now.is_rerun
