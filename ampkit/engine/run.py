"""Setting up a run from its config, on the leading rank and on the others."""

import logging
import math
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ampkit.data.batches import by_budget, derive_seed
from ampkit.data.cache import mark_cache
from ampkit.data.clips import Clips
from ampkit.engine.checkpoint import (
    Checkpoint,
    Damaged,
    check_plain,
    load_checkpoint,
    on_cpu,
    save_checkpoint,
    step_back,
)
from ampkit.engine.config import OWN, RunConfig
from ampkit.engine.drills import inject_nan
from ampkit.engine.examiner import Examiner
from ampkit.engine.feed import Feed
from ampkit.engine.folder import RunFolder
from ampkit.engine.keeper import Keeper
from ampkit.engine.progress import Progress
from ampkit.engine.ranks import ALONE, Ranks
from ampkit.engine.recipe import Ancestor, Recipe
from ampkit.engine.remedies import Commands, lower_rate, out_of_memory
from ampkit.engine.restoring import clips_of, rebuild, restore
from ampkit.engine.schema import plain_values
from ampkit.engine.state import TrainingState
from ampkit.engine.summary import print_summary, summarise
from ampkit.engine.trainer import Trainer
from ampkit.engine.validation import validate
from ampkit.errors import TrainingDiverged, UsageError, suggest
from ampkit.guard.exceptions import is_out_of_memory
from ampkit.precision.hardware import allow_tf32, choose_device, choose_precision

log = logging.getLogger(__name__)


def train(
    kind: type[Recipe],
    config: RunConfig,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    parent: Ancestor | None = None,
    ranks: Ranks = ALONE,
) -> dict[str, Any]:
    """Resume from `checkpoint`, fine-tune `parent`, or start afresh. Return the run's summary.

    The folder must be claimed. Any other ranks must be in `follow`.
    """
    monitors = ["loss", *kind.metric_names]
    if (monitor := config.train.monitor) not in monitors:
        hint = suggest(monitor, monitors) + " Or add it to metric_names." * bool(kind._origin)
        raise UsageError(f"train.monitor={monitor} is not a metric. {hint}")
    device = choose_device(config.device)
    precision = choose_precision(config.precision, device)
    if not precision.emulated:  # The guard announces that itself.
        log.info("Precision: %s on %s (%s).", precision.name, device, precision.reason)
    ranks.share((config, precision.name, folder))
    group = ranks.gradient_group(device)
    allow_tf32(device, config.train.tf32)

    recipe = _make_recipe(kind, config, checkpoint, parent)
    state = TrainingState(recipe.to(device), config, precision.name, checkpoint, group)
    clips, valid = clips_of(recipe, "train"), clips_of(recipe, "valid")
    if config.data.exclude and not clips.excluded + valid.excluded:
        log.warning("data.exclude leaves out nothing. Its ids are such as %s.", clips.ids[0])
    if ranks.size > 1:
        ranks.share((on_cpu(state.checkpoint()), clips.ids))
        ranks.gather(None)  # While the other machines fill their caches.
    feed, examiner = _equip(state, clips, folder, ranks)
    if checkpoint:
        _announce_resume(state.progress, config)
        state.progress.best, state.progress.best_step = _score_best(recipe, folder, valid)
    else:  # From now on there is always a good checkpoint, and the disk is known to take one.
        save_checkpoint(state.checkpoint(), folder.last)
    folder.begin(plain_values(config), state.progress.attempted)
    if config.data.cache:
        mark_cache(Path(config.data.cache))
    commands = Commands(folder.path, ranks.size, kind)
    log.info("To resume this run: %s", commands.resume())

    def report(status: str) -> dict[str, Any]:
        summary = summarise(status, precision.name, ranks.size, state, clips, valid)
        try:
            folder.write_summary(summary)
        except UsageError as error:  # The outcome, which is printed next, matters more.
            log.warning("%s", error)
        return summary

    keeper = Keeper(state, valid, folder)
    try:
        with closing(keeper):
            summary = report(Trainer(state, feed, examiner, ranks, keeper).run())
    except TrainingDiverged as error:
        report("diverged")
        if not examiner.cure:
            step_back(folder, state.progress.applied)
        remedy = commands.resume(examiner.cure or lower_rate(config))
        message = f"{error}\nTo go on from the last good checkpoint: {remedy}"
        raise TrainingDiverged(message) from None
    except Exception:
        # Its author will mend it, and a resume would keep the old defaults and prepared data.
        unsaved = not (checkpoint or keeper.saved_step or folder.best.exists())
        if kind._origin and unsaved:
            folder.abandon()
        raise
    print_summary(summary, folder, recipe._example(folder.samples), commands.resume())
    return summary


