"""Detecting divergence from the training loss, while every number is still finite."""

import itertools
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

WINDOW = 25  # The loss's "level" is its median over this many applied steps.

# A loss is "high" if it exceeds the level by a margin: the largest of those defined below.
_NOISE = 6.0  # Margin = this times the loss's median change per step (about one std).
_PROGRESS = 0.2  # The margin as a fraction of the level's fall since the first full window.
# The margin as a multiple of the level's absolute value. `_EARLY_LEVEL` applies until the window is
# full.
_LEVEL, _EARLY_LEVEL = 0.3, 1.0
# A GAN's margin is at least this multiple of the level, and at least this absolute value, since its
# loss rises whenever one side gains on the other.
_GAN_LEVEL, _GAN_LEAST = 3.0, 10.0

_JUMP_STEPS = 5
_GROSS = 300.0  # A loss this many margins above its level is grossly high.
# The model counts as healthy if a term that makes up `_SUBSTANTIAL` of the loss has fallen by the
# fraction `_BETTER`.
_SUBSTANTIAL, _BETTER = 0.1, 0.02


@dataclass(frozen=True)
class LossHistory:
    """The training loss since its level last changed for a reason other than the weights."""

    swings: bool = False  # Whether the loss is a GAN's, which swings widely.
    recent: list[float] = field(default_factory=list)  # The latest losses that were not high.
    # The recent high losses. Each loss that is not high removes the oldest of them.
    high: list[float] = field(default_factory=list)
    start: float | None = None  # The level of the first full window.

    @property
    def level(self) -> float:
        return statistics.median(self.recent)

    @property
    def margin(self) -> float:
        size = abs(self.level)
        changes = [abs(y - x) for x, y in itertools.pairwise(self.recent)]
        margins = [_NOISE * statistics.median(changes or [0.0]), _LEVEL * size]
        if self.start is None:
            margins.append(_EARLY_LEVEL * size)
        else:
            margins.append(_PROGRESS * (self.start - self.level))
        if self.swings:
            margins += [_GAN_LEVEL * size, _GAN_LEAST]
        return max(margins)

    def is_high(self, loss: float, margins: float = 1.0) -> bool:
        if not self.recent:
            return False
        # Only a jump counts as high. Compare with the last few steps too, so that a gradual climb
        # does not.
        level = max(self.level, statistics.median(self.recent[-_JUMP_STEPS:]))
        return loss > level + margins * self.margin

    def is_gross(self, loss: float) -> bool:
        return self.is_high(loss, _GROSS)

    def total(self, terms: Mapping[str, float]) -> float:
        """Sum the terms. A GAN's absolute values are summed, or one side could hide the other."""
        return sum(map(abs, terms.values())) if self.swings else sum(terms.values())

    def add(self, loss: float) -> "LossHistory":
        """Return the history with one more applied step."""
        if self.is_high(loss):
            return replace(self, high=[*self.high, loss])
        recent, start = [*self.recent, loss][-WINDOW:], self.start
        if start is None and len(recent) == WINDOW:
            start = statistics.median(recent)
        return replace(self, recent=recent, high=self.high[1:], start=start)

    def at_new_level(self) -> "LossHistory":
        """Return the history in which the high losses are the normal ones."""
        return LossHistory(self.swings, self.high, start=statistics.median(self.high))

    def is_worse(self, now: Mapping[str, float], before: Mapping[str, float], share: float) -> bool:
        """Compare the loss terms of two sets of weights on one batch, by a `share` of the margin.

        Terms such as a KL or a commitment loss rise in a healthy run, while another falls. So
        short of a gross rise, one substantial term that has improved counts as not worse.
        """
        earlier = self.total(before)
        rise = self.total(now) - earlier
        # If the earlier weights also give a high loss, its scale has changed and the old margin no
        # longer applies. Use the earlier loss's size as the margin.
        margin = abs(earlier) if self.is_high(earlier) else self.margin
        if rise <= (margin if self.is_high(earlier) else share * margin):
            return False
        least = _SUBSTANTIAL * sum(map(abs, before.values()))
        improved = any(
            abs(x) >= least and now.get(name, x) < x - _BETTER * abs(x)
            for name, x in before.items()
        )
        return rise > _GROSS * margin or not improved
