"""fp16's loss scale. A `torch.amp.GradScaler` holds it, and the guard decides when it moves.

Left to itself, a GradScaler has no floor or cap, misses an overflow that unscaling causes, and
backs off whether or not the scale was the cause. So it is told the guard's verdict on each step,
and does not look at the model's gradients.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from ampkit.flags import Replacement

INITIAL = 2.0**16
GROWTH_INTERVAL = 2000
# Below 1, scaling only makes gradients underflow, and in the end 1 / scale overflows.
FLOOR = 1.0
# The cap is 24 halvings above the floor, which is within the default limit on skips in a row.
CAP = 2.0**24

_scaled_by_closure: ContextVar[list[Tensor] | None] = ContextVar("scaled", default=None)


class ScaledTwice(ValueError):
    """The closure has scaled its own loss, which the guard would scale again."""


class LossScaler:
    """Moves the scale of the user's GradScaler, or of a new one, between a floor and a cap.

    Outside fp16 the scale is 1. A state that is loaded is then only kept, for a later fp16 run.

    Updating a GradScaler takes about ten kernel launches, and reading its state two host syncs. So
    while nobody else holds the scaler, its state is kept on the host, and clean steps are counted
    there. The scaler is brought up to date when the scale has to move.
    """

    def __init__(
        self,
        scaler: GradScaler | None,
        growth_interval: int,
        device: torch.device,
        *,
        enabled: bool,
    ) -> None:
        self._is_private = scaler is None
        if scaler is None:
            scaler = GradScaler(
                device.type, INITIAL, growth_interval=growth_interval, enabled=enabled
            )
        elif enabled and not scaler.is_enabled():
            raise ValueError(
                "fp16 needs a loss scale, but the GradScaler is disabled. One made for CUDA "
                f'disables itself where there is no GPU. Pass GradScaler("{device.type}").'
            )
        elif growth_interval != GROWTH_INTERVAL:
            raise ValueError("Give growth_interval to your GradScaler, and not to StepGuard too.")
        self._scaler, self.enabled = scaler, enabled
        self._kept = {"scale": INITIAL, "clean_steps": 0}  # A disabled GradScaler holds nothing.
        self._on_host = scaler.state_dict() if self._is_private else {}
        self._one = torch.ones((), device=device)
        # GradScaler learns of an overflow only from an optimizer's gradients, so the verdict is
        # given to it as the gradient of this optimizer's one parameter.
        self._verdict = torch.zeros((), device=device, requires_grad=True)
        self._messenger = torch.optim.SGD([self._verdict])

    def lend(self) -> GradScaler:
        """Return the GradScaler, which its holder may then read or change at any time."""
        self._is_private = False
        with self._up_to_date():
            return self._scaler

    def read(self) -> float:
        """Return the scale as a number, which may wait for the device."""
        if not self.enabled:
            return 1.0
        return self._on_host["scale"] if self._on_host else self._scaler.get_scale()

    def on_device(self) -> Tensor | float:
        """Return the scale without waiting for the device."""
        return self._scaler.scale(self._one) if self.enabled else 1.0

    def record_clean_step(self, scale: float) -> None:
        """Count a step that ran well at `scale`, so that the scale may grow."""
        state = self._on_host
        if state and state["_growth_tracker"] + 1 < state["growth_interval"]:
            state["_growth_tracker"] += 1
        elif self.enabled:
            with self._up_to_date():
                self._update(overflowed=False)
                if scale * self._scaler.get_growth_factor() > CAP:
                    self._scaler.update(min(scale, CAP))

    def back_off(self, scale: float) -> None:
        """Lower the scale after a step that overflowed at `scale`."""
        if self.enabled:
            with self._up_to_date():
                self._update(overflowed=True)
                if scale * self._scaler.get_backoff_factor() < FLOOR:
                    self._scaler.update(min(scale, FLOOR))

    def start_again(self) -> None:
        if self.enabled:
            with self._up_to_date():
                self._scaler.update(INITIAL)

    def state_dict(self) -> dict[str, Any]:
        state = self._scaler_state()
        if not state:
            return dict(self._kept)
        return {"scale": state["scale"], "clean_steps": state["_growth_tracker"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the scale and its count of clean steps. The scaler keeps its own settings."""
        loaded = {"scale": state["scale"], "_growth_tracker": state["clean_steps"]}
        self.load_scaler_state(self._scaler_state() | loaded)

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        """Load what `GradScaler.state_dict` returned. A disabled scaler's state is empty."""
        if state:
            # A scale that has collapsed to 0 would never grow again.
            scale = min(max(state["scale"], FLOOR), CAP)
            # GradScaler grows only when its count equals the interval, which may have been lowered.
            count = min(state["_growth_tracker"], state.get("growth_interval", math.inf) - 1)
            self._kept = {"scale": scale, "clean_steps": count}
            with self._up_to_date():
                self._scaler.load_state_dict(state | {"scale": scale, "_growth_tracker": count})

    def _scaler_state(self) -> dict[str, Any]:
        return self._on_host or self._scaler.state_dict()

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        """Give the scaler the state that is on the host, and take it back after the block."""
        if self._on_host:
            self._scaler.load_state_dict(self._on_host)
        self._on_host = {}
        yield
        if self._is_private:
            self._on_host = self._scaler.state_dict()

    def _update(self, *, overflowed: bool) -> None:
        self._verdict.grad = self._one * (math.inf if overflowed else 0.0)
        self._scaler.unscale_(self._messenger)
        self._scaler.update()


def is_scaler_state(state: object) -> bool:
    """Tell whether `state` is a GradScaler's state dict."""
    return isinstance(state, dict) and (not state or "_growth_tracker" in state)


@contextmanager
def recording_scaled() -> Iterator[list[Tensor]]:
    """Collect each tensor that any GradScaler scales within the block, on this thread."""
    scaled: list[Tensor] = []
    token = _scaled_by_closure.set(scaled)
    try:
        with _replacement():
            yield scaled
    finally:
        _scaled_by_closure.reset(token)


def refuse_scaled_loss(loss: Tensor, scaled: list[Tensor]) -> None:
    """Raise if `loss` was computed from a `scaled` tensor.

    A gradient penalty passes: it uses the gradients of a scaled loss, but not that loss itself.
    """
    forbidden = {tensor.grad_fn for tensor in scaled if tensor.grad_fn}
    pending, seen = [loss.grad_fn] if forbidden else [], set()
    while pending:
        node = pending.pop()
        if node in forbidden:
            raise ScaledTwice(
                "The closure returns a loss that a GradScaler has scaled. Return it unscaled: "
                "StepGuard scales it, and takes your GradScaler as `scaler=`."
            )
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]


def _scale_and_record(self: GradScaler, outputs: Any) -> Any:
    result = _replacement.stock(self, outputs)
    scaled = _scaled_by_closure.get()
    if scaled is not None and self.is_enabled():
        several = result if isinstance(result, list | tuple) else [result]
        scaled += [each for each in several if isinstance(each, Tensor)]
    return result


# It is replaced on the class, since the closure may use a scaler that the guard was never given.
_replacement: Replacement = Replacement(GradScaler, "scale", _scale_and_record)
