"""A `--multirun` sweep: checking its jobs, giving each a folder, and reporting how they ended.

A launcher may run the jobs in other processes, and a sweeper returns nothing about them. So each
job writes its outcome to a file, which also survives the loss of the launcher's other jobs.
"""

import functools
import itertools
import json
import logging
import math
import os
import re
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ampkit import outputs
from ampkit.cli.config_files import MAIN, explained, unresolved
from ampkit.cli.hydra_app import Command, each_once, options_of
from ampkit.cli.loader import Loader
from ampkit.cli.overrides import for_hydra, key_of, parse
from ampkit.cli.settings import Settings
from ampkit.cli.shell import JobsCrashed, as_mistake
from ampkit.config.schema import escaped
from ampkit.config.sections import RunConfig
from ampkit.engine.registry import typed, typed_recipes
from ampkit.engine.run_dir import new_run_path, temporary_if_empty
from ampkit.errors import TrainingDiverged, UsageError, some_of
from ampkit.report.console import console, showing_messages, surviving_the_console

log = logging.getLogger(__name__)

_OPTUNAS_RESULT = "optimization_results.yaml"
# The files that sweepers write into the sweep's folder, and how each begins.
_SWEEPERS_FILES = {"multirun.yaml": b"hydra:", _OPTUNAS_RESULT: b"name: optuna"}


@dataclass
class Outcome:
    """How one job ended. Until it has ended, this says what is true if its process dies."""

    folder: str
    note: str  # The swept values, unless the folder's name shows them.
    status: str = "killed"  # Or finished, diverged, failed, crashed or stopped.
    value: float = math.inf
    cause: str = "Its process ended early, as it does when memory or a launcher's time runs out."


def sweep(command: Command, train: Callable[[Loader, Settings], float]) -> None:
    """Run `train` for each job, under the user's sweeper and launcher."""
    loader = command.loader
    master = loader.compose([*command.overrides, "hydra.mode=MULTIRUN"], RunMode.MULTIRUN)
    if master.names_a_folder("hydra.run.dir") and not master.names_a_folder("hydra.sweep.dir"):
        log.warning("hydra.run.dir is for a single run. A sweep's folder is hydra.sweep.dir.")
    with explained():
        lines, is_grid = _sweep_lines(master, command.types)
        options = [options_of(loader, line) for line in lines]
        jobs = list(map(list, itertools.product(*options))) if is_grid else each_once(options)
        swept = {key_of(line) for line in lines if parse(line).is_sweep_override()}
        root, configs = _plan(loader, master, jobs, swept, is_grid)
    written = {root / name: start for name, start in _SWEEPERS_FILES.items()}
    outputs.claim(x for x in written if x.is_file() and not x.read_bytes().startswith(written[x]))
    master.set("hydra.sweep.dir", str(root))
    with temporary_if_empty(root), tempfile.TemporaryDirectory("", ".jobs-", root) as records:
        outputs.start_record(Path(records))
        task = _Task(loader, train, swept, Path(records), outputs.may_overwrite())
        lost = _launch(command, master, task)
        if is_grid and isinstance(lost, BrokenExecutor):
            lost = _launch_survivors(command, master, task, len(jobs))
        outcomes = list(_outcomes(task.records).values())
    _print_table(outcomes, root, configs, len(jobs) if is_grid else len(outcomes))
    if not (is_grid or lost or any(math.isfinite(outcome.value) for outcome in outcomes)):
        outputs.adopt(root / _OPTUNAS_RESULT)
        outputs.remove(root / _OPTUNAS_RESULT)  # It names a failure as the best trial.
    _conclude(outcomes, root, lost)


def _launch(command: Command, master: Settings, task: "_Task") -> BaseException | None:
    """Have Hydra run the sweep. Return the error that ended it early, if one did."""
    command.loader.prepared = master.config
    try:
        with explained():
            command.app.multirun(MAIN, task, command.overrides)
    except (Exception, KeyboardInterrupt) as error:
        return error
    return None


def _launch_survivors(
    command: Command, master: Settings, task: "_Task", count: int
) -> BaseException | None:
    """Go on after a job's process has died, for which joblib ends all the others.

    The jobs that were running resume one at a time, to tell the one that dies from its victims.
    """
    ended: set[int] = set()
    while True:
        outcomes = _outcomes(task.records)
        killed = [n for n, x in outcomes.items() if x.status == "killed" and n not in ended]
        ended.update(outcomes)
        for number in killed if len(killed) > 1 else ():
            lost = _launch(command, master, replace(task, numbers={number}))
            if lost and not isinstance(lost, BrokenExecutor):
                return lost
        waiting = set(range(count)) - ended
        lost = _launch(command, master, replace(task, numbers=waiting)) if waiting else None
        if not isinstance(lost, BrokenExecutor) or _outcomes(task.records).keys() == ended:
            return lost


