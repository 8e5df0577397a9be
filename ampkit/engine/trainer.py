"""The training loop."""

import itertools
import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Literal

import torch

from ampkit.data.batches import NamedBatch, load_batches, training_plan
from ampkit.data.clips import Clips
from ampkit.data.parallel import usable_cores
from ampkit.engine.checkpoint import save_checkpoint
from ampkit.engine.config import RunConfig
from ampkit.engine.folder import RunFolder
from ampkit.engine.interrupts import stop_requests
from ampkit.engine.journal import Journal
from ampkit.engine.state import TrainingState
from ampkit.engine.validation import validate
from ampkit.errors import TrainingDiverged
from ampkit.report.console import Bar

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 300
_GPU_LOADER_WORKERS = 4


class Trainer:
    def __init__(
        self, state: TrainingState, config: RunConfig, train: Clips, valid: Clips, folder: RunFolder
    ) -> None:
        self._state, self._progress, self._config = state, state.progress, config
        self._train, self._valid, self._folder = train, valid, folder
        step = self._progress.attempted
        self._journal = Journal(folder, step + 1 if step else 0)
        self._skipping = False
        self._saved_at = time.monotonic()
        self._started = (step, self._saved_at)
        self._origin = self._saved_at - self._progress.seconds

    def run(self) -> Literal["finished", "interrupted"]:
        """Train up to a limit, or until a signal. Raises `TrainingDiverged`, without saving."""
        with closing(self._journal), stop_requests() as stop, Bar("Training") as bar:
            try:
                batches = self._batches()
                while not (self._at_limit() or stop.is_set()):
                    self._step(batches, bar)
            finally:
                self._journal.write_steps(self._state)
            self._finish()
        return "interrupted" if stop.is_set() else "finished"

    def _finish(self) -> None:
        if not self._skipping:
            self._save()  # First, since a machine that sent SIGTERM will not wait long.
        self._validate(final=True)
        if self._skipping and not math.isfinite(self._progress.valid["loss"]):
            raise TrainingDiverged(
                f"Training diverged: step {self._progress.attempted} was skipped, and the "
                "validation loss is not finite either, so these weights are not saved."
            )
        self._save()

    def _step(self, batches: Iterator[NamedBatch], bar: Bar) -> None:
        limits, rate, start = self._config.train, self._state.learning_rate, time.perf_counter()
        result = self._state.step(list(itertools.islice(batches, limits.accumulate)))
        seconds, step = time.perf_counter() - start, self._progress.attempted
        self._progress.step_seconds += seconds
        self._skipping = not result.applied
        self._journal.add_step(result, seconds, rate)
        bar.update(*self._outlook(), f"step {step}, loss {result.loss:.3f}")
        if step % limits.log_every == 0:
            self._journal.write_steps(self._state)
        if self._at_limit():
            return  # The end of the run validates and saves.
        if step % limits.validate_every == 0:
            self._validate(final=False)
        overdue = time.monotonic() - self._saved_at + seconds > _SECONDS_BETWEEN_SAVES
        # Amid skips the weights may be what is wrong, so the last good checkpoint stays.
        if result.applied and (overdue or step % limits.checkpoint_every == 0):
            self._save()

    def _batches(self) -> Iterator[NamedBatch]:
        data, recipe = self._config.data, self._state.recipe
        device = next(recipe.parameters()).device
        plan = training_plan(
            self._train, data.batch_frames, self._config.seed, self._progress.position
        )
        workers = _default_workers(device) if data.workers is None else data.workers
        return load_batches(self._train, plan, recipe.collate, device, workers)

    def _at_limit(self) -> bool:
        limits = self._config.train
        self._progress.seconds = time.monotonic() - self._origin
        out_of_time = self._progress.seconds >= 60 * (limits.max_minutes or math.inf)
        return out_of_time or self._progress.attempted >= limits.max_steps

    def _outlook(self) -> tuple[float, float]:
        """Return the share of the run that is done, and the seconds to the nearer limit."""
        limits, progress, now = self._config.train, self._progress, time.monotonic()
        pace = (now - self._started[1]) / (progress.attempted - self._started[0])
        by_steps = (limits.max_steps - progress.attempted) * pace
        spent = now - self._origin
        left = max(0.0, min(by_steps, 60 * (limits.max_minutes or math.inf) - spent))
        return spent / (spent + left or 1.0), left

    def _validate(self, *, final: bool) -> None:
        progress, monitor = self._progress, self._config.train.monitor
        step = progress.attempted
        with self._state.for_validation() as recipe:
            progress.valid = validate(recipe, self._valid, self._config)
            if progress.valid_step != step:  # A resume that took no step has logged it before.
                self._journal.write_validation(step, progress.valid)
            progress.valid_step = step
            self._journal.preview(recipe, self._valid, step, final=final)
        value = progress.valid[monitor]
        best = math.isfinite(value) and (progress.best is None or value < progress.best)
        log.info("Step %d: validation %s %.4g%s", step, monitor, value, " (best)" * best)
        if best:
            progress.best, progress.best_step = value, step
            save_checkpoint(self._state.checkpoint(), [self._folder.best])

    def _save(self) -> None:
        keep, folder = self._config.train.keep, self._folder
        numbered = [folder.numbered(self._progress.attempted)] if keep else []
        save_checkpoint(self._state.checkpoint(), [folder.last, *numbered])
        folder.prune(keep)
        self._saved_at = time.monotonic()


def _default_workers(device: torch.device) -> int:
    # On a CPU, the step itself has use for every core.
    return 0 if device.type == "cpu" else min(_GPU_LOADER_WORKERS, usable_cores() - 1)
