"""Rebuilding a trained model from a checkpoint, and scoring it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ampkit.config.sections import RunConfig
from ampkit.data.dataset import SizedDataset
from ampkit.data.loader import derive_seed
from ampkit.engine.checkpoint import Checkpoint
from ampkit.engine.optim import put_average
from ampkit.engine.recipe import Recipe
from ampkit.engine.validation import validate
from ampkit.errors import BadFile, UsageError, suggest
from ampkit.guard.exceptions import summarise
from ampkit.numerics import fp32_island
from ampkit.precision.hardware import allow_tf32, choose_device


def restore(kind: type[Recipe], config: RunConfig, checkpoint: Checkpoint) -> Recipe:
    """Return the model with the weights that users get: averaged, if the run kept an average."""
    device = choose_device(config.device)
    allow_tf32(device, config.train.tf32)
    recipe = rebuild(kind, config, checkpoint)
    if checkpoint["ema"]:
        # By parameter: in a state dict, a tied weight's second name would undo its first.
        with fitting(kind):
            put_average(recipe, checkpoint["ema"])
    recipe.set_step(last_step(checkpoint["progress"]["applied"]))
    return recipe.to(device)


def rebuild(kind: type[Recipe], config: RunConfig, stored: Mapping[str, Any]) -> Recipe:
    """Return the model of a checkpoint or an incident, on the CPU."""
    with fitting(kind):
        recipe = kind._build(config, stored["prepared"])
        recipe._load(stored["model"])
    return recipe


@contextmanager
def fitting(kind: type[Recipe]) -> Iterator[None]:
    """Blame the stored file for what fails here, unless the code is the user's own to debug."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        if kind._origin:
            raise
        raise UsageError(
            f"The stored file does not hold what its recipe needs ({summarise(error)}). It has "
            "been edited, or is from a later ampkit: name another, or upgrade."
        ) from error


def last_step(applied: int) -> int:
    """Weights are used as they were last trained: the next step may have an r that is new."""
    return max(applied - 1, 0)


def make_islands(recipe: Recipe, names: Sequence[str]) -> None:
    # A list is never called, so an island around it would do nothing.
    containers = (nn.ModuleList, nn.ModuleDict)
    modules = {n: m for n, m in recipe.named_modules() if n and not isinstance(m, containers)}
    for name in names:
        if name not in modules:
            raise UsageError(f"guard.islands: there is no layer {name}. {suggest(name, modules)}")
        fp32_island(modules[name])


def evaluate(recipe: Recipe, split: str) -> dict[str, float]:
    clips = clips_of(recipe, split)
    scores = validate(recipe, clips, recipe.config)
    scored = (name for name in clips.ids if name not in scores.left_out)
    lost = set(map(recipe.recording_of, scores.left_out)) - set(map(recipe.recording_of, scored))
    return {**scores.values, "clips": len(clips.recordings) - len(lost)}


def splits_of(recipe: Recipe) -> tuple[SizedDataset, SizedDataset]:
    """Return the training clips and the validation clips."""
    train, valid = clips_of(recipe, "train"), clips_of(recipe, "valid")
    return train.without_copies_of(valid), valid


def clips_of(recipe: Recipe, split: str) -> SizedDataset:
    # Items that are made of random numbers are then the same on every rank, and in every command.
    torch.manual_seed(derive_seed(recipe.config.seed, "dataset", split))
    clips = SizedDataset.of(recipe.dataset(split), recipe.config.data.exclude)
    if not clips and (root := recipe.config.data.root) and not Path(root).exists():
        raise BadFile(Path(root), "does not exist", "Set data.root to the corpus's folder")
    if not clips:
        raise UsageError(f"The {split} set is empty. Check data.root, data.valid and data.exclude.")
    return clips
