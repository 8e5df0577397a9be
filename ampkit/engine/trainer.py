"""The training loop, which every rank runs, and the step that it repeats."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ampkit.data.loader import NamedBatch
from ampkit.data.seeds import derive_seed
from ampkit.engine.checkpoint import CheckpointManager
from ampkit.engine.distributed import Ranks
from ampkit.engine.faults.divergence import WINDOW
from ampkit.engine.faults.handler import FaultHandler
from ampkit.engine.faults.remedies import smaller_batches
from ampkit.engine.faults.rollback import Rollback
from ampkit.engine.loader import TrainLoader
from ampkit.engine.metrics import MetricsLogger
from ampkit.engine.signals import StopRequest, stop_requests
from ampkit.engine.state import TrainingState
from ampkit.engine.turns import MicroBatches, joined_terms
from ampkit.engine.validation import Validator
from ampkit.errors import TrainingDiverged, UsageError
from ampkit.guard.exceptions import is_out_of_memory, summarise
from ampkit.guard.faults.policy import OnFault
from ampkit.guard.optimizers import MAIN
from ampkit.guard.step import UNDONE
from ampkit.guard.verdict import StepResult
from ampkit.precision.execution import compiled_path, plain_path
from ampkit.report.console import Bar

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 300


@dataclass(frozen=True)
class Reporting:
    """The parts that only rank 0 has, since they write to the run's folder."""

    checkpoints: CheckpointManager
    validator: Validator
    metrics: MetricsLogger


