"""`StepGuard`: an optimizer step that never writes NaN into the model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ampkit.errors import TrainingDiverged
from ampkit.guard.attempt import Attempt, Closure, run_attempt
from ampkit.guard.optimizers import Optimizers
from ampkit.guard.scale import FLOOR, LossScale
from ampkit.guard.undo import Snapshot
from ampkit.guard.verdict import Fault, SkipBudget, Verdict, decide
from ampkit.precision.emulation import wrap_kernels
from ampkit.precision.hardware import Precision, choose_precision

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_FP32 = Precision("fp32", "a retry")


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


class StepGuard:
    """Run forward, backward and the update, and apply only a step that is finite.

    A step that fails in half precision is undone and run again in fp32. One that fails in fp32
    is undone and skipped. The closure may therefore be called twice: it must change nothing but
    `model`'s registered buffers, and draw random numbers only from torch. It must not open an
    autocast block of its own, or the retry would not be in fp32.

    Args:
        model: The module whose buffers are watched and restored. Move it to its device first.
        optimizer: Any torch optimizer whose `step` needs no closure, over fp32 parameters.
            Or several, by the name of their objective: they share the backward pass, the loss
            scale and the verdict, and each is clipped by its own norm.
        precision: "fp16", "bf16", "fp32", or "auto" for the fastest on the model's device.
        scheduler: One or several, advanced once for each applied step.
        max_grad_norm: The norm to which gradients are clipped.
        retry: If False, a bad step is skipped at once, and fp16's scale halves.
        growth_interval: The clean fp16 steps after which the scale doubles.
        max_skips_in_a_row: This many raise `TrainingDiverged`.
        max_recent_skips: So do this many within the last 200 steps.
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
        growth_interval: int = 2000,
        max_skips_in_a_row: int = 25,
        max_recent_skips: int = 100,
    ) -> None:
        self._model, self._retry = model, retry
        _check_positive(
            max_grad_norm=max_grad_norm,
            growth_interval=growth_interval,
            max_skips_in_a_row=max_skips_in_a_row,
            max_recent_skips=max_recent_skips,
        )
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            raise ValueError(
                "The model has lazy layers. Run one batch through it, then make the guard."
            )
        self._optimizers = Optimizers(optimizer, scheduler, max_grad_norm)
        self._precision = choose_precision(precision, self._optimizers.device)
        if self._precision.emulated:
            wrap_kernels()
            log.warning("%s is %s.", self._precision.name, self._precision.reason)
        self._scale = LossScale(growth_interval)
        self._budget = SkipBudget(max_skips_in_a_row, max_recent_skips)
        self._steps = 0
        self._rescues = 0

    @property
    def scale(self) -> float:
        """The loss scale of the next step. It is 1.0 outside fp16."""
        return self._scale.value if self._precision.name == "fp16" else 1.0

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
        parameters = self._optimizers.parameters()
        snapshot = Snapshot(self._model, self._optimizers.device)
        can_retry = self._retry and self._precision.name != "fp32"
        try:
            first = last = run_attempt(
                closures, parameters, snapshot, self._precision, self.scale, can_retry=can_retry
            )
            retried = decide(first.fault, can_retry=can_retry) is Verdict.RETRY_IN_FP32
            if retried:
                snapshot.restore_buffers()
                snapshot.restore_random_state()
                last = run_attempt(closures, parameters, snapshot, _FP32, 1.0, can_retry=False)
        except BaseException:
            self._undo(snapshot)
            raise
        applied = decide(last.fault, can_retry=False) is Verdict.APPLY
        if applied:
            self._optimizers.step(last.grad_norms)
        else:
            self._undo(snapshot)
        reason = last.reason or first.reason
        result = StepResult(
            applied,
            retried,
            last.loss,
            last.grad_norm,
            last.terms,
            last.outputs,
            last.frames,
            reason,
            last.grad_norms,
            first.overflowed,
        )
        self._account(first, result, ids)
        return result

    def state_dict(self) -> dict[str, Any]:
        """Return plain data. The optimizer and the scheduler are for the caller to save."""
        return {
            "format_version": _FORMAT_VERSION,
            "scale": self._scale.value,
            "clean_steps": self._scale.clean_steps,
            "budget": self._budget.state_dict(),
            "steps": self._steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a state that was saved in this precision or in any other."""
        if state.get("format_version") != _FORMAT_VERSION:
            raise ValueError(
                f"Not a StepGuard state of format {_FORMAT_VERSION}: it has format_version "
                f"{state.get('format_version')}. If a newer ampkit saved it, upgrade."
            )
        self._scale.value, self._scale.clean_steps = state["scale"], state["clean_steps"]
        self._budget.load_state_dict(state["budget"])
        self._steps = state["steps"]

    def _rehearse(self, closures: Sequence[Closure]) -> None:
        """Run forward and backward in each precision that a step may need, and undo it all."""
        snapshot = Snapshot(self._model, self._optimizers.device)
        can_retry = self._retry and self._precision.name != "fp32"
        try:
            for precision in [self._precision, _FP32][: 1 + can_retry]:
                parameters = self._optimizers.parameters()
                run_attempt(closures, parameters, snapshot, precision, 1.0, can_retry=False)
        finally:
            self._undo(snapshot)

    def _undo(self, snapshot: Snapshot) -> None:
        # The random state moves on: a closure that draws its own batch must not get it again.
        snapshot.restore_buffers()
        self._optimizers.zero_grad()

    def _account(self, first: Attempt, result: StepResult, ids: Sequence[object] | None) -> None:
        """Move the scale and the budget, and tell the user of any fault."""
        self._steps += 1
        # A gradient overflow that a lower scale will cure is how fp16 finds its scale.
        scale_at_fault = first.fault is Fault.BACKWARD and (result.applied or not result.retried)
        routine = scale_at_fault and self.scale > FLOOR
        if self._precision.name == "fp16":
            if first.fault is None:
                self._scale.record_clean_step()
            elif scale_at_fault or not self._retry:
                self._scale.back_off()
        spent = self._budget.record(skipped=not result.applied)
        if first.fault is None:
            return
        step = f"Step {self._steps}"
        if ids is not None:
            step += f" ({', '.join(map(str, ids))})"
        fault = f"{result.reason} in {'fp32' if result.retried else self._precision.name}"
        if spent:
            raise TrainingDiverged(f"Training diverged: {spent}. {step}: {fault}. {self._advice()}")
        if not result.applied:
            log.log(
                logging.INFO if routine else logging.WARNING, "%s was skipped: %s.", step, fault
            )
        elif not routine:
            self._rescues += 1
            if self._rescues.bit_count() == 1:  # The 1st, 2nd, 4th and so on, lest they flood.
                message = "%s was rescued in fp32 (rescue %d): %s in %s."
                log.warning(message, step, self._rescues, first.reason, self._precision.name)

    def _advice(self) -> str:
        if self._retry or self._precision.name == "fp32":
            return "It fails with autocast off: lower the learning rate, or check the data."
        return "Turn retry on, so that such steps are run again in fp32."


def _check_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}.")
