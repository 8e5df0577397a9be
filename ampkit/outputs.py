"""Overwrite protection: ampkit replaces or deletes only files that it wrote and nobody has edited.

Every write and delete outside the cache goes through this module. Before a file is written, its
name and SHA-256 are appended to a log, called the record. A run or an export keeps its record in
its own folder, so the folder can be moved. The record for any other folder is kept in the user's
state directory, so no extra file appears beside the output.
"""

import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from ampkit.errors import BadFile, UsageError, some_of
from ampkit.flags import Flag
from ampkit.formats import Format
from ampkit.io import is_litter, unwritable, write_bytes

log = logging.getLogger(__name__)

RECORD = ".ampkit-files"

_FORMAT = Format("record of files")
# `overwrite=true` turns this on. It allows replacing users' files, but never deleting them.
overwriting = Flag("overwrite")
may_overwrite = overwriting.is_on
# A cache of the records: record path -> file name -> the digests written under that name.
_known: dict[Path, dict[str, set[str]]] = {}


class WouldOverwrite(UsageError):
    """Raised when an output would replace a file that the user created or edited."""


def claim(paths: Iterable[Path]) -> None:
    """Raise `WouldOverwrite` if any of `paths` is a user's file. Call this before starting work."""
    theirs = [] if may_overwrite() else [str(path) for path in paths if is_theirs(path)]
    if theirs:
        raise WouldOverwrite(
            f"{some_of(theirs)}: would be replaced, but ampkit replaces only files that it wrote "
            "and nobody has edited. Move yours, write somewhere else, or set overwrite=true."
        )


def claim_export(out: Path, manifest: str, names: Iterable[str]) -> None:
    """Check that the files `names` may be exported to `out`, and start its record.

    `out` must be new, empty, or an earlier export, which is recognised by its `manifest` file.
    """
    in_use = out.is_dir() and not all(is_litter(x.name) for x in out.iterdir())
    if out.is_file() or (in_use and not (out / manifest).is_file() and not may_overwrite()):
        raise BadFile(out, "exists, and is not an earlier export", "Set out to a new folder")
    claim(out / name for name in names)
    start_record(out)


def start_record(folder: Path, ours: Iterable[Path] = ()) -> None:
    """From now on, record what is written under `folder` in the folder itself.

    If there is no record yet, it starts with the files that are known to be `ours`.
    """
    if not (folder / RECORD).exists():
        files = filter(Path.is_file, ours)
        rows = (_row(path.relative_to(folder).as_posix(), _digest(path)) for path in files)
        write_bytes(folder / RECORD, "".join(rows).encode())


def is_theirs(path: Path) -> bool:
    """Tell whether `path` is the user's: it exists, and is not exactly what ampkit wrote."""
    if not os.path.lexists(path):
        return False
    if not path.is_file():
        return True
    # An empty file may be replaced: it is often a temporary file that reserves the name.
    if path.stat().st_size == 0:
        return False
    return not (was_written(path) and _is_recorded(path, _digest(path)))


def was_written(path: Path) -> bool:
    """Tell whether ampkit has ever written a file of this name, whatever it holds now."""
    return _is_recorded(path, None)


def write(path: Path, content: bytes | memoryview | str) -> None:
    """Write and record a file atomically, unless it is the user's. Text is saved as UTF-8."""
    raw = content.encode() if isinstance(content, str) else content
    claim([path])
    # Record before writing. If the process is killed in between, the file still has its old
    # content, whose digest is also in the record.
    _record(path, hashlib.sha256(raw).hexdigest())
    write_bytes(path, raw)


def shorten(path: Path, content: bytes) -> None:
    """Like `write`, but truncate the file in place if it begins with `content`.

    Windows cannot replace a file that another program has open, such as a log that is watched.
    """
    if not (path.is_file() and path.read_bytes().startswith(content)):
        write(path, content)
        return
    claim([path])
    _record(path, hashlib.sha256(content).hexdigest())
    try:
        os.truncate(path, len(content))
    except OSError as error:
        raise unwritable(path, error) from error


