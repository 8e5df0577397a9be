"""`StepGuard`: an optimizer step that never writes NaN into the model."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from ampkit.errors import TrainingDiverged
from ampkit.formats import Format, UnknownVersion
from ampkit.guard.buckets import local_passes
from ampkit.guard.diagnosis import Cause, Diagnosis, DiagnosisSchedule, diagnose, library_remedy
from ampkit.guard.distributed import make_reducer
from ampkit.guard.exceptions import summarise
from ampkit.guard.monitors import HealthMonitor
from ampkit.guard.optimizers import Optimizers
from ampkit.guard.promotion import RESCUES_TO_PROMOTE, Promotions
from ampkit.guard.runner import FP32, Closure, Failure, PassResult, StepRunner
from ampkit.guard.scaler import FLOOR, GROWTH_INTERVAL, LossScaler, is_scaler_state
from ampkit.guard.skips import SkipBudget
from ampkit.guard.spikes import SpikeDetector, no_history
from ampkit.precision.cuda import true_fp32
from ampkit.precision.emulation import wrap_kernels
from ampkit.precision.hardware import Precision, choose_precision

log = logging.getLogger(__name__)

OnFault = Callable[[Diagnosis], Diagnosis | None]

# This note is added to any exception raised before the optimizer update.
UNDONE = "StepGuard has undone the step."
_FORMAT = Format("StepGuard state", [lambda state: state | {"spikes": no_history()}])
_on_this_thread = threading.local()  # Holds the guards that have stepped on this thread.


@dataclass(frozen=True)
class StepResult:
    """What became of a step. After a retry, the values are those of the fp32 pass."""

    applied: bool
    retried: bool
    loss: float
    grad_norm: float  # Unscaled, before clipping.
    terms: dict[str, float]
    outputs: dict[str, Any]  # The `Loss.outputs` of the last micro-batch.
    frames: int
    reason: str | None  # Why the step was skipped, or else why it was retried.
    # The norm for each objective. A lone optimizer's objective is "main".
    grad_norms: dict[str, float]
    overflowed: tuple[str, ...]  # The objectives whose gradients were not finite in the first pass.
    diagnosis: str | None  # The diagnosis report, if the fault was traced.
    notices: tuple[str, ...]  # Any early warnings and promotions to fp32. They are also logged.


class StepGuard:
    """Run forward, backward and the update, and apply only a step that is finite and not a spike.

    A step that fails in half precision is undone and run again in fp32. One that fails in fp32
    is undone and skipped. To explain a fault, the closure is run several times more. So it must
    change nothing but `model`'s buffers and parameters, and draw random numbers only from torch. It
    must not open an autocast block of its own, or the retry would not be in fp32.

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
    ) -> None:
        self._model, self._retry, self._diagnose = model, retry, diagnose
        self._promote, self.on_fault = promote, on_fault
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
        self._optimizers = Optimizers(optimizer, scheduler, max_grad_norm)
        self._precision = choose_precision(precision, self._optimizers.device)
        if self._precision.emulated:
            wrap_kernels()
            log.warning("%s is %s.", self._precision.name, self._precision.reason)
        self._can_retry = retry and self._precision.name != "fp32"
        # Do not trace with SyncBatchNorm, whose forward pass cannot run on one rank alone.
        self._can_trace = diagnose and not any(
            isinstance(module, nn.SyncBatchNorm) for module in model.modules()
        )
        self._reducer = make_reducer(model, process_group)
        self._scaler = LossScaler(
            scaler, growth_interval, self._optimizers.device, enabled=self.precision == "fp16"
        )
        self._spikes = SpikeDetector(spike_factor, self._reducer.size)
        self._budget = SkipBudget(max_skips_in_a_row, max_recent_skips)
        self._schedule, self._promotions = DiagnosisSchedule(), Promotions(model)
        self._monitor = HealthMonitor(model, self._optimizers, self._precision)
        self._steps = self._rescues = 0

    @property
    def precision(self) -> str:
        """One of "fp16", "bf16" and "fp32"."""
        return self._precision.name

    @property
    def scale(self) -> float:
        """The loss scale of the next step. It is 1.0 outside fp16. Reading it is a host sync."""
        return self._scaler.read()

    @property
    def scaler(self) -> GradScaler:
        """The `GradScaler` that holds the scale: the one that was passed, or the guard's own."""
        return self._scaler.scaler

    @property
    def promoted(self) -> tuple[str, ...]:
        """The names of the modules that the guard has promoted to fp32."""
        return tuple(self._promotions.names)

    @local_passes()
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
        about numbers is raised after the step has been undone.
        """
        runner = self._make_runner(closure)
        names = [] if ids is None else list(map(str, ids))
        number = self._steps + 1 if number is None else number
        # In half precision, whatever runs in fp32 does so for its accuracy, which TF32 would undo.
        accuracy = nullcontext() if self.precision == "fp32" else true_fp32(runner.device)
        try:
            with accuracy, self._monitor.watching_sigmas():
                verdict = self._run_with_retry(runner)
            diagnosis = self._handle_fault(runner, verdict, number, names)
            if verdict.applied:
                scaled = self._scaler.enabled and not verdict.retried
                scale = verdict.first.loss_scale if scaled else None
                may_probe = self._retry and self._diagnose
                self._monitor.check(runner, verdict.last, scale, may_probe=may_probe)
                self._reducer.share_buffers()
        except BaseException as error:
            runner.undo()
            error.add_note(UNDONE)
            raise

        notices = []
        if verdict.applied:
            self._optimizers.step(verdict.last.grad_norms)
            notices = self._promote_after(diagnosis)
        else:
            runner.undo()
        self._steps = number
        self._update_scale(verdict)
        self._spikes.record(verdict.last)
        self._count_and_log(verdict, str(diagnosis or verdict.headline(number, names)), diagnosis)
        # Overflows that the scale causes have an alarm of their own.
        rescued = verdict.applied and not verdict.scale_at_fault
        self._monitor.note_rescue(verdict.reason if rescued else None)
        notices += self._monitor.take_notices()
        for notice in notices:
            log.warning("%s", notice)
        return StepResult(
            applied=verdict.applied,
            retried=verdict.retried,
            loss=verdict.last.loss,
            grad_norm=verdict.last.grad_norm,
            terms=verdict.last.terms,
            outputs=verdict.last.outputs,
            frames=verdict.last.frames,
            reason=verdict.reason,
            grad_norms=verdict.last.grad_norms,
            overflowed=verdict.first.overflowed,
            diagnosis=(diagnosis and diagnosis.report()) or None,
            notices=tuple(notices),
        )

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
            return self._spikes.check(runner.probe(chosen, loss_scale))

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
            "doctor": self._schedule.state_dict() | self._promotions.state_dict(),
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
        self._schedule.load_state_dict(state["doctor"])
        self._promotions.load_state_dict(state["doctor"], promote=self._promote)
        if self.promoted != promoted:
            log.info("Promoted to fp32 earlier: %s.", ", ".join(self.promoted))

    def _make_runner(self, closure: Closure | Sequence[Closure]) -> StepRunner:
        closures = list(closure) if isinstance(closure, Sequence) else [closure]
        if not closures or not all(map(callable, closures)):
            raise TypeError("step takes a function that returns the loss, or a list of them.")
        # Every guard's model is watched, since a generator's closure also runs its discriminator.
        guards = vars(_on_this_thread).setdefault("guards", weakref.WeakKeyDictionary())
        device = guards[self] = self._optimizers.device
        models = [guard._model for guard, other in guards.items() if other == device]
        return StepRunner(self._model, self._optimizers.parameters(), closures, models)

    def _run_with_retry(self, runner: StepRunner) -> "_Verdict":
        """Run the pass, and retry a failure in fp32 to tell a precision fault from bad data."""
        scale = self._scaler.on_device()
        first = self._run_pass(runner, self._precision, scale, catch_bugs=self._can_retry)
        retry = None
        if first.failure and self._can_retry:
            runner.rewind()
            # A bug fails both passes, and is raised now. An error that appears only on the retry
            # means that the closure cannot be run twice.
            retry = self._run_pass(runner, FP32, 1.0, catch_bugs=not first.bug)
        return _Verdict(first, retry, self.precision)

    def _run_pass(
        self, runner: StepRunner, precision: Precision, scale: Tensor | float, *, catch_bugs: bool
    ) -> PassResult:
        result = None
        while result is None:
            with self._reducer.averaging(runner) as averaging:
                own = runner.run(precision, scale, catch_bugs=catch_bugs, averaging=averaging)
            result = self._reducer.agree(runner, precision, own)
        return self._spikes.check(result)

    def _handle_fault(
        self, runner: StepRunner, verdict: "_Verdict", number: int, ids: Sequence[str]
    ) -> Diagnosis | None:
        """Describe a step that has failed, trace it if that is due, and call `on_fault`."""
        failed = verdict.failed
        if failed.failure is None or verdict.routine or verdict.unrepeatable:
            return None
        precision, scale = verdict.failed_precision, failed.loss_scale
        headline = verdict.headline(number, ids)
        fault = Diagnosis(headline, verdict.applied, failed.failure, precision, scale, failed.ranks)
        due = self._diagnose and self._schedule.is_due(number - 1, applied=verdict.applied)
        ends_run = not verdict.last.finite and self._budget.is_last_skip()
        with runner.preserving_state():
            if self._can_trace and (due or ends_run):
                fault = self._trace(runner, fault, failed, ids)
            runner.rewind()
            changed = self.on_fault(fault) if self.on_fault else None
        # Wait here for a rank whose handler is slow, since the next collective may time out.
        self._reducer.gather(None)
        return changed if isinstance(changed, Diagnosis) else fault

    def _trace(
        self, runner: StepRunner, fault: Diagnosis, failed: PassResult, ids: Sequence[str]
    ) -> Diagnosis:
        """Diagnose on each rank that has failed, and give every rank the first one's result."""
        own = None
        if self._reducer.rank in failed.ranks:
            try:
                own = diagnose(runner, fault, failed, self._spikes, ids)
            except Exception as error:  # A failure to explain a fault must not end the run.
                own = replace(fault, cause=Cause(f"The diagnosis failed: {summarise(error)}"))
        found = list(filter(None, self._reducer.gather(own)))
        causes = [each.cause for each in found if each.cause]
        islands = tuple(dict.fromkeys(name for cause in causes for name in cause.islands))
        fault = replace(found[0], cause=replace(causes[0], islands=islands))
        fault = replace(fault, clips=causes[0].clips or None)
        return replace(fault, remedy=library_remedy(fault))

    def _promote_after(self, diagnosis: Diagnosis | None) -> list[str]:
        """After a rescue, promote modules that keep overflowing. Return the notices to log."""
        cause = diagnosis.cause if diagnosis else None
        if cause is None:
            return []
        names = [name for name in cause.islands if name not in self.promoted]
        self._schedule.promotion_pending = bool(self._promote and names)
        if not (self._promote and names and self._promotions.count_rescue(cause.module or "")):
            return []
        self._promotions.promote(names)
        self._schedule.after_promotion()
        reason = f"after {RESCUES_TO_PROMOTE} rescues"
        return [f"Promoted to fp32 from now on, {reason}: {', '.join(names)}."]

    def _update_scale(self, verdict: "_Verdict") -> None:
        """Back off only if the scale was the cause, or if there is no retry to tell."""
        failure, scale = verdict.first.failure, verdict.first.loss_scale
        if failure is None:
            self._scaler.record_clean_step(scale)
        elif verdict.scale_at_fault or not (self._retry or failure is Failure.SPIKE):
            self._scaler.back_off(scale)
        if self._scaler.enabled and verdict.scale_at_fault and not verdict.routine:
            self._monitor.note_overflow_at_floor()

    def _count_and_log(self, verdict: "_Verdict", text: str, diagnosis: Diagnosis | None) -> None:
        # Spikes do not count as skips here, since a series of them is accepted after three.
        if verdict.last.failure is not Failure.SPIKE:
            excess = self._budget.record(skipped=not verdict.applied)
            if excess:
                raise TrainingDiverged(f"Training diverged: {excess}. {text}")
        if not verdict.applied:
            quiet = verdict.routine and not verdict.unrepeatable
            log.log(logging.INFO if quiet else logging.WARNING, "%s", text)
        elif verdict.retried and not verdict.routine:
            self._rescues += 1
            # Log the traced rescues, and the 1st, 2nd, 4th and so on, so as not to flood the log.
            if (diagnosis and diagnosis.cause) or self._rescues.bit_count() == 1:
                log.warning("%s", text)