def _sweep_lines(master: Settings, types: dict[str, Any]) -> tuple[list[str], bool]:
    """Return the overrides that the sweeper gets, and whether it runs every combination."""
    sweeper = unresolved(master.config.hydra.sweeper)
    params = master.get("hydra.sweeper.params") or {}
    lines = [for_hydra(f"{key}={x}", sweep=True, types=types) for key, x in params.items()]
    if lines:  # They need no more quotes in a file than on the command line.
        master.config.hydra.sweeper.params = {
            key: escaped(value) for key, _, value in (line.partition("=") for line in lines)
        }
    lines += unresolved(master.config.hydra.overrides.task)
    lines = list({line.partition("=")[0]: line for line in lines}.values())
    is_grid = sweeper["_target_"].endswith(".BasicSweeper")
    for line in lines:
        if is_grid and parse(line).is_interval_sweep():
            raise UsageError(f"{line} needs a sweeper that samples. Add hydra/sweeper=optuna.")
    direction = sweeper.get("direction", "minimize")
    if isinstance(direction, list) and len(direction) == 1:
        direction = direction[0]
    if getattr(direction, "name", direction) != "minimize":
        raise UsageError(
            "hydra.sweeper.direction must be minimize: a job returns its train.monitor, which is "
            "better when lower, and inf if it fails."
        )
    return lines, is_grid


def _plan(
    loader: Loader, master: Settings, jobs: list[list[str]], swept: set[str], is_grid: bool
) -> tuple[Path, list[RunConfig]]:
    """Check every job before the first starts. Return the sweep's folder and the jobs' configs."""
    composed, folders = [], []
    for overrides in jobs:
        settings = loader.compose_job(master.config, overrides)
        settings.check_keys()
        if settings.raw("recipe") is None:
            example = f"recipe={typed_recipes()[0]}"
            raise UsageError(f"A sweep needs a recipe, as in {example}. Its `run` holds the jobs.")
        folders.append(settings.folder("hydra.sweep.dir"))
        composed.append(settings)
        OmegaConf.copy_cache(settings.config, master.config)
    named = [folder for folder in folders if folder]
    recipe = composed[0].raw("recipe")
    root = Path(os.path.commonpath(named)) if named else new_run_path(f"{recipe}-sweep")
    # A folder that is named after the swept values is the job's own, and needs no subfolder.
    are_apart = is_grid and len(set(named)) == len(jobs) > 1
    loader.place_job = functools.partial(_place, root, swept, are_apart)
    configs = []
    taken: dict[str, list[str]] = {}
    for number, (settings, overrides) in enumerate(zip(composed, jobs, strict=True)):
        OmegaConf.copy_cache(master.config, settings.config)
        loader.place_job(settings)
        for key in ("num", "id"):
            settings.set(f"hydra.job.{key}", number)
        folder = str(Path(settings.get("hydra.sweep.dir"), str(settings.get("hydra.sweep.subdir"))))
        varied = _varied(overrides, swept)
        if folder in taken and is_grid:
            raise UsageError(
                f"The jobs {' '.join(taken[folder])} and {' '.join(varied)} would share {folder}. "
                "Put ${hydra.job.num} or every swept key in hydra.sweep.subdir."
            )
        taken[folder] = varied
        for key in ("run", "hydra.runtime.output_dir"):
            settings.set(key, folder)
        configs.append(typed(settings.values()))
        OmegaConf.copy_cache(settings.config, master.config)
    return root, configs


def _place(root: Path, swept: Collection[str], are_apart: bool, settings: Settings) -> None:
    """Tell Hydra a job's folder. By default other swept values get other folders."""
    settings.set("hydra.sweep.dir", str(settings.folder("hydra.sweep.dir") or root))
    if "hydra.sweep.subdir" not in settings.given:
        varied = "_".join(["", *_varied(settings.overrides, swept)])
        label = re.sub(r"[^\w.]+", "-", varied)[:120].rstrip("-.")
        settings.config.hydra.sweep.subdir = "." if are_apart else "${hydra.job.num}" + label


def _varied(overrides: list[str], swept: Collection[str]) -> list[str]:
    return [line.lstrip("+") for line in overrides if key_of(line) in swept]


