"""Finding out why a step failed, by running it again, and what would fix it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from ampkit.guard.faults.promotion import find_islands
from ampkit.guard.faults.tracing import Origin, Place, trace
from ampkit.guard.results import Failure, PassResult
from ampkit.guard.runner import FP32, NoGradient, StepRunner, with_terms
from ampkit.guard.spikes import SpikeDetector
from ampkit.precision.hardware import DTYPES, Precision, choose_precision, runs_bf16

Fix = Literal["closure", "islands", "plain_path", "precision", "clips", "spike", "model"]

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LISTED_INPUTS = 4
# In a series of faults, diagnose the first three, then the 8th, the 64th and so on.
_FIRST_FAULTS = 3
_DIAGNOSED_STREAKS = (3, 24)  # The 3rd and the 24th rescue in a row are diagnosed in any case.
_CALM_STEPS = 200  # This many steps without a fault end a series.


@dataclass(frozen=True)
class Cause:
    """What running a failed step again has shown. It is plain data, to send between ranks."""

    what: str
    # The module at fault: "" if outside every submodule, or None if unknown.
    module: str | None = None
    source: str = ""  # The operation's file:line.
    backward: bool = False  # Whether the NaN or inf arose in the backward pass.
    terms: tuple[str, ...] = ()  # The loss terms that the fault reached.
    clips: tuple[str, ...] = ()  # The ids of the clips whose inputs were already non-finite.
    islands: tuple[str, ...] = ()  # The modules that fix the fault if they run in fp32.
    safe_precision: str | None = None  # Another precision, in which the step succeeds.
    fast_path_only: bool = False  # Whether stock torch operations succeed where fused ones fail.
    repeatable: bool = True  # Whether the step failed in the same way when it was run again.


@dataclass(frozen=True)
class Diagnosis:
    """A step that failed, as `on_fault` receives it. `str` gives the text that is logged."""

    headline: str
    applied: bool  # Whether fp32 rescued the step.
    failure: Failure
    precision: str  # The highest precision in which the step is known to fail.
    loss_scale: float  # The loss scale of the failing pass.
    ranks: tuple[int, ...]  # The ranks on which the step failed.
    cause: Cause | None = None  # None for most faults of a long series, which are not traced.
    clips: tuple[str, ...] | None = None  # The clips at fault, or None if no search was made.
    replay: str | None = None  # A command that runs the step again.
    remedy: str | None = None

    @property
    def fix(self) -> Fix:
        """The kind of change that would stop this fault. Every remedy is worded from this."""
        cause = self.cause or Cause("")
        if not cause.repeatable:
            return "closure"
        if cause.islands:
            return "islands"
        if cause.fast_path_only:
            return "plain_path"
        if cause.safe_precision:
            return "precision"
        if self.clips:
            return "clips"
        return "spike" if self.failure is Failure.SPIKE else "model"

    def report(self) -> str:
        """Return the lines below the headline, or "" if the fault was not traced."""
        cause = self.cause
        if cause is None:
            return ""
        where = clips = None
        if cause.module is not None:
            phase = "backward" if cause.backward else "forward"
            where = f"{cause.module or 'outside every submodule'}, in the {phase} pass"
            where += f" ({cause.source})" if cause.source else ""
        if self.clips is not None:
            clips = ", ".join(self.clips) or "no single clip causes this"
        lines = {"Where": where, "What": cause.what, "Terms": ", ".join(cause.terms)}
        lines |= {"Clips": clips, "Replay": self.replay, "Remedy": self.remedy}
        return "\n".join(f"  {label + ':':<10}{text}" for label, text in lines.items() if text)

    def __str__(self) -> str:
        return f"{self.headline}\n{self.report()}".rstrip()


def library_remedy(diagnosis: Diagnosis) -> str:
    """Word the fix for a loop of the user's own. The trainer words it as an override."""
    cause = diagnosis.cause or Cause("")
    match diagnosis.fix:
        case "closure":
            return "fetch the batch before the closure, and do the whole forward pass inside it"
        case "islands":
            return f"keep {', '.join(cause.islands)} in fp32, with fp32_island"
        case "precision" | "plain_path" if cause.safe_precision:
            return f'use precision="{cause.safe_precision}"'
        case "clips":
            return "check those clips"
        case "spike":
            return "check this batch's data. If such steps are meant, pass spike_factor=None"
    return "check the data and the operation, or lower the learning rate"


