"""Running an incident's step again."""

import logging
from dataclasses import replace

import torch

from ampkit.config.sections import RunConfig
from ampkit.data.loader import NamedBatch
from ampkit.engine.faults.incidents import Incident
from ampkit.engine.faults.remedies import precision_cure
from ampkit.engine.recipe import Recipe
from ampkit.engine.restoring import fitting, rebuild
from ampkit.engine.state import TrainingState, Work
from ampkit.guard.diagnosis import Diagnosis
from ampkit.guard.outcome import Outcome
from ampkit.guard.runner import Trial
from ampkit.guard.step import StepResult
from ampkit.precision.hardware import allow_tf32, choose_device, choose_precision
from ampkit.tensors import map_tensors

log = logging.getLogger(__name__)


def replay(kind: type[Recipe], config: RunConfig, incident: Incident) -> StepResult:
    """Take the step under `config`, which may differ from the run's, and say what becomes of it."""
    device = choose_device(config.device)
    precision = choose_precision(config.precision, device).name
    allow_tf32(device, config.train.tf32)
    log.info("In the run, on %s:\n%s\n", incident["device"], incident["report"])
    if device.type != incident["device"]:
        log.warning(
            "The step ran on %s. On %s the random numbers differ, and so may the outcome.",
            *(incident["device"], device.type),
        )
    recipe = rebuild(kind, config, incident)
    islands = [*config.guard.islands, *incident["promoted"]]
    # One skip is no divergence.
    lenient = replace(config.guard, islands=islands, max_skips_in_a_row=2, max_recent_skips=2)
    settings = replace(config, guard=lenient)
    state = TrainingState(recipe.to(device), settings, precision, None)
    state.progress.attempted, state.progress.applied = incident["step"], incident["applied"]
    state.set_schedules()
    with fitting(kind):
        guard = state.guards[incident["turn"]]
        batches = [
            NamedBatch(ids, map_tensors(lambda x: x.to(device), batch), [])
            for ids, batch in zip(incident["ids"], incident["batches"], strict=True)
        ]
    if incident["precision"] == "fp16":
        guard.load_state_dict(guard.state_dict() | {"scale": incident["scale"]})
    with fitting(kind):
        guard.load_state_dict(guard.state_dict() | {"spikes": incident["spikes"]})

    def explain(trial: Trial, outcome: Outcome, diagnosis: Diagnosis | None) -> dict[str, str]:
        cure = diagnosis and precision_cure(diagnosis, config)
        lines = replace(diagnosis.blame, clips=()).lines() if diagnosis else {}
        return lines | ({"Remedy": cure} if cure else {})

    guard._observer = explain
    log.info("Now, in %s on %s:", precision, device)
    with fitting(kind), torch.random.fork_rng(devices=[]):
        result = state.attempt(Work(incident["turn"], batches, incident["seeds"]))
    if result.reason is None:
        log.info("The step is sound: loss %.6g, gradient norm %.4g.", result.loss, result.grad_norm)
    elif result.applied and not result.diagnosis:
        log.info("Only the gradients overflow, as is routine until the loss scale has come down.")
    return result
