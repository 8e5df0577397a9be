"""`--multirun`: a run for each combination of the overrides' values."""

import logging
import math
import re
from collections.abc import Callable
from pathlib import Path

from ampkit.cli.composing import Values, compose, expand, launch
from ampkit.cli.overrides import for_hydra, key_of
from ampkit.cli.request import Request
from ampkit.cli.resuming import typed
from ampkit.engine.run_dir import new_run_path
from ampkit.errors import TrainingDiverged, UsageError

log = logging.getLogger(__name__)


def sweep(request: Request, train: Callable[[Values, list[str]], float]) -> None:
    overrides = request.in_full
    if "recipe" not in map(key_of, overrides):
        raise UsageError("A sweep needs a recipe, as in recipe=mdn_svs. Its `run` holds the jobs.")
    for one in expand(overrides):  # A mistake in the last job must not wait for the first.
        config = typed(request.complete(compose(one)))
    root = Path(config.run) if config.run else new_run_path(f"{config.recipe}-sweep")
    fixed = {key_of(text) for text in overrides if list(expand([text])) == [[text]]}
    results: dict[str, float] = {}
    mistaken: list[str] = []

    def job(values: Values, own: list[str], number: int | None) -> float:
        # The values are in the name, so that another sweep into `root` resumes no stranger.
        varied = [text.lstrip("+") for text in own if key_of(text) not in fixed]
        name = re.sub(r"[^\w.]+", "-", "_".join([str(number), *varied]))[:120].strip("-.")
        log.info("\nJob %s: %s", number, " ".join(varied))
        results[name] = math.inf
        try:
            results[name] = train(values | {"run": str(root / name)}, own)
        except TrainingDiverged as error:
            log.warning("%s", error)
        except UsageError as error:
            log.warning("Error: %s", error)
            mistaken.append(name)
        return results[name]

    where = for_hydra(f"run={root}", sweep=False).replace("++run", "hydra.sweep.dir", 1)
    launch(job, ["--multirun", *overrides, where])
    log.info("\nBest %s of each job in %s:", config.train.monitor, root)
    for name, value in sorted(results.items(), key=lambda result: result[1]):
        failure = "failed" if name in mistaken else "diverged"
        log.info("  %10s  %s", f"{value:.4f}" if math.isfinite(value) else failure, name)
    if mistaken:
        raise UsageError(f"{', '.join(mistaken)} could not run. The reason is given above.")
    if results and not any(map(math.isfinite, results.values())):
        raise TrainingDiverged("Every job of the sweep diverged.")
