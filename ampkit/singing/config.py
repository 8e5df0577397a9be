"""The settings that all singing recipes share, for training and for `ampkit-synth`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from ampkit.audio.analysis import Method
from ampkit.audio.world import F0_RANGE
from ampkit.config.schema import PathText, Rule
from ampkit.config.sections import Expression, RunConfig, Semitones, SynthesisOptions
from ampkit.errors import UsageError
from ampkit.singing.phonemes import SILENCES

_SAMPLE_RATE = Rule(
    lambda rate: 16_000 <= rate <= 96_000,
    "from 16000 to 96000 (below that, WORLD has no aperiodicity band and misjudges voicing)",
)
_PITCH = Rule(lambda hz: F0_RANGE[0] <= hz <= F0_RANGE[1], "from {} to {} Hz".format(*F0_RANGE))
_SHORTEST_BATCH = 200
_SUFFIXES = {"out": (".wav",), "figure": (".png", ".svg", ".pdf"), "labels": (".lab",)}


@dataclass(frozen=True)
class FeatureConfig:
    """The `features` section: how scores and recordings become inputs and targets."""

    questions: PathText | None
    sample_rate: Annotated[int, _SAMPLE_RATE] | None
    f0_floor: Annotated[float, _PITCH]
    f0_ceil: Annotated[float, _PITCH]
    table: PathText | None = None
    deltas: bool | None = None
    relative_f0: bool = True
    codec: Literal["world", "sptk"] | None = None
    # Whether the corpus's folders are singers. "auto" judges by their layout and their sound.
    speakers: Literal["auto", "one", "folders"] = "auto"
    # Each lists a whole class of phonemes. None leaves that class to be found from the corpus.
    vowels: list[str] | None = None
    breaths: list[str] | None = None
    noises: list[str] | None = None
    analysis: Method = "harvest"  # A stored run that lacks this key was analysed by Harvest.

    def __post_init__(self) -> None:
        if self.f0_ceil < 2 * self.f0_floor:
            raise UsageError("features.f0_ceil must be at least twice features.f0_floor.")
        if self.vowels == []:
            raise UsageError("features.vowels is empty. List the vowels, or leave it out.")
        seen = dict.fromkeys(SILENCES, "a rest")
        for kind, names in self.phoneme_classes.items():
            for name in dict.fromkeys(names):
                if name in seen:
                    raise UsageError(
                        f"features.{kind} has `{name}`, which is {seen[name]}. Remove it."
                    )
                seen[name] = f"in features.{kind} too"

    @property
    def phoneme_classes(self) -> dict[str, list[str]]:
        """The classes that the user has listed."""
        classes = {"vowels": self.vowels, "breaths": self.breaths, "noises": self.noises}
        return {kind: names for kind, names in classes.items() if names is not None}


@dataclass(frozen=True)
class SingingRunConfig(RunConfig):
    """The settings of any singing run. A recipe extends this with its model's sections."""

    features: FeatureConfig

    def __post_init__(self) -> None:
        self.data.check_batch(_SHORTEST_BATCH, "5 ms frames")


@dataclass(frozen=True)
class SingingOptions(SynthesisOptions):
    """The keys of `ampkit-synth` for a singing voice."""

    score: PathText | None = None
    part: str | None = None
    speaker: str | None = None
    table: PathText | None = None
    transpose: Semitones = 0
    expression: Expression | None = None
    figure: PathText | None = None
    labels: PathText | None = None

    def __post_init__(self) -> None:
        for key, suffixes in _SUFFIXES.items():
            name = getattr(self, key)
            if name and Path(name).suffix.lower() not in suffixes:
                raise UsageError(f"{key}={name} must end in {' or '.join(suffixes)}.")
        if self.labels and self.labels == self.score:
            raise UsageError(f"labels={self.labels} would overwrite the score. Name another file.")

    def files(self) -> list[Path]:
        return [Path(name) for name in (self.out, self.labels, self.figure) if name]
