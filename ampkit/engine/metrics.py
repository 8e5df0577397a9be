"""What a run records: curves in TensorBoard and metrics.jsonl, and its closing summary."""

import logging
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, SupportsFloat

from ampkit import outputs
from ampkit.config.schema import flatten, plain_values
from ampkit.data.dataset import SizedDataset
from ampkit.data.loader import load_batches
from ampkit.engine.faults.remedies import command, short
from ampkit.engine.recipe import Recipe
from ampkit.engine.run_dir import RunDir, to_json
from ampkit.engine.state import TrainingState
from ampkit.engine.validation import Scores, evaluating
from ampkit.errors import UsageError
from ampkit.guard.optimizers import MAIN
from ampkit.guard.step import StepResult
from ampkit.io import Appender, unwritable
from ampkit.report.console import clock
from ampkit.report.tensorboard import Dashboard

log = logging.getLogger(__name__)

# The most of a run's time that previews take. On a GPU, validations come seconds apart, and
# drawing each would cost more than the training.
_PREVIEW_SHARE = 0.02


_LISTS = {
    "promoted": "Promoted to fp32",
    "quarantined": "Quarantined",
    "valid_left_out": "Left out of validation",
}


class Journal:
    def __init__(self, folder: RunDir, state: TrainingState) -> None:
        config, step = state.config, state.progress.attempted
        self._samples, self._metrics = folder.samples, Appender(folder.metrics)
        settings = {
            key: x for key, x in flatten(plain_values(config)) if key not in ("run", "data.cache")
        }
        self._board = Dashboard(
            folder.tensorboard, settings, config.train.monitor, purge_step=step + 1 if step else 0
        )
        self._window: dict[str, list[SupportsFloat]] = defaultdict(list)
        self._frames, self._seconds = 0, 0.0
        self._next_preview = -math.inf

    def add_step(self, result: StepResult, seconds: float, learning_rate: float) -> None:
        self._frames += result.frames
        self._seconds += seconds
        self._window["learning_rate"] = [learning_rate]
        if result.applied:  # The others are on the curve of skips.
            values = {**result.terms, "loss": result.loss, "grad_norm": result.grad_norm}
            if len(result.grad_norms) > 1:
                values |= {f"grad_norm_{name}": x for name, x in result.grad_norms.items()}
            values |= result.outputs.get("curves", {})
            for name, value in values.items():
                self._window[name].append(value)  # A tensor is read later: reading it syncs.

    def write_steps(self, state: TrainingState) -> None:
        """Log the means over the steps since the last call."""
        if not self._window:
            return
        values = {
            f"train/{name}": statistics.fmean(map(float, x)) for name, x in self._window.items()
        }
        values["train/frames_per_second"] = self._frames / self._seconds
        for turn, guard in state.guards.items():
            values["guard/loss_scale" + f"_{turn}" * (turn != MAIN)] = guard.scale
        values["guard/steps_skipped"] = state.progress.skipped
        values["guard/steps_retried"] = state.progress.retried
        values["guard/rollbacks"] = state.progress.rollbacks
        values |= {f"guard/overflows_{x}": n for x, n in state.progress.overflows.items()}
        self._write(state.progress.attempted, values)
        self._window.clear()
        self._frames, self._seconds = 0, 0.0

    def write_faults(self, state: TrainingState, result: StepResult | None) -> None:
        """Put the step's diagnosis, and any notices, among TensorBoard's texts."""
        texts = {"guard/notices": "\n".join(state.notices)}
        if result and result.diagnosis:
            fate = "Rescued in fp32" if result.applied else "Skipped"
            texts["guard/incidents"] = (
                f"{fate}: {result.reason or 'an earlier turn'}.\n{result.diagnosis}"
            )
        state.notices.clear()
        for tag, text in texts.items():
            if text:
                self._board.text(tag, text, state.progress.attempted)

    def write_validation(self, step: int, scores: Scores) -> None:
        self._write(step, {f"valid/{name}": value for name, value in scores.values.items()})
        if scores.notice:
            self._board.text("guard/validation", scores.notice, step)

    def preview(
        self,
        recipe: Recipe,
        clips: SizedDataset,
        failed: Collection[str],
        step: int,
        *,
        final: bool,
    ) -> None:
        if (start := time.monotonic()) < self._next_preview and not final:
            return
        longest = max(
            range(len(clips)), key=lambda i: (clips.ids[i] not in failed, clips.lengths[i])
        )
        device = next(recipe.parameters()).device
        try:
            (named,) = load_batches(clips, [[longest]], recipe.collate, device)
            # A recipe writes as it likes, so it is given a folder where nothing can be lost.
            with evaluating(recipe), tempfile.TemporaryDirectory() as scratch:
                try:
                    recipe.preview(named.batch, self._board, step, Path(scratch))
                finally:
                    self._keep_samples(Path(scratch))
        except Exception as error:  # No picture is worth hours of training.
            log.warning("The preview failed, and training goes on. %r", error)
        self._next_preview = start + (time.monotonic() - start) / _PREVIEW_SHARE

    def close(self) -> None:
        self._append_metrics("")
        self._board.close()

    def _keep_samples(self, scratch: Path) -> None:
        for path in filter(Path.is_file, scratch.rglob("*")):
            try:
                outputs.write(self._samples / path.relative_to(scratch), path.read_bytes())
            except UsageError as error:
                log.warning("%s Training goes on without that sample.", error)

    def _append_metrics(self, text: str) -> None:
        try:
            self._metrics.append(text.encode())
        except OSError as error:
            log.warning("%s Training goes on.", unwritable(self._metrics.path, error))

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        self._append_metrics(to_json({"step": step, **values}))
        for tag, value in values.items():
            self._board.curve(tag, value, step)


