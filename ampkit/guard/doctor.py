"""Deciding which faults to look into, and what would cure them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ampkit.guard.attempt import Attempt
from ampkit.guard.blame import Blame, blame, blame_spike
from ampkit.guard.distributed import Peers
from ampkit.guard.exceptions import summarise
from ampkit.guard.promotion import Promotions, find_islands
from ampkit.guard.trial import FP32, Trial
from ampkit.guard.verdict import Fault
from ampkit.precision.hardware import Precision, choose_precision, runs_bf16

_FIRST_FEW = 3  # Of a run of faults are diagnosed. After them, only the 8th, the 64th and so on.
_STREAKS = (3, 24)  # Rescues in a row that are diagnosed in any case.
_CALM_STEPS = 200  # End a run of faults.


@dataclass(frozen=True)
class Diagnosis:
    blame: Blame
    precision: str  # That the fault was looked into in: fp32 if it shows there too.
    islands: list[str] = field(default_factory=list)  # Modules that cure it by staying in fp32.
    safe_precision: str | None = None  # Another in which the step is sound.

    def remedy(self) -> str:
        """For a loop of the user's own. The trainer gives overrides instead."""
        if not self.blame.repeatable:
            return "fetch the batch before the closure, and do the whole forward pass inside it"
        if self.islands:
            return f"keep {', '.join(self.islands)} in fp32, with fp32_island"
        if self.safe_precision:
            return f'use precision="{self.safe_precision}"'
        if self.blame.clips:
            return "check those clips"
        if self.blame.spike:
            return "check this batch's data. If such steps are meant, pass spike_factor=None"
        return "check the data and the operation, or lower the learning rate"


def report(lines: dict[str, str]) -> str:
    return "\n".join(f"  {label + ':':<10}{text}" for label, text in lines.items())


class Doctor:
    def __init__(self, model: nn.Module, peers: Peers, *, promote: bool) -> None:
        self._peers, self._promote = peers, promote
        self.promotions = Promotions(model)
        # Its forward pass waits for the other ranks, so one of them cannot run it alone.
        self._able = not any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        self._faults, self._last_step = {"rescued": 0, "skipped": 0}, 0
        self._streak = 0  # Of rescues in a row.
        self._on_trial = False  # The last rescue's diagnosis found layers that may be promoted.

    def is_due(self, step: int, applied: bool, *, urgent: bool) -> bool:
        """Count a fault, and tell whether it is one of those to look into."""
        if step - self._last_step > _CALM_STEPS:
            self._faults = dict.fromkeys(self._faults, 0)
        self._streak = self._streak + 1 if applied and step == self._last_step + 1 else int(applied)
        self._last_step, kind = step, "rescued" if applied else "skipped"
        self._faults[kind] += 1
        count = self._faults[kind]
        # However many went before, a layer that now fails in every step is soon promoted.
        urgent |= applied and (self._on_trial or self._streak in _STREAKS)
        return self._able and (urgent or count <= _FIRST_FEW or (math.log2(count) / 3).is_integer())

    def examine(
        self,
        trial: Trial,
        failed: Attempt,
        precision: Precision,
        scale: float,
        ids: Sequence[object],
    ) -> Diagnosis:
        """Diagnose on each rank that `failed` in `precision`. Call this within `trial.aside`."""
        own = None
        if self._peers.rank in failed.ranks:
            try:
                own = _diagnose(trial, failed, precision, scale, ids)
            except Exception as error:  # No explanation is worth the run.
                own = Diagnosis(Blame(f"The diagnosis failed: {summarise(error)}"), precision.name)
        first, *others = filter(None, self._peers.gather(own))
        islands = list(dict.fromkeys(x for each in (first, *others) for x in each.islands))
        return replace(first, islands=islands)

    def heal(self, diagnosis: Diagnosis) -> list[str]:
        """After a rescue, promote the modules that keep causing them. Return those promoted."""
        fresh = [name for name in diagnosis.islands if name not in self.promotions.names]
        self._on_trial = bool(self._promote and fresh)
        if not (self._on_trial and self.promotions.strike(diagnosis.blame.module or "")):
            return []
        self.promotions.promote(fresh)
        # Any fault from now on is another.
        self._faults["rescued"], self._streak, self._on_trial = 0, 0, False
        return fresh

    def state_dict(self) -> dict[str, Any]:
        counts = {"last_step": self._last_step, "streak": self._streak, "on_trial": self._on_trial}
        return {"faults": dict(self._faults), **counts, **self.promotions.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._faults, self._last_step = dict(state["faults"]), state["last_step"]
        self._streak, self._on_trial = state["streak"], state["on_trial"]
        self.promotions.load_state_dict(state, promote=self._promote)


def _diagnose(
    trial: Trial, failed: Attempt, precision: Precision, scale: float, ids: Sequence[object]
) -> Diagnosis:
    exact = failed if precision.name == "fp32" else trial.spikes.check(trial.probe(FP32, 1.0))
    if exact.fault is Fault.SPIKE:
        return Diagnosis(blame_spike(trial, exact, FP32), "fp32")
    if exact.fault:
        depth = None if exact.fault is Fault.FORWARD else 1.0
        return Diagnosis(blame(trial, FP32, depth, ids), "fp32")
    if failed.fault is Fault.SPIKE:
        return Diagnosis(blame_spike(trial, failed, precision), precision.name, [], "fp32")
    found = blame(trial, precision, None if failed.fault is Fault.FORWARD else scale, ids)
    if not found.repeatable:
        return Diagnosis(found, precision.name)
    islands = find_islands(trial, precision) if failed.fault is Fault.FORWARD else []
    safe = "fp32"
    if precision.name == "fp16" and not islands and runs_bf16(trial.device):
        safe = "fp32" if trial.probe(choose_precision("bf16", trial.device), 1.0).fault else "bf16"
    return Diagnosis(found, precision.name, islands, safe)
