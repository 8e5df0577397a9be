"""The numbers of one pass: its weighted losses and gradient norms, read in one host sync."""

import enum
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ampkit.guard.snapshot import Snapshot
from ampkit.loss import IdleLoss, Loss
from ampkit.numerics.islands import widen
from ampkit.tensors import map_tensors
from ampkit.torch_private import foreach_mul_

Objectives = Mapping[str, Sequence[Tensor]]  # The parameters of each objective, by its name.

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


class WeightedMeans:
    """Keeps the gradients and the loss terms equal to their frame-weighted means so far.

    Multiplying each loss by its frame count instead would use up most of fp16's range.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self.frames: int | Tensor = 0
        self.counts: dict[int, Tensor] = {}  # Frame counts given as tensors, by micro-batch.
        self.loss: Tensor | None = None
        self.terms: dict[str, Tensor] = {}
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
            frames = self.counts[index] = frames.detach().float().reshape(())
        elif frames == 0:
            return None  # Skip an empty micro-batch, whose mean over no frames is NaN.
        terms = {name: widen(term).reshape(()) for name, term in loss.terms.items()}
        total = functools.reduce(torch.add, terms.values())
        self.frames = self.frames + frames
        # The epsilon avoids 0 / 0, since a frame count in a tensor cannot be checked without a
        # sync.
        share = frames / (self.frames + 1e-30)
        if self.loss is not None:
            multiply(gradients_of(self._parameters), 1 - share)

        def blend(mean: Tensor | None, new: Tensor | None) -> Tensor:
            kept = 0 if mean is None else mean * (1 - share)
            return torch.as_tensor(kept + (0 if new is None else new.detach() * share))

        self.loss = blend(self.loss, total)
        if isinstance(value, Loss):
            self.terms = {n: blend(self.terms.get(n), terms.get(n)) for n in self.terms | terms}
            self.outputs = map_tensors(Tensor.detach, dict(loss.outputs))
        return total * (on_device(total.device, share) * on_device(total.device, scale))


def gradient_norms(objectives: Objectives) -> dict[str, Tensor]:
    # A norm overflows for finite gradients above 1.8e19. That counts as a failure on purpose:
    # clipping would zero them all, and Adam's second moment would become inf for good.
    norms = {}
    for name, parameters in objectives.items():
        dense = [g.coalesce().values() if g.is_sparse else g for g in gradients_of(parameters)]
        norms[name] = torch.nn.utils.get_total_norm(dense).to(parameters[0].device)
    return norms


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


def gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def on_device(device: torch.device, value: Tensor | float) -> Tensor | float:
    return value.to(device) if isinstance(value, Tensor) else value


def multiply(gradients: Sequence[Tensor], factor: Tensor | float) -> None:
    """Multiply `gradients` in place. They may be on several devices."""
    for device in {gradient.device for gradient in gradients}:
        foreach_mul_([x for x in gradients if x.device == device], on_device(device, factor))


def judge(
    means: WeightedMeans, norms: dict[str, Tensor], start: Snapshot, scale: Tensor | float
) -> PassResult:
    """Read a pass's numbers from the device, in the step's one host sync, and check them."""
    if means.loss is None:
        idle = bool(means.all_idle)
        return PassResult(Failure.FORWARD, NO_FRAMES, loss_scale=float(scale), idle=idle)
    like = next(iter(norms.values()))
    scalars = [means.loss, start.may_be_non_finite()]
    scalars += [x if isinstance(x, Tensor) else like.new_full((), x) for x in (means.frames, scale)]
    scalars += [*norms.values(), *means.terms.values(), *means.counts.values()]
    loss, suspect, count, scale, *rest = torch.stack([x.to(like) for x in scalars]).tolist()
    values = iter(rest)
    grad_norms = {name: next(values) for name in norms}
    terms = {name: next(values) for name in means.terms}
    empty = tuple(index for index in means.counts if next(values) == 0)
    if count == 0:
        return PassResult(Failure.FORWARD, NO_FRAMES, empty=empty, loss_scale=float(scale))
    counted = round(count) if math.isfinite(count) else 0
    result = PassResult(None, None, loss, grad_norms, terms, means.outputs, counted)
    result = replace(result, empty=empty, loss_scale=float(scale))
    if not math.isfinite(loss):
        bad = [name for name, x in terms.items() if not math.isfinite(x)]
        reason = f"loss term {bad[0]} is {terms[bad[0]]}" if bad else f"the loss is {loss}"
        if len(bad) > 1:
            reason += f" (and {len(bad) - 1} more)"
        return replace(result, failure=Failure.FORWARD, reason=reason)
    kinds = start.newly_non_finite() if suspect else {}
    if kinds:
        names = tuple(kinds)
        reason = f"{kinds[names[0]]} {', '.join(names[:_MOST_NAMES])} became non-finite"
        return replace(result, failure=Failure.FORWARD, reason=reason, non_finite=names)
    return _judge_norms(result)
