"""fp16's loss scale: `torch.amp.GradScaler`'s schedule, between a floor and a cap.

GradScaler itself has neither bound, decides from the gradients alone, and backs off whether or
not the scale was at fault. The guard reaches its verdict on the host, so a float is enough.
"""

from dataclasses import dataclass

INITIAL = 2.0**16
# Below 1, scaling only makes gradients underflow, and in the end 1 / scale overflows.
FLOOR = 1.0
# From here the floor is 24 halvings away, which fits in the default skip budget.
CAP = 2.0**24


@dataclass
class LossScale:
    growth_interval: int
    value: float = INITIAL
    clean_steps: int = 0

    def record_clean_step(self) -> None:
        self.clean_steps += 1
        if self.clean_steps >= self.growth_interval:
            self.value, self.clean_steps = min(2 * self.value, CAP), 0

    def back_off(self) -> None:
        self.value, self.clean_steps = max(self.value / 2, FLOOR), 0
