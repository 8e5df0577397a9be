"""`ampkit-train`."""

import functools
import logging
import math
import os
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ampkit.cli.hydra_app import logging_to_hydras_files, read_command
from ampkit.cli.loader import Loader
from ampkit.cli.overrides import GROUPS
from ampkit.cli.replay import replay
from ampkit.cli.settings import Settings
from ampkit.cli.shell import run_command
from ampkit.cli.sweep import sweep
from ampkit.config.schema import Values, assign, build, choices, plain_values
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
from ampkit.engine.run_dir import RunDir, new_run_path, temporary_if_empty
from ampkit.errors import UsageError
from ampkit.inference import open_pretrained
from ampkit.io import full_path
from ampkit.report.console import console, surviving_the_console

if TYPE_CHECKING:
    from ampkit.engine.recipe import Checkpoint, PretrainedSource, Recipe

log = logging.getLogger(__name__)

_HELP = """
Prepare a corpus, train on it, validate, and log to TensorBoard.

  ampkit-train recipe=NAME                       on a synthesised demo corpus
  ampkit-train recipe=NAME data.root=DIR         on your own recordings
  ampkit-train recipe=my_model.py:MyModel        your own model
  ampkit-train recipe=vocoder voice=RUN          a neural vocoder for a trained voice
  ampkit-train init_from=RUN data.root=DIR       fine-tune a voice
  ampkit-train run=DIR train.max_steps=20000     resume a run, with changes
  ampkit-train recipe=NAME optimizer.lr=1e-3,3e-3 --multirun      try each value
  ampkit-train --config-dir conf +experiment=NAME      settings from conf/experiment/NAME.yaml
  ampkit-train --config-dir RUN seed=1           another run like an earlier one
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
`ampkit-train --hydra-help` lists Hydra's flags. Ctrl-C saves and stops.
"""


def main(argv: Sequence[str] | None = None) -> int:
    groups = "\n".join(f"  {group:<20}{', '.join(choices(group))}" for group in GROUPS)
    groups += f"\n  {'+experiment':<20}{', '.join(choices('experiment'))}"
    recipes = "\n".join(f"  {name:<20}{entry.purpose}" for name, entry in built_in().items())
    with surviving_the_console():
        return run_command(_train, _HELP.format(recipes=recipes, groups=groups), argv)


def _train(arguments: list[str]) -> None:
    command = read_command(arguments)
    if command.print_if_asked():
        return
    if command.is_sweep:
        if _world_size() > 1:
            raise UsageError("--multirun does not work under torchrun. Launch each job by itself.")
        sweep(command, functools.partial(_job, is_sweep=True))
        return
    settings, parent = command.compose(), None
    if _world_size() > 1 and os.environ["RANK"] != "0":
        _follow(settings.recipe)
        return
    names = [settings.raw(x) for x in ("run", "hydra.run.dir") if settings.names_a_folder(x)]
    is_misplaced = settings.names_a_folder("hydra.sweep.dir") and not names
    if is_misplaced or settings.raw("hydra.sweeper.params"):
        log.warning("This is one run. The settings of its sweep take effect with --multirun.")
    if settings.get("init_from") and (not names or "${" in str(names)):
        # The folder's name depends on settings that the parent may decide.
        settings, parent = _with_inherited_settings(command.loader, settings)
    folder = settings.folder("hydra.run.dir")
    if not (folder and RunDir(folder).checkpoints()):
        is_bare = not (settings.raw("recipe") or settings.raw("init_from"))
        if is_bare and settings.get("debug.faults"):
            settings = command.compose(f"recipe={fault_demo()}")
        _check_new_folder(settings, folder)
    folder = folder or new_run_path(settings.raw("recipe"))
    with temporary_if_empty(folder):
        command.run(settings, folder, functools.partial(_job, command.loader, settings, parent))


