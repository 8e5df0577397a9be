"""Finding a run's checkpoint, and rebuilding its model for a command that reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ampkit.config.schema import Values, assign, parse_list
from ampkit.config.stored import vet_cache
from ampkit.engine.registry import built_in, recipe_of, resolve, stored_values, typed
from ampkit.engine.run_dir import RunDir
from ampkit.errors import UsageError, some_of
from ampkit.io import full_path

if TYPE_CHECKING:
    from ampkit.engine.recipe import PretrainedSource, Recipe

RUN_KEYS = ("run", "checkpoint", "recipe", "device")
# These settings describe one corpus, so they go back to their defaults if data.root names another.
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
    from ampkit.engine.recipe import restore

    checkpoint = load_checkpoint(path)
    values = stored_values(checkpoint, path)
    values["device"] = given.get("device", "auto")
    kind = recipe_of(values, given.get("recipe"), path)
    if "data.cache" not in given:
        vet_cache(values, full_path(given.get("run") or str(path)))
    if "data.root" in given:
        shared = vars(typed(values).data)  # A recipe's own data keys are not among these.
        values["data"] |= {key: x for key, x in _OF_A_CORPUS.items() if key in shared}
    for key in given.keys() & set(DATA_KEYS):
        text = None if given[key] == "null" else given[key]
        assign(values, key, parse_list(text or "") if key == "data.exclude" else text)
    return restore(kind, typed(values), checkpoint)


def open_pretrained(values: Values, own: str | None) -> tuple["PretrainedSource", dict[str, str]]:
    """Open what `init_from` names. Also return the config groups that it fixes."""
    for name, entry in built_in().items():
        model = entry.importer and resolve(entry.importer)(full_path(values["init_from"]), values)
        if model:
            return model, {"recipe": name}
    named = {"recipe": own} if own else {}
    recipe = open_run({"run": values["init_from"], "device": "cpu", "data.cache": "null"} | named)
    return recipe, {"recipe": recipe.config.recipe, "size": recipe.config.size}


def find_checkpoint(run: str | None, name: str) -> Path:
    direct = full_path(name)
    if direct.suffix == ".pt" and run is None:
        return direct
    if run is None:
        raise UsageError("Name the run, as in run=runs/my-voice.")
    folder = full_path(run)
    if folder.is_file():
        return folder
    inside = folder if folder.name == "checkpoints" else RunDir(folder).last.parent
    for path in (inside / f"{name}.pt", inside / name, folder / name, direct):
        if path.is_file():
            return path
    present = sorted(path.stem for path in inside.glob("*.pt"))
    if present:
        raise UsageError(
            f"{inside}: has no {name}.pt. Name another checkpoint: {', '.join(present)}."
        )
    runs = sorted(path.parents[1].name for path in folder.glob("*/checkpoints/last.pt"))
    if runs:
        raise UsageError(f"{folder}: holds runs. Name one of them: {some_of(runs)}.")
    raise UsageError(f"{folder}: holds no checkpoints. Name a folder that ampkit-train made.")
