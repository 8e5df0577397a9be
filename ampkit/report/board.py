"""A run's TensorBoard: the three questions that it opens on, and its row in the HParams tab."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.plugins.hparams import summary_v2
from torch.utils.tensorboard import summary

from ampkit.report.tensorboard import TensorBoardLogger

# TensorBoard sorts groups of tags by name, so these come first.
LEARNING, PRECISION, SOUND = "1 Is it learning?", "2 Is precision healthy?", "3 How does it sound?"
_HEALTH = {
    "guard/loss_scale": "loss scale",
    "guard/steps_retried": "steps retried in fp32",
    "guard/steps_skipped": "steps skipped",
    "guard/rollbacks": "rollbacks",
    "train/grad_norm": "gradient norm",
}


class Board(TensorBoardLogger):
    def __init__(
        self, directory: Path, settings: Mapping[str, Any], monitor: str, *, purge_step: int
    ) -> None:
        """`settings` is flat, and `monitor` is the metric that picks best.pt."""
        super().__init__(directory, purge_step=purge_step)
        self._overview = {
            "train/loss": f"{LEARNING}/training loss",
            "valid/loss": f"{LEARNING}/validation loss",
            f"valid/{monitor}": f"{LEARNING}/validation {monitor}",
            **{tag: f"{PRECISION}/{title}" for tag, title in _HEALTH.items()},
        }
        with self._surviving("layout"):
            self._events.add(summary.custom_scalars(_layout(monitor)), 0)
        with self._surviving("hparams"):
            self._describe(settings)

    def curve(self, tag: str, value: float, step: int) -> None:
        """Log a scalar, and again under its question if it answers one."""
        for each in filter(None, (tag, self._overview.get(tag))):
            self.scalar(each, value, step)

    def _describe(self, settings: Mapping[str, Any]) -> None:
        # `add_hparams` would start a run of its own, with a second copy of each metric. With no
        # list of columns, TensorBoard takes those of all runs, and puts first the ones that differ.
        values = {
            key: x if isinstance(x, bool | int | float | str) else json.dumps(x, ensure_ascii=False)
            for key, x in settings.items()
        }
        row = summary_v2.hparams_pb(values, trial_id="")  # Which names it after its run.
        self._events.add(row, 0)


def _layout(monitor: str) -> dict[str, Any]:
    """The Custom Scalars tab, which can draw several curves in one chart."""

    def chart(*tags: str) -> list[Any]:
        return ["Multiline", [f"^{tag}$" for tag in tags]]

    return {
        LEARNING: {
            "Loss": chart("train/loss", "valid/loss"),
            "What picks best.pt": chart(f"valid/{monitor}"),
        },
        PRECISION: {
            "Faulty steps": chart("guard/steps_.*", "guard/rollbacks"),
            "Loss scale": chart("guard/loss_scale.*"),
            "Gradient norms": chart("train/grad_norm.*"),
        },
    }
