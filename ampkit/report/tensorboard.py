"""Logging to TensorBoard: the event file, a logger that never ends a run, and a run's dashboard.

`SummaryWriter` writes from a thread that dies at its first error, after which nothing is logged.
"""

import io
import json
import logging
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from ampkit.io import Appender
from ampkit.report.figures import as_array, heatmaps, render

log = logging.getLogger(__name__)

_PROSE = re.compile(r"[^\W\d_]([^\W_]|[ ,.?!'])*")  # In which Markdown changes nothing.


# TensorBoard sorts groups of tags by name, so these come first.
LEARNING, PRECISION, SOUND = "1 Is it learning?", "2 Is precision healthy?", "3 How does it sound?"
_HEALTH = {
    "guard/loss_scale": "loss scale",
    "guard/steps_retried": "steps retried in fp32",
    "guard/steps_skipped": "steps skipped",
    "guard/rollbacks": "rollbacks",
    "train/grad_norm": "gradient norm",
}


class EventFile:
    """Each method raises `OSError` if the file cannot be written, and the next call catches up."""

    def __init__(self, folder: Path, purge_step: int | None) -> None:
        self.folder = folder
        self._opening = [Event(file_version="brain.Event:2")]
        if purge_step is not None:
            start = SessionLog(status=SessionLog.START)
            self._opening.append(Event(step=purge_step, session_log=start))
        self._file: Appender | None = None

    def add(self, summary: Summary, step: int) -> None:
        self._write([Event(summary=summary, step=int(step))])

    def flush(self) -> None:
        self._write([])

    def _write(self, events: list[Event]) -> None:
        if self._file is None or not self._file.path.exists():  # The folder may have been cleared.
            self.folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads a folder's files in the order of their names.
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            name = f"events.out.tfevents.{seconds}.{nanoseconds:09}"
            path = self.folder / f"{name}.{socket.gethostname()}.{os.getpid()}"
            path.touch()
            self._file, events = Appender(path), [*self._opening, *events]
        records = RecordWriter(buffer := io.BytesIO())
        for event in events:
            event.wall_time = time.time()
            records.write(event.SerializeToString())
        self._file.append(buffer.getvalue())


