"""Following non-finite values back to the operation that made them.

Every operation of a forward and backward pass is watched, below autocast and autograd. A tensor
that holds NaN or inf is tagged with where that came from, and passes the tag on. So a value that
is masked away again, or a mask's own -inf, is never blamed for a fault that it had no part in.
"""

import bisect
import cmath
import functools
import math
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ampkit import torch_private
from ampkit.guard.exceptions import PLUMBING
from ampkit.guard.results import Failure, PassResult
from ampkit.guard.runner import Closure, StepRunner
from ampkit.loss import Loss
from ampkit.numerics.islands import widen
from ampkit.precision.execution import plain_path
from ampkit.precision.hardware import Precision
from ampkit.tensors import map_tensors
from ampkit.torch_private import TorchDispatchMode, tree_leaves

_EARLIER = 2  # How many of the layers that ran last are remembered.
# These operations return uninitialised memory, in which a NaN means nothing.
_UNSET = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Place(NamedTuple):
    """Where in a model an operation ran."""

    module: str  # The module's name, or "" outside every submodule.
    source: str = ""  # file:line
    earlier: tuple[str, ...] = ()  # The innermost layers of `module` that ran last, latest first.


@dataclass(frozen=True)
class Origin:
    """The operation at which a NaN or an inf first appeared."""

    order: int
    place: Place
    backward: bool
    operation: str
    made: str  # "NaN" or "inf".
    dtype: torch.dtype
    inputs: tuple[str, ...]  # The range of values in each input.
    true_peak: float | None = None  # The largest absolute result in fp32, if that is finite.
    # If no operation made the value: the input, parameter or buffer that already held it.
    given: str | None = None
    meant: bool = False  # Whether the value is a mask's deliberate -inf, and not a fault.
    # If a non-finite tensor was an input: its number of rows, and the indices of the bad ones.
    rows: tuple[int, tuple[int, ...]] = (0, ())
    method: str = (
        ""  # The method that ran it, such as "net.forward". Only `first_overflow` sets it.
    )


def trace(
    runner: StepRunner, precision: Precision, scale: float | None
) -> tuple[PassResult, Origin | None, Place]:
    """Run a step on the plain path. Return its result, its fault's origin, and where it ended."""
    tracer, losses = _Tracer(runner.model), list[Tensor]()
    # A probe first restores every guarded model, and a NaN in another one is not this step's fault.
    tracer.is_tracing = False

    def recording(closure: Closure) -> Tensor | Loss:
        tracer.is_tracing = True
        value = closure()
        losses.extend(value.terms.values() if isinstance(value, Loss) else [value])
        return value

    closures = [functools.partial(recording, closure) for closure in runner.closures]
    with plain_path(), tracer.watching():
        result = runner.probe(precision, scale, closures)
    if result.raised:
        return result, tracer.latest, tracer.last_place
    if result.failure is Failure.BACKWARD:
        return result, tracer.origin_of(x.grad for x in runner.parameters), tracer.last_place
    if not result.non_finite:
        return result, tracer.origin_of(losses), tracer.last_place
    name = result.non_finite[0]
    tensors = dict([*runner.model.named_buffers(), *runner.model.named_parameters()])
    origin = tracer.origin_of([tensors.get(name)])
    owner = Place(name.rpartition(".")[0], origin.place.source if origin else "")
    if origin and not origin.place.module:
        origin = replace(origin, place=owner)
    return result, origin, owner


def first_overflow(runner: StepRunner, precision: Precision) -> Origin | None:
    """Run a step's forward pass, and return its first overflow, wherever that leads."""
    tracer = _Tracer(runner.model)
    with plain_path(), tracer.watching():
        runner.probe(precision, None)
    return tracer.overflow


