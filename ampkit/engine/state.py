"""Everything that training changes, and hence everything that a checkpoint holds."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

import torch

from ampkit.config.schema import build, plain_values
from ampkit.config.sections import RunConfig
from ampkit.data.identity import Fingerprint
from ampkit.engine.faults.divergence import LossHistory
from ampkit.engine.faults.inject import inject_overflow
from ampkit.engine.optim import ObjectiveOptimizers, WeightAverage
from ampkit.engine.recipe import Checkpoint, Recipe, blaming_stored_file, last_step, make_islands
from ampkit.engine.schedules import rate_factor, recovery_factor
from ampkit.engine.turns import turn_names
from ampkit.errors import TrainingDiverged, UsageError
from ampkit.guard.optimizers import MAIN
from ampkit.guard.step import StepGuard
from ampkit.precision.execution import plain_path

log = logging.getLogger(__name__)

# The counters that give the run's position. `TrainingState.rewind` restores them.
_POSITION = ("attempted", "applied", "retried", "position", "frames")
# Kernel launches do not limit a larger model, so static gradients are not worth their memory.
_MOST_STATIC_BYTES = 2**28


class Stateful(Protocol):
    """A part of the run that a checkpoint stores."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass
class TrainCounters:
    """A run's counters. Their names are keys of the checkpoint's `progress`."""

    attempted: int = 0
    applied: int = 0
    retried: int = 0
    # The number of gradient overflows for each objective.
    overflows: dict[str, int] = field(default_factory=dict)
    position: int = 0  # The number of training items loaded so far, over all epochs.
    frames: int = 0
    batched_frames: int = 0  # The frames in this rank's batches, including padding.
    padding_frames: int = 0
    load_seconds: float = 0.0  # Time spent waiting for batches.
    step_seconds: float = 0.0  # Time spent in steps, including `load_seconds`.
    seconds: float = 0.0  # The run's total time, including validation and saving.
    valid: dict[str, float] = field(default_factory=dict)  # The latest validation's scores.
    # The clips that failed in the latest validation.
    valid_left_out: list[str] = field(default_factory=list)
    valid_step: int | None = None
    # The monitored score of each validation on schedule, if a scheduler follows them.
    scores: list[float] = field(default_factory=list)
    best: float | None = None
    best_step: int | None = None
    strikes: dict[str, int] = field(default_factory=dict)  # How often each clip has failed in fp32.
    quarantined: list[str] = field(default_factory=list)
    # A content hash of each quarantined clip.
    quarantined_digests: dict[str, str] = field(default_factory=dict)
    losses: LossHistory = field(default_factory=LossHistory)
    rollbacks: int = 0
    tries: int = 0  # Rollbacks since the run last recovered.
    rolled_back_at: int = 0  # The value of `applied` at the latest rollback.
    good_rate: float | None = None  # The latest peak learning rate that is known to work.
    rate_factor: float = 1.0  # The factor by which rollbacks have lowered the learning rate.

    @property
    def skipped(self) -> int:
        return self.attempted - self.applied

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(vars(build(TrainCounters, state)))


class _Group(dict[str, Any]):
    """Several stateful things that are stored under one key, each by its name."""

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self.items():
            part.load_state_dict(state[name])


