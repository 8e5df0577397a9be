"""A command line as a Hydra application: its flags, what they print, and running one job."""

import argparse
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ampkit.cli.config_files import MAIN, explained
from ampkit.cli.loader import Loader, recipe_settings
from ampkit.cli.overrides import GROUPS, for_hydra, key_of, key_types, parse, split_argument
from ampkit.cli.settings import Settings
from ampkit.config.schema import Values, choices
from ampkit.engine.registry import is_file_recipe
from ampkit.errors import UsageError
from ampkit.io import full_path

_PROGRAM = "ampkit-train"
_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class _Parser(argparse.ArgumentParser):
    """Hydra's flags. Unlike Hydra's own parser, it takes them among the overrides."""

    def __init__(self) -> None:
        super().__init__(_PROGRAM, add_help=False)
        add = self.add_argument
        add("overrides", nargs="*", help="key=value, +key=value to add one, or ~key to remove one")
        add("--config-dir", "-cd", action="append", default=[], help="A folder of config files")
        add("--config-path", "-cp", action="append", dest="config_dir", help="The same")
        add("--config-name", "-cn", default=MAIN, help="The config to start from")
        add("--resolve", action="store_true", help="With --cfg, resolve interpolations")
        add("--package", "-p", help="With --cfg, the section to print")
        add("--version", action="store_true", help="Print Hydra's version")
        add("--hydra-help", action="store_true", help="Print this help")
        add("--run", "-r", action="store_true", help="Run one job, which is the default")
        add("--multirun", "-m", action="store_true", help="Run a sweep")
        add("--cfg", "-c", choices=("job", "hydra", "all"), help="Print the config [job|hydra|all]")
        about = f"Print what Hydra found [{'|'.join(_INFO)}]"
        add("--info", "-i", nargs="?", const="all", choices=_INFO, help=about)
        install = f'eval "$({_PROGRAM} -sc install=bash)" sets up tab completion; or zsh or fish'
        add("--shell-completion", "-sc", action="store_true", help=install)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See --hydra-help.")

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        known = [*key_types(), *GROUPS]
        for argument in arguments:
            if argument.startswith("--run="):
                split_argument(argument, known)
        # Without this, --info would take the override after it for its value.
        words = [
            f"{word}=all" if word in ("-i", "--info") and "=" in following else word
            for word, following in itertools.pairwise([*arguments, ""])
        ]
        flags, unknown = self.parse_known_intermixed_args(words)
        for argument in unknown:
            if key_of(argument).lstrip("-").replace("-", "_") in known or argument[0] != "-":
                split_argument(argument, known)
            raise UsageError(f"{key_of(argument)} is not a flag. See --help and --hydra-help.")
        return flags


@dataclass
class Command:
    """A command line, read: Hydra's flags, and overrides in Hydra's grammar."""

    app: Any  # Hydra's application object, which has no public type.
    loader: Loader
    flags: argparse.Namespace
    overrides: list[str]
    types: dict[str, Any]
    is_sweep: bool

    def compose(self, *more: str) -> Settings:
        """Compose the config of a single job, and check its keys."""
        settings = self.loader.compose([*self.overrides, *more])
        settings.check_keys()
        return settings

    def run(self, settings: Settings, folder: Path, job: Callable[[], float]) -> None:
        """Have Hydra call `job`, with `folder` as its output folder."""
        failures = []

        def task(_: DictConfig) -> float | None:
            try:
                return job()
            except Exception as error:
                # Raise it later, outside Hydra, which would print its own line before the message.
                failures.append(error)
                return None

        for key in ("run", "hydra.run.dir", "hydra.runtime.output_dir"):
            settings.set(key, str(folder))
        self.loader.prepared = settings.config
        with explained():
            self.app.run(MAIN, task, self.overrides)
        if failures:
            raise failures[0]

    def print_if_asked(self) -> bool:
        """Answer a flag that prints something in place of training. Tell whether there was one."""
        flags = self.flags
        with explained():
            if flags.version:
                print(f"Hydra {hydra.__version__}")
            elif flags.hydra_help:
                self.app.hydra_help(MAIN, _Parser(), argparse.Namespace(overrides=self.overrides))
            elif flags.shell_completion:
                _complete(flags.overrides)
            elif flags.info:
                self.app.show_info(flags.info, config_name=MAIN, overrides=self.overrides)
            elif flags.cfg:
                settings = self.compose()
                if flags.package and OmegaConf.select(settings.config, flags.package) is None:
                    raise UsageError(f"--package {flags.package}: the config has no such section.")
                self.loader.prepared = settings.config
                self.app.show_cfg(MAIN, self.overrides, flags.cfg, flags.package, flags.resolve)
            else:
                return False
        return True


