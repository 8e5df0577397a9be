"""Driving the reducer of a `DistributedDataParallel`, so that it finishes whatever a rank does.

DDP sends a bucket of gradients as soon as the backward pass has produced them all. If a rank raises
or leaves a parameter unused, some buckets are never sent, and the other ranks wait for ever. So the
guard notes which gradients the reducer has seen, and back-propagates zeros into the rest.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ampkit.torch_private import (
    ddp_parameters,
    fill_buckets_in_order,
    rebuild_buckets,
    reset_reducer,
    set_own_parameters,
)

# A DDP that the guard makes has about this many buckets, of 1 to 25 MB. With DDP's usual 25 MB, a
# small model has one large bucket, which can be sent only when the backward pass is nearly over.
_BUCKETS, _FEWEST_MB, _MOST_MB = 8, 1.0, 25.0

_guarded: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


class Buckets:
    """One DDP's gradient buckets.

    In each pass, all ranks call `open`, then `start` before the last backward pass and `finish`
    after it, and then `close`.
    """

    def __init__(self, ddp: DistributedDataParallel, *, ordered: bool = False) -> None:
        parameters = ddp_parameters(ddp)
        if parameters is None:
            raise ValueError(
                "Parameters were frozen or unfrozen after DistributedDataParallel wrapped the "
                "model, so StepGuard cannot tell which it averages. Wrap the model again."
            )
        self.ddp, self.parameters = ddp, parameters
        self._ordered = ordered  # Whether the buckets have their final order.
        self._sparse = {module.weight for module in _sparse_modules(ddp)}
        with _unfrozen(self.parameters):
            # This tensor depends on every parameter, so DDP takes none of them for unused.
            self._all_used = self._zero_from(self.parameters)
        assert self._all_used.grad_fn
        self._accumulators = [node for node, _ in self._all_used.grad_fn.next_functions]
        self._waiting: set[int] | None = None  # The indices of the gradients that are still due.
        self._hooks: list[RemovableHandle] = []
        # The parameters that the last backward pass reached with no gradient. DDP gives them zeros.
        self.zeroed: set[Tensor] = set()

    def open(self) -> None:
        """Clear what a use of the module outside the guard has left pending."""
        rebuild_buckets(self.ddp)
        # A forward pass outside the closures would make the first micro-batch start the averaging.
        reset_reducer(self.ddp)

    def start(self) -> None:
        """Have the next backward pass average the gradients, as DDP's forward pass would."""
        self.ddp.reducer.prepare_for_forward()
        self.ddp.reducer.prepare_for_backward([self._all_used])
        self._waiting, self.zeroed = set(range(len(self.parameters))), set()
        # Each hook runs just after the reducer's own, which is on the same autograd node.
        self._hooks = [
            node.register_hook(functools.partial(self._cross_off, index))
            for index, node in enumerate(self._accumulators)
            if node
        ]

    def finish(self) -> None:
        """Send every bucket that backward has not sent. A missing gradient counts as zero."""
        if self._waiting is None:
            self.start()
        missing = [self.parameters[index] for index in sorted(self._waiting or ())]
        self._waiting = None
        for hook in self._hooks:
            hook.remove()
        if missing:
            with _unfrozen(missing):
                self._zero_from(missing).backward()

    def close(self, *, completed: bool) -> None:
        """Leave nothing pending, so that one rank can then run a pass alone."""
        if completed and not self._ordered:
            rebuild_buckets(self.ddp)
            self._ordered = True
        reset_reducer(self.ddp)

    def _cross_off(self, index: int, *_: object) -> None:
        assert self._waiting is not None
        self._waiting.discard(index)
        if self.parameters[index].grad is None:
            self.zeroed.add(self.parameters[index])

    def _zero_from(self, parameters: Sequence[Tensor]) -> Tensor:
        with torch.enable_grad():
            return _Zero.apply([x in self._sparse for x in parameters], *parameters)


def find_ddps(model: nn.Module) -> list[DistributedDataParallel]:
    """Return the DDP modules in `model`, and note them for `local_passes`."""
    found = [x for x in model.modules() if isinstance(x, DistributedDataParallel)]
    if any(ddp.static_graph for ddp in found):
        raise ValueError(
            "StepGuard runs some passes on one rank alone, which a static graph does not allow. "
            "Drop static_graph."
        )
    _guarded.update(found)
    return found


@contextmanager
def local_passes() -> Iterator[None]:
    """Keep every guarded DDP's forward pass from communicating, or preparing to.

    This covers other guards' modules too, since a generator's closure also runs its discriminator.
    """
    before = {x: (x.require_backward_grad_sync, x.require_forward_param_sync) for x in _guarded}
    try:
        for ddp in before:
            ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False
        yield
    finally:
        for ddp, flags in before.items():
            ddp.require_backward_grad_sync, ddp.require_forward_param_sync = flags


def make_buckets(
    parameters: Sequence[Tensor], model: nn.Module, group: "distributed.ProcessGroup"
) -> Buckets:
    """Put `parameters` under a new DDP, which only averages and never runs forward."""
    # DDP expects a sparse gradient only of a weight that it finds in a sparse embedding. One that
    # another layer shares has a dense gradient.
    owners = Counter[Tensor](
        x for module in model.modules() for x in module.parameters(recurse=False)
    )
    wanted, dense = set(parameters), nn.Module()
    sparse = [x for x in _sparse_modules(model) if x.weight in wanted and owners[x.weight] == 1]
    wanted.difference_update(module.weight for module in sparse)
    # Backward reaches the last layers first.
    set_own_parameters(dense, [x for x in reversed(parameters) if x in wanted])
    megabytes = sum(x.numel() * x.element_size() for x in parameters) / 2**20
    with _unfrozen(parameters):
        ddp = DistributedDataParallel(
            nn.ModuleList([dense, *sparse]),
            process_group=group,
            init_sync=False,
            bucket_cap_mb=min(max(megabytes / _BUCKETS, _FEWEST_MB), _MOST_MB),
        )
        # Fix the buckets now. If they followed the first backward pass, that step would add up in
        # another order than later ones, and a resumed run would have other bits.
        fill_buckets_in_order(ddp)
        rebuild_buckets(ddp)
        return Buckets(ddp, ordered=True)


class _Zero(torch.autograd.Function):
    """A zero that depends on some parameters, and gives each a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, sparse: list[bool], *parameters: Tensor) -> Tensor:
        ctx.sparse, ctx.parameters = sparse, parameters
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        zeros = zip(map(torch.zeros_like, ctx.parameters), ctx.sparse, strict=True)
        return None, *(x.to_sparse(1) if sparse else x for x, sparse in zeros)


def _sparse_modules(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [
        x for x in model.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag) and x.sparse
    ]


@contextmanager
def _unfrozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    frozen = [x.requires_grad_() for x in parameters if not x.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
