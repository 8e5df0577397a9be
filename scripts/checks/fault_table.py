"""Inject each fault into both recipes in three precisions, beside torch's AMP tutorial loop.

    python scripts/checks/fault_table.py [--recipe NAME] [--precision NAME] [--fault TEXT]

Each row runs `ampkit-train` on a tiny model and the demo corpus, on the CPU, and then pastes each
remedy that it printed. The exit status is 1 unless every row has its right outcome.
"""

import argparse
import contextlib
import copy
import io
import itertools
import json
import re
import shlex
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from faults import CLIP, FAULTS, SECOND, Fault, with_fault
from torch.utils._pytree import tree_leaves

from ampkit import Recipe
from ampkit.cli import train
from ampkit.cli.shell import MISTAKE
from ampkit.engine import registry, trainer
from ampkit.engine.checkpoint import load_checkpoint
from ampkit.engine.distributed import ALONE
from ampkit.engine.loader import TrainLoader
from ampkit.engine.optim import ObjectiveOptimizers
from ampkit.engine.recipe import load_split
from ampkit.engine.registry import recipe_class, typed
from ampkit.engine.state import TrainingState
from ampkit.guard.verdict import StepResult
from ampkit.precision.emulation import emulated_half
from ampkit.precision.hardware import DTYPES

_WIDTHS = ("encoder", "prenet", "decoder", "attention", "postnet", "coarse")
_TINY = {
    "mdn_svs": ["model.width=16", "model.blocks=2", "data.batch_frames=1000"],
    "tacotron2": [*(f"model.{x}_width=8" for x in _WIDTHS), "model.r=8", "data.batch_frames=500"],
}
_MORE_STEPS = 24  # Over an epoch, so that the faulty clip comes round again.
_HARM = 0.03  # The share by which a final loss is worse than it would have been.
_YES = {True: "yes", False: "**no**"}


@dataclass(frozen=True)
class Row:
    right: str
    outcome: str
    blamed: bool
    unharmed: bool
    remedies: list[str]
    cured: bool
    tutorial: str
    output: str

    @property
    def passed(self) -> bool:
        return self.outcome == self.right and self.blamed and self.unharmed and self.cured


def try_fault(recipe: str, precision: str, fault: Fault, extra: Sequence[str] = ()) -> Row:
    kind = with_fault(recipe_class(recipe), fault, fp16=precision == "fp16")
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        settings = [f"recipe={recipe}", f"precision={precision}", "device=cpu", *_TINY[recipe]]
        settings += [f"train.max_steps={fault.steps}", "train.validate_every=1000", *extra]
        with _watching_weights() as harms, fault.during():
            status, output, summary = _train(kind, settings, "run")
        checkpoint = load_checkpoint(Path("run/checkpoints/last.pt"))
        blanks = {"layer": checkpoint["config"]["debug"]["fault_layer"], "term": SECOND[recipe][1]}
        named = [text.format(clip=f"Clips:    {CLIP}", **blanks) for text in fault.named]
        found = re.findall(r"ampkit-train run=run (.+)|Use (precision=\w+)", output)
        remedies = list(dict.fromkeys(map("".join, found)))
        needs_one = precision == "fp16" or fault.curable
        return Row(
            right=fault.right[precision != "fp16"],
            outcome=_outcome(status, output, summary),
            blamed=all(text in output for text in named),
            unharmed=not harms and _finite([checkpoint[x] for x in ("model", "ema", "optimizers")]),
            remedies=remedies,
            cured=bool(remedies) == needs_one
            and all(_cures(kind, x, checkpoint) for x in remedies),
            tutorial=_tutorial(fault, checkpoint, precision),
            output=output,
        )


@contextlib.contextmanager
def _watching_weights() -> Iterator[list[int]]:
    """List the steps that left anything non-finite, or that were skipped and yet changed a bit."""
    harms, attempt = list[int](), trainer.take_turn

    def watched(state: TrainingState, *arguments: Any) -> StepResult:
        before, applied = copy.deepcopy(state.recipe.state_dict()), False
        try:
            result = attempt(state, *arguments)
            applied = result.applied
            return result
        finally:
            after = state.recipe.state_dict()
            same = all(torch.equal(before[key], after[key]) for key in before)
            if not (_finite([after]) if applied else same):
                harms.append(state.counters.attempted)

    with mock.patch.object(trainer, "take_turn", watched):
        yield harms


def _train(kind: type[Recipe], settings: Sequence[str], run: str) -> tuple[int, str, Any]:
    with (
        mock.patch.object(registry, "recipe_class", return_value=kind),
        contextlib.redirect_stdout(output := io.StringIO()),
        contextlib.redirect_stderr(output),
    ):
        status = train.main([*settings, f"run={run}"])
    if status == MISTAKE:
        sys.exit(output.getvalue())
    return status, output.getvalue(), json.loads(Path(run, "summary.json").read_text())


def _outcome(status: int, output: str, summary: dict[str, Any]) -> str:
    if status:
        return "stopped" if summary["status"] == "diverged" else "failed"
    if summary["rollbacks"]:
        return "rolled back"
    if summary["steps_skipped"]:
        return "skipped"
    if "was rescued" in output:
        return "rescued"
    return "warned" if "underflow" in output else "unnoticed"


