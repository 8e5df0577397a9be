"""Running an incident's step again."""

import logging
from dataclasses import replace

import torch

from ampkit.config.sections import RunConfig
from ampkit.data.loader import NamedBatch
from ampkit.engine.faults.incidents import Incident
from ampkit.engine.faults.remedies import suggest_override
from ampkit.engine.recipe import Recipe, blaming_stored_file, rebuild
from ampkit.engine.state import TrainingState
from ampkit.engine.trainer import take_turn
from ampkit.engine.turns import MicroBatches
from ampkit.guard.faults.diagnosis import Diagnosis
from ampkit.guard.verdict import StepResult
from ampkit.precision.hardware import set_up
from ampkit.tensors import map_tensors

log = logging.getLogger(__name__)


def replay(kind: type[Recipe], config: RunConfig, incident: Incident) -> StepResult:
    """Rerun the incident's step under `config`, which may differ from the run's."""
    device, precision = set_up(config.device, config.precision, tf32=config.train.tf32)
    log.info("In the run, on %s:\n%s\n", incident["device"], incident["report"])
    if device.type != incident["device"]:
        log.warning(
            "The step ran on %s. On %s the random numbers differ, and so may the outcome.",
            *(incident["device"], device.type),
        )
    recipe = rebuild(kind, config, incident)
    islands = [*config.guard.islands, *incident["promoted"]]
    # Set the skip limits to 2: with a limit of 1, skipping this step would count as divergence.
    lenient = replace(config.guard, islands=islands, max_skips_in_a_row=2, max_recent_skips=2)
    state = TrainingState(recipe.to(device), replace(config, guard=lenient), precision.name)
    state.counters.attempted, state.counters.applied = incident["step"], incident["applied"]
    state.set_schedules()

    def on_fault(diagnosis: Diagnosis) -> Diagnosis:
        # Name no clips, since finding the ones at fault would need the corpus.
        diagnosis = replace(diagnosis, clips=None)
        return replace(diagnosis, remedy=suggest_override(diagnosis, recipe))

    log.info("Now, in %s on %s:", precision.name, device)
    with blaming_stored_file(kind), torch.random.fork_rng(devices=[]):
        turn, history = incident["turn"], {"spikes": incident["spikes"]}
        if incident["precision"] == "fp16":
            history["scale"] = incident["scale"]
        state.guards[turn].load_state_dict(state.guards[turn].state_dict() | history)
        batches = [
            NamedBatch(ids, map_tensors(lambda x: x.to(device), batch), [])
            for ids, batch in zip(incident["ids"], incident["batches"], strict=True)
        ]
        step = MicroBatches(recipe, turn, batches, incident["seeds"])
        result = take_turn(state, step, on_fault)
    if result.reason is None:
        log.info("The step is sound: loss %.6g, gradient norm %.4g.", result.loss, result.grad_norm)
    elif result.applied and not result.diagnosis:
        log.info("Only the gradients overflow, as is routine until the loss scale has come down.")
    return result
