"""The training loop, which every rank runs."""

import logging
import math
import time
from dataclasses import replace
from functools import partial

from ampkit.data.loader import derive_seed
from ampkit.engine.distributed import Ranks
from ampkit.engine.faults.handler import Examiner
from ampkit.engine.faults.remedies import out_of_memory_cure
from ampkit.engine.faults.rollback import Rollback
from ampkit.engine.interrupts import StopRequest, stop_requests
from ampkit.engine.keeper import Keeper
from ampkit.engine.loader import TrainLoader
from ampkit.engine.state import TrainingState, Work
from ampkit.errors import TrainingDiverged
from ampkit.guard.exceptions import is_out_of_memory, summarise
from ampkit.guard.step import UNDONE, StepResult
from ampkit.report.console import Bar

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        state: TrainingState,
        feed: TrainLoader,
        examiner: Examiner,
        ranks: Ranks,
        keeper: Keeper | None,
    ) -> None:
        """Only the leading rank has a `keeper`."""
        self._state, self._progress, self._limits = state, state.progress, state.config.train
        self._feed, self._examiner, self._ranks, self._keeper = feed, examiner, ranks, keeper
        self._rollback = Rollback(state, feed, ranks)
        self._first_applied = self._progress.applied
        self._started = (self._progress.attempted, time.monotonic())
        self._origin = self._started[1] - self._progress.seconds

    def run(self) -> str | None:
        """Train up to a limit, or until a signal, whose name is returned.

        On any error but `TrainingDiverged`, the last applied step is saved before it is raised.
        """
        with stop_requests() as stop, Bar("Training") as bar:
            try:
                signal = self._loop(stop, bar)
                if self._rollback.finish():
                    self._after_rollback()
                if self._keeper:
                    self._keeper.finish()
            except BaseException as error:
                if self._keeper:
                    self._keeper.log_last_steps()
                if not isinstance(error, TrainingDiverged):
                    error.add_note(self.save_last_applied())
                raise
            finally:
                self._progress.seconds = time.monotonic() - self._origin
                self._feed.close()
        return signal or stop.signal

    @property
    def has_trained(self) -> bool:
        """Whether a step has been applied since this process started."""
        return self._progress.applied > self._first_applied

    def save_last_applied(self) -> str:
        """Save what can be saved of a run that has failed, with no other rank. Say what is kept."""
        if not self._keeper:
            return "Rank 0 saves the run."
        try:
            if self.has_trained and not self._state.mid_update:
                self._rollback.salvage()
                self._state.rewind()
                self._keeper.save()
        except Exception as error:  # It must not hide the error that ended the run.
            log.warning("The last step could not be saved: %s", summarise(error))
        return self._keeper.what_is_kept()

    def _loop(self, stop: StopRequest, bar: Bar) -> str | None:
        while True:
            # A signal may reach any one rank. The clock and the schedule of saves are the leader's.
            due = bool(self._keeper and self._keeper.is_due)
            votes = self._ranks.gather((stop.signal, self._at_limit(), due))
            signal = next((name for name, _, _ in votes if name), None)
            _, at_limit, due = votes[0]
            if signal or at_limit:
                return signal
            if not due:
                self._step(bar)
                continue
            sound = self._rollback.is_sound()
            if self._keeper:
                self._keeper.attend(sound=sound)

    def _step(self, bar: Bar) -> None:
        progress, rate, start = self._progress, self._state.learning_rate, time.perf_counter()
        batches, progress.position = self._feed.draw(progress.position, progress.quarantined)
        progress.load_seconds += time.perf_counter() - start
        for batch in batches:
            real, padded = self._feed.clips.frames(batch.indices)
            progress.batched_frames += padded
            progress.padding_frames += padded - real
        try:
            result = self._state.step(batches, self._ranks.rank * len(batches), self._attempt)
        except TrainingDiverged as error:
            self._rollback.after_skips(batches, error)
            self._after_rollback()
            return
        if result.applied:
            self._examiner.acquit(name for batch in batches for name in batch.ids)
        seconds = time.perf_counter() - start
        progress.step_seconds += seconds
        if self._keeper:
            bar.update(*self._outlook(), f"step {progress.attempted}, loss {result.loss:.3f}")
            self._keeper.after_step(result, seconds, rate)
        if self._rollback.after_step(batches, result):
            self._after_rollback()

    def _after_rollback(self) -> None:
        self._examiner.cure = None  # It was found with weights that are gone.
        if self._keeper:
            self._keeper.after_rollback()

    def _attempt(self, work: Work) -> StepResult:
        """Take a turn, in ever smaller pieces while memory runs out."""
        while True:
            self._state.guards[work.turn]._observer = partial(self._examiner.observe, work)
            try:
                return self._state.attempt(work)
            except (RuntimeError, MemoryError) as error:
                divisible = any(len(batch.indices) > 1 for batch in work.batches)
                undone = UNDONE in getattr(error, "__notes__", ())  # Not if the update had begun.
                if not (is_out_of_memory(error) and undone and divisible and self._ranks.size == 1):
                    raise
            # Outside the handler, whose traceback holds on to the failed pass's tensors.
            log.warning(
                "A step ran out of memory, so its batch is split. That costs time, which %s saves.",
                out_of_memory_cure(self._state.config),
            )
            halves = [half for batch in work.batches for half in self._feed.halve(batch)]
            seeds = [derive_seed(work.seeds[0], index) for index in range(len(halves))]
            work = replace(work, batches=halves, seeds=seeds)

    def _at_limit(self) -> bool:
        self._progress.seconds = time.monotonic() - self._origin
        out_of_time = self._progress.seconds >= 60 * (self._limits.max_minutes or math.inf)
        return out_of_time or self._progress.attempted >= self._limits.max_steps

    def _outlook(self) -> tuple[float, float]:
        """Return the share of the run that is done, and the seconds to the nearer limit."""
        limits, progress, now = self._limits, self._progress, time.monotonic()
        pace = (now - self._started[1]) / (progress.attempted - self._started[0])
        by_steps = (limits.max_steps - progress.attempted) * pace
        spent = now - self._origin
        left = max(0.0, min(by_steps, 60 * (limits.max_minutes or math.inf) - spent))
        return spent / (spent + left or 1.0), left
