"""The leading rank's duties between steps: logging, validating and saving."""

import logging
import math
import time
from pathlib import Path

from ampkit.data.clips import Clips
from ampkit.engine.checkpoint import save_checkpoint
from ampkit.engine.folder import RunFolder
from ampkit.engine.journal import Journal
from ampkit.engine.state import TrainingState
from ampkit.engine.validation import validate
from ampkit.errors import TrainingDiverged, UsageError
from ampkit.files import write_bytes
from ampkit.guard.step import StepResult

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 300


class Keeper:
    def __init__(self, state: TrainingState, valid: Clips, folder: RunFolder) -> None:
        self._state, self._progress, self._config = state, state.progress, state.config
        self._valid, self._folder = valid, folder
        step = self._progress.attempted
        self._journal = Journal(folder, state)
        self._skipping = False
        self._saved_at, self.saved_step = time.monotonic(), step

    def after_step(self, result: StepResult, seconds: float, rate: float, *, last: bool) -> None:
        limits, step = self._config.train, self._progress.attempted
        self._skipping = not result.applied
        self._journal.add_step(result, seconds, rate)
        self._journal.write_faults(self._state, result)
        if step % limits.log_every == 0:
            self._journal.write_steps(self._state)
        if last:
            return  # `finish` validates and saves.
        if step % limits.validate_every == 0:
            self._validate(final=False)
        overdue = time.monotonic() - self._saved_at + seconds > _SECONDS_BETWEEN_SAVES
        # Amid skips the weights may be what is wrong, so the last good checkpoint stays.
        if result.applied and (overdue or step % limits.checkpoint_every == 0):
            self._try_to_save()

    def finish(self) -> None:
        self._journal.write_steps(self._state)
        if not self._skipping:
            self._try_to_save()  # First, since a machine that sent SIGTERM will not wait long.
        self._validate(final=True)
        if self._skipping and not math.isfinite(self._progress.valid["loss"]):
            raise TrainingDiverged(
                f"Training diverged: step {self._progress.attempted} was skipped, and the "
                "validation loss is not finite either, so these weights are not saved."
            )
        try:
            self._save()
        except UsageError as error:
            kept = f"The checkpoint of step {self.saved_step} is whole, and a resume starts there."
            raise UsageError(f"{error} {kept}") from error

    def close(self) -> None:
        self._journal.write_steps(self._state)
        self._journal.close()

    def _validate(self, *, final: bool) -> None:
        progress, monitor = self._progress, self._config.train.monitor
        step = progress.attempted
        with self._state.for_validation() as recipe:
            progress.valid = validate(recipe, self._valid, self._config)
            if progress.valid_step != step:  # A resume that took no step has logged it before.
                self._journal.write_validation(step, progress.valid)
            progress.valid_step = step
            self._journal.preview(recipe, self._valid, step, final=final)
        self._journal.write_faults(self._state, None)
        value = progress.valid[monitor]
        best = math.isfinite(value) and (progress.best is None or value < progress.best)
        log.info("Step %d: validation %s %.4g%s", step, monitor, value, " (best)" * best)
        if best:
            before = progress.best, progress.best_step
            progress.best, progress.best_step = value, step
            if not self._try_to_save(self._folder.best):
                progress.best, progress.best_step = before

    def _try_to_save(self, path: Path | None = None) -> bool:
        """A full disk may be cleared before the next try, so it does not end the run."""
        try:
            if path:
                save_checkpoint(self._state.checkpoint(), path)
            else:
                self._save()
        except UsageError as error:
            message = "%s Training goes on; the last checkpoint is that of step %d."
            log.warning(message, error, self.saved_step)
            return False
        return True

    def _save(self) -> None:
        keep, folder, step = self._config.train.keep, self._folder, self._progress.attempted
        self._saved_at = time.monotonic()
        raw = save_checkpoint(self._state.checkpoint(), folder.last)
        self.saved_step = step
        copy = folder.numbered(step)
        folder.prune(keep if copy.exists() else max(keep - 1, 0))  # First, to make room.
        try:
            if keep:
                write_bytes(copy, raw)
        except UsageError as error:
            log.warning("%s last.pt is saved.", error)
