"""Scoring a model on held-out clips. It runs in fp32, so that precisions can be compared."""

import logging
import math
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ampkit import outputs
from ampkit.config.sections import RunConfig
from ampkit.data.dataset import Batch, SizedDataset
from ampkit.data.loader import by_budget, load_batches
from ampkit.data.seeds import derive_seed, seed_everything
from ampkit.engine.checkpoint import CheckpointManager, load_checkpoint
from ampkit.engine.metrics import MetricsLogger
from ampkit.engine.recipe import Recipe, load_split, restore
from ampkit.engine.state import TrainingState
from ampkit.engine.turns import joined_terms, turn_loss, with_shared
from ampkit.errors import BadFile, UsageError, some_of
from ampkit.guard.exceptions import (
    follows_from_non_finite,
    is_numerical,
    is_out_of_memory,
    summarise,
)
from ampkit.guard.optimizers import MAIN
from ampkit.guard.snapshot import Snapshot
from ampkit.loss import IdleLoss
from ampkit.precision.cuda import true_fp32

log = logging.getLogger(__name__)

# The largest share of a run's time that previews may take. On a GPU, validations come seconds
# apart, and a preview for each would cost more than the training.
_PREVIEW_SHARE = 0.02


@dataclass(frozen=True)
class Scores:
    """The result of one validation."""

    values: dict[str, float]  # `loss`, each of its terms, and the recipe's own metrics.
    failure: str | None = None  # Why the loss, or the metric that picks best.pt, is not finite.
    left_out: list[str] = field(default_factory=list)  # The clips that fail on their own.
    notice: str | None = None  # The warning about `failure` or `left_out`.


