"""The config of a run that starts from another's weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ampkit.cli.composing import Values, compose
from ampkit.cli.opening import open_run
from ampkit.cli.request import Request
from ampkit.cli.resuming import assign
from ampkit.config.schema import flatten
from ampkit.errors import UsageError
from ampkit.io import full_path

if TYPE_CHECKING:
    from ampkit.engine.recipe import Ancestor


def inherit(
    values: Values, overrides: Sequence[str], request: Request
) -> tuple[Values, "Ancestor"]:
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
    for key, value in [*getattr(parent, "defaults", {}).items(), *flatten(parent._heritage())]:
        if key not in given:
            assign(inherited, key, value)
    return inherited, parent


def _open(values: Values, own: str | None) -> tuple["Ancestor", dict[str, str]]:
    """Return the parent, and the config groups that it fixes."""
    if path := _nnsvs_weights(full_path(values["init_from"])):
        from ampkit.recipes.mdn_svs.nnsvs_import import NnsvsModel

        model = NnsvsModel(
            path, values["data"]["encoding"], unpickle=values["init_unpickle"] is True
        )
        return model, {"recipe": "mdn_svs"}
    named = {"recipe": own} if own else {}
    recipe = open_run({"run": values["init_from"], "device": "cpu", "data.cache": "null"} | named)
    return recipe, {"recipe": recipe.config.recipe, "size": recipe.config.size}


def _nnsvs_weights(path: Path) -> Path | None:
    """Return them if `path` is a .pth file, a packed voice or an experiment's folder."""
    names = ("model/acoustic_model.pth", "acoustic_model.pth", "best_loss.pth")
    inside = (path / name for name in names)
    return path if path.suffix.lower() == ".pth" else next(filter(Path.is_file, inside), None)
