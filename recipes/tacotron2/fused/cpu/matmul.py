"""An fp32 matmul for a few rows and a weight that is used many times, callable from a kernel.

A recurrent weight is read from memory at every step. MKL and oneDNN wait for each part of it and
then multiply. Here the next part is prefetched during the multiplication, which hides the wait.
"""

from typing import Any

import numba
import torch
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional

from ampkit.precision.memory import scratch
from ampkit.recipes.kernels import Floats, helper, kernel

LANES = 16  # The columns of a panel: one cache line, and one AVX-512 vector or two of AVX2.
_ROWS = 6  # With AVX2, the sums of this many rows fill 12 of the 16 registers.
_DEPTH = 128  # This many rows of a panel stay in the first-level cache.

_FLOAT, _BYTES = ir.FloatType(), ir.IntType(8).as_pointer()
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


def pack(weight: Tensor, *, in_scratch: bool = False) -> Floats:
    """Cut (inputs, outputs) into fp32 panels, (outputs / LANES, inputs, LANES), padded with 0."""
    spare = -weight.shape[1] % LANES
    whole = functional.pad(weight, (0, spare)) if spare else weight
    panels = whole.detach().unflatten(1, (-1, LANES)).transpose(0, 1)
    if in_scratch:
        return scratch(torch.float32, panels.shape)[0].copy_(panels).numpy()
    return panels.new_empty(panels.shape, dtype=torch.float32).copy_(panels).numpy()


@kernel
def add_panels(start: int, stop: int, out: Floats, x: Floats, panels: Floats) -> None:
    """Do `add_product` for a range of the panels."""
    add_product(out[:, start * LANES : stop * LANES], x, panels[start:stop])


@numba.njit(inline="always")
def add_product(out: Floats, x: Floats, panels: Floats) -> None:
    """Add x @ weight to `out`. Only the last axes of `out` and `panels` need be contiguous."""
    # Addresses and strides are passed, so that one compiled function serves every layout.
    _add_product(
        (numba.int64(out.ctypes.data), out.strides[0]),
        (numba.int64(x.ctypes.data), x.strides[0], x.strides[1]),
        (numba.int64(panels.ctypes.data), panels.strides[0], panels.strides[1]),
        (len(out), out.shape[1], x.shape[1]),
    )


@helper
def _add_product(
    out: tuple[Any, int],
    x: tuple[Any, int, int],
    panels: tuple[Any, int, int],
    sizes: tuple[int, int, int],
) -> None:
    rows, columns, inputs = sizes
    groups = -(-rows // _ROWS)
    for column in range(0, columns, LANES):
        for first in range(0, inputs, _DEPTH):
            depth = min(_DEPTH, inputs - first)
            block = panels[0] + column // LANES * panels[1] + first * panels[2]
            row = 0
            for group in range(groups):
                count = (rows - row) // (groups - group)
                # Each group of rows prefetches its share of the next block.
                ahead = block + _DEPTH * panels[2] + group * depth * panels[2] // groups
                _add_tile(  # type: ignore[call-arg]  # numba passes the first argument.
                    (count, min(LANES, columns - column), depth),
                    (out[0] + row * out[1] + 4 * column, out[1]),
                    (x[0] + row * x[1] + first * x[2], x[1], x[2]),
                    (block, panels[2]),
                    (ahead, -(-panels[2] // groups)),
                )
                row += count


@intrinsic
def _add_tile(_: Any, sizes: Any, out: Any, x: Any, block: Any, ahead: Any) -> Any:
    """Written in LLVM's IR, since numba has neither vector types nor a prefetch."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        (rows, *sizes), *places = (cgutils.unpack_tuple(builder, each) for each in arguments)
        for count in range(1, _ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, _INT64(count))):
                _emit_tile(builder, count, *sizes, *places)

    return numba.void(sizes, out, x, block, ahead), generate


def _emit_tile(
    builder: Any, rows: int, columns: Any, depth: Any, out: Any, x: Any, block: Any, ahead: Any
) -> None:
    """Each of the last four arguments is an address, followed by its strides in bytes."""

    def at(place: Any, kind: Any, *indices: Any) -> Any:
        pointer = builder.inttoptr(place[0], _BYTES)
        for index, stride in zip(indices, place[1:], strict=True):
            pointer = builder.gep(pointer, [builder.mul(index, stride)])
        return builder.bitcast(pointer, kind.as_pointer())

    def call(name: str, result: Any, *values: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    zeros, first_lane = _VECTOR(None), ir.VectorType(_INT32, LANES)(None)
    sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        line = at(ahead, _BYTES.pointee, loop.index)
        call("llvm.prefetch.p0", ir.VoidType(), line, _INT32(0), _INT32(3), _INT32(1))
        weights = builder.load(at(block, _VECTOR, loop.index), align=4)
        for row, total in enumerate(sums):
            value = builder.load(at(x, _FLOAT, _INT64(row), loop.index))
            lanes = builder.insert_element(zeros, value, _INT32(0))
            lanes = builder.shuffle_vector(lanes, zeros, first_lane)
            operands = (lanes, weights, builder.load(total))
            builder.store(call(f"llvm.fmuladd.v{LANES}f32", _VECTOR, *operands), total)

    def add(pointer: Any, value: Any) -> None:
        builder.store(builder.fadd(builder.load(pointer, align=4), value), pointer, align=4)

    with builder.if_else(builder.icmp_signed("==", columns, _INT64(LANES))) as (whole, partial):
        with whole:
            for row, total in enumerate(sums):
                add(at(out, _VECTOR, _INT64(row)), builder.load(total))
        with partial, cgutils.for_range(builder, columns) as loop:
            for row, total in enumerate(sums):
                pointer = builder.gep(at(out, _FLOAT, _INT64(row)), [loop.index])
                add(pointer, builder.extract_element(builder.load(total), loop.index))
