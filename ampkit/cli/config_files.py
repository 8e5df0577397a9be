"""Finding the config files of a command with Hydra, and telling the user's from ampkit's."""

import copy
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from ampkit import limits
from ampkit.cli.overrides import GROUPS
from ampkit.config.schema import Values, assign, discard, flatten, lookup
from ampkit.engine.registry import is_file_recipe
from ampkit.errors import BadFile, UsageError, suggest
from ampkit.flags import Replacement
from ampkit.io import decode, read_bytes

MAIN = "config"
# The names in Hydra's ConfigStore of the two parts that stand in for a user's primary config.
_PRIMARY, _HYDRA_SETTINGS = "primary_config", "ampkit_hydra_settings"
_PACKAGE_LINE = re.compile(r"(?:\s*#\s*@.*\n)*?\s*#\s*@package[ \t]+(\S+)")
_INTERNAL_GROUPS = ("recipe_size", "tuned")
_OF_SHIPPED_FILES = ("hydra.", "hydra/", *(f"{group}=" for group in GROUPS))


@dataclass
class ConfigFile:
    """A file of the user's, or an experiment, with its values where its package puts them."""

    path: Path
    values: Values
    groups: list[str]  # The groups for which its defaults list chooses an option.
    option_of: str  # The group of which it is an option itself, if any.


@dataclass
class Loaded:
    """What Hydra has composed, and what went into it."""

    config: DictConfig
    options: dict[str, Any]  # The options that are ampkit's own, by group.
    files: list[ConfigFile]  # In the order of their merging.
    recipe: str | None = None  # A file.py:Class that a defaults list names.


@contextmanager
def explained() -> Iterator[None]:
    """Turn the errors of Hydra, OmegaConf and YAML into short messages."""
    try:
        with Replacement(_source_classes()["file"], "load_config", _load_file)():
            yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        path, line = (Path(mark.name), mark.line + 1) if mark else (Path(), None)
        raise BadFile(path, f"is not YAML: {error.problem}", "Correct it", line) from error
    except GrammarParseError as error:
        raise UsageError(
            f"{error.full_key}: has a broken interpolation ({str(error).splitlines()[0]}). Correct "
            "it, or write \\${ if the text itself has ${."
        ) from error
    except (HydraException, OmegaConfBaseException) as error:
        text = str(error) or str(error.__cause__)
        if isinstance(error.__cause__, OmegaConfBaseException) and str(error):
            text += f": {error.__cause__}"
        for detail in ("Config search path:", "    full_key:"):
            text = text.partition(detail)[0]
        raise UsageError(" ".join(text.split())) from error


def _load_file(source: ConfigSource, config_path: str) -> ConfigResult:
    """Load a config file as Hydra does, but also with a BOM or in UTF-16, as Windows saves them."""
    path = _path(source, config_path).resolve()
    if not path.is_file():
        raise ConfigLoadError(f"Config not found : {path}")
    try:
        text = decode(read_bytes(path, limits.TEXT_BYTES), path, None, code_pages=["utf-8"])
    except BadFile as error:
        # A config file has too little text for its code page to be detected.
        raise BadFile(path, "is not in UTF-8 or UTF-16", "Save it as UTF-8") from error
    stream = io.StringIO(text)
    stream.name = str(path)  # YAML's errors give this name.
    package = _PACKAGE_LINE.match(text)
    header = {"package": package[1] if package else None}
    return ConfigResult(source.provider, f"file://{source.path}", OmegaConf.load(stream), header)


def _source_classes() -> dict[str, Any]:
    found: list[Any] = Plugins.instance().discover(ConfigSource)
    return {kind.scheme(): kind for kind in found}


def unresolved(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=False)


