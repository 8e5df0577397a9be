"""The config of a resumed run: the stored one, with what the command line changes."""

import copy
import functools
import logging
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ampkit.cli.hydra_app import Values
from ampkit.cli.overrides import choices
from ampkit.config.schema import build, flatten, plain_values, unknown_key
from ampkit.config.sections import OwnConfig, RunConfig
from ampkit.data.cache import is_marked
from ampkit.engine.registry import config_class
from ampkit.errors import BadFile, UsageError
from ampkit.io import full_path

log = logging.getLogger(__name__)

_FIXED = ("recipe", "size", "seed", "init_from", "optimizer.name", "model", "features")
_PATHS = ("root", "cache", "audio", "sentences")  # Of `data`.
# What a sweep may change when it is run again: how long its jobs train, and on what machine.
_INCIDENTAL = (
    *("run", "device", "data.cache", "data.workers", "data.prepare_workers", "train.keep"),
    *("train.max_steps", "train.max_minutes", "train.log_every", "train.checkpoint_every"),
)


def typed(values: Values) -> RunConfig:
    if "recipe" not in values:
        raise UsageError(
            "Set recipe=mdn_svs or recipe=tacotron2, or name a run to resume with run=."
        )
    return build(config_class(values["recipe"]), values)


def stored_values(stored: Mapping[str, Any], path: Path) -> Values:
    """Return the settings of a checkpoint or an incident, once they are known to be whole."""
    values: Values = stored["config"]
    try:
        if not isinstance(values.get("recipe"), str) or values.get("size") not in choices("size"):
            raise UsageError("It names no recipe or size that is known.")
        typed(values)
    except UsageError as error:
        cause = f"has settings that this ampkit cannot read ({str(error).rstrip('.')})"
        raise BadFile(path, cause, "Upgrade ampkit, or name another file") from error
    return values


def resumed_config(
    stored: Values, composed: Values, overridden: Collection[str], run: Path
) -> RunConfig:
    """Take the `overridden` keys from `composed`, and all others from `stored`."""
    values = copy.deepcopy(stored)
    _follow_a_move(values, run)
    if "data.cache" not in overridden:
        vet_cache(values, run)
    for key in sorted(overridden):  # A group sorts before the keys in it.
        value = functools.reduce(dict.__getitem__, key.split("."), composed)
        if key in ("optimizer", "scheduler"):
            if value["name"] == stored[key]["name"]:
                continue  # Naming the same group again must not reset it to today's defaults.
            value = value if key == "optimizer" else stored[key] | {"name": value["name"]}
        if key == "debug":
            value = stored[key] | {"faults": False} | value
        assign(values, key, value)
    config = typed(values)
    before, after = dict(flatten(stored)), dict(flatten(plain_values(config)))
    new = [key for key in after if key not in before and key.startswith(("model.", "loss."))]
    if new and isinstance(config, OwnConfig):  # No schema has checked these.
        raise unknown_key(new[0], list(before))
    changed = [key for key in after if key != "run" and before.get(key, after[key]) != after[key]]
    for key in changed:
        if _is_among(key, _FIXED):
            raise UsageError(
                f"{key.removesuffix('.name')}={after[key]}: this run was started with "
                f"{before[key]}, which cannot change. Leave it out, or choose a new run folder."
            )
    for key in changed:
        log.info("Changed %s from %s to %s.", key, before[key], after[key])
    return config


def check_same_job(
    stored: Values, composed: Values, overridden: Collection[str], run: Path
) -> None:
    """Refuse a sweep's job if its folder holds a run with other settings."""
    before, after = dict(flatten(stored)), dict(flatten(plain_values(typed(composed))))
    steps = before["scheduler.steps"]
    stretched = steps == before["train.max_steps"] or "scheduler.steps" not in overridden
    if stretched and steps > after["scheduler.steps"]:
        del before["scheduler.steps"]
    for key, value in after.items():
        # A job that fine-tunes takes its parent's settings wherever the sweep gives none.
        inherited = after["init_from"] and not _is_among(key, overridden)
        moved = (
            key in [f"data.{name}" for name in _PATHS] and not Path(before.get(key) or "").exists()
        )
        if before.get(key, value) != value and not (inherited or moved or key in _INCIDENTAL):
            raise UsageError(
                f"{run}: holds a job of an earlier sweep, which had {key}={before[key]} and not "
                f"{value}. Give this sweep another run folder."
            )


def _is_among(key: str, names: Collection[str]) -> bool:
    """`names` may hold whole sections."""
    return key in names or key.split(".")[0] in names


def vet_cache(values: Values, run: Path) -> None:
    """A stored file may be someone else's, so it cannot choose a new place for us to write in."""
    if (cache := values["data"]["cache"]) is None:
        return
    if not (is_marked(path := full_path(cache)) or path.is_relative_to(run)):
        log.info("%s is not a cache of this machine, so the usual one is used.", cache)
        values["data"]["cache"] = None


def _follow_a_move(values: Values, run: Path) -> None:
    """Replace what the run's last machine had and this one lacks. Each change is then logged."""
    from ampkit.precision.hardware import devices

    if values["device"] not in devices():
        values["device"] = "auto"
    for key in _PATHS if values["run"] else ():
        if (path := values["data"].get(key)) and not Path(path).exists():
            with suppress(ValueError):  # On Windows, no relative path leads to another drive.
                beside = (run / os.path.relpath(path, values["run"])).resolve()
                values["data"][key] = str(beside) if beside.exists() else path


def assign(values: Values, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
    values[name] = value
