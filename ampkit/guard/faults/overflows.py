"""Finding an fp16 overflow that never reaches the loss, and the island that stops it.

An alignment search is the usual case. Its scores overflow, `argmax` turns them into finite and
wrong indices, and the step looks healthy.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ampkit.guard.faults.diagnosis import describe_origin
from ampkit.guard.faults.promotion import MOST_ISLANDS, can_help, on_islands, parents
from ampkit.guard.faults.tracing import Origin, first_overflow, is_bad
from ampkit.guard.runner import StepRunner
from ampkit.precision.hardware import Precision
from ampkit.torch_private import tree_leaves


class OverflowWatch(TorchFunctionMode):
    """Notices that an operation in a real forward pass has made an fp16 inf.

    It works above autograd, where it changes no result, and reads each output from the device. So
    it is for one step in many, and spares the closure a second call unless it has seen something.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen = self._on = False

    @contextmanager
    def watching(self, enabled: bool) -> Iterator[None]:
        if self._on or not enabled:
            yield
            return
        self._seen, self._on = False, True
        try:
            with torch.compiler.set_stance("force_eager"), self:
                yield
        finally:
            self._on = False

    def take(self) -> bool:
        """Tell whether anything has been seen since the last call."""
        seen, self._seen = self._seen, False
        return seen

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.dtype == torch.half]
        if made and not self._seen and "empty" not in getattr(func, "__name__", ""):
            with suppress(RuntimeError):  # A tensor cannot be read under vmap.
                self._seen = any(map(is_bad, made)) and not _passes_on(made, (args, kwargs))
        return result


def _passes_on(made: list[Tensor], arguments: Any) -> bool:
    """Tell whether an operation was handed an inf, such as a mask's, and so did not make one."""
    leaves = [x for x in tree_leaves(arguments) if not any(x is y for y in made)]
    return any(
        is_bad(x) if isinstance(x, Tensor) else type(x) is float and abs(x) == float("inf")
        for x in leaves
    )


@dataclass(frozen=True)
class HiddenOverflow:
    """An overflow in a pass whose loss is finite. It is plain data, to send between ranks."""

    where: str
    what: str
    islands: tuple[str, ...]  # What to keep in fp32 so that no overflow is left, if anything does.

    def __str__(self) -> str:
        return f"A value overflows fp16 without reaching the loss, in {self.where}: {self.what}"


def find_hidden_overflow(runner: StepRunner, precision: Precision) -> HiddenOverflow | None:
    """Call this within `runner.preserving_state`, for a step whose forward pass succeeds."""
    first = origin = first_overflow(runner, precision)
    if first is None:
        return None
    chosen: list[str] = []
    while origin and len(chosen) < MOST_ISLANDS:
        for name in _options(runner, origin, chosen):
            with on_islands(runner.model, [*chosen, name]):
                left = first_overflow(runner, precision)
                # Run backward too, since an island can break an activation checkpoint.
                works = not runner.probe(precision, 1.0).raised
            if works and (left is None or left.place[:2] != origin.place[:2]):
                chosen.append(name)
                origin = left
                break
        else:
            break
    where = f"{first.method or first.place.module or 'the closure'} ({first.place.source})"
    return HiddenOverflow(where, describe_origin(first, 1.0), () if origin else tuple(chosen))


def _options(runner: StepRunner, origin: Origin, chosen: list[str]) -> list[str]:
    """List the islands to try, smallest first."""
    module = origin.place.module
    layers = [x for x in (module, *parents(module)) if can_help(runner.model, x, chosen)]
    is_leaf = not any(True for _ in runner.model.get_submodule(module).children())
    method = origin.method and origin.method not in chosen and not (is_leaf and layers)
    return [origin.method, *layers] if method else layers
