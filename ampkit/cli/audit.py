"""`ampkit-audit`."""

import logging
from collections.abc import Sequence
from dataclasses import asdict

from ampkit import outputs
from ampkit.cli.overrides import split_argument
from ampkit.cli.shell import RUN_KEYS_HELP, figure_path, run_command
from ampkit.engine.run_dir import to_json
from ampkit.errors import UsageError
from ampkit.inference import DATA_KEYS, RUN_KEYS, open_run
from ampkit.io import full_path

log = logging.getLogger(__name__)

_HELP = f"""
Show each layer's headroom, underflow and error in fp16 and bf16, and recommend fp32 islands.

  ampkit-audit run=DIR

Keys:
{RUN_KEYS_HELP}
  out             the figure, a .png file; by default audit.png in the run. The numbers go beside
                  it, as .json
  data.root       another corpus; the other data keys are those of ampkit-eval
"""
_FRAMES = 2000  # Use a small batch, since every layer's output is kept in memory.
_FORMAT_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_audit, _HELP, argv)


def _audit(arguments: list[str]) -> None:
    given = dict(split_argument(x, (*RUN_KEYS, *DATA_KEYS, "out")) for x in arguments)
    recipe, run = open_run(given), full_path(given.get("run", "."))
    out = full_path(given["out"]) if "out" in given else (run if run.is_dir() else run.parent)
    out = figure_path(out, "audit")
    outputs.claim([out, out.with_suffix(".json")])

    from ampkit.analysis.audit import audit, figure, table
    from ampkit.engine.faults.remedies import listing
    from ampkit.engine.recipe import load_split, make_islands
    from ampkit.engine.validation import batches_of
    from ampkit.report.figures import encode_figure

    islands = recipe.config.guard.islands
    make_islands(recipe, islands)
    clips = load_split(recipe, "all" if "data.root" in given else "valid")
    try:
        result = audit(recipe, next(batches_of(recipe, clips, _FRAMES)))
    except FloatingPointError as error:
        raise UsageError(
            f"These weights fail in fp32 too: {error}. Name another checkpoint."
        ) from None
    log.info("\n%s\n", table(result))
    if result.hidden_overflow:
        log.warning("%s", result.hidden_overflow)
    for name, layers in result.islands.items():
        reasons = "; ".join(f"{layer} {why}" for layer, why in layers.items())
        advice = f"{reasons}. Set {listing('guard.islands', [*islands, *layers])}" if layers else ""
        log.info("In %s, %s", name, advice or "no layer needs an island.")
    outputs.write(out, encode_figure(figure(result)))
    numbers = {"format_version": _FORMAT_VERSION, **asdict(result)}
    outputs.write(out.with_suffix(".json"), to_json(numbers, indent=2))
    log.info("Wrote %s, and the numbers beside it.", out)
