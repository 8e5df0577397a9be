"""Reading `key=value` arguments as the shell delivers them, and quoting them for Hydra."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from importlib import resources
from pathlib import Path
from types import NoneType
from typing import Any, get_origin

from hydra.core.override_parser.types import Quote, QuotedString

from ampkit.cli.hydra_app import Values
from ampkit.config.schema import convert_like, leaf_types, unknown_key
from ampkit.config.sections import RunConfig
from ampkit.engine.registry import (
    OWN_SECTIONS,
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
    """Return every key of the singing and speech recipes, with its type."""
    return dict(leaf for name in typed_recipes() for leaf in leaf_types(config_class(name)))


def choices(group: str) -> list[str]:
    files = resources.files("ampkit.conf").joinpath(group).iterdir()
    names = (file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))
    return sorted(name for name in names if name != "own")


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
    if key.startswith("-") and (bare := key.lstrip("-").replace("-", "_")) in known:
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
    return key, _unquote(value)


def parse_list(value: str) -> list[str]:
    """Read `[a,b]` or `a,b`. The elements stay text, so a song may be named 001."""
    inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    elements = re.findall(r"""\s*("[^"]*"|'[^']*'|[^,]+)""", inner)
    return [_unquote(element.strip()) for element in elements if element.strip()]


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
    if types.get(key) is NoneType and not _NOT_TEXT.fullmatch(value):  # A default of None.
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
        digits = " A number takes no commas." * bool(re.fullmatch(r"\d{1,3}(,\d{3})+", value))
        raise UsageError(
            f"{key}={value} gives several values.{digits} To try each, add --multirun."
        )
    # With ++, Hydra takes a key that only the stored config of a resumed run has.
    return f"{key}={value}" if key in GROUPS else f"++{key}={value}"


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _quote(text: str) -> str:
    # OmegaConf expands ${...} even in quotes, unless it and the backslashes before are escaped.
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(escaped, Quote.single).with_quotes()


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
