"""Running feature extraction on every core."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from ampkit.errors import UsageError

T = TypeVar("T")

_MOST_WORKERS = 61  # Windows allows no more.


def usable_cores() -> int:
    # Containers and Slurm jobs may use only some of the machine's cores.
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def run_jobs(jobs: Mapping[str, Callable[[], T]], workers: int) -> Iterator[tuple[str, T]]:
    """Yield (name, result) as picklable jobs finish. One worker means this process."""
    workers = min(workers, len(jobs), _MOST_WORKERS)
    if workers <= 1:
        yield from ((name, job()) for name, job in jobs.items())
        return
    others = set(multiprocessing.active_children())
    # Windows and macOS must spawn, and forking a process that runs torch's threads is unsafe.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=_start_worker) as pool:
        waiting = {pool.submit(job): name for name, job in jobs.items()}
        try:
            for future in as_completed(list(waiting)):
                yield waiting[future], future.result()
                del waiting[future]
        except BrokenProcessPool as error:
            suspects = ", ".join(list(waiting.values())[:workers])
            raise UsageError(
                f"A worker process died while preparing {suspects}, probably out of memory. "
                "Finished work is kept: repeat the command with data.prepare_workers=1."
            ) from error
        finally:
            if waiting:  # Interrupted: do not sit out jobs that take minutes.
                for process in set(multiprocessing.active_children()) - others:
                    process.terminate()


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
