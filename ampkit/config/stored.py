"""The rules for stored settings: what a resume may change, and what a sweep may not."""

import copy
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ampkit.config.defaults import is_own
from ampkit.config.schema import (
    Values,
    assign,
    build,
    flatten,
    is_within,
    lookup,
    plain_values,
    unknown_key,
)
from ampkit.config.sections import OwnConfig, RunConfig
from ampkit.data.cache import is_marked
from ampkit.errors import UsageError
from ampkit.io import full_path

log = logging.getLogger(__name__)

# These define the model and its features, so no resume may change them.
_FIXED = ("recipe", "size", "seed", "init_from", "optimizer.name", "model", "features")
_PATHS = ("root", "cache", "audio", "sentences")  # The keys of `data` that hold paths.
# What a sweep may change when it is run again: how long its jobs train, and on what machine.
_INCIDENTAL = (
    *("run", "device", "data.cache", "data.workers", "data.prepare_workers", "train.keep"),
    *("train.max_steps", "train.max_minutes", "train.log_every", "train.checkpoint_every"),
    *("train.max_epochs", "train.patience"),
)


def resumed_config(
    schema: type[RunConfig],
    stored: Values,
    composed: Values,
    overridden: Collection[str],
    run: Path,
) -> RunConfig:
    """Take the `overridden` keys from `composed`, and all others from `stored`."""
    values = copy.deepcopy(stored)
    _follow_a_move(values, run)
    if "data.cache" not in overridden:
        vet_cache(values, run)
    # Sort, so that a config group is applied before overrides of its keys.
    for key in sorted(overridden):
        value = lookup(composed, key)
        if key in ("optimizer", "scheduler"):
            if value["name"] == stored[key]["name"]:
                continue  # Naming the same group again must not reset it to today's defaults.
            value = value if key == "optimizer" else stored[key] | {"name": value["name"]}
        if key == "debug":
            value = stored[key] | {"faults": False} | value
        assign(values, key, value)
    config = build(schema, values)
    before, after = _compared(stored, config)
    new = [key for key in after if key not in before and is_own(key)]
    # A user's recipe has no schema to reject unknown keys.
    if new and isinstance(config, OwnConfig):
        raise unknown_key(new[0], list(before))
    # A key that is newer than the run has had its dataclass's default in that run.
    implied = flatten(plain_values(build(schema, stored)))
    before = {key: value for key, value in implied if is_within(key, _FIXED)} | before
    changed = [key for key in after if key != "run" and before.get(key, after[key]) != after[key]]
    for key in changed:
        if is_within(key, _FIXED):
            raise UsageError(
                f"{key.removesuffix('.name')}={after[key]}: this run was started with "
                f"{before[key]}, which cannot change. Leave it out, or choose a new run folder."
            )
    for key in changed:
        log.info("Changed %s from %s to %s.", key, before[key], after[key])
    return config


def check_same_job(stored: Values, job: RunConfig, overridden: Collection[str], run: Path) -> None:
    """Refuse a sweep's job if its folder holds a run with other settings."""
    before, after = _compared(stored, job)
    steps = before["scheduler.steps"]
    stretched = steps == before["train.max_steps"] or "scheduler.steps" not in overridden
    if stretched and steps > after["scheduler.steps"]:
        del before["scheduler.steps"]
    for key in _worked_out(job):
        if key not in overridden:
            before.pop(key, None)
    for key, value in after.items():
        # A job that fine-tunes takes its parent's settings wherever the sweep gives none.
        inherited = after["init_from"] and not is_within(key, overridden)
        is_path = key in ["voice", *(f"data.{x}" for x in _PATHS)] and isinstance(
            before.get(key), str
        )
        moved = is_path and not Path(before[key]).exists()
        if before.get(key, value) != value and not (inherited or moved or key in _INCIDENTAL):
            raise UsageError(
                f"{run}: holds a job of an earlier sweep, which had {key}={before[key]} and not "
                f"{value}. Give this sweep another run folder."
            )


def _worked_out(job: RunConfig) -> list[str]:
    """Name the keys of the batch that a run may set for itself, from its GPU or its items."""
    keys = ["data.batch_size"] if isinstance(job, OwnConfig) else []
    if job.data.gpu_frame_kb and job.device != "cpu":
        keys += ["data.batch_frames", "train.accumulate"]
    return keys


def _compared(stored: Values, config: RunConfig) -> tuple[Values, Values]:
    """Return both by dotted key. Where only one sets an objective's key, the other's is shared."""
    before, after = dict(flatten(stored)), dict(flatten(plain_values(config)))
    for key in [*before, *after]:
        if key.startswith("optimizer.") and key.count(".") == 2:
            for values in (before, after):
                values.setdefault(key, values.get(f"optimizer.{key.split('.')[2]}"))
    return before, after


def vet_cache(values: Values, run: Path) -> None:
    """Drop an unknown stored `data.cache`: an untrusted file must not choose where to write."""
    cache = values["data"]["cache"]
    if cache is not None and not (
        is_marked(full_path(cache)) or full_path(cache).is_relative_to(run)
    ):
        log.info("%s is not a cache of this machine, so the usual one is used.", cache)
        values["data"]["cache"] = None


def _follow_a_move(values: Values, run: Path) -> None:
    """Replace a stored device or data path that does not exist on this machine."""
    from ampkit.precision.hardware import devices

    if values["device"] not in devices():
        values["device"] = "auto"
    places = [(values, "voice"), *((values["data"], key) for key in _PATHS)]
    for section, key in places if values["run"] else ():
        path = section.get(key)
        if path and isinstance(path, str) and not Path(path).exists():
            # relpath raises on Windows if the two paths are on different drives.
            with suppress(ValueError):
                beside = (run / os.path.relpath(path, values["run"])).resolve()
                section[key] = str(beside) if beside.exists() else path
