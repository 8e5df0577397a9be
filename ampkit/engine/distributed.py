"""The processes of a `torchrun` launch. Only rank 0 prepares, validates and writes."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from ampkit.errors import UsageError, in_place_of
from ampkit.guard.ddp.reducer import RankFailed
from ampkit.guard.ddp.votes import PATIENCE

T = TypeVar("T")

_LOST = "See its message. If it has none, it was killed, as happens when memory runs out."


@dataclass(frozen=True)
class Ranks:
    """This process's place among the others, and messages between them over gloo."""

    rank: int = 0
    size: int = 1
    local: int = 0  # The rank among the processes on this machine.

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any = None) -> Any:
        """Return rank 0's `value`."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0)
        return box[0]

    def gradient_group(self, device: torch.device) -> "distributed.ProcessGroup | None":
        """Select this rank's GPU, and return the process group for averaging gradients."""
        if self.size == 1:
            return None
        if device.type == "cuda":
            if device.index is not None or self.local >= torch.cuda.device_count():
                raise UsageError(
                    f"Each rank needs a GPU of its own, and this machine shows "
                    f"{torch.cuda.device_count()}. Set device=cuda, and --nproc-per-node to at "
                    "most that. CUDA_VISIBLE_DEVICES chooses which."
                )
            torch.cuda.set_device(self.local)
        nccl = device.type == "cuda" and distributed.is_nccl_available()
        return distributed.new_group(backend="nccl" if nccl else "gloo")


ALONE = Ranks()


def is_lost_rank(error: BaseException) -> bool:
    """Tell whether a collective has failed, as it does when another rank's process is gone."""
    by_gloo = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return by_gloo or isinstance(error, distributed.DistError)


@contextmanager
def joined(size: int) -> Iterator[Ranks]:
    """Join the other processes, if `torchrun` has started `size` of them."""
    if size == 1:
        yield ALONE
        return
    distributed.init_process_group("gloo", timeout=PATIENCE)
    ranks = Ranks(distributed.get_rank(), size, int(os.environ.get("LOCAL_RANK", "0")))
    try:
        yield ranks
        # Wait for all ranks: if one exited early, torchrun might stop rank 0 while it saves. Use a
        # barrier, since gloo frees a gather's tensors later, which aborts an exiting Python.
        distributed.barrier()
    except RuntimeError as error:
        if isinstance(error, RankFailed):
            raise in_place_of(error, f"{error}") from None
        if is_lost_rank(error):
            message = f"Rank {ranks.rank} stops, since another has. {_LOST}"
            raise in_place_of(error, message) from None
        raise
    # The process group is not destroyed after an error: the other ranks would then exit first, and
    # torchrun would cut off this rank's message.
    distributed.destroy_process_group()
    gc.collect()  # Free the guard's process group, whose threads run until it is collected.
