"""Finding a step that is finite, but far outside the run's recent history."""

import statistics
from dataclasses import replace
from typing import Any

from ampkit.guard.results import Failure, PassResult, of_objective

_WARM_UP = 10  # No spike is reported during this many first applied steps.
_DECAY = 0.98  # A peak halves in 34 steps, and falls to a tenth in 114.
# Three spikes within ten steps are a lasting change, and their size becomes the new normal.
_LASTING_SPIKES, _LASTING_STEPS = 3, 10
# A size that the run has already trained through is not a spike, however far the loss has fallen
# since. This second peak is remembered for about as long as Adam's second moment is.
_LONG_DECAY, _LONG_FACTOR = 0.999, 3.0
_LOSS = "the loss"


class SpikeDetector:
    """Compares the loss and each gradient norm with a slowly decaying peak of its own past.

    A peak suits losses that swing, or that alternate between kinds of batch, where a mean and a
    deviation would raise false alarms. Only numbers that are already on the host are used.
    """

    def __init__(self, factor: float | None, ranks: int) -> None:
        self._factor, self._ranks = factor, tuple(range(ranks))
        self._peaks: dict[str, float] = {}
        self._long_peaks: dict[str, float] = {}
        self._applied = 0
        # For each recent step, the sizes of its spike, or None if it had none.
        self._recent: list[dict[str, float] | None] = []

    @property
    def applied(self) -> int:
        """The number of applied steps, over all resumes."""
        return self._applied

    def check(self, result: PassResult) -> PassResult:
        """Return `result`, marked as failed if it is a spike."""
        if result.failure or self._factor is None or self._applied < _WARM_UP:
            return result
        for name, size in _sizes(result).items():
            # A peak of 0 belongs to an objective that has not started yet.
            peak = self._peaks.get(name, 0.0)
            familiar = _LONG_FACTOR * self._long_peaks.get(name, 0.0)
            if peak and size > max(self._factor * peak, familiar):
                value = result.loss if name == _LOSS else size
                reason = f"{name} is {value:.3g}, {size / peak:.3g} times its recent peak"
                return replace(result, failure=Failure.SPIKE, reason=reason, ranks=self._ranks)
        return result

    def record(self, result: PassResult) -> None:
        """Add a step's last pass to the history."""
        if result.failure is None:
            self._applied += 1
            for name, size in _sizes(result).items():
                self._peaks[name] = max(size, _DECAY * self._peaks.get(name, 0.0))
                self._long_peaks[name] = max(size, _LONG_DECAY * self._long_peaks.get(name, 0.0))
        latest = _sizes(result) if result.failure is Failure.SPIKE else None
        self._recent = [*self._recent, latest][-_LASTING_STEPS:]
        spikes = [sizes for sizes in self._recent if sizes]
        if len(spikes) >= _LASTING_SPIKES:
            for name, peak in self._peaks.items():
                typical = statistics.median(sizes.get(name, 0.0) for sizes in spikes)
                self._peaks[name] = max(peak, typical)
            self._recent = []

    def state_dict(self) -> dict[str, Any]:
        peaks = {"peaks": dict(self._peaks), "long_peaks": dict(self._long_peaks)}
        return peaks | {"applied": self._applied, "recent": list(self._recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._peaks, self._applied = dict(state["peaks"]), state["applied"]
        self._long_peaks, self._recent = dict(state["long_peaks"]), list(state["recent"])


def no_history() -> dict[str, Any]:
    """Return the state of a detector that has seen no step."""
    return SpikeDetector(None, 1).state_dict()


def _sizes(result: PassResult) -> dict[str, float]:
    sizes = {_LOSS: abs(result.loss)}
    for name, norm in result.grad_norms.items():
        sizes[f"the gradient norm{of_objective(name, result.grad_norms)}"] = norm
    return sizes
