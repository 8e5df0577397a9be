"""One side of a benchmark in a process of its own, where no other can touch its memory."""

import logging
import math
import multiprocessing
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from workloads import WORKLOADS, our_step, peer_step, seconds_of

from ampkit.precision.hardware import allow_tf32

_STATUS = Path("/proc/self/status")


class Entry(NamedTuple):
    workload: str
    device: str
    precision: str
    peer: bool = False
    overrides: tuple[str, ...] = ()


class Contender(ProcessPoolExecutor):
    def __init__(self, entry: Entry, peers: Path) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._ready = self.submit(_start, entry, peers)

    def warm_up(self, steps: int) -> str | None:
        """Return why this contender cannot run, if it cannot. Some peers raise in half."""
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
    def __init__(self, entry: Entry, peers: Path) -> None:
        self._device = device = torch.device(entry.device)
        workload = WORKLOADS[entry.workload]
        allow_tf32(device, True)
        batch = workload.batch(workload.size(device), device)
        if entry.peer:
            model, loss = workload.load_peer(peers, batch)
        else:
            model = recipe = workload.recipe(*entry.overrides)
        self._parameters = sum(parameter.numel() for parameter in model.parameters())
        torch.optim.AdamW(model.parameters())  # The first optimizer imports much of torch.
        # Idle is all that is loaded by now but the weights, so a side's imports do not count.
        self._idle = _resident("VmRSS") - 4 * self._parameters if device.type == "cpu" else 0
        model.to(device)
        if entry.peer:
            self._step = peer_step(model, loss, entry.precision)
        else:
            self._step = our_step(recipe, batch, entry.precision)

    def step(self) -> float:
        return seconds_of(self._step, self._device)

    def facts(self) -> dict[str, Any]:
        on_cpu = self._device.type == "cpu"
        peak = _resident("VmHWM") if on_cpu else torch.cuda.max_memory_allocated(self._device)
        return {"peak_mb": (peak - self._idle) / 1e6, "parameters": self._parameters}


_runners: list[_Runner] = []  # In a contender's process, its own.


def _start(entry: Entry, peers: Path) -> None:
    if entry.peer:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
    _runners.append(_Runner(entry, peers))


def _call(method: str) -> Any:
    return getattr(_runners[0], method)()


def _resident(field: str) -> float:
    """Return bytes, or NaN off Linux. getrusage would count the parent's peak as the child's."""
    found = re.search(rf"{field}:\s*(\d+)", _STATUS.read_text()) if _STATUS.exists() else None
    return 1024 * int(found[1]) if found else math.nan
