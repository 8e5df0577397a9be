"""fp16's loss scale: `torch.amp.GradScaler`'s schedule, between a floor and a cap.

GradScaler itself has neither bound, decides from the gradients alone, and backs off whether or
not the scale was the cause. The guard decides on the host, so it can keep the scale as a float.
"""

from typing import Any

INITIAL = 2.0**16
# Below 1, scaling only makes gradients underflow, and in the end 1 / scale overflows.
_FLOOR = 1.0
# The cap is 24 halvings above the floor, which is within the default limit on skips in a row.
CAP = 2.0**24


class LossScaler:
    """Holds the loss scale. If it is not `enabled`, the scale is 1 and its state is only kept."""

    def __init__(self, growth_interval: int, *, enabled: bool) -> None:
        self._growth_interval, self.enabled = growth_interval, enabled
        self._scale, self._clean_steps = INITIAL, 0

    @property
    def scale(self) -> float:
        return self._scale if self.enabled else 1.0

    @property
    def can_back_off(self) -> bool:
        return self.scale > _FLOOR

    def record_clean_step(self) -> None:
        if self.enabled:
            self._clean_steps += 1
            if self._clean_steps >= self._growth_interval:
                self._scale, self._clean_steps = min(2 * self._scale, CAP), 0

    def back_off(self) -> None:
        if self.enabled:
            self._scale, self._clean_steps = max(self._scale / 2, _FLOOR), 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale, self._clean_steps = state["scale"], state["clean_steps"]
