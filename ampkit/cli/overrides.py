"""Reading `key=value` arguments as the shell delivers them, and quoting them for Hydra."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from types import NoneType
from typing import Any, get_origin

from hydra.core.override_parser.types import Quote, QuotedString

from ampkit.config.schema import (
    Values,
    choices,
    convert_like,
    leaf_types,
    parse_list,
    strip_quotes,
    unknown_key,
)
from ampkit.config.sections import RunConfig
from ampkit.engine.registry import (
    OWN_SECTIONS,
    built_in,
    config_class,
    is_file_recipe,
    load_recipe,
    stored_name,
    typed_recipes,
)
from ampkit.errors import UsageError, suggest

GROUPS = ("recipe", "size", "precision", "optimizer", "scheduler", "debug")
GROUP_NAMES = ("optimizer.name", "scheduler.name")
_NOT_TEXT = re.compile(r"\[.*\]|true|false|null|[-+\d.e,]+")


_DOTTED = (
    'They take keys with a section, such as "train.max_steps", and new ones such as "model.width" '
    'or "loss.weight". Give any other on the command line.'
)


def key_types() -> dict[str, Any]:
    """Return every key of the built-in recipes that have typed settings, with its type."""
    return dict(leaf for name in typed_recipes() for leaf in leaf_types(config_class(name)))


def given_value(arguments: Iterable[str], key: str) -> str | None:
    """Return the last value that the command line gives to `key`."""
    return dict(split_argument(x, [key]) for x in arguments if key_of(x) == key).get(key)


def literal(value: Any) -> str:
    """Write a plain value as Hydra reads it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(literal, value))}]"
    return _quote(value) if isinstance(value, str) else json.dumps(value)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def split_argument(argument: str, known: Collection[str]) -> tuple[str, str]:
    """Return a known key, and its value without one pair of enclosing quotes."""
    key, value = key_of(argument), argument.partition("=")[2]
    bare = key.lstrip("-").replace("-", "_")
    if key.startswith("-") and bare in known:
        raise UsageError(f"{argument}: keys have no dashes. Write {bare}={value or 'VALUE'}.")
    if "=" not in argument or key.startswith("-"):
        keys = ["recipe"] if argument in choices("recipe") else ["run", "data.root"]
        if keys == ["recipe"] or os.path.isdir(argument):  # noqa: PTH112 (Path.is_dir may raise.)
            forms = " or ".join(f"{key}={argument}" for key in keys if key in known)
            raise UsageError(f"{argument!r} needs a key. Write {forms or 'one'}, and see --help.")
        raise UsageError(
            f"{argument!r} is not of the form key=value. Put quotes around a value that has "
            "spaces in it, and see --help."
        )
    if key not in known:
        raise unknown_key(key, list(known))
    return key, strip_quotes(value)


def for_hydra(argument: str, *, sweep: bool, types: Mapping[str, Any] | None = None) -> str:
    """Check an argument's key, and write it so that Hydra reads what the user meant."""
    if key_of(argument).startswith(("hydra.", "hydra/")):
        return argument
    types = types or key_types()
    key, value = split_argument(argument, dict.fromkeys([*types, *GROUPS]))
    if key in GROUPS:
        names = value.split(",")
        for name in names:
            if name not in choices(key):
                raise UsageError(f"{key}={name} is not a choice. {suggest(name, choices(key))}")
    if key in GROUP_NAMES:
        raise UsageError(f"{key} follows from its group. Write {key.split('.')[0]}={value}.")
    # A key whose default is None has no type, so its value is read as text.
    if types.get(key) is NoneType and not _NOT_TEXT.fullmatch(value):
        types = {key: str}
    if types.get(key) == list[str]:
        lists = re.split(r"(?<=\]),(?=\[)", value) if sweep else [value]
        parsed = (parse_list("" if text == "null" else text) for text in lists)
        value = ",".join(f"[{','.join(map(_quote, each))}]" for each in parsed)
    elif get_origin(types.get(key)) is list and not value.startswith(("[", "${")):
        value = f"[{value}]"
    elif types.get(key) is str and key not in GROUPS and value != "null":
        several = sweep and key != "run" and not Path(value).exists()
        value = ",".join(map(_quote, parse_list(value) if several else [value]))
    elif "," in value and not sweep and not value.startswith(("[", "${")):
        digits = " A number takes no commas." if re.fullmatch(r"\d{1,3}(,\d{3})+", value) else ""
        raise UsageError(
            f"{key}={value} gives several values.{digits} To try each, add --multirun."
        )
    # Prefix ++, so that Hydra also accepts keys that exist only in a resumed run's stored config.
    return f"{key}={value}" if key in GROUPS else f"++{key}={value}"


def _quote(text: str) -> str:
    # Escape ${ and any backslashes before it, since OmegaConf expands ${...} even in quotes.
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(escaped, Quote.single).with_quotes()


@dataclass(frozen=True)
class Request:
    """What a command line asks `ampkit-train` for: a recipe, and overrides in Hydra's grammar."""

    overrides: list[str]
    # The recipe's name as the user typed it. Set only if its defaults come from its class.
    recipe: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def _implied(self) -> list[str]:
        """The class's defaults as overrides. They apply to a new run, not to a resumed one."""
        given = set(map(key_of, self.overrides))
        return [f"++{key}={literal(x)}" for key, x in self.defaults.items() if key not in given]

    @property
    def in_full(self) -> list[str]:
        """What Hydra composes the config from."""
        return [*self._implied, *self.overrides]

    def keys_given(self, overrides: Sequence[str]) -> list[str]:
        """Return the keys in `overrides` that the user typed, and not the class's defaults."""
        implied = self._implied
        return [key_of(override) for override in overrides if override not in implied]

    def complete(self, values: Values) -> Values:
        """For a user's recipe, add its name to `values` and check its own settings."""
        if not self.recipe:
            return values
        for key, default in self.defaults.items():
            section, _, name = key.partition(".")
            if section in OWN_SECTIONS:
                values[section][name] = convert_like(default, values[section][name], key)
        return values | {"recipe": stored_name(self.recipe)}


def read_request(arguments: Sequence[str], *, sweep: bool) -> Request:
    recipe = given_value(arguments, "recipe") or ""
    untyped = built_in().keys() - set(typed_recipes())
    if not (is_file_recipe(recipe) or untyped.intersection(recipe.split(","))):
        return Request([for_hydra(argument, sweep=sweep) for argument in arguments])
    if sweep and "," in recipe:
        raise UsageError(
            f"recipe={recipe}: only {' and '.join(typed_recipes())} can share a sweep."
        )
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
