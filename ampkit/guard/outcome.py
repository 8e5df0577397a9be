"""A step's first attempt and its retry, and what they mean together."""

from dataclasses import dataclass

from ampkit.guard.distributed import Peers
from ampkit.guard.runner import FP32, Attempt, Trial
from ampkit.guard.scaler import FLOOR
from ampkit.guard.verdict import Fault, Verdict, decide
from ampkit.precision.hardware import Precision


@dataclass(frozen=True)
class Outcome:
    precision: Precision
    scale: float
    first: Attempt
    retry: Attempt | None = None

    @property
    def unrepeatable(self) -> bool:
        """The closure ran once, and then raised for no numerical reason, as on a spent graph."""
        return self.retry is not None and self.retry.bug

    @property
    def retried(self) -> bool:
        return self.retry is not None and not self.unrepeatable

    @property
    def last(self) -> Attempt:
        return self.retry if self.retry and self.retried else self.first

    @property
    def applied(self) -> bool:
        return decide(self.last.fault, can_retry=False) is Verdict.APPLY

    @property
    def spike(self) -> bool:
        """The step was skipped for its size alone."""
        return self.last.fault is Fault.SPIKE

    @property
    def scale_at_fault(self) -> bool:
        return self.first.fault is Fault.BACKWARD and (self.applied or not self.retried)

    @property
    def routine(self) -> bool:
        """A gradient overflow that a lower scale will cure is how fp16 finds its scale."""
        return self.scale_at_fault and self.scale > FLOOR

    @property
    def reason(self) -> str | None:
        if self.retry and self.unrepeatable:
            return (
                f"{self.first.reason}, and the closure cannot be run twice, so there was no retry "
                f"in fp32 ({self.retry.reason})"
            )
        return self.last.reason or self.first.reason

    def failure(self) -> tuple[Attempt, Precision, float]:
        """Return the last attempt that failed, with its precision and its scale."""
        if self.retried and not self.applied:
            return self.last, FP32, 1.0
        return self.first, self.precision, self.scale

    def headline(self, step: str) -> str:
        if self.unrepeatable:
            return (
                f"{step} was skipped: {self.reason}. To have such steps rescued, fetch the batch "
                "before the closure, and do the whole forward pass inside it."
            )
        fate = "rescued in fp32" if self.applied else "skipped"
        return f"{step} was {fate}: {self.reason} in {self.failure()[1].name}."


def settle(
    trial: Trial, peers: Peers, precision: Precision, scale: float, *, retry: bool
) -> Outcome:
    """Attempt a step on all ranks, and again in fp32 if it fails on any."""
    can_retry = retry and precision.name != "fp32"
    first = peers.agree(trial, lambda: trial.run(precision, scale, tolerant=can_retry))
    first = trial.spikes.check(first)
    if decide(first.fault, can_retry=can_retry) is not Verdict.RETRY_IN_FP32:
        return Outcome(precision, scale, first)
    trial.rewind()
    # A bug shows in both attempts, and is raised. What only the second raises comes of repeating.
    second = peers.agree(trial, lambda: trial.run(FP32, 1.0, tolerant=not first.bug))
    return Outcome(precision, scale, first, trial.spikes.check(second))