class Trainer:
    """Takes steps until a limit or a signal, and saves and validates between them."""

    def __init__(
        self,
        state: TrainingState,
        loader: TrainLoader,
        faults: FaultHandler,
        ranks: Ranks,
        reporting: Reporting | None,
    ) -> None:
        self._state, self._counters, self._limits = state, state.counters, state.config.train
        self._loader, self._faults, self._ranks, self._reporting = loader, faults, ranks, reporting
        self._rollback = Rollback(state, loader, ranks)
        self._first_attempted = state.counters.attempted
        self._first_applied = state.counters.applied
        self._started_at = self._saved_at = time.monotonic()
        self._earlier_seconds = state.counters.seconds
        self._skipping = self._save_wanted = False
        # A run that was killed during a validation was saved just before it.
        step = self._counters.attempted
        is_missed = step > 0 and self._counters.valid_step != step
        self._validation_due = is_missed and step % self._limits.validate_every == 0
        self._no_save_before = 0  # Saves are postponed until this step.

    @property
    def has_trained(self) -> bool:
        """Whether a step has been applied since this process started."""
        return self._counters.applied > self._first_applied

    def train(self) -> str | None:
        """Train up to a limit, or until a signal, whose name is returned.

        On any error but `TrainingDiverged`, the last applied step is saved before it is raised.
        """
        with stop_requests() as stop, Bar("Training") as bar:
            try:
                signal = self._loop(stop, bar)
                self._finish()
            except BaseException as error:
                # When one rank fails, torchrun sends SIGTERM to the others at any moment.
                stop.is_exiting = self._ranks.size > 1
                if self._reporting:
                    self._reporting.metrics.flush()
                if not isinstance(error, TrainingDiverged):
                    error.add_note(self.save_last_applied())
                raise
            finally:
                self._update_clock()
                self._loader.close()
        return signal or stop.signal

    def save_last_applied(self) -> str:
        """Save a run that has failed, without any other rank's help. Say what is kept."""
        if not self._reporting:
            return "Rank 0 saves the run."
        checkpoints = self._reporting.checkpoints
        try:
            if self.has_trained and not self._state.optimizers.mid_update:
                self._rollback.after_error()
                self._state.rewind()
                checkpoints.save(self._state.checkpoint(), self._limits.keep)
        except Exception as error:  # A failed save must not hide the error that ended the run.
            log.warning("The last step could not be saved: %s", summarise(error))
        return (
            f"The checkpoint of step {checkpoints.saved_step} is whole, and a resume starts there."
        )

    def _loop(self, stop: StopRequest, bar: Bar) -> str | None:
        while True:
            # Agree across ranks: any one may get a signal, and rank 0's clock decides limits and
            # saves.
            due = self._validation_due or self._save_due
            votes = self._ranks.gather((stop.signal, self._at_limit(), due))
            signal = next((name for name, _, _ in votes if name), None)
            _, at_limit, due = votes[0]
            if signal or at_limit:
                return signal
            if due:
                self._save_and_validate()
            else:
                self._step(bar)

    def _step(self, bar: Bar) -> None:
        counters, rates, start = self._counters, self._state.optimizers.rates, time.perf_counter()
        batches = self._loader.next_step(counters)
        counters.load_seconds += time.perf_counter() - start
        try:
            first = self._ranks.rank * len(batches)
            result = train_step(self._state, batches, self._take_turn, first)
        except TrainingDiverged as error:
            self._rollback.after_too_many_skips(batches, error)
            self._after_rollback()
            return
        if result.applied:
            self._faults.record_success([name for batch in batches for name in batch.ids])
        seconds = time.perf_counter() - start
        counters.step_seconds += seconds

        step, self._skipping = counters.attempted, not result.applied
        overdue = time.monotonic() - self._saved_at + seconds > _SECONDS_BETWEEN_SAVES
        self._save_wanted |= overdue or step % self._limits.checkpoint_every == 0
        self._validation_due = step % self._limits.validate_every == 0
        if self._reporting:
            bar.update(*self._time_left(), f"step {step}, loss {result.loss:.3f}")
            self._reporting.metrics.log_step(result, seconds, rates)
        if self._rollback.after_step(batches, result):
            self._after_rollback()

    def _take_turn(self, micro_batches: MicroBatches) -> StepResult:
        """Take a turn, and split its batches for as long as memory runs out."""
        while True:
            try:
                on_fault = partial(self._faults.on_fault, micro_batches)
                return take_turn(self._state, micro_batches, on_fault)
            except (RuntimeError, MemoryError) as error:
                # A step is not undone, and cannot be repeated, once the optimizer update has begun.
                undone = UNDONE in getattr(error, "__notes__", ())
                can_split = micro_batches.divisible and self._ranks.size == 1
                if not (is_out_of_memory(error) and undone and can_split):
                    raise
            # Split the batch outside the except block, whose traceback keeps the failed pass's
            # tensors alive.
            log.warning(
                "A step ran out of memory, so its batch is split. That costs time, which %s saves.",
                smaller_batches(self._state.config),
            )
            micro_batches = self._loader.halve(micro_batches)

    def _after_rollback(self) -> None:
        """Save at once, so that a resume has the lower rate too."""
        # Drop the suggested override, which was found with the discarded weights.
        self._faults.suggested_override = None
        self._skipping, self._save_wanted, self._no_save_before = False, True, 0
        if self._reporting:
            self._reporting.metrics.log_notices()

    @property
    def _save_due(self) -> bool:
        # While steps are being skipped, the weights may be the cause, so a save waits.
        waiting = self._skipping or self._counters.attempted < self._no_save_before
        return self._save_wanted and not waiting

    def _save_and_validate(self) -> None:
        saving, validating, self._validation_due = self._save_due, self._validation_due, False
        if not self._rollback.is_good():  # Blown-up weights are neither saved nor scored.
            self._no_save_before = self._counters.attempted + WINDOW
            return
        if saving:
            self._saved_at, self._save_wanted = time.monotonic(), False
        # Save before a validation too, since it may be slow, hang or be killed.
        if self._reporting and not self._skipping:
            self._try_to_save(self._reporting, numbered=saving)
        if self._reporting and validating:
            self._reporting.validator.run(final=False)
        if validating and self._state.optimizers.follow_validation:
            self._counters.scores = self._ranks.broadcast(self._counters.scores)
            self._state.set_schedules()

    def _finish(self) -> None:
        if self._rollback.at_end():
            self._after_rollback()
        if not self._reporting:
            return
        self._reporting.metrics.flush()
        if not self._skipping:  # Save before validating, since a kill may soon follow SIGTERM.
            self._try_to_save(self._reporting, numbered=True)
        self._reporting.validator.run(final=True)
        if self._skipping and not math.isfinite(self._counters.valid["loss"]):
            raise TrainingDiverged(
                f"Training diverged: step {self._counters.attempted} was skipped, and the "
                "validation loss is not finite either, so these weights are not saved."
            )
        self._reporting.checkpoints.save(self._state.checkpoint(), self._limits.keep)

    def _try_to_save(self, reporting: Reporting, *, numbered: bool) -> None:
        with reporting.checkpoints.tolerating_failure():
            keep = self._limits.keep if numbered else None
            reporting.checkpoints.save(self._state.checkpoint(), keep)

    def _update_clock(self) -> float:
        self._counters.seconds = self._earlier_seconds + time.monotonic() - self._started_at
        return self._counters.seconds

    def _at_limit(self) -> bool:
        out_of_time = self._update_clock() >= 60 * (self._limits.max_minutes or math.inf)
        out_of_steps = self._counters.attempted >= self._limits.max_steps
        return out_of_time or out_of_steps or self._state.is_out_of_patience

    def _time_left(self) -> tuple[float, float]:
        """Return the share of the run that is done, and the seconds to the nearer limit."""
        limits, step, spent = self._limits, self._counters.attempted, self._update_clock()
        pace = (spent - self._earlier_seconds) / (step - self._first_attempted)
        by_steps, by_time = (limits.max_steps - step) * pace, 60 * (limits.max_minutes or math.inf)
        left = max(0.0, min(by_steps, by_time - spent))
        return spent / (spent + left or 1.0), left


