"""Running each benchmark contender in its own process, so that its peak memory is its own."""

import logging
import math
import multiprocessing
import os
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from workloads import WORKLOADS, our_step, peer_step, seconds_of

from ampkit.precision.hardware import allow_tf32

_STATUS = Path("/proc/self/status")
# With these, glibc keeps all the memory that is freed, so that no step pays for page faults.
_KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class Entry(NamedTuple):
    """What one contender runs: a workload, in ampkit or in its peer."""

    workload: str
    device: str
    precision: str
    peer: bool = False
    overrides: tuple[str, ...] = ()
    tuned: bool = False  # Whether malloc is tuned for it. ampkit tunes its own, as in any run.

    def environment(self) -> dict[str, str]:
        usual = {key: x for key, x in os.environ.items() if not key.startswith("MALLOC_")}
        return usual | _KEEP_HEAP if self.tuned else usual


class Contender(ProcessPoolExecutor):
    """A worker process that builds an `Entry`'s model, and times one step on request."""

    def __init__(self, entry: Entry, peers: Path) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        # The first job starts the process, and glibc reads its settings only then.
        with mock.patch.dict(os.environ, entry.environment(), clear=True):
            self._ready = self.submit(_start, entry, peers)

    def warm_up(self, steps: int) -> str | None:
        """Take untimed steps, and return the error if one fails, as some peers do in fp16."""
        try:
            self._ready.result()
            for _ in range(steps):
                self.step()
        except Exception as error:
            return f"{type(error).__name__}: {error}".splitlines()[0]
        return None

    def step(self) -> float:
        return self.submit(_call, "step").result()

    def facts(self) -> dict[str, Any]:
        return self.submit(_call, "facts").result()


class _Runner:
    """The model and batch inside a contender's process."""

    def __init__(self, entry: Entry, peers: Path) -> None:
        self._device = device = torch.device(entry.device)
        workload = WORKLOADS[entry.workload]
        allow_tf32(device, True)
        batch = workload.batch(workload.size(device), device)
        if entry.peer:
            peer = workload.load_peer(peers, batch)
            model = peer.model
        else:
            model = recipe = workload.recipe(*entry.overrides)
        self._parameters = sum(parameter.numel() for parameter in model.parameters())
        torch.optim.AdamW(model.parameters())  # The first optimizer imports much of torch.
        # The baseline is everything loaded so far except the weights, so imports are not counted.
        self._idle = _resident("VmRSS") - 4 * self._parameters if device.type == "cpu" else 0
        model.to(device)
        if entry.peer:
            self._step = peer_step(peer, entry.precision)
        else:
            self._step = our_step(recipe, batch, entry.precision)

    def step(self) -> float:
        return seconds_of(self._step, self._device)

    def facts(self) -> dict[str, Any]:
        on_cpu = self._device.type == "cpu"
        peak = _resident("VmHWM") if on_cpu else torch.cuda.max_memory_allocated(self._device)
        return {"peak_mb": (peak - self._idle) / 1e6, "parameters": self._parameters}


_runners: list[_Runner] = []  # Holds one runner in each contender's process.


def _start(entry: Entry, peers: Path) -> None:
    if entry.peer:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
    _runners.append(_Runner(entry, peers))


def _call(method: str) -> Any:
    return getattr(_runners[0], method)()


def _resident(field: str) -> float:
    """Read a memory field of /proc/self/status, in bytes. Return NaN if this is not Linux.

    getrusage is not used, because a child inherits its parent's peak there.
    """
    found = re.search(rf"{field}:\s*(\d+)", _STATUS.read_text()) if _STATUS.exists() else None
    return 1024 * int(found[1]) if found else math.nan
