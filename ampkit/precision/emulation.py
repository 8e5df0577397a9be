"""Half precision at about fp32's speed, on CPUs that have no hardware for it.

There torch's own half matmuls are up to 150 times slower than fp32, and its LSTM raises. Tensor
cores multiply half inputs, accumulate in fp32 and round once; the same is done here. The kernels
are wrapped below autograd and autocast, so the backward pass is covered and every tensor keeps
the dtype, and hence the overflow and underflow, that it would have had.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ampkit.flags import Flag
from ampkit.precision.kernels import wrap_kernel

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OPERATORS = (
    *("mm", "addmm", "addmm_", "bmm", "baddbmm", "addmv"),
    *("convolution", "convolution_backward"),
    *(_ATTENTION, f"{_ATTENTION}_backward"),
)
_ONEDNN_OPERATORS = ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward")
_HALF = (torch.float16, torch.bfloat16)

_emulating = Flag("emulating")
is_emulating = _emulating.is_on


@contextmanager
def emulated_half() -> Iterator[None]:
    """Emulate half precision in this block, on this thread, which also runs a CPU's backward."""
    wrap_kernels()
    with _emulating():
        yield


@functools.cache
def wrap_kernels() -> None:
    """Install the wrappers, for good: removing one under another thread's matmul crashes.

    Outside `emulated_half` they only pass the call on, which costs some microseconds.
    """
    onednn = _ONEDNN_OPERATORS if torch.backends.mkldnn.is_available() else ()
    for name in _OPERATORS + onednn:
        wrap_kernel(name, "CPU", _kernel)


def _kernel(name: str, native: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
    half = args[0].dtype
    if half not in _HALF or not is_emulating() or _mixes_dtypes(name, args):
        return native.call_boxed(keyset, *args, **kwargs)
    wide = {key: _cast(value, half, torch.float32) for key, value in kwargs.items()}
    result = native.call_boxed(keyset, *(_cast(x, half, torch.float32) for x in args), **wide)
    if name.endswith("_"):
        return args[0].copy_(result)
    # Leave attention's second result, the logsumexp, in fp32, as real hardware does.
    if name == _ATTENTION:
        return result[0].to(half), result[1]
    if isinstance(result, tuple):
        return tuple(_cast(x, torch.float32, half) for x in result)
    return _cast(result, torch.float32, half)


def _mixes_dtypes(name: str, args: tuple[Any, ...]) -> bool:
    """Tell whether a call mixes float dtypes, which must raise as it does on real hardware."""
    dtypes = {x.dtype for x in args if isinstance(x, Tensor) and x.is_floating_point()}
    return len(dtypes) > 1 and not name.startswith(_ATTENTION)


def _cast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return value.to(target) if isinstance(value, Tensor) and value.dtype == source else value
