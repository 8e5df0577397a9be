"""The switch between a model's fast path and its plain one, which the harness owns."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_plain = ContextVar("plain_path", default=False)


@contextmanager
def plain_path(enabled: bool = True) -> Iterator[None]:
    """Make forward passes use torch's stock operations, where hooks see every tensor."""
    token = _plain.set(enabled)
    try:
        yield
    finally:
        _plain.reset(token)


def on_plain_path() -> bool:
    return _plain.get()
