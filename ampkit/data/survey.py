"""What a recipe finds in its corpus, for `ampkit-check` to show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ampkit.errors import Problem


@dataclass(frozen=True)
class Survey:
    unit: str  # What a recording is called, such as "song".
    excluded: Mapping[str, Problem]  # By recording.
    warnings: Sequence[Problem] = ()  # About what is trained on all the same.
    seconds: Mapping[str, float] = field(default_factory=dict)  # Of each usable recording.
    pitches: Mapping[str, Sequence[float]] = field(default_factory=dict)  # In Hz, by source.
    symbols: Mapping[str, int] = field(default_factory=dict)  # Counts.
