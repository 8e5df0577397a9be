"""Checking the `StepGuard` options that an integration passes on."""

import inspect
from collections.abc import Mapping
from typing import Any

from ampkit.guard.step import StepGuard


def check_options(options: Mapping[str, Any], *, clipping: str) -> None:
    """Refuse a misspelt option, and one that is the trainer's. `clipping` is the trainer's name."""
    theirs = {
        "max_grad_norm": f"Set the trainer's {clipping}",
        "scheduler": "Give it to the trainer",
        "process_group": "The trainer's own ranks are used",
        "static_gradients": "The trainer keeps the gradients",
    }
    for name in options.keys() & theirs.keys():
        raise TypeError(f"{name} is not the guard's to handle here. {theirs[name]}.")
    inspect.signature(StepGuard).bind(None, None, precision="fp32", **options)