class DiagnosisSchedule:
    """Chooses the faults to trace, since tracing one costs several steps."""

    def __init__(self) -> None:
        self._faults = {"rescued": 0, "skipped": 0}  # Fault counts in the current series.
        self._last_step = 0
        self._streak = 0  # The number of rescues in a row.
        # Whether the last rescue found layers to promote to fp32. Every rescue is traced until they
        # are promoted.
        self.promotion_pending = False

    def is_due(self, step: int, *, applied: bool) -> bool:
        """Count a fault, and tell whether to trace it."""
        if step - self._last_step > _CALM_STEPS:
            self._faults = dict.fromkeys(self._faults, 0)
        self._streak = self._streak + 1 if applied and step == self._last_step + 1 else int(applied)
        self._last_step, kind = step, "rescued" if applied else "skipped"
        self._faults[kind] += 1
        if applied and (self.promotion_pending or self._streak in _DIAGNOSED_STREAKS):
            return True
        count = self._faults[kind]
        return count <= _FIRST_FAULTS or (math.log2(count) / 3).is_integer()

    def after_promotion(self) -> None:
        """Reset the rescue counts, since any later rescue has another cause."""
        self._faults["rescued"], self._streak, self.promotion_pending = 0, 0, False

    def state_dict(self) -> dict[str, Any]:
        counts = {"faults": dict(self._faults), "last_step": self._last_step}
        return counts | {"streak": self._streak, "on_trial": self.promotion_pending}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._faults, self._last_step = dict(state["faults"]), state["last_step"]
        self._streak, self.promotion_pending = state["streak"], state["on_trial"]


def diagnose(
    runner: StepRunner,
    fault: Diagnosis,
    failed: PassResult,
    spikes: SpikeDetector,
    ids: Sequence[str],
) -> Diagnosis:
    """Return `fault` with its cause. Call this within `runner.preserving_state`."""
    in_fp32 = failed if fault.precision == "fp32" else spikes.check(runner.probe(FP32, 1.0))
    if in_fp32.failure:
        fault = replace(fault, failure=in_fp32.failure, precision="fp32", loss_scale=1.0)
        return replace(fault, cause=_find_cause(runner, in_fp32, FP32, 1.0, ids))
    precision = choose_precision(fault.precision, runner.device)
    cause = _find_cause(runner, failed, precision, fault.loss_scale, ids)
    if not cause.repeatable:
        return replace(fault, cause=cause)
    # A backward pass is diagnosed only once a lower loss scale can no longer help it.
    scale = fault.loss_scale if failed.failure is Failure.BACKWARD else None
    islands = [] if failed.finite else find_islands(runner, precision, scale)
    safe = "fp32"
    if precision.name == "fp16" and not (islands or failed.finite) and runs_bf16(runner.device):
        bf16 = choose_precision("bf16", runner.device)
        safe = "fp32" if runner.probe(bf16, 1.0).failure else "bf16"
    return replace(fault, cause=replace(cause, islands=tuple(islands), safe_precision=safe))


