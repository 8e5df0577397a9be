"""Running a step's forward and backward pass, as often as needed, from the same start."""

import functools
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
from ampkit.guard.gradients import Objectives, StaticGradients, gradients_of, multiply, on_device
from ampkit.guard.results import NO_FRAMES, Failure, PassNumbers, PassResult, WeightedMeans
from ampkit.guard.scaler import ScaledTwice, recording_scaled, refuse_scaled_loss
from ampkit.guard.snapshot import Snapshot
from ampkit.loss import Loss
from ampkit.precision.autocast import autocast, half_weights, imposing
from ampkit.precision.cuda import true_fp32
from ampkit.precision.execution import on_plain_path
from ampkit.precision.hardware import Precision

Closure = Callable[[], Tensor | Loss]

FP32 = Precision("fp32", "a retry")


class NoGradient(RuntimeError):
    """The loss depends on no parameter that is being optimized."""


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
    static: StaticGradients | None = None  # Where the gradients are left, except by a probe.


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
            self.closures, precision, scale, catch_bugs, examine, averaging, is_probe=False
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
            chosen = closures or self.closures
            return self._pass(chosen, precision, scale, True, examine, None, is_probe=True)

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
        *,
        is_probe: bool,
    ) -> PassResult:
        earlier = {} if is_probe else self._earlier
        backward, scale = scale is not None, 1.0 if scale is None else scale
        self.drop_gradients()
        weighted = len(closures) > 1 or averaging is not None
        means, in_backward = WeightedMeans(self.parameters, weighted=weighted), False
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
            finite_loss = in_backward and means.is_finite()
            failure = Failure.BACKWARD if finite_loss else Failure.FORWARD
            result = PassResult(failure, summarise(error), loss_scale=float(scale))
            return replace(result, raised=True, bug=not numerical)
        expected = backward and means.parts and not self.backward.adds
        if expected and all(parameter.grad is None for parameter in self.parameters):
            raise NoGradient("The loss depends on none of the optimizer's parameters.")
        if averaging:
            averaging.finish()
        if self.backward.static and not is_probe:
            self.backward.static.collect(self.parameters)
        if isinstance(scale, Tensor):
            multiply(gradients_of(self.parameters), scale.reciprocal())
        elif scale != 1:
            multiply(gradients_of(self.parameters), 1 / scale)
        if not means.parts:
            idle = bool(means.all_idle)
            # An idle step moves no scale, so only another rank's frames make it worth a host sync.
            known = 1.0 if idle and not averaging else float(scale)
            return PassResult(Failure.FORWARD, NO_FRAMES, loss_scale=known, idle=idle)
        return PassNumbers(means, self.objectives, self._start, scale, self.device).judge()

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
        means: WeightedMeans,
        scale: Tensor | float,
        averaging: Averaging | None,
        earlier: Mapping[Tensor, Tensor],
    ) -> Tensor | None:
        """Prepare the gradients for the last backward pass, and return its loss."""
        for parameter, gradient in earlier.items():
            scaled = gradient * on_device(gradient.device, scale)
            parameter.grad = scaled if parameter.grad is None else parameter.grad + scaled
        if earlier and not means.parts:  # The earlier micro-batches still make a step.
            means.add(0, torch.zeros((), device=self.device), scale)
        if averaging is None:
            return scaled_loss
        # Earlier micro-batches were not weighted by their frames, so the ranks then count equally.
        weight = averaging.start(1 if self.backward.adds else means.frames)
        multiply(gradients_of(self.parameters), weight)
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


def with_terms(closures: Sequence[Closure], wanted: Callable[[str], bool]) -> list[Closure]:
    """Return closures whose losses have only the `wanted` terms."""

    def filtered(closure: Closure) -> Tensor | Loss:
        value = closure()
        if not isinstance(value, Loss):
            return value
        terms = {name: term for name, term in value.terms.items() if wanted(name)}
        return replace(value, terms=terms) if terms else replace(value, frames=0)

    return [functools.partial(filtered, closure) for closure in closures]
