"""Mixed-precision training for speech and singing synthesis.

The supported library is what this module and `ampkit.numerics` list in `__all__`.
"""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ampkit.engine.recipe import Recipe
    from ampkit.errors import TrainingDiverged
    from ampkit.guard.step import StepGuard
    from ampkit.loss import Loss
    from ampkit.numerics import fp32_island
    from ampkit.report.tensorboard import TensorBoardLogger

__all__ = ["Loss", "Recipe", "StepGuard", "TensorBoardLogger", "TrainingDiverged", "fp32_island"]

# Loaded on first use, so that `--help` and feature workers start without torch, and the guard
# works where nothing but torch is installed.
_HOMES = {
    "Loss": "loss",
    "Recipe": "engine.recipe",
    "StepGuard": "guard.step",
    "TensorBoardLogger": "report.tensorboard",
    "TrainingDiverged": "errors",
    "fp32_island": "numerics",
}

# In a checkout, conf/ and recipes/ sit beside the package instead of inside it.
_package = _Path(__file__).resolve().parent
if not (_package / "conf").is_dir() and (_package.parent / "pyproject.toml").is_file():
    __path__.append(str(_package.parent))


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ampkit' has no attribute {name!r}")
    return getattr(_import_module(f"ampkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
