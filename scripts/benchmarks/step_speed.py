"""Time the singing recipe's whole guarded step, on the fast path and on the plain one.

    python scripts/benchmarks/step_speed.py [--device cuda] [--rounds 40]

The batch and the step are those of benchmark.py. The variants take turns, so that each ratio is
taken between steps that ran moments apart. Run it on an idle machine.
"""

import argparse
import logging
import statistics
from collections.abc import Callable
from functools import partial

import torch
from workloads import WORKLOADS, our_step, seconds_of

from ampkit.precision.hardware import choose_device, choose_precision

WARM_UP = 3


def make_step(device: torch.device, precision: str, plain: bool) -> Callable[[], float]:
    """Return a function that takes one step and returns its duration in seconds."""
    workload = WORKLOADS["mdn_svs"]
    batch = workload.batch(workload.size(device), device)
    step = our_step(workload.recipe(f"debug.plain_path={plain}").to(device), batch, precision)
    return partial(seconds_of, step, device)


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
        note = ""
        if choose_precision(name, args.device).emulated:
            note += ", emulated"
        if name == auto:
            note += ", auto"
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
