"""Running a pass on every rank, so that all get the same gradients and reach the same verdict.

Whatever happens to it, each rank takes part in the same collectives, in the same order:

1. Before the last backward pass, the ranks add up their frames, which gives each its weight.
2. During that backward pass, DDP averages the gradients (buckets.py).
3. After it, the ranks exchange votes on how the pass went (votes.py).
"""

import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ampkit.guard.ddp.buckets import Buckets, find_ddps, make_buckets
from ampkit.guard.ddp.votes import Vote, control_group, exchange
from ampkit.guard.exceptions import is_out_of_memory, summarise
from ampkit.guard.results import NO_FRAMES, Failure, PassResult
from ampkit.guard.runner import Averaging, StepRunner
from ampkit.guard.scaler import FLOOR
from ampkit.precision.hardware import Precision
from ampkit.torch_private import foreach_copy_, is_persistent

T = TypeVar("T")


class RankFailed(RuntimeError):
    """Another rank has raised an exception, which it shows itself."""


class GradientReducer:
    """Combines the passes of all ranks. This base class is for one process."""

    rank, size = 0, 1

    @contextmanager
    def averaging(self, runner: StepRunner) -> Iterator[Averaging | None]:
        """Surround a pass, and yield what to give `runner.run`. Call `agree` afterwards."""
        yield None

    def agree(self, runner: StepRunner, precision: Precision, own: PassResult) -> PassResult | None:
        """Return one result for all ranks, or None if the pass must be run again."""
        if own.failure and own.empty and own.reason != NO_FRAMES:
            runner.drop_empty(own)
            return None
        return own

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, however long the others take. It is pickled."""
        return [value]

    def on_any_rank(self, value: bool) -> bool:
        return value

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, as DDP does."""


def make_reducer(model: nn.Module, group: "distributed.ProcessGroup | None") -> GradientReducer:
    """Reduce over the ranks of any DDP in `model`, or else over `group`, or else not at all."""
    ddps = find_ddps(model)
    groups = [ddp.process_group for ddp in ddps] + ([] if group is None else [group])
    if len({tuple(distributed.get_process_group_ranks(each)) for each in groups}) > 1:
        raise ValueError("A guard's DDP modules and its process_group must have the same ranks.")
    group = groups[0] if groups else None
    if group is None or group.size() == 1:
        return GradientReducer()
    return _DdpReducer(model, group, ddps)


class _DdpReducer(GradientReducer):
    """Averages through the model's DDP modules, and through one of its own for what they omit."""

    def __init__(
        self,
        model: nn.Module,
        group: "distributed.ProcessGroup",
        ddps: Sequence[DistributedDataParallel],
    ) -> None:
        self._model, self._group = model, group
        self.rank, self.size = group.rank(), group.size()
        self._users = [Buckets(ddp) for ddp in ddps]
        self._own: dict[tuple[int, ...], Buckets] = {}  # At most one, by its parameters' ids.
        self._thawed: set[Tensor] = set()  # The parameters that a closure unfreezes by itself.
        # The modules whose buffers each rank keeps to itself.
        self._unshared = {x for ddp in ddps if not _shares_buffers(ddp) for x in ddp.modules()}
        # SyncBatchNorm's backward pass has collectives too. If buckets went out between them, a
        # rank with an unused parameter would send them in another order.
        self._overlap = not any(isinstance(x, nn.SyncBatchNorm) for x in model.modules())
        self._pass: _DdpAveraging  # The latest pass.

    @contextmanager
    def averaging(self, runner: StepRunner) -> Iterator[Averaging]:
        control_group(self._group)  # Make it now, while no collective is under way.
        buckets = self._buckets_for(runner.parameters) if runner.backward.last else []
        for each in buckets:
            each.open()
        self._pass = _DdpAveraging(buckets, runner, self._group, overlap=self._overlap)
        try:
            yield self._pass
        except Exception as error:
            if is_out_of_memory(error):  # Free the activations, to make room for the buckets.
                traceback.clear_frames(error.__traceback__)
            self._vote(PassResult(Failure.FORWARD, None, raised=True), error)
            raise

    def agree(self, runner: StepRunner, precision: Precision, own: PassResult) -> PassResult | None:
        votes = self._vote(own)
        for rank, vote in enumerate(votes):
            if vote.error:
                kind = torch.OutOfMemoryError if vote.out_of_memory else RankFailed
                raise kind(f"Rank {rank} raised {vote.error}")
        results = [vote.result for vote in votes]
        if all(each.reason == NO_FRAMES for each in results):
            idle = all(each.idle for each in results)
            return replace(own, ranks=tuple(range(self.size)), idle=idle)
        thawed = {runner.parameters[index] for vote in votes for index in vote.thawed}
        if thawed or any(each.failure and each.empty for each in results):
            self._thawed |= thawed
            runner.drop_empty(own)
            return None
        if own.reason == NO_FRAMES:
            runner.restore_model()  # A mean over no frames may have left NaN in a buffer.
        # An empty batch on one rank has no weight, and is not a failure.
        counted = {rank: each for rank, each in enumerate(results) if each.reason != NO_FRAMES}
        if any(each.failure for each in counted.values()):
            result = self._find_failure(runner, precision, own.loss_scale, counted)
        else:
            result = _weighted_mean(list(counted.values()))
            for index in set.intersection(*(set(vote.unused) for vote in votes)):
                runner.parameters[index].grad = None
        frames = sum(each.frames for each in results)
        return replace(result, outputs=own.outputs, frames=frames, loss_scale=own.loss_scale)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        distributed.all_gather_object(values, value, control_group(self._group))
        return values

    def on_any_rank(self, value: bool) -> bool:
        count = torch.tensor(int(value), device="cpu")
        distributed.all_reduce(count, group=control_group(self._group))
        return bool(count)

    @torch.no_grad()
    def share_buffers(self) -> None:
        kinds = defaultdict(list)
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if module not in self._unshared and is_persistent(module, name):
                    # Write through .data, or autograd would reject a graph that was built outside
                    # the closure.
                    kinds[buffer.dtype, buffer.device, buffer.layout].append(buffer.data)
        for (*_, layout), buffers in kinds.items():
            if layout == torch.strided:
                flat = torch.cat([buffer.flatten() for buffer in buffers])
                distributed.broadcast(flat, group=self._group, group_src=0)
                parts = flat.split([buffer.numel() for buffer in buffers])
                foreach_copy_(buffers, list(map(Tensor.view_as, parts, buffers)))

    def _vote(self, result: PassResult, error: Exception | None = None) -> list[Vote]:
        """Finish the pass's collectives, and return every rank's vote."""
        self._pass.finish()
        own = Vote(result, self._pass.unused, self._pass.thawed)
        if error:
            own = replace(own, error=summarise(error), out_of_memory=is_out_of_memory(error))
        votes = exchange(own, control_group(self._group))
        raised = any(vote.result.raised for vote in votes)
        if raised:
            # A backward pass that raised after its last gradient has not waited for its buckets.
            distributed.barrier(self._group)
        for each in self._pass.buckets:
            each.close(completed=not raised)
        return votes

    def _buckets_for(self, parameters: Sequence[Tensor]) -> list[Buckets]:
        """Return buckets that hold all of `parameters` that are trainable, the largest first."""
        wanted = set(parameters)
        chosen = [each for each in self._users if not wanted.isdisjoint(each.parameters)]
        wanted.difference_update(*(each.parameters for each in chosen))
        rest = [x for x in parameters if x in wanted and (x.requires_grad or x in self._thawed)]
        if rest:
            key = tuple(map(id, rest))
            if key not in self._own:
                self._own = {key: make_buckets(rest, self._model, self._group)}
            chosen.append(self._own[key])
        return sorted(chosen, key=lambda each: -sum(x.numel() for x in each.parameters))

    def _find_failure(
        self,
        runner: StepRunner,
        precision: Precision,
        scale: float,
        results: dict[int, PassResult],
    ) -> PassResult:
        """Return the failure to report, with the ranks on which it arose."""
        failed = {rank: each for rank, each in results.items() if each.failure}
        # One rank's inf reaches every rank's gradients, so those do not show where it arose.
        sources = [
            x for x, each in failed.items() if each.raised or each.failure is Failure.FORWARD
        ]
        # An overflow above the scale's floor is routine, and not worth another pass.
        if not sources and scale <= FLOOR:
            with runner.preserving_state():
                alone = runner.probe(precision, scale)
            again = self.gather(bool(alone.failure) and not alone.bug)
            sources = [rank for rank in failed if again[rank]]
        if not sources:
            return replace(next(iter(failed.values())), ranks=tuple(failed))
        # Report a bug first, and then a failure of the forward pass.
        rank = max(sources, key=lambda x: (failed[x].bug, failed[x].failure is Failure.FORWARD))
        reason = f"on rank {rank}, {failed[rank].reason}"
        return replace(failed[rank], reason=reason, ranks=tuple(sources))


