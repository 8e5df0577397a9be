"""Running a step's forward and backward pass, as often as needed, from the same start."""

import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ampkit.errors import UsageError
from ampkit.guard.exceptions import (
    follows_from_non_finite,
    is_numerical,
    is_out_of_memory,
    site,
    summarise,
)
from ampkit.guard.scaler import ScaledTwice, recording_scaled, refuse_scaled_loss
from ampkit.guard.snapshot import Snapshot
from ampkit.loss import IdleLoss, Loss
from ampkit.numerics.islands import widen
from ampkit.precision.autocast import autocast, half_weights, imposing
from ampkit.precision.cuda import true_fp32
from ampkit.precision.execution import on_plain_path
from ampkit.precision.hardware import Precision
from ampkit.tensors import map_tensors
from ampkit.torch_private import foreach_mul_

Closure = Callable[[], Tensor | Loss]
Objectives = Mapping[str, Sequence[Tensor]]  # The parameters of each objective, by its name.

FP32 = Precision("fp32", "a retry")
NO_FRAMES = "the batch has no frames"
_MOST_NAMES = 3  # The most non-finite buffers that a message names.


class Failure(enum.Enum):
    """The ways in which a pass can fail."""

    FORWARD = enum.auto()  # The loss or a buffer is not finite, or the closure raised.
    BACKWARD = enum.auto()  # Only the gradients are not finite, so the loss scale may be the cause.
    # All is finite, but the loss or a gradient norm is far above its recent peak.
    SPIKE = enum.auto()


class NoGradient(RuntimeError):
    """The loss depends on no parameter that is being optimized."""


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


class Averaging(Protocol):
    """Averages one pass's gradients over the ranks."""

    def start(self, frames: int | Tensor) -> Tensor:
        """Prepare for the last backward pass, and return this rank's weight in the average."""

    def finish(self) -> None:
        """Leave the averaged gradients on the parameters. A second call does nothing."""


@dataclass(frozen=True)
class Pass:
    """The pass that a closure is being called in."""

    runner: "StepRunner"
    is_rerun: bool  # False only for a step's first pass.
    shared: dict[object, Any] = field(default_factory=dict)  # Each `SharedPass`'s result in it.


_current: ContextVar[Pass | None] = ContextVar("pass", default=None)
current_pass = _current.get


@dataclass(frozen=True)
class Backward:
    """How a step's backward pass is run, and what it adds to."""

    call: Callable[[Tensor], object] = Tensor.backward
    adds: bool = False  # Whether to add to the gradients that the parameters already have.
    last: bool = True  # Whether this completes the gradients, which the ranks then average.


