"""One job's composed config: what the user gave, whether those keys exist, and their values."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, MissingMandatoryValue, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from ampkit.cli.config_files import unresolved
from ampkit.cli.overrides import GROUPS
from ampkit.config.defaults import GROUP_NAMES, add_new_settings, is_own, shared_key
from ampkit.config.schema import (
    Values,
    assign,
    convert_like,
    escaped,
    flatten,
    is_within,
    lookup,
    similar_keys,
    unknown_key,
)
from ampkit.errors import UsageError
from ampkit.io import full_path

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*['\"]?)?([\w.-]+)(?![\w.-]*:)")
# As the value of `run`, these only repeat that Hydra's folder is the run's.
_HYDRAS_FOLDER = re.compile(r"\$\{hydra[:.](runtime\.output_dir|run\.dir|sweep\.dir)\}")


def references(values: Iterable[Any]) -> set[str]:
    """Return the keys that interpolations in `values` refer to. A relative one keeps a dot."""
    found = (key for value in values for key in _REFERENCE.findall(str(value)))
    return {re.sub(r"^\.+", ".", key).rstrip(".") for key in found}


def task_values(config: DictConfig) -> Values:
    """Return all but the `hydra` section as plain data, with its interpolations as written."""
    return {
        str(key): unresolved(value) if OmegaConf.is_config(value) else value
        for key, value in config.items_ex(resolve=False)
        if key != "hydra"
    }


@dataclass
class Settings:
    """A composed config, and the parts of it that are the user's choice and not a default."""

    config: DictConfig  # With its `hydra` section, and with interpolations not yet resolved.
    overrides: list[str]
    given: dict[str, Path | None]  # The file that set each key, or None for the command line.
    groups: set[str]  # The groups whose option the user chose.
    added: set[str]  # The keys that were written as +key.
    referred_to: set[str]
    types: dict[str, Any]
    recipe: str | None  # As the user named it, if its defaults come from its class.
    defaults: Values

    def raw(self, key: str) -> Any:
        """Return a key's value as it was written."""
        section, _, rest = key.partition(".")
        if section == "hydra":
            return lookup(unresolved(self.config.hydra), rest)
        return lookup(task_values(self.config), key)

    def get(self, key: str) -> Any:
        """Return a key's value with its interpolations resolved, or None if there is none."""
        with self._as_hydras():
            return self._resolved(key)

    def keys_given(self) -> list[str]:
        """Name the groups and settings that a resume or a fine-tuning must take from here."""
        return [*self.groups, *filter(self._is_setting, self.given)]

    def precedence(self, *, is_new: bool) -> dict[str, int]:
        """Rank the keys that were set: the command line over files, and those over `defaults`."""
        defaults = dict.fromkeys(self.defaults if is_new else (), 1)
        return defaults | {key: 2 if file else 3 for key, file in self.given.items()}

    def check_keys(self) -> None:
        """Refuse a key that is no setting, unless it is a helper for interpolation."""
        for key in self.given:
            if not (key.startswith("hydra.") or self._is_setting(key) or self._is_helper(key)):
                raise self._unknown(key)

    def values(self) -> Values:
        """Return the settings as plain data, resolved and without helper keys."""
        values = task_values(self.config)
        helpers = [key for key in self.given if not self._is_setting(key)]
        resolved: Values = {name: {} for name, value in values.items() if value == {}}
        with self._as_hydras():
            for key, value in flatten(values):
                if key not in helpers:
                    is_open = value == "???" or "${" in str(value)
                    assign(resolved, key, self._resolved(key) if is_open else value)
        for section in ("model", "loss") if self.recipe else ():
            resolved.setdefault(section, {})
        add_new_settings(resolved, self.defaults)
        for key, value in list(flatten(resolved)):
            if is_within(key, self.given):
                if not self._is_setting(key):  # An interpolation has filled a whole section.
                    raise self._unknown(key)
                if is_own(key) and key in self.defaults:
                    assign(resolved, key, convert_like(self.defaults[key], value, key))
        return resolved

    def underlay(self, values: Values) -> None:
        """Put a stored run's `values` in the place of defaults. What the user gave stays."""
        current = task_values(self.config)
        layer: Values = {}
        kept = [*self.given, "run"]
        for group in self.groups:
            name = lookup(current, f"{group}.name")
            if name is None or name != lookup(values, f"{group}.name"):
                kept.append(group)
        for key, value in flatten(values):
            if not is_within(key, kept):
                assign(layer, key, escaped(value))
        with open_dict(self.config):
            self.config.merge_with(layer)

    def folder(self, hydra_key: str) -> Path | None:
        """Return the folder that `run` or Hydra's key for it names, if either does."""
        keys = [key for key in ("run", hydra_key) if self.names_a_folder(key)]
        keys = [key for key in keys if self.given[key] is None] or keys
        texts = [str(self.get(key)) for key in keys]
        if "" in texts:
            raise UsageError(f"{keys[texts.index('')]} must be a path, not ''.")
        if len(set(map(full_path, texts))) > 1:
            raise UsageError(f"run={texts[0]} and {hydra_key}={texts[1]} differ. Give only one.")
        return full_path(texts[0]) if texts else None

    def names_a_folder(self, key: str) -> bool:
        value = self.raw(key) if key in self.given else None
        # hydra.run.dir=. is the usual way to stop Hydra from making a folder of its own.
        is_unset = value is None or (key, value) == ("hydra.run.dir", ".")
        return not (is_unset or _HYDRAS_FOLDER.fullmatch(str(value)))

    def set(self, key: str, value: Any) -> None:
        """Set a key to a value that is taken literally."""
        OmegaConf.update(self.config, key, escaped(value), force_add=True)

    def continue_from(self, config: DictConfig, hydra: Any) -> None:
        """Take over another composition's Hydra settings and its values of `${now:}`."""
        OmegaConf.copy_cache(config, self.config)
        self.config.hydra = hydra
        OmegaConf.set_readonly(self.config.hydra, False)

    @contextmanager
    def _as_hydras(self) -> Iterator[None]:
        """Make this the config that `${hydra:...}` reads."""
        holder = HydraConfig.instance()
        before = holder.cfg
        holder.set_config(self.config)
        try:
            yield
        finally:
            holder.cfg = before
            OmegaConf.set_readonly(self.config.hydra, False)

    def _resolved(self, key: str) -> Any:
        try:
            value = OmegaConf.select(self.config, key, throw_on_missing=True)
            if OmegaConf.is_config(value):
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except MissingMandatoryValue as error:
            raise UsageError(f"{self._place(key)}{key} has no value. Set it.") from error
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
            raise UsageError(
                f"{self._place(key)}{key}={self.raw(key)}: {cause.rstrip('.')}. Correct the "
                "interpolation, or write \\${ if the text itself has ${."
            ) from error
        return value

    def _place(self, key: str) -> str:
        return f"{self.given[key]}: " if self.given.get(key) else ""

    def _is_section(self, key: str) -> bool:
        return any(name.startswith(f"{key}.") for name in self.types)

    def _is_setting(self, key: str) -> bool:
        if shared_key(key) in self.types:
            return True
        if self._is_section(key):
            return "${" in str(self.raw(key))
        # optimizer.NAME=null removes an objective's own settings.
        is_objective = key.startswith("optimizer.") and key.count(".") == 1
        return is_objective and self.raw(key) is None and not self._similar(key)

    def _is_helper(self, key: str) -> bool:
        for name in self.referred_to:
            if name.startswith(".") and f"{name}." in f".{key}.":
                return True
            if not self._is_section(name) and (is_within(key, [name]) or is_within(name, [key])):
                return not self._is_section(key)
        # Nothing reads it. Allow that only if + asks for it, and it resembles no setting.
        top = key.partition(".")[0]
        is_apart = not (top in self.types or self._is_section(top) or self._similar(key))
        return key in self.added and is_apart

    def _similar(self, key: str) -> list[str]:
        return similar_keys(key, [x for x in self.types if x not in GROUP_NAMES], cutoff=0.8)

    def _unknown(self, key: str) -> UsageError:
        file, known = self.given.get(key), [*self.types, *GROUPS]
        top, *rest = key.split(".")
        if file and file.parent.name == top and not self._is_section(top):
            return UsageError(
                f"{file}: its keys are read as {top}.KEY, and {key} is not a setting. Make its "
                "first line `# @package _global_`."
            )
        if key == "overwrite":
            return UsageError(f"{file}: overwrite is for one command. Give it on the command line.")
        if top == "optimizer" and len(rest) == 2:
            shared = [x for x in known if x.startswith("optimizer.") and x not in GROUP_NAMES]
            known = [x.replace(".", f".{rest[0]}.") for x in shared]
        return UsageError(f"{self._place(key)}{unknown_key(key, list(dict.fromkeys(known)))}")
