"""Finding a recipe's class: a built-in one by its name, or a user's as `path/file.py:Class`.

Only the command line can name a user's file, never a stored one. Nothing here imports torch until
a class is asked for, so that `--help` and mistakes in a command are answered at once.
"""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ampkit.config.defaults import add_new_settings, read_defaults
from ampkit.config.schema import Values, build, choices
from ampkit.config.sections import OWN, OwnConfig, RunConfig
from ampkit.errors import BadFile, UsageError, suggest
from ampkit.io import full_path, open_file

if TYPE_CHECKING:
    from ampkit.engine.recipe import Recipe


@dataclass(frozen=True)
class BuiltIn:
    """A recipe that ships with ampkit. Its parts are named as `module:name` under recipes/."""

    purpose: str  # A one-line description for `--help`.
    recipe: str
    # The recipe's config dataclass. If None, the recipe class's `defaults` are used.
    config: str | None = None
    # The function with which `ampkit-check` makes a `CorpusReport` from a config.
    check: str | None = None
    # The function that loads another program's model from `init_from`, or returns None.
    importer: str | None = None
    # The function that loads another program's vocoder from `vocoder=`, or returns None.
    vocoder_importer: str | None = None
    synthesis_help: str = ""
    export_help: str = ""


def built_in() -> dict[str, BuiltIn]:
    return importlib.import_module("ampkit.recipes").BUILT_IN


def fault_demo() -> str:
    return importlib.import_module("ampkit.recipes").FAULT_DEMO


def resolve(part: str) -> Any:
    """Import one part of a built-in recipe."""
    module, _, name = part.partition(":")
    return getattr(importlib.import_module(f"ampkit.recipes.{module}"), name)


def typed_recipes() -> list[str]:
    """Name the built-in recipes that have typed settings."""
    return [name for name, entry in built_in().items() if entry.config]


def config_class(name: str) -> type[RunConfig]:
    part = None if name.startswith(OWN) else _entry(name).config
    return resolve(part) if part else OwnConfig


def typed(values: Values) -> RunConfig:
    """Check a run's settings against its recipe's schema, and return them as its dataclass."""
    if "recipe" not in values:
        choices = " or ".join(f"recipe={name}" for name in typed_recipes())
        raise UsageError(f"Set {choices}, or name a run to resume with run=.")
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


def source_file(kind: type["Recipe"]) -> tuple[Path, str] | None:
    """Return the file and the class name that the user gave, or None for a built-in recipe."""
    return kind._origin


def recipe_class(name: str) -> type["Recipe"]:
    return resolve(_entry(name).recipe)


def is_file_recipe(text: str) -> bool:
    return ":" in text or text.lower().endswith(".py")


def stored_name(given: str) -> str:
    """Return what a checkpoint calls the recipe: its class, and not where that is kept."""
    return OWN + _split(given)[1] if is_file_recipe(given) else given


def load_recipe(given: str) -> type["Recipe"]:
    if not is_file_recipe(given):
        return recipe_class(given)
    path, name = _split(given)
    open_file(path, None).close()
    from ampkit.engine.recipe import Recipe

    found = {
        key: value
        for key, value in vars(_import(path)).items()
        if inspect.isclass(value) and issubclass(value, Recipe) and value is not Recipe
    }
    if name not in found:
        remedy = suggest(name, found) if found else "Derive its class from ampkit.Recipe."
        raise UsageError(f"{path}: has no Recipe called {name}. {remedy}")
    missing = sorted(found[name].__abstractmethods__)
    if missing:
        raise BadFile(path, f"{name} has no {' and no '.join(missing)} method", "Add it")
    for method, count, form in _forms(found[name]):
        try:
            inspect.signature(method).bind(*[None] * count)
        except TypeError as error:
            raise BadFile(path, f"{name} cannot be called ({error})", f"Write {form}") from None
    found[name]._origin = path, name
    return found[name]


def recipe_of(
    values: dict[str, Any], given: "str | type[Recipe] | None", source: Path
) -> type["Recipe"]:
    """Return the class that `source` was made with, and add to its `values` any new defaults."""
    stored = values["recipe"]
    own = stored.startswith(OWN)
    wanted = f"recipe=path/to/file.py:{stored.removeprefix(OWN)}" if own else f"recipe={stored}"
    if given is None and own:
        cause = "was made with a recipe of its author's, which is never loaded unless you name it"
        raise BadFile(source, cause, f"Add {wanted}")
    name = f"{given.__module__}.py:{given.__name__}" if isinstance(given, type) else given
    if name is not None and stored_name(name) != stored:
        cause = f"was made with {wanted}, and not with recipe={name}"
        raise BadFile(source, cause, "Give that recipe, or name another run")
    kind = given if isinstance(given, type) else load_recipe(given or stored)
    add_new_settings(values, read_defaults(kind.defaults))
    return kind


def _entry(name: str) -> BuiltIn:
    if name not in built_in():
        raise UsageError(f"There is no recipe {name}. {suggest(name, built_in())}")
    return built_in()[name]


def _forms(kind: type["Recipe"]) -> list[tuple[Any, int, str]]:
    """List what is called on the class itself, with its number of arguments and its right form."""
    return [
        (kind, 2, "def __init__(self, config, prepared)"),
        (kind.prepare, 1, "a @classmethod, def prepare(cls, config)"),
    ]


def _split(given: str) -> tuple[Path, str]:
    file, _, name = given.rpartition(":")
    if not (file.lower().endswith(".py") and name.isidentifier()):
        raise UsageError(f"recipe={given} must name a file and a class, as in my_model.py:MyModel.")
    return full_path(file), name


def _import(path: Path) -> ModuleType:
    """Import a file by its own name, so that sibling imports and worker processes work."""
    name, folder = path.stem, str(path.parent)
    if sys.path[0] != folder:
        sys.path.insert(0, folder)
    spec = (
        None if "." in name or name in sys.stdlib_module_names else importlib.util.find_spec(name)
    )
    if not (spec and spec.origin and Path(spec.origin).resolve() == path):
        cause = f"cannot be imported as `{name}`, which has a dot or names another module"
        raise BadFile(path, cause, "Rename the file, as in my_recipe.py")
    try:
        return importlib.import_module(name)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [(Path(x.filename), x.lineno) for x in frames if x.filename.startswith(folder)]
        if isinstance(error, SyntaxError) and error.filename:
            places.append((Path(error.filename), error.lineno))
        file, line = places[-1] if places else (path, None)
        cause = f"raises {type(error).__name__} when it is imported: {error}"
        raise BadFile(file, cause, "Fix it; `python FILE` shows the traceback", line) from error
