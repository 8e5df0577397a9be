"""Finding a run's checkpoint, and rebuilding its model for a command that reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ampkit.cli.overrides import parse_list
from ampkit.config.stored import assign, stored_values, typed, vet_cache
from ampkit.engine.registry import recipe_of
from ampkit.engine.run_dir import RunDir
from ampkit.errors import UsageError, some_of
from ampkit.io import full_path

if TYPE_CHECKING:
    from ampkit.engine.recipe import Recipe

RUN_KEYS = ("run", "checkpoint", "recipe", "device")
# What describes one corpus, and so starts afresh when data.root names another.
_OF_A_CORPUS: dict[str, object] = {
    "exclude": [],
    "valid": [],
    "encoding": None,
    "format": "auto",
    "audio": None,
}
DATA_KEYS = ("data.root", "data.cache", *(f"data.{key}" for key in _OF_A_CORPUS if key != "valid"))


def open_run(given: Mapping[str, str]) -> "Recipe":
    """Rebuild the model that `given` names, with the changes that it gives to the settings."""
    path = find_checkpoint(given.get("run"), given.get("checkpoint", "best"))

    from ampkit.engine.checkpoint import load_checkpoint
    from ampkit.engine.restoring import restore

    checkpoint = load_checkpoint(path)
    values = stored_values(checkpoint, path)
    values["device"] = given.get("device", "auto")
    kind = recipe_of(values, given.get("recipe"), path)
    if "data.cache" not in given:
        vet_cache(values, full_path(given.get("run") or str(path)))
    if "data.root" in given:
        values["data"] |= {key: x for key, x in _OF_A_CORPUS.items() if key in values["data"]}
    for key in given.keys() & set(DATA_KEYS):
        text = None if given[key] == "null" else given[key]
        assign(values, key, parse_list(text or "") if key == "data.exclude" else text)
    return restore(kind, typed(values), checkpoint)


def find_checkpoint(run: str | None, name: str) -> Path:
    if (direct := full_path(name)).suffix == ".pt" and run is None:
        return direct
    if run is None:
        raise UsageError("Name the run, as in run=runs/my-voice.")
    if (folder := full_path(run)).is_file():
        return folder
    inside = folder if folder.name == "checkpoints" else RunDir(folder).last.parent
    for path in (inside / f"{name}.pt", inside / name, folder / name, direct):
        if path.is_file():
            return path
    if present := sorted(path.stem for path in inside.glob("*.pt")):
        raise UsageError(
            f"{inside}: has no {name}.pt. Name another checkpoint: {', '.join(present)}."
        )
    if runs := sorted(path.parents[1].name for path in folder.glob("*/checkpoints/last.pt")):
        raise UsageError(f"{folder}: holds runs. Name one of them: {some_of(runs)}.")
    raise UsageError(f"{folder}: holds no checkpoints. Name a folder that ampkit-train made.")
