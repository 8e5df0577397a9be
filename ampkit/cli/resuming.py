"""The config of a resumed run: the stored one, with what the command line changes."""

import copy
import functools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ampkit.cli.composing import Values
from ampkit.engine.config import RunConfig
from ampkit.engine.schema import build
from ampkit.errors import UsageError
from ampkit.recipes import config_class

log = logging.getLogger(__name__)

_FIXED = ("recipe", "size", "seed", "init_from", "optimizer.name", "model", "features")
_PATHS = ("root", "cache", "audio", "sentences")  # Of `data`.


def typed(values: Values) -> RunConfig:
    if "recipe" not in values:
        raise UsageError(
            "Set recipe=mdn_svs or recipe=tacotron2, or name a run to resume with run=."
        )
    return build(config_class(values["recipe"]), values)


def resumed_config(
    stored: Values, composed: Values, overridden: Iterable[str], run: Path
) -> RunConfig:
    """Take the `overridden` keys from `composed`, and all others from `stored`."""
    values = copy.deepcopy(stored)
    _follow_a_move(values, run)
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
    before, after = dict(_flatten(stored)), dict(_flatten(asdict(config)))
    changed = [key for key in after if key != "run" and before.get(key, after[key]) != after[key]]
    for key in changed:
        if key in _FIXED or key.split(".")[0] in _FIXED:
            raise UsageError(
                f"{key.removesuffix('.name')}={after[key]}: this run was started with "
                f"{before[key]}, which cannot change. Leave it out, or choose a new run folder."
            )
    for key in changed:
        log.info("Changed %s from %s to %s.", key, before[key], after[key])
    return config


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
    functools.reduce(lambda inner, section: inner.setdefault(section, {}), sections, values)[
        name
    ] = value


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
