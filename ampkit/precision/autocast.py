"""Running code in a chosen precision, whatever autocast blocks it opens itself.

Accelerate wraps a model's `forward` in autocast, and many models open a block of their own. Left
alone, such a block would make a retry in fp32 run in half precision again, or run fp16 with no
loss scale.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from ampkit.flags import Flag, Replacement
from ampkit.numerics.islands import autocast_off
from ampkit.precision.cuda import safe_kernels
from ampkit.precision.emulation import emulated_half
from ampkit.precision.hardware import DTYPES, Precision

_imposed: ContextVar[torch.dtype | None] = ContextVar("imposed", default=None)
# Within `with half_weights():`, fp32 is had by casting each operation's weights up.
half_weights = Flag("half_weights")


@contextmanager
def imposing(precision: Precision, device: torch.device) -> Iterator[None]:
    """Surround a forward and backward pass. Autocast starts off, and any block has `precision`."""
    token = _imposed.set(DTYPES[precision.name])
    emulation = emulated_half() if precision.emulated else nullcontext()
    try:
        with autocast_off(), _replacement(), emulation, safe_kernels(device):
            yield
    finally:
        _imposed.reset(token)


@contextmanager
def autocast(precision: Precision, device: torch.device) -> Iterator[None]:
    """Surround a forward pass."""
    # `imposing` turns a half-precision block into one that casts up.
    half = precision.name != "fp32"
    dtype = DTYPES[precision.name] if half else torch.float16
    with torch.autocast(device.type, dtype) if half or half_weights.is_on() else nullcontext():
        yield


def _enter(block: torch.autocast) -> Any:
    entered = _replacement.stock(block)
    wanted = None if torch.compiler.is_compiling() else _imposed.get()
    kind = block.device
    # The block's own exit puts back what is changed here.
    if wanted and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind).itemsize < 4:
        # A block with no gradients is often around a frozen model with half-precision weights.
        if wanted == torch.float32 and torch.is_grad_enabled() and not half_weights.is_on():
            torch.set_autocast_enabled(kind, False)
        else:
            torch.set_autocast_dtype(kind, wanted)
    return entered


_replacement: Replacement = Replacement(torch.autocast, "__enter__", _enter)
