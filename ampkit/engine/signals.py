"""Turning Ctrl-C, SIGTERM and their kin into a request to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_ALWAYS = ("SIGINT", "SIGTERM")
# These come from a closed terminal, from schedulers and from Ctrl-Break. They are caught only if
# they would end the process, so that `nohup` and the handlers of a user's own keep working.
_IF_FATAL = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")


@dataclass
class StopRequest:
    signal: str | None = None  # The name of the first one that came.


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Yield a request that the first signal fills in. A second Ctrl-C cuts the step short."""
    request, usual = StopRequest(), {}
    # Python delivers signals to the main thread alone.
    on_main = threading.current_thread() is threading.main_thread()
    for number in signal.Signals if on_main else ():
        fatal = number.name in _IF_FATAL and signal.getsignal(number) is signal.SIG_DFL
        if fatal or number.name in _ALWAYS:
            usual[number] = signal.getsignal(number)

    def restore(number: signal.Signals) -> None:
        signal.signal(number, usual[number] or signal.SIG_DFL)

    def handle(number: int, _: object) -> None:
        request.signal = request.signal or signal.Signals(number).name
        if number == signal.SIGINT:  # SIGTERM comes twice: from Slurm, and again from torchrun.
            restore(signal.SIGINT)

    for number in usual:
        signal.signal(number, handle)
    try:
        yield request
    finally:
        for number in usual:
            restore(number)
