"""What a command line asks `ampkit-train` for: a recipe, and overrides in Hydra's grammar."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from ampkit.cli.composing import Values
from ampkit.cli.overrides import GROUP_NAMES, for_hydra, given_value, key_of, literal
from ampkit.config.schema import convert_like, leaf_types
from ampkit.config.sections import RunConfig
from ampkit.engine.registry import OWN_SECTIONS, is_file_recipe, load_recipe, stored_name
from ampkit.errors import UsageError

_DOTTED = (
    'They take keys with a section, such as "train.max_steps", and new ones such as "model.width" '
    'or "loss.weight". Give any other on the command line.'
)


@dataclass(frozen=True)
class Request:
    overrides: list[str]
    recipe: str | None = None  # As it was typed, if its class has the defaults.
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def _implied(self) -> list[str]:
        """The class's defaults as overrides. They shape a new run, but change no resumed one."""
        given = set(map(key_of, self.overrides))
        return [f"++{key}={literal(x)}" for key, x in self.defaults.items() if key not in given]

    @property
    def in_full(self) -> list[str]:
        """What Hydra composes the config from."""
        return [*self._implied, *self.overrides]

    def keys_given(self, overrides: Sequence[str]) -> list[str]:
        """Return the keys of those of a job's `overrides` that the user typed."""
        implied = self._implied
        return [key_of(override) for override in overrides if override not in implied]

    def complete(self, values: Values) -> Values:
        """Name a user's recipe, and check the settings that are its own."""
        if not self.recipe:
            return values
        for key, default in self.defaults.items():
            section, _, name = key.partition(".")
            if section in OWN_SECTIONS:
                values[section][name] = convert_like(default, values[section][name], key)
        return values | {"recipe": stored_name(self.recipe)}


def read_request(arguments: Sequence[str], *, sweep: bool) -> Request:
    recipe = given_value(arguments, "recipe") or ""
    if not (is_file_recipe(recipe) or "minimal" in recipe.split(",")):
        return Request([for_hydra(argument, sweep=sweep) for argument in arguments])
    if sweep and "," in recipe:
        raise UsageError(f"recipe={recipe}: only mdn_svs and tacotron2 can share a sweep.")
    defaults, types = load_recipe(recipe).defaults, dict(leaf_types(RunConfig))
    for key, value in defaults.items():
        section, _, name = key.partition(".")
        if section in OWN_SECTIONS and name.isidentifier():
            types[key] = list[Any] if isinstance(value, list | tuple) else type(value)
        elif key not in types or "." not in key or key in GROUP_NAMES:
            near = get_close_matches(key, types.keys() - {key}, n=1, cutoff=0.8)
            hint = f"Did you mean {near[0]}?" if near else _DOTTED
            raise UsageError(f"The recipe's defaults cannot set {key}. {hint}")
        if not _is_plain(value):
            raise UsageError(f"The recipe's default for {key} must be a number, text or a list.")
    rest = [for_hydra(x, sweep=sweep, types=types) for x in arguments if key_of(x) != "recipe"]
    return Request(
        [f"recipe={'own' if is_file_recipe(recipe) else recipe}", *rest], recipe, defaults
    )


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
