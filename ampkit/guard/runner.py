"""Running a step's forward and backward pass, as often as needed, from the same start."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ampkit.guard.exceptions import is_numerical, is_out_of_memory, summarise
from ampkit.guard.optimizers import Optimizers
from ampkit.guard.snapshot import Snapshot
from ampkit.guard.spikes import SpikeDetector
from ampkit.guard.verdict import Fault
from ampkit.loss import Loss
from ampkit.numerics.islands import autocast_off, widen
from ampkit.precision.emulation import emulated_half
from ampkit.precision.hardware import DTYPES, Precision
from ampkit.tensors import map_tensors

Closure = Callable[[], Tensor | Loss]
Objectives = Mapping[str, Sequence[Tensor]]  # The parameters of each.

NO_FRAMES = "the batch has no frames"
_NAMED = 3


FP32 = Precision("fp32", "a retry")


class NoGradient(RuntimeError):
    pass


@dataclass(frozen=True)
class Attempt:
    fault: Fault | None
    reason: str | None
    loss: float = math.nan
    grad_norms: dict[str, float] = field(default_factory=dict)  # By objective.
    terms: dict[str, float] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    frames: int = 0
    raised: bool = False
    bug: bool = False  # It raised, and not about numbers.
    poisoned: tuple[str, ...] = ()  # The buffers and parameters that became non-finite.
    empty: tuple[int, ...] = ()  # The micro-batches whose count of frames was a tensor of 0.
    ranks: tuple[int, ...] = (0,)  # Those that failed, if any did.

    @property
    def grad_norm(self) -> float:
        return math.hypot(*self.grad_norms.values()) if self.grad_norms else math.nan

    @property
    def overflowed(self) -> tuple[str, ...]:
        """The objectives whose gradients went non-finite after a sound forward pass."""
        norms = self.grad_norms.items() if self.fault is Fault.BACKWARD else ()
        return tuple(name for name, norm in norms if not math.isfinite(norm))


class _Accumulator:
    """Keeps the gradients and the loss terms equal to their frame-weighted means so far.

    Weighting each loss by its frame count instead would use up most of fp16's range.
    """

    def __init__(self, parameters: Sequence[Tensor], scale: float) -> None:
        self._parameters, self._scale = parameters, scale
        self.frames: int | Tensor = 0
        self.counts: dict[int, Tensor] = {}  # Those given as tensors, by micro-batch.
        self.loss: Tensor | None = None
        self.terms: dict[str, Tensor] = {}
        self.outputs: dict[str, Any] = {}

    def add(self, index: int, value: Tensor | Loss) -> Tensor | None:
        """Take in one micro-batch, and return the tensor to back-propagate, if there is one."""
        if not isinstance(value, Tensor | Loss):
            raise TypeError(f"The closure must return a tensor or a Loss, not {type(value)}.")
        loss = value if isinstance(value, Loss) else Loss({"loss": value}, 1)
        frames = loss.frames
        if isinstance(frames, Tensor):
            frames = self.counts[index] = frames.detach().float().reshape(())
        elif frames == 0:
            return None  # A mean over nothing is NaN, and has no weight.
        terms = {name: widen(term).reshape(()) for name, term in loss.terms.items()}
        total = functools.reduce(torch.add, terms.values())
        self.frames = self.frames + frames
        share = frames / (self.frames + 1e-30)  # A count in a tensor may be 0 unseen.
        if self.loss is not None and (gradients := _gradients(self._parameters)):
            torch._foreach_mul_(gradients, 1 - share)

        def blend(mean: Tensor | None, new: Tensor | None) -> Tensor:
            kept = 0 if mean is None else mean * (1 - share)
            return torch.as_tensor(kept + (0 if new is None else new.detach() * share))

        self.loss = blend(self.loss, total)
        if isinstance(value, Loss):
            self.terms = {n: blend(self.terms.get(n), terms.get(n)) for n in self.terms | terms}
            self.outputs = map_tensors(Tensor.detach, dict(loss.outputs))
        return total * (share * self._scale)


def run_attempt(
    closures: Sequence[Closure],
    objectives: Objectives,
    snapshot: Snapshot,
    precision: Precision,
    scale: float | None,
    *,
    tolerant: bool,
) -> Attempt:
    """Leave unscaled gradients on the parameters, and report on them with one host sync.

    A `scale` of None leaves the backward pass out. An exception about numbers is a fault, and if
    `tolerant` so is any other.
    """
    parameters = [parameter for group in objectives.values() for parameter in group]
    device, half = parameters[0].device, precision.name != "fp32"
    for parameter in parameters:
        parameter.grad = None
    sums = _Accumulator(parameters, scale or 1.0)
    in_backward = False
    try:
        # The caller may be inside an autocast block, which must not reach the backward pass.
        with autocast_off(), emulated_half() if precision.emulated else nullcontext():
            for index, closure in enumerate(closures):
                in_backward = False
                with torch.autocast(device.type, DTYPES[precision.name]) if half else nullcontext():
                    value = closure()
                scaled = sums.add(index, value)
                in_backward = True
                if scaled is not None and scale:
                    scaled.backward()
    except Exception as error:
        # fp32 would need more memory still.
        if is_out_of_memory(error) or not (tolerant or is_numerical(error)):
            raise
        sound_forward = in_backward and sums.loss is not None and bool(sums.loss.isfinite())
        fault = Fault.BACKWARD if sound_forward else Fault.FORWARD
        return Attempt(fault, summarise(error), raised=True, bug=not is_numerical(error))
    finally:
        torch.clear_autocast_cache()  # An enclosing block would keep serving the old weights.
    gradients = _gradients(parameters)
    if scale and sums.loss is not None and not gradients:
        raise NoGradient("The loss depends on none of the optimizer's parameters.")
    if gradients and scale and scale != 1:
        torch._foreach_mul_(gradients, 1 / scale)
    return _inspect(sums, gradient_norms(objectives), snapshot)


def with_terms(closures: Sequence[Closure], wanted: Callable[[str], bool]) -> list[Closure]:
    """Return closures whose losses have only the `wanted` terms."""

    def fewer(closure: Closure) -> Tensor | Loss:
        if not isinstance(value := closure(), Loss):
            return value
        terms = {name: term for name, term in value.terms.items() if wanted(name)}
        return replace(value, terms=terms) if terms else replace(value, frames=0)

    return [functools.partial(fewer, closure) for closure in closures]


def gradient_norms(objectives: Objectives) -> dict[str, Tensor]:
    # A norm overflows for finite gradients above 1.8e19. That counts as a fault on purpose:
    # clipping would zero them all, and Adam's second moment would become inf for good.
    norms = {}
    for name, parameters in objectives.items():
        dense = [g.coalesce().values() if g.is_sparse else g for g in _gradients(parameters)]
        norms[name] = torch.nn.utils.get_total_norm(dense).to(parameters[0].device)
    return norms


def judge_norms(attempt: Attempt) -> Attempt:
    """Find fault with an attempt whose forward pass was sound, if its gradients are not."""
    norms = attempt.grad_norms
    causes = [
        f"the gradient norm{f' of objective {name}' * (len(norms) > 1)} is {norm}"
        for name, norm in norms.items()
        if not math.isfinite(norm)
    ]
    return replace(attempt, fault=Fault.BACKWARD, reason=", ".join(causes)) if causes else attempt


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _inspect(sums: _Accumulator, norms: dict[str, Tensor], snapshot: Snapshot) -> Attempt:
    if sums.loss is None:
        return Attempt(Fault.FORWARD, NO_FRAMES)
    like = next(iter(norms.values()))
    frames = sums.frames if isinstance(sums.frames, Tensor) else like.new_full((), sums.frames)
    facts = [sums.loss, snapshot.may_be_poisoned(), frames]
    facts += [*norms.values(), *sums.terms.values(), *sums.counts.values()]
    loss, suspect, count, *rest = torch.stack([x.to(like) for x in facts]).tolist()
    values = iter(rest)
    grad_norms = {name: next(values) for name in norms}
    terms = {name: next(values) for name in sums.terms}
    empty = tuple(index for index in sums.counts if next(values) == 0)
    if count == 0:
        return Attempt(Fault.FORWARD, NO_FRAMES)
    counted = round(count) if math.isfinite(count) else 0
    attempt = Attempt(None, None, loss, grad_norms, terms, sums.outputs, counted, empty=empty)
    if not math.isfinite(loss):
        bad = [name for name, x in terms.items() if not math.isfinite(x)]
        reason = f"loss term {bad[0]} is {terms[bad[0]]}" if bad else f"the loss is {loss}"
        reason += f" (and {len(bad) - 1} more)" * (len(bad) > 1)
        return replace(attempt, fault=Fault.FORWARD, reason=reason)
    poisoned = snapshot.poisoned_names() if suspect else {}
    if poisoned:
        names = tuple(poisoned)
        reason = f"{poisoned[names[0]]} {', '.join(names[:_NAMED])} became non-finite"
        return replace(attempt, fault=Fault.FORWARD, reason=reason, poisoned=names)
    return judge_norms(attempt)


class Trial:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        closures: Sequence[Closure],
        spikes: SpikeDetector,
        others: Sequence[nn.Module] = (),
    ) -> None:
        """The buffers of `others`, which the closures may run too, are watched with `model`'s."""
        self.model, self.closures, self.device = model, closures, optimizers.device
        self.spikes = spikes
        self.objectives = optimizers.parameters()
        self.parameters = [parameter for group in self.objectives.values() for parameter in group]
        self._watched = [model, *others]
        self._start = Snapshot(self._watched, self.device)

    def run(self, precision: Precision, scale: float, *, tolerant: bool) -> Attempt:
        """Run from the present state. If `tolerant`, even an exception that is a bug is a fault."""
        attempt = run_attempt(
            self.closures, self.objectives, self._start, precision, scale, tolerant=tolerant
        )
        if not (attempt.fault and attempt.empty):
            return attempt
        # A mean over no frames is NaN. A count in a tensor is read only at the step's one host
        # sync, by which time that NaN is in the gradients, so the others are run again.
        self.closures = [x for index, x in enumerate(self.closures) if index not in attempt.empty]
        self.rewind()
        return self.run(precision, scale, tolerant=tolerant)

    def probe(
        self, precision: Precision, scale: float | None, closures: Sequence[Closure] = ()
    ) -> Attempt:
        """Run the step, or other closures, from the start. A scale of None means no backward."""
        self.rewind()
        return run_attempt(
            closures or self.closures, self.objectives, self._start, precision, scale, tolerant=True
        )

    def rewind(self) -> None:
        self._start.restore_model()
        self._start.restore_random_state()

    def undo(self) -> None:
        # The random state moves on: a closure that draws its own batch must not get it again.
        self._start.restore_model()
        for parameter in self.parameters:
            parameter.grad = None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Allow probes, and afterwards put back the gradients, buffers and random state."""
        now = Snapshot(self._watched, self.device)
        everything = {*self.parameters, *self.model.parameters()}
        gradients = [(parameter, parameter.grad) for parameter in everything]
        for parameter in everything:
            parameter.grad = None
        try:
            yield
        finally:
            now.restore_model()
            now.restore_random_state()
            for parameter, gradient in gradients:
                parameter.grad = gradient