def read_command(arguments: Sequence[str]) -> Command:
    flags = _Parser().read(arguments)
    if (flags.resolve or flags.package) and not flags.cfg:
        raise UsageError("--resolve and --package go with --cfg, as in --cfg job --resolve.")
    if sum(map(bool, (flags.run, flags.multirun, flags.cfg, flags.info))) > 1:
        raise UsageError("Give only one of --run, --multirun, --cfg and --info.")
    app, loader = _application(*_config_place(flags))
    if flags.shell_completion:
        return Command(app, loader, flags, [], {}, is_sweep=False)
    with explained():
        types, is_sweep = _look_ahead(loader, flags.overrides)
    is_sweep = flags.multirun or is_sweep
    overrides = [for_hydra(x, sweep=is_sweep, types=types) for x in flags.overrides]
    return Command(app, loader, flags, overrides, types, is_sweep)


def compose(overrides: Sequence[str]) -> Values:
    """Return the settings that overrides in Hydra's grammar give."""
    return _application([], MAIN)[1].compose(overrides).values()


@contextmanager
def logging_to_hydras_files() -> Iterator[None]:
    """Copy ampkit's messages to the log files that `hydra/job_logging` has opened, if any."""
    logger = logging.getLogger("ampkit")
    with ExitStack() as undo:
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.FileHandler):
                logger.addHandler(handler)
                undo.callback(logger.removeHandler, handler)
        yield


def _application(folders: Sequence[str], name: str) -> tuple[Any, Loader]:
    with hydra.initialize_config_module("ampkit.conf", job_name="train", version_base="1.3"):
        app: Any = GlobalHydra.instance().hydra
    app.config_loader = Loader(app.config_loader, folders, name)
    return app, app.config_loader


def _config_place(flags: argparse.Namespace) -> tuple[list[str], str]:
    """Return the user's config folders as Hydra's search path has them, and the config's name."""
    texts, name = list(flags.config_dir), flags.config_name
    if name.endswith(".yml"):
        raise UsageError(f"{name}: Hydra reads only files that end in .yaml. Rename it.")
    name = name.removesuffix(".yaml")
    file = full_path(f"{name}.yaml")
    is_inside = not Path(name).is_absolute() and any(
        (full_path(text) / f"{name}.yaml").is_file() for text in texts
    )
    if flags.config_name != MAIN and file.is_file() and not is_inside:
        texts, name = [str(file.parent), *texts], file.stem
    folders = []
    for text in texts:
        path = full_path(text.removeprefix("file://"))
        if not (text.startswith("pkg://") or path.is_dir()):
            remedy = "Give a file as --config-name" if path.is_file() else "Check the path"
            raise UsageError(f"{path}: is not a folder of config files. {remedy}.")
        folders.append(text if text.startswith("pkg://") else f"file://{path}")
    return folders, name