class _DdpAveraging:
    """One rank's share of the collectives in one pass."""

    def __init__(
        self,
        buckets: Sequence[Buckets],
        runner: StepRunner,
        group: "distributed.ProcessGroup",
        *,
        overlap: bool,
    ) -> None:
        self.buckets, self._runner, self._group = buckets, runner, group
        # Only one DDP sends during backward. The buckets of two would go out in an order that
        # depends on the graph, which a rank that has raised could not follow.
        self._leader = buckets[0] if overlap and buckets else None
        self._started = self._finished = False
        self.unused: list[int] = []
        self.thawed: list[int] = []

    def start(self, frames: int | Tensor) -> Tensor:
        self._started, device = True, self._runner.device
        own = frames if isinstance(frames, Tensor) else torch.full((), float(frames), device=device)
        total = own.to(device, copy=True)
        distributed.all_reduce(total, group=self._group)
        if self._leader:
            self._leader.start()
        return own * self._group.size() / total.clamp(min=1e-30)

    def finish(self) -> None:
        if self._finished:
            return
        if not self._started:
            self.start(0)
        self._finished = True
        averaged = {x for each in self.buckets for x in each.parameters}
        for index, parameter in enumerate(self._runner.parameters):
            if parameter.grad is None or (self._leader and parameter in self._leader.zeroed):
                self.unused.append(index)
            elif parameter not in averaged and self._runner.backward.last:
                self.thawed.append(index)
        # A user's DDP may also hold another optimizer's parameters, which must not gain zeros.
        idle = [x for x in averaged.difference(self._runner.parameters) if x.grad is None]
        for each in self.buckets:
            each.finish()
        for parameter in idle:
            parameter.grad = None


def _shares_buffers(ddp: DistributedDataParallel) -> bool:
    # Look under both names, since torch 2.13 renamed `broadcast_buffers`.
    return bool(vars(ddp).get("forward_sync_buffers", vars(ddp).get("broadcast_buffers")))


def _weighted_mean(results: Sequence[PassResult]) -> PassResult:
    """Combine successful results. Their gradient norms are already those of the mean gradient."""
    frames = sum(each.frames for each in results)
    loss, terms = 0.0, defaultdict[str, float](float)
    for each in results:
        share = each.frames / frames if frames else 1 / len(results)
        loss += share * each.loss
        for name, value in each.terms.items():
            terms[name] += share * value
    return PassResult(None, None, loss, results[0].grad_norms, dict(terms))
