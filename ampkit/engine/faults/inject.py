"""The faults that `debug=faults` injects, so that a newcomer sees what the guard does with them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ampkit.data.dataset import Item, SizedDataset
from ampkit.engine.recipe import Recipe

_OVERFLOW_AFTER = 2  # The overflow is injected after this many applied steps.
_CLIP = "demo03"
# A power of 2 is exact in fp32, so the fp32 retry gives the same result as a step with no fault.
_GAIN = 2.0**24


def inject_overflow(recipe: Recipe, layer: str, applied: Callable[[], int]) -> None:
    """Make `layer`'s output pass fp16's limit and come back, in one step."""

    def surge(module: Any, inputs: Any, output: Tensor) -> Tensor:
        return (
            output * _GAIN / _GAIN if module.training and applied() == _OVERFLOW_AFTER else output
        )

    recipe.get_submodule(layer).register_forward_hook(surge)


def inject_nan(clips: SizedDataset) -> SizedDataset:
    """Put a NaN in the first item of one demo recording."""
    victim = next((name for name in clips.ids if name.startswith(_CLIP)), None)
    return replace(clips, items=_Spoiled(clips, victim))


@dataclass(frozen=True)
class _Spoiled:
    clips: SizedDataset
    victim: str | None

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Item:
        item = dict(self.clips[index])
        if item["id"] == self.victim:
            key = next(
                k for k, x in item.items() if isinstance(x, Tensor) and x.is_floating_point()
            )
            item[key] = item[key].clone()
            item[key][len(item[key]) // 2, 0] = math.nan
        return item