class Validator:
    """Validates a run's averaged weights, writes its previews, and keeps best.pt."""

    def __init__(
        self,
        state: TrainingState,
        clips: SizedDataset,
        checkpoints: CheckpointManager,
        metrics: MetricsLogger,
    ) -> None:
        self._state, self._counters, self._config = state, state.counters, state.config
        self._clips, self._checkpoints, self._metrics = clips, checkpoints, metrics
        self._left_out_of_best: list[str] = []
        self._terms_of_best: set[str] = set()  # The names of best.pt's scores.
        self._next_preview = -math.inf
        self._is_best_scored = False

    def run(self, *, final: bool) -> None:
        state, counters, step = self._state, self._counters, self._counters.attempted
        # Check for collapsed MDN sigmas here too. The check is a hook on `MDNHead.forward`, which
        # the training loss may bypass and a recipe's `metrics` may call.
        monitoring = state.guard.monitoring()
        with (
            true_fp32(next(state.recipe.parameters()).device),
            state.average.in_model(),
            state.as_after(counters.applied),
            monitoring as notices,
        ):
            scores = validate(state.recipe, self._clips, self._config)
            counters.valid, counters.valid_left_out = scores.values, scores.left_out
            # Do not log a step twice, as after a resume that took no step.
            if counters.valid_step != step:
                self._metrics.log_validation(scores.values, scores.notice)
                value, train = scores.values[self._config.train.monitor], self._config.train
                on_schedule = step % train.validate_every == 0 and math.isfinite(value)
                if on_schedule and state.optimizers.follow_validation:
                    counters.scores.append(value)
            counters.valid_step = step
            if final or time.monotonic() >= self._next_preview:
                self._preview(scores.left_out)
        state.notify(notices)
        self._metrics.log_notices()
        self._keep_if_best(scores)

    def recall_best(self) -> None:
        """Take best.pt's stored score until the next validation, so that a start need not wait."""
        counters, best = self._counters, self._checkpoints.found_best
        if best and best["config"]["train"]["monitor"] == self._config.train.monitor:
            counters.best, counters.best_step = best["progress"]["best"], best["steps_attempted"]
        else:
            self.score_best()

    def score_best(self, left_out: Sequence[str] = ()) -> None:
        """Rescore best.pt without the clips `left_out`, so that new scores are comparable."""
        counters, path = self._counters, self._checkpoints.run_dir.best
        counters.best = counters.best_step = None
        self._is_best_scored = True
        if not path.exists():
            return
        best, ids = load_checkpoint(path), self._clips.ids
        clips = self._clips.select([index for index, x in enumerate(ids) if x not in left_out])
        recipe = restore(type(self._state.recipe), self._config, best)
        with true_fp32(next(recipe.parameters()).device):
            scores = validate(recipe, clips, self._config)
        self._left_out_of_best = [*left_out, *scores.left_out]
        self._terms_of_best = set(scores.values)
        value = scores.values[self._config.train.monitor]
        if math.isfinite(value):
            counters.best, counters.best_step = value, best["steps_attempted"]

    def _keep_if_best(self, scores: Scores) -> None:
        counters, monitor = self._counters, self._config.train.monitor
        # Score best.pt again after a resume, which may have changed the clips or the loss.
        if not (self._is_best_scored and set(scores.left_out).issubset(self._left_out_of_best)):
            try:
                self.score_best(scores.left_out)
            except BadFile as error:
                log.warning("%s", error)
        value, step = scores.values[monitor], counters.attempted
        new = scores.values.keys() - self._terms_of_best
        if monitor == "loss" and new and counters.best is not None and math.isfinite(value):
            # Otherwise a GAN's best.pt would stay from before its discriminator started.
            log.info("The loss now has %s, so best.pt is chosen afresh.", some_of(sorted(new)))
            counters.best = None
        best = math.isfinite(value) and (counters.best is None or value < counters.best)
        log.info("Step %d: validation %s %.4g%s", step, monitor, value, " (best)" if best else "")
        if best:
            checkpoint = self._state.checkpoint()
            checkpoint["progress"] |= {"best": value, "best_step": step}
            with self._checkpoints.tolerating_failure():
                self._checkpoints.save_best(checkpoint)
                counters.best, counters.best_step = value, step
                self._left_out_of_best, self._terms_of_best = scores.left_out, set(scores.values)

    def _preview(self, failed: Sequence[str]) -> None:
        """Let the recipe draw and play the longest clip that has not `failed`."""
        recipe, clips, start = self._state.recipe, self._clips, time.monotonic()
        index = max(range(len(clips)), key=lambda i: (clips.ids[i] not in failed, clips.lengths[i]))
        try:
            (batch,) = batches_of(recipe, clips.select([index]), clips.lengths[index])
            # Give the recipe a temporary folder, so that it cannot overwrite the user's files.
            with evaluating(recipe), tempfile.TemporaryDirectory() as scratch:
                try:
                    board, step = self._metrics.board, self._counters.attempted
                    recipe.preview(batch, board, step, Path(scratch))
                finally:
                    self._keep_samples(Path(scratch))
        except Exception as error:  # A failed preview must not end the run.
            log.warning("The preview failed, and training goes on. %r", error)
        self._next_preview = start + (time.monotonic() - start) / _PREVIEW_SHARE

    def _keep_samples(self, scratch: Path) -> None:
        samples = self._checkpoints.run_dir.samples
        for path in filter(Path.is_file, scratch.rglob("*")):
            try:
                outputs.write(samples / path.relative_to(scratch), path.read_bytes())
            except UsageError as error:
                log.warning("%s Training goes on without that sample.", error)


def evaluate(recipe: Recipe, split: str) -> dict[str, float]:
    """Return what `ampkit-eval` prints: the scores, and the number of recordings behind them."""
    clips = load_split(recipe, split)
    scores = validate(recipe, clips, recipe.config)
    scored = (name for name in clips.ids if name not in scores.left_out)
    lost = set(map(recipe.recording_of, scores.left_out)) - set(map(recipe.recording_of, scored))
    return {**scores.values, "clips": len(clips.recordings) - len(lost)}


@contextmanager
def evaluating(recipe: Recipe) -> Iterator[None]:
    """Run the block in eval mode and without gradients."""
    modes = [(module, module.training) for module in recipe.modules()]
    recipe.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        # Restore each module's own mode. `train()` would undo a recipe's `eval()` calls.
        for module, training in modes:
            module.training = training


def batches_of(
    recipe: Recipe, clips: SizedDataset, frames: int, size: int | None = None
) -> Iterator[Batch]:
    """Yield every clip once, on the recipe's device, with little padding."""
    plan, device = _plan(clips, frames, size), next(recipe.parameters()).device
    return (named.batch for named in load_batches(clips, plan, recipe.collate, device))