@dataclass(frozen=True)
class _Verdict:
    """What a step's first pass and its fp32 retry mean together."""

    first: PassResult
    retry: PassResult | None
    precision: str  # The precision of the first pass.

    @property
    def unrepeatable(self) -> bool:
        """Whether the retry raised for no numerical reason, as on a graph that is already freed."""
        return self.retry is not None and self.retry.bug

    @property
    def retried(self) -> bool:
        return self.retry is not None and not self.unrepeatable

    @property
    def last(self) -> PassResult:
        return self.retry if self.retry and self.retried else self.first

    @property
    def applied(self) -> bool:
        return self.last.failure is None

    @property
    def failed(self) -> PassResult:
        """The last pass that failed, if one did."""
        return self.first if self.applied else self.last

    @property
    def failed_precision(self) -> str:
        return self.precision if self.failed is self.first else "fp32"

    @property
    def scale_at_fault(self) -> bool:
        return self.first.failure is Failure.BACKWARD and (self.applied or not self.retried)

    @property
    def routine(self) -> bool:
        """Whether this is a gradient overflow that a lower scale fixes, as fp16 expects."""
        return self.scale_at_fault and self.first.loss_scale > FLOOR

    @property
    def reason(self) -> str | None:
        if self.retry and self.unrepeatable:
            return (
                f"{self.first.reason}, and the closure cannot be run twice, so there was no retry "
                f"in fp32 ({self.retry.reason})"
            )
        return self.failed.reason

    def headline(self, number: int, ids: Sequence[str]) -> str:
        step = f"Step {number} ({', '.join(ids)})" if ids else f"Step {number}"
        if self.unrepeatable:
            return (
                f"{step} was skipped: {self.reason}. To have such steps rescued, fetch the batch "
                "before the closure, and do the whole forward pass inside it."
            )
        fate = "rescued in fp32" if self.applied else "skipped"
        return f"{step} was {fate}: {self.reason} in {self.failed_precision}."


def _check_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}.")