def _cures(kind: type[Recipe], remedy: str, before: dict[str, Any]) -> bool:
    """Resume a copy with the remedy and with healing off, so that only the remedy can help."""
    shutil.rmtree("copy", ignore_errors=True)
    shutil.copytree("run", "copy")
    limit = f"train.max_steps={before['steps_attempted'] + _MORE_STEPS}"
    unhealed = ["guard.promote=false", "guard.quarantine=0"]
    status, output, summary = _train(kind, [*shlex.split(remedy), limit, *unhealed], "copy")
    progressed = summary["steps_applied"] == before["progress"]["applied"] + _MORE_STEPS
    return progressed and not (status or re.search("was rescued|underflow", output))


def _tutorial(fault: Fault, checkpoint: dict[str, Any], precision: str) -> str:
    """Say what torch's own loop makes of the fault."""
    with fault.during():
        outcome, loss = _stock_loop(fault, checkpoint, precision)
    if not fault.finite or outcome.startswith("**"):
        return outcome
    _, calm = _stock_loop(Fault("None", fault.right, (), steps=fault.steps), checkpoint, precision)
    ending = f"ends at a loss of {loss:.3g}, against {calm:.3g}"
    return f"{outcome}; " + (ending if loss <= calm + _HARM * abs(calm) else f"**{ending}**")


def _stock_loop(fault: Fault, checkpoint: dict[str, Any], precision: str) -> tuple[str, float]:
    """Run the same model and batches through autocast and one GradScaler, as torch's docs do.

    Returns what became of the run, and the median loss of its last steps.
    """
    config, steps, losses = typed(checkpoint["config"]), fault.steps, []
    kind = with_fault(recipe_class(config.recipe), fault, fp16=precision == "fp16")
    torch.manual_seed(0)
    recipe, position, updates = kind(config, checkpoint["prepared"]), 0, 0
    optimizers = ObjectiveOptimizers(recipe, config.optimizer).values()
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    with contextlib.redirect_stdout(io.StringIO()), emulated_half():
        feed = TrainLoader(
            load_split(recipe, "train"), recipe.collate, torch.device("cpu"), config, ALONE
        )
        for step in range(steps):
            recipe.set_step(step)
            ((_, batch, *_),), position = feed.draw(position, ())
            recipe.zero_grad()
            with (
                torch.autocast("cpu", DTYPES[precision])
                if precision != "fp32"
                else contextlib.nullcontext()
            ):
                loss = torch.stack(list(recipe.loss(batch).terms.values())).sum()
            losses.append(loss.item())
            scale = scaler.get_scale()
            scaler.scale(loss).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            updates += scaler.get_scale() >= scale
    harm = _harm(recipe, optimizers)
    skips = f"{steps - updates} of {steps} skipped silently, scale {scaler.get_scale():.3g}"
    return harm or (skips if updates < steps else "unnoticed"), statistics.median(losses[-20:])


def _harm(recipe: Recipe, optimizers: Iterable[torch.optim.Optimizer]) -> str | None:
    if not _finite(recipe.parameters()):
        return "**weights NaN**"
    if not _finite(recipe.buffers()):
        return "**statistics ruined**"
    if not _finite([optimizer.state_dict() for optimizer in optimizers]):
        return "**Adam's state inf**"
    if not any(x.grad is not None and x.grad.any() for x in recipe.parameters()):
        return "**gradients 0, silently**"
    return None


def _finite(things: Iterable[Any]) -> bool:
    tensors = (x for x in tree_leaves(list(things)) if isinstance(x, torch.Tensor))
    return all(tensor.isfinite().all() for tensor in tensors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--recipe", nargs="+", default=list(_TINY), choices=list(_TINY))
    parser.add_argument(
        "--precision", nargs="+", default=["fp16", "bf16", "fp32"], choices=list(DTYPES)
    )
    parser.add_argument("--fault", default="", help="only the faults with this in their name")
    parser.add_argument("--verbose", action="store_true", help="print the output of a wrong row")
    options, wrong = parser.parse_args(), 0
    headings = "Fault|Recipe|Precision|Right|ampkit|Blamed|Unharmed|Remedy|Works|Tutorial loop"
    print(f"| {headings.replace('|', ' | ')} |\n{'|---' * 10}|")
    faults = [fault for fault in FAULTS if options.fault in fault.name]
    for fault, recipe, precision in itertools.product(faults, options.recipe, options.precision):
        row = try_fault(recipe, precision, fault)
        keys = ", ".join(dict.fromkeys(f"`{x.partition('=')[0]}`" for x in row.remedies))
        remedy = [keys or "none", _YES[row.cured] if keys or not row.cured else ""]
        cells = [fault.name, recipe, precision, row.right, row.outcome, _YES[row.blamed]]
        print(f"| {' | '.join([*cells, _YES[row.unharmed], *remedy, row.tutorial])} |", flush=True)
        wrong += not row.passed
        if options.verbose and not row.passed:
            print(row.output)
    print(f"\n{wrong} rows are wrong.")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
