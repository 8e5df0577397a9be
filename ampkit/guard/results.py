"""The numbers of one pass: its weighted losses and gradient norms, read in one host sync."""

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampkit.guard.gradients import Objectives, gradient_norms, gradients_of, multiply, on_device
from ampkit.guard.snapshot import Snapshot
from ampkit.loss import IdleLoss, Loss
from ampkit.numerics.islands import widen
from ampkit.tensors import map_tensors

NO_FRAMES = "the batch has no frames"
_MOST_NAMES = 3  # The most non-finite buffers that a message names.


class Failure(enum.Enum):
    """The ways in which a pass can fail."""

    FORWARD = enum.auto()  # The loss or a buffer is not finite, or the closure raised.
    BACKWARD = enum.auto()  # Only the gradients are not finite, so the loss scale may be the cause.
    # All is finite, but the loss or a gradient norm is far above its recent peak.
    SPIKE = enum.auto()


@dataclass(frozen=True)
class PassResult:
    """What came of one forward and backward pass over a step's micro-batches."""

    failure: Failure | None
    reason: str | None
    loss: float = math.nan
    grad_norms: dict[str, float] = field(default_factory=dict)  # By objective.
    terms: dict[str, float] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    frames: int = 0
    raised: bool = False
    bug: bool = False  # Whether the pass raised an exception that is not numerical.
    non_finite: tuple[str, ...] = ()  # The buffers and parameters that the pass made non-finite.
    # The indices of the micro-batches whose frame count was a tensor equal to 0.
    empty: tuple[int, ...] = ()
    ranks: tuple[int, ...] = (0,)  # The ranks that failed, if any did.
    loss_scale: float = 1.0
    idle: bool = False  # Whether every closure returned `Loss.idle()`.

    @property
    def finite(self) -> bool:
        """Whether the pass ran to its end with finite numbers, as a spike does."""
        return self.idle or self.failure in (None, Failure.SPIKE)

    @property
    def grad_norm(self) -> float:
        return math.hypot(*self.grad_norms.values()) if self.grad_norms else math.nan

    @property
    def overflowed(self) -> tuple[str, ...]:
        """The objectives whose gradients are not finite, although the forward pass was."""
        if self.failure is not Failure.BACKWARD:
            return ()
        return tuple(name for name, norm in self.grad_norms.items() if not math.isfinite(norm))


class _MicroBatch(NamedTuple):
    """One micro-batch's loss. Its tensors are detached vectors, of one element but for `terms`."""

    number: int
    frames: int | Tensor
    total: Tensor
    names: list[str]  # Empty if the closure returned a bare tensor.
    terms: Tensor


class WeightedMeans:
    """Keeps the gradients equal to their frame-weighted mean over the micro-batches so far.

    Multiplying each loss by its frame count instead would use up most of fp16's range. A lone
    micro-batch needs no weight, which `weighted=False` says.
    """

    def __init__(self, parameters: Sequence[Tensor], *, weighted: bool) -> None:
        self._parameters, self._device, self._weighted = parameters, parameters[0].device, weighted
        self.frames: int | Tensor = 0
        self.parts: list[_MicroBatch] = []
        self.outputs: dict[str, Any] = {}
        self.all_idle: bool | None = None

    def add(self, index: int, value: Tensor | Loss, scale: Tensor | float) -> Tensor | None:
        """Take in one micro-batch, and return the tensor to back-propagate, if there is one."""
        if not isinstance(value, Tensor | Loss):
            raise TypeError(f"The closure must return a tensor or a Loss, not {type(value)}.")
        loss = value if isinstance(value, Loss) else Loss({"loss": value}, 1)
        frames = loss.frames
        self.all_idle = isinstance(loss, IdleLoss) and self.all_idle is not False
        if isinstance(frames, Tensor):
            frames = frames.detach().float().reshape(())
        elif frames == 0:
            return None  # Skip an empty micro-batch, whose mean over no frames is NaN.
        terms = [widen(term).reshape(()) for term in loss.terms.values()]
        if len(terms) == 1:
            total, stacked = terms[0], terms[0].reshape(1)
        else:
            stacked = torch.stack([term.to(self._device) for term in terms])
            total = stacked.sum()
        factor = on_device(total.device, scale)
        self.frames = self.frames + frames if self.parts else frames
        if self._weighted:
            # The epsilon avoids 0 / 0, since a count in a tensor cannot be checked without a sync.
            share = frames / (self.frames + 1e-30)
            if self.parts:
                multiply(gradients_of(self._parameters), 1 - share)
            factor = on_device(total.device, share) * factor
        names = []
        if isinstance(value, Loss):
            names, self.outputs = list(loss.terms), map_tensors(Tensor.detach, dict(loss.outputs))
        count = frames.reshape(1) if isinstance(frames, Tensor) else frames
        self.parts.append(
            _MicroBatch(index, count, total.detach().reshape(1), names, stacked.detach())
        )
        return total if not isinstance(factor, Tensor) and factor == 1 else total * factor

    def is_finite(self) -> bool:
        """Tell whether there is a loss so far, and a finite one. This waits for the device."""
        return bool(self.parts) and all(part.total.isfinite() for part in self.parts)


