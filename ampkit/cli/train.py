"""`ampkit-train`."""

import functools
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ampkit.cli.hydra_app import Values, compose, launch, sweep
from ampkit.cli.inheriting import inherit
from ampkit.cli.overrides import GROUPS, Request, choices, given_value, key_of, read_request
from ampkit.cli.replay import replay
from ampkit.cli.shell import run_command
from ampkit.config.stored import check_same_job, resumed_config, stored_values, typed
from ampkit.engine.launcher import world_size
from ampkit.engine.registry import load_recipe, recipe_of
from ampkit.engine.run_dir import RunDir, new_run_path
from ampkit.errors import UsageError
from ampkit.io import full_path
from ampkit.report.console import console, surviving_the_console

if TYPE_CHECKING:
    from ampkit.engine.distributed import Ranks
    from ampkit.engine.recipe import PretrainedSource

log = logging.getLogger(__name__)

_HELP = """
Prepare a corpus, train on it, validate, and log to TensorBoard.

  ampkit-train recipe=mdn_svs                    a singing voice, on a synthesised demo corpus
  ampkit-train recipe=mdn_svs data.root=DIR      on your own audio, labels and scores
  ampkit-train recipe=tacotron2 data.root=DIR    a speaking voice, on audio and transcripts
  ampkit-train recipe=my_model.py:MyModel        your own model; recipe=minimal is the template
  ampkit-train init_from=RUN data.root=DIR       fine-tune a voice, or one of nnsvs's
  ampkit-train run=DIR train.max_steps=20000     resume a run, with changes
  ampkit-train recipe=mdn_svs optimizer.lr=1e-3,3e-3 --multirun      try each value
  ampkit-train debug=faults                      see faults rescued, skipped and replayed
  torchrun --nproc-per-node=4 -m ampkit recipe=tacotron2 data.root=DIR      on four GPUs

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

`ampkit-train recipe=mdn_svs --cfg job --resolve` prints every key with its default.
Ctrl-C saves and stops.
"""
_SWEEP_FLAGS = {"-m", "--multirun"}
_SHOW_FLAGS = {"-c", "--cfg", "-i", "--info"}


def main(argv: Sequence[str] | None = None) -> int:
    groups = "\n".join(f"  {group:<20}{', '.join(choices(group))}" for group in GROUPS)
    with surviving_the_console():
        return run_command(_train, _HELP.format(groups=groups), argv)


def _train(arguments: list[str]) -> None:
    sweeping = bool(_SWEEP_FLAGS & set(arguments))
    arguments = [argument for argument in arguments if argument not in _SWEEP_FLAGS]
    # Hydra's flags that only print something take the rest of the line.
    shown = next((i for i, x in enumerate(arguments) if x in _SHOW_FLAGS), len(arguments))
    own, flags = arguments[:shown], arguments[shown:]
    if given_value(own, "debug") == "faults" and not given_value(own, "recipe"):
        run = given_value(own, "run")
        own += [] if run and RunDir(full_path(run)).checkpoints() else ["recipe=tacotron2"]
    if sweeping and world_size() > 1:
        raise UsageError("--multirun does not work under torchrun. Launch each job by itself.")
    request = read_request(own, sweep=sweeping)
    job = functools.partial(_job, request, sweeping)
    overrides = request.in_full
    if sweeping:
        sweep(request, job)
    elif flags or any(key_of(x).startswith("hydra") for x in overrides):
        launch(lambda values, given, _: job(values, given), [*overrides, *flags])
    else:  # Hydra's launcher would only compose the config several times more.
        job(compose(overrides), overrides)


def _job(request: Request, sweeping: bool, values: Values, overrides: list[str]) -> float:
    """Run one job, and return its best validation metric."""
    named, parent = values["run"] and RunDir(full_path(values["run"])), None
    values, follower = request.complete(values), world_size() > 1 and os.environ["RANK"] != "0"
    if not (follower or (named and named.checkpoints())):
        if values["init_from"]:
            values, parent = inherit(values, overrides, request)
        if named and named.path.is_file():
            raise UsageError(
                f"run={named.path} is a file. To resume, name the run's folder. To start from a "
                "checkpoint, give it as init_from."
            )
        if named and "recipe" not in values:
            raise UsageError(
                f"{named.path}: has no checkpoints/last.pt to resume from. Check the path, or "
                "start a run there by naming a recipe."
            )
        config = typed(values)  # Before a folder is made, and before the wait for torch.
        if config.run and config.run == config.data.root:
            raise UsageError("run and data.root are one folder. Set run=runs/my-voice.")
    from ampkit.engine.distributed import joined
    from ampkit.engine.run import follow

    with joined() as ranks:
        if follower:
            console.quiet = True  # Errors go to stderr, and are still shown.
            follow(lambda name: load_recipe(request.recipe or name), ranks)
            return math.inf
        folder = named or RunDir(new_run_path(values["recipe"]))
        keys = request.keys_given(overrides)
        summary = _lead(folder, values, keys, request.recipe, parent, ranks, sweeping)
    if summary["status"] == "interrupted":
        raise KeyboardInterrupt(f"Stopped by {summary['cause']}")
    if values["debug"].get("faults") and (
        first := min(folder.incidents.glob("*.pt"), default=None)
    ):
        log.info("\nReplaying the first incident, as ampkit-replay does.")
        recipe = {"recipe": request.recipe} if request.recipe else {}
        replay({"incident": str(first), "device": values["device"], **recipe})
    best = summary["best"]["value"]
    return math.inf if best is None else best


def _lead(
    folder: RunDir,
    values: Values,
    overridden: list[str],
    recipe: str | None,
    parent: "PretrainedSource | None",
    ranks: "Ranks",
    sweeping: bool,
) -> dict[str, Any]:
    from ampkit.engine.checkpoint import newest_checkpoint
    from ampkit.engine.faults.remedies import out_of_memory
    from ampkit.engine.run import train
    from ampkit.guard.exceptions import is_out_of_memory

    with folder.claimed():
        if checkpoint := newest_checkpoint(folder):
            stored = stored_values(checkpoint, folder.last)
            kind = recipe_of(stored, recipe or values.get("recipe"), folder.last)
            if sweeping:
                check_same_job(stored, values, overridden, folder.path)
            config = resumed_config(stored, values, overridden, folder.path)
        else:
            config = typed(values)
            kind = load_recipe(recipe or config.recipe)
        config = replace(config, run=str(folder.path))
        try:
            return train(kind, config, folder, checkpoint, parent, ranks)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise out_of_memory(config, error) from error
