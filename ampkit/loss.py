"""`Loss`, which a recipe's `loss` method or a `StepGuard` closure returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ampkit.errors import UsageError


class _Misuse(UsageError, TypeError, ValueError):
    """An invalid `Loss`.

    A user's own loop can catch it as a TypeError or a ValueError. It is also a UsageError, so
    that the commands print it without a traceback.
    """


@dataclass(frozen=True)
class Loss:
    """Named scalars whose sum is minimised, and the number of unpadded frames they average over.

    `frames` weights this loss against the other micro-batches of a step. `outputs` holds any
    extras, such as predictions to plot; they come back detached.
    """

    terms: Mapping[str, Tensor]
    frames: int | Tensor
    outputs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def idle(cls) -> "Loss":
        """Return the loss of an objective that sits this batch out. That is not a skipped step."""
        return IdleLoss({"loss": torch.zeros(())}, 0)

    def __post_init__(self) -> None:
        if not (isinstance(self.terms, Mapping) and self.terms):
            raise _Misuse(
                'A Loss needs at least one term, by name, as in Loss({"mse": x}, frames).'
            )
        for name, term in self.terms.items():
            if not isinstance(term, Tensor):
                kind = type(term).__name__
                raise _Misuse(f"Loss term {name!r} is a {kind}, not a tensor. Drop any .item().")
            if term.numel() != 1:
                raise _Misuse(
                    f"Loss term {name!r} has shape {tuple(term.shape)}. Average it to a scalar."
                )
        frames = self.frames
        if frames.numel() != 1 if isinstance(frames, Tensor) else frames < 0:
            raise _Misuse(f"Loss.frames must be one count, such as lengths.sum(), not {frames}.")


class IdleLoss(Loss):
    """What `Loss.idle` returns."""
