"""The typed form of a run's settings. Their defaults are in conf/, and nowhere else.

A key that is added after a release needs a default here too, so that stored runs still load.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from ampkit.config.schema import (
    REST,
    Count,
    Encoding,
    Fraction,
    NotNegative,
    PathText,
    Positive,
    Rule,
    Section,
    Values,
    Whole,
    build,
    plain_values,
)
from ampkit.errors import UsageError, suggest


@dataclass(frozen=True)
class DataConfig:
    """The `data` section: the corpus, and how it is batched."""

    root: PathText | None
    cache: PathText | None
    encoding: Encoding | None
    batch_frames: Count
    exclude: list[str]
    valid: list[str]
    workers: Whole | None
    prepare_workers: Count | None
    batch_size: Count | None = field(default=None, kw_only=True)
    # With these, a new run on a GPU fits the default `batch_frames` to that GPU.
    gpu_frame_kb: Positive | None = field(default=None, kw_only=True)
    gpu_most_frames: Count | None = field(default=None, kw_only=True)
    gpu_most_epochs: Positive | None = field(default=None, kw_only=True)

    def check_batch(self, least: int, unit: str) -> None:
        """Catch a batch size that was meant as a number of clips."""
        if self.batch_frames < least:
            raise UsageError(
                f"data.batch_frames counts {unit}, not clips, and must be at least {least}, "
                f"not {self.batch_frames}."
            )


@dataclass(frozen=True)
class TrainConfig:
    """The `train` section: a run's length, and what happens between its steps."""

    max_steps: Count
    max_minutes: Positive | None
    checkpoint_every: Count
    validate_every: Count
    log_every: Count
    keep: Whole
    monitor: str
    accumulate: Count
    ema_decay: Fraction | None
    tf32: bool
    rehearse: bool
    compile: bool = False
    max_epochs: Count | None = None
    patience: Count | None = None


@dataclass(frozen=True)
class GuardConfig:
    """The `guard` section: what is done about faulty steps."""

    retry: bool
    max_grad_norm: Positive | None
    growth_interval: Count
    islands: list[str]
    max_skips_in_a_row: Count
    max_recent_skips: Count
    promote: bool = True
    quarantine: Fraction = 0.02
    incident_mb: NotNegative = 1000.0
    spike_factor: Annotated[float, Rule(lambda x: x > 1, "above 1")] | None = 50.0
    max_rollbacks: Whole | None = 3


@dataclass(frozen=True)
class OptimizerConfig:
    """What the `optimizer` sections share: the settings that differ by objective."""

    objectives: dict[str, Values] = field(default_factory=dict, kw_only=True, metadata=REST)

    def of(self, objective: str) -> Self:
        """Return an objective's complete settings: its own, laid over the shared ones."""
        shared = plain_values(replace(self, objectives={}))
        own = self.objectives.get(objective, {})
        return build(type(self), shared | own, f"optimizer.{objective}")

    def with_rest(self, sections: dict[str, Values | None]) -> Self:
        """Check and add the objectives' settings. One that is null is the shared one."""
        shared, objectives = plain_values(self), {}
        keys = [key for key in shared if key != "name"]
        for objective, section in sections.items():
            place = f"optimizer.{objective}"
            own = {key: value for key, value in (section or {}).items() if value is not None}
            unknown = sorted(own.keys() - set(keys))
            if unknown:
                raise UsageError(
                    f"optimizer={shared['name']} has no {place}.{unknown[0]}. "
                    f"{suggest(unknown[0], keys)}"
                )
            if own:
                checked = build(type(self), shared | own, place)
                objectives[objective] = {key: getattr(checked, key) for key in own}
        return replace(self, objectives=objectives)


@dataclass(frozen=True)
class AdamConfig(OptimizerConfig):
    """The `optimizer` section, for Adam and its variants."""

    name: Literal["adamw", "adam", "radam"]
    lr: Positive
    betas: Annotated[list[Fraction], Rule(lambda betas: len(betas) == 2, "two numbers")]
    eps: Positive
    weight_decay: NotNegative


@dataclass(frozen=True)
class SgdConfig(OptimizerConfig):
    """The `optimizer` section, for SGD."""

    name: Literal["sgd"]
    lr: Positive
    momentum: Fraction
    weight_decay: NotNegative


@dataclass(frozen=True)
class SchedulerConfig:
    """The `scheduler` section: the learning rate's warm-up and decay."""

    name: Literal["cosine", "linear", "exponential", "constant", "noam"]
    warmup: Whole
    steps: Count
    final_ratio: Annotated[float, Rule(lambda ratio: 0 <= ratio <= 1, "from 0 to 1")]


@dataclass(frozen=True)
class DebugConfig:
    """The `debug` section."""

    plain_path: bool
    detect_anomaly: bool
    faults: bool = False
    fault_layer: str | None = None


Seed = Annotated[int, Rule(lambda seed: 0 <= seed < 2**63, "from 0 to 2^63")]
Semitones = Annotated[int, Rule(lambda n: abs(n) <= 48, "from -48 to 48 semitones")]
Expression = Annotated[float, Rule(lambda x: 0 <= x <= 1, "from 0 to 1")]


@dataclass(frozen=True)
class SynthesisOptions:
    """The keys of `ampkit-synth` that every recipe has. A recipe extends this with its own."""

    out: PathText
    encoding: Encoding | None = None  # On the command line this key is `data.encoding`.
    seed: Seed = 0

    def files(self) -> list[Path]:
        """Return the paths that are to be written."""
        return [Path(self.out)]


@dataclass(frozen=True)
class Synthesis(SynthesisOptions):
    """The keys of a recipe that declares none of its own: all that speech and singing use."""

    text: str | None = None
    text_file: PathText | None = None
    speaker: str | None = None
    score: PathText | None = None
    part: str | None = None
    table: PathText | None = None
    transpose: Semitones = 0
    figure: PathText | None = None
    labels: PathText | None = None

    def files(self) -> list[Path]:
        return [Path(name) for name in (self.out, self.labels, self.figure) if name]


@dataclass(frozen=True)
class RunConfig:
    """What every run has. A recipe extends it with sections of its own."""

    recipe: str
    size: str
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    device: str
    seed: Whole
    run: PathText | None
    init_from: PathText | None
    data: DataConfig
    train: TrainConfig
    guard: GuardConfig
    optimizer: AdamConfig | SgdConfig
    scheduler: SchedulerConfig
    debug: DebugConfig
    init_unpickle: bool = field(default=False, kw_only=True)


OWN = "own:"  # In `recipe`, this prefix marks the name of a user's class.


@dataclass(frozen=True)
class OwnDataConfig(DataConfig):
    """The `data` section, with the keys that a recipe's `defaults` add to it."""

    _own: Section = field(default_factory=Section, kw_only=True, metadata=REST)

    def __getattr__(self, name: str) -> Any:
        own = vars(self).get("_own", {})  # An instance that is being unpickled has none yet.
        if name not in own:
            raise AttributeError(f"The recipe's defaults have no setting data.{name}.")
        return own[name]

    def with_rest(self, values: Values) -> Self:
        return replace(self, _own=Section(values))


@dataclass(frozen=True)
class OwnConfig(RunConfig):
    """The config of a recipe that declares its own settings in `defaults`."""

    data: OwnDataConfig
    model: Section
    loss: Section
