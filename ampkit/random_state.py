"""Saving the global random generators, and putting them back."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


class RandomState:
    """The global generators of torch, numpy and `random`, as they are now."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._cpu, self._python = torch.get_rng_state(), random.getstate()
        self._devices = {
            x: torch.get_device_module(x).get_rng_state(x)
            for x in devices
            if x.type not in ("cpu", "meta")
        }
        # The guard needs nothing but torch, so numpy counts only if something else has loaded it.
        self._numpy = getattr(sys.modules.get("numpy"), "random", None)
        self._numpy_state = self._numpy and self._numpy.get_state(legacy=False)

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        random.setstate(self._python)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        if self._numpy:
            self._numpy.set_state(self._numpy_state)


@contextmanager
def forked_random(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """After the block, put back the CPU's generators and those of `devices`."""
    before = RandomState(devices)
    try:
        yield
    finally:
        before.restore()
