"""Everything that a step changes, and hence everything that a checkpoint holds."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch

from ampkit.data.batches import NamedBatch, derive_seed
from ampkit.engine.checkpoint import Checkpoint
from ampkit.engine.config import RunConfig
from ampkit.engine.drills import inject_overflow
from ampkit.engine.optim import WeightAverage, make_optimizers, rate_factor
from ampkit.engine.progress import Progress
from ampkit.engine.recipe import Recipe, checked
from ampkit.engine.restoring import fitting, last_step, make_islands
from ampkit.engine.schema import plain_values
from ampkit.errors import TrainingDiverged
from ampkit.guard.attempt import Closure
from ampkit.guard.optimizers import MAIN
from ampkit.guard.step import StepGuard, StepResult
from ampkit.loss import Loss
from ampkit.memory import keep_heap
from ampkit.precision.compiling import compiled_path
from ampkit.precision.path import plain_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    """One turn of one step, on this rank."""

    turn: str
    batches: Sequence[NamedBatch]
    seeds: Sequence[int]  # One for each batch.


class TrainingState:
    def __init__(
        self,
        recipe: Recipe,
        config: RunConfig,
        precision: str,
        checkpoint: Checkpoint | None,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        self.recipe, self.config = recipe, config
        self.progress = Progress(**checkpoint["progress"]) if checkpoint else Progress()
        self.notices: list[str] = []  # Since the journal last took them.
        keep_heap()
        make_islands(recipe, config.guard.islands)
        if config.debug.faults and config.debug.fault_layer:
            inject_overflow(recipe, config.debug.fault_layer, lambda: self.progress.applied)
        self._optimizers = make_optimizers(recipe, config.optimizer)
        self._losses = {**recipe.turns(), MAIN: recipe.loss}
        self.guards = {turn: self._make_guard(turn, precision, group) for turn in self._losses}
        self.progress.overflows = dict.fromkeys(self._optimizers, 0) | self.progress.overflows
        if checkpoint:
            with fitting(type(recipe)):
                self._load(checkpoint)
        decay = config.train.ema_decay
        self._average = WeightAverage(recipe, decay) if decay else None
        if self._average and checkpoint and checkpoint["ema"]:
            self._average.load_state_dict(checkpoint["ema"])
        self.set_schedules()

    @property
    def learning_rate(self) -> float:
        return self._optimizers[MAIN].param_groups[0]["lr"]

    @property
    def promoted(self) -> list[str]:
        return list(dict.fromkeys(name for x in self.guards.values() for name in x.promoted))

    def step(
        self, batches: Sequence[NamedBatch], first: int, attempt: Callable[[Work], StepResult]
    ) -> StepResult:
        """Take each turn with `attempt`, until one is skipped.

        `first` is the index of this rank's first micro-batch among those of all ranks.
        """
        progress, results = self.progress, {}
        indices = range(first, first + len(batches))
        seeds = [derive_seed(self.config.seed, progress.attempted, index) for index in indices]
        progress.attempted += 1
        for turn in self.guards:
            result = results[turn] = attempt(Work(turn, batches, seeds))
            self.notices += result.notices
            for name in result.overflowed:
                progress.overflows[name] += 1
            if not result.applied:
                break
        result = _joined(results)
        progress.retried += result.retried
        progress.frames += result.frames
        if result.applied:
            progress.applied += 1
            if self._average:
                self._average.update(progress.applied)
            self.set_schedules()
        return result

    def attempt(self, work: Work) -> StepResult:
        debug, guard = self.config.debug, self.guards[work.turn]
        guard._steps = self.progress.attempted - 1  # A later turn is not reached in every step.
        with (
            plain_path(debug.plain_path),
            compiled_path(self.config.train.compile),
            torch.autograd.set_detect_anomaly(debug.detect_anomaly),
        ):
            return guard.step(self.closures(work), ids=[x for b in work.batches for x in b.ids])

    def closures(self, work: Work) -> list[Closure]:
        pairs = zip(work.batches, work.seeds, strict=False)
        return [partial(self._loss, work.turn, named, seed) for named, seed in pairs]

    def notify(self, notices: Iterable[str]) -> None:
        for notice in notices:
            log.warning("%s", notice)
            self.notices.append(notice)

    def set_schedules(self) -> None:
        """A schedule is a function of the applied steps alone, so it has no state to save."""
        rate = self.config.optimizer.lr * rate_factor(self.config.scheduler, self.progress.applied)
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = rate
        self.recipe.set_step(self.progress.applied)

    def rehearse(self, batch: NamedBatch) -> None:
        """Take as much memory as the run's last step would for `batch`, and change nothing."""
        fresh = not self._optimizers[MAIN].state  # Adam's two moments come with its first step.
        moments = [torch.empty_like(x) for x in self.recipe.parameters() for _ in range(2 * fresh)]
        # From the second micro-batch on, the gradients take memory during forward too.
        count = min(self.config.train.accumulate, 2)
        with self._at_step(self.config.train.max_steps):
            for turn, guard in self.guards.items():
                guard._rehearse(self.closures(Work(turn, [batch] * count, [0] * count)))
        del moments

    @contextmanager
    def for_validation(self) -> Iterator[Recipe]:
        """Lend out the recipe with the weights that users will get."""
        weights: AbstractContextManager[None] = (
            self._average.in_model() if self._average else nullcontext()
        )
        alarms = self.guards[MAIN]._alarms
        # A fused head shows its sigmas only here.
        with weights, self._at_step(self.progress.applied), alarms.watching_sigmas(always=True):
            yield self.recipe
        self.notify(alarms.take())

    def checkpoint(self) -> Checkpoint:
        if not all(parameter.isfinite().all() for parameter in self.recipe.parameters()):
            raise TrainingDiverged(
                f"Training diverged: by step {self.progress.attempted} the optimizer had made "
                "weights non-finite from finite gradients. Lower optimizer.lr."
            )
        return {
            "steps_attempted": self.progress.attempted,
            "config": plain_values(self.config),
            "prepared": dict(self.recipe.prepared),
            "model": dict(self.recipe.state_dict()),
            "ema": self._average.state_dict() if self._average else None,
            "optimizers": {name: x.state_dict() for name, x in self._optimizers.items()},
            "guard": self.guards[MAIN].state_dict(),
            "turn_guards": {t: x.state_dict() for t, x in self.guards.items() if t != MAIN},
            "progress": asdict(self.progress),
        }

    def _make_guard(
        self, turn: str, precision: str, group: "torch.distributed.ProcessGroup | None"
    ) -> StepGuard:
        if turn not in self._optimizers:
            raise ValueError(f"The recipe's turn {turn} is not one of its objectives.")
        sharing = [name for name in self._optimizers if name == MAIN or name not in self._losses]
        settings = self.config.guard
        return StepGuard(
            self.recipe,
            {name: self._optimizers[name] for name in (sharing if turn == MAIN else [turn])},
            precision=precision,
            max_grad_norm=settings.max_grad_norm,
            retry=settings.retry,
            promote=settings.promote,
            growth_interval=settings.growth_interval,
            max_skips_in_a_row=settings.max_skips_in_a_row,
            max_recent_skips=settings.max_recent_skips,
            process_group=group,
        )

    def _load(self, checkpoint: Checkpoint) -> None:
        for name, optimizer in self._optimizers.items():
            # The rate and the other settings come from the config, which may have changed.
            groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict(checkpoint["optimizers"][name] | {"param_groups": groups})
        for turn, guard in self.guards.items():
            guard.load_state_dict(
                checkpoint["guard"] if turn == MAIN else checkpoint["turn_guards"][turn]
            )

    @contextmanager
    def _at_step(self, applied: int) -> Iterator[None]:
        self.recipe.set_step(last_step(applied))
        try:
            with plain_path(self.config.debug.plain_path):
                yield
        finally:
            self.recipe.set_step(self.progress.applied)

    def _loss(self, turn: str, named: NamedBatch, seed: int) -> Loss:
        torch.manual_seed(seed if turn == MAIN else derive_seed(seed, turn))
        return checked(self._losses[turn](dict(named.batch)))  # A retry must find it unchanged.


def _joined(results: dict[str, StepResult]) -> StepResult:
    """Return the last turn's result, with the terms, norms and faults of those before it."""
    *earlier, (_, last) = results.items()
    terms = {f"{turn}_{name}": x for turn, result in earlier for name, x in result.terms.items()}
    return replace(
        last,
        terms=last.terms | terms,
        grad_norms={
            name: x for result in results.values() for name, x in result.grad_norms.items()
        },
        retried=any(result.retried for result in results.values()),
        diagnosis="\n".join(x.diagnosis for x in results.values() if x.diagnosis) or None,
    )
