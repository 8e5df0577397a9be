"""Turning Ctrl-C, SIGTERM and similar signals into a request to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_ALWAYS = ("SIGINT", "SIGTERM")
# These signals come from a closed terminal, job schedulers and Ctrl-Break. They are caught only if
# they would end the process, so that `nohup` and a user's own handlers keep working.
_IF_FATAL = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")


@dataclass
class StopRequest:
    """Records that a signal has asked training to stop after the current step."""

    signal: str | None = None  # The name of the first signal received.
    # Set when the process is about to exit with a message, which SIGTERM must not cut off.
    is_exiting: bool = False


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Yield a request that the first signal fills in. A second Ctrl-C cuts the step short."""
    request, usual = StopRequest(), {}
    # Only the main thread may install signal handlers.
    on_main = threading.current_thread() is threading.main_thread()
    for number in signal.Signals if on_main else ():
        fatal = number.name in _IF_FATAL and signal.getsignal(number) is signal.SIG_DFL
        if fatal or number.name in _ALWAYS:
            usual[number] = signal.getsignal(number)

    def restore(number: signal.Signals) -> None:
        signal.signal(number, usual[number] or signal.SIG_DFL)

    def handle(number: int, _: object) -> None:
        request.signal = request.signal or signal.Signals(number).name
        # Let a second Ctrl-C interrupt at once. SIGTERM keeps this handler, since it often arrives
        # twice: from Slurm, and again from torchrun.
        if number == signal.SIGINT:
            restore(signal.SIGINT)

    for number in usual:
        signal.signal(number, handle)
    try:
        yield request
    finally:
        for number in usual:
            if not (request.is_exiting and number == signal.SIGTERM):
                restore(number)
