"""Running Hydra: composing configs, and launching one job or a sweep of them."""

import argparse
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ampkit.errors import TrainingDiverged, UsageError

Values = dict[str, Any]

_VERSION = "1.3"


def _corpus_or_demo(corpus: Any, demo: Any, *, _root_: DictConfig) -> Any:
    return demo if _root_.data.root is None else corpus


OmegaConf.register_new_resolver("corpus_or_demo", _corpus_or_demo, replace=True)


def compose(overrides: Sequence[str]) -> Values:
    with _explained(), ExitStack() as stack:
        if not GlobalHydra.instance().is_initialized():  # It is, inside a job.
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
                raise  # A bug would only come again in the sweep's next job.
            failures.append(error)  # Hydra would print its own lines before the message.
            return math.inf

    with (
        _explained(),
        # hydra.main reads its arguments from sys.argv, and swallows exceptions without this flag.
        mock.patch.object(sys, "argv", ["ampkit-train", *arguments]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        # Python 3.14's argparse rejects one of Hydra 1.3's help strings.
        mock.patch.object(argparse.ArgumentParser, "_check_help", create=True),
    ):
        task()
    if failures:
        raise failures[0]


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
