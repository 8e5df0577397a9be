"""How near each layer comes to the limits of half precision, and how far it strays from fp32."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from ampkit.data.dataset import Batch
from ampkit.data.seeds import seed_everything
from ampkit.engine.recipe import Recipe
from ampkit.engine.turns import turn_loss, with_shared
from ampkit.guard.faults.overflows import find_hidden_overflow
from ampkit.guard.faults.promotion import find_islands, on_islands
from ampkit.guard.optimizers import MAIN
from ampkit.guard.runner import FP32, StepRunner
from ampkit.guard.scaler import INITIAL
from ampkit.loss import Loss
from ampkit.precision.execution import plain_path
from ampkit.precision.hardware import DTYPES, choose_precision
from ampkit.torch_private import tree_leaves

HALVES = ("fp16", "bf16")
# The least safe headroom, in powers of 2. Activations grow in training, and vary between batches.
LEAST_HEADROOM = 2.0
MOST_ERROR = 0.05
_JUMP = 4.0  # A layer is blamed if its output's error is this many times the error that reached it.


_MOST_HEADROOM = 20  # The plot caps headroom here, since bf16's is over a hundred doublings.


@dataclass(frozen=True)
class Reading:
    """One layer in one half precision."""

    headroom: float  # log2 of the dtype's limit over the layer's largest output.
    underflow: float  # The share of its output's gradients that round to 0, at the loss scale.
    error: float  # The output's error relative to fp32, or inf if the output is not finite.
    in_fp32: bool


@dataclass(frozen=True)
class Audit:
    """Every layer of a model in fp16 and bf16, as audit.json stores it."""

    scale: float  # The loss scale used for fp16.
    peaks: dict[str, float]  # Each layer's largest output, in the order of the forward pass.
    readings: dict[str, dict[str, Reading]]  # By precision, then by layer.
    islands: dict[str, dict[str, str]]  # By precision: the layers to keep in fp32, and why.
    hidden_overflow: str | None  # The first overflow in fp16, if the loss is finite all the same.


@dataclass
class _Record:
    outputs: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)


def audit(recipe: Recipe, batch: Batch) -> Audit:
    """Run `batch` in each precision and measure every layer, leaving the recipe unchanged."""

    def loss() -> Loss:
        seed_everything(0)
        shared = with_shared(recipe, batch)
        turns = {turn: turn_loss(recipe, turn, shared).terms for turn in (MAIN, *recipe.turns())}
        return Loss({f"{turn} {name}": x for turn in turns for name, x in turns[turn].items()}, 1)

    runner = StepRunner(recipe.train(), {"all": list(recipe.parameters())}, [loss])
    with runner.preserving_state():
        with _recording(recipe, gradients=True) as exact:
            result = runner.probe(FP32, 1.0)
        if result.failure:
            raise FloatingPointError(result.reason)
        largest = max(_peak(record.gradients) for record in exact.values())
        # Use the largest loss scale at which the gradients fit fp16, up to the initial scale.
        fitting = 2.0 ** math.floor(math.log2(torch.finfo(torch.float16).max / (largest or 1.0)))
        scale = max(min(INITIAL, fitting), 1.0)
        readings, islands, hidden = {}, {}, None
        for name in HALVES:
            precision = choose_precision(name, runner.device)
            overflows = runner.probe(precision, None).failure is not None
            if name == "fp16" and not overflows:
                hidden = find_hidden_overflow(runner, precision)
            cure = list(hidden.islands) if hidden and name == "fp16" else []
            # Stop a hidden overflow first, or the layers after it would be blamed as inexact.
            with on_islands(recipe, cure), _recording(recipe, gradients=False) as rounded:
                runner.probe(precision, None)
            readings[name] = {
                layer: _read(record, rounded[layer], DTYPES[name], scale if name == "fp16" else 1)
                for layer, record in exact.items()
            }
            cure = find_islands(runner, precision) if overflows else cure
            islands[name] = _doubtful(readings[name], overflows) | dict.fromkeys(cure, "overflows")
    peaks = {name: _peak(x.outputs) for name, x in exact.items()}
    return Audit(scale, peaks, readings, islands, str(hidden) if hidden else None)


@contextmanager
def _recording(model: nn.Module, *, gradients: bool) -> Iterator[dict[str, _Record]]:
    records: dict[str, _Record] = defaultdict(_Record)

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
                records[name].outputs.append(tensor.detach().clone())
                if gradients and tensor.requires_grad:
                    tensor.register_hook(_appending(records[name].gradients))

    with ExitStack() as stack, plain_path():
        for name, module in model.named_modules():
            if name and (any(True for _ in module.parameters(False)) or not any(module.children())):
                stack.enter_context(module.register_forward_hook(functools.partial(keep, name)))
        yield records


def _appending(gradients: list[Tensor]) -> Callable[[Tensor | None], None]:
    return lambda gradient: gradients.extend([] if gradient is None else [gradient.clone()])


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten().float() for x in tensors]) if tensors else torch.zeros(0)


def _peak(tensors: Sequence[Tensor]) -> float:
    values = _joined(tensors).abs()
    return (
        max(values[values.isfinite()].topk(1).values.tolist()) if values.isfinite().any() else 0.0
    )


def _read(exact: _Record, rounded: _Record, dtype: torch.dtype, scale: float) -> Reading:
    want, got, gradients = map(_joined, (exact.outputs, rounded.outputs, exact.gradients))
    # Compare only finite values, so that a mask's -inf does not count as an error.
    error, real = math.inf, want.isfinite()
    if got.shape == want.shape and got[real].isfinite().all():
        error = float(
            (got - want)[real].double().norm() / want[real].double().norm().clamp_min(1e-30)
        )
    gradients = gradients[gradients != 0]
    lost = float(((gradients * scale).to(dtype) == 0).sum()) / max(len(gradients), 1)
    headroom = math.log2(torch.finfo(dtype).max) - math.log2(_peak(exact.outputs) or 1e-30)
    in_fp32 = bool(rounded.outputs) and all(x.element_size() >= 4 for x in rounded.outputs)
    return Reading(headroom, lost, error, in_fp32)


def _doubtful(readings: dict[str, Reading], overflows: bool) -> dict[str, str]:
    found, worst = {}, 0.0
    for name, reading in readings.items():
        if not reading.in_fp32:
            if 0 < reading.headroom < LEAST_HEADROOM:
                found[name] = "has little headroom"
            elif not overflows and reading.error > max(MOST_ERROR, _JUMP * worst):
                found[name] = "is inexact"
        worst = max(worst, reading.error)
    return found


def table(audit: Audit) -> str:
    width = max(map(len, audit.peaks)) + 1
    lines = [
        " " * (width + 10) + "".join(f"{f' {name} ':-^29}  " for name in HALVES),
        f"{'Layer':<{width}}{'Peak':>8}  " + f"{'Headroom':>9}{'Underflow':>11}{'Error':>9}  " * 2,
    ]
    for layer, peak in audit.peaks.items():
        readings = [audit.readings[name][layer] for name in HALVES]
        cells = (f"{x.headroom:9.1f}{x.underflow:11.2%}{x.error:9.1e}  " for x in readings)
        lines.append(
            f"{layer:<{width}}{peak:8.3g}  {''.join(cells)}{'in fp32' * readings[0].in_fp32}"
        )
    lines.append(
        "\nHeadroom is in doublings. Underflow is the share of gradients that round to 0, at a "
        f"loss scale of {audit.scale:g} for fp16.\nError is that of the output, relative to fp32. "
        "A layer marked `in fp32` gives fp32 already, and loses none of its gradients."
    )
    return "\n".join(line.rstrip() for line in lines)


def figure(audit: Audit) -> Figure:
    layers = list(audit.peaks)
    drawn = Figure(figsize=(11, 1.4 + 0.2 * len(layers)), layout="constrained")
    headroom, underflow, error = drawn.subplots(1, 3, sharey=True)
    for name, marker in zip(HALVES, "os", strict=True):
        readings, rows = [audit.readings[name][layer] for layer in layers], range(len(layers))
        style = {"marker": marker, "s": 18, "alpha": 0.75, "clip_on": False}
        headroom.scatter(
            [min(x.headroom, _MOST_HEADROOM) for x in readings], rows, label=name, **style
        )
        underflow.scatter([100 * x.underflow for x in readings], rows, **style)
        error.scatter(
            [min(max(x.error, 1e-6), 1) if math.isfinite(x.error) else 1 for x in readings],
            rows,
            **style,
        )
    headroom.axvline(LEAST_HEADROOM, color="red", linewidth=0.8)
    error.axvline(MOST_ERROR, color="red", linewidth=0.8)
    headroom.set_xlabel(f"Headroom in doublings, drawn up to {_MOST_HEADROOM}")
    underflow.set(xlabel="Gradients that underflow, %", xlim=(0, max(underflow.get_xlim()[1], 1)))
    error.set(xlabel="Error against fp32; 1 if not finite", xscale="log", xlim=(1e-6, 1))
    headroom.set_yticks(range(len(layers)), layers, fontsize=8, parse_math=False)
    headroom.set_ylim(len(layers) - 0.5, -0.5)
    for axis in (headroom, underflow, error):
        axis.grid(alpha=0.25)
    drawn.legend(loc="outside upper center", ncols=2, frameon=False)
    return drawn
