"""Finding out why a step failed, by running it again, and what would fix it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ampkit.guard.distributed import Peers
from ampkit.guard.exceptions import summarise
from ampkit.guard.promotion import Promotions, find_islands
from ampkit.guard.runner import FP32, Attempt, Closure, NoGradient, Trial, with_terms
from ampkit.guard.tracing import Origin, Place, Tracer
from ampkit.guard.verdict import Fault
from ampkit.loss import Loss
from ampkit.precision.execution import plain_path
from ampkit.precision.hardware import DTYPES, Precision, choose_precision, runs_bf16

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LISTED_INPUTS = 4


_FIRST_FEW = 3  # Of a run of faults are diagnosed. After them, only the 8th, the 64th and so on.
_STREAKS = (3, 24)  # Rescues in a row that are diagnosed in any case.
_CALM_STEPS = 200  # End a run of faults.


@dataclass(frozen=True)
class Blame:
    """Plain data, since it travels between ranks."""

    what: str
    place: Place | None = None  # None if the step could not be made to fail again.
    backward: bool = False
    terms: tuple[str, ...] = ()
    clips: tuple[str, ...] = ()
    fast_path_only: bool = False
    repeatable: bool = True
    spike: bool = False

    @property
    def module(self) -> str | None:
        return self.place.module if self.place else None

    def lines(self) -> dict[str, str]:
        found = {"What": self.what, "Terms": ", ".join(self.terms), "Clips": ", ".join(self.clips)}
        if self.place:
            phase = "backward" if self.backward else "forward"
            source = f" ({self.place.source})" * bool(self.place.source)
            where = self.place.module or "outside every submodule"
            found = {"Where": f"{where}, in the {phase} pass{source}", **found}
        return {label: text for label, text in found.items() if text}


def blame(trial: Trial, precision: Precision, scale: float | None, ids: Sequence[object]) -> Blame:
    """Explain a fault that the step shows in `precision`. Call this within `trial.aside`.

    A `scale` of None spares the backward pass, for a fault that is known to come before it.
    """
    attempt, origin, place = trace(trial, precision, scale)
    if attempt.bug and (precision.name == "fp32" or trial.probe(FP32, None).bug):
        return Blame(f"The closure cannot be run again: {attempt.reason}", repeatable=False)
    if attempt.fault is None:
        if trial.probe(precision, scale).fault is None:
            return Blame("The step was sound when it was run again.", repeatable=False)
        return Blame(
            "Only the fast path fails: stock torch operations do not.", fast_path_only=True
        )
    backward = attempt.fault is Fault.BACKWARD
    if origin and not attempt.bug:
        size, rows = origin.rows
        clips = [str(ids[row]) for row in rows] if size == len(ids) > len(rows) else []
        found = Blame(
            _describe(origin, scale or 1.0), origin.place, origin.backward, clips=tuple(clips)
        )
    elif attempt.overflowed:
        found = _largest_gradient(trial)
    else:
        found = Blame(f"{attempt.reason}", place, backward)
    terms = [name for name, value in attempt.terms.items() if not math.isfinite(value)]
    if backward and scale:
        terms = [name for name in attempt.terms if _fails_alone(trial, precision, scale, name)]
    return replace(found, terms=tuple(terms))


def blame_spike(trial: Trial, spike: Attempt, precision: Precision) -> Blame:
    """No operation has failed, so point to the largest term and the largest gradient."""
    trial.probe(precision, 1.0)
    name, peak = _largest_element(trial)
    what = f"All is finite, but {spike.reason}. The largest gradient is {name}'s, at {peak:.3g}."
    by_size = sorted(spike.terms, key=lambda term: -abs(spike.terms[term]))
    return Blame(what, terms=tuple(by_size[:1]), spike=True)


def trace(
    trial: Trial, precision: Precision, scale: float | None
) -> tuple[Attempt, Origin | None, Place]:
    """Run on the plain path under a tracer. Return the fault's origin, and where the run ended."""
    tracer, losses = Tracer(trial.model), list[Tensor]()

    def keeping(closure: Closure) -> Tensor | Loss:
        value = closure()
        losses.extend(value.terms.values() if isinstance(value, Loss) else [value])
        return value

    closures = [functools.partial(keeping, closure) for closure in trial.closures]
    with plain_path(), tracer.watching():
        attempt = trial.probe(precision, scale, closures)
    if attempt.raised:
        return attempt, tracer.latest, tracer.last_place
    if attempt.fault is Fault.BACKWARD:
        return attempt, tracer.origin_of(x.grad for x in trial.parameters), tracer.last_place
    if not attempt.poisoned:
        return attempt, tracer.origin_of(losses), tracer.last_place
    tensors = dict([*trial.model.named_buffers(), *trial.model.named_parameters()])
    origin = tracer.origin_of([tensors.get(attempt.poisoned[0])])
    owner = Place(attempt.poisoned[0].rpartition(".")[0], origin.place.source if origin else "")
    if origin and not origin.place.module:
        origin = replace(origin, place=owner)
    return attempt, origin, owner


