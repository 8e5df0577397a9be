"""Putting a Python function around one of torch's own kernels."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch


def wrap_kernel(name: str, key: str, wrapper: Callable[..., Any]) -> None:
    """Replace an ATen operator's kernel at a dispatch key, for the rest of the process.

    `wrapper` gets `name`, the replaced kernel, the dispatch keyset, and the operator's arguments.
    """
    kernel = functools.partial(wrapper, name, torch.library.get_kernel(f"aten::{name}", key))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _registrations().impl(name, kernel, key, with_keyset=True, allow_override=True)


@functools.cache
def _registrations() -> torch.library.Library:
    """The cache keeps this alive. torch removes its kernels when it is collected."""
    return torch.library.Library("aten", "IMPL")
