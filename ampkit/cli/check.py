"""`ampkit-check`."""

import logging
from collections.abc import Sequence

from ampkit import outputs
from ampkit.cli.hydra_app import read_command
from ampkit.cli.overrides import given_value, key_of
from ampkit.cli.shell import figure_path, run_command
from ampkit.data.stats import CorpusReport
from ampkit.engine.registry import built_in, resolve, typed
from ampkit.engine.run_dir import to_json
from ampkit.errors import NothingUsable, UsageError
from ampkit.io import full_path

log = logging.getLogger(__name__)

_HELP = """
List every problem of a corpus by file and line, and draw its durations, pitch and symbols.

  ampkit-check recipe=NAME data.root=DIR

Recipes:
{recipes}

It takes the keys of ampkit-train, makes the checks that training makes, and leaves the features
in the cache, so that training starts at once. The exit status is 0 if the corpus can be trained on.

Keys:
  out             a folder for check.png and check.json, or a name for the two; by default runs/
  overwrite       true replaces files that ampkit did not write, or that were edited since
  data.exclude    recordings to leave out, as [a,b]
  data.encoding   the encoding of the corpus's text files, if it is not detected
"""


def main(argv: Sequence[str] | None = None) -> int:
    recipes = "\n".join(f"  {name:<16}{built_in()[name].purpose}" for name in _checks())
    return run_command(_check, _HELP.format(recipes=recipes), argv)


def _checks() -> dict[str, str]:
    return {name: entry.check for name, entry in built_in().items() if entry.check}


def _check(arguments: list[str]) -> None:
    checks = _checks()
    choices = ", or ".join(f"recipe={name} for {built_in()[name].purpose}" for name in checks)
    if given_value(arguments, "recipe") not in (None, *checks):
        raise UsageError(f"Set {choices}.")
    command = read_command([argument for argument in arguments if key_of(argument) != "out"])
    if command.print_if_asked():
        return
    if command.flags.multirun:
        raise UsageError("ampkit-check takes no --multirun. Check one corpus at a time.")
    settings = command.compose()
    recipe = settings.raw("recipe")
    if recipe not in checks:
        raise UsageError(f"Set {choices}.")
    config = typed(settings.values())
    out = figure_path(full_path(given_value(arguments, "out") or config.run or "runs"), "check")
    outputs.claim([out, out.with_suffix(".json")])
    if not config.data.root:
        log.info("There is no data.root, so this is the demo corpus.")
    from ampkit.analysis.check import figure, listing, record
    from ampkit.report.figures import encode_figure

    try:
        survey = resolve(checks[recipe])(config)
    except NothingUsable as error:
        survey = CorpusReport("recording", error.excluded)
    log.info("%s", listing(survey))
    outputs.write(out.with_suffix(".json"), to_json(record(survey), indent=2))
    if not survey.seconds:
        outputs.remove(out)  # Remove any earlier figure, which would be mistaken for this corpus's.
        raise UsageError("Nothing here can be trained on. Fix what is listed above.")
    outputs.write(out, encode_figure(figure(survey)))
    log.info("Wrote %s, and the problems beside it as %s.", out, out.with_suffix(".json").name)
