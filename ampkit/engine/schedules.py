"""Learning-rate schedules. A rate is a function of the applied steps, so none is stored."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ampkit.config.sections import SchedulerConfig
from ampkit.errors import UsageError

_RECOVERY_START, _RECOVERY_STEPS = 1e-3, 50


def rate_factor(config: SchedulerConfig, applied: int) -> float:
    """Return the share of the peak learning rate to use after `applied` steps."""
    if applied < config.warmup:
        return (applied + 1) / config.warmup
    done = min((applied - config.warmup) / max(config.steps - config.warmup, 1), 1.0)
    match config.name:
        case "constant":
            return 1.0
        case "noam":
            return math.sqrt(max(config.warmup, 1) / (applied + 1))
        case "exponential":
            return config.final_ratio**done
        case "linear":
            left = 1 - done
        case "cosine":
            left = (1 + math.cos(math.pi * done)) / 2
    return config.final_ratio + (1 - config.final_ratio) * left


def recovery_factor(steps: int) -> float:
    """Return the share of the rate to use, `steps` applied steps after a rollback.

    It starts at a thousandth, so that whatever blew the run up has time to pass. Otherwise one
    short cause would use up every try, and leave the rate cut to a hundredth.
    """
    return _RECOVERY_START ** max(1 - steps / _RECOVERY_STEPS, 0)


class OwnSchedule:
    """A recipe's torch scheduler. A resume makes a new one, and steps it to where the run is."""

    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler) -> None:
        self.scheduler, self._optimizer, self._steps = scheduler, optimizer, 0
        self.follows_validation = isinstance(scheduler, ReduceLROnPlateau)
        self._rates = self._read()

    @classmethod
    def of(cls, optimizer: Optimizer, make: Callable[[], Any]) -> "OwnSchedule | None":
        scheduler = make()
        if scheduler is not None and not callable(getattr(scheduler, "step", None)):
            raise UsageError(
                f"The recipe's make_scheduler returns a {type(scheduler).__name__}. Return a "
                "torch scheduler, or None."
            )
        return None if scheduler is None else cls(optimizer, scheduler)

    def rates(self, applied: int, scores: Sequence[float]) -> list[Any]:
        """Return each group's rate after `applied` steps, and validations with these `scores`."""
        # Give the scheduler back its own rates, which a rollback's factor may have changed.
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`(lr_scheduler|optimizer)\.step\(\)`")
            while self._steps < (len(scores) if self.follows_validation else applied):
                metric: list[Any] = [scores[self._steps]] if self.follows_validation else []
                self.scheduler.step(*metric)
                self._steps += 1
        self._rates = self._read()
        return self._rates

    def _read(self) -> list[Any]:
        return [group["lr"] for group in self._optimizer.param_groups]
