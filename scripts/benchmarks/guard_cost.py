"""Time a healthy guarded step against a bare AMP loop's, for a recipe at its default size.

    python scripts/benchmarks/guard_cost.py recipe=tacotron2 data.root=DIR [--rounds 60]

Both loops step one model on the same batches with the same clipping, at a learning rate near 0.
They take turns at going first, and the figure is the median of the ratios.
"""

import argparse
import contextlib
import statistics
import time
from functools import partial

import torch

from ampkit import StepGuard
from ampkit.cli.hydra_app import compose
from ampkit.cli.overrides import for_hydra
from ampkit.data.dataset import Batch
from ampkit.engine.distributed import ALONE
from ampkit.engine.loader import TrainLoader
from ampkit.engine.optim import ObjectiveOptimizers
from ampkit.engine.recipe import load_split
from ampkit.engine.registry import recipe_class, typed
from ampkit.precision.emulation import emulated_half
from ampkit.precision.hardware import DTYPES, choose_device, choose_precision

_WARM_UP = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=60)
    options, arguments = parser.parse_known_args()
    config = typed(compose(["optimizer.lr=1e-7", *(for_hydra(x, sweep=False) for x in arguments)]))
    kind, device = recipe_class(config.recipe), choose_device(config.device)
    precision, clip = choose_precision(config.precision, device), config.guard.max_grad_norm
    recipe = kind(config, kind.prepare(config)).to(device)
    recipe.set_step(config.train.max_steps)
    optimizers = ObjectiveOptimizers(recipe, config.optimizer)
    guard = StepGuard(recipe, optimizers, precision=precision.name, max_grad_norm=clip)
    scaler = torch.amp.GradScaler(device.type, enabled=precision.name == "fp16")
    half = precision.name != "fp32"

    def guarded(batch: Batch) -> None:
        guard.step(partial(recipe.loss, batch))

    def bare(batch: Batch) -> None:
        recipe.zero_grad()
        with emulated_half() if precision.emulated else contextlib.nullcontext():
            with torch.autocast(device.type, DTYPES[precision.name] if half else None, half):
                loss = torch.stack(list(recipe.loss(batch).terms.values())).sum()
            scaler.scale(loss).backward()
        for optimizer in optimizers.values():
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip or torch.inf)
            scaler.step(optimizer)
        scaler.update()

    feed, position = (
        TrainLoader(load_split(recipe, "train"), recipe.collate, device, config, ALONE),
        0,
    )
    times: dict[object, list[float]] = {guarded: [], bare: []}
    for number in range(_WARM_UP + options.rounds):
        (named, *_), position = feed.draw(position, ())
        bare(named.batch)  # Untimed: kernels are prepared for each new shape.
        for loop in list(times)[:: 1 if number % 2 else -1]:
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            (guarded if loop is guarded else bare)(named.batch)
            torch.get_device_module(device).synchronize()
            times[loop].append(time.perf_counter() - start)
    ours, theirs = times[guarded][_WARM_UP:], times[bare][_WARM_UP:]
    low, middle, high = statistics.quantiles(x / y - 1 for x, y in zip(ours, theirs, strict=True))
    print(
        f"{config.recipe} in {precision.name} on {device}: the bare step takes "
        f"{1000 * statistics.median(theirs):.0f} ms, and the guard adds {middle:+.1%} "
        f"(quartiles {low:+.1%} to {high:+.1%}) over {options.rounds} rounds."
    )


if __name__ == "__main__":
    main()
