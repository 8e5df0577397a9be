"""The trainer's `on_fault`: it finds and quarantines clips, and saves an incident."""

import logging
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ampkit.config.schema import plain_values
from ampkit.data.dataset import SizedDataset
from ampkit.data.identity import item_digest
from ampkit.data.seeds import derive_seed, seed_cpu
from ampkit.engine.distributed import Ranks
from ampkit.engine.faults.incidents import save_incident, storable
from ampkit.engine.faults.remedies import Commands, lower_rate, suggest_override
from ampkit.engine.loader import TrainLoader
from ampkit.engine.run_dir import RunDir
from ampkit.engine.state import TrainCounters, TrainingState
from ampkit.engine.turns import MicroBatches
from ampkit.guard.faults.diagnosis import Diagnosis
from ampkit.guard.results import Failure
from ampkit.guard.runner import with_terms
from ampkit.random_state import forked_random

log = logging.getLogger(__name__)

_FAILURES_TO_QUARANTINE = 2
# How many clips from outside the batch are tried. If all fail too, the model is at fault.
_CONTROL_CLIPS = 3
_SEEDS = 3
_OVERRIDE_STEPS = 25  # Forget the suggested override after this many steps with no fault.


class FaultHandler:
    """Adds to the guard's diagnosis what needs a corpus and a config. Every rank has one."""

    def __init__(
        self, state: TrainingState, loader: TrainLoader, ranks: Ranks, run_dir: RunDir
    ) -> None:
        self._state, self._loader, self._ranks, self._run_dir = state, loader, ranks, run_dir
        self.commands = Commands(run_dir.path, ranks.size, type(state.recipe))
        share = state.config.guard.quarantine
        self._quarantine = Quarantine(state.counters, share, loader.clips, ranks)
        # The config override that fixes the latest diagnosed fault.
        self.suggested_override: str | None = None
        self._fault_step = 0

    def record_success(self, ids: Iterable[str]) -> None:
        """Take note of a step that was applied, with these clips in it."""
        self._quarantine.record_success(ids)
        if self._state.counters.attempted - self._fault_step > _OVERRIDE_STEPS:
            self.suggested_override = None

    def on_fault(self, step: MicroBatches, diagnosis: Diagnosis) -> Diagnosis:
        """Find the clips at fault. If the fault was traced, also add a remedy and an incident."""
        self._fault_step, in_fp32 = self._state.counters.attempted, diagnosis.precision == "fp32"
        if not (diagnosis.cause or (in_fp32 and self._quarantine.has_room)):
            return diagnosis
        own, failed_here = None, self._ranks.rank in diagnosis.ranks
        if failed_here:
            own = self._failing_clips(step, diagnosis), diagnosis.cause and _stored_batches(step)
        # Sort ranks that found failing clips first, since the first rank's batches go in the
        # incident.
        found = sorted(filter(None, self._ranks.gather(own)), key=lambda each: not each[0])
        clips = tuple(dict.fromkeys(name for names, _ in found for name in names))
        if in_fp32:
            self._state.notify(self._quarantine.record_failure(clips))
        if not diagnosis.cause:
            return diagnosis
        diagnosis = replace(diagnosis, clips=clips, remedy=None)
        override = self._find_override(step, diagnosis) if failed_here else None
        self.suggested_override = self._ranks.gather(override)[diagnosis.ranks[0]]
        path = (
            self._save_incident(step.turn, diagnosis, found[0][1]) if self._ranks.is_main else None
        )
        replay = self.commands.replay(path) if path else None
        return replace(diagnosis, replay=replay, remedy=self._remedy(diagnosis))

    def _failing_clips(self, step: MicroBatches, diagnosis: Diagnosis) -> list[str]:
        """Return the clips that fail on their own, unless the model fails on any clip at all."""
        guard, ids = self._state.guards[step.turn], self._loader.clips.ids
        scale = None if diagnosis.failure is Failure.FORWARD else diagnosis.loss_scale

        crops = {index: batch.seed for batch in step.batches for index in batch.indices}

        def fails(index: int, seed: int = step.seeds[0]) -> bool:
            batch = self._loader.load([index], crops.get(index, 0))
            alone = replace(step, batches=[batch], seeds=[seed], shared={})
            result = guard.probe(alone.closures(), precision=diagnosis.precision, loss_scale=scale)
            failed = result.failure if diagnosis.failure is Failure.SPIKE else not result.finite
            return bool(failed) and not result.bug

        suspects = {*step.ids, *self._state.counters.strikes}
        others = [index for index, name in enumerate(ids) if name not in suspects]
        controls = random.Random(step.seeds[0]).sample(others, min(_CONTROL_CLIPS, len(others)))
        if controls and all(map(fails, controls)):
            return []
        # Try several seeds, since a fault that comes from dropout or sampling is not the clip's.
        seeds = [derive_seed(step.seeds[0], number) for number in range(_SEEDS)]
        failing = [index for index in crops if all(fails(index, seed) for seed in seeds)]
        return [ids[index] for index in failing if controls or len(failing) < len(crops)]

    def _find_override(self, step: MicroBatches, diagnosis: Diagnosis) -> str | None:
        def passes_without(term: str) -> bool:
            closures = with_terms(step.closures(), lambda name: name != term)
            return self._state.guards[step.turn].probe(closures).finite

        return suggest_override(diagnosis, self._state.recipe, passes_without)

    def _remedy(self, diagnosis: Diagnosis) -> str:
        if self.suggested_override:
            return self.commands.resume(self.suggested_override)
        advice = "check the loss and the data" if diagnosis.fix == "spike" else "fix that operation"
        command = self.commands.resume(lower_rate(self._state.peak_rate))
        return f"none, if this stays rare. Otherwise {advice}, or try: {command}"

    def _save_incident(self, turn: str, diagnosis: Diagnosis, batches: Any) -> Path | None:
        state, guard = self._state, self._state.guards[turn]
        incident = {
            "step": state.counters.attempted,
            "applied": state.counters.applied,
            "turn": turn,
            "report": str(diagnosis),
            "precision": guard.precision,
            "scale": guard.scale,
            "spikes": guard.state_dict()["spikes"],
            "promoted": state.promoted,
            "device": next(state.recipe.parameters()).device.type,
            "config": plain_values(state.config),
            "prepared": dict(state.recipe.prepared),
            "model": dict(state.recipe.state_dict()),
            **batches,
        }
        return save_incident(incident, self._run_dir.incidents, state.config.guard.incident_mb)


