"""Time a guarded step on several ranks against plain DistributedDataParallel's.

    torchrun --nproc-per-node=2 scripts/benchmarks/ddp_cost.py recipe=tacotron2 data.root=DIR

Each loop steps its own copy of the model, in fp32, on the same batches with the same clipping. They
take turns at going first, and the figure is the median of the ratios.
"""

import argparse
import copy
import os
import statistics
import time
from functools import partial

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ampkit import Recipe, StepGuard
from ampkit.cli.hydra_app import compose
from ampkit.cli.overrides import for_hydra
from ampkit.config.sections import RunConfig
from ampkit.data.dataset import Batch
from ampkit.engine.distributed import Ranks, joined
from ampkit.engine.loader import TrainLoader
from ampkit.engine.optim import ObjectiveOptimizers
from ampkit.engine.recipe import load_split
from ampkit.engine.registry import recipe_class, typed
from ampkit.precision.hardware import set_up

_WARM_UP = 4


class TotalLoss(nn.Module):
    """A recipe's loss as a forward pass, which is what DDP wraps."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe

    def forward(self, batch: Batch) -> Tensor:
        return torch.stack(list(self.recipe.loss(batch).terms.values())).sum()


def compare(config: RunConfig, ranks: Ranks, rounds: int) -> str:
    device, _ = set_up(config.device, "fp32")
    group, kind = ranks.gradient_group(device), recipe_class(config.recipe)
    torch.manual_seed(0)
    recipe = kind(config, ranks.broadcast(ranks.is_main and kind.prepare(config))).to(device)
    recipe.set_step(config.train.max_steps)
    twin, clip = copy.deepcopy(recipe), config.guard.max_grad_norm
    ours, theirs = (ObjectiveOptimizers(x, config.optimizer) for x in (recipe, twin))
    guard = StepGuard(recipe, ours, precision="fp32", max_grad_norm=clip, process_group=group)

    ddp = DistributedDataParallel(TotalLoss(twin), process_group=group)

    def guarded(batch: Batch) -> None:
        guard.step(partial(recipe.loss, batch))

    def plain(batch: Batch) -> None:
        twin.zero_grad()
        ddp(batch).backward()
        for optimizer in theirs.values():
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip or torch.inf)
            optimizer.step()

    def seconds(loop: str, batch: Batch) -> float:
        """Return the time of the slowest rank."""
        distributed.barrier()
        start = time.perf_counter()
        (guarded if loop == "guarded" else plain)(batch)
        torch.get_device_module(device).synchronize()
        return max(ranks.gather(time.perf_counter() - start))

    loader = TrainLoader(load_split(recipe, "train"), recipe.collate, device, config, ranks)
    position, times = 0, []
    for number in range(_WARM_UP + rounds):
        (named, *_), position = loader.draw(position, ())
        seconds("plain", named.batch)  # Untimed: kernels are prepared for each new shape.
        order = ("plain", "guarded")[:: 1 if number % 2 else -1]
        times.append({loop: seconds(loop, named.batch) for loop in order})
    times = times[_WARM_UP:]
    low, middle, high = statistics.quantiles(x["guarded"] / x["plain"] - 1 for x in times)
    return (
        f"{config.recipe} on {ranks.size} ranks: plain DDP's step takes "
        f"{1000 * statistics.median(x['plain'] for x in times):.0f} ms, and the guard adds "
        f"{middle:+.1%} (quartiles {low:+.1%} to {high:+.1%}) over {rounds} rounds."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=40)
    options, arguments = parser.parse_known_args()
    size = int(os.environ.get("WORLD_SIZE", "1"))
    if size < 2:
        parser.error("Start this with torchrun, on two ranks or more.")
    config = typed(compose(["optimizer.lr=1e-7", *(for_hydra(x, sweep=False) for x in arguments)]))
    with joined(size) as ranks:
        result = compare(config, ranks, options.rounds)
        if ranks.is_main:
            print(result)


if __name__ == "__main__":
    main()
