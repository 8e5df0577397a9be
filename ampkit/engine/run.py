"""Setting up a run from its config, and reporting on it afterwards."""

import logging
import math
import os
import shlex
import subprocess
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ampkit.data.batches import by_budget, derive_seed, load_batches
from ampkit.data.clips import Clips
from ampkit.engine.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from ampkit.engine.config import RunConfig
from ampkit.engine.folder import RunFolder
from ampkit.engine.recipe import Recipe
from ampkit.engine.restoring import clips_of, restore
from ampkit.engine.state import Progress, TrainingState
from ampkit.engine.trainer import Trainer
from ampkit.engine.validation import validate
from ampkit.errors import TrainingDiverged, UsageError, suggest
from ampkit.precision.hardware import allow_tf32, choose_device, choose_precision
from ampkit.report.console import clock

log = logging.getLogger(__name__)


def train(
    kind: type[Recipe],
    config: RunConfig,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    parent: Recipe | None = None,
) -> dict[str, Any]:
    """Resume from `checkpoint`, fine-tune `parent`, or start afresh. Return the run's summary.

    The folder must be claimed.
    """
    monitors = ["loss", *kind.metric_names]
    if (monitor := config.train.monitor) not in monitors:
        raise UsageError(f"train.monitor={monitor} is not a metric. {suggest(monitor, monitors)}")
    device = choose_device(config.device)
    precision = choose_precision(config.precision, device)
    if not precision.emulated:  # The guard announces that itself.
        log.info("Precision: %s on %s (%s).", precision.name, device, precision.reason)
    allow_tf32(device, config.train.tf32)

    torch.manual_seed(derive_seed(config.seed, "weights"))
    if checkpoint:
        recipe = kind(config, checkpoint["prepared"])
    else:
        recipe = parent.descendant(config) if parent else kind(config, kind.prepare(config))
    recipe.to(device)
    state = TrainingState(recipe, config, precision.name, checkpoint)
    clips = {split: clips_of(recipe, split) for split in ("train", "valid")}
    if config.train.rehearse:
        _rehearse(state, clips["train"], config.data.batch_frames)
    if checkpoint:
        _announce_resume(state.progress, config)
        state.progress.best, state.progress.best_step = _score_best(recipe, folder, clips["valid"])
    else:  # From now on there is always a good checkpoint, and the disk is known to take one.
        save_checkpoint(state.checkpoint(), [folder.last])
    folder.begin(asdict(config), state.progress.attempted)
    resume = command("ampkit-train", f"run={_short(folder.path)}")
    log.info("To resume this run: %s", resume)

    def report(status: str) -> dict[str, Any]:
        summary = _summarise(status, precision.name, state.progress, monitor, clips)
        folder.write_summary(summary)
        return summary

    try:
        summary = report(Trainer(state, config, clips["train"], clips["valid"], folder).run())
    except TrainingDiverged as error:
        report("diverged")
        remedy = f"{resume} optimizer.lr={min(config.optimizer.lr / 10, 1e-3):.3g}"
        if not config.guard.retry and precision.name != "fp32":
            remedy = f"{resume} guard.retry=true"
        raise TrainingDiverged(
            f"{error}\nTo go on from the last good checkpoint: {remedy}"
        ) from None
    _print_summary(summary, folder, resume)
    return summary


def _rehearse(state: TrainingState, clips: Clips, frames: int) -> None:
    """Run out of memory now, if at all, and not hours into the run."""
    longest_first = sorted(range(len(clips)), key=clips.lengths.__getitem__, reverse=True)
    batches = list(by_budget(longest_first, clips, frames))
    device = next(state.recipe.parameters()).device
    # Most memory goes with a batch's frames, but attention's with the square of a clip's length.
    fullest = max(batches, key=lambda batch: len(batch) * clips.lengths[batch[0]])
    for batch in batches[:1] + [fullest] * (fullest is not batches[0]):
        size, length = len(batch), clips.lengths[batch[0]]
        log.info("Trying a large batch first: %d clips of up to %d frames.", size, length)
        state.rehearse(*load_batches(clips, [batch], state.recipe.collate, device))


def _score_best(like: Recipe, folder: RunFolder, valid: Clips) -> tuple[float | None, int | None]:
    """Score best.pt afresh: a resume may have changed the clips, the loss or the metric."""
    if not folder.best.exists():
        return None, None
    best, config = load_checkpoint(folder.best), like.config
    if best["config"]["data"] != (data := asdict(config.data)):
        best["config"]["data"] = data  # So that ampkit-eval follows a corpus that has moved.
        save_checkpoint(best, [folder.best])
    recipe = restore(type(like), config, best)
    value = validate(recipe, valid, config)[config.train.monitor]
    return (value, best["steps_attempted"]) if math.isfinite(value) else (None, None)


def command(*words: str) -> str:
    """Quote a command so that it can be pasted into this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _announce_resume(progress: Progress, config: RunConfig) -> None:
    limits = config.train
    log.info("Resuming from step %d.", progress.attempted)
    if progress.attempted >= limits.max_steps:
        log.warning("The run has reached train.max_steps. Raise it to train further.")
    if limits.max_minutes and progress.seconds >= 60 * limits.max_minutes:
        log.warning("The run has reached train.max_minutes. Raise it to train further.")


def _summarise(
    status: str, precision: str, progress: Progress, monitor: str, clips: dict[str, Clips]
) -> dict[str, Any]:
    return {
        "status": status,
        "precision": precision,
        "world_size": 1,
        "steps_attempted": progress.attempted,
        "steps_applied": progress.applied,
        "steps_skipped": progress.skipped,
        "steps_retried": progress.retried,
        "overflows": progress.overflows,
        "seconds": progress.seconds,
        "frames_per_second": progress.frames / (progress.step_seconds or 1.0),
        "clips_train": clips["train"].recordings,
        "clips_valid": clips["valid"].recordings,
        "clips_excluded": clips["train"].excluded,
        "valid": progress.valid,
        "best": {"metric": monitor, "value": progress.best, "step": progress.best_step},
    }


def _print_summary(summary: dict[str, Any], folder: RunFolder, resume: str) -> None:
    best, run = summary["best"], _short(folder.path)
    lines = [
        "",
        f"{summary['status'].capitalize()} after {summary['steps_attempted']} steps in "
        f"{summary['precision']}: {summary['steps_skipped']} skipped, {summary['steps_retried']} "
        f"retried in fp32, {clock(summary['seconds'])} at {summary['frames_per_second']:,.0f} "
        "frames a second.",
        *(f"  {name:<22}{value:10.4f}" for name, value in summary["valid"].items()),
    ]
    if best["step"] is not None:
        lines.append(
            f"best.pt is from step {best['step']}, with {best['metric']} {best['value']:.4g}."
        )
    lines += [f"Listen: {_short(path)}" for path in sorted(folder.samples.glob("*.wav"))]
    lines.append(f"Look:   {command('tensorboard', '--logdir', str(run))}")
    if summary["status"] == "interrupted":
        lines.append(f"Resume: {resume}")
    log.info("%s", "\n".join(lines))