def _describe(origin: Origin, scale: float) -> str:
    if origin.given:
        return f"{origin.operation} was given {origin.given}, which holds {origin.inputs[0]}."
    dtype = _DTYPE_NAMES.get(origin.dtype, str(origin.dtype))
    operation = f"the cast to {dtype}" if origin.operation == "to_copy" else origin.operation
    limit = f"{dtype} ends at {torch.finfo(origin.dtype).max:.5g}"
    inputs = "; ".join(origin.inputs[:_LISTED_INPUTS])
    sentences = [f"{operation} gave {origin.made}" + f" from inputs of {inputs}" * bool(inputs)]
    peak = origin.true_peak
    sentences.append(f"The true result reaches {peak:.3g}, and {limit}" if peak else limit)
    if origin.backward and scale != 1:
        sentences.append(f"The loss scale was {scale:g}")
    return ". ".join(sentences) + "."


def _largest_element(trial: Trial) -> tuple[str, float]:
    """Return the parameter whose gradient holds the largest element, and that element's size."""
    peaks = {
        name: float((x.grad.to_dense()).abs().max())
        for name, x in trial.model.named_parameters()
        if x.grad is not None and x.numel()
    }
    name = max(peaks, key=peaks.__getitem__, default="")
    return name, peaks.get(name, math.nan)


def _largest_gradient(trial: Trial) -> Blame:
    name, peak = _largest_element(trial)
    what = (
        f"The gradients are finite, but their norm overflows: that of {name} reaches "
        f"{peak:.3g}, and fp32 can square no more than 1.8e+19."
    )
    return Blame(what, Place(name.rpartition(".")[0]), backward=True)


def _fails_alone(trial: Trial, precision: Precision, scale: float, name: str) -> bool:
    closures = with_terms(trial.closures, lambda term: term == name)
    try:
        return bool(trial.probe(precision, scale, closures).overflowed)
    except NoGradient:  # The term is for another optimizer's parameters.
        return False


@dataclass(frozen=True)
class Diagnosis:
    blame: Blame
    precision: str  # That the fault was looked into in: fp32 if it shows there too.
    islands: list[str] = field(default_factory=list)  # Modules that cure it by staying in fp32.
    safe_precision: str | None = None  # Another in which the step is sound.

    def remedy(self) -> str:
        """For a loop of the user's own. The trainer gives overrides instead."""
        if not self.blame.repeatable:
            return "fetch the batch before the closure, and do the whole forward pass inside it"
        if self.islands:
            return f"keep {', '.join(self.islands)} in fp32, with fp32_island"
        if self.safe_precision:
            return f'use precision="{self.safe_precision}"'
        if self.blame.clips:
            return "check those clips"
        if self.blame.spike:
            return "check this batch's data. If such steps are meant, pass spike_factor=None"
        return "check the data and the operation, or lower the learning rate"


def report(lines: dict[str, str]) -> str:
    return "\n".join(f"  {label + ':':<10}{text}" for label, text in lines.items())


