"""Time the singing recipe's whole guarded step, on the fast path and on the plain one.

    python scripts/step_speed.py [--device cuda] [--rounds 40]

The batch is 8 clips of 1,000 frames, with 86 inputs and 199 outputs. A step is forward, backward,
the verdict, clipping and AdamW. The variants take turns, so that each ratio is taken between
steps that ran moments apart. Run it on an idle machine.
"""

import argparse
import logging
import statistics
import time
from collections.abc import Callable

import torch

from ampkit import StepGuard
from ampkit.cli.composing import compose
from ampkit.cli.resuming import typed
from ampkit.engine.optim import make_optimizers
from ampkit.precision.hardware import choose_device, choose_precision
from ampkit.precision.path import plain_path
from ampkit.recipes import recipe_class

CLIPS, FRAMES, INPUTS, OUTPUTS = 8, 1000, 86, 199
WARM_UP = 3


def make_step(device: torch.device, precision: str, plain: bool) -> Callable[[], float]:
    """Return a function that takes one step, and gives its seconds."""
    torch.manual_seed(0)
    config = typed(compose(["recipe=mdn_svs"]))
    sizes = {"inputs": INPUTS, "outputs": OUTPUTS}
    prepared = {name: {"mean": [0.0] * n, "std": [1.0] * n} for name, n in sizes.items()}
    recipe = recipe_class("mdn_svs")(config, prepared).to(device)
    optimizer = make_optimizers(recipe, config.optimizer)
    guard = StepGuard(recipe, optimizer, precision=precision, max_grad_norm=1.0)
    batch = {
        "inputs": torch.rand(CLIPS * FRAMES, INPUTS, device=device),
        "targets": torch.randn(CLIPS * FRAMES, OUTPUTS, device=device),
        "lengths": torch.full((CLIPS,), FRAMES, device=device),
        "longest": FRAMES,
    }

    def step() -> float:
        start = time.perf_counter()
        with plain_path(plain):
            result = guard.step(lambda: recipe.loss(batch))
        torch.get_device_module(device).synchronize()
        if result.retried or not result.applied:
            raise SystemExit(
                f"A {precision} step was not clean, so its time is void: {result.reason}"
            )
        return time.perf_counter() - start

    return step


def spread(values: list[float], digits: int) -> str:
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--device", default="cpu", type=choose_device)
    parser.add_argument("--rounds", default=40, type=int)
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # The table says what is emulated.

    auto = choose_precision("auto", args.device).name
    steps = {"plain fp32": make_step(args.device, "fp32", plain=True)}
    for name in ("fp32", "bf16", "fp16"):
        note = ", emulated" * choose_precision(name, args.device).emulated + ", auto" * (
            name == auto
        )
        steps[f"fast {name}{note}"] = make_step(args.device, name, plain=False)
    rounds = [[step() for step in steps.values()] for _ in range(WARM_UP + args.rounds)][WARM_UP:]

    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else cpu
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"Medians of {args.rounds} rounds, with quartiles.\n")
    print("| Path | Milliseconds | Times as fast as plain fp32 | Time over fast fp32 |")
    print("|---|---|---|---|")
    for i, name in enumerate(steps):
        milliseconds = spread([1000 * times[i] for times in rounds], 0)
        speed = spread([times[0] / times[i] for times in rounds], 2)
        cost = spread([times[i] / times[1] for times in rounds], 2)
        print(f"| {name} | {milliseconds} | {speed} | {cost} |")


if __name__ == "__main__":
    main()
