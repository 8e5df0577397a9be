"""`ampkit-train`."""

import functools
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ampkit.cli.hydra_app import compose, launch, sweep
from ampkit.cli.overrides import GROUPS, Request, given_value, key_of, read_request
from ampkit.cli.replay import replay
from ampkit.cli.shell import run_command
from ampkit.config.schema import Values, assign, choices, flatten
from ampkit.config.sections import RunConfig
from ampkit.config.stored import check_same_job, resumed_config
from ampkit.engine.registry import (
    built_in,
    config_class,
    fault_demo,
    load_recipe,
    recipe_of,
    stored_values,
    typed,
)
from ampkit.engine.run_dir import RunDir, new_run_path
from ampkit.errors import UsageError
from ampkit.inference import open_pretrained
from ampkit.io import full_path
from ampkit.report.console import console, surviving_the_console

if TYPE_CHECKING:
    from ampkit.engine.recipe import PretrainedSource

log = logging.getLogger(__name__)

_HELP = """
Prepare a corpus, train on it, validate, and log to TensorBoard.

  ampkit-train recipe=NAME                       on a synthesised demo corpus
  ampkit-train recipe=NAME data.root=DIR         on your own recordings
  ampkit-train recipe=my_model.py:MyModel        your own model
  ampkit-train init_from=RUN data.root=DIR       fine-tune a voice
  ampkit-train run=DIR train.max_steps=20000     resume a run, with changes
  ampkit-train recipe=NAME optimizer.lr=1e-3,3e-3 --multirun      try each value
  ampkit-train debug=faults                      see faults rescued, skipped and replayed
  torchrun --nproc-per-node=4 -m ampkit recipe=NAME data.root=DIR      on four GPUs

Recipes:
{recipes}

Groups:
{groups}

Common keys:
  run                 the run's folder; by default a new one under runs/
  overwrite           true replaces files that ampkit did not write, or that were edited since
  device              auto, cpu, cuda or cuda:N
  data.batch_frames   frames in a batch; lower it to save memory
  data.exclude        recordings to leave out, as [a,b]
  train.max_steps     when to stop; likewise train.max_minutes
  train.ema_decay     the weight average's decay, or null for none
  optimizer.lr        the peak learning rate
  guard.retry         false skips a bad step, instead of running it again in fp32

`ampkit-train recipe=NAME --cfg job --resolve` prints every key with its default.
Ctrl-C saves and stops.
"""
_SWEEP_FLAGS = {"-m", "--multirun"}
_SHOW_FLAGS = {"-c", "--cfg", "-i", "--info"}


def main(argv: Sequence[str] | None = None) -> int:
    groups = "\n".join(f"  {group:<20}{', '.join(choices(group))}" for group in GROUPS)
    recipes = "\n".join(f"  {name:<20}{entry.purpose}" for name, entry in built_in().items())
    with surviving_the_console():
        return run_command(_train, _HELP.format(recipes=recipes, groups=groups), argv)


def _train(arguments: list[str]) -> None:
    sweeping = bool(_SWEEP_FLAGS & set(arguments))
    arguments = [argument for argument in arguments if argument not in _SWEEP_FLAGS]
    # Pass --cfg or --info, and all arguments after it, to Hydra unchanged.
    shown = next((i for i, x in enumerate(arguments) if x in _SHOW_FLAGS), len(arguments))
    own, flags = arguments[:shown], arguments[shown:]
    if given_value(own, "debug") == "faults" and not given_value(own, "recipe"):
        run = given_value(own, "run")
        if not (run and RunDir(full_path(run)).checkpoints()):
            own.append(f"recipe={fault_demo()}")
    if sweeping and _world_size() > 1:
        raise UsageError("--multirun does not work under torchrun. Launch each job by itself.")
    request = read_request(own, sweep=sweeping)
    job = functools.partial(_job, request, sweeping)
    overrides = request.in_full
    if sweeping:
        sweep(request, job)
    elif flags or any(key_of(x).startswith("hydra") for x in overrides):
        launch(lambda values, given, _: job(values, given), [*overrides, *flags])
    else:  # Skip Hydra's launcher, which would only compose the config several more times.
        job(compose(overrides), overrides)