class TrainingState:
    """The model with its optimizers, guards, weight average and counters. It takes no steps."""

    def __init__(
        self,
        recipe: Recipe,
        config: RunConfig,
        precision: str,
        checkpoint: Checkpoint | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        """`recipe` must already have the checkpoint's weights, and be on its device."""
        self.recipe, self.config, self.counters = recipe, config, TrainCounters()
        self.corpus: Fingerprint = checkpoint["corpus"] if checkpoint else {}
        self.notices: list[str] = []  # Warnings that have not reached TensorBoard yet.
        make_islands(recipe, config.guard.islands)
        if config.debug.faults and config.debug.fault_layer:
            inject_overflow(recipe, config.debug.fault_layer, lambda: self.counters.applied)
        self.optimizers = ObjectiveOptimizers(recipe, config.optimizer)
        self.average = WeightAverage(recipe, config.train.ema_decay)
        self.objectives = self._objectives_by_turn()
        weights = list(recipe.parameters())
        is_small = sum(x.nbytes for x in weights) <= _MOST_STATIC_BYTES
        self.has_static_gradients = weights[0].is_cuda and is_small
        # One for each turn, in the order in which the turns run.
        self.guards = {turn: self._make_guard(turn, precision, group) for turn in self.objectives}
        *earlier, self.last_turn = self.guards
        self.guard = self.guards[self.last_turn]
        # Each part is registered once, under its key in the checkpoint.
        self.parts: dict[str, Stateful] = {
            "ema": self.average,
            "optimizers": self.optimizers,
            "guard": self.guard,
            "turn_guards": _Group({turn: self.guards[turn] for turn in earlier}),
            "progress": self.counters,
        }
        if checkpoint:
            with blaming_stored_file(type(recipe)):
                self.load_state_dict(checkpoint)
                self._follow_new_rate(checkpoint["config"]["optimizer"]["lr"])
        self.counters.overflows = dict.fromkeys(self.optimizers, 0) | self.counters.overflows
        self.counters.losses = replace(self.counters.losses, swings=len(self.guards) > 1)
        self.mark_resume_point()
        self.set_schedules()

    @property
    def peak_rate(self) -> float:
        return self.config.optimizer.lr * self.counters.rate_factor

    @property
    def promoted(self) -> list[str]:
        return list(dict.fromkeys(name for x in self.guards.values() for name in x.promoted))

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `train.patience` validations in a row have brought no better score."""
        train, best, latest = self.config.train, self.counters.best_step, self.counters.valid_step
        if not (train.patience and best is not None and latest):
            return False
        return latest // train.validate_every - best // train.validate_every >= train.patience

    def state_dict(self) -> dict[str, Any]:
        """Return the model's state and every part's, without copying their tensors."""
        parts = {key: part.state_dict() for key, part in self.parts.items()}
        return {"model": dict(self.recipe.state_dict()), **parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load every part. The model's weights are loaded when the recipe is rebuilt."""
        for key, part in self.parts.items():
            part.load_state_dict(state[key])

    def checkpoint(self) -> Checkpoint:
        if not all(parameter.isfinite().all() for parameter in self.recipe.parameters()):
            raise TrainingDiverged(
                f"Training diverged: by step {self.counters.attempted} the optimizer had made "
                "weights non-finite from finite gradients. Lower optimizer.lr."
            )
        return {
            "steps_attempted": self.counters.attempted,
            "config": plain_values(self.config),
            "prepared": dict(self.recipe.prepared),
            "corpus": self.corpus,
            **self.state_dict(),
        }

    def set_schedules(self) -> None:
        """Set the learning rate and the recipe's own schedules, which follow from the counters."""
        counters = self.counters
        since = counters.applied - counters.rolled_back_at
        self.optimizers.set_rates(
            counters.applied,
            counters.scores,
            cut=counters.rate_factor,
            shape=rate_factor(self.config.scheduler, counters.applied),
            recovery=recovery_factor(since) if counters.tries else 1.0,
        )
        self.recipe.set_step(counters.applied)

    def mark_resume_point(self, counters: Mapping[str, Any] | None = None) -> None:
        """Note that the weights are those of the present step, or of the one with `counters`."""
        counters = counters or vars(self.counters)
        position = {name: counters[name] for name in _POSITION}
        position["overflows"] = dict(counters["overflows"])
        self._resume_point = position, _Group(self.guards).state_dict()
        self.optimizers.mid_update = False

    def rewind(self) -> None:
        """Forget the steps since the resume point, so that a resume takes them again."""
        position, guards = self._resume_point
        vars(self.counters).update(position)
        _Group(self.guards).load_state_dict(guards)

    def notify(self, notices: Iterable[str]) -> None:
        """Warn on the console now, and in TensorBoard when it is next written."""
        for notice in notices:
            log.warning("%s", notice)
            self.notices.append(notice)

    @contextmanager
    def as_after(self, applied: int) -> Iterator[None]:
        """Set the recipe's own schedules as they are in the last of `applied` steps."""
        self.recipe.set_step(last_step(applied))
        try:
            with plain_path(self.config.debug.plain_path):
                yield
        finally:
            self.recipe.set_step(self.counters.applied)

    def _follow_new_rate(self, stored: float) -> None:
        """Cancel the rollbacks' learning-rate cut if a resume sets a new rate."""
        counters = self.counters
        if counters.applied and counters.good_rate is None:
            counters.good_rate = stored
        if stored != self.config.optimizer.lr:
            counters.rate_factor, counters.tries = 1.0, 0

    def _objectives_by_turn(self) -> dict[str, list[str]]:
        turns = {turn: [turn] for turn in turn_names(self.recipe, self.config.train.max_steps)}
        for turn in turns.keys() - self.optimizers.keys():
            raise UsageError(
                f"The recipe's turn {turn} is not one of its objectives. Add it there."
            )
        # Objectives with no turn of their own share the main loss. If there are none, that loss is
        # only for validation.
        rest = [name for name in self.optimizers if name not in turns]
        return turns | ({MAIN: rest} if rest else {})

    def _make_guard(
        self, turn: str, precision: str, group: "torch.distributed.ProcessGroup | None"
    ) -> StepGuard:
        settings = self.config.guard
        return StepGuard(
            self.recipe,
            {name: self.optimizers[name] for name in self.objectives[turn]},
            precision=precision,
            max_grad_norm=settings.max_grad_norm,
            retry=settings.retry,
            promote=settings.promote,
            spike_factor=settings.spike_factor,
            growth_interval=settings.growth_interval,
            max_skips_in_a_row=settings.max_skips_in_a_row,
            max_recent_skips=settings.max_recent_skips,
            process_group=group,
            static_gradients=self.has_static_gradients,
        )
