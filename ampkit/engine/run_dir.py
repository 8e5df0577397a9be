"""A run's folder, and the files in it."""

import itertools
import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ampkit import outputs
from ampkit.config.schema import escaped
from ampkit.config.sections import OWN
from ampkit.errors import UsageError
from ampkit.io import remove_partial_files, unwritable

FORMAT_VERSION = 1
_HEADER = "# A record of this run's settings. To change one, resume with an override.\n"
_EXPONENT = re.compile(
    r"[-+]?[\d_.]+[eE][-+]?\d+"
)  # Hydra takes 1e3 for a number; PyYAML does not.
_NUMBERED = re.compile(r"step-\d{8,}\.pt")
_INCIDENT = re.compile(r"step-\d{8,}-\w+\.pt")


def new_run_path(name: str) -> Path:
    """Name a folder under runs/ that does not exist yet."""
    stem = Path("runs", f"{name.removeprefix(OWN)}-{time.strftime('%Y%m%d-%H%M%S')}").resolve()
    candidates = itertools.chain([stem], (Path(f"{stem}-{n}") for n in itertools.count(2)))
    return next(path for path in candidates if not path.exists())


@contextmanager
def temporary_if_empty(folder: Path) -> Iterator[None]:
    """Make `folder`. Afterwards, remove it and its new parents if nothing was put in them."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from error
    try:
        yield
    finally:
        with suppress(OSError):
            for path in created:
                path.rmdir()


def to_json(values: Mapping[str, Any], indent: int | None = None) -> str:
    """Return `values` as JSON, with null for NaN and inf."""

    def strict(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: strict(inner) for key, inner in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(values), indent=indent) + "\n"


class RunDir:
    """The paths in a run's folder, its lock, and its config.yaml and summary.json."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last = path / "checkpoints" / "last.pt"
        self.best = path / "checkpoints" / "best.pt"
        self.incidents = path / "incidents"
        self.metrics = path / "metrics.jsonl"
        self.samples = path / "samples"
        self.tensorboard = path / "tensorboard"
        self._config = path / "config.yaml"
        self._summary = path / "summary.json"

    def checkpoints(self) -> list[Path]:
        """Return the checkpoints that exist, last.pt first."""
        paths = (self.last, *self.numbered_checkpoints(), self.best)
        return [path for path in paths if path.is_file()]

    def numbered_checkpoints(self) -> list[Path]:
        return sorted(_matching(self.last.parent, _NUMBERED))

    def numbered(self, step: int) -> Path:
        return self.last.with_name(f"step-{step:08}.pt")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. If no checkpoint is written, no folder is left behind."""
        with temporary_if_empty(self.path), self._lock():
            self._check_nothing_would_be_lost()
            # Delete the large, half-written files that a killed process may have left.
            for folder in (self.last.parent, self.incidents):
                remove_partial_files(folder)
            yield

    @contextmanager
    def _lock(self) -> Iterator[None]:
        lock = FileLock(self.path / ".ampkit-lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UsageError(
                f"{self.path}: another process is training here. Stop it, or choose another run."
            ) from None
        except OSError as error:
            raise unwritable(self.path, error) from error
        try:
            yield
        finally:
            lock.release()
            if not self.checkpoints():
                with suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)

    def claim_files(self, sample_files: Sequence[str]) -> None:
        """Refuse, before any work, if the run would replace a file of the user's."""
        samples = (path for pattern in sample_files for path in self.samples.glob(pattern))
        paths = [self._config, self._summary, self.best, *samples]
        # Skip the overwrite check for a metrics file that ampkit wrote, since `begin` keeps any
        # lines that the user added.
        if not outputs.was_written(self.metrics):
            paths.append(self.metrics)
        unrecorded = self._unrecorded()
        outputs.claim(path for path in paths if path not in unrecorded)

    def begin(self, config: Mapping[str, Any], stored: Mapping[str, Any] | None, step: int) -> None:
        """Record the settings, and forget what was logged after `step`.

        `stored` holds the settings of the checkpoint that is resumed.
        """
        unrecorded = self._unrecorded()
        if self._config in unrecorded:
            text = self._config.read_bytes()
            if text not in (_config_text(x or {}).encode() for x in (stored, config)):
                outputs.write(outputs.free_name(self._config, "kept"), text)
        outputs.start_record(self.path, unrecorded)
        outputs.write(self._config, _config_text(config))
        outputs.adopt(self.metrics)
        lines = self.metrics.read_bytes().splitlines(True) if self.metrics.exists() else []
        outputs.shorten(self.metrics, b"".join(x for x in lines if not _is_stale(x, step)))
        self.samples.mkdir(exist_ok=True)

    def abandon(self) -> None:
        """Remove the files of a run that applied no step, so that the next one starts afresh."""
        outputs.adopt(self.metrics)
        for path in (self.last, self._config, self.metrics):
            outputs.remove(path)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        text = to_json({"format_version": FORMAT_VERSION, **summary}, indent=2)
        outputs.write(self._summary, text)

    def _unrecorded(self) -> list[Path]:
        """Return a run's own files, known by their names, if the folder has no record of them.

        The first release kept no record, and a copy of a run may have left its hidden files behind.
        """
        if (self.path / outputs.RECORD).exists() or not self.checkpoints():
            return []
        paths = [self.last, self.best]
        if self._config.is_file() and self._config.read_bytes().startswith(_HEADER.encode()):
            paths += [self._config, self.metrics, self._summary, *self.samples.glob("*")]
            paths += [self.path / "audit.png", self.path / "audit.json"]
            paths += self.numbered_checkpoints() + _matching(self.incidents, _INCIDENT)
        return paths

    def _check_nothing_would_be_lost(self) -> None:
        if self.checkpoints() or outputs.may_overwrite():
            return
        paths = [*self.last.parent.glob("*.pt"), self._config, self.metrics, self._summary]
        found = next(filter(Path.exists, paths), None)
        if found:
            raise UsageError(
                f"{self.path}: holds {found.name}, but no checkpoints/last.pt to resume from. "
                "Choose another run, copy a checkpoint to that name, or set overwrite=true."
            )


class _ConfigDumper(yaml.SafeDumper):
    """Writes text so that Hydra reads the same text back, and not an interpolation or a number."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "'" if _EXPONENT.fullmatch(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", escaped(text), style)


_ConfigDumper.add_representer(str, _ConfigDumper.represent_text)


def _config_text(config: Mapping[str, Any]) -> str:
    text = yaml.dump(dict(config), Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)
    return _HEADER + text


def _matching(folder: Path, name: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.glob("*") if name.fullmatch(path.name)]


def _is_stale(line: bytes, step: int) -> bool:
    """Tell whether a line of metrics is from after `step`, or was cut short by a kill."""
    opening = b'{"step": '
    if not opening.startswith(line[: len(opening)]):
        return False  # Keep a line that the user added.
    try:
        return not line.endswith(b"\n") or json.loads(line)["step"] > step
    except (ValueError, TypeError):
        return True
