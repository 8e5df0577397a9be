"""Setting up a run from its config, on rank 0 and on the others, and reporting how it ended."""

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
from ampkit.data.loader import by_budget
from ampkit.data.seeds import derive_seed, seed_everything
from ampkit.engine.checkpoint import CheckpointManager, check_plain, on_cpu
from ampkit.engine.distributed import ALONE, Ranks, is_lost_rank
from ampkit.engine.faults.handler import FaultHandler
from ampkit.engine.faults.inject import inject_nan
from ampkit.engine.faults.remedies import explaining_out_of_memory, lower_rate
from ampkit.engine.faults.rollback import BlewUp
from ampkit.engine.loader import TrainLoader
from ampkit.engine.metrics import MetricsLogger, print_summary, write_summary
from ampkit.engine.recipe import (
    Checkpoint,
    PretrainedSource,
    Recipe,
    blaming_stored_file,
    load_splits,
    rebuild,
)
from ampkit.engine.registry import source_file
from ampkit.engine.run_dir import RunDir
from ampkit.engine.settings import (
    Precedence,
    fitted_to_corpus,
    fitted_to_gpu,
    print_settings,
    room_on_gpu,
    with_stretched_schedule,
)
from ampkit.engine.state import TrainingState
from ampkit.engine.trainer import Reporting, Trainer
from ampkit.engine.turns import MicroBatches
from ampkit.engine.validation import Validator
from ampkit.errors import TrainingDiverged, UsageError, suggest
from ampkit.guard.exceptions import summarise
from ampkit.precision.hardware import set_up

log = logging.getLogger(__name__)


def train(
    kind: type[Recipe],
    config: RunConfig,
    checkpoints: CheckpointManager,
    checkpoint: Checkpoint | None,
    parent: PretrainedSource | None = None,
    ranks: Ranks = ALONE,
    given: Precedence | None = None,
) -> dict[str, Any]:
    """Resume from `checkpoint`, fine-tune `parent`, or start afresh. Return the run's summary.

    The run's folder must be locked. Any other ranks must be in `follow`. `given` holds the keys
    that the user or the recipe has set, which the run does not work out for itself.
    """
    run_dir = checkpoints.run_dir
    _check_monitor(kind, config.train.monitor)
    checkpoints.set_aside_damaged()
    run_dir.claim_files(kind.sample_files)
    config = with_stretched_schedule(config)
    device, precision = set_up(config.device, config.precision, tf32=config.train.tf32)
    if not precision.emulated:  # The guard announces emulation itself.
        log.info("Precision: %s on %s (%s).", precision.name, device, precision.reason)
    ranks.broadcast((config, precision.name, run_dir))
    group = ranks.gradient_group(device)

    recipe = _make_recipe(kind, config, checkpoint, parent)
    clips, valid = load_splits(recipe.to(device))
    if not checkpoint:
        config = fitted_to_gpu(config, clips, given or {}, ranks.size, room_on_gpu(recipe))
    config = recipe.config = fitted_to_corpus(
        config, clips, given or {}, ranks.size, is_new=not checkpoint
    )
    state = TrainingState(recipe, config, precision.name, checkpoint, group)
    _identify_corpus(state, clips, valid, checkpoint, run_dir)
    if config.data.exclude and not clips.excluded + valid.excluded:
        example = recipe.recording_of(clips.ids[0])
        log.warning("data.exclude leaves out nothing. Its ids are such as %s.", example)
    if ranks.size > 1:
        ranks.broadcast((on_cpu(state.checkpoint()), clips.ids))
        ranks.gather(None)  # Wait while the other machines fill their caches.
    loader, faults = _make_loader_and_handler(state, clips, run_dir, ranks)

    _begin(state, checkpoints, checkpoint)
    print_settings(state, clips, ranks.size)
    log.info("To resume this run: %s", faults.commands.resume())
    with closing(MetricsLogger(run_dir, state)) as metrics:
        validator = Validator(state, valid, checkpoints, metrics)
        validator.recall_best()
        trainer = Trainer(state, loader, faults, ranks, Reporting(checkpoints, validator, metrics))

        def report(status: str, cause: str | None) -> dict[str, Any]:
            return write_summary(run_dir, status, cause, state, ranks.size, clips, valid)

        try:
            signal = trainer.train()
        except TrainingDiverged as error:
            report("diverged", str(error).partition("\n")[0])
            advice = _keep_good_checkpoint(error, state, trainer, faults, checkpoints)
            raise TrainingDiverged(f"{error}\n{advice}") from None
        except BaseException as error:
            if source_file(kind) and not (checkpoint or state.counters.applied):
                # A user's recipe failed before its first step. Discard the run, or the next attempt
                # would resume with the old defaults and prepared data.
                error.__notes__ = ["No step was applied, so the same command starts afresh."]
                run_dir.abandon()
            else:
                cause = "Another rank was lost" if is_lost_rank(error) else summarise(error)
                report("interrupted" if isinstance(error, KeyboardInterrupt) else "failed", cause)
                error.add_note(f"To resume: {faults.commands.resume()}")
            raise
    stale = f"{config.train.patience} validations in a row brought no better {config.train.monitor}"
    early = state.is_out_of_patience and state.counters.attempted < config.train.max_steps
    summary = report("interrupted" if signal else "finished", signal or (stale if early else None))
    print_summary(summary, run_dir, recipe, faults.commands.resume())
    return summary