class ConfigFiles:
    """Hydra's search path, with the user's folders ahead of ampkit's conf/.

    The user's come first, so that a file of theirs is never hidden by one of the same name.
    Results are kept: Hydra is slow, and a file that is edited must not change a sweep's later jobs.
    """

    def __init__(self, shipped: ConfigLoader, folders: Sequence[str], name: str) -> None:
        path = copy.deepcopy(shipped.get_search_path())
        for folder in folders:
            path.prepend("command-line", folder, SearchPathQuery(provider="main"))
        loader_class: Any = type(shipped)
        self.loader: ConfigLoader = loader_class(path) if folders else shipped
        self.name = name
        self.has_user_folders = bool(folders) or name != MAIN
        self._primary = self._make_primary() if self.has_user_folders else MAIN
        self._options: dict[tuple[str, ...], list[str]] = {}
        self._loaded: dict[tuple[str, ...], Loaded] = {}

    def options(self, group: str, search_path: Sequence[str] = ()) -> list[str]:
        """Name a group's options. There are none if it is no group."""
        key = (group, *search_path)
        if key not in self._options:
            kind, lines = ObjectType.CONFIG, list(search_path)
            names = self.loader.get_group_options(group, kind, self._primary, lines)
            self._options[key] = [name for name in names if (group, name) != ("recipe", "own")]
        return [] if group in _INTERNAL_GROUPS else self._options[key]

    def groups(self, parent: str) -> list[str]:
        names = self.loader.get_group_options(parent, ObjectType.GROUP)
        return [name for name in names if name not in _INTERNAL_GROUPS]

    def defaults_list(self, lines: Sequence[str], mode: RunMode) -> Any:
        return self.loader.compute_defaults_list(self._primary, list(lines), mode)

    def is_listed(self, group: str, lines: Sequence[str]) -> bool:
        """Tell whether a file's defaults list has a group that is not one of ampkit's."""
        if self._primary == MAIN and not lines:
            return False
        return group in unresolved(self.load(lines, RunMode.MULTIRUN).config.hydra.runtime.choices)

    def load(self, lines: Sequence[str], mode: RunMode) -> Loaded:
        """Have Hydra compose a config from `lines`, which choose options or set its own keys."""
        key = tuple(lines)
        if key not in self._loaded:
            try:
                self._loaded[key] = self._load(list(lines), RunMode.RUN)
            except HydraException:
                if mode is RunMode.RUN:
                    raise
                return self._load(list(lines), mode)  # Only a sweep may leave a group unchosen.
        return copy.deepcopy(self._loaded[key])

    def _load(self, lines: list[str], mode: RunMode) -> Loaded:
        try:
            config = self.loader.load_configuration(self._primary, lines, mode)
        except MissingConfigException as error:
            group, _, option = str(error.missing_cfg_file).partition("/")
            if group != "recipe" or not is_file_recipe(option):
                raise
            # A defaults list names file.py:Class, which Hydra has taken for a YAML file.
            return replace(self._load([*lines, "recipe=own"], mode), recipe=option)
        is_plain = all(x.startswith(_OF_SHIPPED_FILES) and "searchpath" not in x for x in lines)
        if is_plain and not self.has_user_folders:
            return Loaded(config, {x: config.hydra.runtime.choices[x] for x in GROUPS}, [])
        classes = _source_classes()
        sources = [
            classes[x.schema](x.provider, f"{x.schema}://{x.path}")
            for x in config.hydra.runtime.config_sources
        ]
        loaded = Loaded(config, {}, [])
        for default in self.defaults_list(lines, mode).defaults:
            name = self.name if default.config_path == _PRIMARY else default.config_path
            group, _, option = name.rpartition("/")
            if name == _HYDRA_SETTINGS or name.startswith("hydra/"):
                continue
            source = _holder(sources, name)
            assert source is not None
            is_moved = "@" in (default.override_key or "")
            if _is_shipped(source, name) and group != "experiment" and not is_moved:
                loaded.options[group] = option
            else:
                loaded.files.append(_config_file(source, name, default.package))
        return loaded

    def _make_primary(self) -> str:
        """Return the name to give Hydra as that of the primary config.

        A user's file that does not include ampkit's config is wrapped, so that it has its groups.
        """
        sources = self.loader.get_sources()
        source = _holder(sources, self.name)
        if source is None:
            hint = suggest(self.name, self.loader.get_group_options(""))
            raise UsageError(
                f"There is no {self.name}.yaml. Give its folder as --config-dir. {hint}"
            )
        if _is_shipped(source, self.name) and self.name == MAIN:
            return MAIN
        own = _read(source, self.name)
        if "defaults" in own and _is_shipped(_holder(sources, MAIN), MAIN):
            with suppress(HydraException), warnings.catch_warnings(action="ignore"):
                found = self.loader.compute_defaults_list(self.name, [], RunMode.MULTIRUN).defaults
                if MAIN in [default.config_path for default in found]:
                    return self.name
        base = _read(next(x for x in sources if x.provider == "main"), MAIN)
        store = ConfigStore.instance()
        store.store(_HYDRA_SETTINGS, {"hydra": base["hydra"]}, provider="main")
        defaults = _joined_defaults(base["defaults"], own.get("defaults", []), self.name)
        store.store(_PRIMARY, {"defaults": defaults, "hydra": own.get("hydra") or {}})
        return _PRIMARY


