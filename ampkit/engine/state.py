"""Everything that a step changes, and hence everything that a checkpoint holds."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from ampkit.config.schema import build, plain_values
from ampkit.config.sections import RunConfig
from ampkit.data.identity import Fingerprint
from ampkit.data.loader import NamedBatch, derive_seed
from ampkit.engine.checkpoint import Checkpoint
from ampkit.engine.faults.divergence import LossHistory
from ampkit.engine.faults.inject import inject_overflow
from ampkit.engine.optim import (
    WeightAverage,
    load_optimizer,
    make_optimizers,
    parameter_names,
    rate_factor,
    recovery_factor,
)
from ampkit.engine.progress import Progress
from ampkit.engine.recipe import Recipe, checked
from ampkit.engine.restoring import fitting, last_step, make_islands
from ampkit.errors import TrainingDiverged
from ampkit.guard.optimizers import MAIN
from ampkit.guard.runner import Closure
from ampkit.guard.step import StepGuard, StepResult
from ampkit.loss import Loss
from ampkit.precision.execution import compiled_path, plain_path
from ampkit.precision.memory import keep_heap
from ampkit.tensors import map_tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    """One turn of one step, on this rank."""

    turn: str
    batches: Sequence[NamedBatch]
    seeds: Sequence[int]  # One for each batch.


@dataclass(frozen=True)
class SavedState:
    """A copy, on the CPU, of what a rollback goes back to."""

    counters: dict[str, Any]
    peak_rate: float  # That these weights were trained with.
    losses: LossHistory
    matrix_norms: list[float]
    parts: Checkpoint

    @property
    def attempted(self) -> int:
        return self.counters["attempted"]

    @property
    def applied(self) -> int:
        return self.counters["applied"]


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
        self.progress = build(Progress, checkpoint["progress"]) if checkpoint else Progress()
        self.corpus: Fingerprint = checkpoint["corpus"] if checkpoint else {}
        self.mid_update = False  # While it is, the weights belong to no step, and are not saved.
        self.notices: list[str] = []  # Since the journal last took them.
        keep_heap()
        make_islands(recipe, config.guard.islands)
        if config.debug.faults and config.debug.fault_layer:
            inject_overflow(recipe, config.debug.fault_layer, lambda: self.progress.applied)
        self._optimizers = make_optimizers(recipe, config.optimizer)
        self._losses = {**recipe.turns(), MAIN: recipe.loss}
        self.guards = {turn: self._make_guard(turn, precision, group) for turn in self._losses}
        self.progress.overflows = dict.fromkeys(self._optimizers, 0) | self.progress.overflows
        self.progress.losses = replace(self.progress.losses, swings=len(self._losses) > 1)
        for optimizer in self._optimizers.values():
            optimizer.register_step_pre_hook(lambda *_: setattr(self, "mid_update", True))
        decay = config.train.ema_decay
        self._average = WeightAverage(recipe, decay) if decay else None
        if checkpoint:
            with fitting(type(recipe)):
                self._load(checkpoint)
                self._follow_new_rate(checkpoint["config"]["optimizer"]["lr"])
        self._mark_applied()
        self.set_schedules()

    @property
    def peak_rate(self) -> float:
        return self.config.optimizer.lr * self.progress.rate_factor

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
            self.mid_update = turn == MAIN  # The counters and the average are yet to follow.
        result = _joined(results)
        progress.retried += result.retried
        progress.frames += result.frames
        if result.applied:
            progress.applied += 1
            if self._average:
                self._average.update(progress.applied)
            self._mark_applied()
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

    def probe(self, batches: Sequence[NamedBatch]) -> dict[str, float] | None:
        """Return the terms of all turns in fp32, or None if any turn fails. Nothing changes."""
        seeds = [derive_seed(self.config.seed, "probe", index) for index in range(len(batches))]
        with plain_path(self.config.debug.plain_path):
            found = {
                turn: guard.probe(self.closures(Work(turn, batches, seeds)))
                for turn, guard in self.guards.items()
            }
        passed = {turn: terms for turn, terms in found.items() if terms is not None}
        return _joined_terms(passed) if len(passed) == len(found) else None

    def matrix_norms(self) -> list[float]:
        parameters = (x.detach() for x in self.recipe.parameters() if x.is_floating_point())
        return [float(x.float().norm()) for x in parameters if x.dim() > 1]

    def save(self, rate: float) -> SavedState:
        losses, parts = self.progress.losses, _copied(self._parts())
        return SavedState(self._counters(), rate, losses, self.matrix_norms(), parts)

    def restore(self, saved: SavedState, *, going_on: bool) -> None:
        """Go back to `saved`.

        If the run is `going_on`, so are its counters, its schedules and its data order. If not,
        `rewind` takes those back too.
        """
        parts = _copied(saved.parts)  # An optimizer would keep the very tensors that it is given.
        for turn, guard in self.guards.items():
            state = parts["guard"] if turn == MAIN else parts["turn_guards"][turn]
            state["doctor"] = guard.state_dict()["doctor"]  # Promoted layers stay so.
        self._put_weights(parts["model"])
        self._load(parts)
        self.progress.losses = saved.losses
        self._mark_applied(None if going_on else saved.counters)

    @contextmanager
    def trying_weights(self, saved: SavedState) -> Iterator[None]:
        present = _copied(self.recipe.state_dict())
        try:
            self._put_weights(saved.parts["model"])
            self.recipe.set_step(self.progress.applied)  # It may keep its schedule in a buffer.
            yield
        finally:
            self._put_weights(present)

    def rewind(self) -> None:
        """Forget the steps since the last applied one, so that a resume takes them again."""
        counters, guards = self._at_last_applied
        vars(self.progress).update(counters)
        for turn, state in guards.items():
            self.guards[turn].load_state_dict(state)

    def notify(self, notices: Iterable[str]) -> None:
        for notice in notices:
            log.warning("%s", notice)
            self.notices.append(notice)

    def set_schedules(self) -> None:
        """A schedule is a function of the counters alone, so it has no state to save."""
        progress = self.progress
        rate = self.peak_rate * rate_factor(self.config.scheduler, progress.applied)
        if progress.tries:
            rate *= recovery_factor(progress.applied - progress.rolled_back_at)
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
            "corpus": self.corpus,
            "progress": asdict(self.progress),
            **self._parts(),
        }

    def _parts(self) -> Checkpoint:
        """Return the parts of a checkpoint that training changes, without copying them."""
        return {
            "model": dict(self.recipe.state_dict()),
            "ema": self._average.state_dict() if self._average else None,
            "optimizers": {name: x.state_dict() for name, x in self._optimizers.items()},
            "optimized": {n: parameter_names(x, self.recipe) for n, x in self._optimizers.items()},
            "guard": self.guards[MAIN].state_dict(),
            "turn_guards": {t: x.state_dict() for t, x in self.guards.items() if t != MAIN},
        }

    def _put_weights(self, weights: dict[str, Any]) -> None:
        """Unlike `load_state_dict`, pass over a buffer that has since appeared or been resized."""
        for name, tensor in self.recipe.state_dict().items():
            saved = weights.get(name)
            if torch.is_tensor(saved) and saved.shape == tensor.shape:
                tensor.copy_(saved)

    def _counters(self) -> dict[str, Any]:
        names = ("attempted", "applied", "retried", "position", "frames")
        counters = {name: getattr(self.progress, name) for name in names}
        return counters | {"overflows": dict(self.progress.overflows)}

    def _mark_applied(self, counters: dict[str, Any] | None = None) -> None:
        """Note where `rewind` goes back to."""
        counters = counters or self._counters()
        self._at_last_applied = counters, {t: x.state_dict() for t, x in self.guards.items()}
        self.mid_update = False

    def _follow_new_rate(self, stored: float) -> None:
        """A rate that the user gives on a resume takes the place of a rollback's lower one."""
        progress = self.progress
        if progress.applied and progress.sound_rate is None:
            progress.sound_rate = stored
        if stored != self.config.optimizer.lr:
            progress.rate_factor, progress.tries = 1.0, 0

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
            spike_factor=settings.spike_factor,
            growth_interval=settings.growth_interval,
            max_skips_in_a_row=settings.max_skips_in_a_row,
            max_recent_skips=settings.max_recent_skips,
            process_group=group,
        )

    def _load(self, checkpoint: Checkpoint) -> None:
        for name, optimizer in self._optimizers.items():
            stored, names = checkpoint["optimizers"][name], checkpoint["optimized"].get(name)
            load_optimizer(optimizer, self.recipe, stored, names)
        if self._average and checkpoint["ema"]:
            self._average.load_state_dict(checkpoint["ema"])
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


def _copied(data: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), data)


def _joined_terms(turns: dict[str, dict[str, float]]) -> dict[str, float]:
    *earlier, (_, last) = turns.items()
    return last | {f"{turn}_{name}": x for turn, terms in earlier for name, x in terms.items()}


def _joined(results: dict[str, StepResult]) -> StepResult:
    """Return the last turn's result, with the terms, norms and faults of those before it."""
    *_, last = results.values()
    return replace(
        last,
        terms=_joined_terms({turn: result.terms for turn, result in results.items()}),
        grad_norms={
            name: x for result in results.values() for name, x in result.grad_norms.items()
        },
        retried=any(result.retried for result in results.values()),
        diagnosis="\n".join(x.diagnosis for x in results.values() if x.diagnosis) or None,
    )
