"""Scoring a model on held-out clips. It runs in fp32, so that precisions can be compared."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ampkit.data.batches import by_budget, derive_seed, load_batches
from ampkit.data.clips import Batch, Clips
from ampkit.engine.config import RunConfig
from ampkit.engine.recipe import Recipe, checked
from ampkit.errors import UsageError
from ampkit.guard.exceptions import summarise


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


def batches_of(recipe: Recipe, clips: Clips, frames: int) -> Iterator[Batch]:
    """Yield every clip once, on the recipe's device, with little padding."""
    plan, device = _plan(clips, frames), next(recipe.parameters()).device
    return (named.batch for named in load_batches(clips, plan, recipe.collate, device))


def validate(recipe: Recipe, clips: Clips, config: RunConfig) -> dict[str, float]:
    """Return `loss`, each of its terms, and the recipe's own metrics."""

    batches = _Batches(recipe, clips, config)
    sums: dict[str, float] = defaultdict(float)
    frames = 0
    with evaluating(recipe):
        for loss in map(checked, map(recipe.loss, batches)):
            frames += int(loss.frames)
            for name, term in loss.terms.items():
                sums[name] += float(term) * int(loss.frames)
        terms = {name: total / frames for name, total in sums.items()}
        metrics = _numbers(recipe.metrics(batches), recipe.metric_names)
    return {**terms, "loss": sum(terms.values()), **metrics}


@dataclass(frozen=True)
class _Batches:
    """They are loaded afresh, and alike, each time that they are gone through."""

    recipe: Recipe
    clips: Clips
    config: RunConfig

    def __iter__(self) -> Iterator[Batch]:
        torch.manual_seed(derive_seed(self.config.seed, "validation"))
        return batches_of(self.recipe, self.clips, self.config.data.batch_frames)

    def __len__(self) -> int:
        return sum(1 for _ in _plan(self.clips, self.config.data.batch_frames))


def _plan(clips: Clips, frames: int) -> Iterator[list[int]]:
    return by_budget(sorted(range(len(clips)), key=clips.lengths.__getitem__), clips, frames)


def _numbers(metrics: Mapping[str, float], promised: Sequence[str]) -> dict[str, float]:
    try:
        return {name: float(metrics[name]) for name in (*metrics, *promised)}
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The recipe's metrics cannot be read ({summarise(error)}). Return a dict of single "
            "numbers, with every name in metric_names."
        ) from error
