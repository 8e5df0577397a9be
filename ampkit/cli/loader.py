"""Composing a config in layers: conf/, the recipe's `defaults`, the user's files, then overrides.

Hydra chooses the files and parses the overrides. The layers are kept apart here, because a resume
takes only what the user gave, and because a recipe's class has to be read between two of them.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import chdir
from dataclasses import fields
from pathlib import Path
from typing import Any, get_origin

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from ampkit.cli.config_files import MAIN, ConfigFile, ConfigFiles, explained, unresolved
from ampkit.cli.overrides import GROUPS, key_types, parse
from ampkit.cli.settings import Settings, references, task_values
from ampkit.config.defaults import GROUP_NAMES, read_defaults, shared_key, types_of
from ampkit.config.schema import Values, assign, choices, discard, escaped, flatten, lookup
from ampkit.config.sections import OWN, RunConfig
from ampkit.engine.registry import is_file_recipe, load_recipe, stored_name, typed_recipes
from ampkit.engine.run_dir import RunDir
from ampkit.errors import UsageError, suggest

_ABSENT = object()
_shipped_values: dict[tuple[str, ...], Values] = {}  # A cache, by the groups' options.


def _corpus_or_demo(corpus: Any, demo: Any, *, _root_: DictConfig) -> Any:
    return demo if _root_.data.root is None else corpus


OmegaConf.register_new_resolver("corpus_or_demo", _corpus_or_demo, replace=True)


def recipe_settings(recipe: str | None) -> tuple[Values, dict[str, Any]]:
    """Return the defaults of a recipe's class, and the type of every key that it may be given."""
    if recipe is None or recipe in typed_recipes():
        return {}, key_types()
    defaults = read_defaults(load_recipe(recipe).defaults)
    return defaults, types_of(defaults)


