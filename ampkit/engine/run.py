"""Setting up a run from its config, on the leading rank and on the others."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ampkit import outputs
from ampkit.config.schema import build, plain_values
from ampkit.config.sections import OWN, RunConfig
from ampkit.data.cache import mark_cache
from ampkit.data.dataset import SizedDataset
from ampkit.data.identity import Fingerprint, difference, fingerprint
from ampkit.data.loader import by_budget, derive_seed
from ampkit.engine.checkpoint import (
    Checkpoint,
    check_plain,
    on_cpu,
    save_last,
    set_aside_damaged_best,
    step_back,
)
from ampkit.engine.distributed import ALONE, Ranks, is_lost_rank
from ampkit.engine.faults.handler import Examiner
from ampkit.engine.faults.inject import inject_nan
from ampkit.engine.faults.remedies import Commands, lower_rate, out_of_memory
from ampkit.engine.faults.rollback import BlewUp
from ampkit.engine.keeper import Keeper
from ampkit.engine.loader import TrainLoader
from ampkit.engine.metrics import print_summary, summarise
from ampkit.engine.progress import Progress
from ampkit.engine.recipe import PretrainedSource, Recipe
from ampkit.engine.restoring import fitting, rebuild, splits_of
from ampkit.engine.run_dir import RunDir
from ampkit.engine.state import TrainingState
from ampkit.engine.trainer import Trainer
from ampkit.errors import TrainingDiverged, UsageError, suggest
from ampkit.guard.exceptions import is_out_of_memory
from ampkit.guard.exceptions import summarise as summarise_error
from ampkit.precision.hardware import allow_tf32, choose_device, choose_precision

log = logging.getLogger(__name__)


def train(
    kind: type[Recipe],
    config: RunConfig,
    folder: RunDir,
    checkpoint: Checkpoint | None,
    parent: PretrainedSource | None = None,
    ranks: Ranks = ALONE,
) -> dict[str, Any]:
    """Resume from `checkpoint`, fine-tune `parent`, or start afresh. Return the run's summary.

    The folder must be claimed. Any other ranks must be in `follow`.
    """
    monitors = ["loss", *kind.metric_names]
    if (monitor := config.train.monitor) not in monitors:
        hint = suggest(monitor, monitors) + " Or add it to metric_names." * bool(kind._origin)
        raise UsageError(f"train.monitor={monitor} is not a metric. {hint}")
    set_aside_damaged_best(folder)
    folder.claim_files(kind.sample_files)
    config = _with_stretched_schedule(config)
    device = choose_device(config.device)
    precision = choose_precision(config.precision, device)
    if not precision.emulated:  # The guard announces that itself.
        log.info("Precision: %s on %s (%s).", precision.name, device, precision.reason)
    ranks.share((config, precision.name, folder))
    group = ranks.gradient_group(device)
    allow_tf32(device, config.train.tf32)

    recipe = _make_recipe(kind, config, checkpoint, parent)
    state = TrainingState(recipe.to(device), config, precision.name, checkpoint, group)
    clips, valid = splits_of(recipe)
    _identify_corpus(state, clips, valid, checkpoint, folder)
    if config.data.exclude and not clips.excluded + valid.excluded:
        log.warning("data.exclude leaves out nothing. Its ids are such as %s.", clips.ids[0])
    if ranks.size > 1:
        ranks.share((on_cpu(state.checkpoint()), clips.ids))
        ranks.gather(None)  # While the other machines fill their caches.
    feed, examiner = _equip(state, clips, folder, ranks)
    if checkpoint:
        _announce_resume(state.progress, config)
    else:  # From now on there is always a good checkpoint, and the disk is known to take one.
        outputs.start_record(folder.path)
        save_last(state.checkpoint(), folder)
    folder.begin(
        plain_values(config), checkpoint and checkpoint["config"], state.progress.attempted
    )
    if config.data.cache:
        mark_cache(Path(config.data.cache))
    commands = Commands(folder.path, ranks.size, kind)
    log.info("To resume this run: %s", commands.resume())

    def report(status: str, cause: str | None) -> dict[str, Any]:
        summary: dict[str, Any] = {"status": status, "cause": cause}
        summary |= summarise(precision.name, ranks.size, state, clips, valid)
        try:
            folder.write_summary(summary)
        except UsageError as error:  # The outcome, which is printed next, matters more.
            log.warning("%s", error)
        return summary

    with closing(Keeper(state, valid, folder)) as keeper:
        keeper.score_best([])  # A resume may have changed the clips, the loss or the metric.
        trainer = Trainer(state, feed, examiner, ranks, keeper)
        try:
            signal = trainer.run()
        except TrainingDiverged as error:
            report("diverged", str(error).partition("\n")[0])
            blew_up = isinstance(error, BlewUp)
            cure = None if blew_up else examiner.cure
            remedy = cure or lower_rate(state.peak_rate)
            # A cure was tried on these very weights, and so was an earlier state in their place.
            if cure or (trainer.has_trained and config.guard.max_rollbacks is not None):
                trainer.save_last_applied()
            else:
                step_back(folder, state.progress.applied)
            advice = f"To go on from the last good checkpoint: {commands.resume(remedy)}"
            raise TrainingDiverged(f"{error}\n{advice}") from None
        except BaseException as error:
            if kind._origin and not (checkpoint or state.progress.applied):
                # Its author will mend it, and a resume would keep the old defaults and data.
                error.__notes__ = ["No step was applied, so the same command starts afresh."]
                keeper.close()
                folder.abandon()
            else:
                interrupted = isinstance(error, KeyboardInterrupt)
                report("interrupted" if interrupted else "failed", _cause(error))
                error.add_note(f"To resume: {commands.resume()}")
            raise
    summary = report("interrupted" if signal else "finished", signal)
    print_summary(summary, folder, recipe.synthesis_example(folder.samples), commands.resume())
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
    clips = splits_of(recipe)[0] if ranks.local == 0 else None  # One a machine, at first.
    ranks.gather(None)
    clips = clips or splits_of(recipe)[0]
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
        raise out_of_memory(config, error) from error


def _make_recipe(
    kind: type[Recipe],
    config: RunConfig,
    checkpoint: Checkpoint | None,
    parent: PretrainedSource | None,
) -> Recipe:
    torch.manual_seed(derive_seed(config.seed, "weights"))
    if checkpoint:
        return rebuild(kind, config, checkpoint)
    if parent:
        return parent.init_from(config)
    recipe = kind.from_corpus(config)
    check_plain(recipe.prepared)
    return recipe


def _equip(
    state: TrainingState, clips: SizedDataset, folder: RunDir, ranks: Ranks
) -> tuple[TrainLoader, Examiner]:
    config, device = state.config, next(state.recipe.parameters()).device
    clips = inject_nan(clips) if config.debug.faults else clips
    feed = TrainLoader(clips, state.recipe.collate, device, config, ranks)
    if config.train.rehearse:
        _rehearse(state, feed)
    return feed, Examiner(state, feed, ranks, folder)


def _rehearse(state: TrainingState, feed: TrainLoader) -> None:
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


def _with_stretched_schedule(config: RunConfig) -> RunConfig:
    """It is never shortened: a run that is stopped early and resumed must follow the same curve."""
    schedule, steps = config.scheduler, config.train.max_steps
    if steps <= schedule.steps:
        return config
    if schedule.name != "constant":
        message = "The learning-rate schedule is stretched from %d steps to train.max_steps, %d."
        log.info(message, schedule.steps, steps)
    return replace(config, scheduler=replace(schedule, steps=steps))


def _identify_corpus(
    state: TrainingState,
    train: SizedDataset,
    valid: SizedDataset,
    checkpoint: Checkpoint | None,
    folder: RunDir,
) -> None:
    """Refuse a resume onto another corpus, which would train one voice over another."""
    old, root = state.corpus, state.config.data.root
    checking = checkpoint and not outputs.may_overwrite()
    if checkpoint and checking and not any(digest for digest, _ in old.values()):
        old = _earlier_corpus(state, checkpoint) or old
    with fitting(type(state.recipe)):
        state.corpus = fingerprint({**train.recordings, **valid.recordings}, old)
    if not (checkpoint and checking):
        return
    if state.recipe._origin and root == checkpoint["config"]["data"]["root"]:
        # Its items may have other lengths because its author has changed how they are made.
        old = {name: (digest, []) for name, (digest, _) in old.items()}
    if why := difference(old, state.corpus):
        raise UsageError(
            f"{root or 'The dataset'}: is not the corpus that {folder.path} was trained on: {why}. "
            f"To start a new voice from this one, give init_from={folder.path} and another run. "
            "To train over this one all the same, set overwrite=true."
        )


def _earlier_corpus(state: TrainingState, checkpoint: Checkpoint) -> Fingerprint:
    """Format 1 has no fingerprint, so take one of the run's last corpus, if that is still there."""
    stored = build(type(state.config), checkpoint["config"]).data
    if not stored.root or stored.root == state.config.data.root or not Path(stored.root).exists():
        return {}
    config = replace(state.config, data=replace(stored, cache=state.config.data.cache))
    log.info("Reading %s, to compare it with the new data.root.", stored.root)
    try:
        train, valid = splits_of(rebuild(type(state.recipe), config, checkpoint))
    except UsageError:  # It has been emptied, as by a move.
        return {}
    return fingerprint({**train.recordings, **valid.recordings}, {})


def _cause(error: BaseException) -> str:
    return "Another rank was lost" if is_lost_rank(error) else summarise_error(error)


def _announce_resume(progress: Progress, config: RunConfig) -> None:
    limits = config.train
    log.info("Resuming from step %d.", progress.attempted)
    if config.recipe.startswith(OWN):
        log.info("It keeps its stored settings and prepared data, whatever the class has now.")
    if progress.rate_factor != 1:
        rate = config.optimizer.lr * progress.rate_factor
        log.info("A rollback has lowered the rate to %.3g. A new optimizer.lr replaces it.", rate)
    if progress.quarantined:
        log.info("Still in quarantine: %s.", ", ".join(progress.quarantined))
    if progress.attempted >= limits.max_steps:
        log.warning("The run has reached train.max_steps. Raise it to train further.")
    if limits.max_minutes and progress.seconds >= 60 * limits.max_minutes:
        log.warning("The run has reached train.max_minutes. Raise it to train further.")