class Quarantine:
    """Keeps clips that fail in fp32 out of training. Its state is kept in `TrainCounters`."""

    def __init__(
        self, counters: TrainCounters, share: float, clips: SizedDataset, ranks: Ranks
    ) -> None:
        self._counters, self._clips, self._ranks = counters, clips, ranks
        self._capacity = min(math.ceil(share * len(clips)), len(clips) - 1)
        self._reported_full = False
        # A resume may have removed clips, changed them, or lowered the capacity.
        present = set(clips.ids) if self._capacity else set()
        digests = {name: self._digest(name) for name in counters.quarantined if name in present}
        stored = counters.quarantined_digests
        # Rank 0 decides which clips have changed, since another machine's features may differ in
        # their last bits.
        changed = ranks.broadcast([name for name, x in digests.items() if stored.get(name, x) != x])
        if changed:
            log.info("Back from quarantine, since they have changed: %s.", ", ".join(changed))
        present.difference_update(changed)
        counters.quarantined = [name for name in digests if name in present][: self._capacity]
        counters.quarantined_digests = {name: digests[name] for name in counters.quarantined}
        counters.strikes = {name: n for name, n in counters.strikes.items() if name in present}

    @property
    def has_room(self) -> bool:
        return len(self._counters.quarantined) < self._capacity

    def record_success(self, ids: Iterable[str]) -> None:
        """Forget the failures of clips that have now passed, on any rank."""
        failures = self._counters.strikes
        if failures:
            for passed in self._ranks.gather([name for name in ids if name in failures]):
                for name in passed:
                    failures.pop(name, None)

    def record_failure(self, ids: Sequence[str]) -> list[str]:
        """Count a failure against each clip, and return what to tell the user."""
        counters, notices = self._counters, []
        for name in ids:
            count = counters.strikes[name] = counters.strikes.get(name, 0) + 1
            if count < _FAILURES_TO_QUARANTINE or name in counters.quarantined:
                continue
            if self.has_room:
                counters.quarantined.append(name)
                counters.quarantined_digests[name] = self._digest(name)
                notices.append(
                    f"Quarantined {name}: it has failed {count} times in fp32 where other clips "
                    "pass, and is left out from now on. Once it is fixed, a resume lets it back."
                )
            elif self._capacity and not self._reported_full:
                self._reported_full = True
                notices.append(
                    f"{name} keeps failing too, but the quarantine is full, at {self._capacity}. "
                    "Fix the corpus, or raise guard.quarantine."
                )
        return notices

    def _digest(self, name: str) -> str:
        with forked_random():
            # Fix the seed, since an item may be cropped at random.
            seed_cpu(0)
            return item_digest(self._clips[self._clips.ids.index(name)])


def _stored_batches(step: MicroBatches) -> dict[str, Any]:
    return {
        "batches": [storable(named.batch) for named in step.batches],
        "ids": [named.ids for named in step.batches],
        "seeds": list(step.seeds),
    }
