"""Finding a recipe's class: a built-in one by its name, or a user's as `path/file.py:Class`.

Only the command line can name a user's file, never a stored one. Nothing here imports torch until
a class is asked for, so that `--help` and mistakes in a command are answered at once.
"""

import importlib
import importlib.util
import inspect
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ampkit.config.sections import OWN, OwnConfig, RunConfig
from ampkit.errors import BadFile, UsageError, suggest
from ampkit.io import full_path, open_file

if TYPE_CHECKING:
    from ampkit.engine.recipe import Recipe


OWN_SECTIONS = ("model", "loss")  # In which a recipe's defaults make new settings.


@dataclass(frozen=True)
class BuiltIn:
    """A recipe that ships with ampkit. Its parts are named as `module:name` under recipes/."""

    purpose: str  # For `--help`.
    recipe: str
    config: str | None = None  # Its typed settings. Without them, its class's `defaults` serve.
    check: str | None = None  # From a config to a `CorpusReport`, for `ampkit-check`.
    importer: str | None = None  # From `init_from` to another program's model, or to None.
    synthesis_help: str = ""
    export_help: str = ""


def built_in() -> dict[str, BuiltIn]:
    return importlib.import_module("ampkit.recipes").BUILT_IN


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
    if missing := sorted(found[name].__abstractmethods__):
        raise BadFile(path, f"{name} has no {' and no '.join(missing)} method", "Add it")
    for method, count, form in _forms(found[name]):
        try:
            inspect.signature(method).bind(*[None] * count)
        except TypeError as error:
            raise BadFile(path, f"{name} cannot be called ({error})", f"Write {form}") from None
    found[name]._origin = path, name
    return found[name]


def recipe_of(values: dict[str, Any], given: str | None, source: Path) -> type["Recipe"]:
    """Return the class that `source` was made with, and add to its `values` any new defaults."""
    own = (stored := values["recipe"]).startswith(OWN)
    wanted = f"recipe=path/to/file.py:{stored.removeprefix(OWN)}" if own else f"recipe={stored}"
    if given is None and own:
        cause = "was made with a recipe of its author's, which is never loaded unless you name it"
        raise BadFile(source, cause, f"Add {wanted}")
    if given is not None and stored_name(given) != stored:
        cause = f"was made with {wanted}, and not with recipe={given}"
        raise BadFile(source, cause, "Give that recipe, or name another run")
    kind = load_recipe(given) if given else recipe_class(stored)
    for key, default in kind.defaults.items():
        section, _, name = key.partition(".")
        if section in OWN_SECTIONS:
            values[section].setdefault(name, default)
    return kind


def _entry(name: str) -> BuiltIn:
    if name not in built_in():
        raise UsageError(f"There is no recipe {name}. {suggest(name, built_in())}")
    return built_in()[name]


def _forms(kind: type["Recipe"]) -> list[tuple[Any, int, str]]:
    """List what is called before there is a recipe, with its number of arguments."""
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
    """Import it by its own name, so that it finds the files beside it and workers find it."""
    name, folder = path.stem, str(path.parent)
    sys.path[:0] = [folder] * (sys.path[0] != folder)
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
        raise BadFile(file, cause, "Mend it; `python FILE` shows the traceback", line) from error
