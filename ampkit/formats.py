"""Versions of stored data, and the migrations that bring an old version up to the current one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Migration = Callable[[dict[str, Any]], dict[str, Any]]


class UnknownVersion(ValueError):
    """Stored data with no version, or with one from a later release."""


@dataclass(frozen=True)
class Format:
    """A versioned file format. To change it, append a migration, which increments the version.

    `migrations[0]` converts version 1 to version 2, and so on. A migration returns a new dict,
    and must not modify its argument.
    """

    name: str
    migrations: Sequence[Migration] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def stamp(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of `data` with the current `format_version` added."""
        return {**data, "format_version": self.version}

    def migrate(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return `stored` in the current format."""
        found = stored.get("format_version")
        if type(found) is not int or not 1 <= found <= self.version:
            raise UnknownVersion(
                f"has format {found}, and this ampkit reads {self.name} formats 1 to {self.version}"
            )
        data = dict(stored)
        for migration in self.migrations[found - 1 :]:
            data = migration(data)
        return self.stamp(data)