def follow(load_class: Callable[[str], type[Recipe]], ranks: Ranks) -> None:
    """Train beside rank 0, from what it sends. Nothing here reads the run's folder."""
    config, precision, run_dir = ranks.broadcast()
    device, _ = set_up(config.device, precision, tf32=config.train.tf32)
    group = ranks.gradient_group(device)
    checkpoint, ids = ranks.broadcast()
    config = build(type(config), checkpoint["config"])  # It now fits the corpus.
    recipe = rebuild(load_class(config.recipe), config, checkpoint).to(device)
    state = TrainingState(recipe, config, precision, checkpoint, group)
    # One rank on each machine fills its cache, while the others wait.
    clips = load_splits(recipe)[0] if ranks.local == 0 else None
    ranks.gather(None)
    clips = clips or load_splits(recipe)[0]
    if list(clips.ids) != list(ids):
        raise UsageError(
            f"Rank {ranks.rank} finds other clips in {config.data.root} than rank 0 does. Give "
            "every machine the same corpus, at the same path."
        )
    loader, faults = _make_loader_and_handler(state, clips, run_dir, ranks)
    try:
        with explaining_out_of_memory(config):
            Trainer(state, loader, faults, ranks, None).train()
    except TrainingDiverged:
        # Wait for rank 0 to print the diagnosis: torchrun would stop it if this rank exited first.
        with suppress(RuntimeError):
            ranks.gather(None)
        raise TrainingDiverged(f"Training diverged. Rank {ranks.rank} stops with rank 0.") from None


def _check_monitor(kind: type[Recipe], monitor: str) -> None:
    names = ["loss", *kind.metric_names]
    if monitor not in names:
        other = " Or add it to metric_names." if source_file(kind) else ""
        raise UsageError(
            f"train.monitor={monitor} is not a metric. {suggest(monitor, names)}{other}"
        )


def _make_recipe(
    kind: type[Recipe],
    config: RunConfig,
    checkpoint: Checkpoint | None,
    parent: PretrainedSource | None,
) -> Recipe:
    seed_everything(derive_seed(config.seed, "weights"))
    if checkpoint:
        return rebuild(kind, config, checkpoint)
    if parent:
        return parent.init_from(config)
    recipe = kind.from_corpus(config)
    check_plain(recipe.prepared)
    return recipe


def _identify_corpus(
    state: TrainingState,
    train: SizedDataset,
    valid: SizedDataset,
    checkpoint: Checkpoint | None,
    run_dir: RunDir,
) -> None:
    """Refuse a resume onto another corpus, which would train one voice over another."""
    old, root, kind = state.corpus, state.config.data.root, type(state.recipe)
    checking = checkpoint and not outputs.may_overwrite()
    with blaming_stored_file(kind):
        if checkpoint and checking and not any(digest for digest, _ in old.values()):
            old = _earlier_corpus(state, checkpoint) or old
        state.corpus = fingerprint({**train.recordings, **valid.recordings}, old)
    if not (checkpoint and checking):
        return
    if source_file(kind) and root == checkpoint["config"]["data"]["root"]:
        # Ignore the traits (item lengths): the recipe's author may have changed how items are made.
        old = {name: (digest, []) for name, (digest, _) in old.items()}
    why = difference(old, state.corpus)
    if why:
        raise UsageError(
            f"{root or 'The dataset'}: is not the corpus that {run_dir.path} was trained on: "
            f"{why}. To start a new voice from this one, give init_from={run_dir.path} and "
            "another run. To train over this one all the same, set overwrite=true."
        )


def _earlier_corpus(state: TrainingState, checkpoint: Checkpoint) -> Fingerprint:
    """Format 1 has no fingerprint, so take one of the run's last corpus, if that is still there."""
    stored = build(type(state.config), checkpoint["config"]).data
    if not stored.root or stored.root == state.config.data.root or not Path(stored.root).exists():
        return {}
    config = replace(state.config, data=replace(stored, cache=state.config.data.cache))
    log.info("Reading %s, to compare it with the new data.root.", stored.root)
    try:
        train, valid = load_splits(rebuild(type(state.recipe), config, checkpoint))
    except UsageError:  # The old data.root is no longer readable, as when its files were moved.
        return {}
    return fingerprint({**train.recordings, **valid.recordings}, {})


