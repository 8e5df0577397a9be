"""TensorBoard logging: an event file writer, a logger that never raises, and a run's dashboard.

torch's `SummaryWriter` is not used: its background thread dies at the first write error, and
nothing is logged after that.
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

# Plain sentences, which look the same when TensorBoard renders them as Markdown.
_PROSE = re.compile(r"[^\W\d_]([^\W_]|[ ,.?!'])*")

# The dashboard's three groups. TensorBoard sorts groups by name, so the digits put these first.
LEARNING, PRECISION, SOUND = "1 Is it learning?", "2 Is precision healthy?", "3 How does it sound?"
# The tags that are repeated in the PRECISION group, and their titles there.
_HEALTH = {
    "guard/loss_scale": "loss scale",
    "guard/steps_retried": "steps retried in fp32",
    "guard/steps_skipped": "steps skipped",
    "guard/rollbacks": "rollbacks",
    "train/grad_norm": "gradient norm",
}


class EventFile:
    """Writes TensorBoard events to a file in `folder`, synchronously.

    A failed write raises `OSError`. Its events stay in memory, and the next call writes them.
    """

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
        # Start a new file on the first write, or if the old one was deleted.
        if self._file is None or not self._file.path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            # Name the file by the time, since TensorBoard reads a folder's files in name order.
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            name = f"events.out.tfevents.{seconds}.{nanoseconds:09}"
            path = self.folder / f"{name}.{socket.gethostname()}.{os.getpid()}"
            path.touch()
            self._file, events = Appender(path), [*self._opening, *events]
        buffer = io.BytesIO()
        records = RecordWriter(buffer)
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
            purge_step = 0  # TensorBoard ignores a run's first purge marker, so write one now.
        self._events = EventFile(Path(directory).absolute(), purge_step)
        self._warned: set[str] = set()
        self.flush()

    def scalar(self, tag: str, value: Any, step: int) -> None:
        """Log one number."""
        with self._warning_on_error(tag):
            self._events.add(summary.scalar(tag, as_array(value).item()), step)

    def histogram(self, tag: str, values: Any, step: int) -> None:
        """Log the finite values. Any others are counted in the scalar `<tag>/non_finite`."""
        with self._warning_on_error(tag):
            parts = values if isinstance(values, list | tuple) else [values]
            everything = np.concatenate([as_array(part).ravel() for part in parts])
            finite = everything[np.isfinite(everything)]
            if finite.size < everything.size:
                self.scalar(f"{tag}/non_finite", everything.size - finite.size, step)
            if not finite.size:
                raise ValueError("it has no finite values")
            low, high = finite.min(), finite.max()
            # Widen the range, which would be empty if all values were equal.
            margin = 1e-6 * max(-low, high) or 1.0
            counts, edges = np.histogram(finite, 64, (low - margin, high + margin))
            moments = (finite.size, finite.sum(), finite @ finite)
            bars = (edges.tolist(), [0, *counts.tolist()])
            self._events.add(summary.histogram_raw(tag, low, high, *moments, *bars), step)

    def text(self, tag: str, text: str, step: int, *, markdown: bool = False) -> None:
        """Log text. It is shown literally unless `markdown` is true."""
        with self._warning_on_error(tag):
            text = str(text).encode(errors="backslashreplace").decode()
            if not (markdown or _PROSE.fullmatch(text)):
                fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
                text = f"{fence}\n{text}\n{fence}"
            self._events.add(summary.text(tag, text), step)

    def figure(self, tag: str, figure: Figure, step: int) -> None:
        """Log a matplotlib figure. A figure made by pyplot is then closed, to free its memory."""
        with self._warning_on_error(tag):
            try:
                self._events.add(summary.image(tag, render(figure), dataformats="HWC"), step)
            finally:
                if figure.canvas.manager is not None:
                    from matplotlib import pyplot

                    pyplot.close(figure)

    def spectrogram(self, tag: str, array: Any, step: int) -> None:
        """Draw (bins, frames). NaN is red and inf magenta, and the title counts them."""
        with self._warning_on_error(tag):
            self.figure(tag, heatmaps({"": array}, xlabel="Frame", ylabel="Bin"), step)

    def alignment(self, tag: str, array: Any, step: int) -> None:
        """Draw (symbols, frames), marked as in `spectrogram`."""
        with self._warning_on_error(tag):
            self.figure(tag, heatmaps({"": array}, xlabel="Frame", ylabel="Symbol"), step)

    def audio(self, tag: str, samples: Any, step: int, sample_rate: int) -> None:
        """Log audio, mixed down to mono and scaled down if it would clip."""
        with self._warning_on_error(tag):
            wave = np.atleast_1d(as_array(samples).squeeze())
            if str(getattr(samples, "dtype", "")).removeprefix("torch.") == "int16":
                wave = wave / 2**15
            if wave.ndim > 2 or wave.size == 0:
                raise ValueError(f"expected one clip, but got shape {wave.shape}")
            broken = ~np.isfinite(wave)
            if broken.any():
                message = f"{broken.sum()} samples are NaN or inf, and were silenced"
                self._warn(tag, "silenced", message)
                wave = np.where(broken, 0.0, wave)
            if wave.ndim == 2:
                wave = wave.mean(axis=int(np.argmin(wave.shape)))
            wave = wave / max(1.0, np.abs(wave).max())
            self._events.add(summary.audio(tag, wave, int(sample_rate)), step)

    def flush(self) -> None:
        """Write any events that an earlier write error left in memory."""
        with self._warning_on_error("flush"):
            self._events.flush()

    def close(self) -> None:
        """Flush. No file is held open between calls, so there is nothing else to release."""
        self.flush()

    @contextmanager
    def _warning_on_error(self, tag: str) -> Iterator[None]:
        """Turn any exception in the block into a warning, so that logging cannot end a run."""
        try:
            yield
        except OSError as error:
            message = f"cannot be written ({error.strerror}), and will catch up when it can"
            self._warn(str(self._events.folder), "unwritable", message)
        except Exception as error:
            self._warn(tag, "failed", f"not logged, because {type(error).__name__}: {error}")

    def _warn(self, tag: str, kind: str, message: str) -> None:
        key = f"{kind} {tag}"
        if key not in self._warned:
            self._warned.add(key)
            log.warning("TensorBoard, %s: %s.", tag, message)


class Dashboard(TensorBoardLogger):
    """The trainer's logger, which adds the overview groups, Custom Scalars and HParams.

    `settings` is the config flattened to dotted keys. `monitor` is the metric that picks best.pt.
    """

    def __init__(
        self, directory: Path, settings: Mapping[str, Any], monitor: str, *, purge_step: int
    ) -> None:
        super().__init__(directory, purge_step=purge_step)
        self._overview = {
            "train/loss": f"{LEARNING}/training loss",
            "valid/loss": f"{LEARNING}/validation loss",
            f"valid/{monitor}": f"{LEARNING}/validation {monitor}",
            **{tag: f"{PRECISION}/{title}" for tag, title in _HEALTH.items()},
        }
        with self._warning_on_error("layout"):
            self._events.add(summary.custom_scalars(_layout(monitor)), 0)
        with self._warning_on_error("hparams"):
            self._log_hparams(settings)

    def curve(self, tag: str, value: float, step: int) -> None:
        """Log a scalar under `tag`, and also in its overview group if it has one."""
        self.scalar(tag, value, step)
        if tag in self._overview:
            self.scalar(self._overview[tag], value, step)

    def _log_hparams(self, settings: Mapping[str, Any]) -> None:
        # Avoid `add_hparams`, which creates a separate run with a second copy of each metric. No
        # columns are declared, so TensorBoard collects them from all runs and lists differing ones
        # first.
        values = {
            key: x if isinstance(x, bool | int | float | str) else json.dumps(x, ensure_ascii=False)
            for key, x in settings.items()
        }
        row = summary_v2.hparams_pb(values, trial_id="")  # An empty id selects the run's name.
        self._events.add(row, 0)


def _layout(monitor: str) -> dict[str, Any]:
    """Return the layout of the Custom Scalars tab, which draws several curves in one chart."""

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
