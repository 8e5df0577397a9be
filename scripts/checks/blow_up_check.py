"""Multiply the learning rate by 1,000 for 20 steps in mid-run, and see how the run ends.

    python scripts/checks/blow_up_check.py recipe=mdn_svs data.root=pjs train.max_steps=2000

It trains three times with the given overrides: undisturbed, disturbed, and disturbed with the
spike check and the rollback off. The exit status is 1 unless the disturbed run ends within 3% of
the undisturbed one's monitored metric.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ampkit.cli import train

CHECKS_OFF = ("guard.spike_factor=null", "guard.max_rollbacks=null")
_TOLERANCE = 0.03


@contextmanager
def surge(start: int, steps: int = 20, factor: float = 1000.0) -> Iterator[None]:
    """Multiply each optimizer's learning rate for `steps` updates, from update `start`."""
    updates: dict[Optimizer, int] = {}
    rates: list[float] = []

    def before(optimizer: Optimizer, *_: Any) -> None:
        number = updates[optimizer] = updates.get(optimizer, -1) + 1
        rates[:] = [group["lr"] for group in optimizer.param_groups]
        if start <= number < start + steps:
            for group in optimizer.param_groups:
                group["lr"] *= factor

    def after(optimizer: Optimizer, *_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


def _train(run: Path, overrides: Sequence[str], start: int | None) -> dict[str, Any]:
    with nullcontext() if start is None else surge(start):
        train.main([*overrides, f"run={run}"])
    return json.loads((run / "summary.json").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--keep", type=Path, help="a new folder to keep the three runs in")
    parser.add_argument("overrides", nargs="+", help="for ampkit-train")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        calm = _train(folder / "undisturbed", options.overrides, None)
        middle, metric = calm["steps_attempted"] // 2, calm["best"]["metric"]
        runs = {
            "Undisturbed": calm,
            "Disturbed": _train(folder / "disturbed", options.overrides, middle),
            "Disturbed, checks off": _train(
                folder / "unguarded", [*options.overrides, *CHECKS_OFF], middle
            ),
        }
    print(f"\n| Run | Status | Skipped | Rollbacks | Final `{metric}` |\n|---|---|---|---|---|")
    scores = {}
    for name, summary in runs.items():
        scores[name] = summary["valid"].get(metric) or math.nan
        counts = f"{summary['status']} | {summary['steps_skipped']} | {summary['rollbacks']}"
        print(f"| {name} | {counts} | {scores[name]:.4g} |")
    excess = (scores["Disturbed"] - scores["Undisturbed"]) / abs(scores["Undisturbed"])
    print(f"\nThe disturbed run ends {excess:+.1%} from the undisturbed one.")
    return int(not excess <= _TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