def _find_cause(
    runner: StepRunner, failed: PassResult, precision: Precision, scale: float, ids: Sequence[str]
) -> Cause:
    if failed.failure is Failure.SPIKE:
        return _describe_spike(runner, failed, precision)
    # If the forward pass failed, skip the backward pass, which a scale of None does.
    traced_scale = None if failed.failure is Failure.FORWARD else scale
    if failed.bug:  # Find out, before tracing, whether the exception follows from a NaN or an inf.
        runner.probe(precision, None, examine=True)
    result, origin, place = trace(runner, precision, traced_scale)
    if result.bug and (precision.name == "fp32" or runner.probe(FP32, None).bug):
        return Cause(f"The closure cannot be run again: {result.reason}", repeatable=False)
    if result.failure is None:
        if runner.probe(precision, traced_scale).failure is None:
            return Cause("The step was finite when it was run again.", repeatable=False)
        what = "Only the fast path fails: stock torch operations do not."
        return Cause(what, fast_path_only=True)
    backward = result.failure is Failure.BACKWARD
    terms = [name for name, value in result.terms.items() if not math.isfinite(value)]
    if origin and not result.bug:
        what, place = describe_origin(origin, traced_scale or 1.0), origin.place
        what += f" That led to {result.reason}" if result.raised else ""
        cause = Cause(what, backward=origin.backward)
        size, rows = origin.rows
        if size == len(ids) > len(rows):
            cause = replace(cause, clips=tuple(ids[row] for row in rows))
    elif result.overflowed:
        name, peak = _largest_gradient(runner)
        what = (
            f"The gradients are finite, but their norm overflows: that of {name} reaches "
            f"{peak:.3g}, and fp32 can square no more than 1.8e+19."
        )
        cause, place = Cause(what, backward=True), Place(name.rpartition(".")[0])
    else:
        cause = Cause(f"{result.reason}", backward=backward)
    if backward and traced_scale:
        terms = [name for name in result.terms if _overflows_alone(runner, precision, scale, name)]
    return replace(cause, module=place.module, source=place.source, terms=tuple(terms))


def _describe_spike(runner: StepRunner, spike: PassResult, precision: Precision) -> Cause:
    """Describe a spike by its largest loss term and its largest gradient."""
    runner.probe(precision, 1.0)
    name, peak = _largest_gradient(runner)
    what = f"All is finite, but {spike.reason}. The largest gradient is {name}'s, at {peak:.3g}."
    by_size = sorted(spike.terms, key=lambda term: -abs(spike.terms[term]))
    return Cause(what, terms=tuple(by_size[:1]))


def describe_origin(origin: Origin, scale: float) -> str:
    if origin.given:
        what = f"{origin.operation} was given {origin.given}, which holds {origin.inputs[0]}."
        if origin.dtype.itemsize >= 4:
            return what
        return (
            f"{what} It came in as {_DTYPE_NAMES.get(origin.dtype)}, so it may have overflowed "
            "before the closure, where no retry reaches. Compute it in a SharedPass."
        )
    dtype = _DTYPE_NAMES.get(origin.dtype, str(origin.dtype))
    operation = f"the cast to {dtype}" if origin.operation == "to_copy" else origin.operation
    limit = f"{dtype} ends at {torch.finfo(origin.dtype).max:.5g}"
    sentences = [f"{operation} gave {origin.made}"]
    if origin.inputs:
        sentences[0] += f" from inputs of {'; '.join(origin.inputs[:_LISTED_INPUTS])}"
    peak = origin.true_peak
    sentences.append(f"The true result reaches {peak:.3g}, and {limit}" if peak else limit)
    if origin.backward and scale != 1:
        sentences.append(f"The loss scale was {scale:g}")
    return ". ".join(sentences) + "."


def _largest_gradient(runner: StepRunner) -> tuple[str, float]:
    """Return the parameter whose gradient holds the largest element, and that element's size."""
    peaks = {
        name: float(x.grad.to_dense().abs().max())
        for name, x in runner.model.named_parameters()
        if x.grad is not None and x.numel()
    }
    name = max(peaks, key=peaks.__getitem__, default="")
    return name, peaks.get(name, math.nan)


def _overflows_alone(runner: StepRunner, precision: Precision, scale: float, term: str) -> bool:
    closures = with_terms(runner.closures, lambda name: name == term)
    try:
        return bool(runner.probe(precision, scale, closures).overflowed)
    except NoGradient:  # This term trains only another optimizer's parameters.
        return False