class StepRunner:
    """Runs one step's closures, and can put the model back as it was when the step began.

    Args:
        model: The module that is being trained.
        objectives: The parameters whose gradients are wanted.
        closures: One for each micro-batch.
        others: Further modules that the closures may run, whose buffers are restored too.
        backward: By default, the pass computes all of the step's gradients.
        start: Where the step began, if that was before now.
        opens_autocast: If False, only the model's own autocast blocks are in half precision.
    """

    def __init__(
        self,
        model: nn.Module,
        objectives: Objectives,
        closures: Sequence[Closure],
        others: Sequence[nn.Module] = (),
        backward: Backward | None = None,
        start: Snapshot | None = None,
        *,
        opens_autocast: bool = True,
    ) -> None:
        self.model, self.objectives, self.closures = model, objectives, closures
        self.parameters = [parameter for group in objectives.values() for parameter in group]
        self.device, self.backward = self.parameters[0].device, backward or Backward()
        self._watched = list(dict.fromkeys([model, *others]))
        self._start = start or self.snapshot()
        # Earlier micro-batches' gradients. Each pass adds a copy, so that it can be repeated.
        adds = self.backward.adds
        self._earlier = {x: x.grad for x in self.parameters if adds and x.grad is not None}
        self._is_rerun, self._opens_autocast = False, opens_autocast
        self.reuses_graph = False  # Whether a `SharedPass` has given it an earlier step's result.
        # For each exception that was examined, whether it follows from a NaN or an inf.
        self._examined: dict[object, bool] = {}

    def run(
        self,
        precision: Precision,
        scale: Tensor | float,
        *,
        catch_bugs: bool,
        examine: bool,
        averaging: Averaging | None = None,
    ) -> PassResult:
        """Run from the present state, and leave the unscaled gradients on the parameters.

        An exception about numbers is a failure, and with `catch_bugs` so is any other. With
        `examine`, further passes find out whether one that looks like a bug is about numbers.
        """
        return self._pass(
            self.closures, precision, scale, catch_bugs, examine, averaging, self._earlier
        )

    def drop_empty(self, result: PassResult) -> None:
        """Rewind, to run again without the micro-batches that had no frames.

        Their mean over no frames is NaN. It reaches the gradients because a frame count in a tensor
        is read only at the step's one host sync.
        """
        self.closures = [x for index, x in enumerate(self.closures) if index not in result.empty]
        self.rewind()

    def probe(
        self,
        precision: Precision,
        scale: float | None,
        closures: Sequence[Closure] = (),
        *,
        examine: bool = False,
    ) -> PassResult:
        """Run the step, or other closures, from the start. A scale of None skips backward."""
        self.rewind()
        with true_fp32(self.device):
            return self._pass(closures or self.closures, precision, scale, True, examine, None, {})

    def snapshot(self) -> Snapshot:
        return Snapshot(self._watched, self.device)

    def rewind(self) -> None:
        """Go back to the start of the step, so that the next pass has the same random state."""
        self._is_rerun = True
        self._start.restore_model()
        self._start.random.restore()

    def restore_model(self) -> None:
        """Put back the buffers and parameters, and keep the gradients."""
        self._start.restore_model()

    def undo(self) -> None:
        """Undo the step, but not the random state, or a closure might resample the same batch."""
        self._start.restore_model()
        for parameter in self.parameters:
            parameter.grad = self._earlier.get(parameter)

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @contextmanager
    def sparing_others(self) -> Iterator[None]:
        """Leave other optimizers' parameters with their own gradients, and none of this step's."""
        own = set(self.parameters)
        with _set_aside(x for x in self._start.all_parameters if x not in own):
            yield

    @contextmanager
    def preserving_state(self) -> Iterator[None]:
        """Allow probes, and afterwards put back the gradients, buffers and random state."""
        now = self.snapshot()
        try:
            with _set_aside([*self.parameters, *now.all_parameters]):
                yield
        finally:
            now.restore_model()
            now.random.restore()

    def _pass(
        self,
        closures: Sequence[Closure],
        precision: Precision,
        scale: Tensor | float | None,
        catch_bugs: bool,
        examine: bool,
        averaging: Averaging | None,
        earlier: Mapping[Tensor, Tensor],
    ) -> PassResult:
        backward, scale = scale is not None, 1.0 if scale is None else scale
        self.drop_gradients()
        means, in_backward = _WeightedMeans(self.parameters), False
        try:
            with self._in_pass(precision):
                for index, closure in enumerate(closures):
                    in_backward = False
                    with self._autocast(precision), recording_scaled() as already_scaled:
                        value = closure()
                    scaled_loss = means.add(index, value, scale)
                    if index == len(closures) - 1:
                        scaled_loss = self._before_last(
                            scaled_loss, means, scale, averaging, earlier
                        )
                    in_backward = True
                    if scaled_loss is not None and backward:
                        refuse_scaled_loss(scaled_loss, already_scaled)
                        self.backward.call(scaled_loss)
        except ScaledTwice:
            raise
        except Exception as error:
            # Running out of memory is never retried, since fp32 would need more still.
            if is_out_of_memory(error):
                raise
            if self.reuses_graph and not self._is_rerun and "graph a second time" in str(error):
                raise UsageError(
                    "An earlier step has already run backward through a shared pass. Detach its "
                    "result in every loss but the generator's, as in fake.detach()."
                ) from error
            numerical = is_numerical(error) or self._examined.get(site(error), False)
            if examine and not (numerical or in_backward or site(error) in self._examined):
                numerical = self._examine(error, closures, precision)
            if not (catch_bugs or numerical):
                raise
            finite_loss = in_backward and means.loss is not None and bool(means.loss.isfinite())
            failure = Failure.BACKWARD if finite_loss else Failure.FORWARD
            result = PassResult(failure, summarise(error), loss_scale=float(scale))
            return replace(result, raised=True, bug=not numerical)
        expected = backward and means.loss is not None and not self.backward.adds
        if expected and not _gradients(self.parameters):
            raise NoGradient("The loss depends on none of the optimizer's parameters.")
        if averaging:
            averaging.finish()
        if isinstance(scale, Tensor) or scale != 1:
            _multiply(_gradients(self.parameters), 1 / scale)
        return _judge(means, _gradient_norms(self.objectives), self._start, scale)

    @contextmanager
    def _in_pass(self, precision: Precision) -> Iterator[None]:
        # A rerun is eager: compiling it would take minutes, and a graph has its autocast built in.
        eager = torch.compiler.set_stance("force_eager") if self._is_rerun else nullcontext()
        # A GPU's backward thread sees none of our settings when it reruns a checkpointed layer.
        threads = not (self._is_rerun or on_plain_path())
        token = _current.set(Pass(self, self._is_rerun))
        try:
            with (
                eager,
                half_weights(precision.name == "fp32" and self._has_half_weights()),
                imposing(precision, self.device),
                torch.autograd.set_multithreading_enabled(threads),
            ):
                yield
        finally:
            _current.reset(token)
            # Clear the cached casts, or an enclosing autocast block would keep using the old
            # weights.
            torch.clear_autocast_cache()

    def _autocast(self, precision: Precision) -> AbstractContextManager[None]:
        return autocast(precision if self._opens_autocast else FP32, self.device)

    def _has_half_weights(self) -> bool:
        return any(x.dtype in (torch.float16, torch.bfloat16) for x in self._start.all_parameters)

    def _before_last(
        self,
        scaled_loss: Tensor | None,
        means: "_WeightedMeans",
        scale: Tensor | float,
        averaging: Averaging | None,
        earlier: Mapping[Tensor, Tensor],
    ) -> Tensor | None:
        """Prepare the gradients for the last backward pass, and return its loss."""
        for parameter, gradient in earlier.items():
            scaled = gradient * _on(gradient.device, scale)
            parameter.grad = scaled if parameter.grad is None else parameter.grad + scaled
        if earlier and means.loss is None:  # The earlier micro-batches still make a step.
            means.add(0, torch.zeros((), device=self.device), scale)
        if averaging is None:
            return scaled_loss
        # Earlier micro-batches were not weighted by their frames, so the ranks then count equally.
        weight = averaging.start(1 if self.backward.adds else means.frames)
        _multiply(_gradients(self.parameters), weight)
        return None if scaled_loss is None else scaled_loss * weight

    def _examine(self, error: Exception, closures: Sequence[Closure], precision: Precision) -> bool:
        def forward() -> None:
            self.rewind()
            with self._in_pass(precision), self._autocast(precision):
                for closure in closures:
                    closure()

        with self.preserving_state():
            self._examined[site(error)] = follows_from_non_finite(error, forward)
        return self._examined[site(error)]


