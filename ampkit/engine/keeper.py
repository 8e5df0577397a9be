"""The leading rank's duties between steps: logging, saving and validating."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict

from ampkit import outputs
from ampkit.data.dataset import SizedDataset
from ampkit.engine.checkpoint import load_checkpoint, save_checkpoint, save_last
from ampkit.engine.faults.divergence import WINDOW
from ampkit.engine.metrics import Journal
from ampkit.engine.restoring import restore
from ampkit.engine.run_dir import RunDir
from ampkit.engine.state import TrainingState
from ampkit.engine.validation import validate
from ampkit.errors import BadFile, TrainingDiverged, UsageError
from ampkit.guard.step import StepResult

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 300


class Keeper:
    def __init__(self, state: TrainingState, valid: SizedDataset, folder: RunDir) -> None:
        self._state, self._progress, self._config = state, state.progress, state.config
        self._valid, self._folder = valid, folder
        self._journal = Journal(folder, state)
        self._skipping = self._save_due = self._validation_due = False
        self._saved_at, self._saved_step = time.monotonic(), self._progress.attempted
        self._next_try = 0  # The step before which a save that was put off is not tried again.
        self._left_out_of_best: list[str] = []

    @property
    def is_due(self) -> bool:
        """Whether there is a save or a validation for `attend` to do."""
        return self._validation_due or self._may_save_now

    @property
    def _may_save_now(self) -> bool:
        # Amid skips the weights may be what is wrong, so the last good checkpoint stays.
        return self._save_due and not self._skipping and self._progress.attempted >= self._next_try

    def score_best(self, left_out: list[str]) -> None:
        """Score best.pt afresh, without the clips `left_out`, so that the next score compares."""
        progress, config, path = self._progress, self._config, self._folder.best
        progress.best = progress.best_step = None
        if not path.exists():
            return
        best = load_checkpoint(path)
        # So that ampkit-eval follows a corpus that has moved.
        data = asdict(config.data)
        if best["config"]["data"] != data:
            best["config"]["data"] = data
            save_checkpoint(best, path)
        clips = self._valid.select([i for i, x in enumerate(self._valid.ids) if x not in left_out])
        scores = validate(restore(type(self._state.recipe), config, best), clips, config)
        self._left_out_of_best = [*left_out, *scores.left_out]
        if math.isfinite(value := scores.values[config.train.monitor]):
            progress.best, progress.best_step = value, best["steps_attempted"]

    def after_step(self, result: StepResult, seconds: float, rate: float) -> None:
        limits, step = self._config.train, self._progress.attempted
        self._skipping = not result.applied
        self._journal.add_step(result, seconds, rate)
        self._journal.write_faults(self._state, result)
        if step % limits.log_every == 0:
            self._journal.write_steps(self._state)
        overdue = time.monotonic() - self._saved_at + seconds > _SECONDS_BETWEEN_SAVES
        self._save_due |= overdue or step % limits.checkpoint_every == 0
        self._validation_due = step % limits.validate_every == 0

    def after_rollback(self) -> None:
        """Save at once, so that a resume has the lower rate too."""
        self._journal.write_faults(self._state, None)
        self._skipping, self._save_due, self._next_try = False, True, 0

    def attend(self, *, sound: bool) -> None:
        """Do what is due. Weights that are not `sound` are neither saved nor scored."""
        validating, self._validation_due = self._validation_due, False
        if not sound:
            self._next_try = self._progress.attempted + WINDOW
            return
        if self._may_save_now:
            self._try(self.save)
        elif not self._skipping:
            self._try(self._save_last)  # A validation may be slow, hang, or be killed.
        if validating:
            self._validate(final=False)

    def finish(self) -> None:
        self._journal.write_steps(self._state)
        self._journal.write_faults(self._state, None)
        if not self._skipping:
            self._try(self.save)  # First, since a machine that sent SIGTERM will not wait long.
        self._validate(final=True)
        if self._skipping and not math.isfinite(self._progress.valid["loss"]):
            raise TrainingDiverged(
                f"Training diverged: step {self._progress.attempted} was skipped, and the "
                "validation loss is not finite either, so these weights are not saved."
            )
        self.save()

    def save(self) -> None:
        """Write last.pt and its numbered copy, and prune the older copies."""
        keep, folder = self._config.train.keep, self._folder
        self._saved_at, self._save_due = time.monotonic(), False
        raw = self._save_last()
        copy = folder.numbered(self._progress.attempted)
        folder.prune(keep if copy.exists() else max(keep - 1, 0))  # First, to make room.
        try:
            if keep:
                outputs.write(copy, raw)
        except UsageError as error:
            log.warning("%s last.pt is saved.", error)

    def what_is_kept(self) -> str:
        return f"The checkpoint of step {self._saved_step} is whole, and a resume starts there."

    def log_last_steps(self) -> None:
        self._journal.write_steps(self._state)

    def close(self) -> None:
        self._journal.write_faults(self._state, None)
        self._journal.close()

    def _validate(self, *, final: bool) -> None:
        progress, monitor = self._progress, self._config.train.monitor
        step = progress.attempted
        with self._state.for_validation() as recipe:
            scores = validate(recipe, self._valid, self._config)
            progress.valid, progress.valid_left_out = scores.values, scores.left_out
            if progress.valid_step != step:  # A resume that took no step has logged it before.
                self._journal.write_validation(step, scores)
            progress.valid_step = step
            self._journal.preview(recipe, self._valid, scores.left_out, step, final=final)
        self._journal.write_faults(self._state, None)
        if not set(scores.left_out).issubset(self._left_out_of_best):
            try:
                self.score_best(scores.left_out)
            except BadFile as error:
                log.warning("%s", error)
        value = progress.valid[monitor]
        best = math.isfinite(value) and (progress.best is None or value < progress.best)
        log.info("Step %d: validation %s %.4g%s", step, monitor, value, " (best)" if best else "")
        if best:
            before = progress.best, progress.best_step
            progress.best, progress.best_step = value, step
            if self._try(lambda: save_checkpoint(self._state.checkpoint(), self._folder.best)):
                self._left_out_of_best = scores.left_out
            else:
                progress.best, progress.best_step = before

    def _try(self, save: Callable[[], object]) -> bool:
        """A full disk may be cleared before the next try, so it does not end the run."""
        try:
            save()
        except UsageError as error:
            message = "%s Training goes on; the last checkpoint is that of step %d."
            log.warning(message, error, self._saved_step)
            return False
        return True

    def _save_last(self) -> memoryview:
        raw = save_last(self._state.checkpoint(), self._folder)
        self._saved_step = self._progress.attempted
        return raw
