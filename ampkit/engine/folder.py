"""A run's folder, and the files in it."""

import itertools
import json
import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ampkit.engine.config import OWN
from ampkit.errors import UsageError
from ampkit.files import unwritable, write_text

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def new_run_path(name: str) -> Path:
    """Name a folder under runs/ that does not exist yet."""
    stem = Path("runs", f"{name.removeprefix(OWN)}-{time.strftime('%Y%m%d-%H%M%S')}").resolve()
    candidates = itertools.chain([stem], (Path(f"{stem}-{n}") for n in itertools.count(2)))
    return next(path for path in candidates if not path.exists())


def to_json(values: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN or inf, so they are written as null."""

    def strict(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: strict(inner) for key, inner in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(values), indent=indent) + "\n"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.pt"

    @property
    def best(self) -> Path:
        return self.last.with_name("best.pt")

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def samples(self) -> Path:
        return self.path / "samples"

    @property
    def _metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def incidents(self) -> Path:
        return self.path / "incidents"

    def checkpoints(self) -> list[Path]:
        """Return those that exist, last.pt first."""
        paths = (self.last, *sorted(self.last.parent.glob("step-*.pt")), self.best)
        return [path for path in paths if path.is_file()]

    def numbered(self, step: int) -> Path:
        return self.last.with_name(f"step-{step:08}.pt")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other processes. If nothing is written, nothing is left."""
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise UsageError(
                f"{self.path}: another process is training here. Stop it, or choose another run."
            ) from None
        except OSError as error:
            raise unwritable(self.path, error) from error
        try:
            self._check_nothing_would_be_lost()
            # A kill leaves these, and they are big.
            for folder in (self.last.parent, self.incidents):
                for partial in folder.glob(".*.partial"):
                    partial.unlink()
            yield
        finally:
            lock.release()
            if not self.checkpoints():
                with suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    for path in created:
                        path.rmdir()

    def begin(self, config: Mapping[str, Any], step: int) -> None:
        """Record the settings, and forget whatever was logged or saved after `step`."""
        text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        header = "# A record of this run's settings. To change one, resume with an override.\n"
        write_text(self.path / "config.yaml", header + text)
        write_text(self._metrics, "".join(self._metric_lines_until(step)))
        self.samples.mkdir(exist_ok=True)

    def abandon(self) -> None:
        """Remove the record of a run that saved no step, so that the next one starts afresh."""
        events = self.tensorboard.glob("events.out.tfevents.*")
        for path in (self.last, self.path / "config.yaml", self._metrics, *events):
            path.unlink(missing_ok=True)

    def append_metrics(self, step: int, values: Mapping[str, float]) -> None:
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(to_json({"step": step, **values}))
        except OSError as error:
            log.warning("%s Training goes on without it.", unwritable(self._metrics, error))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        text = to_json({"format_version": FORMAT_VERSION, **summary}, indent=2)
        write_text(self.path / "summary.json", text)

    def prune(self, keep: int) -> None:
        """Delete all numbered checkpoints but the newest `keep`."""
        # By age, not by step: the user may have gone back to an earlier checkpoint.
        paths = self.last.parent.glob("step-*.pt")
        for path in sorted(paths, key=lambda x: (x.stat().st_mtime_ns, x), reverse=True)[keep:]:
            with suppress(PermissionError):  # On Windows, while it is open. It goes next time.
                path.unlink()

    def _metric_lines_until(self, step: int) -> Iterator[str]:
        if not self._metrics.exists():
            return
        for line in self._metrics.read_text("utf-8", errors="replace").splitlines(keepends=True):
            # A kill or a full disk can cut a line short.
            with suppress(ValueError, LookupError, TypeError):
                if line.endswith("\n") and json.loads(line)["step"] <= step:
                    yield line

    def _check_nothing_would_be_lost(self) -> None:
        if self.checkpoints():
            return
        ours = (self.path / name for name in ("config.yaml", "metrics.jsonl", "summary.json"))
        if found := next(filter(Path.exists, [*self.last.parent.glob("*.pt"), *ours]), None):
            raise UsageError(
                f"{self.path}: holds {found.name}, but no checkpoints/last.pt to resume from. "
                "Choose another run, or copy a checkpoint to that name."
            )
