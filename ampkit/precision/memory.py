"""Reusing memory between CPU steps, since torch has no caching allocator for the CPU.

Left alone, glibc returns the heap's top to the system after each step, to be paged in again by the
next. It also often cannot give a freed, aligned block to the next tensor of that size, so that a
large model's heap is half holes.
"""

import ctypes
import math
import os
import platform
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3  # From malloc.h.

_held = threading.local()


def keep_heap() -> None:
    """Have this process keep the memory that it frees, unless the user has tuned malloc."""
    if _GLIBC and not os.environ.keys() & {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"}:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**25)  # The highest threshold that glibc allows.
        _GLIBC.mallopt(_M_MXFAST, 0)  # Small free blocks would keep large ones from merging.


@torch.inference_mode(False)  # Leave inference mode, or training could not reuse the block.
def scratch(dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
    """Lend a CPU tensor of each shape, all from one block. This thread's next call reuses it."""
    sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
    if not hasattr(_held, "block") or len(_held.block) < sum(sizes):
        _held.block = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    parts = _held.block[: sum(sizes)].split(sizes)
    return [part.view(dtype).view(*shape) for part, shape in zip(parts, shapes, strict=True)]


def scratch_like(x: Tensor) -> Tensor:
    """Return a contiguous tensor like `x`: scratch memory on a CPU, and otherwise a new one."""
    return scratch(x.dtype, x.shape)[0] if x.device.type == "cpu" else x.new_empty(x.shape)
