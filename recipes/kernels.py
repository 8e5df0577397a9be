"""What the recipes' CPU kernels share. numba compiles them, so that no C compiler is needed.

A kernel fuses elementwise work that torch would do in many passes over memory. The guard must see
every NaN and inf, so nothing here assumes that a number is finite. Constants are written as
`f32(...)`, since numba would otherwise widen the arithmetic to float64. A loop that sometimes
keeps an element's old value is compiled to masked stores, which are slow on AMD's processors.
"""

import ctypes
import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba.core import event
from numba.core.errors import NumbaError
from numba.extending import intrinsic, is_jitted
from numpy.typing import NDArray
from torch import Tensor

from ampkit.errors import UsageError
from ampkit.flags import Flag
from ampkit.torch_private import c_interface

_logger = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
Floats = NDArray[np.float32]
f32 = np.float32

# "contract" allows fused multiply-adds and nothing else. Division by 0 gives inf, as in torch.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}
_HELPER: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}

_in_task = Flag("in_task")
_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_torch = c_interface()
_torch.torch_parallel_for.argtypes = [*[ctypes.c_int64] * 3, _Task, ctypes.c_void_p]


class _Notice(event.Listener):
    """Explains the pause, the first time that a kernel is not found on disk."""

    given = False

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__
        if str(module).startswith("ampkit.") and not self.given:
            self.given = True
            _logger.info("Compiling CPU kernels, which takes under a minute. They are then kept.")

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:compile", _Notice())


def kernel(function: F) -> F:
    """Compile a function at its first call, and keep the machine code on disk for later runs."""
    # numba notices a change only in a kernel's own file, and not in those of the functions that it
    # calls. So the name under which it is kept has a hash of this file and of the kernel's folder.
    function.__qualname__ += f"_{_version(Path(function.__code__.co_filename).parent)}"
    try:
        compiled: Any = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        return cast(F, numba.njit(**_OPTIONS)(function))
    if hasattr(compiled, "compile"):  # It is the bare function if numba is disabled.
        compiled.compile = functools.partial(_compile, compiled, compiled.compile)
    return cast(F, compiled)


def _compile(compiled: Any, load_or_compile: Callable[[Any], T], signature: Any) -> T:
    """Compile as numba does, except that a damaged file or a full disk only costs time."""
    folder = compiled.stats.cache_path
    try:
        return load_or_compile(signature)
    except NumbaError:
        raise
    except OSError as error:  # The kernel was compiled before the write failed, and is in memory.
        _logger.warning("A kernel cannot be kept in %s: %s", folder, error)
    except Exception:  # Unpickling a damaged file may raise nearly anything.
        _logger.warning("A kernel in %s is damaged, and is compiled again.", folder)
        compiled.recompile()  # This empties its index.
    return load_or_compile(signature)


