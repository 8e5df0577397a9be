"""`ampkit-synth`."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ampkit import outputs
from ampkit.cli.overrides import key_of, split_argument
from ampkit.cli.shell import RUN_KEYS_HELP, run_command
from ampkit.config.schema import build, leaf_types
from ampkit.config.sections import Synthesis, SynthesisOptions
from ampkit.engine.registry import built_in, source_file
from ampkit.errors import UsageError, suggest
from ampkit.inference import RUN_KEYS, open_for_synthesis, synthesising
from ampkit.io import full_path

if TYPE_CHECKING:
    from ampkit.voice import Voice

log = logging.getLogger(__name__)

_KEYS = (*RUN_KEYS, "vocoder")  # The other keys are the recipe's own.
_HELP = f"""
Sing a score, or speak a text, with a trained voice.

  ampkit-synth run=DIR out=FILE KEY=VALUE ...

Keys:
{RUN_KEYS_HELP}
  vocoder         a run of recipe=vocoder, or a HiFi-GAN generator beside its config.json
  data.encoding   that of the files which are read, if it is not detected
"""


def main(argv: Sequence[str] | None = None) -> int:
    recipes = "".join(entry.synthesis_help for entry in built_in().values())
    return run_command(_synthesise, _HELP + recipes, argv)


def _synthesise(arguments: list[str]) -> None:
    # Accept any key for now: the recipe's own keys are known only once the run is open.
    keys = [*_KEYS, *(key_of(x).lstrip("-").replace("-", "_") for x in arguments)]
    given = dict(split_argument(argument, keys) for argument in arguments)
    if "out" not in given:
        raise UsageError("Name the file to write, as in out=voice.wav.")
    which = {key: given[key] for key in _KEYS if key in given}
    recipe = open_for_synthesis(which, given.get("recipe"))
    own = {key: text for key, text in given.items() if key not in _KEYS}
    request = _options(recipe.synthesis_options, own, recipe.config.recipe)

    from ampkit.engine.recipe import Recipe
    from ampkit.voice import Voice

    kind = type(recipe)
    has_only_a_voice = (
        kind.synthesise is Recipe.synthesise
        and kind.make_synthesiser is not Recipe.make_synthesiser
    )
    if has_only_a_voice and isinstance(request, Synthesis):
        _write_sound(Voice(recipe), request)
        return
    # Built-in recipes check their outputs for overwrites themselves. For a user's recipe, this
    # command does the check.
    named = request.files() if isinstance(request, SynthesisOptions) else [full_path(request.out)]
    with synthesising(recipe, None), outputs.delegating(named if source_file(kind) else []):
        recipe.synthesise(request)


def _write_sound(voice: "Voice", request: Synthesis) -> None:
    """Write what a voice speaks or sings, for a recipe that has no `synthesise` of its own."""
    from ampkit.audio.io import encode_wav

    out, speaker, seed = Path(request.out), request.speaker, request.seed
    for key in ("text_file", "figure", "labels"):
        if getattr(request, key):
            raise UsageError(f"{key} needs a synthesise method in the recipe. Leave it out.")
    if (request.text is None) == (request.score is None):
        raise UsageError('Give either text="a sentence" or score=FILE.')
    if out.suffix.lower() != ".wav":
        raise UsageError(f"out={out} must end in .wav.")
    outputs.claim([out])
    of_a_score = {key: getattr(request, key) for key in ("transpose", "part", "table", "encoding")}
    if request.score:
        samples = voice.sing(request.score, speaker, seed=seed, **of_a_score)
    elif any(of_a_score.values()):
        raise UsageError(
            "transpose, part, table and data.encoding are for a score. Leave them out."
        )
    else:
        samples = voice.speak(request.text or "", speaker, seed)
    outputs.write(out, encode_wav(samples, voice.sample_rate))
    log.info("Wrote %s, %.1f s.", out, len(samples) / voice.sample_rate)


def _options(schema: type[Any], given: dict[str, str], recipe: str) -> Any:
    """Check the keys that the recipe declares, and convert their values."""
    types = {_key(name): (name, kind) for name, kind in leaf_types(schema)}
    values: dict[str, Any] = {}
    for key, text in given.items():
        if key not in types:
            hint = suggest(key, [*types, *_KEYS])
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
