"""`StepGuard`: an optimizer step that never writes NaN into the model."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from ampkit.errors import TrainingDiverged
from ampkit.formats import Format, UnknownVersion
from ampkit.guard.ddp.buckets import local_passes
from ampkit.guard.ddp.reducer import make_reducer
from ampkit.guard.faults.diagnosis import Diagnosis
from ampkit.guard.faults.monitors import HealthMonitor
from ampkit.guard.faults.policy import FaultPolicy, OnFault
from ampkit.guard.gradients import StaticGradients
from ampkit.guard.optimizers import Optimizers
from ampkit.guard.results import Failure, PassResult
from ampkit.guard.runner import FP32, Backward, Closure, StepRunner, current_pass
from ampkit.guard.scaler import GROWTH_INTERVAL, LossScaler, is_scaler_state
from ampkit.guard.skips import SkipBudget
from ampkit.guard.snapshot import Snapshot
from ampkit.guard.spikes import SpikeDetector, no_history
from ampkit.guard.verdict import StepResult, Verdict
from ampkit.guard.wrappers import has_own_autocast, refuse_sharding
from ampkit.precision.autocast import autocast, imposing
from ampkit.precision.cuda import true_fp32
from ampkit.precision.emulation import wrap_kernels
from ampkit.precision.hardware import Precision, choose_precision

log = logging.getLogger(__name__)

# This note is added to any exception raised before the optimizer update.
UNDONE = "StepGuard has undone the step."
_FORMAT = Format("StepGuard state", [lambda state: state | {"spikes": no_history()}])
_on_this_thread = threading.local()  # Holds the guards that were made or used on this thread.


class StepGuard:
    """Run forward, backward and the update, and apply only a step that is finite and not a spike.

    A step that fails in half precision is undone and run again in fp32. One that fails in fp32
    is undone and skipped. To explain a fault, the closure is run several times more. So it must
    change nothing but `model`'s buffers and parameters, and draw random numbers only from the
    global generators of torch, numpy and `random`. Any autocast block in it follows the guard.

    Args:
        model: The module whose buffers are watched and restored. Move it to its device first.
            If it is or holds a `DistributedDataParallel`, that averages the gradients.
        optimizer: Any torch optimizer whose `step` needs no closure, over fp32 parameters.
            Or several, by the name of their objective: they share the backward pass, the loss
            scale and the verdict, and each is clipped by its own norm.
        precision: "fp16", "bf16", "fp32", or "auto" for the fastest on the model's device.
        scheduler: One or several, advanced once for each applied step.
        max_grad_norm: The norm to which gradients are clipped.
        retry: If False, a bad step is skipped at once, and fp16's scale halves.
        diagnose: If False, no fault is traced, and so nothing is promoted.
        promote: Keep a module in fp32 for good once its overflows have needed three rescues.
        spike_factor: A step whose loss or gradient norm is this many times its recent peak fails
            like one that is not finite. After three such steps in ten, the new size is accepted.
            None turns this off.
        scaler: Your `GradScaler`, to hold fp16's loss scale with your settings. The guard calls
            it, so the closure must return its loss unscaled. By default the guard makes one.
        growth_interval: The clean fp16 steps after which the guard's own scaler doubles the scale.
        max_skips_in_a_row: This many skips in a row raise `TrainingDiverged`.
        max_recent_skips: This many skips within the last 200 steps also raise it.
        on_fault: Called on every rank with the `Diagnosis` of each step that fails, before the
            weights change. It may call `probe`, and may return a changed diagnosis to be logged.
            fp16's routine gradient overflows do not count.
        process_group: The ranks to average over, for a model with equal weights and no DDP.
        static_gradients: Have `step` give the optimizer its gradients in the same tensors each
            time, as a CUDA graph needs. They take their memory between steps too.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer],
        *,
        precision: str = "fp16",
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        max_grad_norm: float | None = None,
        retry: bool = True,
        diagnose: bool = True,
        promote: bool = True,
        spike_factor: float | None = 50.0,
        scaler: GradScaler | None = None,
        growth_interval: int = GROWTH_INTERVAL,
        max_skips_in_a_row: int = 25,
        max_recent_skips: int = 100,
        on_fault: OnFault | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        static_gradients: bool = False,
    ) -> None:
        self._model, self._retry, self._diagnose = model, retry, diagnose
        self.on_fault = on_fault
        _check_positive(
            max_grad_norm=max_grad_norm,
            growth_interval=growth_interval,
            max_skips_in_a_row=max_skips_in_a_row,
            max_recent_skips=max_recent_skips,
        )
        if spike_factor is not None and not spike_factor > 1:
            raise ValueError(f"spike_factor must be above 1, or None, not {spike_factor}.")
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            raise ValueError(
                "The model has lazy layers. Run one batch through it, then make the guard."
            )
        refuse_sharding(model)
        self._opens_autocast = not has_own_autocast(model)
        self._optimizers = Optimizers(optimizer, scheduler, max_grad_norm)
        accelerate = self._optimizers.accelerate
        if accelerate:
            precision, scaler = accelerate.precision(precision), scaler or accelerate.scaler
        self._precision = choose_precision(precision, self._optimizers.device)
        if self._precision.emulated:
            wrap_kernels()
            log.warning("%s is %s.", self._precision.name, self._precision.reason)
        self._can_retry = retry and self._precision.name != "fp32"
        self._reducer = make_reducer(model, process_group)
        self._scaler = LossScaler(
            scaler, growth_interval, self._optimizers.device, enabled=self.precision == "fp16"
        )
        self._spikes = SpikeDetector(spike_factor, self._reducer.size)
        self._budget = SkipBudget(max_skips_in_a_row, max_recent_skips)
        self._faults = FaultPolicy(
            model,
            self._precision,
            self._reducer,
            self._spikes,
            self._budget,
            diagnose=diagnose,
            promote=promote,
        )
        self._monitor = HealthMonitor(model, self._optimizers, self._precision)
        self._steps = self._rescues = 0
        self._static = StaticGradients() if static_gradients else None
        self._accumulating = False  # Whether the parameters hold earlier micro-batches' gradients.
        self._watched_models()  # Register, so that another guard's first step watches this one.

    @property
    def precision(self) -> str:
        """One of "fp16", "bf16" and "fp32"."""
        return self._precision.name

    @property
    def scale(self) -> float:
        """The loss scale of the next step. It is 1.0 outside fp16. Reading it may sync."""
        return self._scaler.read()

    @property
    def scaler(self) -> GradScaler:
        """The `GradScaler` that holds the scale: the one that was passed, or the guard's own."""
        return self._scaler.lend()

    @property
    def promoted(self) -> tuple[str, ...]:
        """The names of the modules that the guard has promoted to fp32."""
        return self._faults.promoted

    def step(
        self,
        closure: Closure | Sequence[Closure],
        *,
        ids: Sequence[object] | None = None,
        number: int | None = None,
    ) -> StepResult:
        """Take one step. Several closures are accumulated, weighted by their `Loss.frames`.

        In messages, `ids` names the batch's utterances, and `number` the step, if your count is
        not the guard's. Raises `TrainingDiverged` after too many skips. An exception that is not
        about numbers is raised after the step has been undone. No gradient is left behind.
        """
        accelerate, backward = self._optimizers.accelerate, Backward(adds=self._accumulating)
        if accelerate and (accelerate.micro_batches > 1 or not accelerate.is_last):
            count, last = accelerate.micro_batches, accelerate.is_last
            backward = replace(backward, call=lambda loss: (loss / count).backward(), last=last)
        # Earlier micro-batches' gradients must outlive a pass that fails, so they are not static.
        if backward.last:
            backward = replace(backward, static=self._static)
        return self._take(self._make_runner(closure, backward), ids, number, update=backward.last)

    def backward(
        self,
        closure: Closure,
        *,
        last: bool = True,
        ids: Sequence[object] | None = None,
        number: int | None = None,
        call: Callable[[Tensor], object] = Tensor.backward,
        start: Snapshot | None = None,
    ) -> StepResult:
        """Do all that `step` does but the update, for a trainer that steps the optimizer itself.

        Checked, unscaled gradients are added to those that the parameters have, as by
        `loss.backward()`. A micro-batch that fails is left out. If the `last` one of a step fails,
        the parameters are left with no gradients.

        Args:
            call: Runs the backward pass, given the scaled loss.
            start: A `snapshot` from before the forward pass, if that has already been run.
        """
        runner = self._make_runner(closure, Backward(call, True, last), start)
        return self._take(runner, ids, number, update=False)

    def snapshot(self) -> Snapshot:
        """Copy what a forward pass may change, for the `start` of `backward`."""
        return Snapshot(self._watched_models(), self._optimizers.device)

    @contextmanager
    def autocast(self, *, fp32: bool = False) -> Iterator[None]:
        """Run forward passes outside a closure in the guard's precision, or as its retry does."""
        precision, device = FP32 if fp32 else self._precision, self._optimizers.device
        # Each optimizer may have a backward pass in the block.
        steps = len(self._optimizers.parameters()) if self._model.training and not fp32 else 0
        with (
            self._accurate(),
            imposing(precision, device),
            autocast(precision, device),
            self._faults.watching(steps),
        ):
            yield

    @local_passes()
    def probe(
        self,
        closure: Closure | Sequence[Closure],
        *,
        precision: str = "fp32",
        loss_scale: float | None = 1.0,
    ) -> PassResult:
        """Run one pass on this rank alone, and change nothing. A scale of None skips backward.

        Any exception is reported in the result, unless memory has run out.
        """
        runner = self._make_runner(closure)
        chosen = choose_precision(precision, runner.device)
        with runner.preserving_state():
            result = runner.probe(chosen, loss_scale, examine=self._faults.can_trace)
            return self._spikes.check(result)

    @contextmanager
    def monitoring(self) -> Iterator[list[str]]:
        """Watch forward passes outside a step, as in validation, for collapsed MDN sigmas.

        When the block ends, the list that it yields holds any new warnings.
        """
        notices: list[str] = []
        with self._monitor.watching_sigmas(always=True):
            yield notices
        notices += self._monitor.take_notices()

    def state_dict(self) -> dict[str, Any]:
        """Return plain data. The optimizer and the scheduler are for the caller to save."""
        state = {
            "steps": self._steps,
            "budget": self._budget.state_dict(),
            "spikes": self._spikes.state_dict(),
            "doctor": self._faults.state_dict(),
        }
        return _FORMAT.stamp(self._scaler.state_dict() | state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a state that was saved in any precision, promotions included, or a GradScaler's."""
        if is_scaler_state(state):
            self._scaler.load_scaler_state(state)
            return
        try:
            state = _FORMAT.migrate(state)
        except UnknownVersion as error:
            raise ValueError(
                f"Not a StepGuard state: it {error}. If a newer ampkit saved it, upgrade."
            ) from None
        self._steps, promoted = state["steps"], self.promoted
        self._scaler.load_state_dict(state)
        self._budget.load_state_dict(state["budget"])
        self._spikes.load_state_dict(state["spikes"])
        self._faults.load_state_dict(state["doctor"])
        if self.promoted != promoted:
            log.info("Promoted to fp32 earlier: %s.", ", ".join(self.promoted))

    def _make_runner(
        self,
        closure: Closure | Sequence[Closure],
        backward: Backward | None = None,
        start: Snapshot | None = None,
    ) -> StepRunner:
        closures = list(closure) if isinstance(closure, Sequence) else [closure]
        if not closures or not all(map(callable, closures)):
            raise TypeError("step takes a function that returns the loss, or a list of them.")
        objectives, models = self._optimizers.parameters(), self._watched_models()
        return StepRunner(
            self._model,
            objectives,
            closures,
            models,
            backward,
            start,
            opens_autocast=self._opens_autocast,
        )

    def _watched_models(self) -> list[nn.Module]:
        """Return every guard's model, since a generator's closure also runs its discriminator."""
        guards = vars(_on_this_thread).setdefault("guards", weakref.WeakKeyDictionary())
        device = guards[self] = self._optimizers.device
        return [self._model, *(x._model for x, other in guards.items() if other == device)]

    def _accurate(self) -> AbstractContextManager[None]:
        # In half precision, whatever runs in fp32 does so for its accuracy, which TF32 would undo.
        return nullcontext() if self.precision == "fp32" else true_fp32(self._optimizers.device)

    @local_passes()
    def _take(
        self, runner: StepRunner, ids: Sequence[object] | None, number: int | None, *, update: bool
    ) -> StepResult:
        if current_pass():
            raise RuntimeError(
                "A closure has called a guard's step, which a retry would take again. Call one "
                "step after the other, and give them their common pass as a SharedPass."
            )
        names = [] if ids is None else list(map(str, ids))
        number, is_last = self._steps + 1 if number is None else number, runner.backward.last
        try:
            with runner.sparing_others():
                verdict = self._run_with_retry(runner)
                if verdict.first.idle:
                    self._accumulating &= not is_last
                    return verdict.result(None, (), is_last=is_last)
                diagnosis = self._faults.handle(runner, verdict, number, names, self.on_fault)
                notices = self._check_health(runner, verdict) if verdict.applied else []
        except BaseException as error:
            runner.undo()
            error.add_note(UNDONE)
            raise

        self._accumulating = not is_last
        if verdict.applied:
            if update:
                try:
                    self._optimizers.step(verdict.last.grad_norms)
                finally:
                    runner.drop_gradients()
        else:
            runner.undo()
        self._update_scale(verdict, is_last=is_last)
        notices += self._promote_after(diagnosis) if verdict.applied else []
        if is_last:
            self._steps = number
            self._spikes.record(verdict.last)
            if not verdict.applied:
                runner.drop_gradients()
        # Spikes do not count as skips, since a series of them is accepted after three.
        if verdict.last.failure is not Failure.SPIKE and (is_last or not verdict.applied):
            excess = self._budget.record(skipped=not verdict.applied)
            if excess:
                text = diagnosis or verdict.headline(number, names)
                raise TrainingDiverged(f"Training diverged: {excess}. {text}")
        self._log(verdict, str(diagnosis or verdict.headline(number, names)), diagnosis)
        # Overflows that the scale causes have an alarm of their own.
        rescued = verdict.applied and not verdict.scale_at_fault
        self._monitor.note_rescue(verdict.reason if rescued else None)
        notices += self._monitor.take_notices()
        for notice in notices:
            log.warning("%s", notice)
        return verdict.result((diagnosis and diagnosis.report()) or None, notices, is_last=is_last)

    def _run_with_retry(self, runner: StepRunner) -> Verdict:
        """Run the pass, and retry a failure in fp32 to tell a precision fault from bad data."""
        scale, retry, retries = self._scaler.on_device(), None, self._can_retry
        with self._accurate(), self._monitor.watching_sigmas():
            with self._faults.watching():
                first = self._run_pass(
                    runner, self._precision, scale, retries, is_final=not retries
                )
            if first.failure and retries and not first.idle:
                runner.rewind()
                # A bug fails both passes, and is raised now. An error that appears only on the
                # retry means that the closure cannot be run twice.
                retry = self._run_pass(runner, FP32, 1.0, not first.bug, is_final=True)
        return Verdict(first, retry, self.precision)

    def _run_pass(
        self,
        runner: StepRunner,
        precision: Precision,
        scale: Tensor | float,
        catch_bugs: bool,
        *,
        is_final: bool,
    ) -> PassResult:
        result, examine = None, is_final and self._faults.can_trace
        while result is None:
            with self._reducer.averaging(runner) as averaging:
                own = runner.run(
                    precision, scale, catch_bugs=catch_bugs, examine=examine, averaging=averaging
                )
            result = self._reducer.agree(runner, precision, own)
        return self._spikes.check(result) if runner.backward.last else result

    def _check_health(self, runner: StepRunner, verdict: Verdict) -> list[str]:
        """Make the periodic checks on a good pass. Return the notices of any promotion."""
        notices = self._faults.stop_hidden_overflow(runner, verdict, self._monitor)
        if runner.backward.last:
            scaled = self._scaler.enabled and not verdict.retried
            scale = verdict.first.loss_scale if scaled else None
            self._monitor.check(
                runner, verdict.last, scale, may_probe=self._retry and self._diagnose
            )
            self._reducer.share_buffers()
        return notices

    def _promote_after(self, diagnosis: Diagnosis | None) -> list[str]:
        cause = diagnosis.cause if diagnosis else None
        notice = self._faults.promote_after(cause) if cause else None
        if not (cause and notice):
            return []
        if cause.backward:  # These overflows have driven the scale to its floor, for nothing.
            self._scaler.start_again()
        return [notice]

    def _update_scale(self, verdict: Verdict, *, is_last: bool) -> None:
        """Back off only if the scale was the cause, or if there is no retry to tell."""
        failure, scale = verdict.first.failure, verdict.first.loss_scale
        if failure is None:
            if is_last:
                self._scaler.record_clean_step(scale)
        elif verdict.scale_at_fault or not (self._retry or failure is Failure.SPIKE):
            self._scaler.back_off(scale)
        if self._scaler.enabled and verdict.scale_at_fault and not verdict.routine:
            self._monitor.note_overflow_at_floor()

    def _log(self, verdict: Verdict, text: str, diagnosis: Diagnosis | None) -> None:
        if not verdict.applied:
            quiet = verdict.routine and not verdict.unrepeatable
            log.log(logging.INFO if quiet else logging.WARNING, "%s", text)
        elif verdict.retried and not verdict.routine:
            self._rescues += 1
            # Log the traced rescues, and the 1st, 2nd, 4th and so on, so as not to flood the log.
            if (diagnosis and diagnosis.cause) or self._rescues.bit_count() == 1:
                log.warning("%s", text)


def _check_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}.")