class PassNumbers:
    """All that the verdict on a pass depends on, gathered on the device with no host sync.

    Numbers that the host already has stay there, so no kernel's arguments change with the batch.
    """

    def __init__(
        self,
        means: WeightedMeans,
        objectives: Objectives,
        start: Snapshot,
        scale: Tensor | float,
        device: torch.device,
    ) -> None:
        self._means, self._objectives, self._start = means, list(objectives), start
        self._scale = scale
        vectors = [scale.reshape(1)] if isinstance(scale, Tensor) else []
        for part in means.parts:
            vectors += [part.frames] if isinstance(part.frames, Tensor) else []
            vectors += [part.total, part.terms] if part.names else [part.total]
        vectors += [*gradient_norms(objectives, device), *start.probes()]
        self._values = torch.cat([vector.to(device) for vector in vectors])

    def judge(self) -> PassResult:
        """Read the numbers, in the step's one host sync, and check them."""
        values, parts = iter(self._values.tolist()), self._means.parts
        scale = next(values) if isinstance(self._scale, Tensor) else float(self._scale)
        counts, totals, rows = [], [], []
        for part in parts:
            counts.append(next(values) if isinstance(part.frames, Tensor) else part.frames)
            totals.append(next(values))
            rows.append(list(itertools.islice(values, len(part.names))))
        norms = {name: next(values) for name in self._objectives}
        empty = tuple(part.number for part, x in zip(parts, counts, strict=True) if x == 0)
        count = sum(counts)
        if count == 0:
            return PassResult(Failure.FORWARD, NO_FRAMES, empty=empty, loss_scale=scale)
        loss, terms = 0.0, defaultdict[str, float](float)
        for part, frames, total, row in zip(parts, counts, totals, rows, strict=True):
            loss += frames / count * total
            for name, value in zip(part.names, row, strict=True):
                terms[name] += frames / count * value
        counted, outputs = round(count) if math.isfinite(count) else 0, self._means.outputs
        result = PassResult(
            None, None, loss, norms, dict(terms), outputs, counted, empty=empty, loss_scale=scale
        )
        if not math.isfinite(loss):
            return replace(result, failure=Failure.FORWARD, reason=_blame_term(result))
        kinds = {} if all(map(math.isfinite, values)) else self._start.newly_non_finite()
        if kinds:
            names = tuple(kinds)
            reason = f"{kinds[names[0]]} {', '.join(names[:_MOST_NAMES])} became non-finite"
            return replace(result, failure=Failure.FORWARD, reason=reason, non_finite=names)
        return _judge_norms(result)


def _blame_term(result: PassResult) -> str:
    bad = [name for name, x in result.terms.items() if not math.isfinite(x)]
    if not bad:
        return f"the loss is {result.loss}"
    more = f" (and {len(bad) - 1} more)" if len(bad) > 1 else ""
    return f"loss term {bad[0]} is {result.terms[bad[0]]}{more}"


def _judge_norms(result: PassResult) -> PassResult:
    """Mark a pass with a finite loss as failed if a gradient norm is not finite."""
    causes = [
        f"the gradient norm{of_objective(name, result.grad_norms)} is {norm}"
        for name, norm in result.grad_norms.items()
        if not math.isfinite(norm)
    ]
    return replace(result, failure=Failure.BACKWARD, reason=", ".join(causes)) if causes else result


def of_objective(name: str, objectives: Mapping[str, object]) -> str:
    """Return the words that name an objective in a message. A lone one needs none."""
    return f" of objective {name}" if len(objectives) > 1 else ""
