"""Telling an exception about bad numbers from a bug."""

import dis
import functools
import itertools
import math
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ampkit.tensors import map_tensors
from ampkit.torch_private import TorchDispatchMode, tree_leaves

# Stack frames from these paths are skipped, to find the line in the user's code.
PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")

_BUGS = (
    *(AttributeError, ImportError, LookupError, NameError, NotImplementedError, OSError),
    *(RecursionError, StopIteration, TypeError, UnicodeError),
)
# "Finite", "infinite" and "singular" also describe loops, samplers and grammar, so in an error
# message they count only next to one of these nouns.
_QUANTITY = (
    r"(value|number|element|entr(y|ie)|loss(e)?|grad(ient)?|norm|tensor|array|matri(x|ce)|input"
    r"|output|weight|logit|(log.?)?likelihood|probabilit(y|ie)|variance|scale|score|result)s?"
)
_NUMERICAL_WORDS = re.compile(
    r"(?<![\w/\\.])(nans?|infs?)(?![\w/\\]|\.\w)"  # "nan" or "inf", except in a file name.
    r"|\b(non.?|not (all )?|be )finite\b|\binfinity\b"
    rf"|\b((in)?finite|singular) (\w+ )?{_QUANTITY}\b(?! (loop|recursion))"
    rf"|(\b|_){_QUANTITY}\b[^.]{{0,30}}\b(is|are|was|were|became|went) (infinite|singular)\b"
    r"|positive.(semi.?)?definite|without overflow"
    r"|satisfy the constraint|within the support"  # From torch.distributions.
    r"|should be between 0 and 1|var has negative entry"  # From torch's loss functions.
    r"|std >= 0|p_in >= 0|invalid Poisson rate",  # From torch's random samplers.
    re.IGNORECASE,
)
_NUMERICAL_CLASS = re.compile(r"NaN|Nan[A-Z]|Non[Ff]inite")
# Only torch's GPU allocator has an exception type for this. The rest raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator|\b(CUDA|HIP|MPS|XPU)\b[\w :]*\bout of memory"
    r"|_ALLOC_FAILED|_ALLOCATION_FAILED|cudaErrorMemoryAllocation"
)
_FINITENESS_TESTS = {"isnan", "isinf", "isfinite"}


def is_numerical(error: Exception) -> bool:
    """Tell whether `error` reports values, as opposed to shapes, types or anything else."""
    if isinstance(error, torch.linalg.LinAlgError | FloatingPointError | OverflowError):
        return True
    if isinstance(error, _BUGS):
        return False
    return bool(
        _NUMERICAL_WORDS.search(str(error))
        or _NUMERICAL_CLASS.search(type(error).__name__)
        or _follows_finiteness_test(error)
    )


def follows_from_non_finite(error: Exception, forward: Callable[[], object]) -> bool:
    """Tell whether `forward`, which has raised `error`, does so only because of a NaN or an inf.

    A NaN can come out as any exception: it fails a comparison, which empties a selection, which has
    the wrong shape. So the pass is run with every non-finite value replaced. A bug remains.
    """

    def raised() -> Exception | None:
        try:
            forward()
        except Exception as again:
            return again
        return None

    with torch.compiler.set_stance("force_eager"), _MadeFinite() as finite:
        without = raised()
    if not finite.replaced or (without and not is_numerical(without)):
        return False
    # Rule out a closure that differs anyway, as one that fetches its batch does.
    again = raised()
    return again is not None and site(again) == site(error)


def site(error: BaseException) -> tuple[object, ...]:
    """Identify an exception by its type and the last line of the user's that it came through."""
    frames = [(x.f_code.co_filename, line) for x, line in traceback.walk_tb(error.__traceback__)]
    return type(error), *[x for x in frames if not x[0].startswith(PLUMBING)][-1:]


def is_out_of_memory(error: Exception) -> bool:
    by_message = isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    return by_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


def summarise(error: BaseException) -> str:
    """Return an exception on one line, cut short, since some messages print a whole tensor."""
    message = " ".join(str(error).split())
    message = message if len(message) <= 300 else f"{message[:300]}..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _follows_finiteness_test(error: Exception) -> bool:
    """Recognise `assert x.isfinite().all()` and `if x.isnan(): raise`, whose text says nothing.

    This reads bytecode because notebooks and consoles may have no source.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    code = dis.get_instructions(last.tb_frame.f_code)
    *earlier, raising = (op for op in code if op.offset <= last.tb_lasti)
    if raising.opname != "RAISE_VARARGS":
        return False
    names: set[str] = set()
    # Walk the bytecode back to the branch that led to the raise, then through its condition.
    for op in itertools.dropwhile(lambda op: "_IF_" not in op.opname, reversed(earlier)):
        ends_statement = op.opname.startswith(("STORE", "RAISE", "RETURN", "POP_TOP"))
        # Stop at the previous statement, unless it assigns a name that the condition uses, as in
        # `ok = x.isfinite()`.
        if ends_statement and op.argval not in names:
            break
        if isinstance(op.argval, str):
            names.add(op.argval)
        # Include the names inside a generator expression.
        names.update(getattr(op.argval, "co_names", ()))
    return bool(names & _FINITENESS_TESTS)


class _MadeFinite(TorchDispatchMode):
    """Puts 1 in place of each NaN, and of each inf that an operation makes. A mask's stays."""

    replaced = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.is_view or "empty" in name or "out" in kwargs:
            return func(*args, **kwargs)
        without_nan = functools.partial(self._replaced, Tensor.isnan)
        if name.endswith("_"):  # It writes to its first argument, which must not be a copy.
            return func(args[0], *map_tensors(without_nan, args[1:]), **kwargs)
        result = func(*map_tensors(without_nan, args), **kwargs)
        if any(map(_has_inf, tree_leaves((args, kwargs)))):
            return map_tensors(without_nan, result)
        return map_tensors(functools.partial(self._replaced, lambda x: ~x.isfinite()), result)

    def _replaced(self, is_bad: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        if not (_is_readable(tensor) and is_bad(tensor).any()):
            return tensor
        self.replaced = True
        return tensor.masked_fill(is_bad(tensor), 1.0)


def _is_readable(x: Tensor) -> bool:
    return x.is_floating_point() and x.layout == torch.strided and not (x.is_nested or x.is_meta)


def _has_inf(value: object) -> bool:
    if isinstance(value, Tensor):
        return _is_readable(value) and bool(value.isinf().any())
    return isinstance(value, float) and math.isinf(value)
