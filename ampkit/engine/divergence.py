"""Telling from the training loss that a run has blown up, though every number is finite."""

import itertools
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

WINDOW = 25  # Applied steps, over which a level is measured.

# The loss is high if it is above its best level by more than all three of these.
_NOISE = 6.0  # Times its median change from step to step, which is about a standard deviation.
_PROGRESS = 0.2  # Of what it has fallen.
_LEVEL = 0.3  # Of that level's size.
# Until a window is full, and in a GAN, only a rise of this many times the first loss counts.
_GROSS = 100.0
_WORSE_TERM = 0.2  # Of a term's size, for a rise of the whole margin.


@dataclass(frozen=True)
class LossHistory:
    """The training loss since its level last changed for a reason other than the weights."""

    swings: bool = False  # Whether it is a GAN's, which rises whenever the adversary gains.
    first: float | None = None
    recent: list[float] = field(default_factory=list)  # The latest losses that were not high.
    start: float | None = None  # The median of the first window.
    best: float | None = None  # The lowest median of any window.
    high_steps: int = 0  # Goes up with each high loss, and down with each other one.

    @property
    def margin(self) -> float:
        """The rise that makes a loss high."""
        if self.swings or self.best is None or self.start is None:
            return self._gross
        noise = statistics.median(abs(y - x) for x, y in itertools.pairwise(self.recent))
        fallen = self.start - self.best
        return max(_NOISE * noise, _PROGRESS * fallen, _LEVEL * abs(self.best))

    @property
    def has_drifted(self) -> bool:
        """Whether the level has crept up by half the margin."""
        if self.best is None:
            return False
        return statistics.median(self.recent) > self.best + self.margin / 2

    @property
    def _gross(self) -> float:
        return _GROSS * max(abs(self.first or 0.0), 1.0)

    def is_high(self, loss: float) -> bool:
        level = self.first if self.best is None else self.best
        return level is not None and loss > level + self.margin

    def is_gross(self, loss: float) -> bool:
        return self.is_high(loss) and loss > (self.first or 0.0) + self._gross

    def total(self, terms: Mapping[str, float]) -> float:
        """One side of a GAN may blow up while the other's loss falls as far, so sizes are added."""
        return sum(map(abs, terms.values())) if self.swings else sum(terms.values())

    def add(self, terms: Mapping[str, float]) -> "LossHistory":
        """Return the history with one more applied step, given the terms of all its turns."""
        loss = self.total(terms)
        if self.first is None:
            return replace(self, first=loss, recent=[loss])
        if self.is_high(loss):
            return replace(self, high_steps=self.high_steps + 1)
        recent, start, best = [*self.recent, loss][-WINDOW:], self.start, self.best
        if len(recent) == WINDOW:
            level = statistics.median(recent)
            start = level if start is None else start
            best = level if best is None else min(best, level)
        high_steps = max(self.high_steps - 1, 0)
        return replace(self, recent=recent, start=start, best=best, high_steps=high_steps)

    def restarted(self) -> "LossHistory":
        """Return the history to go on with once a new level has been accepted."""
        return LossHistory(self.swings)

    def is_worse(self, now: Mapping[str, float], before: Mapping[str, float], share: float) -> bool:
        """Compare the loss terms of two sets of weights on one batch, by a `share` of the margin.

        Terms such as a KL or a commitment loss rise in a healthy run, while the others fall.
        So short of a gross rise, most terms must be worse, both by number and by size.
        """
        earlier = self.total(before)
        rise = self.total(now) - earlier
        # If the earlier weights score high as well, the loss has a new scale, and so has its noise.
        if rise <= (abs(earlier) if self.is_high(earlier) else share * self.margin):
            return False
        if rise > self._gross:
            return True
        sizes = {name: abs(x) for name, x in before.items() if now.get(name, x) != x}
        worse = [
            x for name, x in sizes.items() if now[name] - before[name] > share * _WORSE_TERM * x
        ]
        return 2 * len(worse) > len(sizes) and 2 * sum(worse) >= sum(sizes.values())
