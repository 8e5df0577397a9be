"""Statistics of a corpus: feature normalisation, symbol counts, and `ampkit-check`'s report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ampkit.errors import Problem

FEWEST = 3  # A symbol that is used fewer times than this is reported as rare.
_MIN_STD = 1e-6  # A column that varies less than this is shifted, but not scaled.

Use = tuple[Path, int, Iterable[str]]  # A file, a line in it, and the symbols on that line.


@dataclass(frozen=True)
class CorpusReport:
    """What `ampkit-check` found in a corpus."""

    unit: str  # What a recording is called, such as "song".
    excluded: Mapping[str, Problem]  # Why each excluded recording is unusable.
    warnings: Sequence[Problem] = ()  # Problems of the recordings that are still used.
    # The duration of each usable recording.
    seconds: Mapping[str, float] = field(default_factory=dict)
    # F0 values in Hz, by source, such as a speaker.
    pitches: Mapping[str, Sequence[float]] = field(default_factory=dict)
    symbols: Mapping[str, int] = field(default_factory=dict)  # Each symbol's count.
    speakers: Mapping[str, int] = field(default_factory=dict)  # Each one's usable recordings.
    # How the corpus was understood, as lines under titles, for the user to confirm.
    understood: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The phonemes of each class, such as "vowels".
    phoneme_classes: Mapping[str, Sequence[str]] = field(default_factory=dict)


class RunningMoments:
    """Accumulates the mean, standard deviation and range of each column, in float64."""

    def __init__(self) -> None:
        self.count = 0
        self._sum: Any = 0.0
        self._squares: Any = 0.0
        self.low: Any = np.inf
        self.high: Any = -np.inf

    def add(self, rows: NDArray[np.floating]) -> None:
        wide = rows.astype(np.float64)
        self.count += len(wide)
        self._sum += wide.sum(0)
        self._squares += (wide * wide).sum(0)
        self.low = np.minimum(self.low, wide.min(0, initial=np.inf))
        self.high = np.maximum(self.high, wide.max(0, initial=-np.inf))

    def mean(self) -> NDArray[np.float64]:
        return self._sum / self.count

    def statistics(self, scaled: Sequence[bool] | bool = True) -> dict[str, list[float]]:
        """Return a `Scaler`'s arguments. It leaves columns that are not `scaled` as they are."""
        std = np.sqrt(np.maximum(self._squares / self.count - self.mean() ** 2, 0))
        return {
            "mean": np.where(scaled, self.mean(), 0.0).tolist(),
            "std": np.where(np.logical_and(scaled, std > _MIN_STD), std, 1.0).tolist(),
            "low": self.low.tolist(),
            "high": self.high.tolist(),
        }


class Scaler:
    """Standardises columns. `low` and `high` are their range in the training data, if known."""

    def __init__(
        self, mean: ArrayLike, std: ArrayLike, low: ArrayLike = -np.inf, high: ArrayLike = np.inf
    ) -> None:
        self.mean, self.std = np.array(mean), np.array(std)
        self.low, self.high = np.array(low), np.array(high)

    def normalise(self, values: NDArray[np.floating]) -> NDArray[np.float32]:
        # Compute in float64, as nnsvs does. In float32, long durations would differ by 1e-4.
        return ((values - self.mean) / self.std).astype(np.float32)

    def restore(self, values: NDArray[np.floating]) -> NDArray[np.float64]:
        return values * self.std + self.mean


def count_symbols(
    uses: Iterable[Use], show: Callable[[list[str]], str]
) -> tuple[Counter[str], list[Problem]]:
    """Return every symbol's count, and a problem for each line where a rare one is first used."""
    counts, first = Counter[str](), dict[str, tuple[Path, int]]()
    for file, line, symbols in uses:
        on_line = Counter(symbols)
        counts.update(on_line)
        first |= {symbol: (file, line) for symbol in on_line if symbol not in first}
    rare = defaultdict(list)
    for symbol, place in first.items():
        if counts[symbol] < FEWEST:
            rare[place].append(symbol)
    cause = f"has the rare {{}}, used under {FEWEST} times in the corpus"
    remedy = "Correct it if it is a typo, or add recordings that have it"
    return counts, [
        Problem(file, cause.format(show(symbols)), remedy, line)
        for (file, line), symbols in rare.items()
    ]
