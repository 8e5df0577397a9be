"""Telling an exception about bad numbers from a bug."""

import dis
import itertools
import re

import torch

_BUGS = (AttributeError, ImportError, LookupError, NameError, OSError, TypeError)
_NUMERICAL_WORDS = re.compile(
    r"(?<![a-z])(nans?|infs?|infinite|infinity|(non)?finite|singular)(?![a-z])"
    r"|positive.(semi.?)?definite"
    r"|satisfy the constraint|within the support"  # torch.distributions
    r"|should be between 0 and 1",  # binary_cross_entropy
    re.IGNORECASE,
)
_NUMERICAL_CLASS = re.compile(r"NaN|Nan[A-Z]|Non[Ff]inite")
_FINITENESS_TESTS = {"isnan", "isinf", "isfinite"}


def is_numerical(error: Exception) -> bool:
    """Tell whether `error` reports values, as opposed to shapes, types or anything else."""
    if isinstance(error, torch.linalg.LinAlgError | ArithmeticError):
        return True
    if isinstance(error, _BUGS):
        return False
    return bool(
        _NUMERICAL_WORDS.search(str(error))
        or _NUMERICAL_CLASS.search(type(error).__name__)
        or _follows_finiteness_test(error)
    )


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def summarise(error: Exception) -> str:
    """Keep the message, but not the whole tensor that some of them print."""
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
    # The condition lies between the raise and the assignment or raise before it.
    condition = itertools.takewhile(
        lambda op: not op.opname.startswith(("STORE", "RAISE")), reversed(earlier)
    )
    return raising.opname == "RAISE_VARARGS" and any(
        isinstance(op.argval, str) and op.argval in _FINITENESS_TESTS for op in condition
    )
