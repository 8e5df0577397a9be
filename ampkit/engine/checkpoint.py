"""Checkpoint files: plain data that loads with `weights_only=True`."""

import filecmp
import io
import logging
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ampkit import outputs
from ampkit.config.schema import build, plain_values
from ampkit.config.sections import OWN, RunConfig
from ampkit.data.identity import Fingerprint
from ampkit.engine.recipe import Checkpoint
from ampkit.engine.run_dir import RunDir
from ampkit.engine.state import TrainCounters
from ampkit.errors import BadFile, UsageError
from ampkit.formats import Format, UnknownVersion
from ampkit.io import open_file
from ampkit.tensors import map_tensors

log = logging.getLogger(__name__)

_CONTENT = {
    "steps_attempted": int,
    "ema": dict | None,
    **dict.fromkeys(("config", "prepared", "model", "optimizers", "guard", "progress"), dict),
    "corpus": dict,
}


def _to_format_2(checkpoint: Checkpoint) -> Checkpoint:
    """Migrate from format 1, which had no corpus fingerprint and no parameter names.

    New counters and settings take their defaults, and each guard migrates its own state.
    """
    names = checkpoint["prepared"].get("held_out")
    # Ignore `held_out` for a user's recipe, where that key may mean anything.
    own = checkpoint["config"]["recipe"].startswith(OWN)
    corpus: Fingerprint = {} if own or not names else {name: ("", []) for name in names}
    optimizers = {n: x | {"parameter_names": None} for n, x in checkpoint["optimizers"].items()}
    return checkpoint | {"corpus": corpus, "optimizers": optimizers}


FORMAT = Format("checkpoint", [_to_format_2])


class Damaged(BadFile):
    """A stored file that was cut short, or whose bytes have changed."""


class CheckpointManager:
    """Writes, prunes and finds the checkpoints in a run's folder. No other code writes one."""

    def __init__(self, run_dir: RunDir) -> None:
        self.run_dir = run_dir
        self.saved_step = 0  # The step from which a resume would start.
        # The settings and counters of best.pt as the run found it, which saves loading it again.
        self.found_best: dict[str, Any] | None = None
        self._last_is_damaged = False

    def load_newest(self) -> Checkpoint | None:
        """Return last.pt, or the newest whole checkpoint if that is damaged or gone, or None."""
        whole, flaws, last = {}, [], self.run_dir.last
        for path in self.run_dir.checkpoints():
            try:
                whole[path] = load_checkpoint(path)
            except Damaged as error:
                flaws.append(error.problem)
            if last in whole:
                break
        if not whole and flaws:
            remedy = "The run has no whole checkpoint: restore one from a copy, or choose a new run"
            raise BadFile(flaws[0].file, flaws[0].cause, remedy)
        if not whole:
            return None
        path = max(whole, key=lambda path: whole[path]["steps_attempted"])
        self.saved_step = whole[path]["steps_attempted"]
        if path != last:
            self._last_is_damaged = last.exists()
            message = "%s is %s. The newest whole checkpoint takes its place: %s, of step %d."
            fate = "damaged" if last.exists() else "missing"
            log.warning(message, last, fate, path.name, self.saved_step)
        return whole[path]

    def set_aside_damaged(self) -> None:
        """Rename a damaged last.pt or best.pt, so that a new one can be written."""
        damaged = [self.run_dir.last] if self._last_is_damaged else []
        if self.run_dir.best.is_file():
            try:
                best = load_checkpoint(self.run_dir.best)
                self.found_best = {x: best[x] for x in ("config", "progress", "steps_attempted")}
            except Damaged:
                damaged.append(self.run_dir.best)
        for path in damaged:
            kept = outputs.set_aside(path, "damaged")
            log.warning("%s is damaged, and is kept as %s.", path, kept.name)

    def save(self, checkpoint: Checkpoint, keep: int | None) -> None:
        """Write last.pt. Unless `keep` is None, also keep that many numbered checkpoints."""
        raw = serialise(FORMAT.stamp(checkpoint))
        self._free_last()
        outputs.write(self.run_dir.last, raw)
        self.saved_step = checkpoint["steps_attempted"]
        if keep is None:
            return
        copy = self.run_dir.numbered(self.saved_step)
        # Prune before writing, to free disk space.
        self._prune(keep if copy.exists() else max(keep - 1, 0))
        try:
            if keep:
                outputs.write(copy, raw)
        except UsageError as error:
            log.warning("%s last.pt is saved.", error)

    def save_best(self, checkpoint: Checkpoint) -> None:
        outputs.write(self.run_dir.best, serialise(FORMAT.stamp(checkpoint)))

    def update_best_corpus(self, config: RunConfig) -> None:
        """Give best.pt a resume's data settings, so that ampkit-eval finds a corpus that moved."""
        data = plain_values(config.data)
        if self.found_best and self.found_best["config"]["data"] != data:
            best = load_checkpoint(self.run_dir.best)
            best["config"]["data"] = data
            self.save_best(best)

    def step_back(self, applied: int) -> None:
        """If last.pt holds the very weights that have diverged, put an earlier checkpoint there."""
        earlier = []
        for path in self.run_dir.checkpoints():
            with suppress(BadFile):
                checkpoint = load_checkpoint(path)
                if checkpoint["progress"]["applied"] < applied:
                    if path == self.run_dir.last:
                        return
                    earlier.append(checkpoint)
        if earlier:
            # Ignore a failed save, so that it cannot hide the divergence error.
            with suppress(UsageError):
                self.save(max(earlier, key=lambda x: x["steps_attempted"]), keep=None)
                message = "last.pt held the weights that diverged, and is now that of step %d."
                log.warning(message, self.saved_step)

    @contextmanager
    def tolerating_failure(self) -> Iterator[None]:
        """Only warn if a save fails, since a full disk may be cleared before the next one."""
        try:
            yield
        except UsageError as error:
            message = "%s Training goes on; the last checkpoint is that of step %d."
            log.warning(message, error, self.saved_step)

    def _free_last(self) -> None:
        """Move a user's own file at last.pt aside, since the run needs that name."""
        last, best = self.run_dir.last, self.run_dir.best
        if not outputs.is_theirs(last) or outputs.may_overwrite():
            return
        if best.is_file() and not outputs.is_theirs(best) and filecmp.cmp(last, best, False):
            outputs.adopt(last)
        else:
            kept = outputs.set_aside(last, "kept")
            log.warning("%s is not as ampkit wrote it, so it is kept as %s.", last, kept.name)

    def _prune(self, keep: int) -> None:
        """Delete all of ampkit's own numbered checkpoints but the newest `keep`."""
        paths = filter(outputs.was_written, self.run_dir.numbered_checkpoints())
        # Sort by file age, not by step: the user may have gone back to an earlier checkpoint.
        for path in sorted(paths, key=lambda x: (x.stat().st_mtime_ns, x), reverse=True)[keep:]:
            # Windows cannot delete an open file. The next prune tries again.
            with suppress(PermissionError):
                outputs.remove(path)