def remove(path: Path) -> None:
    """Delete `path` if it is as ampkit wrote it, and otherwise leave it."""
    if was_written(path) and not is_theirs(path):
        path.unlink(missing_ok=True)


def adopt(path: Path) -> None:
    """Record a file as ampkit's when it was created or appended to without `write`."""
    if path.is_file():
        digest = _digest(path)
        if not _is_recorded(path, digest):
            _record(path, digest)


def free_name(path: Path, label: str) -> Path:
    """Return the first unused path of NAME.label, NAME.label2, NAME.label3 and so on."""
    names = (f"{path.name}.{label}{n if n > 1 else ''}" for n in itertools.count(1))
    return next(x for x in map(path.with_name, names) if not os.path.lexists(x))


def set_aside(path: Path, label: str) -> Path:
    """Rename a file so that ampkit can reuse its name. Return the new path."""
    kept = free_name(path, label)
    try:
        return path.rename(kept)
    except OSError as error:
        raise unwritable(kept, error) from error


@contextmanager
def delegating(paths: Iterable[Path]) -> Iterator[None]:
    """Let a user's own code write to `paths`, each a file or a folder, and record what it wrote.

    That code could write any name in a folder, so every file already there must be ampkit's.
    """
    roots = list(paths)
    before = _times(roots)
    claim(before)
    try:
        yield
    finally:
        for path, times in _times(roots).items():
            if before.get(path) != times:
                adopt(path)


@dataclass(frozen=True)
class _Entry:
    """A record file, and the name under which it would list a given file."""

    record: Path
    name: str

    def holds(self, digest: str | None) -> bool:
        digests = _known.get(self.record, {}).get(self.name, set())
        return digest in digests if digest else bool(digests)


def _entries(path: Path) -> list[_Entry]:
    """Return every record that may list `path`, nearest first. New rows go to the first."""
    folder = path.parent.resolve()
    owners = (x for x in (folder, *folder.parents) if os.path.isfile(x / RECORD))  # noqa: PTH113
    inside = [_Entry(x / RECORD, (folder / path.name).relative_to(x).as_posix()) for x in owners]
    key = hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
    return [*inside, _Entry(platformdirs.user_state_path("ampkit") / "files" / key, path.name)]


def _is_recorded(path: Path, digest: str | None) -> bool:
    entries = _entries(path)
    if not any(entry.holds(digest) for entry in entries):
        # Read the records again, since another process may have added to them.
        for entry in entries:
            _known[entry.record] = _read(entry.record)
    return any(entry.holds(digest) for entry in entries)


def _read(record: Path) -> dict[str, set[str]]:
    """Parse a record. Unreadable lines are ignored, so their files count as the user's."""
    found: dict[str, set[str]] = {}
    with suppress(OSError):
        for line in record.read_bytes().splitlines():
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                row = _FORMAT.migrate(json.loads(line))
                found.setdefault(row["file"], set()).add(row["sha256"])
    return found


def _record(path: Path, digest: str) -> None:
    entry = _entries(path)[0]
    try:
        _append(entry.record, _row(entry.name, digest))
    except OSError as error:
        if entry.record.name == RECORD:
            raise unwritable(path, error) from error
        message = "%s Replacing this command's outputs later will need overwrite=true."
        log.warning(message, unwritable(entry.record.parent, error))
    _known.setdefault(entry.record, {}).setdefault(entry.name, set()).add(digest)


def _row(name: str, digest: str) -> str:
    # Start with the newline, so that a row truncated by a full disk cannot corrupt the next one.
    return "\n" + json.dumps(_FORMAT.stamp({"file": name, "sha256": digest}))


def _append(record: Path, text: str) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    with record.open("a", encoding="ascii") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _times(roots: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    """Return the mtime and ctime of every file under `roots`."""
    paths = (path for root in roots for path in (root, *root.rglob("*")))
    files = (path for path in paths if path.is_file() and not is_litter(path.name))
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in files}
