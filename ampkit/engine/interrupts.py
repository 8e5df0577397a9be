"""Turning Ctrl-C and SIGTERM into a request to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second Ctrl-C stops at once."""
    requested = threading.Event()
    # Python delivers signals to the main thread alone.
    on_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if on_main}

    def restore(number: signal.Signals) -> None:
        signal.signal(number, usual[number] or signal.SIG_DFL)

    def request(number: int, _: object) -> None:
        requested.set()
        if number == signal.SIGINT:  # SIGTERM comes twice: from Slurm, and again from torchrun.
            restore(signal.SIGINT)

    for number in usual:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        for number in usual:
            restore(number)