class TensorBoardLogger:
    """Write scalars, histograms, text, figures and audio to event files in `directory`.

    Values may be tensors of any dtype on any device, arrays or lists. A call that fails logs
    one warning, and returns. On a resume, pass the first step that will be logged
    again as `purge_step`, and TensorBoard drops the earlier points from there on.
    """

    def __init__(self, directory: str | os.PathLike[str], *, purge_step: int | None = None) -> None:
        if purge_step is None and not any(Path(directory).glob("*tfevents*")):
            purge_step = 0  # TensorBoard ignores the first marker that it meets.
        self._events = EventFile(Path(directory).absolute(), purge_step)
        self._warned: set[str] = set()
        self.flush()

    def scalar(self, tag: str, value: Any, step: int) -> None:
        with self._surviving(tag):
            self._events.add(summary.scalar(tag, as_array(value).item()), step)

    def histogram(self, tag: str, values: Any, step: int) -> None:
        """Log the finite values. Any others are counted in the scalar `<tag>/non_finite`."""
        with self._surviving(tag):
            parts = values if isinstance(values, list | tuple) else [values]
            everything = np.concatenate([as_array(part).ravel() for part in parts])
            finite = everything[np.isfinite(everything)]
            if finite.size < everything.size:
                self.scalar(f"{tag}/non_finite", everything.size - finite.size, step)
            if not finite.size:
                raise ValueError("it has no finite values")
            low, high = finite.min(), finite.max()
            margin = 1e-6 * max(-low, high) or 1.0  # Equal values need a range too.
            counts, edges = np.histogram(finite, 64, (low - margin, high + margin))
            moments = (finite.size, finite.sum(), finite @ finite)
            bars = (edges.tolist(), [0, *counts.tolist()])
            self._events.add(summary.histogram_raw(tag, low, high, *moments, *bars), step)

    def text(self, tag: str, text: str, step: int, *, markdown: bool = False) -> None:
        """Log text to be shown as it is, unless it is meant as `markdown`."""
        with self._surviving(tag):
            text = str(text).encode(errors="backslashreplace").decode()
            if not (markdown or _PROSE.fullmatch(text)):
                fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
                text = f"{fence}\n{text}\n{fence}"
            self._events.add(summary.text(tag, text), step)

    def figure(self, tag: str, figure: Figure, step: int) -> None:
        """Log a matplotlib figure. One that pyplot made is then closed, lest they pile up."""
        with self._surviving(tag):
            try:
                self._events.add(summary.image(tag, render(figure), dataformats="HWC"), step)
            finally:
                if figure.canvas.manager is not None:
                    from matplotlib import pyplot

                    pyplot.close(figure)

    def spectrogram(self, tag: str, array: Any, step: int) -> None:
        """Draw (bins, frames). NaN is red and inf magenta, and the title counts them."""
        with self._surviving(tag):
            self.figure(tag, heatmaps({"": array}, xlabel="Frame", ylabel="Bin"), step)

    def alignment(self, tag: str, array: Any, step: int) -> None:
        """Draw (symbols, frames), marked as in `spectrogram`."""
        with self._surviving(tag):
            self.figure(tag, heatmaps({"": array}, xlabel="Frame", ylabel="Symbol"), step)

    def audio(self, tag: str, samples: Any, step: int, sample_rate: int) -> None:
        """Log sound, mixed down to mono and turned down if it would clip."""
        with self._surviving(tag):
            wave = np.atleast_1d(as_array(samples).squeeze())
            if str(getattr(samples, "dtype", "")).removeprefix("torch.") == "int16":
                wave = wave / 2**15
            if wave.ndim > 2 or wave.size == 0:
                raise ValueError(f"expected one clip, but got shape {wave.shape}")
            if (broken := ~np.isfinite(wave)).any():
                self._warn(
                    tag, "silenced", f"{broken.sum()} samples are NaN or inf, and were silenced"
                )
                wave = np.where(broken, 0.0, wave)
            if wave.ndim == 2:
                wave = wave.mean(axis=int(np.argmin(wave.shape)))
            wave = wave / max(1.0, np.abs(wave).max())
            self._events.add(summary.audio(tag, wave, int(sample_rate)), step)

    def flush(self) -> None:
        with self._surviving("flush"):
            self._events.flush()

    def close(self) -> None:
        self.flush()

    @contextmanager
    def _surviving(self, tag: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot be written ({error.strerror}), and will catch up when it can"
            self._warn(str(self._events.folder), "unwritable", message)
        except Exception as error:  # No picture is worth hours of training.
            self._warn(tag, "failed", f"not logged, because {type(error).__name__}: {error}")

    def _warn(self, tag: str, kind: str, message: str) -> None:
        if (key := f"{kind} {tag}") not in self._warned:
            self._warned.add(key)
            log.warning("TensorBoard, %s: %s.", tag, message)


class Dashboard(TensorBoardLogger):
    def __init__(
        self, directory: Path, settings: Mapping[str, Any], monitor: str, *, purge_step: int
    ) -> None:
        """`settings` is flat, and `monitor` is the metric that picks best.pt."""
        super().__init__(directory, purge_step=purge_step)
        self._overview = {
            "train/loss": f"{LEARNING}/training loss",
            "valid/loss": f"{LEARNING}/validation loss",
            f"valid/{monitor}": f"{LEARNING}/validation {monitor}",
            **{tag: f"{PRECISION}/{title}" for tag, title in _HEALTH.items()},
        }
        with self._surviving("layout"):
            self._events.add(summary.custom_scalars(_layout(monitor)), 0)
        with self._surviving("hparams"):
            self._describe(settings)

    def curve(self, tag: str, value: float, step: int) -> None:
        """Log a scalar, and again under its question if it answers one."""
        for each in filter(None, (tag, self._overview.get(tag))):
            self.scalar(each, value, step)

    def _describe(self, settings: Mapping[str, Any]) -> None:
        # `add_hparams` would start a run of its own, with a second copy of each metric. With no
        # list of columns, TensorBoard takes those of all runs, and puts first the ones that differ.
        values = {
            key: x if isinstance(x, bool | int | float | str) else json.dumps(x, ensure_ascii=False)
            for key, x in settings.items()
        }
        row = summary_v2.hparams_pb(values, trial_id="")  # Which names it after its run.
        self._events.add(row, 0)


def _layout(monitor: str) -> dict[str, Any]:
    """The Custom Scalars tab, which can draw several curves in one chart."""

    def chart(*tags: str) -> list[Any]:
        return ["Multiline", [f"^{tag}$" for tag in tags]]

    return {
        LEARNING: {
            "Loss": chart("train/loss", "valid/loss"),
            "What picks best.pt": chart(f"valid/{monitor}"),
        },
        PRECISION: {
            "Faulty steps": chart("guard/steps_.*", "guard/rollbacks"),
            "Loss scale": chart("guard/loss_scale.*"),
            "Gradient norms": chart("train/grad_norm.*"),
        },
    }
