"""What a run says of itself at its end, in summary.json and on the console."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ampkit.data.dataset import SizedDataset
from ampkit.engine.faults.remedies import command, short
from ampkit.engine.run_dir import RunDir
from ampkit.engine.state import TrainingState
from ampkit.report.console import clock

log = logging.getLogger(__name__)

_LISTS = {
    "promoted": "Promoted to fp32",
    "quarantined": "Quarantined",
    "valid_left_out": "Left out of validation",
}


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
