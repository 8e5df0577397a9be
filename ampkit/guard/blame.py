"""Finding out why a step failed, by running it again."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ampkit.guard.attempt import Attempt, Closure, NoGradient, with_terms
from ampkit.guard.tracing import Origin, Place, Tracer
from ampkit.guard.trial import FP32, Trial
from ampkit.guard.verdict import Fault
from ampkit.loss import Loss
from ampkit.precision.execution import plain_path
from ampkit.precision.hardware import DTYPES, Precision

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LISTED_INPUTS = 4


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
