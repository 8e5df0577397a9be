"""`ampkit-eval`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from ampkit.cli.overrides import parse_list, split_argument
from ampkit.cli.resuming import assign, typed
from ampkit.cli.shell import run_command
from ampkit.engine.folder import RunFolder, to_json
from ampkit.errors import UsageError
from ampkit.files import full_path, write_text
from ampkit.recipes import recipe_class

_HELP = """
Score a trained run, and print its metrics as one JSON object.

  ampkit-eval run=DIR out=scores.json                  on the run's validation set
  ampkit-eval run=DIR data.root=DIR out=scores.json    on all of another corpus

Keys:
  run             the folder that ampkit-train made
  checkpoint      best (the default), last, or a .pt file
  out             a file to write the JSON to
  device          auto (the default), cpu, cuda or cuda:N
  data.root       another corpus; with it, data.exclude and data.encoding start unset
  data.cache      where features are kept
  data.exclude    recordings to leave out, as [a,b]
  data.encoding   the encoding of the corpus's text files
"""
_SETTINGS = ("device", "data.root", "data.cache", "data.exclude", "data.encoding")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_evaluate, _HELP, argv)


def _evaluate(arguments: list[str]) -> None:
    known = ("run", "checkpoint", "out", "recipe", *_SETTINGS)
    given = dict(split_argument(argument, known) for argument in arguments)
    path = _find_checkpoint(given.get("run"), given.get("checkpoint", "best"))

    from ampkit.engine.checkpoint import load_checkpoint
    from ampkit.engine.run import evaluate

    checkpoint = load_checkpoint(path)
    values = checkpoint["config"] | {"device": "auto"}
    if given.get("recipe", values["recipe"]) != values["recipe"]:
        raise UsageError(f"{path}: was trained with recipe={values['recipe']}. Leave recipe out.")
    if "data.root" in given:
        values["data"] |= {"exclude": [], "encoding": None}
    for key in given.keys() & set(_SETTINGS):
        text = None if given[key] == "null" else given[key]
        assign(values, key, parse_list(text or "") if key == "data.exclude" else text)
    config, split = typed(values), "all" if "data.root" in given else "valid"
    with redirect_stdout(sys.stderr):  # So that the JSON can be piped.
        scores = to_json(evaluate(recipe_class(config.recipe), config, checkpoint, split), indent=2)
    print(scores, end="")
    if "out" in given:
        write_text(full_path(given["out"]), scores)


def _find_checkpoint(run: str | None, name: str) -> Path:
    if (direct := full_path(name)).suffix == ".pt" and run is None:
        return direct
    if run is None:
        raise UsageError("Name the run to score, as in run=runs/my-voice.")
    folder = full_path(run)
    inside = RunFolder(folder).last.parent
    for path in (inside / f"{name}.pt", inside / name, folder / name, direct):
        if path.is_file():
            return path
    if present := sorted(path.stem for path in inside.glob("*.pt")):
        raise UsageError(f"{inside}: has no {name}. Set checkpoint to one of {', '.join(present)}.")
    raise UsageError(f"{folder}: holds no checkpoints. Set run to a folder that ampkit-train made.")
