"""Telling an exception about bad numbers from a bug."""

import dis
import itertools
import re

import torch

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