@dataclass
class _Task:
    """What Hydra calls for each job, in whichever process the launcher has chosen."""

    loader: Loader
    train: Callable[[Loader, Settings], float]
    swept: Collection[str]
    records: Path
    overwrite: bool
    numbers: Collection[int] | None = None  # The jobs to run, if not all.

    def __call__(self, config: DictConfig) -> float:
        """Return the job's best value, or inf."""
        hydra = HydraConfig.get()
        if self.numbers is not None and hydra.job.num not in self.numbers:
            return math.inf
        overrides = [*unresolved(hydra.overrides.hydra), *unresolved(hydra.overrides.task)]
        varied = " ".join(_varied(overrides, self.swept))
        is_named = any(key in Path(hydra.runtime.output_dir).name for key in self.swept)
        outcome = Outcome(os.path.normpath(hydra.runtime.output_dir), "" if is_named else varied)
        is_worker = not logging.getLogger("ampkit").handlers
        with ExitStack() as stack:
            if is_worker:
                stack.enter_context(surviving_the_console())
                stack.enter_context(showing_messages())
                stack.enter_context(outputs.overwriting(self.overwrite))
                console.is_interactive = False  # Several progress bars would garble each other.
            stack.enter_context(_recording(outcome, self.records / f"{hydra.job.num}.json"))
            log.info("\nJob %s: %s", hydra.job.num, varied)
            try:
                self._run(config, overrides, outcome)
            except KeyboardInterrupt as stop:
                outcome.status, outcome.cause = "stopped", str(stop)
                if not is_worker:
                    raise
        with suppress(OSError):
            Path(outcome.folder).rmdir()  # Hydra has made it, even for a job that could not start.
        return outcome.value

    def _run(self, config: DictConfig, overrides: list[str], outcome: Outcome) -> None:
        try:
            settings = self.loader.compose(overrides)
            settings.check_keys()
            settings.continue_from(config, HydraConfig.get())
            settings.set("run", outcome.folder)
            outcome.value = self.train(self.loader, settings)
            outcome.status, outcome.cause = "finished", ""
        except TrainingDiverged as error:
            log.warning("%s", error)
            outcome.status, outcome.cause = "diverged", ""
        except (Exception, SystemExit) as error:
            mistake = as_mistake(error)
            log.warning("%s", f"Error: {mistake}" if mistake else traceback.format_exc())
            outcome.status = "failed" if mistake else "crashed"
            outcome.cause = (mistake or f"{type(error).__name__}: {error}").partition("\n")[0]


@contextmanager
def _recording(outcome: Outcome, path: Path) -> Iterator[None]:
    """Write `outcome` before and after the block, and hold a lock in between."""

    def write() -> None:
        if path.parent.is_dir():  # On a cluster a job may outlive its command, and this folder.
            with outputs.overwriting():
                outputs.write(path, json.dumps(asdict(outcome)))

    with FileLock(path.with_suffix(".lock")):
        write()
        try:
            yield
        finally:
            write()


def _outcomes(records: Path) -> dict[int, Outcome]:
    """Wait for any jobs that still run, as when a launcher has lost one, and read them all."""
    outcomes: dict[int, Outcome] = {}
    while True:
        new = [path for path in records.glob("*.json") if int(path.stem) not in outcomes]
        if not new:
            return dict(sorted(outcomes.items()))
        for path in new:
            with FileLock(path.with_suffix(".lock")):
                outcomes[int(path.stem)] = Outcome(**json.loads(path.read_text()))


def _name(outcome: Outcome, root: Path) -> str:
    folder = Path(outcome.folder)
    return str(folder.relative_to(root) if folder.is_relative_to(root) else folder)


def _print_table(outcomes: list[Outcome], root: Path, configs: list[RunConfig], count: int) -> None:
    if not outcomes:
        return
    monitors = " or ".join(dict.fromkeys(config.train.monitor for config in configs))
    log.info("\nBest %s of each job in %s:", monitors, root)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.value):
        result = f"{outcome.value:.4f}" if outcome.status == "finished" else outcome.status
        cells = filter(None, [_name(outcome, root), outcome.note, outcome.cause])
        log.info("  %10s  %s", result, "  ".join(cells))
    if count > len(outcomes):
        log.info("%d of the %d jobs did not start.", count - len(outcomes), count)


def _conclude(outcomes: list[Outcome], root: Path, lost: BaseException | None) -> None:
    """Raise the error whose exit status is true of the sweep. `lost` is what ended it early."""

    def named(*statuses: str) -> str:
        return some_of([_name(x, root) for x in outcomes if x.status in statuses])

    if isinstance(lost, KeyboardInterrupt):
        raise lost
    if lost and not named("killed"):
        raise lost
    if named("crashed", "killed"):
        raise JobsCrashed(f"{named('crashed', 'killed')} did not finish. The reason is above.")
    if named("stopped"):
        raise KeyboardInterrupt(f"{named('stopped')} stopped early")
    if named("failed"):
        raise UsageError(f"{named('failed')} could not run. The reason is given above.")
    if outcomes and not any(math.isfinite(outcome.value) for outcome in outcomes):
        raise TrainingDiverged("Every job of the sweep diverged.")