def train_step(
    state: TrainingState,
    batches: Sequence[NamedBatch],
    run_turn: Callable[[MicroBatches], StepResult],
    first_index: int = 0,
) -> StepResult:
    """Take one step: each turn in order until one is skipped, and then the average and schedules.

    The result is `idle` if the last turn has had no part in the step.
    `first_index` is the place of this rank's first micro-batch among those of all ranks.
    """
    counters, results = state.counters, {}
    indices = range(first_index, first_index + len(batches))
    seeds = [derive_seed(state.config.seed, counters.attempted, index) for index in indices]
    counters.attempted += 1
    unknown = state.recipe.turns().keys() - state.guards.keys()
    if unknown:
        raise UsageError(
            f"The recipe's turn {min(unknown)} has appeared in mid-run. Have `turns` give it from "
            "the start, and its loss return None until it begins."
        )
    step = MicroBatches(state.recipe, MAIN, batches, seeds)
    for turn in state.guards:
        result = run_turn(replace(step, turn=turn))
        if result.idle:
            continue
        results[turn] = result
        state.notices += result.notices
        for name in result.overflowed:
            counters.overflows[name] += 1
        if not result.applied:
            break
        # After the last turn, `mid_update` stays set until the counters and the weight average
        # have advanced too.
        if turn != state.last_turn:
            state.optimizers.mid_update = False
    if not results:
        raise UsageError(
            f"In step {counters.attempted}, every objective sits out, so "
            "nothing can be learned. Return a Loss for at least one."
        )
    result = replace(_joined(results), idle=state.last_turn not in results)
    counters.retried += result.retried
    counters.frames += result.frames
    if result.applied:
        counters.applied += 1
        state.average.update(counters.applied)
        state.mark_resume_point()
        state.set_schedules()
    return result


def take_turn(
    state: TrainingState, micro_batches: MicroBatches, on_fault: OnFault | None = None
) -> StepResult:
    """Run one turn's forward pass, backward pass and update, under its guard."""
    config, guard = state.config, state.guards[micro_batches.turn]
    guard.on_fault = on_fault
    with (
        plain_path(config.debug.plain_path),
        compiled_path(config.train.compile),
        torch.autograd.set_detect_anomaly(config.debug.detect_anomaly),
    ):
        closures, number = micro_batches.closures(), state.counters.attempted
        micro_batches.seed_ahead()
        return guard.step(closures, ids=micro_batches.ids, number=number)


def _joined(results: dict[str, StepResult]) -> StepResult:
    """Return the last turn's result, with the terms, norms and faults of those before it."""
    turns = list(results.values())
    return replace(
        turns[-1],
        terms=joined_terms({turn: result.terms for turn, result in results.items()}),
        grad_norms={name: x for result in turns for name, x in result.grad_norms.items()},
        retried=any(result.retried for result in turns),
        diagnosis="\n".join(result.diagnosis for result in turns if result.diagnosis) or None,
    )
