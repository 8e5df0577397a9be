"""Checkpoint files: plain data that loads with `weights_only=True`."""

import filecmp
import io
import logging
import pickle
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ampkit import outputs
from ampkit.config.schema import build
from ampkit.config.sections import OWN
from ampkit.data.identity import Fingerprint
from ampkit.engine.progress import Progress
from ampkit.engine.run_dir import RunDir
from ampkit.errors import BadFile, UsageError
from ampkit.formats import Format, UnknownVersion
from ampkit.io import open_file
from ampkit.tensors import map_tensors

log = logging.getLogger(__name__)

Checkpoint = dict[str, Any]
_CONTENT = {
    "steps_attempted": int,
    "ema": dict | None,
    **dict.fromkeys(("config", "prepared", "model", "optimizers", "guard", "progress"), dict),
    **dict.fromkeys(("corpus", "optimized"), dict),
}


def _to_format_2(checkpoint: Checkpoint) -> Checkpoint:
    """Format 1 knew its corpus only by the names in the split, and named no parameters.

    New counters and settings take their defaults, and each guard migrates its own state.
    """
    names = checkpoint["prepared"].get("held_out")
    own = checkpoint["config"]["recipe"].startswith(OWN)  # Its `prepared` means what it likes.
    corpus: Fingerprint = {} if own or not names else {name: ("", []) for name in names}
    return checkpoint | {"corpus": corpus, "optimized": {}}


FORMAT = Format("checkpoint", [_to_format_2])


class Damaged(BadFile):
    """A stored file that was cut short, or whose bytes have changed."""


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> memoryview:
    """Return the file's bytes too, for a copy."""
    raw = serialise(FORMAT.stamp(checkpoint))
    outputs.write(path, raw)
    return raw


def save_last(checkpoint: Checkpoint, folder: RunDir) -> memoryview:
    """Write last.pt. A run cannot do without it, so a file of the user's there is moved aside."""
    last, best = folder.last, folder.best
    if outputs.is_theirs(last) and not outputs.may_overwrite():
        if best.is_file() and not outputs.is_theirs(best) and filecmp.cmp(last, best, False):
            outputs.adopt(last)
        else:
            kept = outputs.set_aside(last, "kept")
            log.warning("%s is not as ampkit wrote it, so it is kept as %s.", last, kept.name)
    return save_checkpoint(checkpoint, last)


def set_aside_damaged_best(folder: RunDir) -> None:
    if folder.best.is_file():
        try:
            load_checkpoint(folder.best)
        except Damaged:
            kept = outputs.set_aside(folder.best, "damaged")
            message = "%s is damaged, and is kept as %s. The next validation replaces it."
            log.warning(message, folder.best, kept.name)


def load_checkpoint(path: Path) -> Checkpoint:
    checkpoint = read_stored(path, FORMAT, _CONTENT)
    try:
        checkpoint["progress"] = asdict(build(Progress, checkpoint["progress"]))
    except UsageError as error:
        cause = f"has counters that this ampkit cannot read ({str(error).rstrip('.?')})"
        raise BadFile(path, cause, "Upgrade ampkit, or name another file") from error
    return checkpoint


def newest_checkpoint(folder: RunDir) -> Checkpoint | None:
    """Return last.pt, or if that is damaged or gone, the newest whole one. None starts a run."""
    whole, flaws = {}, []
    for path in folder.checkpoints():
        try:
            whole[path] = load_checkpoint(path)
        except Damaged as error:
            flaws.append(error)
        if folder.last in whole:
            return whole[folder.last]
    if not whole and flaws:
        remedy = "The run has no whole checkpoint: restore one from a copy, or choose a new run"
        raise BadFile(flaws[0].problem.file, flaws[0].problem.cause, remedy)
    if not whole:
        return None
    path = max(whole, key=lambda path: whole[path]["steps_attempted"])
    state = "is missing"
    if folder.last.exists():
        state = f"is damaged, and is kept as {outputs.set_aside(folder.last, 'damaged').name}"
    save_checkpoint(whole[path], folder.last)
    message = "%s %s. The newest whole checkpoint takes its place: %s, of step %d."
    log.warning(message, folder.last, state, path.name, whole[path]["steps_attempted"])
    return whole[path]


def step_back(folder: RunDir, applied: int) -> None:
    """If last.pt holds the very weights that have diverged, put an earlier checkpoint there."""
    earlier = []
    for path in folder.checkpoints():
        with suppress(BadFile):
            checkpoint = load_checkpoint(path)
            if checkpoint["progress"]["applied"] < applied:
                if path == folder.last:
                    return
                earlier.append(checkpoint)
    if chosen := max(earlier, key=lambda checkpoint: checkpoint["steps_attempted"], default=None):
        with suppress(UsageError):  # The message of the divergence matters more.
            save_last(chosen, folder)
            step = chosen["steps_attempted"]
            log.warning("last.pt held the weights that diverged, and is now that of step %d.", step)


def serialise(data: Mapping[str, Any]) -> memoryview:
    buffer = io.BytesIO()
    torch.save(on_cpu(data), buffer)
    return buffer.getbuffer()


def on_cpu(data: Any) -> Any:
    """So that it opens on a machine with no GPU."""
    return map_tensors(Tensor.cpu, data)


def check_plain(prepared: Any) -> None:
    """Refuse now what would be saved, and then fail to load."""
    try:
        if not isinstance(prepared, dict):
            raise TypeError(f"it is a {type(prepared).__name__}")
        torch.load(io.BytesIO(serialise(prepared)), weights_only=True)
    except Exception as error:  # Pickling has many of its own.
        raise UsageError(
            "What `prepare` returns cannot be stored. Return a dict of tensors, numbers, text, "
            "lists and dicts. Paths need str(), and numpy's arrays and numbers need .tolist()."
        ) from error


def check_archive(file: BinaryIO) -> None:
    """torch stores its tensors as they are, and does not check the sums that it writes."""
    archive = zipfile.ZipFile(file)
    if sum(member.file_size for member in archive.infolist()) > file.seek(0, io.SEEK_END):
        raise zipfile.BadZipFile("it unpacks to more than its own size")
    if member := archive.testzip():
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
        except Exception as error:  # The zip reader and the unpickler each have their own.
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
