"""Applying a function to every tensor in nested containers."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Rebuild `value` with `function` applied to its tensors, keeping each container's type.

    A container whose contents did not change is not copied, so a function that receives it can
    still modify the caller's object.
    """
    if isinstance(value, Tensor):
        return function(value)
    old = _children(value)
    new = {key: map_tensors(function, child) for key, child in old.items()}
    if all(new[key] is child for key, child in old.items()):
        return value
    return _rebuild(value, new)


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return {}


def _rebuild(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        # Named tuples, such as PackedSequence, are built with `_make`.
        make = getattr(value, "_make", type(value))
        return make(list(children.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return children
    rebuilt = copy.copy(value)
    for key, child in children.items():
        if isinstance(value, MutableMapping | list | deque):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # Works on frozen dataclasses too.
    return rebuilt
