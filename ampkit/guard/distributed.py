"""Averaging gradients over the ranks of a distributed run, so that all reach the same verdict.

DDP averages during the backward pass. A rank whose forward pass has raised never gets there, and
the others then hang, or average with its next step. So the guard turns that off, lets each rank
finish or fail by itself, and averages only once all have reported success.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ampkit.guard.exceptions import is_out_of_memory, summarise
from ampkit.guard.runner import (
    NO_FRAMES,
    Failure,
    PassResult,
    StepRunner,
    gradient_norms,
    judge_norms,
)
from ampkit.torch_private import foreach_copy_, foreach_mul_, is_persistent

T = TypeVar("T")


class RankFailed(RuntimeError):
    """Another rank has raised an exception, which it shows itself."""


class GradientReducer:
    """Combines the passes of all ranks. This base class is for one process, and does nothing."""

    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`."""
        return [value]

    def reduce(self, runner: StepRunner, result: PassResult) -> PassResult:
        """Return one result for all ranks. If it is a success, each has the mean gradient."""
        return result

    def report_error(self, error: Exception) -> None:
        """Call this in place of `reduce` if the pass has raised, so that no rank waits for ever."""

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, as DDP does."""


def make_reducer(
    model: nn.Module, group: "distributed.ProcessGroup | None", device: torch.device
) -> GradientReducer:
    """Reduce over `group`, or else over the ranks of any DDP in `model`, or else not at all."""
    unshared: set[nn.Module] = set()
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            if module.static_graph:
                raise ValueError("StepGuard averages the gradients itself. Drop static_graph.")
            group = group or module.process_group
            # Turn off DDP's syncing as `no_sync` does, but permanently, since the forward pass may
            # be outside the closure.
            module.require_backward_grad_sync = module.require_forward_param_sync = False
            # Look under both names, since torch 2.13 renamed `broadcast_buffers`.
            settings = vars(module)
            if not settings.get("forward_sync_buffers", settings.get("broadcast_buffers")):
                unshared.update(module.modules())
    if group is None or group.size() == 1:
        return GradientReducer()
    return _AllReducer(model, group, device, unshared)


class _Vote(NamedTuple):
    """What a rank tells the others about its pass."""

    result: PassResult | None
    sparse: list[bool | None]  # Whether each gradient is sparse, or None if there is none.
    error: str | None = None
    out_of_memory: bool = False


class _AllReducer(GradientReducer):
    """Votes on each pass, and then averages the gradients in one all-reduce, weighted by frames."""

    def __init__(
        self,
        model: nn.Module,
        group: "distributed.ProcessGroup",
        device: torch.device,
        unshared: set[nn.Module],
    ) -> None:
        self._model, self._group, self._device = model, group, device
        self._unshared = unshared  # The modules whose buffers each rank keeps to itself.
        self.rank, self.size = group.rank(), group.size()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        # Set the current GPU, which NCCL uses to send objects and the user may not have set.
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            distributed.all_gather_object(values, value, self._group)
        return values

    def report_error(self, error: Exception) -> None:
        self.gather(_Vote(None, [], summarise(error), is_out_of_memory(error)))

    def reduce(self, runner: StepRunner, result: PassResult) -> PassResult:
        # Undo an empty batch's pass, since its mean over no frames may have left NaN behind.
        if result.reason == NO_FRAMES:
            runner.undo()
        sparse = [None if x.grad is None else x.grad.is_sparse for x in runner.parameters]
        votes = self.gather(_Vote(replace(result, outputs={}), sparse))
        for rank, vote in enumerate(votes):
            if vote.error:
                kind = torch.OutOfMemoryError if vote.out_of_memory else RankFailed
                raise kind(f"Rank {rank} raised {vote.error}")
        results = [vote.result for vote in votes if vote.result]
        if any(each.reason != NO_FRAMES for each in results):
            # An empty batch on one rank gets weight 0, and is not a failure.
            idle = PassResult(None, None, loss=0.0)
            results = [idle if each.reason == NO_FRAMES else each for each in results]
        if any(each.failure for each in results):
            return replace(_worst(results), outputs=result.outputs)
        frames = sum(each.frames for each in results)
        shares = [each.frames / frames if frames else 1 / self.size for each in results]
        self._average_gradients(runner, votes, shares[self.rank])
        terms: dict[str, float] = defaultdict(float)
        for each, share in zip(results, shares, strict=True):
            for name, value in each.terms.items():
                terms[name] += share * value
        norms = gradient_norms(runner.objectives)
        values = dict(zip(norms, torch.stack(list(norms.values())).tolist(), strict=True))
        loss = sum(share * each.loss for each, share in zip(results, shares, strict=True))
        return judge_norms(
            PassResult(None, None, loss, values, dict(terms), result.outputs, frames)
        )

    @torch.no_grad()
    def share_buffers(self) -> None:
        modules = (module for module in self._model.modules() if module not in self._unshared)
        # Write through .data, or autograd would reject a graph that was built outside the closure.
        buffers = (
            buffer.data
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
            if is_persistent(module, name)
        )
        _coalesced(buffers, lambda x: distributed.broadcast(x, group=self._group, group_src=0))

    def _average_gradients(self, runner: StepRunner, votes: list[_Vote], share: float) -> None:
        for parameter, *sparse in zip(runner.parameters, *(x.sparse for x in votes), strict=True):
            # Contribute zeros for a parameter that only other ranks have used.
            if parameter.grad is None and set(sparse) != {None}:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if any(sparse) else zeros
        gradients = [x.grad for x in runner.parameters if x.grad is not None]
        foreach_mul_(gradients, share)
        _coalesced(gradients, lambda flat: distributed.all_reduce(flat, group=self._group))


def _worst(results: list[PassResult]) -> PassResult:
    """Choose the failure to report: a bug first, and then one of the forward pass."""
    ranks = tuple(rank for rank, result in enumerate(results) if result.failure)
    rank = max(ranks, key=lambda x: (results[x].bug, results[x].failure is Failure.FORWARD))
    reason, frames = f"on rank {rank}, {results[rank].reason}", sum(x.frames for x in results)
    return replace(results[rank], reason=reason, ranks=ranks, frames=frames)


def _coalesced(tensors: Iterable[Tensor], collective: Callable[[Tensor], Any]) -> None:
    """Run `collective` in place on all of `tensors`, in one call for each dtype."""
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.is_sparse:
            collective(tensor)
        else:
            groups[tensor.dtype, tensor.device].append(tensor)
    for group in groups.values():
        flat = torch.cat([tensor.flatten() for tensor in group])
        collective(flat)
        parts = flat.split([tensor.numel() for tensor in group])
        foreach_copy_(group, [part.view_as(x) for part, x in zip(parts, group, strict=True)])
