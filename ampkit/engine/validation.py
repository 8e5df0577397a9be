"""Scoring a model on held-out clips. It runs in fp32, so that precisions can be compared."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ampkit.config.sections import RunConfig
from ampkit.data.dataset import Batch, SizedDataset
from ampkit.data.loader import by_budget, derive_seed, load_batches
from ampkit.engine.recipe import Recipe, checked
from ampkit.errors import UsageError, some_of
from ampkit.guard.exceptions import is_numerical, summarise
from ampkit.guard.snapshot import Snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    values: dict[str, float]  # `loss`, each of its terms, and the recipe's own metrics.
    failure: str | None = None  # Why the loss, or the metric that picks best.pt, is not finite.
    left_out: list[str] = field(default_factory=list)  # The clips that fail on their own.
    notice: str | None = None  # What the user is told of either.


@contextmanager
def evaluating(recipe: Recipe) -> Iterator[None]:
    modes = [(module, module.training) for module in recipe.modules()]
    recipe.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # train() would also wake layers that a recipe froze.
            module.training = training


def batches_of(recipe: Recipe, clips: SizedDataset, frames: int) -> Iterator[Batch]:
    """Yield every clip once, on the recipe's device, with little padding."""
    plan, device = _plan(clips, frames), next(recipe.parameters()).device
    return (named.batch for named in load_batches(clips, plan, recipe.collate, device))


def validate(recipe: Recipe, clips: SizedDataset, config: RunConfig) -> Scores:
    """Score `clips`. One whose numbers fail is named and left out, and a bug is raised."""
    scores = _score(recipe, clips, config)
    if not scores.failure:
        return scores
    alone = [_score(recipe, clips.select([index]), config).failure for index in range(len(clips))]
    failed = {name: why for name, why in zip(clips.ids, alone, strict=True) if why}
    if not failed or len(failed) > len(clips) / 2:
        # The model is at fault, and the few clips that pass would make it look sound.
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
    before = Snapshot([recipe], next(recipe.parameters()).device)
    try:
        with evaluating(recipe):
            terms = _mean_terms(recipe, batches)
            values = {**terms, **values, "loss": sum(terms.values())}
            values |= _numbers(recipe.metrics(batches), recipe.metric_names)
    except Exception as error:
        if isinstance(error, UsageError) or not is_numerical(error):
            raise
        return Scores(values, summarise(error))
    finally:
        before.restore_model()  # A layer may update its statistics even in eval mode.
    watched = (name for name in (*terms, monitor) if name in values)
    bad = next((name for name in watched if not math.isfinite(values[name])), None)
    return Scores(values, bad and f"{bad} is {values[bad]}")


def _mean_terms(recipe: Recipe, batches: "_Batches") -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    frames = 0
    for loss in map(checked, map(recipe.loss, batches)):
        count = int(loss.frames)
        frames += count
        for name, term in loss.terms.items():
            sums[name] += float(term) * count if count else 0.0  # A mean over nothing is NaN.
    return {name: total / frames if frames else math.nan for name, total in sums.items()}


@dataclass(frozen=True)
class _Batches:
    """They are loaded afresh, and alike, each time that they are gone through."""

    recipe: Recipe
    clips: SizedDataset
    config: RunConfig

    def __iter__(self) -> Iterator[Batch]:
        torch.manual_seed(derive_seed(self.config.seed, "validation"))
        return batches_of(self.recipe, self.clips, self.config.data.batch_frames)

    def __len__(self) -> int:
        return sum(1 for _ in _plan(self.clips, self.config.data.batch_frames))


def _plan(clips: SizedDataset, frames: int) -> Iterator[list[int]]:
    return by_budget(sorted(range(len(clips)), key=clips.lengths.__getitem__), clips, frames)


def _numbers(metrics: Mapping[str, float], promised: Sequence[str]) -> dict[str, float]:
    try:
        return {name: float(metrics[name]) for name in (*metrics, *promised)}
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The recipe's metrics cannot be read ({summarise(error)}). Return a dict of single "
            "numbers, with every name in metric_names."
        ) from error