@functools.cache
def _version(folder: Path) -> str:
    sources = [Path(__file__), *sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


def compile_now(function: Any, types: str) -> None:
    """Compile or load a kernel, for numba's `types` of its arguments after `start` and `stop`."""
    _require_jit()
    function.compile(f"(i8, i8, {types})")
    function.disable_compile()


def inlined(function: F) -> F:
    """Mark a function that only kernels call. It is inlined, so that their loops vectorise."""
    return cast(F, numba.njit(forceinline=True, **_OPTIONS)(function))


def helper(function: F) -> F:
    """Mark a function that only kernels call, and that neither allocates nor returns an array.

    It needs no Python wrapper and no reference counts, which are most of the time to compile it.
    """
    return cast(F, numba.njit(fastmath={"contract"}, **_HELPER)(function))


def suits_kernels(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype != torch.float64


def in_parallel(function: Callable[..., T], count: int, least: int, *args: Any) -> list[T]:
    """Call `function(start, stop, *args)` for ranges of at least `least` that cover `count`.

    The ranges run on torch's own threads. A second pool would compete with those, which spin for
    a while after each matmul. Tensors are passed as arrays, and bf16 ones as their bits.

    `function` may use torch, outside autograd and autocast. If there are several ranges, all that
    it calls stays on its own thread, so the kernels that it calls need `compile_now`. The results
    are returned in order. Each call of torch passes the GIL on, so make few, and index arrays.
    """
    _require_jit()
    given = [_array(x) if isinstance(x, Tensor) else x for x in args]
    parts = 1 if _in_task.is_on() else min(torch.get_num_threads(), count // least)
    if parts <= 1:
        return [function(0, count, *given)]
    if is_jitted(function):  # An empty range compiles it here, and not on a thread's small stack.
        function(0, 0, *given)
    results: dict[int, tuple[int, T]] = {}
    errors: list[BaseException] = []
    inference = torch.is_inference_mode_enabled()

    def task(first: int, last: int, _: object) -> None:
        try:
            with _in_task(), torch.inference_mode(inference), torch.no_grad():
                start, stop = first * count // parts, last * count // parts
                results[first] = last - first, function(start, stop, *given)
        except BaseException as error:  # It cannot pass through torch's C code.
            errors.append(error)

    _torch.torch_parallel_for(0, parts, 1, _Task(task), None)
    if errors:
        raise errors[0]
    if sum(size for size, _ in results.values()) != parts:
        raise KeyboardInterrupt  # Only a signal can end a task before its `try`.
    return [results[first][1] for first in sorted(results)]


def arrays(*tensors: Tensor) -> list[Floats]:
    """Return views for a kernel, so that a loop does not make them again at each step."""
    return [_array(x) for x in tensors]


def _require_jit() -> None:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise UsageError(
            "NUMBA_DISABLE_JIT is set, and training on a CPU needs numba's kernels. Unset it, or "
            "train more slowly without them, with debug=plain."
        )


def _array(x: Tensor) -> NDArray[Any]:
    x = x.detach()
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def _bitcast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return intrinsic(lambda _, value: (target(source), generate))


_bits = _bitcast(numba.float32, numba.int32)
_from_bits = _bitcast(numba.int32, numba.float32)


@inlined
def exp(x: f32) -> f32:
    """Return exp(x) within 3e-7 of its size. It is 0 below -87, and inf above 88.3."""
    # Adding this constant rounds to a whole number, which is then in the sum's low bits.
    magic = f32(1.5 * 2**23)
    rounded = x * f32(1.442695041) + magic
    power = rounded - magic
    r = x - power * f32(0.693359375) + power * f32(2.12194440e-4)  # log(2), in two parts.
    q = r * r  # The terms are paired, so that they do not all wait for each other.
    high = f32(1 / 24) + r * f32(1 / 120) + q * f32(1 / 720)
    series = f32(1) + (r + q * (f32(1 / 2) + r * f32(1 / 6) + q * high))
    result = series * _from_bits(np.int32((_bits(rounded) + 127) << 23))
    result = f32(0) if x < f32(-87) else result
    return f32(np.inf) if x > f32(88.3) else result


@inlined
def log(x: f32) -> f32:
    """Return log(x) for a positive, normal x. NaN and inf give NaN."""
    power = np.int32(np.int32(_bits(x) - 0x3F3504F3) >> 23)  # The constant is sqrt(1 / 2).
    fraction = _from_bits(np.int32(_bits(x) - (power << 23)))
    s = (fraction - f32(1)) / (fraction + f32(1))
    q = s * s
    series = f32(2) + q * (f32(2 / 3) + q * (f32(2 / 5) + q * (f32(2 / 7) + q * f32(2 / 9))))
    return f32(power) * f32(0.6931471806) + s * series + (x - x)


@inlined
def sigmoid(x: f32) -> f32:
    return f32(1) / (f32(1) + exp(-x))


@inlined
def tanh(x: f32) -> f32:
    # Near 0 the subtraction would lose digits, so the Taylor series is used there.
    q = x * x
    series = f32(-1 / 3) + q * (f32(2 / 15) + q * (f32(-17 / 315) + q * f32(62 / 2835)))
    far = f32(1) - f32(2) / (f32(1) + exp(x + x))
    return x + x * q * series if q < f32(0.09) else far


@inlined
def fill(out: Floats, value: f32) -> None:
    """Do `out[:] = value`, which numba does not vectorise."""
    for n in range(len(out)):
        out[n] = value


@inlined
def add(out: Floats, x: Floats) -> None:
    for n in range(len(out)):
        out[n] += x[n]


@numba.njit(fastmath={"reassoc"})  # Any order will do, so the sum vectorises.
def total(x: Floats) -> f32:
    result = f32(0)
    for n in range(len(x)):
        result += x[n]
    return result


# The sum may be reordered, or it could not be vectorised.
@numba.njit(fastmath={"reassoc", "contract"}, forceinline=True, **_HELPER)  # type: ignore[untyped-decorator]
def dot(left: Floats, right: Floats) -> f32:
    result = f32(0)
    for index in range(len(left)):
        result += left[index] * right[index]
    return result


@inlined
def to_bf16(x: f32) -> np.uint16:
    """Round to the nearest bf16, with ties to even, and return its bits."""
    bits = _bits(x)
    rounded = np.uint16(np.uint32(bits + 0x7FFF + np.int32((bits >> 16) & 1)) >> np.uint32(16))
    return rounded if x == x else np.uint16(0x7FC0)


@inlined
def from_bf16(bits: np.uint16) -> f32:
    return _from_bits(np.int32(np.int32(bits) << 16))