def _job(request: Request, sweeping: bool, values: Values, overrides: list[str]) -> float:
    """Run one job, and return its best validation metric."""
    if _world_size() > 1 and os.environ["RANK"] != "0":
        _follow(request)
        return math.inf
    values, parent, config = request.complete(values), None, None
    run_dir = RunDir(full_path(values["run"])) if values["run"] else None
    if not (run_dir and run_dir.checkpoints()):
        if values["init_from"]:
            values, parent = _with_inherited_settings(values, overrides, request)
        # Check the config before making a folder or importing torch.
        config = _new_config(values, run_dir)
    from ampkit.engine.checkpoint import CheckpointManager
    from ampkit.engine.distributed import joined
    from ampkit.engine.faults.remedies import explaining_out_of_memory
    from ampkit.engine.run import train

    run_dir = run_dir or RunDir(new_run_path(values["recipe"]))
    with joined(_world_size()) as ranks, run_dir.locked():
        checkpoints = CheckpointManager(run_dir)
        checkpoint = checkpoints.load_newest()
        if checkpoint:
            stored, keys = stored_values(checkpoint, run_dir.last), request.keys_given(overrides)
            kind = recipe_of(stored, request.recipe or values.get("recipe"), run_dir.last)
            if sweeping:
                check_same_job(stored, typed(values), keys, run_dir.path)
            config = resumed_config(
                config_class(stored["recipe"]), stored, values, keys, run_dir.path
            )
        else:
            config = config or _new_config(values, run_dir)
            kind = load_recipe(request.recipe or config.recipe)
        config = replace(config, run=str(run_dir.path))
        with explaining_out_of_memory(config):
            summary = train(kind, config, checkpoints, checkpoint, parent, ranks)
    if summary["status"] == "interrupted":
        raise KeyboardInterrupt(f"Stopped by {summary['cause']}")
    first_incident = min(run_dir.incidents.glob("*.pt"), default=None)
    if values["debug"].get("faults") and first_incident:
        log.info("\nReplaying the first incident, as ampkit-replay does.")
        recipe = {"recipe": request.recipe} if request.recipe else {}
        replay({"incident": str(first_incident), "device": values["device"], **recipe})
    best = summary["best"]["value"]
    return math.inf if best is None else best


def _follow(request: Request) -> None:
    """Train as a rank other than 0, which gets its settings from rank 0."""
    from ampkit.engine.distributed import joined
    from ampkit.engine.run import follow

    with joined(_world_size()) as ranks:
        console.quiet = True  # Errors go to stderr, and are still shown.
        follow(lambda name: load_recipe(request.recipe or name), ranks)


def _world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def _new_config(values: Values, run_dir: RunDir | None) -> RunConfig:
    if run_dir and run_dir.path.is_file():
        raise UsageError(
            f"run={run_dir.path} is a file. To resume, name the run's folder. To start from a "
            "checkpoint, give it as init_from."
        )
    if run_dir and "recipe" not in values:
        raise UsageError(
            f"{run_dir.path}: has no checkpoints/last.pt to resume from. Check the path, or "
            "start a run there by naming a recipe."
        )
    config = typed(values)
    if config.run and config.run == config.data.root:
        raise UsageError("run and data.root are one folder. Set run=runs/my-voice.")
    return config


def _with_inherited_settings(
    values: Values, overrides: Sequence[str], request: Request
) -> tuple[Values, "PretrainedSource"]:
    """Open `init_from`, and take its settings wherever the user has given none."""
    parent, groups = open_pretrained(values, request.recipe)
    given = set(request.keys_given(overrides))
    for key, value in groups.items():
        if key in given and values[key] != value:
            raise UsageError(
                f"{key}={values[key]}: the voice in init_from has {key}={value}, which cannot "
                "change. Leave it out."
            )
    chosen = [f"{key}={value}" for key, value in groups.items() if key not in given]
    inherited = request.complete(compose([*chosen, *overrides])) | {"run": values["run"]}
    defaults = getattr(parent, "defaults", {})
    for key, value in [*defaults.items(), *flatten(parent.inherited_config())]:
        if key not in given:
            assign(inherited, key, value)
    return inherited, parent