def load_checkpoint(path: Path) -> Checkpoint:
    checkpoint = read_stored(path, FORMAT, _CONTENT)
    try:
        checkpoint["progress"] = asdict(build(TrainCounters, checkpoint["progress"]))
    except UsageError as error:
        cause = f"has counters that this ampkit cannot read ({str(error).rstrip('.?')})"
        raise BadFile(path, cause, "Upgrade ampkit, or name another file") from error
    return checkpoint


def serialise(data: Mapping[str, Any]) -> memoryview:
    buffer = io.BytesIO()
    torch.save(on_cpu(data), buffer)
    return buffer.getbuffer()


def on_cpu(data: Any) -> Any:
    """Move every tensor in `data` to the CPU, so that it opens on a machine with no GPU."""
    return map_tensors(Tensor.cpu, data)


def check_plain(prepared: Any) -> None:
    """Refuse data that `torch.save` would write, but that would then fail to load."""
    try:
        if not isinstance(prepared, dict):
            raise TypeError(f"it is a {type(prepared).__name__}")
        torch.load(io.BytesIO(serialise(prepared)), weights_only=True)
    except Exception as error:  # Pickling raises many exception types.
        raise UsageError(
            "What `prepare` returns cannot be stored. Return a dict of tensors, numbers, text, "
            "lists and dicts. Paths need str(), and numpy's arrays and numbers need .tolist()."
        ) from error


def check_archive(file: BinaryIO) -> None:
    """Verify a .pt file's checksums, which torch writes but never reads, and refuse a zip bomb."""
    archive = zipfile.ZipFile(file)
    if sum(member.file_size for member in archive.infolist()) > file.seek(0, io.SEEK_END):
        raise zipfile.BadZipFile("it unpacks to more than its own size")
    member = archive.testzip()
    if member:
        raise zipfile.BadZipFile(f"{member} has changed")
    file.seek(0)


def read_stored(path: Path, format: Format, content: Mapping[str, Any]) -> dict[str, Any]:
    """Read a file and migrate it. It must then have the keys of `content`. No code in it runs."""
    kind = format.name
    with open_file(path, None) as file:
        try:
            check_archive(file)
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            cause = f"is not an ampkit {kind}: it holds objects, and loading them could run code"
            raise BadFile(path, cause, "Name one that ampkit-train wrote") from error
        except Exception as error:  # The zip reader and the unpickler raise many exception types.
            reason = error if isinstance(error, zipfile.BadZipFile) else type(error).__name__
            cause = f"is damaged, or is not an ampkit {kind} ({reason})"
            raise Damaged(path, cause, "Name another .pt file of the run") from error
    stored = stored if isinstance(stored, dict) else {}
    if isinstance(stored.get("format_version"), int):
        try:
            stored = format.migrate(stored)
        except UnknownVersion as error:
            raise BadFile(path, str(error), "Upgrade ampkit") from error
        except (LookupError, TypeError, AttributeError) as error:
            cause = f"is not a whole ampkit {kind} of format {stored['format_version']} ({error!r})"
            raise BadFile(path, cause, "Name one that ampkit-train wrote") from error
    for key, wanted in {"format_version": int, **content}.items():
        if not isinstance(stored.get(key, ...), wanted):
            cause = f"is not an ampkit {kind}, since it has no {key}"
            raise BadFile(path, cause, "Name one that ampkit-train wrote")
    return stored
