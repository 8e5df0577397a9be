"""`SharedPass`: one forward pass for the steps of several guards, as a GAN's generator makes."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from ampkit.guard.runner import Pass, StepRunner, current_pass
from ampkit.random_state import RandomState

T = TypeVar("T")


class SharedPass(Generic[T]):
    """Runs `forward` when a closure first calls it, and gives later closures the same result.

    A result that is computed outside a closure cannot be rescued. This one can: in a retry or a
    diagnosis it is computed again, in that pass's precision and with the same random numbers.
    Make a new one for each batch.

    Args:
        forward: A function with no arguments, which keeps to the rules for a closure.
        keep: If False, each step computes the result again, so that its graph takes no memory
            between the steps. That suits micro-batches.
    """

    def __init__(self, forward: Callable[[], T], *, keep: bool = True) -> None:
        self._forward, self._keep = forward, keep
        self._kept: list[T] = []
        # The step that first ran it, and the random state that it then had.
        self._first: tuple[weakref.ref[StepRunner], RandomState] | None = None

    def __call__(self) -> T:
        now = current_pass()
        if self._kept and not (now and now.is_rerun):
            if now:
                now.runner.reuses_graph = True
            return self._kept[0]
        if now is None:
            raise RuntimeError(
                "A SharedPass must first be called inside a closure of StepGuard, which sets its "
                "precision. After that it can be called anywhere, unless keep=False."
            )
        if self not in now.shared:
            # The first caller may need no gradients where a later one does.
            with torch.enable_grad():
                now.shared[self] = self._run(now)
            if self._keep and not now.is_rerun:
                self._kept = [now.shared[self]]
        return now.shared[self]

    def _run(self, now: Pass) -> T:
        runner = now.runner
        if self._first is None and not now.is_rerun:
            self._first = weakref.ref(runner), RandomState([runner.device])
        if self._first is None or self._first[0]() is runner:
            return self._forward()
        # An earlier step has already counted this pass in the buffers and the random state.
        before = runner.snapshot()
        self._first[1].restore()
        try:
            return self._forward()
        finally:
            before.restore_model()
            before.random.restore()