def follow(kind_of: Callable[[str], type[Recipe]], ranks: Ranks) -> None:
    """Train beside the leading rank, from what it sends. Nothing here reads the run's folder."""
    config, precision, folder = ranks.share()
    device = choose_device(config.device)
    group = ranks.gradient_group(device)
    allow_tf32(device, config.train.tf32)
    checkpoint, ids = ranks.share()
    recipe = rebuild(kind_of(config.recipe), config, checkpoint).to(device)
    state = TrainingState(recipe, config, precision, checkpoint, group)
    clips = clips_of(recipe, "train") if ranks.local == 0 else None  # One a machine, at first.
    ranks.gather(None)
    clips = clips or clips_of(recipe, "train")
    if list(clips.ids) != list(ids):
        raise UsageError(
            f"Rank {ranks.rank} finds other clips in {config.data.root} than rank 0 does. Give "
            "every machine the same corpus, at the same path."
        )
    try:
        Trainer(state, *_equip(state, clips, folder, ranks), ranks, None).run()
    except TrainingDiverged:
        # The leader has the diagnosis, and torchrun would stop it if this rank went first.
        with suppress(RuntimeError):
            ranks.gather(None)
        raise TrainingDiverged(f"Training diverged. Rank {ranks.rank} stops with rank 0.") from None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory(config) from error


def _make_recipe(
    kind: type[Recipe], config: RunConfig, checkpoint: Checkpoint | None, parent: Ancestor | None
) -> Recipe:
    torch.manual_seed(derive_seed(config.seed, "weights"))
    if checkpoint:
        return rebuild(kind, config, checkpoint)
    if parent:
        return parent._descendant(config)
    check_plain(prepared := kind.prepare(config))
    return kind._build(config, prepared)


def _equip(
    state: TrainingState, clips: Clips, folder: RunFolder, ranks: Ranks
) -> tuple[Feed, Examiner]:
    config, device = state.config, next(state.recipe.parameters()).device
    clips = inject_nan(clips) if config.debug.faults else clips
    feed = Feed(clips, state.recipe.collate, device, config, ranks)
    if config.train.rehearse:
        _rehearse(state, feed)
    return feed, Examiner(state, feed, ranks, folder)


def _rehearse(state: TrainingState, feed: Feed) -> None:
    """Run out of memory now, if at all, and not hours into the run."""
    lengths = feed.clips.lengths
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    batches = list(by_budget(longest_first, feed.clips, state.config.data.batch_frames))
    # Most memory goes with a batch's frames, but attention's with the square of a clip's length.
    fullest = max(batches, key=lambda batch: feed.clips.frames(batch)[1])
    for batch in batches[:1] + [fullest] * (fullest is not batches[0]):
        size, length = len(batch), lengths[batch[0]]
        log.info("Trying a large batch first: %d clips of up to %d frames.", size, length)
        state.rehearse(feed.load(batch))


def _score_best(like: Recipe, folder: RunFolder, valid: Clips) -> tuple[float | None, int | None]:
    """Score best.pt afresh: a resume may have changed the clips, the loss or the metric."""
    if not folder.best.exists():
        return None, None
    try:
        best, config = load_checkpoint(folder.best), like.config
    except Damaged:
        log.warning("%s is damaged. The next validation replaces it.", folder.best)
        return None, None
    if best["config"]["data"] != (data := asdict(config.data)):
        best["config"]["data"] = data  # So that ampkit-eval follows a corpus that has moved.
        save_checkpoint(best, folder.best)
    value = validate(restore(type(like), config, best), valid, config)[config.train.monitor]
    return (value, best["steps_attempted"]) if math.isfinite(value) else (None, None)


def _announce_resume(progress: Progress, config: RunConfig) -> None:
    limits = config.train
    log.info("Resuming from step %d.", progress.attempted)
    if config.recipe.startswith(OWN):
        log.info("It keeps its stored settings and prepared data, whatever the class has now.")
    if progress.quarantined:
        log.info("Still in quarantine: %s.", ", ".join(progress.quarantined))
    if progress.attempted >= limits.max_steps:
        log.warning("The run has reached train.max_steps. Raise it to train further.")
    if limits.max_minutes and progress.seconds >= 60 * limits.max_minutes:
        log.warning("The run has reached train.max_minutes. Raise it to train further.")
