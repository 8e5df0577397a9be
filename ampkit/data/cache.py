"""The feature cache, named by content and settings, and the workers that fill it."""

import hashlib
import json
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import platformdirs
from numpy.typing import NDArray

from ampkit import limits
from ampkit.audio.io import AudioInfo, probe
from ampkit.data import index
from ampkit.data.stamps import BY_CONTENT
from ampkit.errors import BadFile, UsageError
from ampkit.io import encode_array, open_file, write_bytes, write_text

log = logging.getLogger(__name__)

_MARK = ".ampkit-cache"
_MOST_WORKERS = 61  # The limit of a process pool on Windows.

T = TypeVar("T")


def cache_root(configured: str | None) -> Path:
    return Path(configured) if configured else platformdirs.user_cache_path("ampkit")


def mark_cache(root: Path) -> None:
    """Mark a folder as a cache that the user chose, unless it is read-only."""
    with suppress(UsageError):
        if not is_marked(root):
            write_text(root / _MARK, "ampkit keeps features here. They can be deleted.\n")


def is_marked(root: Path) -> bool:
    return os.path.isfile(root / _MARK)  # noqa: PTH113 (Path.is_file may raise.)


def file_digest(file: Path) -> str:
    """Hash a file. Within `index.remembered`, one that has not changed is not read again."""
    return index.fact(file, "sha256", lambda: _hash(file))


def audio_info(file: Path) -> AudioInfo:
    """Probe a file. Within `index.remembered`, one that has not changed is not read again."""
    return AudioInfo(*index.fact(file, "header", lambda: astuple(probe(file))))


def entry_path(root: Path, kind: str, settings: Mapping[str, Any], files: Iterable[Path]) -> Path:
    """Name the JSON record for `files`. `kind` carries a version, raised when results change."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for file in files:
        digest.update(bytes.fromhex(file_digest(file)))
    return root / kind / f"{digest.hexdigest()[:32]}.json"


def load_entry(path: Path) -> Any | None:
    """Return a stored record, or None if it is absent or damaged and has to be computed."""
    try:
        stored = json.loads(path.read_bytes())
        return stored["record"] if stored["sha256"] == _record_digest(stored["record"]) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def store_entry(path: Path, record: Any) -> None:
    write_text(path, json.dumps({"sha256": _record_digest(record), "record": record}))


def load_array_entry(path: Path) -> dict[str, Any] | None:
    """Return the record, with the `digest` of the .npy file beside it, if both are as stored."""
    array = path.with_suffix(".npy")
    record = index.recall(path, "record")
    if record and index.recall(array, "sha256") == record["digest"]:
        return dict(record)
    record = load_entry(path)
    with suppress(BadFile):
        if record and _hash(array) == record["digest"]:
            index.learn(path, "record", dict(record))
            index.learn(array, "sha256", record["digest"])
            return record
    _unwatch(path)
    return None


def store_array_entry(path: Path, array: NDArray[Any], record: Mapping[str, Any]) -> None:
    raw = encode_array(array)
    _unwatch(path)
    write_bytes(path.with_suffix(".npy"), raw)
    store_entry(path, {**record, "digest": hashlib.sha256(raw).hexdigest()})


def read_array(
    path: Path, source: Path, locate: Callable[[Path], Path], compute: Callable[[], object]
) -> NDArray[Any]:
    """Memory-map an entry's array. If the cache was cleared mid-run, `compute` it again.

    `locate` takes the cache's root, and names the entry for `source` as that file is now.
    """
    with suppress(OSError, ValueError, EOFError):
        return np.load(path.with_suffix(".npy"), mmap_mode="r")
    if not source.is_file() or locate(path.parents[1]) != path:
        cause = "is missing or has changed, and its features are gone from the cache"
        raise BadFile(source, cause, "Run the command again, which reads the corpus afresh")
    log.warning("Features are gone from the cache, %s, and are computed again.", path.parents[1])
    compute()
    return np.load(path.with_suffix(".npy"), mmap_mode="r")


def gone_from_cache(entry: Path) -> BadFile:
    remedy = "Run the command again, which computes it afresh"
    return BadFile(entry.with_suffix(".npy"), "is gone from the cache", remedy)


def _unwatch(entry: Path) -> None:
    index.unwatch_file(entry)
    index.unwatch_file(entry.with_suffix(".npy"))


def _hash(file: Path) -> str:
    stamp = index.watch_file(file)
    if stamp.startswith(BY_CONTENT):
        return stamp.removeprefix(BY_CONTENT)
    with open_file(file, limits.AUDIO_BYTES) as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _record_digest(record: Any) -> str:
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()


def usable_cores() -> int:
    # Containers and Slurm jobs may use only some of the machine's cores.
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def run_jobs(jobs: Mapping[str, Callable[[], T]], workers: int) -> Iterator[tuple[str, T]]:
    """Yield (name, result) as picklable jobs finish. One worker means this process."""
    workers = min(workers, len(jobs), _MOST_WORKERS)
    if workers <= 1:
        yield from ((name, job()) for name, job in jobs.items())
        return
    others = set(multiprocessing.active_children())
    # Always spawn: Windows and macOS need it, and forking is unsafe once torch has started threads.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=_start_worker) as pool:
        waiting = {pool.submit(job): name for name, job in jobs.items()}
        try:
            for future in as_completed(list(waiting)):
                yield waiting[future], future.result()
                del waiting[future]
        except BrokenProcessPool as error:
            suspects = ", ".join(list(waiting.values())[:workers])
            raise UsageError(
                f"A worker process died while preparing {suspects}, probably out of memory. "
                "Finished work is kept: repeat the command with data.prepare_workers=1."
            ) from error
        finally:
            # After an interruption, end the workers, since their jobs may take minutes.
            if waiting:
                for process in set(multiprocessing.active_children()) - others:
                    process.terminate()


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