def validate(recipe: Recipe, clips: SizedDataset, config: RunConfig) -> Scores:
    """Score `clips`, leaving out any that fail numerically. Other errors are raised."""
    scores = _score(recipe, clips, config)
    if not scores.failure:
        return scores
    alone = [_score(recipe, clips.select([index]), config).failure for index in range(len(clips))]
    failed = {name: why for name, why in zip(clips.ids, alone, strict=True) if why}
    if not failed or len(failed) > len(clips) / 2:
        # Give no score: the model is at fault, and the few clips that pass would make it look good.
        count = f"{len(failed)} of the {len(clips)} clips fail on their own"
        notice = f"Validation has no score: {scores.failure}. {count}."
        log.warning("%s", notice)
        return Scores(scores.values, scores.failure, notice=notice)
    listed = some_of([f"{name} ({why})" for name, why in failed.items()])
    notice = f"Left out of the validation score: {listed}. Mend them, or list them in data.exclude."
    log.warning("%s", notice)
    rest = _score(recipe, clips.select([i for i, why in enumerate(alone) if not why]), config)
    return Scores(rest.values, rest.failure, list(failed), notice)


def _score(recipe: Recipe, clips: SizedDataset, config: RunConfig) -> Scores:
    batches, monitor = _Batches(recipe, clips, config), config.train.monitor
    values = dict.fromkeys(["loss", *recipe.metric_names], math.nan)
    before, terms = Snapshot([recipe], next(recipe.parameters()).device), dict[str, float]()

    def score() -> None:
        with evaluating(recipe):
            turns = _mean_terms(recipe, batches)
            terms.update(turns.get(MAIN, {}))
            totals = {turn: {**each, "loss": sum(each.values())} for turn, each in turns.items()}
            values.update(joined_terms(totals))
            values.update(_numbers(recipe.metrics(batches), recipe.metric_names))

    try:
        score()
    except Exception as error:
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        if not (is_numerical(error) or follows_from_non_finite(error, score)):
            raise
        return Scores(dict.fromkeys(values, math.nan), summarise(error))
    finally:
        # Restore the buffers, since a layer may update its statistics even in eval mode.
        before.restore_model()
    watched = (name for name in (*terms, monitor) if name in values)
    bad = next((name for name in watched if not math.isfinite(values[name])), None)
    return Scores(
        {name: values[name] for name in (*terms, *values)}, bad and f"{bad} is {values[bad]}"
    )


def _mean_terms(recipe: Recipe, batches: "_Batches") -> dict[str, dict[str, float]]:
    """Return the mean terms of each turn that does not sit out."""
    sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    frames = Counter[str]()
    for batch in (with_shared(recipe, x) for x in batches):
        for turn in (MAIN, *recipe.turns()):
            # A discriminator's loss may take gradients itself, for a penalty.
            with torch.set_grad_enabled(turn != MAIN):
                loss = turn_loss(recipe, turn, batch)
            count = int(loss.frames)
            frames[turn] += count
            terms = {} if isinstance(loss, IdleLoss) else loss.terms
            for name, term in terms.items():
                # Ignore a batch with no frames, whose mean is NaN.
                sums[turn][name] += float(term.detach()) * count if count else 0.0
    return {
        turn: {name: x / frames[turn] if frames[turn] else math.nan for name, x in terms.items()}
        for turn, terms in sums.items()
    }


@dataclass(frozen=True)
class _Batches:
    """The validation batches. Each pass over them loads the same ones again."""

    recipe: Recipe
    clips: SizedDataset
    config: RunConfig

    def __iter__(self) -> Iterator[Batch]:
        seed_everything(derive_seed(self.config.seed, "validation"))
        data = self.config.data
        return batches_of(self.recipe, self.clips, data.batch_frames, data.batch_size)

    def __len__(self) -> int:
        data = self.config.data
        return sum(1 for _ in _plan(self.clips, data.batch_frames, data.batch_size))


def _plan(clips: SizedDataset, frames: int, size: int | None) -> Iterator[list[int]]:
    return by_budget(sorted(range(len(clips)), key=clips.lengths.__getitem__), clips, frames, size)


def _numbers(metrics: Mapping[str, float], promised: Sequence[str]) -> dict[str, float]:
    try:
        return {name: float(metrics[name]) for name in (*metrics, *promised)}
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The recipe's metrics cannot be read ({summarise(error)}). Return a dict of single "
            "numbers, with every name in metric_names."
        ) from error
