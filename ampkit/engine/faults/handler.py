"""The trainer's `on_fault`: it finds and quarantines clips, and saves an incident."""

import logging
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ampkit.config.schema import plain_values
from ampkit.data.dataset import SizedDataset
from ampkit.data.identity import item_digest
from ampkit.data.loader import derive_seed
from ampkit.engine.distributed import Ranks
from ampkit.engine.faults.incidents import save_incident, storable
from ampkit.engine.faults.remedies import Commands, listing, lower_rate, precision_cure
from ampkit.engine.loader import TrainLoader
from ampkit.engine.progress import Progress
from ampkit.engine.run_dir import RunDir
from ampkit.engine.state import TrainingState, Work
from ampkit.guard.diagnosis import Diagnosis, report
from ampkit.guard.outcome import Outcome
from ampkit.guard.runner import FP32, Trial, with_terms
from ampkit.guard.verdict import Fault
from ampkit.precision.hardware import Precision

log = logging.getLogger(__name__)

_STRIKES = 2


_CONTROLS = _SEEDS = 3
_CURE_STEPS = 25  # After this many with no fault, the last one's remedy is out of date.


class Quarantine:
    """Its lists are in `Progress`, so they last through a resume."""

    def __init__(self, progress: Progress, share: float, clips: SizedDataset, ranks: Ranks) -> None:
        self._progress, self._clips, self._ranks, ids = progress, clips, ranks, clips.ids
        self._cap = min(math.ceil(share * len(ids)), len(ids) - 1)
        self._told_of_cap = False
        # A resume may have removed clips, or lowered the cap.
        present = set(ids) if self._cap else set()
        digests = {name: self._digest(name) for name in progress.quarantined if name in present}
        stored = progress.quarantined_digests
        # Rank 0 decides, since another machine's features may differ in their last bits.
        changed = ranks.share([name for name, x in digests.items() if stored.get(name, x) != x])
        if changed:
            log.info("Back from quarantine, since they have changed: %s.", ", ".join(changed))
        present.difference_update(changed)
        progress.quarantined = [name for name in digests if name in present][: self._cap]
        progress.quarantined_digests = {name: digests[name] for name in progress.quarantined}
        progress.strikes = {name: n for name, n in progress.strikes.items() if name in present}

    @property
    def has_room(self) -> bool:
        return len(self._progress.quarantined) < self._cap

    def acquit(self, ids: Iterable[str]) -> None:
        """Forget the failures of clips that have now passed, on any rank."""
        if strikes := self._progress.strikes:
            for passed in self._ranks.gather([name for name in ids if name in strikes]):
                for name in passed:
                    strikes.pop(name, None)

    def strike(self, ids: Iterable[str]) -> list[str]:
        """Count a failure against each clip, and return what to tell the user."""
        strikes, barred, notices = self._progress.strikes, self._progress.quarantined, []
        for name in ids:
            strikes[name] = strikes.get(name, 0) + 1
            if strikes[name] < _STRIKES or name in barred:
                continue
            if self.has_room:
                barred.append(name)
                self._progress.quarantined_digests[name] = self._digest(name)
                notices.append(
                    f"Quarantined {name}: it has failed {strikes[name]} times in fp32 where other "
                    "clips pass, and is left out from now on. Once it is mended, a resume lets it "
                    "back."
                )
            elif self._cap and not self._told_of_cap:
                self._told_of_cap = True
                notices.append(
                    f"{name} keeps failing too, but the quarantine is full, at {self._cap}. Mend "
                    "the corpus, or raise guard.quarantine."
                )
        return notices

    def _digest(self, name: str) -> str:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # An item may be cropped at random.
            return item_digest(self._clips[self._clips.ids.index(name)])


