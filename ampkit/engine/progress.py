"""A run's counters, as its checkpoints store them."""

from dataclasses import dataclass, field

from ampkit.engine.faults.divergence import LossHistory


@dataclass
class Progress:
    attempted: int = 0
    applied: int = 0
    retried: int = 0
    overflows: dict[str, int] = field(default_factory=dict)  # Of gradients, by objective.
    position: int = 0  # Items drawn so far, over all epochs.
    frames: int = 0
    batched_frames: int = 0  # On this rank, with their padding.
    padding_frames: int = 0
    load_seconds: float = 0.0  # Waiting for batches.
    step_seconds: float = 0.0  # That wait included.
    seconds: float = 0.0  # Validation and saving included.
    valid: dict[str, float] = field(default_factory=dict)  # The latest metrics.
    valid_left_out: list[str] = field(default_factory=list)  # The clips that failed in it.
    valid_step: int | None = None
    best: float | None = None
    best_step: int | None = None
    strikes: dict[str, int] = field(default_factory=dict)  # Failures in fp32, by item.
    quarantined: list[str] = field(default_factory=list)
    quarantined_digests: dict[str, str] = field(default_factory=dict)  # Of their content then.
    losses: LossHistory = field(default_factory=LossHistory)
    rollbacks: int = 0
    tries: int = 0  # Rollbacks since the run last recovered.
    rolled_back_at: int = 0  # The steps applied by the latest one.
    sound_rate: float | None = None  # The latest peak learning rate that is known to work.
    rate_factor: float = 1.0  # By which rollbacks have lowered the learning rate.

    @property
    def skipped(self) -> int:
        return self.attempted - self.applied