def _job(
    loader: Loader,
    settings: Settings,
    parent: "PretrainedSource | None" = None,
    *,
    is_sweep: bool = False,
) -> float:
    """Run one job, and return its best validation metric."""
    run_dir, config = RunDir(full_path(settings.get("run"))), None
    # With hydra.job.chdir, training runs in the job's folder. Paths are still read from where the
    # command was typed.
    workplace, is_demo = Path.cwd(), settings.raw("debug.faults")
    with chdir(loader.cwd), logging_to_hydras_files():
        if not run_dir.checkpoints():
            if settings.get("init_from") and not parent:
                settings, parent = _with_inherited_settings(loader, settings)
            config = _new_config(settings)  # Check the config before importing torch.
        from ampkit.engine.checkpoint import CheckpointManager
        from ampkit.engine.distributed import joined
        from ampkit.engine.faults.remedies import explaining_out_of_memory
        from ampkit.engine.run import train

        with joined(_world_size()) as ranks, run_dir.locked():
            checkpoints = CheckpointManager(run_dir)
            checkpoint = checkpoints.load_newest()
            if checkpoint:
                kind, config = _resumed(settings, checkpoint, run_dir, is_sweep)
            else:
                config = config or _new_config(settings)
                kind = load_recipe(settings.recipe or config.recipe)
            config = replace(config, run=str(run_dir.path))
            with chdir(workplace), explaining_out_of_memory(config):
                given = settings.precedence(is_new=not checkpoint)
                summary = train(kind, config, checkpoints, checkpoint, parent, ranks, given)
        if summary["status"] == "interrupted":
            raise KeyboardInterrupt(f"Stopped by {summary['cause']}")
        first_incident = min(run_dir.incidents.glob("*.pt"), default=None)
        if is_demo and first_incident:
            log.info("\nReplaying the first incident, as ampkit-replay does.")
            recipe = {"recipe": settings.recipe} if settings.recipe else {}
            replay({"incident": str(first_incident), "device": config.device, **recipe})
    best = summary["best"]["value"]
    return math.inf if best is None else best


def _follow(recipe: str | None) -> None:
    """Train as a rank other than 0, which gets its settings and its folder from rank 0."""
    from ampkit.engine.distributed import joined
    from ampkit.engine.run import follow

    with joined(_world_size()) as ranks:
        console.quiet = True  # Errors go to stderr, and are still shown.
        follow(lambda name: load_recipe(recipe or name), ranks)


def _world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def _check_new_folder(settings: Settings, folder: Path | None) -> None:
    if folder and folder.is_file():
        raise UsageError(
            f"run={folder} is a file. To resume, name the run's folder. To start from a "
            "checkpoint, give it as init_from."
        )
    if settings.raw("recipe") or settings.raw("init_from"):
        return
    if folder:
        raise UsageError(
            f"{folder}: has no checkpoints/last.pt to resume from. Check the path, or "
            "start a run there by naming a recipe."
        )
    typed({})  # This raises, and names the recipes.


def _new_config(settings: Settings) -> RunConfig:
    config = typed(settings.values())
    if config.run == config.data.root:
        raise UsageError("run and data.root are one folder. Set run=runs/my-voice.")
    return config


def _resumed(
    settings: Settings, checkpoint: "Checkpoint", run_dir: RunDir, is_sweep: bool
) -> tuple[type["Recipe"], RunConfig]:
    """Return a stored run's recipe, and its config with the changes that the user gave."""
    stored, keys = stored_values(checkpoint, run_dir.last), settings.keys_given()
    kind = recipe_of(stored, settings.recipe or settings.raw("recipe"), run_dir.last)
    if is_sweep:
        check_same_job(stored, typed(settings.values()), keys, run_dir.path)
    settings.underlay(stored)  # An interpolation refers to the run's settings, not to defaults.
    values = settings.values()
    return kind, resumed_config(config_class(stored["recipe"]), stored, values, keys, run_dir.path)


def _with_inherited_settings(
    loader: Loader, settings: Settings
) -> tuple[Settings, "PretrainedSource"]:
    """Open `init_from`, and take its settings wherever the user has given none."""
    source: Values = {}
    for key in ("init_from", "init_unpickle", "data.encoding"):
        assign(source, key, settings.get(key))
    source["init_from"] = build(str, source["init_from"], "init_from")
    parent, groups = open_pretrained(source, settings.recipe)
    for key, value in groups.items():
        if key in settings.groups and settings.raw(key) != value:
            raise UsageError(
                f"{key}={settings.raw(key)}: the voice in init_from has {key}={value}, which "
                "cannot change. Leave it out."
            )
    chosen = [f"{key}={value}" for key, value in groups.items() if key not in settings.groups]
    inherited = loader.compose([*chosen, *settings.overrides])
    inherited.check_keys()
    inherited.continue_from(settings.config, settings.config.hydra)
    inherited.config.run = settings.raw("run")
    inherited.underlay(plain_values(parent.inherited_config()))
    return inherited, parent
