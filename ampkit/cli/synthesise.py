"""`ampkit-synth`."""

import re
from collections.abc import Sequence
from typing import Any

from ampkit import outputs
from ampkit.cli.overrides import key_of, split_argument
from ampkit.cli.shell import RUN_KEYS_HELP, run_command
from ampkit.config.schema import build, leaf_types
from ampkit.config.sections import SynthesisOptions
from ampkit.engine.registry import built_in, source_file
from ampkit.errors import UsageError, suggest
from ampkit.inference import RUN_KEYS, open_run
from ampkit.io import full_path

_HELP = f"""
Sing a score, or speak a text, with a trained voice.

  ampkit-synth run=DIR out=FILE KEY=VALUE ...

Keys:
{RUN_KEYS_HELP}
  data.encoding   that of the files which are read, if it is not detected
"""


def main(argv: Sequence[str] | None = None) -> int:
    recipes = "".join(entry.synthesis_help for entry in built_in().values())
    return run_command(_synthesise, _HELP + recipes, argv)


def _synthesise(arguments: list[str]) -> None:
    # Accept any key for now: the recipe's own keys are known only once the run is open.
    keys = [*RUN_KEYS, *(key_of(x).lstrip("-").replace("-", "_") for x in arguments)]
    given = dict(split_argument(argument, keys) for argument in arguments)
    if "out" not in given:
        raise UsageError("Name the file to write, as in out=voice.wav.")
    recipe = open_run(
        {key: given[key] for key in RUN_KEYS if key in given} | {"data.cache": "null"}
    )
    own = {key: text for key, text in given.items() if key not in RUN_KEYS}
    request = _options(recipe.synthesis_options, own, recipe.config.recipe)

    from ampkit.engine.validation import evaluating

    # Built-in recipes check their outputs for overwrites themselves. For a user's recipe, this
    # command does the check.
    named = request.files() if isinstance(request, SynthesisOptions) else [full_path(request.out)]
    with evaluating(recipe), outputs.delegating(named if source_file(type(recipe)) else []):
        recipe.synthesise(request)


def _options(schema: type[Any], given: dict[str, str], recipe: str) -> Any:
    """Check the keys that the recipe declares, and convert their values."""
    types = {_key(name): (name, kind) for name, kind in leaf_types(schema)}
    values: dict[str, Any] = {}
    for key, text in given.items():
        if key not in types:
            hint = suggest(key, [*types, *RUN_KEYS])
            raise UsageError(f"{key} is not for recipe {recipe}. {hint}")
        name, kind = types[key]
        values[name] = _parse(text, kind)
    return build(schema, values)


def _key(field: str) -> str:
    return "data.encoding" if field == "encoding" else field


def _parse(text: str, kind: Any) -> Any:
    """Convert `text` to `kind`, or leave it as text for the schema to reject."""
    if kind is int and re.fullmatch(r"[-+]?\d{1,30}", text):
        return int(text)
    if kind is float and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text):
        return float(text)
    return {"true": True, "false": False}.get(text, text) if kind is bool else text
