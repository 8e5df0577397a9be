"""Terminal output: log messages, progress bars and lists of problems in a corpus.

File names, lyrics and transcripts are printed literally, and never parsed as Rich markup.
"""

import logging
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from typing import Any, TextIO, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from ampkit.errors import Problem, some_of

log = logging.getLogger(__name__)
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

T = TypeVar("T")

# Control codes, bidirectional overrides, and the surrogates in a file name that is not Unicode.
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_QUIET_SECONDS = 30  # The interval between progress lines when the output is not a terminal.
_LISTED = 50  # Training prints this many exclusions, and this many warnings, in full.


def printable(text: str) -> str:
    """Escape characters that a terminal would act on, such as an ANSI code in a file name."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _ConsoleHandler(logging.Handler):
    """Prints log records, and drops repeats of a warning."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno < logging.WARNING:
            console.print(message)
        elif message not in self._warned:
            self._warned.add(message)
            console.print(message, style="yellow")


@contextmanager
def showing_messages() -> Iterator[None]:
    """Print the `ampkit` logger's messages within the block. Each warning appears once."""
    logger, handler = logging.getLogger("ampkit"), _ConsoleHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class _ErrorIgnoringStream:
    """Wraps a text stream, and discards output when writing it raises `OSError`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


@contextmanager
def surviving_the_console() -> Iterator[None]:
    """Ignore write errors on stdout and stderr within the block, including those of `print`.

    A closed pipe, a lost terminal or a log file on a full disk must not end a training run.
    """
    streams = [stream for stream in (sys.stdout, sys.stderr) if stream]  # A closed stream is None.
    out: Any = sys.stdout and _ErrorIgnoringStream(sys.stdout)
    err: Any = sys.stderr and _ErrorIgnoringStream(sys.stderr)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        for stream in streams:
            try:
                stream.flush()
            except OSError:
                # Point the stream at the null device. Python flushes again at exit, and a failure
                # there sets the exit status to 120.
                with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), stream.fileno())


def clock(seconds: float) -> str:
    """Format a duration as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


class Bar:
    """A progress bar with the time remaining. Outside a terminal it prints occasional lines."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._progress = Progress(
            TextColumn(title, markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_interactive,
            refresh_per_second=2,
        )
        self._task = self._progress.add_task("", total=1.0)
        self._printed = time.monotonic()

    def __enter__(self) -> "Bar":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def update(self, done: float, seconds_left: float, status: str) -> None:
        """Show progress. `done` is the fraction completed, from 0 to 1."""
        text = f"{status}, {clock(seconds_left)} left"
        self._progress.update(self._task, completed=done, description=text)
        if self._progress.disable and time.monotonic() - self._printed > _QUIET_SECONDS:
            self._printed = time.monotonic()
            console.print(f"{self._title}: {done:.0%}, {text}")


def track(items: Iterable[T], title: str, total: int, *, warm_up: int = 0) -> Iterator[T]:
    """Yield `items` under a progress bar. The time estimate ignores the first `warm_up` items."""
    start = time.monotonic()
    with Bar(title) as bar:
        for done, item in enumerate(items, start=1):
            yield item
            if done <= warm_up:
                start = time.monotonic()
            else:
                left = (time.monotonic() - start) / (done - warm_up) * (total - done)
                bar.update(done / total, left, f"{done} of {total}")


def report_excluded(problems: Mapping[str, Problem]) -> None:
    """Log why each recording was excluded. After the first `_LISTED`, log only the names."""
    ordered = sorted(problems.items(), key=lambda item: item[1].place)
    for name, problem in ordered[:_LISTED]:
        log.warning("Excluded %s: %s", name, problem)
    rest = [name for name, _ in ordered[_LISTED:]]
    if rest:
        message = "Excluded %d more, for reasons that ampkit-check gives: %s."
        log.warning(message, len(rest), some_of(rest, _LISTED * 10))


def report_warnings(problems: Sequence[Problem]) -> None:
    """Log the first `_LISTED` warnings, and the number of the others."""
    for problem in problems[:_LISTED]:
        log.info("Warning: %s", problem)
    if len(problems) > _LISTED:
        log.info("ampkit-check lists %d more warnings.", len(problems) - _LISTED)
