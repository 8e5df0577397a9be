"""The faults of fault_table.py, and a recipe that has them."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from blow_up_check import surge
from torch import Tensor, nn

from ampkit import Loss, Recipe
from ampkit.data.dataset import Batch, Item, SizedDataset
from ampkit.engine.faults.inject import inject_nan

CLIP = "demo03"
_SETTLED = 20  # Applied steps, after which a finite fault has a history to stand out from.
SECOND = {"mdn_svs": ("acoustic.head", "voicing"), "tacotron2": ("tacotron.stop", "stop")}


@dataclass(frozen=True)
class Setting:
    """What a fault may depend on."""

    recipe: Any
    marked: bool  # Whether CLIP is in the batch.
    fp16: bool  # Whether the run began in fp16. A fault is sized to pass that precision's limit.

    def weight(self, layer: str) -> Tensor:
        return next(self.recipe.get_submodule(layer).parameters())


@dataclass(frozen=True)
class Fault:
    name: str
    right: tuple[str, str]  # The right outcome in fp16, and in the other precisions.
    named: tuple[str, ...]  # What the diagnosis must name. {layer} and the like are filled in.
    output: Callable[[Tensor, Setting], Tensor] = lambda x, _: x
    terms: Callable[[dict[str, Tensor], Setting], dict[str, Tensor]] = lambda terms, _: terms
    clips: Callable[[SizedDataset], SizedDataset] = lambda clips: clips
    batch: Callable[[Batch, Setting], Batch] = lambda batch, _: batch
    during: Callable[[], AbstractContextManager[None]] = nullcontext  # Around the whole run.
    steps: int = 24
    finite: bool = False  # Its harm then shows only in the loss at the end.
    curable: bool = True  # By a setting, outside fp16 too.


def _nothing(x: Tensor) -> Tensor:
    """0, with x's gradient."""
    return x - x.detach()


def _forward_overflow(x: Tensor, at: Setting) -> Tensor:
    if at.fp16:
        return x * 2.0**24 / 2.0**24
    return x * 2.0**100 * 2.0**100 if at.marked else x


def _backward_overflow(x: Tensor, at: Setting) -> Tensor:
    if at.fp16:
        return x.detach() + _nothing(x) / 2.0**50 * 2.0**50
    return x + _nothing(x) * 2.0**100 * 2.0**100 if at.marked else x


def _nan_gradient(x: Tensor, at: Setting) -> Tensor:
    return x + 0 * _nothing(x).sqrt() if at.marked else x


def _poison_statistics(x: Tensor, at: Setting) -> Tensor:
    at.recipe.statistics(x.detach().float().reshape(-1, 1) * (1e30 if at.marked else 1))
    return x


def _nan_loss(terms: dict[str, Tensor], at: Setting) -> dict[str, Tensor]:
    return terms | {"extra": next(iter(terms.values())).detach() + math.nan} if at.marked else terms


def _huge_gradient(terms: dict[str, Tensor], at: Setting) -> dict[str, Tensor]:
    huge = 1e25 * _nothing(at.weight(at.recipe.config.debug.fault_layer)).sum()
    return terms | {"extra": huge} if at.marked else terms


def _second_optimizer(terms: dict[str, Tensor], at: Setting) -> dict[str, Tensor]:
    layer, term = SECOND[at.recipe.config.recipe]
    if term not in terms:
        return terms
    zero = _nothing(at.weight(layer))
    zero = zero.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else zero
    excess = zero.float().sum() * (1e6 if at.fp16 else 1e30)
    return terms | {term: terms[term] + excess}


def _underflow(terms: dict[str, Tensor], at: Setting) -> dict[str, Tensor]:
    return {name: x * 1e-7 * (1e-7 if at.fp16 else 1e-44) for name, x in terms.items()}


