"""Everything that a step changes, and hence everything that a checkpoint holds."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial

import torch

from ampkit.data.batches import NamedBatch, derive_seed
from ampkit.engine.checkpoint import Checkpoint
from ampkit.engine.config import RunConfig
from ampkit.engine.optim import WeightAverage, make_optimizers, make_scheduler
from ampkit.engine.recipe import Recipe
from ampkit.engine.restoring import last_step
from ampkit.errors import TrainingDiverged, UsageError, suggest
from ampkit.guard.optimizers import MAIN
from ampkit.guard.step import StepGuard, StepResult
from ampkit.loss import Loss
from ampkit.numerics import fp32_island
from ampkit.precision.path import plain_path


@dataclass
class Progress:
    attempted: int = 0
    applied: int = 0
    retried: int = 0
    overflows: dict[str, int] = field(default_factory=dict)  # Of gradients, by objective.
    position: int = 0  # Items drawn so far, over all epochs.
    frames: int = 0
    step_seconds: float = 0.0
    seconds: float = 0.0  # Validation and saving included.
    valid: dict[str, float] = field(default_factory=dict)  # The latest metrics.
    valid_step: int | None = None
    best: float | None = None
    best_step: int | None = None

    @property
    def skipped(self) -> int:
        return self.attempted - self.applied


class TrainingState:
    def __init__(
        self, recipe: Recipe, config: RunConfig, precision: str, checkpoint: Checkpoint | None
    ) -> None:
        self.recipe, self._config = recipe, config
        self.progress = Progress(**checkpoint["progress"]) if checkpoint else Progress()
        _make_islands(recipe, config.guard.islands)
        if checkpoint:
            recipe.load_state_dict(checkpoint["model"])
        self._optimizers = make_optimizers(recipe, config.optimizer)
        for name, optimizer in self._optimizers.items():
            self.progress.overflows.setdefault(name, 0)
            if checkpoint:
                # The rate and the other settings come from the config, which may have changed.
                groups = optimizer.state_dict()["param_groups"]
                optimizer.load_state_dict(checkpoint["optimizers"][name] | {"param_groups": groups})
        self.guard = StepGuard(
            recipe,
            self._optimizers,
            precision=precision,
            scheduler=[
                make_scheduler(optimizer, config.scheduler, self.progress.applied)
                for optimizer in self._optimizers.values()
            ],
            max_grad_norm=config.guard.max_grad_norm,
            retry=config.guard.retry,
            growth_interval=config.guard.growth_interval,
            max_skips_in_a_row=config.guard.max_skips_in_a_row,
            max_recent_skips=config.guard.max_recent_skips,
        )
        decay = config.train.ema_decay
        self._average = WeightAverage(recipe, decay) if decay else None
        if checkpoint:
            self.guard.load_state_dict(checkpoint["guard"])
            if self._average and checkpoint["ema"]:
                self._average.load_state_dict(checkpoint["ema"])
        recipe.set_step(self.progress.applied)

    @property
    def learning_rate(self) -> float:
        return self._optimizers[MAIN].param_groups[0]["lr"]

    def step(self, batches: Sequence[NamedBatch]) -> StepResult:
        """Attempt one step over these micro-batches."""
        progress, debug = self.progress, self._config.debug
        ids = [name for batch in batches for name in batch.ids]
        closures = [
            partial(self._loss, batch, derive_seed(self._config.seed, progress.attempted, index))
            for index, batch in enumerate(batches)
        ]
        progress.attempted += 1
        progress.position += len(ids)
        with plain_path(debug.plain_path), torch.autograd.set_detect_anomaly(debug.detect_anomaly):
            result = self.guard.step(closures, ids=ids)
        progress.retried += result.retried
        progress.frames += result.frames
        for name in result.overflowed:
            progress.overflows[name] += 1
        if result.applied:
            progress.applied += 1
            if self._average:
                self._average.update(progress.applied)
            self.recipe.set_step(progress.applied)
        return result

    def rehearse(self, batch: NamedBatch) -> None:
        """Take as much memory as the run's last step would for `batch`, and change nothing."""
        fresh = not self._optimizers[MAIN].state  # Adam's two moments come with its first step.
        moments = [torch.empty_like(x) for x in self.recipe.parameters() for _ in range(2 * fresh)]
        self.recipe.set_step(last_step(self._config.train.max_steps))
        try:
            with plain_path(self._config.debug.plain_path):
                # From the second micro-batch on, the gradients take memory during forward too.
                count = min(self._config.train.accumulate, 2)
                self.guard._rehearse([partial(self._loss, batch, self._config.seed)] * count)
        finally:
            del moments
            self.recipe.set_step(self.progress.applied)

    @contextmanager
    def for_validation(self) -> Iterator[Recipe]:
        """Lend out the recipe with the weights that users will get."""
        weights: AbstractContextManager[None] = (
            self._average.in_model() if self._average else nullcontext()
        )
        self.recipe.set_step(last_step(self.progress.applied))
        try:
            with weights, plain_path(self._config.debug.plain_path):
                yield self.recipe
        finally:
            self.recipe.set_step(self.progress.applied)

    def checkpoint(self) -> Checkpoint:
        if not all(parameter.isfinite().all() for parameter in self.recipe.parameters()):
            raise TrainingDiverged(
                f"Training diverged: by step {self.progress.attempted} the optimizer had made "
                "weights non-finite from finite gradients. Lower optimizer.lr."
            )
        return {
            "steps_attempted": self.progress.attempted,
            "config": asdict(self._config),
            "prepared": dict(self.recipe.prepared),
            "model": dict(self.recipe.state_dict()),
            "ema": self._average.state_dict() if self._average else None,
            "optimizers": {name: x.state_dict() for name, x in self._optimizers.items()},
            "guard": self.guard.state_dict(),
            "progress": asdict(self.progress),
        }

    def _loss(self, named: NamedBatch, seed: int) -> Loss:
        torch.manual_seed(seed)
        return self.recipe.loss(dict(named.batch))  # A copy: a retry must find it unchanged.


def _make_islands(recipe: Recipe, names: Sequence[str]) -> None:
    # A list is never called, so an island around it would do nothing.
    containers = (torch.nn.ModuleList, torch.nn.ModuleDict)
    modules = {n: m for n, m in recipe.named_modules() if n and not isinstance(m, containers)}
    for name in names:
        if name not in modules:
            raise UsageError(f"guard.islands: there is no layer {name}. {suggest(name, modules)}")
        fp32_island(modules[name])