class Loader(ConfigLoader):
    """The loader that Hydra's commands, sweepers and launchers get their configs from."""

    def __init__(self, shipped: ConfigLoader, folders: Sequence[str], name: str) -> None:
        with explained():
            self._shipped, self._files = shipped, ConfigFiles(shipped, folders, name)
        self.has_user_folders = self._files.has_user_folders
        self.cwd = Path.cwd()
        # What `load_configuration` returns next, for a config that is composed already.
        self.prepared: DictConfig | None = None
        # Called with each job of a sweep before it is launched.
        self.place_job: Callable[[Settings], None] | None = None

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> Settings:
        """Compose a config. In MULTIRUN mode, the overrides that sweep are left out."""
        with explained(), chdir(self.cwd):
            parsed = list(map(parse, overrides))
            single = [x for x in parsed if x.is_hydra_override() or not x.is_sweep_override()]
            if mode is RunMode.RUN and len(single) < len(parsed):
                line = next(x.input_line for x in parsed if x not in single)
                raise UsageError(f"{line} gives several values. To try each, add --multirun.")
            settings = self._compose(single, mode)
            settings.overrides = list(overrides)
            _describe_overrides(settings.config, parsed)
            settings.config.hydra.job.config_name = self._files.name
        return settings

    def is_group(self, key: str, hydra_overrides: Sequence[str] = ()) -> bool:
        if key in GROUPS or key.startswith("hydra/"):
            return True
        name = key.partition("@")[0]
        # A setting stays one, even if the config folder has a subfolder of its name.
        if not name or "." in name or (name in key_types() and name not in GROUPS):
            return False
        return bool(self._files.options(name, _search_path(hydra_overrides)))

    def _compose(self, parsed: list[Override], mode: RunMode) -> Settings:
        of_hydra = [str(x.input_line) for x in parsed if x.is_hydra_override()]
        choosing = [
            x
            for x in parsed
            if not isinstance(x.value(), dict) and self.is_group(x.key_or_group, of_hydra)
        ]
        setting = [x for x in parsed if x not in choosing]
        lines, named = self._choices(choosing, _search_path(of_hydra))
        lines += [str(x.input_line) for x in setting if x.is_hydra_override()]
        loaded = self._files.load(lines, mode)
        config, options, files = loaded.config, loaded.options, loaded.files
        if loaded.recipe:
            named.setdefault("recipe", loaded.recipe)
        typed = {x.key_or_group for x in choosing if x.package is None} & set(GROUPS)
        chosen = typed.union(*(file.groups for file in files)) & set(GROUPS)
        referred_to = references(
            [
                *(value for file in files for _, value in flatten(file.values)),
                *(x.value() for x in parsed),
            ]
        )
        for group in GROUPS:
            option = _settle(group, files, named.get(group), group in typed, options.get(group))
            if option:
                chosen.add(group)
                options[group] = self._checked(group, option, config, setting)

        recipe = options.get("recipe")
        defaults, types = recipe_settings(_named_recipe(recipe))
        if recipe and is_file_recipe(recipe):
            options["recipe"] = "own"
        if not files and all(config.hydra.runtime.choices[x] == options.get(x) for x in GROUPS):
            values = task_values(config)
        else:
            values = self._shipped_values(options)
        if recipe:
            values["recipe"] = stored_name(recipe)
        for key, value in defaults.items():
            assign(values, key, escaped(value))
        given = _apply_files(values, files)
        added = _apply_overrides(values, setting, given, types)

        with open_dict(config):
            for name in config.keys() - {"hydra"}:
                del config[name]
            config.merge_with(values)
        own = None if recipe in typed_recipes() else recipe
        return Settings(config, [], given, chosen, added, referred_to, types, own, defaults)

    def _choices(
        self, choosing: list[Override], search_path: list[str]
    ) -> tuple[list[str], dict[str, str]]:
        """Return the overrides of groups as Hydra needs them, and those that name no option."""
        lines, named, doubtful = [], {}, []
        for override in choosing:
            group, value = override.key_or_group, override.value()
            key, line = override.get_key_element().lstrip("+"), str(override.input_line)
            if override.is_delete() and group in GROUPS:
                raise UsageError(f"{line}: a run needs one. Choose another, as {group}=NAME.")
            if key in GROUPS and ("${" in str(value) or is_file_recipe(str(value))):
                named[group] = str(value)
                lines += ["recipe=own"] if group == "recipe" else []
                continue
            if not (override.is_delete() or override.is_sweep_override()):
                for option in value if isinstance(value, list) else [value]:
                    self._check_option(group, str(option), search_path)
            if key in GROUPS:
                lines.append(line.lstrip("+"))
            elif override.is_delete() or override.is_hydra_override():
                lines.append(line)
            else:
                doubtful.append((key, line))
        # Hydra wants a + exactly when a group is not in the defaults list. Either way is taken.
        # Those with a + and experiments go first, since they may list the others.
        doubtful.sort(key=lambda pair: not pair[1].startswith(("+", "experiment=")))
        for key, line in doubtful:
            earlier = [x for x in lines if x.startswith("+")] + search_path
            is_listed = self._files.is_listed(key, earlier)
            lines.append(line.lstrip("+") if is_listed else f"+{line.lstrip('+')}")
        return lines, named

    def _check_option(self, group: str, option: str, search_path: list[str]) -> None:
        if group in GROUPS and option in choices(group):
            return
        names = self._files.options(group, search_path)
        folder, _, name = option.removesuffix(".yaml").rpartition("/")
        if name not in (self._files.options(f"{group}/{folder}", search_path) if folder else names):
            hint = suggest(option, names)
            if group in ("hydra/launcher", "hydra/sweeper"):
                hint += " Any other is a plugin, such as hydra-joblib-launcher, to be installed."
            elif group == "experiment" and not self.has_user_folders:
                hint += " For your own, give its config folder as --config-dir."
            raise UsageError(f"{group}={option} is not a choice. {hint}")

    def _checked(self, group: str, option: str, config: DictConfig, setting: list[Override]) -> str:
        """Resolve and check a group's option that was written as a value."""
        if "${" in option:
            scratch = Settings(copy.deepcopy(config), [], {}, set(), set(), set(), {}, None, {})
            for key, value in [*((x.key_or_group, x.value()) for x in setting), (group, option)]:
                if not key.startswith("hydra."):
                    OmegaConf.update(scratch.config, key, value, merge=False, force_add=True)
            option = str(scratch.get(group))
        if option not in choices(group) and not (group == "recipe" and is_file_recipe(option)):
            raise UsageError(f"{group}={option} is not a choice. {suggest(option, choices(group))}")
        return option

    def _shipped_values(self, options: dict[str, Any]) -> Values:
        lines = tuple(f"{group}={options[group]}" for group in GROUPS if options.get(group))
        if lines not in _shipped_values:
            config = self._shipped.load_configuration(MAIN, list(lines), RunMode.RUN)
            _shipped_values[lines] = task_values(config)
        return copy.deepcopy(_shipped_values[lines])

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        prepared, self.prepared = self.prepared, None
        return self.compose(overrides, run_mode).config if prepared is None else prepared

    def compose_job(self, master_config: DictConfig, overrides: Sequence[str]) -> Settings:
        """Compose one job of a sweep. All jobs get the same `${now:}`."""
        settings = self.compose([*unresolved(master_config.hydra.overrides.hydra), *overrides])
        OmegaConf.copy_cache(master_config, settings.config)
        return settings

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        settings = self.compose_job(master_config, sweep_overrides)
        if self.place_job:
            with chdir(self.cwd):
                self.place_job(settings)
        return settings.config

    def get_search_path(self) -> ConfigSearchPath:
        return self._files.loader.get_search_path()

    def get_sources(self) -> list[ConfigSource]:
        return self._files.loader.get_sources()

    def list_groups(self, parent_name: str) -> list[str]:
        return self.get_group_options(parent_name, ObjectType.GROUP)

    def get_group_options(
        self,
        group_name: str,
        results_filter: ObjectType | None = ObjectType.CONFIG,
        config_name: str | None = None,
        overrides: list[str] | None = None,
    ) -> list[str]:
        if results_filter is ObjectType.CONFIG:
            return self._files.options(group_name, _search_path(overrides or []))
        return self._files.groups(group_name)

    def compute_defaults_list(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode
    ) -> Any:
        choosing = [x for x in map(parse, overrides) if self.is_group(x.key_or_group, overrides)]
        search_path = _search_path(overrides)
        lines = self._choices(choosing, search_path)[0] + search_path
        if self._files.load(lines, run_mode).recipe:
            lines.append("recipe=own")
        return self._files.defaults_list(lines, run_mode)


