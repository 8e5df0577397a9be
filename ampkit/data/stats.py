"""Statistics of a corpus: what `ampkit-check` reports, and the symbols that are too rare."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ampkit.errors import Problem

FEWEST = 3
Use = tuple[Path, int, Iterable[str]]  # A file, a line in it, and the symbols on that line.


@dataclass(frozen=True)
class CorpusReport:
    unit: str  # What a recording is called, such as "song".
    excluded: Mapping[str, Problem]  # By recording.
    warnings: Sequence[Problem] = ()  # About what is trained on all the same.
    seconds: Mapping[str, float] = field(default_factory=dict)  # Of each usable recording.
    pitches: Mapping[str, Sequence[float]] = field(default_factory=dict)  # In Hz, by source.
    symbols: Mapping[str, int] = field(default_factory=dict)  # Counts.


def count_symbols(
    uses: Iterable[Use], show: Callable[[list[str]], str]
) -> tuple[Counter[str], list[Problem]]:
    """Return every symbol's count, and a problem for each line where a rare one is first used."""
    counts, first = Counter[str](), dict[str, tuple[Path, int]]()
    for file, line, symbols in uses:
        counts.update(on_line := Counter(symbols))
        first |= {symbol: (file, line) for symbol in on_line if symbol not in first}
    rare = defaultdict(list)
    for symbol, place in first.items():
        if counts[symbol] < FEWEST:
            rare[place].append(symbol)
    cause = f"has the rare {{}}, used under {FEWEST} times in the corpus"
    remedy = "Correct it if it is a slip, or add recordings that have it"
    return counts, [
        Problem(file, cause.format(show(symbols)), remedy, line)
        for (file, line), symbols in rare.items()
    ]