def summarise(
    precision: str, ranks: int, state: TrainingState, train: SizedDataset, valid: SizedDataset
) -> dict[str, Any]:
    progress = state.progress
    return {
        "precision": precision,
        "world_size": ranks,
        "steps_attempted": progress.attempted,
        "steps_applied": progress.applied,
        "steps_skipped": progress.skipped,
        "steps_retried": progress.retried,
        "rollbacks": progress.rollbacks,
        "overflows": progress.overflows,
        "promoted": state.promoted,
        "quarantined": progress.quarantined,
        "seconds": progress.seconds,
        "frames_per_second": progress.frames / (progress.step_seconds or 1.0),
        "step_share": (progress.step_seconds - progress.load_seconds) / (progress.seconds or 1.0),
        "padding_share": progress.padding_frames / (progress.batched_frames or 1),
        "clips_train": len(train.recordings),
        "clips_valid": len(valid.recordings),
        "clips_excluded": train.excluded,
        "valid": progress.valid,
        "valid_left_out": progress.valid_left_out,
        "best": {
            "metric": state.config.train.monitor,
            "value": progress.best,
            "step": progress.best_step,
        },
    }


def print_summary(
    summary: dict[str, Any], folder: RunDir, example: Mapping[str, Path], resume: str
) -> None:
    best = summary["best"]
    lines = [
        "",
        f"{summary['status'].capitalize()} after {summary['steps_attempted']} steps in "
        f"{summary['precision']}: {summary['steps_skipped']} skipped, {summary['steps_retried']} "
        f"retried in fp32, {clock(summary['seconds'])} at {summary['frames_per_second']:,.0f} "
        "frames a second.",
        *(f"  {name:<22}{value:10.4f}" for name, value in summary["valid"].items()),
    ]
    if summary["rollbacks"]:
        lines.append(f"Rollbacks after a blow-up: {summary['rollbacks']}.")
    lines += [f"{x}: {', '.join(summary[key])}." for key, x in _LISTS.items() if summary[key]]
    if best["step"] is not None:
        lines.append(
            f"best.pt is from step {best['step']}, with {best['metric']} {best['value']:.4g}."
        )
    lines += [f"Listen: {short(path)}" for path in sorted(folder.samples.glob("*.wav"))]
    lines.append(f"Look:   {command('tensorboard', '--logdir', str(short(folder.path)))}")
    if example:
        keys = {"run": folder.path, **example, "out": folder.path / "try-me.wav"}
        arguments = (f"{key}={short(path)}" for key, path in keys.items())
        lines.append(f"Try:    {command('ampkit-synth', *arguments)}")
    if summary["status"] == "interrupted":
        lines.append(f"Resume: {resume}")
    log.info("%s", "\n".join(lines))
