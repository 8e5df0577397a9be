"""What the ranks tell each other about a pass, and the gloo group that carries it."""

import json
import weakref
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from ampkit.guard.results import Failure, PassResult

# NCCL gives up after ten minutes, and a diagnosis or a corpus's preparation can take longer. A long
# limit costs nothing on gloo: a rank that dies closes its sockets, which ends the wait at once.
PATIENCE = timedelta(days=2)
_USUAL_BYTES = 1024  # A longer vote takes a second round.
_LENGTH_BYTES = 4

_groups: "weakref.WeakKeyDictionary[Any, distributed.ProcessGroup]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Vote:
    """One rank's account of a pass. Parameters are given by their indices."""

    result: PassResult
    unused: list[int] = field(default_factory=list)  # The parameters that got no gradient here.
    # The parameters that were frozen when the pass began, and so not averaged, but got a gradient.
    thawed: list[int] = field(default_factory=list)
    error: str | None = None  # An exception that this rank is going to raise.
    out_of_memory: bool = False

    def encode(self) -> bytes:
        failure = self.result.failure and self.result.failure.name
        result: dict[str, Any] = vars(self.result) | {"failure": failure, "outputs": {}}
        return json.dumps(vars(self) | {"result": result}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Vote":
        fields = json.loads(data)
        stored = fields.pop("result")
        stored |= {name: tuple(x) for name, x in stored.items() if isinstance(x, list)}
        stored["failure"] = stored["failure"] and Failure[stored["failure"]]
        return cls(PassResult(**stored), **fields)


def control_group(group: "distributed.ProcessGroup") -> "distributed.ProcessGroup":
    """Return a gloo group of the same ranks, whose messages never queue behind gradients.

    The first call for a `group` is a collective.
    """
    if group not in _groups:
        ranks = distributed.get_process_group_ranks(group)
        some = len(ranks) < distributed.get_world_size()
        _groups[group] = distributed.new_group(
            ranks, PATIENCE, backend="gloo", use_local_synchronization=some
        )
    return _groups[group]


def exchange(vote: Vote, group: "distributed.ProcessGroup") -> list[Vote]:
    """Return every rank's vote. They travel as JSON in CPU tensors, with no wait for the device."""
    data = vote.encode()
    message = len(data).to_bytes(_LENGTH_BYTES) + data
    messages = _gather_bytes(message, _USUAL_BYTES, group)
    ends = [_LENGTH_BYTES + int.from_bytes(each[:_LENGTH_BYTES]) for each in messages]
    if max(ends) > _USUAL_BYTES:
        messages = _gather_bytes(message, max(ends), group)
    return [Vote.decode(x[_LENGTH_BYTES:end]) for x, end in zip(messages, ends, strict=True)]


def _gather_bytes(data: bytes, size: int, group: "distributed.ProcessGroup") -> list[bytes]:
    """Return the first `size` bytes of every rank's `data`, padded to that size."""
    own = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
    received = [bytearray(size) for _ in range(group.size())]
    distributed.all_gather([torch.frombuffer(x, dtype=torch.uint8) for x in received], own, group)
    return list(map(bytes, received))
