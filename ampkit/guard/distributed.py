"""One verdict for all ranks of a distributed run.

DDP averages gradients during the backward pass. A rank whose forward pass has raised never gets
there, and the others then hang, or average with its next step. So the guard turns that off, lets
each rank finish or fail by itself, and averages only once all have said that they are sound.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ampkit.guard.exceptions import is_out_of_memory, summarise
from ampkit.guard.runner import NO_FRAMES, Attempt, Trial, gradient_norms, judge_norms
from ampkit.guard.verdict import Fault

T = TypeVar("T")


class RankFailed(RuntimeError):
    """Another rank has raised an exception, which it shows itself."""


class _Word(NamedTuple):
    """What a rank tells the others of its attempt."""

    attempt: Attempt | None
    sparse: list[bool | None]  # For each gradient, and None where there is none.
    error: str | None = None
    out_of_memory: bool = False


class Peers:
    """The ranks of `group`, or else those of any DDP in `model`, or else this process alone."""

    def __init__(
        self, model: nn.Module, group: "distributed.ProcessGroup | None", device: torch.device
    ) -> None:
        self._model, self._device = model, device
        self._private: set[nn.Module] = set()  # Whose buffers each rank keeps to itself.
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                if module.static_graph:
                    raise ValueError("StepGuard averages the gradients itself. Drop static_graph.")
                group = group or module.process_group
                # What no_sync does, but for good: the forward pass may lie outside the closure.
                module.require_backward_grad_sync = module.require_forward_param_sync = False
                settings = vars(module)  # torch 2.13 renamed the setting.
                if not settings.get("forward_sync_buffers", settings.get("broadcast_buffers")):
                    self._private.update(module.modules())
        self._group = group
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            # NCCL sends objects through the current GPU, which a user may not have set.
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                distributed.all_gather_object(values, value, self._group)
        return values

    def agree(self, trial: Trial, run: Callable[[], Attempt]) -> Attempt:
        """Call `run` on every rank. If all are sound, leave their mean gradient on each."""
        if self.size == 1:
            return run()
        try:
            own = run()
            if own.reason == NO_FRAMES:  # Its mean over nothing may have left NaN behind.
                trial.undo()
        except Exception as error:
            self.gather(_Word(None, [], summarise(error), is_out_of_memory(error)))
            raise
        present = [None if x.grad is None else x.grad.is_sparse for x in trial.parameters]
        words = self.gather(_Word(replace(own, outputs={}), present))
        for rank, word in enumerate(words):
            if word.error:
                kind = torch.OutOfMemoryError if word.out_of_memory else RankFailed
                raise kind(f"Rank {rank} raised {word.error}")
        attempts = [word.attempt for word in words if word.attempt]
        if any(attempt.reason != NO_FRAMES for attempt in attempts):  # Then it only has no weight.
            idle = Attempt(None, None, loss=0.0)
            attempts = [idle if attempt.reason == NO_FRAMES else attempt for attempt in attempts]
            own = replace(attempts[self.rank], outputs=own.outputs)
        if any(attempt.fault for attempt in attempts):
            return replace(_worst(attempts), outputs=own.outputs)
        frames = sum(attempt.frames for attempt in attempts)
        shares = [attempt.frames / frames if frames else 1 / self.size for attempt in attempts]
        for parameter, *held in zip(trial.parameters, *(x.sparse for x in words), strict=True):
            if parameter.grad is None and set(held) != {None}:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if any(held) else zeros
        self._average([x.grad for x in trial.parameters if x.grad is not None], shares[self.rank])
        terms: dict[str, float] = defaultdict(float)
        for attempt, share in zip(attempts, shares, strict=True):
            for name, value in attempt.terms.items():
                terms[name] += share * value
        norms = gradient_norms(trial.objectives)
        values = dict(zip(norms, torch.stack(list(norms.values())).tolist(), strict=True))
        loss = sum(share * attempt.loss for attempt, share in zip(attempts, shares, strict=True))
        return judge_norms(
            replace(own, loss=loss, terms=dict(terms), frames=frames, grad_norms=values)
        )

    @torch.no_grad()
    def share_buffers(self) -> None:
        """Give every rank the first one's buffers, as DDP does."""
        if self.size > 1:
            # Through .data, or a graph from outside the closure would take them to have changed.
            buffers = (
                buffer.data
                for module in self._model.modules()
                for name, buffer in module.named_buffers(recurse=False)
                if module not in self._private and name not in module._non_persistent_buffers_set
            )
            _coalesced(buffers, lambda x: distributed.broadcast(x, group=self._group, group_src=0))

    def _average(self, gradients: list[Tensor], share: float) -> None:
        torch._foreach_mul_(gradients, share)
        _coalesced(gradients, lambda flat: distributed.all_reduce(flat, group=self._group))


def _worst(attempts: list[Attempt]) -> Attempt:
    ranks = tuple(rank for rank, attempt in enumerate(attempts) if attempt.fault)
    rank = max(ranks, key=lambda rank: (attempts[rank].bug, attempts[rank].fault is Fault.FORWARD))
    frames = sum(attempt.frames for attempt in attempts)
    return replace(
        attempts[rank],
        reason=f"on rank {rank}, {attempts[rank].reason}",
        ranks=ranks,
        frames=frames,
    )


def _coalesced(tensors: Iterable[Tensor], collective: Callable[[Tensor], Any]) -> None:
    """Run `collective` in place on all of `tensors`, once for each dtype."""
    kinds = defaultdict(list)
    for tensor in tensors:
        if tensor.is_sparse:
            collective(tensor)
        else:
            kinds[tensor.dtype, tensor.device].append(tensor)
    for alike in kinds.values():
        flat = torch.cat([tensor.flatten() for tensor in alike])
        collective(flat)
        parts = flat.split([tensor.numel() for tensor in alike])
        torch._foreach_copy_(alike, [part.view_as(x) for part, x in zip(parts, alike, strict=True)])
