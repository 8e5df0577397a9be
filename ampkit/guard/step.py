"""`StepGuard`: an optimizer step that never writes NaN into the model."""

import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ampkit.errors import TrainingDiverged
from ampkit.formats import Format, UnknownVersion
from ampkit.guard.diagnosis import Diagnosis, Doctor, report
from ampkit.guard.distributed import Peers
from ampkit.guard.monitors import Alarms
from ampkit.guard.optimizers import Optimizers
from ampkit.guard.outcome import Outcome, settle
from ampkit.guard.promotion import STRIKES
from ampkit.guard.runner import FP32, Closure, Trial
from ampkit.guard.scaler import LossScale
from ampkit.guard.spikes import SpikeDetector, no_history
from ampkit.guard.verdict import Fault, SkipBudget
from ampkit.precision.emulation import wrap_kernels
from ampkit.precision.hardware import choose_precision

log = logging.getLogger(__name__)

UNDONE = "StepGuard has undone the step."
_FORMAT = Format("StepGuard state", [lambda state: state | {"spikes": no_history()}])
_on_this_thread = threading.local()  # Holds the guards that have stepped here.

# Called for each fault, while the weights are still those that it met. Returns the report's lines.
Observer = Callable[[Trial, Outcome, Diagnosis | None], dict[str, str]]


@dataclass(frozen=True)
class StepResult:
    """What became of a step. After a retry, the values are those of the fp32 pass."""

    applied: bool
    retried: bool
    loss: float
    grad_norm: float  # Unscaled, before clipping.
    terms: dict[str, float]
    outputs: dict[str, Any]  # Of the last micro-batch.
    frames: int
    reason: str | None  # Why the step was skipped, or else why it was retried.
    grad_norms: dict[str, float]  # By objective. A lone optimizer's is "main".
    overflowed: tuple[str, ...]  # The objectives whose gradients were not finite at first.
    diagnosis: str | None  # The report, if this fault was one of those that are looked into.
    notices: tuple[str, ...]  # Any alarm or promotion. These are logged too.