class Examiner:
    def __init__(
        self, state: TrainingState, feed: TrainLoader, ranks: Ranks, folder: RunDir
    ) -> None:
        self._state, self._config, self._feed, self._ranks = state, state.config, feed, ranks
        self._folder, self._commands = folder, Commands(folder.path, ranks.size, type(state.recipe))
        share = self._config.guard.quarantine
        self.quarantine = Quarantine(state.progress, share, feed.clips, ranks)
        self.cure: str | None = None  # For the latest fault that was looked into.
        self._fault_step = 0

    def acquit(self, ids: Iterable[str]) -> None:
        """Take note of a step that was applied, with these clips in it."""
        self.quarantine.acquit(ids)
        if self._state.progress.attempted - self._fault_step > _CURE_STEPS:
            self.cure = None  # A later divergence has a cause of its own.

    def observe(
        self, work: Work, trial: Trial, outcome: Outcome, diagnosis: Diagnosis | None
    ) -> dict[str, str]:
        """Every rank calls this for every fault, before the weights change."""
        failed, precision, scale = outcome.failure()
        self._fault_step = self._state.progress.attempted
        if diagnosis and diagnosis.precision == "fp32":
            precision, scale = FP32, 1.0
        elif not (diagnosis or (precision.name == "fp32" and self.quarantine.has_room)):
            return {}
        own = None
        if self._ranks.rank in failed.ranks:
            depth = None if failed.fault is Fault.FORWARD else scale
            spike = diagnosis.blame.spike if diagnosis else outcome.spike
            names = self._culprits(work, trial, precision, depth, spike)
            own = names, diagnosis and self._evidence(work)
        # A rank that has found clips comes first, since its batch goes in the incident.
        found = sorted(filter(None, self._ranks.gather(own)), key=lambda each: not each[0])
        culprits = list(dict.fromkeys(name for names, _ in found for name in names))
        if precision.name == "fp32":
            self._state.notify(self.quarantine.strike(culprits))
        if not diagnosis:
            return {}
        cure = self._cure(trial, diagnosis, culprits) if own else None
        self.cure = self._ranks.gather(cure)[failed.ranks[0]]
        lines = replace(diagnosis.blame, clips=tuple(culprits)).lines()
        lines.setdefault("Clips", "none more than others")
        if self._ranks.leads and (path := self._save(work, trial, outcome, found[0][1], lines)):
            lines["Replay"] = self._commands.replay(path)
        resume = self._commands.resume(self.cure or lower_rate(self._state.peak_rate))
        if self.cure:
            return lines | {"Remedy": resume}
        advice = "check the loss and the data" if diagnosis.blame.spike else "mend that operation"
        return lines | {"Remedy": f"none, if this stays rare. Otherwise {advice}, or try: {resume}"}

    def _culprits(
        self, work: Work, trial: Trial, precision: Precision, scale: float | None, spike: bool
    ) -> list[str]:
        """Return the clips that fail on their own, unless the model fails on any clip at all."""

        def fails(index: int, seed: int = work.seeds[0]) -> bool:
            alone = replace(work, batches=[self._feed.load([index])], seeds=[seed])
            attempt = trial.probe(precision, scale, self._state.closures(alone))
            attempt = trial.spikes.check(attempt) if spike else attempt
            return attempt.fault is not None and not attempt.bug

        ids, inside = self._feed.clips.ids, [i for batch in work.batches for i in batch.indices]
        suspect = {*(ids[index] for index in inside), *self._state.progress.strikes}
        others = [index for index, name in enumerate(ids) if name not in suspect]
        controls = random.Random(work.seeds[0]).sample(others, min(_CONTROLS, len(others)))
        if controls and all(map(fails, controls)):
            return []
        # Under several seeds, since a fault that comes of dropout or sampling is not the clip's.
        seeds = [derive_seed(work.seeds[0], number) for number in range(_SEEDS)]
        failing = [x for x in dict.fromkeys(inside) if all(fails(x, seed) for seed in seeds)]
        return [ids[index] for index in failing if controls or len(failing) < len(set(inside))]

    def _cure(self, trial: Trial, diagnosis: Diagnosis, culprits: Sequence[str]) -> str | None:
        if cure := precision_cure(diagnosis, self._config):
            return cure
        if culprits:
            recordings = map(self._state.recipe.recording_of, culprits)
            return listing("data.exclude", [*self._config.data.exclude, *recordings])
        if diagnosis.blame.spike:
            return None
        # A lone term with a weight of its own can be turned off, if the step is sound without it.
        term, weights = (*diagnosis.blame.terms, "")[0], getattr(self._config, "loss", None)
        if len(diagnosis.blame.terms) == 1 and is_dataclass(weights) and vars(weights).get(term):
            closures = with_terms(trial.closures, lambda name: name != term)
            if trial.probe(FP32, 1.0, closures).fault is None:
                return f"loss.{term}=0"
        return None

    def _evidence(self, work: Work) -> dict[str, Any]:
        return {
            "batches": [storable(named.batch) for named in work.batches],
            "ids": [named.ids for named in work.batches],
            "seeds": list(work.seeds),
        }

    def _save(
        self, work: Work, trial: Trial, outcome: Outcome, evidence: Any, lines: dict[str, str]
    ) -> Path | None:
        state, step = self._state, self._state.progress.attempted
        trial.rewind()
        incident = {
            "step": step,
            "applied": state.progress.applied,
            "turn": work.turn,
            "report": f"{outcome.headline(f'Step {step}')}\n{report(lines)}",
            "precision": outcome.precision.name,
            "scale": outcome.scale,
            "spikes": trial.spikes.state_dict(),
            "promoted": state.promoted,
            "device": trial.device.type,
            "config": plain_values(self._config),
            "prepared": dict(state.recipe.prepared),
            "model": dict(state.recipe.state_dict()),
            **evidence,
        }
        return save_incident(incident, self._folder.incidents, self._config.guard.incident_mb)
