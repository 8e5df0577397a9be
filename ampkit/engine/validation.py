"""Scoring a model on held-out clips. It runs in fp32, so that precisions can be compared."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ampkit.data.batches import by_budget, derive_seed, load_batches
from ampkit.data.clips import Batch, Clips
from ampkit.engine.config import RunConfig
from ampkit.engine.recipe import Recipe, checked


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
    plan = by_budget(sorted(range(len(clips)), key=clips.lengths.__getitem__), clips, frames)
    device = next(recipe.parameters()).device
    return (named.batch for named in load_batches(clips, plan, recipe.collate, device))


def validate(recipe: Recipe, clips: Clips, config: RunConfig) -> dict[str, float]:
    """Return `loss`, each of its terms, and the recipe's own metrics."""

    def batches() -> Iterator[Batch]:
        torch.manual_seed(derive_seed(config.seed, "validation"))
        return batches_of(recipe, clips, config.data.batch_frames)

    sums: dict[str, float] = defaultdict(float)
    frames = 0
    with evaluating(recipe):
        for loss in map(checked, map(recipe.loss, batches())):
            frames += int(loss.frames)
            for name, term in loss.terms.items():
                sums[name] += float(term) * int(loss.frames)
        terms = {name: total / frames for name, total in sums.items()}
        metrics = {name: float(value) for name, value in recipe.metrics(batches()).items()}
    return {**terms, "loss": sum(terms.values()), **metrics}
