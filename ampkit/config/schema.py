"""Checking plain data against config dataclasses, with errors that name the key and a remedy."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from importlib import resources
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from ampkit.errors import UsageError, suggest
from ampkit.io import full_path

T = TypeVar("T")
Values = dict[str, Any]  # Settings as plain data, in nested sections.


@dataclasses.dataclass(frozen=True)
class Rule:
    """A condition on a setting's value, attached to its type with `Annotated`."""

    holds: Callable[[Any], bool]
    demand: str  # Completes "must be ...".
    tidy: Callable[[Any], Any] = lambda value: value


def _is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


Count = Annotated[int, Rule(lambda n: n >= 1, "at least 1")]
Whole = Annotated[int, Rule(lambda n: n >= 0, "at least 0")]
Positive = Annotated[float, Rule(lambda x: x > 0, "above 0")]
NotNegative = Annotated[float, Rule(lambda x: x >= 0, "at least 0")]
Fraction = Annotated[float, Rule(lambda x: 0 <= x < 1, "at least 0 and below 1")]
Encoding = Annotated[str, Rule(_is_encoding, "a text encoding, such as utf-8 or cp932")]
# Paths are made absolute, so that a run can be resumed and scored from any working directory.
PathText = Annotated[str, Rule(bool, "a path", lambda text: str(full_path(text)))]

# Other trainers' names for settings, mapped to ours for "Did you mean" hints.
_ELSEWHERE = {
    **dict.fromkeys(("epochs", "nepochs", "num_epochs"), "train.max_epochs"),
    **dict.fromkeys(("out", "output", "out_dir", "output_path", "resume"), "run"),
    **dict.fromkeys(("data", "dataset", "corpus"), "data.root"),
    **dict.fromkeys(("amp", "use_amp", "mixed_precision"), "precision"),
    "learning_rate": "optimizer.lr",
}
# The metadata of a field that gathers its section's other keys. In plain data they stay inline.
REST = {"rest": True}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Section(dict[str, Any]):
    """Settings that no dataclass describes, to be read by name or as attributes."""

    def __init__(self, values: Any = ()) -> None:
        super().__init__(values)
        for name, value in self.items():
            self[name] = Section(value) if isinstance(value, Mapping) else value

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The recipe's defaults have no setting {name} in this section.")
        return self[name]


def plain_values(config: Any) -> Any:
    """Return a copy of a config, or of any part of one, as plain data. `build` takes that."""
    if dataclasses.is_dataclass(config):
        values: Values = {}
        for field in dataclasses.fields(config):
            value = plain_values(getattr(config, field.name))
            values.update(value if field.metadata == REST else {field.name: value})
        return values
    if isinstance(config, Mapping):
        return {name: plain_values(value) for name, value in config.items()}
    return list(map(plain_values, config)) if isinstance(config, list | tuple) else config


def build(schema: type[T], values: Any, key: str = "") -> T:
    """Return `values` as an instance of `schema`, or raise `UsageError`. `key` is their place."""
    return _convert(schema, values, key)


def leaf_types(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key that `schema` allows, with its bare type, such as `list[str]`."""
    for field in _named_fields(schema).values():
        for option in _options(field.type):
            if dataclasses.is_dataclass(option):
                yield from leaf_types(option, f"{prefix}{field.name}.")
            elif option is not NoneType:
                bare = get_args(option)[0] if get_origin(option) is Annotated else option
                yield prefix + field.name, bare


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested sections, by its dotted key."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def convert_like(default: Any, value: Any, key: str) -> Any:
    """Check a setting of which only the default is known."""
    if type(default) is int and type(value) is float and not value.is_integer():
        raise UsageError(f"{key} is a whole number. For {value}, write its default as {default}.0.")
    if isinstance(default, list):
        if not isinstance(value, list):
            raise _wrong(key, value, "a list, such as [a,b]")
        if len(set(map(type, default))) != 1:
            return value  # An empty or mixed list says nothing about its elements.
        example = list(itertools.chain(*default)) if type(default[0]) is list else default[0]
        return [convert_like(example, element, key) for element in value]
    return _convert(type(default), value, key) if type(default) in _KINDS else value


def assign(values: Values, key: str, value: Any) -> None:
    """Set a dotted key in nested sections."""
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[name] = value


def lookup(values: Any, key: str, default: Any = None) -> Any:
    """Return the value or the section at a dotted key, or `default` if there is none."""
    for name in key.split("."):
        if not isinstance(values, Mapping) or name not in values:
            return default
        values = values[name]
    return values


def discard(values: Values, key: str) -> None:
    """Remove a dotted key if it is there, and the sections that this leaves empty."""
    name, _, rest = key.partition(".")
    if not rest:
        values.pop(name, None)
    elif isinstance(values.get(name), dict):
        discard(values[name], rest)
        if not values[name]:
            del values[name]


def is_within(key: str, names: Iterable[str]) -> bool:
    """Tell whether `names` holds `key`, or a section that it is in."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def choices(group: str) -> list[str]:
    """Name the options of one of the config groups in conf/."""
    files = resources.files("ampkit.conf").joinpath(group).iterdir()
    names = (file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))
    return sorted(name for name in names if name != "own")


