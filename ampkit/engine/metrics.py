"""What a run records: curves in TensorBoard and metrics.jsonl, and its closing summary."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, SupportsFloat

from ampkit.config.schema import flatten, plain_values
from ampkit.data.dataset import SizedDataset
from ampkit.engine.faults.remedies import command, short
from ampkit.engine.recipe import Recipe
from ampkit.engine.registry import source_file
from ampkit.engine.run_dir import RunDir, to_json
from ampkit.engine.state import TrainingState
from ampkit.errors import UsageError
from ampkit.guard.optimizers import MAIN
from ampkit.guard.verdict import StepResult
from ampkit.io import Appender, unwritable
from ampkit.report.console import clock
from ampkit.report.tensorboard import Dashboard

log = logging.getLogger(__name__)

# The summary's lists that are printed at the end, with their labels.
_LISTS = {
    "promoted": "Promoted to fp32",
    "quarantined": "Quarantined",
    "valid_left_out": "Left out of validation",
}


class MetricsLogger:
    """Writes curves to TensorBoard and metrics.jsonl, and diagnoses to TensorBoard's texts."""

    def __init__(self, run_dir: RunDir, state: TrainingState) -> None:
        config, step = state.config, state.counters.attempted
        self._state, self._counters, self._file = state, state.counters, Appender(run_dir.metrics)
        everything = flatten(plain_values(config))
        settings = {key: x for key, x in everything if key not in ("run", "data.cache")}
        self.board = Dashboard(
            run_dir.tensorboard, settings, config.train.monitor, purge_step=step + 1 if step else 0
        )
        # The values of each metric since the curves were last written.
        self._window: dict[str, list[SupportsFloat]] = defaultdict(list)
        self._frames, self._seconds = 0, 0.0

    def log_step(self, result: StepResult, seconds: float, rates: Mapping[str, float]) -> None:
        self._frames += result.frames
        self._seconds += seconds
        first = next(iter(rates.values()))
        self._window["learning_rate"] = [first]
        for name, rate in rates.items():
            if rate != first:
                self._window[f"learning_rate_{name}"] = [rate]
        if result.applied:  # A skipped step shows only in the count of skips.
            values = dict(result.terms)
            if not result.idle:
                values |= {"loss": result.loss, "grad_norm": result.grad_norm}
            if len(rates) > 1:
                values |= {f"grad_norm_{name}": x for name, x in result.grad_norms.items()}
            values |= result.outputs.get("curves", {})
            for name, value in values.items():
                # Keep tensors as they are: converting to float now would force a host sync.
                self._window[name].append(value)
        self.log_notices()
        if result.diagnosis:
            fate = "Rescued in fp32" if result.applied else "Skipped"
            text = f"{fate}: {result.reason or 'an earlier turn'}.\n{result.diagnosis}"
            self.board.text("guard/incidents", text, self._counters.attempted)
        if self._counters.attempted % self._state.config.train.log_every == 0:
            self.flush()

    def log_notices(self) -> None:
        notices = self._state.notices
        if notices:
            self.board.text("guard/notices", "\n".join(notices), self._counters.attempted)
            notices.clear()

    def log_validation(self, scores: Mapping[str, float], notice: str | None) -> None:
        self._write({f"valid/{name}": value for name, value in scores.items()})
        if notice:
            self.board.text("guard/validation", notice, self._counters.attempted)

    def flush(self) -> None:
        """Add a point to each curve: its mean over the steps since the last point."""
        if not self._window:
            return
        counters = self._counters
        values = {f"train/{n}": statistics.fmean(map(float, x)) for n, x in self._window.items()}
        values["train/frames_per_second"] = self._frames / self._seconds
        for turn, guard in self._state.guards.items():
            values["guard/loss_scale" if turn == MAIN else f"guard/loss_scale_{turn}"] = guard.scale
        values["guard/steps_skipped"] = counters.skipped
        values["guard/steps_retried"] = counters.retried
        values["guard/rollbacks"] = counters.rollbacks
        values |= {f"guard/overflows_{name}": count for name, count in counters.overflows.items()}
        self._write(values)
        self._window.clear()
        self._frames, self._seconds = 0, 0.0

    def close(self) -> None:
        self.log_notices()
        self._append("")  # An empty append writes any lines that a full disk held back.
        self.board.close()

    def _write(self, values: Mapping[str, float]) -> None:
        step = self._counters.attempted
        self._append(to_json({"step": step, **values}))
        for tag, value in values.items():
            self.board.curve(tag, value, step)

    def _append(self, text: str) -> None:
        try:
            self._file.append(text.encode())
        except OSError as error:
            log.warning("%s Training goes on.", unwritable(self._file.path, error))


