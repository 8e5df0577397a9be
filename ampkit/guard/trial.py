"""One step's closures, which can be run again and again from the state that the step began in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ampkit.guard.attempt import Attempt, Closure, run_attempt
from ampkit.guard.optimizers import Optimizers
from ampkit.guard.snapshot import Snapshot
from ampkit.guard.spikes import SpikeDetector
from ampkit.precision.hardware import Precision

FP32 = Precision("fp32", "a retry")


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
