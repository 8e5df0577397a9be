"""fp32 islands: regions that compute in fp32 even under autocast."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ampkit.tensors import map_tensors

F = TypeVar("F", bound=Callable[..., Any])

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def fp32_island(function_or_module: F) -> F:
    """Make a function, a module or a module class run in fp32. Also a decorator.

    Autocast is turned off inside, and half-precision tensors among the arguments are cast to
    fp32, however deeply they are nested; other dtypes pass as they are. A container that holds
    a half tensor is passed as a copy. A module is changed in place and returned, so its state-dict
    keys and its hooks stay as they were; for `nn.DataParallel`, decorate its class instead.
    """
    target: Any = function_or_module
    if isinstance(target, nn.Module):
        for tensor in (*target.parameters(), *target.buffers()):
            if (wide := widen(tensor.data)).dtype != tensor.dtype:
                tensor.data = wide
        if not _is_island(target):
            # Use a partial: a closure would still call the old module after a deepcopy or pickle.
            target.forward = functools.partial(_call_in_fp32, target.forward)
        return function_or_module
    if isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = fp32_island(target.forward)
        return function_or_module

    @functools.wraps(target)
    def island(*args: Any, **kwargs: Any) -> Any:
        return _call_in_fp32(target, *args, **kwargs)

    return cast(F, island)


def matmul_dtype(module: nn.Module, device: torch.device) -> torch.dtype:
    """Return the dtype of `module`'s matmuls, for fused code that bypasses its `forward`."""
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
        device.type
    )
    if casting and not _is_island(module):
        return torch.get_autocast_dtype(device.type)
    return next(module.parameters()).dtype


def widen(tensor: Tensor) -> Tensor:
    """Cast a tensor of less than single precision to single precision. Return others unchanged."""
    if tensor.is_floating_point() and tensor.element_size() < 4:
        return tensor.float()
    return tensor.to(torch.complex64) if tensor.dtype == torch.complex32 else tensor


def common_float(*tensors: Tensor) -> list[Tensor]:
    """Cast a kernel's inputs to float64 if any of them is, and otherwise to fp32."""
    double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return [tensor.to(torch.float64 if double else torch.float32) for tensor in tensors]


@contextmanager
def autocast_off(device_types: Iterable[str] = ()) -> Iterator[None]:
    """Turn autocast off on the usual kinds of device, and on any others given."""
    with ExitStack() as stack:
        for kind in {*_AUTOCAST_DEVICES, *device_types}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _is_island(module: nn.Module) -> bool:
    return getattr(module.forward, "func", None) is _call_in_fp32


def _call_in_fp32(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    device_types = set()

    def widen_argument(tensor: Tensor) -> Tensor:
        device_types.add(tensor.device.type)
        return widen(tensor)

    args, kwargs = map_tensors(widen_argument, (args, kwargs))
    with autocast_off(device_types):
        return function(*args, **kwargs)
