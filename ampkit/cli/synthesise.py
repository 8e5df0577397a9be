"""`ampkit-synth`."""

import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ampkit import outputs
from ampkit.cli.opening import RUN_KEYS, open_run
from ampkit.cli.overrides import split_argument
from ampkit.cli.shell import run_command
from ampkit.config.schema import build
from ampkit.config.sections import Synthesis
from ampkit.errors import UsageError

_HELP = """
Sing a score, or speak a text, with a trained voice.

  ampkit-synth run=DIR score=song.musicxml out=song.wav
  ampkit-synth run=DIR score=song.ust out=song.wav transpose=-12 figure=song.png
  ampkit-synth run=DIR text="Hello, world." out=hello.wav
  ampkit-synth run=DIR text="Hello, world." out=hello.npy     the mel, for a neural vocoder
  ampkit-synth run=DIR text_file=lines.txt out=spoken         a WAV file for each line

Keys:
  run          the folder that ampkit-train made
  recipe       FILE.py:CLASS, if the run is of your own recipe
  checkpoint   best (the default), last, or a .pt file
  overwrite    true replaces files that ampkit did not write, or that were edited since
  device       auto (the default), cpu, cuda or cuda:N
  data.encoding   that of the files which are read, if it is not detected

To sing:
  score        MusicXML (.musicxml, .xml, .mxl), UST, or full-context labels (.lab)
  out          a .wav file
  part         the part's name, or its number from the top; by default the first with lyrics
  table        a .table file, from lyrics to phonemes; kana need none
  transpose    semitones up, or down if negative
  figure       a .png, .svg or .pdf file for the sung pitch over the written notes
  labels       a .lab file for the phonemes and the times at which they were sung

To speak:
  text         what to say
  text_file    a file of many lines to say
  out          x.wav or x.npy for one file; a folder, or a name with {n} in it, for one a line
  speaker      who says it, if the voice has several
  seed         another number gives another reading; the default is 0
"""


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_synthesise, _HELP, argv)


def _synthesise(arguments: list[str]) -> None:
    own = {{"encoding": "data.encoding"}.get(x.name, x.name): x.name for x in fields(Synthesis)}
    given = dict(split_argument(argument, [*RUN_KEYS, *own]) for argument in arguments)
    values: dict[str, Any] = {own[key]: text for key, text in given.items() if key in own}
    for key in values.keys() & {"seed", "transpose"}:
        if re.fullmatch(r"[-+]?\d{1,30}", values[key]):
            values[key] = int(values[key])
    if "out" not in given:
        raise UsageError("Name the file to write, as in out=voice.wav.")
    request = build(Synthesis, values)
    recipe = open_run(given | {"data.cache": "null"})

    from ampkit.engine.validation import evaluating

    with evaluating(recipe), outputs.delegating(request.files() if recipe._origin else []):
        recipe.synthesise(request)
