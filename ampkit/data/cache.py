"""A folder of results named by the content and settings that they were computed from."""

import functools
import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import platformdirs
from numpy.typing import NDArray

from ampkit import limits
from ampkit.errors import UsageError
from ampkit.files import atomic_write, open_file, write_text

_MARK = ".ampkit-cache"

C = TypeVar("C")
P = ParamSpec("P")
T = TypeVar("T")


def once_a_run(read: Callable[Concatenate[C, P], T]) -> Callable[Concatenate[C, P], T]:
    """Keep the first result for as long as the first argument, a run's config, lives.

    The other arguments may only help to find that same result.
    """
    results: dict[int, T] = {}

    @functools.wraps(read)
    def kept(config: C, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if id(config) not in results:
            results[id(config)] = read(config, *args, **kwargs)
            weakref.finalize(config, results.pop, id(config))
        return results[id(config)]

    return kept


def cache_root(configured: str | None) -> Path:
    return Path(configured) if configured else platformdirs.user_cache_path("ampkit")


def mark_cache(root: Path) -> None:
    """Note that the user has chosen this folder. One that is read-only goes unmarked."""
    with suppress(UsageError):
        if not is_marked(root):
            write_text(root / _MARK, "ampkit keeps features here. They can be deleted.\n")


def is_marked(root: Path) -> bool:
    return os.path.isfile(root / _MARK)  # noqa: PTH113 (Path.is_file may raise.)


def file_digest(file: Path) -> str:
    with open_file(file, limits.AUDIO_BYTES) as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def entry_path(root: Path, kind: str, settings: Mapping[str, Any], files: Iterable[Path]) -> Path:
    """Name the JSON record for `files`. `kind` carries a version, raised when results change."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for file in files:
        digest.update(bytes.fromhex(file_digest(file)))
    return root / kind / f"{digest.hexdigest()[:32]}.json"


def load_entry(path: Path) -> Any | None:
    """Return a stored record, or None if it has to be computed (again)."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def store_entry(path: Path, record: Any) -> None:
    write_text(path, json.dumps(record))


def load_array_entry(path: Path) -> dict[str, Any] | None:
    """Return the record, unless it or the .npy file beside it is absent or cut short."""
    record, array = load_entry(path), path.with_suffix(".npy")
    whole = record and array.is_file() and array.stat().st_size == record.pop("bytes")
    return record if whole else None


def store_array_entry(path: Path, array: NDArray[Any], record: Mapping[str, Any]) -> None:
    with atomic_write(path.with_suffix(".npy")) as file:
        np.save(file, array)
        size = file.tell()
    store_entry(path, {**record, "bytes": size})
