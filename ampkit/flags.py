"""Switches that are on for the length of a `with` block, in the thread that runs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Flag:
    """Off by default. `with flag():` turns it on, and `with flag(False):` off."""

    def __init__(self, name: str) -> None:
        self._value = ContextVar(name, default=False)

    @contextmanager
    def __call__(self, enabled: bool = True) -> Iterator[None]:
        token = self._value.set(enabled)
        try:
            yield
        finally:
            self._value.reset(token)

    def is_on(self) -> bool:
        return self._value.get()
