"""Reading `key=value` arguments as the shell delivers them, and quoting them for Hydra."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from types import NoneType
from typing import Any, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from ampkit.config.defaults import shared_key
from ampkit.config.schema import choices, escaped, leaf_types, parse_list, strip_quotes, unknown_key
from ampkit.engine.registry import config_class, is_file_recipe, typed_recipes
from ampkit.errors import UsageError

GROUPS = ("recipe", "size", "precision", "optimizer", "scheduler", "debug")
_FOLDERS = ("run", "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
_NOT_TEXT = re.compile(r"\[.*\]|true|false|null|[-+\d.e,]+")
_SWEEP_CALL = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag|int|float|str)\(.*\)")
# Text that Hydra reads as text without quotes.
_BARE = re.compile(r"(?!(true|false|null|inf|nan)$|\.\d)[a-z_./][\w./:-]*", re.ASCII | re.I)


def key_types() -> dict[str, Any]:
    """Return every key of the built-in recipes that have typed settings, with its type."""
    return dict(leaf for name in typed_recipes() for leaf in leaf_types(config_class(name)))


def given_value(arguments: Iterable[str], key: str) -> str | None:
    """Return the last value that the command line gives to `key`."""
    return dict(split_argument(x, [key]) for x in arguments if key_of(x) == key).get(key)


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


def parse(override: str) -> Override:
    """Parse one override in Hydra's grammar."""
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        raise UsageError(f"{override}: this value cannot be read. See --help.") from error


def for_hydra(argument: str, *, sweep: bool, types: Mapping[str, Any] | None = None) -> str:
    """Add the quotes and brackets that Hydra needs to read an argument as the user meant it."""
    if argument.startswith("~") and "=" not in argument:
        return argument
    types = types or key_types()
    key, (written, equals, typed) = key_of(argument), argument.partition("=")
    if not equals or key.startswith("-"):
        split_argument(argument, [*types, *GROUPS])  # This raises, and says how to write it.
    value, kind = strip_quotes(typed), types.get(shared_key(key.lstrip("~")))
    if key in GROUPS:
        kind = str if key == "recipe" and is_file_recipe(value) else None
    if key in _FOLDERS:
        value = value if value == "null" else _quoted(value)
    elif key.startswith(("hydra.", "hydra/")):
        return argument
    elif kind is str or (kind is NoneType and not _NOT_TEXT.fullmatch(value)):
        value = _text(value, sweep)
    elif get_origin(kind) is list:
        value = _list(value, sweep, of_text=kind == list[str])
    elif kind is None:
        value = _untyped(typed, sweep)
    if not sweep and parse(f"{written}={value}").is_sweep_override():
        digits = " A number takes no commas." if re.fullmatch(r"\d{1,3}(,\d{3})+", value) else ""
        raise UsageError(f"{argument} gives several values.{digits} To try each, add --multirun.")
    return f"{written}={value}"


def _text(value: str, sweep: bool) -> str:
    if value == "null":
        return value
    if os.path.exists(value):  # noqa: PTH110 (Path.exists may raise.)
        return _quoted(escaped(value))
    if _SWEEP_CALL.fullmatch(value) and value.startswith("choice("):
        # Hydra's choice() would drop the quotes, and a plain a,b keeps them.
        return _joined(value.removeprefix("choice(")[:-1])
    if _SWEEP_CALL.fullmatch(value) and sweep:
        return value
    return _joined(value) if sweep and "," in value else _quoted(value)


def _list(value: str, sweep: bool, *, of_text: bool) -> str:
    if _SWEEP_CALL.fullmatch(value) and value.startswith("choice(["):
        return _list(value.removeprefix("choice(")[:-1], True, of_text=of_text)
    if _SWEEP_CALL.fullmatch(value) or re.fullmatch(r"\$\{[^,]*\}", value):
        return value
    if not of_text:
        return value if value.startswith(("[", "${")) else f"[{value}]"
    lists = re.split(r"(?<=\]), *(?=\[)", value) if sweep else [value]
    return ",".join(f"[{'' if text == 'null' else _joined(text)}]" for text in lists)


def _untyped(value: str, sweep: bool) -> str:
    """Leave a group's or a helper's value to Hydra, unless it can only be text."""
    try:
        is_sentence = parse(f"key={value}").is_sweep_override() and not sweep and ", " in value
    except UsageError:
        is_sentence = True
    return _text(value, sweep) if is_sentence else value


def _joined(texts: str) -> str:
    return ",".join(text if text == "null" else _quoted(text) for text in parse_list(texts))


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else QuotedString(text, Quote.single).with_quotes()