class StepGuard:
    """Run forward, backward and the update, and apply only a step that is finite and no spike.

    A step that fails in half precision is undone and run again in fp32. One that fails in fp32
    is undone and skipped. To explain a fault, the closure is run several times more. So it must
    change nothing but `model`'s registered buffers, and draw random numbers only from torch. It
    must not open an autocast block of its own, or the retry would not be in fp32.

    Args:
        model: The module whose buffers are watched and restored. Move it to its device first.
            If it is or holds a `DistributedDataParallel`, the guard takes over its averaging.
        optimizer: Any torch optimizer whose `step` needs no closure, over fp32 parameters.
            Or several, by the name of their objective: they share the backward pass, the loss
            scale and the verdict, and each is clipped by its own norm.
        precision: "fp16", "bf16", "fp32", or "auto" for the fastest on the model's device.
        scheduler: One or several, advanced once for each applied step.
        max_grad_norm: The norm to which gradients are clipped.
        retry: If False, a bad step is skipped at once, and fp16's scale halves.
        diagnose: If False, no fault is looked into, and so nothing is promoted.
        promote: Keep a module in fp32 for good once its overflows have needed three rescues.
        spike_factor: A step whose loss or gradient norm is this many times its recent peak fails
            like one that is not finite. After three such steps in ten, the new size is accepted.
            None turns this off.
        growth_interval: The clean fp16 steps after which the scale doubles.
        max_skips_in_a_row: This many raise `TrainingDiverged`.
        max_recent_skips: So do this many within the last 200 steps.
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
        growth_interval: int = 2000,
        max_skips_in_a_row: int = 25,
        max_recent_skips: int = 100,
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        self._model, self._retry, self._diagnose = model, retry, diagnose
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
        self._peers = Peers(model, process_group, self._optimizers.device)
        self._doctor = Doctor(model, self._peers, promote=promote)
        self._alarms = Alarms(model, self._optimizers, self._precision)
        self._scale = LossScale(growth_interval)
        self._budget = SkipBudget(max_skips_in_a_row, max_recent_skips)
        self._spikes = SpikeDetector(spike_factor, self._peers.size)
        self._observer: Observer = _own_report
        self._steps = self._rescues = 0

    @property
    def scale(self) -> float:
        """The loss scale of the next step. It is 1.0 outside fp16."""
        return self._scale.value if self._precision.name == "fp16" else 1.0

    @property
    def promoted(self) -> tuple[str, ...]:
        """The names of the modules that the guard has promoted to fp32."""
        return tuple(self._doctor.promotions.names)

    def step(
        self, closure: Closure | Sequence[Closure], *, ids: Sequence[object] | None = None
    ) -> StepResult:
        """Take one step. Several closures are accumulated, weighted by their `Loss.frames`.

        `ids` names the batch's utterances in messages. Raises `TrainingDiverged` when the skip
        budget is spent. An exception that is not about numbers is raised after the undo.
        """
        closures = list(closure) if isinstance(closure, Sequence) else [closure]
        if not closures or not all(map(callable, closures)):
            raise TypeError("step takes a function that returns the loss, or a list of them.")
        trial = Trial(self._model, self._optimizers, closures, self._spikes, self._partners())
        names = [] if ids is None else ids
        try:
            with self._alarms.watching_sigmas():
                outcome = settle(trial, self._peers, self._precision, self.scale, retry=self._retry)
            diagnosis, text = self._look_into(trial, outcome, names)
            if outcome.applied:
                in_fp16 = self._precision.name == "fp16" and not outcome.retried
                scale, may_probe = self.scale if in_fp16 else None, self._retry and self._diagnose
                self._alarms.check(trial, outcome.last, scale, may_probe=may_probe)
                self._peers.share_buffers()
        except BaseException as error:
            trial.undo()
            error.add_note(UNDONE)
            raise
        last, notices = outcome.last, []
        if outcome.applied:
            self._optimizers.step(last.grad_norms)
            if diagnosis and (promoted := self._doctor.heal(diagnosis)):
                notices.append(
                    f"Promoted to fp32 from now on, after {STRIKES} rescues: {', '.join(promoted)}."
                )
        else:
            trial.undo()
        self._account(outcome, names, text)
        for notice in (notices := [*notices, *self._alarms.take()]):
            log.warning("%s", notice)
        return StepResult(
            applied=outcome.applied,
            retried=outcome.retried,
            loss=last.loss,
            grad_norm=last.grad_norm,
            terms=last.terms,
            outputs=last.outputs,
            frames=last.frames,
            reason=outcome.reason,
            grad_norms=last.grad_norms,
            overflowed=outcome.first.overflowed,
            diagnosis=text,
            notices=tuple(notices),
        )

    def probe(self, closures: Sequence[Closure]) -> dict[str, float] | None:
        """Run forward and backward in fp32 on this rank, and change nothing.

        Returns the loss's terms, or None if the pass fails.
        """
        trial = Trial(self._model, self._optimizers, closures, self._spikes)
        with trial.aside():
            attempt = trial.run(FP32, 1.0, tolerant=True)
        return None if attempt.fault else attempt.terms or {"loss": attempt.loss}

    def state_dict(self) -> dict[str, Any]:
        """Return plain data. The optimizer and the scheduler are for the caller to save."""
        state = {
            "scale": self._scale.value,
            "clean_steps": self._scale.clean_steps,
            "budget": self._budget.state_dict(),
            "steps": self._steps,
            "doctor": self._doctor.state_dict(),
            "spikes": self._spikes.state_dict(),
        }
        return _FORMAT.stamp(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a state that was saved in this precision or in any other, promotions included."""
        try:
            state = _FORMAT.migrate(state)
        except UnknownVersion as error:
            raise ValueError(
                f"Not a StepGuard state: it {error}. If a newer ampkit saved it, upgrade."
            ) from None
        self._scale.value, self._scale.clean_steps = state["scale"], state["clean_steps"]
        self._budget.load_state_dict(state["budget"])
        self._steps = state["steps"]
        self._spikes.load_state_dict(state["spikes"])
        promoted = self.promoted
        self._doctor.load_state_dict(state["doctor"])
        if self.promoted != promoted:
            log.info("Promoted to fp32 earlier: %s.", ", ".join(self.promoted))

    def _partners(self) -> list[nn.Module]:
        """Return every guard's model, since a generator's closure also runs its discriminator."""
        guards = vars(_on_this_thread).setdefault("guards", weakref.WeakKeyDictionary())
        device = guards[self] = self._optimizers.device
        return [guard._model for guard, other in guards.items() if other == device]

    def _rehearse(self, closures: Sequence[Closure]) -> None:
        """Run forward and backward in each precision that a step may need, and undo it all."""
        trial = Trial(self._model, self._optimizers, closures, self._spikes)
        can_retry = self._retry and self._precision.name != "fp32"
        with trial.aside():
            for precision in [self._precision, FP32][: 1 + can_retry]:
                trial.run(precision, 1.0, tolerant=False)

    def _look_into(
        self, trial: Trial, outcome: Outcome, ids: Sequence[object]
    ) -> tuple[Diagnosis | None, str | None]:
        if outcome.first.fault is None or outcome.routine or outcome.unrepeatable:
            return None, None
        diagnosis = None
        with trial.aside():
            final = not (outcome.applied or outcome.spike) and self._budget.is_last_skip()
            if self._diagnose and self._doctor.is_due(self._steps, outcome.applied, urgent=final):
                diagnosis = self._doctor.examine(trial, *outcome.failure(), ids)
            lines = self._observer(trial, outcome, diagnosis)
        return diagnosis, report(lines) or None

    def _account(self, outcome: Outcome, ids: Sequence[object], text: str | None) -> None:
        """Move the scale and the budget, and tell the user of any fault."""
        self._steps += 1
        fault = outcome.first.fault
        if self._precision.name == "fp16":
            if fault is None:
                self._scale.record_clean_step()
            elif outcome.scale_at_fault or not (self._retry or fault is Fault.SPIKE):
                self._scale.back_off()
            if outcome.scale_at_fault and not outcome.routine:
                self._alarms.note_overflow_at_floor()
        self._spikes.record(outcome.last)
        # Spikes are outside the budget, since a run of them is accepted after three.
        spent = None if outcome.spike else self._budget.record(skipped=not outcome.applied)
        if fault is None:
            return
        step = f"Step {self._steps}" + f" ({', '.join(map(str, ids))})" * bool(len(ids))
        if spent:
            headline = f"Training diverged: {spent}. {outcome.headline(step)}"
            raise TrainingDiverged("\n".join(filter(None, [headline, text])))
        self._rescues += outcome.applied and not outcome.routine
        # Of rescues, only the diagnosed ones and the 1st, 2nd, 4th and so on, lest they flood.
        if text or not outcome.applied or (not outcome.routine and self._rescues.bit_count() == 1):
            quiet = outcome.routine and not outcome.unrepeatable
            message = "\n".join(filter(None, [outcome.headline(step), text]))
            log.log(logging.INFO if quiet else logging.WARNING, "%s", message)


def _own_report(trial: Trial, outcome: Outcome, diagnosis: Diagnosis | None) -> dict[str, str]:
    return diagnosis.blame.lines() | {"Remedy": diagnosis.remedy()} if diagnosis else {}


def _check_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}.")
