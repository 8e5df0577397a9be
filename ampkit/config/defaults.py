"""A recipe class's `defaults`: the settings that they change, and the ones that they add."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from ampkit.config.schema import Values, assign, flatten, leaf_types, lookup, plain_values
from ampkit.config.sections import RunConfig
from ampkit.errors import UsageError

GROUP_NAMES = ("optimizer.name", "scheduler.name")
_SHARED = dict(leaf_types(RunConfig))
_DOTTED = (
    'They take keys with a section, such as "train.max_steps", and new ones under model, loss or '
    'data, such as "model.width". Give any other on the command line.'
)


def read_defaults(declared: Mapping[str, Any]) -> Values:
    """Check `defaults`, whose keys may be dotted or nested. Return them by dotted key."""
    defaults = dict(flatten(plain_values(declared)))
    for key, value in defaults.items():
        _check_key(key)
        if not _is_plain(value):
            raise UsageError(f"The recipe's default for {key} must be a number, text or a list.")
        if any(other.startswith(f"{key}.") for other in [*defaults, *_SHARED]):
            raise UsageError(f"The recipe's defaults make {key} a value and a section. Rename one.")
    return defaults


def is_own(key: str) -> bool:
    """Tell whether `key` is in a place where a recipe may declare a setting."""
    section, *names = key.split(".")
    is_new = bool(names) and f"{section}.{names[0]}" not in _SHARED
    return section in ("model", "loss", "data") and is_new and all(map(str.isidentifier, names))


def shared_key(key: str) -> str:
    """Return optimizer.lr for an objective's optimizer.NAME.lr, and any other key as it is."""
    section, *names = key.split(".")
    if section == "optimizer" and len(names) == 2 and f"optimizer.{names[0]}" not in _SHARED:
        return key if names[1] == "name" else f"optimizer.{names[1]}"
    return key


def types_of(defaults: Values) -> dict[str, Any]:
    """Return every key of a recipe that has these `defaults`, with its type."""
    return _SHARED | {key: _type_of(value) for key, value in defaults.items() if is_own(key)}


def add_new_settings(values: Values, defaults: Values) -> None:
    """Add the recipe's own settings that `values` lacks, as a run from before they existed does."""
    for key in filter(is_own, defaults):
        assign(values, key, lookup(values, key, defaults[key]))


def _check_key(key: str) -> None:
    section, _, name = key.partition(".")
    if section == "data" and is_own(key):
        # A new key that is one slip away from a shared one would leave that one at its default.
        names = [x.removeprefix("data.") for x in _SHARED if x.startswith("data.")]
        near = get_close_matches(name, names, n=1, cutoff=0.85)
        if near:
            raise UsageError(
                f"The recipe's defaults cannot set {key}. Did you mean data.{near[0]}? If it is a "
                "new setting, give it a name that is less alike."
            )
    elif not (is_own(key) or (name and shared_key(key) in _SHARED and key not in GROUP_NAMES)):
        near = get_close_matches(shared_key(key), _SHARED.keys() - {key}, n=1, cutoff=0.8)
        hint = f"Did you mean {near[0]}?" if near else _DOTTED
        raise UsageError(f"The recipe's defaults cannot set {key}. {hint}")


def _type_of(value: Any) -> Any:
    if isinstance(value, list):
        return list[str] if set(map(type, value)) == {str} else list[Any]
    return type(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