def _search_path(overrides: Sequence[str]) -> list[str]:
    return [line for line in overrides if line.startswith("hydra.searchpath=")]


def _named_recipe(recipe: str | None) -> str | None:
    if recipe == "own" or (recipe and recipe.startswith(OWN)):
        name = recipe.removeprefix(OWN) if recipe != "own" else "Class"
        raise UsageError(
            "This config is of a recipe of its author's, which is never loaded unless you name it. "
            f"Add recipe=path/to/file.py:{name}."
        )
    return recipe


def _settle(
    group: str, files: list[ConfigFile], named: str | None, is_typed: bool, shipped: str | None
) -> str | None:
    """Return the option that a value names for `group`, as `size: base` does, if that stands.

    Hydra would only set the key, and would let it beat the command line's choice. So such values
    are taken out of the files, along with whatever describes an option that has lost.
    """
    others = [file for file in files if file.option_of != group]
    choosers = [n for n, file in enumerate(others) if group in file.groups]
    decided = len(others) if is_typed else max(choosers, default=0)
    own = [_pop_option(file, group) for file in files if file.option_of == group]
    # A size of the user's own is its settings, laid over one of ampkit's sizes.
    own = [name for name in own if group != "size" or name in choices("size")]
    names = [_pop_option(file, group) for file in others]
    standing = [name for name in [*own, *names[decided:], named] if name]
    option = standing[-1] if standing else None
    for file, name in zip(others, names, strict=True):
        has_lost = name is not None and name != (option or shipped)
        if has_lost and group == "optimizer":
            file.values.pop(group, None)
        if has_lost and group == "size" and _is_record(file):
            raise UsageError(
                f"{file.path}: has every setting of size={name}, so another size would change "
                "nothing. Leave it out, or start without this file."
            )
    for file in others[:decided] if group == "debug" else ():
        for key in ("plain_path", "detect_anomaly", "faults"):
            discard(file.values, f"debug.{key}")
    return option


