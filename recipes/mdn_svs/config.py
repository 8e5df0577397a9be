"""The singing recipe's own settings. Their defaults are in conf/recipe/mdn_svs.yaml."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ampkit.config.schema import Count, NotNegative, PathText, Rule
from ampkit.config.sections import RunConfig
from ampkit.errors import UsageError

_SAMPLE_RATE = Rule(
    lambda rate: 16_000 <= rate <= 96_000,
    "from 16000 to 96000 (below that, WORLD has no aperiodicity band and misjudges voicing)",
)
_PITCH = Rule(lambda hz: 30 <= hz <= 2000, "from 30 to 2000 Hz")
_SHORTEST_BATCH = 200


@dataclass(frozen=True)
class FeatureConfig:
    questions: PathText | None
    sample_rate: Annotated[int, _SAMPLE_RATE] | None
    f0_floor: Annotated[float, _PITCH]
    f0_ceil: Annotated[float, _PITCH]
    table: PathText | None = None
    deltas: bool | None = None
    relative_f0: bool = True
    codec: Literal["world", "sptk"] | None = None

    def __post_init__(self) -> None:
        if self.f0_ceil < 2 * self.f0_floor:
            raise UsageError("features.f0_ceil must be at least twice features.f0_floor.")


@dataclass(frozen=True)
class ModelConfig:
    width: Count
    # Each block doubles the reach of the last; the twelfth looks ten seconds each way.
    blocks: Annotated[int, Rule(lambda blocks: 1 <= blocks <= 12, "from 1 to 12")]
    components: Count
    dim_wise: bool
    tie_voicing: bool
    log_sigma_min: float
    relu: bool = True


@dataclass(frozen=True)
class LossConfig:
    mean_error: NotNegative
    pitch_emphasis: NotNegative
    voicing: NotNegative


@dataclass(frozen=True)
class SingingConfig(RunConfig):
    features: FeatureConfig
    model: ModelConfig
    loss: LossConfig

    def __post_init__(self) -> None:
        self.data.check_batch(_SHORTEST_BATCH, "5 ms frames")
