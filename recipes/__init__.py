"""The built-in recipes, by the short names that commands and stored files use."""

from importlib import import_module
from typing import TYPE_CHECKING

from ampkit.engine.config import RunConfig
from ampkit.errors import UsageError, suggest

if TYPE_CHECKING:
    from ampkit.engine.recipe import Recipe

# Name: (config class, recipe class). They are in separate modules, so that settings can be
# checked before torch is loaded.
RECIPES = {
    "mdn_svs": ("SingingConfig", "SingingRecipe"),
    "tacotron2": ("SpeechConfig", "SpeechRecipe"),
}


def config_class(name: str) -> type[RunConfig]:
    if name not in RECIPES:
        raise UsageError(f"There is no recipe {name}. {suggest(name, RECIPES)}")
    return getattr(import_module(f"ampkit.recipes.{name}.config"), RECIPES[name][0])


def recipe_class(name: str) -> type["Recipe"]:
    return getattr(import_module(f"ampkit.recipes.{name}.recipe"), RECIPES[name][1])
