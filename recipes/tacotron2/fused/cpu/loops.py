"""Running a recurrent layer's kernel over time, with its recurrent matmul.

A kernel is called as `kernel(start, stop, first, gates, panels, states, *rest)`. It takes the clips
from `start` to `stop` through the steps of `gates`, of which the first is step `first`. Unless
`panels` is empty, it does the recurrent matmuls too.

With a weight that stays in cache, each thread takes its own clips through all the steps, in fp32,
and never waits for another. A larger weight is shared out among the threads at each step, and is
multiplied in its own precision.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ampkit.numerics.islands import widen
from ampkit.precision.emulation import is_emulating
from ampkit.precision.hardware import has_onednn
from ampkit.precision.memory import scratch_like
from ampkit.recipes.kernels import arrays, in_parallel
from ampkit.recipes.tacotron2.fused.cpu.matmul import LANES, add_panels, pack
from ampkit.torch_private import onednn_linear

Kernel = Callable[..., None]

_STAYS_IN_CACHE = 1_000_000  # In elements of the recurrent weight.
_NO_PANELS = np.empty((0, 0, LANES), np.float32)


def gates_for_loop(gates: Tensor, weight: Tensor) -> Tensor:
    """Return the inputs' term of the gates, (S, B, gates), in the dtype that the loop works in."""
    dtype = torch.float32 if weight.numel() <= _STAYS_IN_CACHE else weight.dtype
    return gates.detach().to(dtype).contiguous()


def run_forward(
    kernel: Kernel, gates: Tensor, weight: Tensor, states: Tensor, *rest: object
) -> None:
    """Add states[t] @ weight.T to gates[t], from which the kernel makes states[t + 1]."""
    batch, rest = gates.shape[1], (*arrays(states), *rest)
    if weight.numel() <= _STAYS_IN_CACHE:
        in_parallel(kernel, batch, 1, 0, gates, pack(weight.T), *rest)
        return
    add_product = _recurrent_matmul(weight.T, batch)
    for step, (row, state) in enumerate(zip(gates, states, strict=False)):
        add_product(row, state)
        in_parallel(kernel, batch, 1, step, widen(row)[None], _NO_PANELS, *rest)


def run_backward(
    kernel: Kernel, gates: Tensor, weight: Tensor, d_states: Tensor, *rest: object
) -> None:
    """The kernel turns gates[t] into its gradient, given that of its state.

    That is d_states[t] plus `carried`, (B, state), which is what step t + 1 passes back. The kernel
    takes `carried` after `d_states`, and clears it. The product of gates[t] is then added to it.
    """
    batch, carried = gates.shape[1], d_states.new_zeros(d_states.shape[1:])
    rest = (*arrays(d_states.contiguous(), carried), *rest)
    if weight.numel() <= _STAYS_IN_CACHE:
        in_parallel(kernel, batch, 1, 0, gates, pack(weight), *rest)
        return
    add_product = _recurrent_matmul(weight, batch)
    for step, row in reversed(list(enumerate(gates))):
        wide = widen(row)
        in_parallel(kernel, batch, 1, step, wide[None], _NO_PANELS, *rest)
        row.copy_(wide)  # A no-op in fp32, where they are one tensor.
        if step:
            add_product(carried, row)


def _recurrent_matmul(weight: Tensor, rows: int) -> Callable[[Tensor, Tensor], object]:
    """Return a function (out, x) that adds x @ weight to `out`.

    A CPU matmul first copies the weight into the layout that it reads, which takes half of its
    time when there are few rows. Here that copy is made once for the whole loop.
    """
    dtype = weight.dtype
    if dtype == torch.float32:
        panels = pack(weight, in_scratch=True)
        return lambda out, x: in_parallel(add_panels, len(panels), 1, out, x, panels)
    # Widen an emulated weight once, or emulation would do so at every step.
    weight = weight.T if has_onednn(dtype) and not is_emulating() else widen(weight.T)
    if not has_onednn(weight.dtype):
        return lambda out, x: out.add_((widen(x.to(dtype)) @ weight.T).to(dtype))
    if not weight.is_contiguous():
        weight = scratch_like(weight).copy_(weight)
    multiply, own = onednn_linear(weight.detach(), rows), weight.dtype
    return lambda out, x: out.add_(multiply(x.to(dtype).to(own)).to(dtype))