def parse_list(value: str) -> list[str]:
    """Read `[a,b]` or `a,b`. The elements stay text, so a song may be named 001."""
    inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    elements = re.findall(r"""\s*("[^"]*"|'[^']*'|(?:\$\{(?:\{[^}]*\}|[^{}])*\}|[^,])+)""", inner)
    return [strip_quotes(element.strip()) for element in elements if element.strip()]


def escaped(value: Any) -> Any:
    """Escape each `${` in a text or a list, so that it is not read as an interpolation."""
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def strip_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def similar_keys(key: str, known: Sequence[str], cutoff: float = 0.6) -> list[str]:
    """Return the settings that `key` may be a mistake for."""
    # Users often get the name right and the section wrong, as in `lr` or `trainer.max_steps`.
    namesakes = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    alias = _ELSEWHERE.get(key.split(".")[-1], "")
    return namesakes or ([alias] if alias in known else get_close_matches(key, known, 1, cutoff))


def unknown_key(key: str, known: Sequence[str]) -> UsageError:
    near = similar_keys(key, known)
    if near:
        hint = f"Did you mean {' or '.join(near)}?"
    else:
        hint = suggest(key, known) if len(known) <= 20 else "See --help."
    return UsageError(f"{key} is not a setting. {hint}")


def _named_fields(kind: Any) -> dict[str, "dataclasses.Field[Any]"]:
    return {field.name: field for field in dataclasses.fields(kind) if field.metadata != REST}


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _convert(kind: Any, value: Any, key: str) -> Any:
    options = _options(kind)
    if value is None and NoneType in options:
        return None
    kind = _pick(options, value)
    origin, arguments = get_origin(kind), get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _convert_section(kind, value, key)
    if origin is Annotated:
        value, rule = _convert(arguments[0], value, key), arguments[1]
        if not rule.holds(value):
            raise _wrong(key, value, rule.demand)
        return rule.tidy(value)
    if origin is Literal:
        if value not in arguments:
            raise UsageError(f"{key}={value} is not a choice. {suggest(str(value), arguments)}")
        return value
    if (origin is dict or kind is Section) and isinstance(value, dict):
        return kind(value)
    if origin is list:
        if not isinstance(value, list):
            raise _wrong(key, value, "a list, such as [a,b]")
        return [_convert(arguments[0], element, key) for element in value]
    return _convert_scalar(kind, value, key)


def _pick(options: tuple[Any, ...], value: Any) -> Any:
    """Choose among a union's sections by their `name`."""
    if isinstance(value, Mapping) and len(options) > 1:
        for option in filter(dataclasses.is_dataclass, options):
            if value.get("name") in get_args(option.__annotations__["name"]):
                return option
    return options[0]


def _convert_section(kind: Any, values: Any, key: str) -> Any:
    prefix = f"{key}." if key else ""
    fields = _named_fields(kind)
    if not isinstance(values, Mapping):
        raise UsageError(f"{key} is a section. Set one of its keys: {', '.join(fields)}.")
    others = {name: value for name, value in values.items() if name not in fields}
    name = min((x for x in others if not _gathers(kind, others[x])), default=None)
    if name:
        if "name" in fields:
            keys = ", ".join(list(fields)[1:])
            raise UsageError(f"{key}={values['name']} has no {prefix}{name}. Its keys are {keys}.")
        raise unknown_key(f"{prefix}{name}", [known for known, _ in leaf_types(kind, prefix)])
    for name in fields.keys() - values.keys():
        # True only for a field with no default, where both attributes are MISSING.
        if fields[name].default is fields[name].default_factory:
            raise UsageError(f"{prefix}{name} has no value. Set it.")
    named = {n: _convert(fields[n].type, v, prefix + n) for n, v in values.items() if n in fields}
    return kind(**named).with_rest(others) if others else kind(**named)


def _gathers(kind: Any, value: Any) -> bool:
    """Tell whether a section's `REST` field takes `value`. A dict of dicts takes only sections."""
    is_section = value is None or isinstance(value, Mapping)
    rest = (field for field in dataclasses.fields(kind) if field.metadata == REST)
    return any(field.type is Section or is_section for field in rest)


def _convert_scalar(kind: type, value: Any, key: str) -> Any:
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():  # 1e5 parses as a float.
        return int(value)
    if kind is str and isinstance(value, bool | int | float):
        raise UsageError(
            f"{key} must be text, not {value!r}. In YAML, put quotes around text such as 001 or no."
        )
    if type(value) is not kind or (type(value) is float and not math.isfinite(value)):
        raise _wrong(key, value, _KINDS.get(kind, "a section"))
    return value


def _wrong(key: str, value: Any, demand: str) -> UsageError:
    return UsageError(f"{key} must be {demand}, not {'null' if value is None else repr(value)}.")
