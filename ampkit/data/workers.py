"""A loader's worker processes: keeping them through a signal, and noticing when one dies."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_GRACE_SECONDS = 10


class WorkerDied(RuntimeError):
    pass


def watched(loader: Iterable[T]) -> Iterator[T]:
    """Yield a `DataLoader`'s batches, and raise `WorkerDied` only while waiting for one.

    torch raises from its SIGCHLD handler, wherever the main thread is, even amid an update. Some
    handler is needed, since the rest of a batch that a dead worker had half sent never comes.
    """
    if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
        yield from loader  # torch installs no handler here.
        return
    usual, others = signal.getsignal(signal.SIGCHLD), set(multiprocessing.active_children())
    batches, waiting = iter(loader), False
    workers = set(multiprocessing.active_children()) - others

    def check(*_: object) -> None:
        for worker in workers if waiting else ():
            if worker.exitcode:
                cause = _cause(worker.exitcode)
                raise WorkerDied(f"A loader worker, process {worker.pid}, {cause}")

    signal.signal(signal.SIGCHLD, check)
    try:
        while True:
            waiting = True
            check()
            batch = next(batches, None)
            waiting = False
            if batch is None:
                return
            yield batch
    except Exception:
        waiting = False
        for worker in workers:  # They may wait for ever on a lock that the dead one held.
            worker.kill()
        raise
    finally:
        del batches
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGCHLD, usual or signal.SIG_DFL)


def outlast_signals(worker: int) -> None:
    """Terminals, Slurm and torchrun signal every process, and the trainer must finish its step."""

    def leave_soon(*_: object) -> None:
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()

    for name in ("SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, leave_soon)  # Not ignored: it is also how a parent ends a worker.


def _cause(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return f"was ended by {signal.Signals(-status).name}{hint}"
