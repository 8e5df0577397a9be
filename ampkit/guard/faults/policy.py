"""When the guard traces a fault, and which modules it then promotes to fp32."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

from torch import nn

from ampkit.guard.ddp.reducer import GradientReducer
from ampkit.guard.exceptions import summarise
from ampkit.guard.faults.diagnosis import (
    Cause,
    Diagnosis,
    DiagnosisSchedule,
    diagnose,
    library_remedy,
)
from ampkit.guard.faults.monitors import HealthMonitor, is_checked
from ampkit.guard.faults.overflows import OverflowWatch, find_hidden_overflow
from ampkit.guard.faults.promotion import RESCUES_TO_PROMOTE, Promotions
from ampkit.guard.results import Failure, PassResult
from ampkit.guard.runner import StepRunner
from ampkit.guard.skips import SkipBudget
from ampkit.guard.spikes import SpikeDetector
from ampkit.guard.verdict import Verdict
from ampkit.precision.hardware import Precision

OnFault = Callable[[Diagnosis], Diagnosis | None]


class FaultPolicy:
    """One guard's diagnoses and promotions. Every rank makes the same calls, in the same order."""

    def __init__(
        self,
        model: nn.Module,
        precision: Precision,
        reducer: GradientReducer,
        spikes: SpikeDetector,
        budget: SkipBudget,
        *,
        diagnose: bool,
        promote: bool,
    ) -> None:
        self._precision, self._reducer, self._spikes = precision, reducer, spikes
        self._budget, self._diagnose, self._promote = budget, diagnose, promote
        # Do not trace with SyncBatchNorm, whose forward pass cannot run on one rank alone.
        self.can_trace = diagnose and not any(
            isinstance(module, nn.SyncBatchNorm) for module in model.modules()
        )
        self._schedule, self._promotions = DiagnosisSchedule(), Promotions(model)
        self._watch = OverflowWatch()

    @property
    def promoted(self) -> tuple[str, ...]:
        return tuple(self._promotions.names)

    def state_dict(self) -> dict[str, Any]:
        return self._schedule.state_dict() | self._promotions.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._schedule.load_state_dict(state)
        self._promotions.load_state_dict(state, promote=self._promote)

    def watching(self, steps: int = 1) -> AbstractContextManager[None]:
        """Look for hidden overflows in the block, if any of this many next steps is checked."""
        return self._watch.watching(self._is_watched(steps))

    def stop_hidden_overflow(
        self, runner: StepRunner, verdict: Verdict, monitor: HealthMonitor
    ) -> list[str]:
        """After a good pass, trace an overflow that missed the loss. Return the notices to log."""
        if not self._is_watched():
            return []
        # An overflow that has failed the pass has its own diagnosis.
        seen_here = self._watch.take() and verdict.first.failure is not Failure.FORWARD
        if not self._reducer.on_any_rank(seen_here):
            return []
        # If the search does not fit in memory, give it up and keep the step.
        own = None
        with runner.preserving_state(), suppress(RuntimeError, MemoryError):
            own = find_hidden_overflow(runner, self._precision) if seen_here else None
        found = list(filter(None, self._reducer.gather(own)))
        names = list(dict.fromkeys(name for each in found for name in each.islands))
        if names and self._promote:
            self._promotions.promote(names)
            return [f"{found[0]} Promoted to fp32 from now on: {', '.join(names)}."]
        if found:
            monitor.note_hidden_overflow(str(found[0]))
        return []

    def handle(
        self,
        runner: StepRunner,
        verdict: Verdict,
        number: int,
        ids: Sequence[str],
        on_fault: OnFault | None,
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
            if self.can_trace and (due or ends_run):
                fault = self._trace(runner, fault, failed, ids)
            runner.rewind()
            changed = on_fault(fault) if on_fault else None
        # Wait here for a rank whose handler is slow, since the next collective may time out.
        self._reducer.gather(None)
        return changed if isinstance(changed, Diagnosis) else fault

    def promote_after(self, cause: Cause) -> str | None:
        """After a rescue, promote modules that keep overflowing. If so, return the notice."""
        names = [name for name in cause.islands if name not in self.promoted]
        self._schedule.promotion_pending = bool(self._promote and names)
        if not (self._promote and names and self._promotions.count_rescue(cause.module or "")):
            return None
        self._promotions.promote(names)
        self._schedule.after_promotion()
        reason = f"after {RESCUES_TO_PROMOTE} rescues"
        return f"Promoted to fp32 from now on, {reason}: {', '.join(names)}."

    def _is_watched(self, steps: int = 1) -> bool:
        """Tell whether to look for hidden overflows in any of the next steps. bf16 has none."""
        numbers = range(self._spikes.applied + 1, self._spikes.applied + 1 + steps)
        return self._precision.name == "fp16" and self.can_trace and any(map(is_checked, numbers))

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