class Doctor:
    def __init__(self, model: nn.Module, peers: Peers, *, promote: bool) -> None:
        self._peers, self._promote = peers, promote
        self.promotions = Promotions(model)
        # Its forward pass waits for the other ranks, so one of them cannot run it alone.
        self._able = not any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        self._faults, self._last_step = {"rescued": 0, "skipped": 0}, 0
        self._streak = 0  # Of rescues in a row.
        self._on_trial = False  # The last rescue's diagnosis found layers that may be promoted.

    def is_due(self, step: int, applied: bool, *, urgent: bool) -> bool:
        """Count a fault, and tell whether it is one of those to look into."""
        if step - self._last_step > _CALM_STEPS:
            self._faults = dict.fromkeys(self._faults, 0)
        self._streak = self._streak + 1 if applied and step == self._last_step + 1 else int(applied)
        self._last_step, kind = step, "rescued" if applied else "skipped"
        self._faults[kind] += 1
        count = self._faults[kind]
        # However many went before, a layer that now fails in every step is soon promoted.
        urgent |= applied and (self._on_trial or self._streak in _STREAKS)
        return self._able and (urgent or count <= _FIRST_FEW or (math.log2(count) / 3).is_integer())

    def examine(
        self,
        trial: Trial,
        failed: Attempt,
        precision: Precision,
        scale: float,
        ids: Sequence[object],
    ) -> Diagnosis:
        """Diagnose on each rank that `failed` in `precision`. Call this within `trial.aside`."""
        own = None
        if self._peers.rank in failed.ranks:
            try:
                own = _diagnose(trial, failed, precision, scale, ids)
            except Exception as error:  # No explanation is worth the run.
                own = Diagnosis(Blame(f"The diagnosis failed: {summarise(error)}"), precision.name)
        first, *others = filter(None, self._peers.gather(own))
        islands = list(dict.fromkeys(x for each in (first, *others) for x in each.islands))
        return replace(first, islands=islands)

    def heal(self, diagnosis: Diagnosis) -> list[str]:
        """After a rescue, promote the modules that keep causing them. Return those promoted."""
        fresh = [name for name in diagnosis.islands if name not in self.promotions.names]
        self._on_trial = bool(self._promote and fresh)
        if not (self._on_trial and self.promotions.strike(diagnosis.blame.module or "")):
            return []
        self.promotions.promote(fresh)
        # Any fault from now on is another.
        self._faults["rescued"], self._streak, self._on_trial = 0, 0, False
        return fresh

    def state_dict(self) -> dict[str, Any]:
        counts = {"last_step": self._last_step, "streak": self._streak, "on_trial": self._on_trial}
        return {"faults": dict(self._faults), **counts, **self.promotions.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._faults, self._last_step = dict(state["faults"]), state["last_step"]
        self._streak, self._on_trial = state["streak"], state["on_trial"]
        self.promotions.load_state_dict(state, promote=self._promote)


def _diagnose(
    trial: Trial, failed: Attempt, precision: Precision, scale: float, ids: Sequence[object]
) -> Diagnosis:
    exact = failed if precision.name == "fp32" else trial.spikes.check(trial.probe(FP32, 1.0))
    if exact.fault is Fault.SPIKE:
        return Diagnosis(blame_spike(trial, exact, FP32), "fp32")
    if exact.fault:
        depth = None if exact.fault is Fault.FORWARD else 1.0
        return Diagnosis(blame(trial, FP32, depth, ids), "fp32")
    if failed.fault is Fault.SPIKE:
        return Diagnosis(blame_spike(trial, failed, precision), precision.name, [], "fp32")
    found = blame(trial, precision, None if failed.fault is Fault.FORWARD else scale, ids)
    if not found.repeatable:
        return Diagnosis(found, precision.name)
    islands = find_islands(trial, precision) if failed.fault is Fault.FORWARD else []
    safe = "fp32"
    if precision.name == "fp16" and not islands and runs_bf16(trial.device):
        safe = "fp32" if trial.probe(choose_precision("bf16", trial.device), 1.0).fault else "bf16"
    return Diagnosis(found, precision.name, islands, safe)
