"""The config of a run that starts from another's weights."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ampkit.cli.hydra_app import Values, compose
from ampkit.cli.overrides import Request
from ampkit.config.schema import flatten
from ampkit.config.stored import assign
from ampkit.engine.registry import built_in, resolve
from ampkit.errors import UsageError
from ampkit.inference import open_run
from ampkit.io import full_path

if TYPE_CHECKING:
    from ampkit.engine.recipe import PretrainedSource


def inherit(
    values: Values, overrides: Sequence[str], request: Request
) -> tuple[Values, "PretrainedSource"]:
    """Return the settings with the parent's wherever the user gave none, and the parent."""
    parent, groups = _open(values, request.recipe)
    given = set(request.keys_given(overrides))
    for key, value in groups.items():
        if key in given and values[key] != value:
            raise UsageError(
                f"{key}={values[key]}: the voice in init_from has {key}={value}, which cannot "
                "change. Leave it out."
            )
    chosen = [f"{key}={value}" for key, value in groups.items() if key not in given]
    inherited = request.complete(compose([*chosen, *overrides])) | {"run": values["run"]}
    for key, value in [
        *getattr(parent, "defaults", {}).items(),
        *flatten(parent.inherited_config()),
    ]:
        if key not in given:
            assign(inherited, key, value)
    return inherited, parent


def _open(values: Values, own: str | None) -> tuple["PretrainedSource", dict[str, str]]:
    """Return the parent, and the config groups that it fixes."""
    for name, entry in built_in().items():
        model = entry.importer and resolve(entry.importer)(full_path(values["init_from"]), values)
        if model:
            return model, {"recipe": name}
    named = {"recipe": own} if own else {}
    recipe = open_run({"run": values["init_from"], "device": "cpu", "data.cache": "null"} | named)
    return recipe, {"recipe": recipe.config.recipe, "size": recipe.config.size}
