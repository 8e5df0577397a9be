"""`ampkit-replay`."""

from collections.abc import Mapping, Sequence

from ampkit.cli.overrides import split_argument
from ampkit.cli.shell import run_command
from ampkit.config.schema import parse_list
from ampkit.engine.registry import recipe_of, stored_values, typed
from ampkit.errors import UsageError
from ampkit.io import full_path

_HELP = """
Run a saved faulty step again, and explain it. It needs only the incident's file.

  ampkit-replay incident=runs/my-voice/incidents/step-00000120-main.pt
  ampkit-replay incident=FILE precision=bf16

Keys:
  incident        a file from a run's incidents folder
  recipe          FILE.py:CLASS, if the run was of your own recipe
  precision       fp16, bf16, fp32 or auto; by default the one that the step failed in
  device          auto (the default), cpu, cuda or cuda:N
  guard.islands   layers to keep in fp32, to try a remedy
  debug           plain, for stock torch operations in place of the fused ones
"""
_KEYS = ("incident", "recipe", "precision", "device", "guard.islands", "debug")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(
        lambda arguments: replay(dict(split_argument(x, _KEYS) for x in arguments)), _HELP, argv
    )


def replay(given: Mapping[str, str]) -> None:
    if not given.get("incident") or full_path(given["incident"]).is_dir():
        raise UsageError("Name a file from a run's incidents folder, with incident=FILE.")
    if given.get("debug", "plain") != "plain":
        raise UsageError("debug=plain is the only kind that a replay takes.")

    from ampkit.analysis import replay as analysis
    from ampkit.engine.faults.incidents import load_incident

    path = full_path(given["incident"])
    incident = load_incident(path)
    values = stored_values(incident, path)
    values |= {"precision": incident["precision"], "device": "auto"}
    values |= {key: given[key] for key in ("precision", "device") if key in given}
    kind = recipe_of(values, given.get("recipe"), path)
    if "guard.islands" in given:
        values["guard"]["islands"] = parse_list(given["guard.islands"])
    values["debug"]["plain_path"] |= "debug" in given
    analysis.replay(kind, typed(values), incident)