@contextmanager
def _set_aside(parameters: Iterable[Tensor]) -> Iterator[None]:
    gradients = {parameter: parameter.grad for parameter in parameters}
    for parameter in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


class _WeightedMeans:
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
            _multiply(_gradients(self._parameters), 1 - share)

        def blend(mean: Tensor | None, new: Tensor | None) -> Tensor:
            kept = 0 if mean is None else mean * (1 - share)
            return torch.as_tensor(kept + (0 if new is None else new.detach() * share))

        self.loss = blend(self.loss, total)
        if isinstance(value, Loss):
            self.terms = {n: blend(self.terms.get(n), terms.get(n)) for n in self.terms | terms}
            self.outputs = map_tensors(Tensor.detach, dict(loss.outputs))
        return total * (_on(total.device, share) * _on(total.device, scale))


def with_terms(closures: Sequence[Closure], wanted: Callable[[str], bool]) -> list[Closure]:
    """Return closures whose losses have only the `wanted` terms."""

    def filtered(closure: Closure) -> Tensor | Loss:
        value = closure()
        if not isinstance(value, Loss):
            return value
        terms = {name: term for name, term in value.terms.items() if wanted(name)}
        return replace(value, terms=terms) if terms else replace(value, frames=0)

    return [functools.partial(filtered, closure) for closure in closures]


def _gradient_norms(objectives: Objectives) -> dict[str, Tensor]:
    # A norm overflows for finite gradients above 1.8e19. That counts as a failure on purpose:
    # clipping would zero them all, and Adam's second moment would become inf for good.
    norms = {}
    for name, parameters in objectives.items():
        dense = [g.coalesce().values() if g.is_sparse else g for g in _gradients(parameters)]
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


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _on(device: torch.device, value: Tensor | float) -> Tensor | float:
    return value.to(device) if isinstance(value, Tensor) else value


def _multiply(gradients: Sequence[Tensor], factor: Tensor | float) -> None:
    """Multiply `gradients` in place. They may be on several devices."""
    for device in {gradient.device for gradient in gradients}:
        foreach_mul_([x for x in gradients if x.device == device], _on(device, factor))


def _judge(
    means: _WeightedMeans, norms: dict[str, Tensor], start: Snapshot, scale: Tensor | float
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