class _Tracer(TorchDispatchMode):
    """Tags each non-finite tensor, by its storage, with the operation that first made one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model, self._count, self.is_tracing = model, 0, True
        self._tags: dict[int, Origin] = {}
        self._stack = [Place("")]  # The modules whose forward pass is running, outermost first.
        # Autograd's node numbers. `_places` holds where each node was made.
        self._nodes: list[int] = []
        self._places: list[Place] = []
        self._names = {_address(x): f"parameter {name}" for name, x in model.named_parameters()}
        self._buffers = {_address(x) for x in model.buffers() if _holds_numbers(x)}
        self._names |= {
            _address(x): f"buffer {n}" for n, x in model.named_buffers() if _holds_numbers(x)
        }
        self.latest: Origin | None = None  # The origin of the last non-finite result.
        self.overflow: Origin | None = None  # The first result that was too large for fp16.
        self.last_place = Place("")

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    hooks = (
                        module.register_forward_pre_hook(self._entering(name), prepend=True),
                        module.register_forward_hook(self._leave, always_call=True),
                    )
                    for hook in hooks:
                        stack.enter_context(hook)
            with torch.compiler.set_stance("force_eager"), self:
                yield

    def origin_of(self, tensors: Iterable[Tensor | None]) -> Origin | None:
        """Return the earliest cause of what is not finite in `tensors`."""
        tags = (self._tags.get(_address(x)) for x in tensors if x is not None and is_bad(x))
        return min(filter(None, tags), key=_precedence, default=None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func.is_view or not self.is_tracing:
            return func(*args, **(kwargs or {}))
        # With gradients enabled, this is a forward operation, even inside the backward pass:
        # activation checkpointing runs such operations.
        node = None if torch.is_grad_enabled() else torch_private.running_autograd_node()
        place = self._here() if node is None else self._place_of(node)
        inputs = [x for x in tree_leaves((args, kwargs)) if _holds_numbers(x)]
        try:
            result = func(*args, **(kwargs or {}))
        except Exception:
            self._note_use(func, inputs, place)
            raise
        outputs = [x for x in tree_leaves(result) if _holds_numbers(x)]
        if not outputs:
            self._note_use(func, inputs, place)
        taken = set(map(_address, inputs))
        for address in set(map(_address, outputs)) - taken:
            # Drop any stale tag, since the output may reuse a freed tensor's memory.
            self._tags.pop(address, None)
        name = func.overloadpacket.__name__
        if name == "clone" and not taken & (self._tags.keys() | self._names.keys()):
            return result  # A copy of a bad input is blamed where it is first used.
        # Batch norm writes to its running statistics without returning them.
        if "batch_norm" in name:
            outputs += [x for x in inputs if _address(x) in self._buffers]
        bad = [] if name in _UNSET else list(filter(is_bad, outputs))
        if not bad:
            return result
        # Fast case: most operations of a failing pass only propagate an input's NaN.
        tags = (self._tags[_address(x)] for x in inputs if _address(x) in self._tags and is_bad(x))
        cause = min(tags, key=_precedence, default=None)
        if cause is None or cause.meant:
            cause = self._origin(
                func, args, kwargs or {}, place, node, bad, set(map(_address, outputs))
            )
        for tensor in bad:
            self._tags[_address(tensor)] = cause
        if not cause.meant:
            self.latest = cause
        return result

    def _note_use(self, func: Any, inputs: list[Tensor], place: Place) -> None:
        """Note a NaN or an inf that has become an index, a condition or an exception."""
        user = Origin(0, place, False, func.overloadpacket.__name__.strip("_"), "", torch.float, ())
        for tensor in filter(is_bad, inputs):
            cause = self._tags.get(_address(tensor)) or self._as_given(tensor, user)
            if not cause.meant:
                self.latest = cause

    def _origin(
        self,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        place: Place,
        node: Any,
        bad: list[Tensor],
        written: set[int],
    ) -> Origin:
        """Explain the `bad` outputs of an operation that was handed no known fault."""
        name, leaves = func.overloadpacket.__name__, tree_leaves((args, kwargs))
        inputs = [x for x in leaves if _holds_numbers(x)]
        self._count += 1
        origin = Origin(
            self._count,
            place,
            backward=node is not None,
            operation=node.name() if node is not None else name.strip("_"),
            made="NaN" if bad[0].isnan().any() else "inf",
            dtype=bad[0].dtype,
            inputs=(),
            meant=_is_mask(bad[0]) and any(x == -math.inf for x in leaves if type(x) is float),
        )
        # An in-place operation has overwritten its input, so only that input's tag can show whether
        # it was non-finite before.
        causes = [
            self._tags.get(_address(x)) or self._as_given(x, origin)
            for x in inputs
            if (_address(x) in self._tags or _address(x) not in written) and is_bad(x)
        ]
        cause = min(causes, key=_precedence, default=None)
        if cause and cause.given and cause.meant and name.endswith(("mm", "convolution")):
            # A -inf that enters a matmul is bad data, such as log(0), and not a mask.
            cause = replace(cause, meant=False)
        if cause is None or (cause.meant and not all(map(_is_mask, bad))):
            peak = None if written & set(map(_address, inputs)) else _true_peak(func, args, kwargs)
            cause = replace(
                origin,
                inputs=tuple(_range(x) for x in inputs if _address(x) not in written),
                true_peak=peak,
            )
            too_large = peak or (name.endswith("_") and cause.made == "inf" and not cause.meant)
            half = cause.dtype == torch.half
            if half and too_large and not self.overflow and not any(map(_is_filled, inputs)):
                self.overflow = replace(cause, method=self._running_method())
        return cause

    def _as_given(self, tensor: Tensor, user: Origin) -> Origin:
        return replace(
            user,
            made="NaN" if tensor.isnan().any() else "inf",
            inputs=(_range(tensor),),
            dtype=tensor.dtype,
            given=self._names.get(_address(tensor), f"an input of shape {tuple(tensor.shape)}"),
            meant=_is_mask(tensor),
            rows=(0, ()) if _address(tensor) in self._names else _bad_rows(tensor),
        )

    def _entering(self, name: str) -> Any:
        return lambda *_: self._stack.append(Place(name))

    def _leave(self, *_: Any) -> None:
        left, outer = self._stack.pop(), self._stack[-1]
        earlier = (*(left.earlier or [left.module]), *outer.earlier)
        self._stack[-1] = outer._replace(earlier=earlier[:_EARLIER])

    def _here(self) -> Place:
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(PLUMBING):
            frame = frame.f_back
        source = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        self.last_place = self._stack[-1]._replace(source=source)
        # Record where the latest autograd node was made. If this operation has a node, it exists
        # already.
        number = torch_private.latest_node_number()
        if not self._nodes or self._nodes[-1] < number:
            self._nodes.append(number)
            self._places.append(self.last_place)
        return self.last_place

    def _running_method(self) -> str:
        """Name the innermost method of one of the model's modules that is running."""
        names = {id(module): name for name, module in self._model.named_modules()}
        for frame, _ in traceback.walk_stack(None):
            owner, method = frame.f_locals.get("self"), frame.f_code.co_name
            own = not frame.f_code.co_filename.startswith(PLUMBING)
            if own and id(owner) in names and hasattr(owner, method):
                return f"{names[id(owner)]}.{method}".lstrip(".")
        return ""

    def _place_of(self, node: Any) -> Place:
        parameter = getattr(node, "variable", None)
        if parameter is not None:  # The node accumulates that parameter's gradient.
            name = self._names.get(_address(parameter), "").removeprefix("parameter ")
            return Place(name.rpartition(".")[0])
        index = bisect.bisect_left(self._nodes, torch_private.node_number(node))
        return self._places[index] if index < len(self._places) else Place("")