def _make_loader_and_handler(
    state: TrainingState, clips: SizedDataset, run_dir: RunDir, ranks: Ranks
) -> tuple[TrainLoader, FaultHandler]:
    config, device = state.config, next(state.recipe.parameters()).device
    clips = inject_nan(clips) if config.debug.faults else clips
    loader = TrainLoader(clips, state.recipe.collate, device, config, ranks)
    if config.train.rehearse:
        _rehearse(state, loader)
    return loader, FaultHandler(state, loader, ranks, run_dir)


def _rehearse(state: TrainingState, loader: TrainLoader) -> None:
    """Try the largest batches first, so that a lack of memory shows now and not hours later."""
    config, clips = state.config, loader.clips
    longest_first = sorted(range(len(clips)), key=clips.lengths.__getitem__, reverse=True)
    plan = list(by_budget(longest_first, clips, config.data.batch_frames, config.data.batch_size))
    # Try both the batch with the most frames and the one with the longest clips, since attention's
    # memory grows with the square of a clip's length.
    fullest = max(plan, key=lambda indices: clips.frames(indices)[1])
    # Reserve the memory that Adam's two moments and any static gradients will take.
    copies = (0 if state.counters.applied else 2) + int(state.has_static_gradients)
    moments = [torch.empty_like(x) for x in state.recipe.parameters() for _ in range(copies)]
    # Run up to two micro-batches: from the second on, gradients take memory in the forward pass
    # too.
    count = min(config.train.accumulate, 2)
    for indices in [plan[0]] if fullest is plan[0] else [plan[0], fullest]:
        message = "Trying a large batch first: %d clips of up to %d frames."
        log.info(message, len(indices), clips.lengths[indices[0]])
        batches = [loader.load(indices)] * count
        with state.as_after(config.train.max_steps):
            for turn, guard in state.guards.items():
                closures = MicroBatches(state.recipe, turn, batches, [0] * count).closures()
                guard.probe(closures, precision=guard.precision)
                if config.guard.retry and guard.precision != "fp32":
                    guard.probe(closures, precision="fp32")
    del moments


def _begin(
    state: TrainingState, checkpoints: CheckpointManager, checkpoint: Checkpoint | None
) -> None:
    """Make the first writes to the run's folder, now that every check has passed."""
    config, counters, run_dir = state.config, state.counters, checkpoints.run_dir
    # Save before any training, to find out whether the disk can hold a checkpoint.
    if not checkpoint:
        outputs.start_record(run_dir.path)
        checkpoints.save(state.checkpoint(), keep=None)
    run_dir.begin(plain_values(config), checkpoint and checkpoint["config"], counters.attempted)
    if config.data.cache:
        mark_cache(Path(config.data.cache))
    if not checkpoint:
        return
    if not run_dir.last.exists():
        checkpoints.save(checkpoint, keep=None)
    checkpoints.update_best_corpus(config)
    log.info("Resuming from step %d.", counters.attempted)
    if config.recipe.startswith(OWN):
        log.info("It keeps its stored settings and prepared data, whatever the class has now.")
    if counters.rate_factor != 1:
        message = "A rollback has lowered the rate to %.3g. A new optimizer.lr replaces it."
        log.info(message, state.peak_rate)
    if counters.quarantined:
        log.info("Still in quarantine: %s.", ", ".join(counters.quarantined))
    if counters.attempted >= config.train.max_steps:
        limit = "max_epochs" if config.train.max_epochs else "max_steps"
        log.warning("The run has reached train.%s. Raise it to train further.", limit)
    if config.train.max_minutes and counters.seconds >= 60 * config.train.max_minutes:
        log.warning("The run has reached train.max_minutes. Raise it to train further.")


def _keep_good_checkpoint(
    error: TrainingDiverged,
    state: TrainingState,
    trainer: Trainer,
    faults: FaultHandler,
    checkpoints: CheckpointManager,
) -> str:
    """Leave good weights in last.pt after a divergence. Return how to go on from them."""
    override = None if isinstance(error, BlewUp) else faults.suggested_override
    # The weights are known to be good if an override has fixed their fault, or if the rollback
    # has either restored them or found that earlier ones fail as well.
    if override or (trainer.has_trained and state.config.guard.max_rollbacks is not None):
        trainer.save_last_applied()
    else:
        checkpoints.step_back(state.counters.applied)
    command = faults.commands.resume(override or lower_rate(state.peak_rate))
    return f"To go on from the last good checkpoint: {command}"
