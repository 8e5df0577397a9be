"""Running Hydra: composing a config, and launching one job or a `--multirun` sweep."""

import argparse
import itertools
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ampkit.cli.overrides import Request, for_hydra, key_of
from ampkit.config.schema import Values
from ampkit.engine.registry import typed, typed_recipes
from ampkit.engine.run_dir import new_run_path
from ampkit.errors import TrainingDiverged, UsageError

_VERSION = "1.3"


log = logging.getLogger(__name__)


def _corpus_or_demo(corpus: Any, demo: Any, *, _root_: DictConfig) -> Any:
    return demo if _root_.data.root is None else corpus


OmegaConf.register_new_resolver("corpus_or_demo", _corpus_or_demo, replace=True)


def compose(overrides: Sequence[str]) -> Values:
    with _explained(), ExitStack() as stack:
        # Inside a job, Hydra is already initialised.
        if not GlobalHydra.instance().is_initialized():
            stack.enter_context(
                hydra.initialize_config_module("ampkit.conf", version_base=_VERSION)
            )
        return _plain(hydra.compose("config", list(overrides)))


def expand(overrides: Sequence[str]) -> Iterator[list[str]]:
    """Yield the overrides of each job in a sweep, leaving out continuous intervals."""
    with _explained():
        parsed = OverridesParser.create().parse_overrides(list(overrides))
    options = [
        [f"{one.get_key_element()}={value}" for value in one.sweep_string_iterator()]
        if one.is_sweep_override()
        else [text]
        for text, one in zip(overrides, parsed, strict=True)
        if not one.is_interval_sweep()
    ]
    return map(list, itertools.product(*options))


def launch(job: Callable[[Values, list[str], int | None], float], arguments: Sequence[str]) -> None:
    """Call `job` with each job's config, its overrides and, in a sweep, its number."""

    failures = []

    @hydra.main("pkg://ampkit.conf", "config", version_base=_VERSION)
    def task(config: DictConfig) -> float:
        context = HydraConfig.get()
        number = OmegaConf.select(context, "job.num")  # type: ignore[arg-type]
        try:
            return job(_plain(config), list(context.overrides.task), number)
        except Exception as error:
            if number is not None and not isinstance(error, UsageError | TrainingDiverged):
                raise  # Stop the sweep on a bug, which the next job would only hit again.
            # Raise the error later, outside Hydra, which would print its own lines before the
            # message.
            failures.append(error)
            return math.inf

    with _explained(), _as_hydras_program(arguments):
        task()
    if failures:
        raise failures[0]


@contextmanager
def _as_hydras_program(arguments: Sequence[str]) -> Iterator[None]:
    """hydra.main reads its arguments from sys.argv, and hides exceptions unless told not to."""
    with ExitStack() as undo:
        undo.callback(setattr, sys, "argv", sys.argv)
        sys.argv = ["ampkit-train", *arguments]
        if "HYDRA_FULL_ERROR" not in os.environ:
            undo.callback(os.environ.pop, "HYDRA_FULL_ERROR")
        os.environ["HYDRA_FULL_ERROR"] = "1"
        # Disable Python 3.14's argparse help check, which rejects one of Hydra 1.3's help strings.
        parser, check = argparse.ArgumentParser, "_check_help"
        if hasattr(parser, check):
            undo.callback(setattr, parser, check, getattr(parser, check))
            setattr(parser, check, lambda *_: None)
        yield


def _plain(config: DictConfig) -> Values:
    values: Any = OmegaConf.to_container(config, resolve=True)
    return values


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OverrideParseException as error:
        override = error.override.lstrip("+")
        raise UsageError(f"{override}: this value cannot be read. See --help.") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(str(error).strip().splitlines()[0]) from error


def sweep(request: Request, train: Callable[[Values, list[str]], float]) -> None:
    overrides = request.in_full
    if "recipe" not in map(key_of, overrides):
        example = f"recipe={typed_recipes()[0]}"
        raise UsageError(f"A sweep needs a recipe, as in {example}. Its `run` holds the jobs.")
    for one in expand(overrides):  # Check every job's config before the first job starts.
        config = typed(request.complete(compose(one)))
    root = Path(config.run) if config.run else new_run_path(f"{config.recipe}-sweep")
    fixed = {key_of(text) for text in overrides if list(expand([text])) == [[text]]}
    results: dict[str, float] = {}
    mistaken: list[str] = []

    def job(values: Values, own: list[str], number: int | None) -> float:
        # Name the job's folder after the swept values, so that other values get new folders.
        varied = [text.lstrip("+") for text in own if key_of(text) not in fixed]
        name = re.sub(r"[^\w.]+", "-", "_".join([str(number), *varied]))[:120].strip("-.")
        log.info("\nJob %s: %s", number, " ".join(varied))
        results[name] = math.inf
        try:
            results[name] = train(values | {"run": str(root / name)}, own)
        except TrainingDiverged as error:
            log.warning("%s", error)
        except UsageError as error:
            log.warning("Error: %s", error)
            mistaken.append(name)
        return results[name]

    where = for_hydra(f"run={root}", sweep=False).replace("++run", "hydra.sweep.dir", 1)
    launch(job, ["--multirun", *overrides, where])
    log.info("\nBest %s of each job in %s:", config.train.monitor, root)
    for name, value in sorted(results.items(), key=lambda result: result[1]):
        failure = "failed" if name in mistaken else "diverged"
        log.info("  %10s  %s", f"{value:.4f}" if math.isfinite(value) else failure, name)
    if mistaken:
        raise UsageError(f"{', '.join(mistaken)} could not run. The reason is given above.")
    if results and not any(map(math.isfinite, results.values())):
        raise TrainingDiverged("Every job of the sweep diverged.")