def _config_file(source: ConfigSource, name: str, package: str | None) -> ConfigFile:
    values = _read(source, name)
    entries = values.pop("defaults", [])
    if _INTERNAL_GROUPS[0] in map(_group_of, entries):
        # This is an edited copy of ampkit's config.yaml. Only the edits are the user's choice.
        original = yaml.safe_load(_original(MAIN).read_bytes())
        entries = [entry for entry in entries if entry not in original["defaults"]]
        for key, value in flatten(original):
            if lookup(values, key) == value:
                discard(values, key)
    groups = list(map(_group_of, entries))
    packaged: Values = {}
    if package:
        assign(packaged, package, values)
    return ConfigFile(_path(source, name), packaged or values, groups, name.rpartition("/")[0])


def _joined_defaults(base: list[Any], own: list[Any], name: str) -> list[Any]:
    """Return ampkit's defaults list with the user's choices in it, and then their other entries."""
    entries = {}
    for entry in [x for x in base if x != "_self_"] + own:
        # A config.yaml of the user's that includes `config` means ampkit's, and not itself.
        if _group_of(entry) != name:
            is_override = isinstance(entry, dict) and next(iter(entry), "").startswith("override ")
            entries[is_override, _group_of(entry)] = entry
    chosen = [entry for (is_override, _), entry in entries.items() if not is_override]
    overridden = [entry for (is_override, _), entry in entries.items() if is_override]
    # A file with no defaults list, such as a run's config.yaml, lies beneath the groups' options.
    if "_self_" not in chosen:
        chosen.insert(len(chosen) if own else 0, "_self_")
    return [_HYDRA_SETTINGS, *chosen, *overridden]


def _group_of(entry: Any) -> str:
    """Return the group or the config that an entry of a defaults list names."""
    name = next(iter(entry), "") if isinstance(entry, dict) else entry
    return str(name).rpartition(" ")[2].lstrip("/")


def _holder(sources: Sequence[ConfigSource], name: str) -> ConfigSource | None:
    return next((source for source in sources if source.is_config(name)), None)


def _path(source: ConfigSource, name: str) -> Path:
    return Path(source.path, name.removesuffix(".yaml") + ".yaml")


def _original(name: str) -> Traversable:
    return resources.files("ampkit.conf").joinpath(f"{name}.yaml")


def _is_shipped(source: ConfigSource | None, name: str) -> bool:
    """Tell whether a file is ampkit's, or an unchanged copy of it."""
    if source is None or source.scheme() != "file":
        return source is not None and source.provider == "main"
    original = _original(name)
    return original.is_file() and original.read_bytes() == _path(source, name).read_bytes()


def _read(source: ConfigSource, name: str) -> Values:
    values = unresolved(source.load_config(name).config)
    if not isinstance(values, dict):
        raise BadFile(_path(source, name), "holds a list", "Write it as lines of key: value")
    if not isinstance(values.get("defaults", []), list):
        raise BadFile(_path(source, name), "its defaults are no list", "Begin each with a dash")
    return values
