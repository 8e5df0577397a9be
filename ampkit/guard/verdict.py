"""What became of a step: the guard's verdict on its passes, and the result that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ampkit.guard.results import Failure, PassResult
from ampkit.guard.scaler import FLOOR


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
    # Whether this was a good micro-batch, whose gradients wait for the rest of its step.
    accumulated: bool = False
    idle: bool = False  # Whether the closure returned `Loss.idle()`, so that nothing was done.

    @property
    def skipped(self) -> bool:
        """Whether the batch failed, and was left out."""
        return not (self.applied or self.accumulated or self.idle)


@dataclass(frozen=True)
class Verdict:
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
                "before the closure, and do the whole forward pass inside it. Use a SharedPass for "
                "a pass that two closures need."
            )
        fate = "rescued in fp32" if self.applied else "skipped"
        return f"{step} was {fate}: {self.reason} in {self.failed_precision}."

    def result(self, report: str | None, notices: Sequence[str], *, is_last: bool) -> StepResult:
        last = self.last
        return StepResult(
            applied=self.applied and is_last,
            retried=self.retried,
            loss=last.loss,
            grad_norm=last.grad_norm,
            terms=last.terms,
            outputs=last.outputs,
            frames=last.frames,
            reason=None if last.idle else self.reason,
            grad_norms=last.grad_norms,
            overflowed=self.first.overflowed,
            diagnosis=report,
            notices=tuple(notices),
            accumulated=self.applied and not is_last,
            idle=last.idle,
        )
