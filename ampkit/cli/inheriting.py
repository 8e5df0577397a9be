"""The config of a run that starts from another's weights."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ampkit.cli.composing import Values, compose
from ampkit.cli.opening import open_run
from ampkit.cli.overrides import key_of
from ampkit.cli.resuming import assign
from ampkit.errors import UsageError

if TYPE_CHECKING:
    from ampkit.engine.recipe import Recipe


def inherit(values: Values, overrides: Sequence[str]) -> tuple[Values, "Recipe"]:
    """Return the settings with the parent's wherever the user gave none, and the parent."""
    parent, given = (
        open_run({"run": values["init_from"], "device": "cpu"}),
        set(map(key_of, overrides)),
    )
    groups = {"recipe": parent.config.recipe, "size": parent.config.size}
    for key, value in groups.items():
        if key in given and values[key] != value:
            raise UsageError(
                f"{key}={values[key]}: the voice in init_from has {key}={value}, which cannot "
                "change. Leave it out."
            )
    chosen = [f"{key}={value}" for key, value in groups.items() if key not in given]
    inherited = compose([*chosen, *overrides]) | {"run": values["run"]}
    for key, value in parent.heritage().items():
        if key not in given:
            assign(inherited, key, value)
    return inherited, parent