def _holds_numbers(value: Any) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return dense and (value.is_floating_point() or value.is_complex()) and value.numel() > 0


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def is_bad(tensor: Tensor) -> bool:
    # A finite sum proves in one pass that all values are finite. A non-finite sum may be a mere
    # overflow, so the elements are then checked.
    suspect = _holds_numbers(tensor) and not cmath.isfinite(tensor.sum().item())
    return suspect and not tensor.isfinite().all()


def _is_mask(tensor: Tensor) -> bool:
    return not tensor.is_complex() and bool((tensor < math.inf).all())


def _is_filled(tensor: Tensor) -> bool:
    """Recognise a mask that uses one finite value, such as -1e9, in place of -inf."""
    low = tensor[tensor <= torch.finfo(torch.half).min] if not tensor.is_complex() else None
    return (
        low is not None and low.numel() > 0 and bool((low == low[0]).all() and low[0] > -math.inf)
    )


def _precedence(origin: Origin) -> tuple[bool, int]:
    return origin.meant, origin.order


def _bad_rows(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    rows = torch.atleast_1d(tensor).isfinite()
    return len(rows), tuple((~rows.reshape(len(rows), -1).all(dim=1)).nonzero()[:, 0].tolist())


def _range(tensor: Tensor) -> str:
    values = widen(tensor.detach().abs() if tensor.is_complex() else tensor.detach())
    known, count = values[~values.isnan()], int(values.isnan().sum())
    parts = [f"{known.min():.3g} to {known.max():.3g}"] if known.numel() else []
    if count:
        parts.append(f"{count} NaN")
    return " and ".join(parts)


def _true_peak(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
    """Run an operation again in fp32. If that is finite, the fault was an overflow."""
    if torch.Tag.nondeterministic_seeded in func.tags:
        return None
    with suppress(RuntimeError):  # Some operations reject fp32 arguments in place of half ones.
        wide = {key: value for key, value in map_tensors(widen, kwargs).items() if key != "dtype"}
        results = filter(_holds_numbers, tree_leaves(func(*map_tensors(widen, args), **wide)))
        peak = torch.stack([x.abs().max() for x in results]).max().item()
        return peak if math.isfinite(peak) else None
    return None