def _wild_targets(batch: Batch, at: Setting) -> Batch:
    if not (at.marked and at.recipe.applied >= _SETTLED):
        return batch
    key = "targets" if "targets" in batch else "mel"
    return batch | {key: batch[key] * 1e4}


_SKIPPED = ("skipped", "skipped")
FAULTS = (
    Fault("A NaN in one clip", _SKIPPED, ("1 NaN", "{clip}"), clips=inject_nan),
    Fault(
        "Forward overflow",
        ("rescued", "skipped"),
        ("{layer}, in the forward pass", "mul gave inf"),
        _forward_overflow,
    ),
    Fault(
        "Backward overflow",
        ("rescued", "skipped"),
        ("{layer}, in the backward pass", "MulBackward0 gave inf"),
        _backward_overflow,
    ),
    Fault(
        "Finite loss, NaN gradient",
        _SKIPPED,
        ("{layer}, in the backward pass", "SqrtBackward0 gave NaN", "{clip}"),
        _nan_gradient,
    ),
    Fault(
        "NaN loss, finite gradients",
        _SKIPPED,
        ("add gave NaN", "Terms:    extra", "{clip}"),
        terms=_nan_loss,
    ),
    Fault(
        "Poisoned BatchNorm statistics",
        _SKIPPED,
        ("Where:    statistics", "batch_norm", "{clip}"),
        _poison_statistics,
    ),
    Fault(
        "Gradient norm overflows",
        _SKIPPED,
        ("Where:    {layer}", "norm overflows", "Terms:    extra", "{clip}"),
        terms=_huge_gradient,
    ),
    Fault(
        "200 overflows in one of two optimizers",
        ("rescued", "stopped"),
        ("objective second", "Terms:    {term}"),
        terms=_second_optimizer,
        steps=200,
    ),
    Fault(
        "Gradients underflow to zero",
        ("warned", "warned"),
        ("of objective main",),
        terms=_underflow,
        curable=False,
    ),
    Fault(
        "A wild batch: targets × 10,000",
        _SKIPPED,
        ("times its recent peak", "{clip}"),
        batch=_wild_targets,
        steps=100,
        finite=True,
    ),
    Fault(
        "Finite divergence: rate × 1,000 for 20 steps",
        ("rolled back", "rolled back"),
        ("blown up", "Rolled back to the weights of step"),
        during=lambda: surge(start=60),
        steps=200,
        finite=True,
    ),
)


def with_fault(kind: type[Recipe], fault: Fault, *, fp16: bool) -> type[Recipe]:
    """Return a built-in recipe with `fault` in its training, and two objectives."""

    class Faulty(kind):  # type: ignore[valid-type,misc]
        def __init__(self, config: Any, prepared: Any) -> None:
            super().__init__(config, prepared)
            self.statistics = nn.BatchNorm1d(1, affine=False)
            self.get_submodule(config.debug.fault_layer).register_forward_hook(self._tamper)

        def dataset(self, split: str) -> SizedDataset:
            clips = super().dataset(split)
            return fault.clips(clips) if split == "train" else clips

        @staticmethod
        def collate(items: Sequence[Item]) -> Batch:
            return kind.collate(items) | {"marked": any(x["id"].startswith(CLIP) for x in items)}

        def objectives(self) -> dict[str, nn.Module]:
            return {"second": self.get_submodule(SECOND[self.config.recipe][0])}

        def loss(self, batch: Batch) -> Loss:
            self._setting = Setting(self, batch["marked"], fp16)
            loss = super().loss(fault.batch(batch, self._setting) if self.training else batch)
            terms = fault.terms(dict(loss.terms), self._setting) if self.training else loss.terms
            return replace(loss, terms=terms)

        def set_step(self, applied: int) -> None:
            super().set_step(applied)
            self.applied = applied

        def preview(self, *_: Any) -> None:
            """Pictures would take most of the time."""

        def _tamper(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return fault.output(output, self._setting) if self.training else output

    return Faulty
