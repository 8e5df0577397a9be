"""`ampkit-synth`."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ampkit.cli.opening import RUN_KEYS, open_run
from ampkit.cli.overrides import split_argument
from ampkit.cli.shell import run_command
from ampkit.engine.config import Synthesis
from ampkit.engine.schema import build

_HELP = """
Speak a text with a trained voice.

  ampkit-synth run=DIR text="Hello, world." out=hello.wav
  ampkit-synth run=DIR text="Hello, world." out=hello.npy     the mel, for a neural vocoder
  ampkit-synth run=DIR text_file=lines.txt out=spoken         a WAV file for each line

Keys:
  run          the folder that ampkit-train made
  checkpoint   best (the default), last, or a .pt file
  text         what to say
  text_file    a file of many lines to say; data.encoding names its encoding, if need be
  out          x.wav or x.npy for one file; a folder, or a name with {n} in it, for one a line
  speaker      who says it, if the voice has several
  seed         another number gives another reading; the default is 0
  device       auto (the default), cpu, cuda or cuda:N
"""


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_synthesise, _HELP, argv)


def _synthesise(arguments: list[str]) -> None:
    own = {{"encoding": "data.encoding"}.get(x.name, x.name): x.name for x in fields(Synthesis)}
    given = dict(split_argument(argument, [*RUN_KEYS, *own]) for argument in arguments)
    values: dict[str, Any] = {own[key]: text for key, text in given.items() if key in own}
    if values.get("seed", "").isdecimal():
        values["seed"] = int(values["seed"])
    request = build(Synthesis, values)
    recipe = open_run(given)

    from ampkit.engine.validation import evaluating

    with evaluating(recipe):
        recipe.synthesise(request)