def _look_ahead(loader: Loader, arguments: Sequence[str]) -> tuple[dict[str, Any], bool]:
    """Find the keys' types, and whether a file asks for a sweep. Quoting depends on both."""
    of_hydra = [x for x in arguments if key_of(x).startswith("hydra.")]
    of_hydra = [for_hydra(x, sweep=True) for x in of_hydra]
    groups = [x for x in arguments if loader.is_group(key_of(x).lstrip("~"), of_hydra)]
    groups = [for_hydra(x, sweep=True) for x in groups if "=" in x or x.startswith("~")]
    helpers = [x for x in arguments if x[:1] == "+" and not loader.is_group(key_of(x), of_hydra)]
    helpers = [for_hydra(x, sweep=True) for x in helpers]
    options = [options_of(loader, line) for line in groups]
    types, is_sweep = key_types(), False
    is_plain = not (loader.has_user_folders or of_hydra or "${" in "".join(groups))
    if is_plain and all(key_of(line) in GROUPS for line in groups):
        lines = (x for x in itertools.chain(*options) if key_of(x) == "recipe")
        for recipe in (str(parse(line).value()) for line in lines):
            if is_file_recipe(recipe) or recipe in choices("recipe"):
                types |= recipe_settings(recipe)[1]
        return types, False
    for choice in each_once(options):
        settings = loader.compose([*choice, *helpers, *of_hydra], RunMode.MULTIRUN)
        types |= settings.types
        is_sweep = is_sweep or settings.config.hydra.mode is RunMode.MULTIRUN
    return types, is_sweep


def options_of(loader: Loader, line: str) -> list[str]:
    """Return an override for each value that `line` sweeps over. An interval gives two."""
    override: Any = parse(line)
    if not override.is_sweep_override():
        return [line]
    if override.is_interval_sweep():
        start, end = override.value().start, override.value().end
        is_whole = isinstance(start, int) and isinstance(end, int)
        values = [start, end] if is_whole else [start + x * (end - start) for x in (0.317, 0.683)]
    else:
        override.config_loader = loader
        values = list(override.sweep_string_iterator())
    if not values:
        raise UsageError(f"{line} gives no values. glob() matches the options of a group.")
    return [f"{override.get_key_element()}={value}" for value in values]


def each_once(options: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return the fewest combinations of one option from each list, in which every option occurs."""
    count = max(map(len, options), default=1)
    return [[each[n % len(each)] for each in options] for n in range(count)]


def _complete(words: Sequence[str]) -> None:
    """Install, remove or answer tab completion, with Hydra's plugin for the shell."""
    forms = [f"{x}={y}" for x in ("install", "uninstall", "query") for y in ("bash", "zsh", "fish")]
    if len(words) != 1 or words[0] not in forms:
        raise UsageError("-sc takes install=SHELL or uninstall=SHELL, for bash, zsh or fish.")
    with ExitStack() as undo:
        undo.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [_PROGRAM]  # Hydra takes the command's name from here.
        if not words[0].startswith("query="):
            _application([], MAIN)[0].shell_completion(MAIN, list(words))
            return
        # Disable Python 3.14's argparse help check, which rejects one of Hydra 1.3's help strings.
        parser, check = argparse.ArgumentParser, "_check_help"
        if hasattr(parser, check):
            undo.callback(setattr, parser, check, getattr(parser, check))
            setattr(parser, check, lambda *_: None)
        line = os.environ.get("COMP_LINE", "")
        undo.callback(os.environ.__setitem__, "COMP_LINE", line)
        # A line that is still being typed may hold any mistake. It then has no completions.
        with suppress(UsageError), explained():
            _answer(line, words[0])


def _answer(line: str, query: str) -> None:
    before, _, word = line.rpartition(" ")
    if word.startswith("-"):
        return
    flags = _Parser().read(before.split()[1:])
    app, loader = _application(*_config_place(flags))
    # Only the groups decide which keys there are.
    groups = [x for x in flags.overrides if "=" in x and loader.is_group(key_of(x))]
    groups = [options_of(loader, for_hydra(x, sweep=True))[0] for x in groups]
    settings = loader.compose(groups, RunMode.MULTIRUN)
    if settings.raw("recipe") is None:  # The line may be a resume of any recipe.
        for key in settings.types.keys() - set(GROUPS):
            if settings.raw(key) is None:
                settings.set(key, None)
    loader.prepared = settings.config
    os.environ["COMP_LINE"] = f"{_PROGRAM} {word}"
    app.shell_completion(MAIN, [query])
