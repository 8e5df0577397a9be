"""Half precision at about fp32's speed, on CPUs that have no hardware for it.

There torch's own half matmuls are up to 150 times slower than fp32, and its LSTM raises. Tensor
cores multiply half inputs, accumulate in fp32 and round once; the same is done here. The kernels
are replaced below autograd and autocast, so the backward pass is covered and every tensor keeps
the dtype, and hence the overflow and underflow, that it would have had.
"""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_OPERATORS = (
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "addmv",
    "convolution",
    "convolution_backward",
    "mkldnn_rnn_layer",
    "mkldnn_rnn_layer_backward",
)
_HALF = (torch.float16, torch.bfloat16)


@contextmanager
def emulated_half() -> Iterator[None]:
    """Emulate inside this block. It holds for the whole process, so keep the block short."""
    kernels = _native_kernels()
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, native in kernels.items():
                kernel = functools.partial(_through_fp32, native)
                library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
        yield
    finally:
        # Dropping the last reference does this too, but a traceback can keep one alive.
        library._destroy()


@functools.cache
def _native_kernels() -> dict[str, Any]:
    names = [n for n in _OPERATORS if "mkldnn" not in n or torch.backends.mkldnn.is_available()]
    return {name: torch.library.get_kernel(f"aten::{name}", "CPU") for name in names}


def _through_fp32(native: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
    half = args[0].dtype
    # Mixed dtypes go through untouched, to be refused as they would be on any hardware.
    floats = (x for x in args if isinstance(x, Tensor) and x.is_floating_point())
    if half not in _HALF or any(x.dtype != half for x in floats):
        return native.call_boxed(keyset, *args, **kwargs)
    result = native.call_boxed(keyset, *(_cast(x, half, torch.float32) for x in args), **kwargs)
    if isinstance(result, tuple):
        return tuple(_cast(x, torch.float32, half) for x in result)
    return _cast(result, torch.float32, half)


def _cast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return value.to(target) if isinstance(value, Tensor) and value.dtype == source else value
