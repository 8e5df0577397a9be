"""A TensorBoard event file that outlives a full disk.

`SummaryWriter` writes from a thread that dies at its first error, after which nothing is logged.
"""

import io
import os
import socket
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ampkit.files import Appender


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
