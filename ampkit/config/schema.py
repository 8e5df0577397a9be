"""Checking plain data against config dataclasses, with errors that name the key and a remedy."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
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
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Section(dict[str, Any]):
    """Settings that no dataclass describes, to be read by name or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The recipe's defaults have no setting {name} in this section.")
        return self[name]


def plain_values(config: Any) -> dict[str, Any]:
    """Return a config as plain data, which `build` takes."""
    return {
        k: dict(x) if isinstance(x, Section) else x for k, x in dataclasses.asdict(config).items()
    }


def build(schema: type[T], values: Mapping[str, Any]) -> T:
    """Return `values` as an instance of `schema`, or raise `UsageError`."""
    return _convert(schema, values, "")


def leaf_types(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key that `schema` allows, with its bare type, such as `list[str]`."""
    for field in dataclasses.fields(schema):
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
            yield prefix + name, value


def convert_like(default: Any, value: Any, key: str) -> Any:
    """Check a setting of which only the default is known."""
    if type(default) is int and type(value) is float and not value.is_integer():
        raise UsageError(f"{key} is a whole number. For {value}, write its default as {default}.0.")
    return _convert(type(default), value, key) if type(default) in _KINDS else value


def assign(values: Values, key: str, value: Any) -> None:
    """Set a dotted key in nested sections."""
    *sections, name = key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
    values[name] = value


def choices(group: str) -> list[str]:
    """Name the options of one of the config groups in conf/."""
    files = resources.files("ampkit.conf").joinpath(group).iterdir()
    names = (file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))
    return sorted(name for name in names if name != "own")


def parse_list(value: str) -> list[str]:
    """Read `[a,b]` or `a,b`. The elements stay text, so a song may be named 001."""
    inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    elements = re.findall(r"""\s*("[^"]*"|'[^']*'|[^,]+)""", inner)
    return [strip_quotes(element.strip()) for element in elements if element.strip()]


def strip_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def unknown_key(key: str, known: list[str]) -> UsageError:
    # Users often get the name right and the section wrong, as in `lr` or `trainer.max_steps`.
    namesakes = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    alias = _ELSEWHERE.get(key.split(".")[-1], "")
    near = namesakes or ([alias] if alias in known else get_close_matches(key, known, n=1))
    if near:
        hint = f"Did you mean {' or '.join(near)}?"
    else:
        hint = suggest(key, known) if len(known) <= 20 else "See --help."
    return UsageError(f"{key} is not a setting. {hint}")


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
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if not isinstance(values, Mapping):
        raise UsageError(f"{key} is a section. Set one of its keys: {', '.join(fields)}.")
    name = min(values.keys() - fields.keys(), default=None)
    if name:
        if "name" in fields:
            keys = ", ".join(list(fields)[1:])
            raise UsageError(f"{key}={values['name']} has no {prefix}{name}. Its keys are {keys}.")
        raise unknown_key(f"{prefix}{name}", [known for known, _ in leaf_types(kind, prefix)])
    for name in fields.keys() - values.keys():
        # True only for a field with no default, where both attributes are MISSING.
        if fields[name].default is fields[name].default_factory:
            raise UsageError(f"{prefix}{name} has no value. Set it.")
    return kind(**{n: _convert(fields[n].type, v, prefix + n) for n, v in values.items()})


def _convert_scalar(kind: type, value: Any, key: str) -> Any:
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():  # 1e5 parses as a float.
        return int(value)
    if type(value) is not kind or (type(value) is float and not math.isfinite(value)):
        raise _wrong(key, value, _KINDS.get(kind, "a section"))
    return value


def _wrong(key: str, value: Any, demand: str) -> UsageError:
    return UsageError(f"{key} must be {demand}, not {'null' if value is None else repr(value)}.")
