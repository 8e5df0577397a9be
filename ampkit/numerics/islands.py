"""fp32 islands: regions that compute in fp32 even under autocast."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ampkit.tensors import map_tensors

F = TypeVar("F", bound=Callable[..., Any])

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
# Within a method's island: the dtype of each autocast that it has turned off, and how many
# autocast blocks enclose the method's own code.
_suspended: ContextVar[tuple[dict[str, torch.dtype], int] | None] = ContextVar(
    "suspended", default=None
)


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


def method_island(module: nn.Module, method: str) -> None:
    """Run the operations of one of `module`'s methods in fp32, but not the layers that it calls."""
    _wrap(module, method, _call_own_code_in_fp32)
    for layer in layers_of(module):
        _wrap(layer, "forward", _call_back_in_autocast)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a module's children, looking through the containers that are never called."""
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        yield from layers_of(child) if is_container else [child]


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
    # The second block is opened even if autocast is off, so that a method's island can see it.
    with autocast_off(device_types), torch.autocast("cpu", enabled=False):
        return function(*args, **kwargs)


def _wrap(module: nn.Module, method: str, wrapper: Callable[..., Any]) -> None:
    function = getattr(module, method)
    if getattr(function, "func", None) not in (wrapper, _call_in_fp32):
        wrapped = functools.partial(wrapper, function)
        vars(wrapped)["__wrapped__"] = function  # Frameworks read a method's signature.
        vars(module)[method] = wrapped


def _call_own_code_in_fp32(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kinds = filter(torch.amp.is_autocast_available, _AUTOCAST_DEVICES)
    dtypes = {x: torch.get_autocast_dtype(x) for x in kinds if torch.is_autocast_enabled(x)}
    if not dtypes:
        return function(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        token = _suspended.set((dtypes, _autocast_depth()))
        try:
            return function(*args, **kwargs)
        finally:
            _suspended.reset(token)

    return _call_in_fp32(run, *args, **kwargs)


def _call_back_in_autocast(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    dtypes, depth = _suspended.get() or ({}, None)
    # A further block means that the method has asked for fp32 here itself.
    if depth != _autocast_depth():
        return function(*args, **kwargs)
    with ExitStack() as stack:
        for kind, dtype in dtypes.items():
            stack.enter_context(torch.autocast(kind, dtype))
        return map_tensors(widen, function(*args, **kwargs))


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
