"""Mixed-precision training for speech and singing synthesis.

The supported library is what this module and `ampkit.numerics` list in `__all__`.
"""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ampkit.engine.recipe import Recipe as Recipe
    from ampkit.errors import TrainingDiverged as TrainingDiverged
    from ampkit.errors import UsageError as UsageError
    from ampkit.guard.faults.diagnosis import Cause as Cause
    from ampkit.guard.faults.diagnosis import Diagnosis as Diagnosis
    from ampkit.guard.results import Failure as Failure
    from ampkit.guard.results import PassResult as PassResult
    from ampkit.guard.shared import SharedPass as SharedPass
    from ampkit.guard.step import StepGuard as StepGuard
    from ampkit.guard.verdict import StepResult as StepResult
    from ampkit.loss import Loss as Loss
    from ampkit.numerics import fp32_island as fp32_island
    from ampkit.report.tensorboard import TensorBoardLogger as TensorBoardLogger
    from ampkit.synthesiser import Synthesiser as Synthesiser
    from ampkit.voice import Voice as Voice
    from ampkit.voice import load as load

# Each public name is imported on first use, so that `--help` and feature workers start without
# torch, and the guard works where nothing but torch is installed.
_MODULES = {
    "Cause": "guard.faults.diagnosis",
    "Diagnosis": "guard.faults.diagnosis",
    "Failure": "guard.results",
    "Loss": "loss",
    "PassResult": "guard.results",
    "Recipe": "engine.recipe",
    "SharedPass": "guard.shared",
    "StepGuard": "guard.step",
    "StepResult": "guard.verdict",
    "Synthesiser": "synthesiser",
    "TensorBoardLogger": "report.tensorboard",
    "TrainingDiverged": "errors",
    "UsageError": "errors",
    "Voice": "voice",
    "fp32_island": "numerics",
    "load": "voice",
}
__all__ = list(_MODULES)

# In a checkout, conf/ and recipes/ sit beside the package instead of inside it.
_package = _Path(__file__).resolve().parent
if not (_package / "conf").is_dir() and (_package.parent / "pyproject.toml").is_file():
    __path__.append(str(_package.parent))


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'ampkit' has no attribute {name!r}")
    return getattr(_import_module(f"ampkit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
