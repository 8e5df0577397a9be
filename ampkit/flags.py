"""Switches that are on for the length of a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class Flag:
    """Off by default. `with flag():` turns it on in this thread, and `with flag(False):` off."""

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


class Replacement:
    """Replaces a method of another library's class while any thread is in `with replacement():`."""

    def __init__(self, owner: type, name: str, method: Callable[..., Any]) -> None:
        self._owner, self._name, self._method = owner, name, method
        self.stock = getattr(owner, name)
        self._users, self._lock = 0, threading.Lock()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            setattr(self._owner, self._name, self._method if self._users else self.stock)
