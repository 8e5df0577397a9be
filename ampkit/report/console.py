"""What the user sees in the terminal. Users' text is never read as markup."""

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

T = TypeVar("T")

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
# Control codes, marks that reverse the text, and the stray bytes of a name that is not Unicode.
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_QUIET_SECONDS = 30  # Between lines of progress where no bar can be drawn, as in a log file.


log = logging.getLogger(__name__)

_LISTED = 50


def printable(text: str) -> str:
    """Spell out what a terminal would obey, such as an escape sequence in a file's name."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _Handler(logging.Handler):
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
    """Print what ampkit logs, each warning once."""
    logger, handler = logging.getLogger("ampkit"), _Handler()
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


class _Lossy:
    """A stream that drops what it cannot write."""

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
    """Let nothing fail for a closed pipe or terminal, or a log on a full disk: not even `print`."""
    streams = [stream for stream in (sys.stdout, sys.stderr) if stream]  # None if it was closed.
    out: Any = sys.stdout and _Lossy(sys.stdout)
    err: Any = sys.stderr and _Lossy(sys.stderr)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        for stream in streams:
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and change the status to 120.
                with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), stream.fileno())


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Bar:
    """A progress bar with the time remaining."""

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
        """`done` runs from 0 to 1."""
        text = f"{status}, {clock(seconds_left)} left"
        self._progress.update(self._task, completed=done, description=text)
        if self._progress.disable and time.monotonic() - self._printed > _QUIET_SECONDS:
            self._printed = time.monotonic()
            console.print(f"{self._title}: {done:.0%}, {text}")


def track(items: Iterable[T], title: str, total: int, *, warm_up: int = 0) -> Iterator[T]:
    """Show a bar while `items` are used. The first `warm_up` of them do not set the pace."""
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
    ordered = sorted(problems.items(), key=lambda item: item[1].place)
    for name, problem in ordered[:_LISTED]:
        log.warning("Excluded %s: %s", name, problem)
    if rest := [name for name, _ in ordered[_LISTED:]]:
        message = "Excluded %d more, for reasons that ampkit-check gives: %s."
        log.warning(message, len(rest), some_of(rest, _LISTED * 10))


def report_warnings(problems: Sequence[Problem]) -> None:
    for problem in problems[:_LISTED]:
        log.info("Warning: %s", problem)
    if len(problems) > _LISTED:
        log.info("ampkit-check lists %d more warnings.", len(problems) - _LISTED)