def write_summary(
    run_dir: RunDir,
    status: str,
    cause: str | None,
    state: TrainingState,
    world_size: int,
    train: SizedDataset,
    valid: SizedDataset,
) -> dict[str, Any]:
    """Write summary.json, and return its content."""
    counters = state.counters
    summary = {
        "status": status,
        "cause": cause,
        "precision": state.guard.precision,
        "world_size": world_size,
        "steps_attempted": counters.attempted,
        "steps_applied": counters.applied,
        "steps_skipped": counters.skipped,
        "steps_retried": counters.retried,
        "rollbacks": counters.rollbacks,
        "overflows": counters.overflows,
        "promoted": state.promoted,
        "quarantined": counters.quarantined,
        "seconds": counters.seconds,
        "frames_per_second": counters.frames / (counters.step_seconds or 1.0),
        "step_share": (counters.step_seconds - counters.load_seconds) / (counters.seconds or 1.0),
        "padding_share": counters.padding_frames / (counters.batched_frames or 1),
        "clips_train": len(train.recordings),
        "clips_valid": len(valid.recordings),
        "clips_excluded": train.excluded,
        "valid": counters.valid,
        "valid_left_out": counters.valid_left_out,
        "best": {
            "metric": state.config.train.monitor,
            "value": counters.best,
            "step": counters.best_step,
        },
    }
    try:
        run_dir.write_summary(summary)
    except UsageError as error:  # Only warn, so that the run's outcome is still printed.
        log.warning("%s", error)
    return summary


def print_summary(summary: dict[str, Any], run_dir: RunDir, recipe: Recipe, resume: str) -> None:
    best = summary["best"]
    lines = [
        "",
        f"{summary['status'].capitalize()} after {summary['steps_attempted']} steps in "
        f"{summary['precision']}: {summary['steps_skipped']} skipped, {summary['steps_retried']} "
        f"retried in fp32, {clock(summary['seconds'])} at {summary['frames_per_second']:,.0f} "
        "frames a second.",
        *(f"  {name:<22}{value:10.4f}" for name, value in summary["valid"].items()),
    ]
    if summary["status"] == "finished" and summary["cause"]:
        lines.append(f"It stopped early: {summary['cause']}.")
    if summary["rollbacks"]:
        lines.append(f"Rollbacks after a blow-up: {summary['rollbacks']}.")
    lines += [f"{x}: {', '.join(summary[key])}." for key, x in _LISTS.items() if summary[key]]
    if best["step"] is not None:
        lines.append(
            f"best.pt is from step {best['step']}, with {best['metric']} {best['value']:.4g}."
        )
    lines += [f"Listen: {short(path)}" for path in sorted(run_dir.samples.glob("*.wav"))]
    lines.append(f"Look:   {command('tensorboard', '--logdir', str(short(run_dir.path)))}")
    example = recipe.synthesis_example(run_dir.samples)
    if example:
        keys = {"run": run_dir.path, **example, "out": run_dir.path / "try-me.wav"}
        arguments = (f"{key}={short(path)}" for key, path in keys.items())
        lines.append(f"Try:    {command('ampkit-synth', *arguments)}")
    folder = short(run_dir.path)
    if recipe.vocoder_features() and not source_file(type(recipe)):
        train = command("ampkit-train", "recipe=vocoder", f"voice={folder}")
        lines.append(f"Next:   {train}    (trains its neural vocoder)")
    if recipe.make_vocoder():
        lines.append(f"Use:    add {command(f'vocoder={folder}')} to ampkit-synth or ampkit-eval")
    if summary["status"] == "interrupted":
        lines.append(f"Resume: {resume}")
    log.info("%s", "\n".join(lines))