def _pop_option(file: ConfigFile, group: str) -> str | None:
    key = f"{group}.name" if isinstance(file.values.get(group), dict) else group
    name = lookup(file.values, key)
    discard(file.values, key)
    return None if name is None else str(name)


def _is_record(file: ConfigFile) -> bool:
    """Tell whether a file has all of a run's settings, as its config.yaml has."""
    return {x.name for x in fields(RunConfig)} - {*GROUPS, "init_unpickle"} <= file.values.keys()


def _apply_files(values: Values, files: list[ConfigFile]) -> dict[str, Path | None]:
    """Lay the files over `values`. Return each key that they set, with its file."""
    given: dict[str, Path | None] = {}
    for file in files:
        run = Path(str(file.values.get("run")))
        # A run's config.yaml names that run's folder, which a new run must not take over.
        is_taken = any(RunDir(path).checkpoints() for path in (run, file.path.parent))
        if _is_record(file) and run.is_absolute() and is_taken:
            del file.values["run"]
        for key, value in flatten(file.values):
            if not (value == "???" and key in given):
                _set(values, given, key, value, file.path)
    return given


def _apply_overrides(
    values: Values, overrides: list[Override], given: dict[str, Path | None], types: dict[str, Any]
) -> set[str]:
    """Lay the command line's keys over `values` and `given`. Return those written with a +."""
    added = set()
    for override in overrides:
        key, value = override.key_or_group, override.value()
        if override.is_delete() and not override.is_hydra_override():
            _delete(values, given, key, value, types)
            continue
        for leaf, inner in flatten({key: value}):
            _set(values, given, leaf, inner, None)
            if override.is_add() or override.is_force_add():
                added.add(leaf)
    return added


def _set(
    values: Values, given: dict[str, Path | None], key: str, value: Any, file: Path | None
) -> None:
    if key in GROUP_NAMES:
        raise UsageError(f"{key} follows from its group. Write {key.split('.')[0]}={value}.")
    for other in list(given):
        if key.startswith(f"{other}.") and "${" in str(lookup(values, other)):
            raise UsageError(
                f"{key}: {other} is {lookup(values, other)} as a whole. Set the key there."
            )
        if other.startswith(f"{key}.") or key.startswith(f"{other}."):
            del given[other]
    given[key] = file
    if not key.startswith("hydra."):  # Hydra has applied its own keys.
        assign(values, key, value)


def _delete(
    values: Values, given: dict[str, Path | None], key: str, expected: Any, types: dict[str, Any]
) -> None:
    """Apply ~key. A setting is turned off, since one that was left out would take its default."""
    current = lookup(values, key, _ABSENT)
    if expected is not None and current not in (expected, _ABSENT):
        raise UsageError(f"~{key}={expected}: its value is {current}. Write ~{key} to remove it.")
    if shared_key(key) in types or current is _ABSENT or key.startswith("optimizer."):
        is_list = get_origin(types.get(key)) is list
        _set(values, given, key, [] if is_list else None, None)
        return
    if any(name.startswith(f"{key}.") for name in types):
        raise UsageError(f"~{key}: a run needs this section. Remove one of its keys.")
    discard(values, key)
    for name in [name for name in given if name == key or name.startswith(f"{key}.")]:
        del given[name]


def _describe_overrides(config: DictConfig, parsed: list[Override]) -> None:
    """Show the overrides to Hydra as the user wrote them. Sweepers and folder names use them."""
    task = [x for x in parsed if not x.is_hydra_override()]
    config.hydra.overrides.task = [x.input_line for x in task]
    style = config.hydra.job.config.override_dirname
    lines = sorted(str(x.input_line) for x in task if x.key_or_group not in style.exclude_keys)
    config.hydra.job.override_dirname = style.item_sep.join(lines).replace("=", style.kv_sep)
