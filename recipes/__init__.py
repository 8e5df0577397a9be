"""The built-in recipes, by the short names that commands and stored files use."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ampkit.config.sections import OWN, OwnConfig, RunConfig
from ampkit.data.stats import Survey
from ampkit.errors import UsageError, suggest

if TYPE_CHECKING:
    from ampkit.engine.recipe import Recipe

_CLASSES = {
    "mdn_svs": ("mdn_svs.recipe", "SingingRecipe"),
    "tacotron2": ("tacotron2.recipe", "SpeechRecipe"),
    "minimal": ("minimal", "Minimal"),
}
# These have a corpus reader and typed settings, in modules that load no torch.
SURVEYED = {"mdn_svs": "SingingConfig", "tacotron2": "SpeechConfig"}


def config_class(name: str) -> type[RunConfig]:
    if name in SURVEYED:
        return getattr(import_module(f"ampkit.recipes.{name}.config"), SURVEYED[name])
    if name in _CLASSES or name.startswith(OWN):
        return OwnConfig
    raise _unknown(name)


def recipe_class(name: str) -> type["Recipe"]:
    if name not in _CLASSES:
        raise _unknown(name)
    module, kind = _CLASSES[name]
    return getattr(import_module(f"ampkit.recipes.{module}"), kind)


def surveyor(name: str) -> Callable[[Any], Survey]:
    return import_module(f"ampkit.recipes.{name}.survey").survey


def _unknown(name: str) -> UsageError:
    return UsageError(f"There is no recipe {name}. {suggest(name, _CLASSES)}")
