"""Two ranks under DistributedDataParallel. Each saves what it saw, and test_ddp.py judges that."""

import functools
import itertools
import json
import math
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ampkit import Loss, StepGuard
from ampkit.cli.hydra_app import compose
from ampkit.engine.distributed import joined
from ampkit.engine.recipe import load_split
from ampkit.engine.registry import recipe_class, typed
from tests.guard.foreign import Flow

PLACES = ("before", "forward", "after", "backward", "last in backward", "inf", "inf gradient")
# Each fault happens once, in half precision, so that every step is rescued. The first comes before
# DDP has ever averaged.
FAULTS = ("backward", None, *PLACES, None)
ODDITIES = ("unused here", "unused", "empty", "empty tensor", "last empty", "thawed", "many terms")
SMALL = {"bucket_cap_mb": 0.001}
WRAPS = {
    "no ddp": lambda net: net,
    "ddp": lambda net: DistributedDataParallel(net, **SMALL),
    "find unused": lambda net: DistributedDataParallel(net, find_unused_parameters=True, **SMALL),
    "views": lambda net: DistributedDataParallel(net, gradient_as_bucket_view=True, **SMALL),
    "two ddps and a rest": lambda net: net.wrap_parts(),
}
CASES = list(itertools.product(WRAPS, (1, 3)))


def fail(*_):
    raise FloatingPointError("injected")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(5, 16, sparse=True)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
        self.optional = nn.Linear(16, 16)
        self.frozen = nn.Parameter(torch.ones(16), requires_grad=False)

    def wrap_parts(self):
        for index in (1, 4):
            self.layers[index] = DistributedDataParallel(self.layers[index])
        return self

    def forward(self, x, event=None):
        if event == "last in backward":
            x = x.clone().requires_grad_() * 1
            x.register_hook(fail)
        x = x + self.table(torch.arange(len(x)) % 5) * self.frozen
        for index, layer in enumerate(self.layers):
            x = layer(x).float().tanh()
            if index == 2 and event == "forward":
                fail()
            if index == 2 and event in ("backward", "inf gradient"):
                x.register_hook(fail if event == "backward" else lambda g: g * math.inf)
        return x if event in ("unused", "unused here") else x + self.optional(x)


def micro_batches(model, step, rank, count, event=None):
    """Return the closures of one rank. Most events happen only in the last one of rank 1."""

    def closure(index, event):
        seed = torch.Generator().manual_seed(100 * step + 10 * rank + index)
        frames = 0 if event and "empty" in event else 3 + 4 * rank + index
        x = torch.randn(frames, 16, generator=seed)
        if event in PLACES and not torch.is_autocast_enabled("cpu"):
            event = None
        if event == "before":
            fail()
        if event == "thawed":
            getattr(model, "module", model).frozen.requires_grad_()
        with torch.autocast("cpu", enabled=False):
            loss = (model(x, event) - x).square().mean()
        getattr(model, "module", model).frozen.requires_grad_(event == "thawed")
        if event == "after":
            fail()
        terms = {"loss": loss * (math.inf if event == "inf" else 1)}
        terms |= {f"term {n}": loss * 0 for n in range(200 * (event == "many terms"))}
        return Loss(terms, torch.tensor(len(x)) if event == "empty tensor" else len(x))

    event = event if rank == 1 or event in ("unused", "thawed") else None
    in_all = event in ("unused", "unused here", "empty", "empty tensor", "thawed")
    events = [event if in_all or index == count - 1 else None for index in range(count)]
    return [functools.partial(closure, *pair) for pair in enumerate(events)]


def optimizer_for(model):
    dense = [x for name, x in model.named_parameters() if "table" not in name]
    sparse = getattr(model, "module", model).table.parameters()
    return torch.optim.SGD([{"params": dense, "weight_decay": 0.1}, {"params": sparse}], 0.1)


def guard_for(model, precision="bf16", **options):
    return StepGuard(model, optimizer_for(model), precision=precision, **options)


def weights(model):
    return [x.detach().clone() for x in model.parameters()]


def through_events(rank, wrap, count):
    model = WRAPS[wrap](Net())
    guard, log = guard_for(model, process_group=distributed.group.WORLD), []
    for step, event in enumerate(FAULTS + ODDITIES):
        if step % 2:
            model(torch.ones(1, 16))  # With no backward pass, as for logging.
        result = guard.step(micro_batches(model, step, rank, count, event))
        log.append((result.applied, result.retried, result.reason, result.loss, result.frames))
    return log, weights(model)


def beside_plain_ddp(rank):
    """Guarded steps with a comm hook, then a plain step, beside a copy that has no guard."""
    models = [DistributedDataParallel(Net(), **SMALL) for _ in range(2)]
    guarded, early = models[0], []

    def hook(group, bucket):
        early.append(guarded.module.layers[0].weight.grad is None)
        return allreduce_hook(group, bucket)

    guarded.register_comm_hook(None, hook)
    guard = guard_for(guarded, "fp32")
    for step in range(4):
        x = torch.randn(4, 16, generator=torch.Generator().manual_seed(2 * step + rank))
        for model in models:
            if model is guarded and step < 3:
                early.clear()
                with mock.patch("torch.distributed.distributed_c10d._object_to_tensor", fail):
                    guard.step(lambda: guarded(x).square().mean())  # noqa: B023
                sent_early = list(early)
                continue
            optimizer = optimizer_for(model)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return sent_early, *map(weights, models)


def accumulating_by_calls(rank):
    """Rank 1 meets a NaN that raises in the first micro-batch, and an overflow in the last."""
    torch.manual_seed(0)
    model, sent = DistributedDataParallel(Flow()), []
    model.register_comm_hook(
        None, lambda group, bucket: sent.append(1) or allreduce_hook(group, bucket)
    )
    guard, log = StepGuard(model, torch.optim.SGD(model.parameters(), 0.1)), []
    for index, gain in enumerate([math.nan, 1, 1e6]):
        x = torch.full((2, 4), float(gain if rank else 2))
        take = guard.step if index == 2 else functools.partial(guard.backward, last=False)
        result = take(lambda: model(x) / 100)  # noqa: B023
        log.append((result.skipped, result.accumulated, result.applied, bool(sent)))
    return log, weights(model)


def tied_and_refrozen(rank):
    """A sparse embedding is tied to a dense layer, and the frozen layer changes under a DDP."""
    torch.manual_seed(0)
    table, head = nn.Embedding(4, 4, sparse=True), nn.Linear(4, 4)
    head.weight = table.weight
    middle = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    model = nn.Sequential(table, DistributedDataParallel(middle), head)
    middle[0].requires_grad_()
    middle[1].requires_grad_(False)
    before = weights(model)
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), 0.1), precision="fp32")
    for _ in range(2):
        guard.step(lambda: model(torch.tensor([rank])).square().mean())
    return [not torch.equal(*x) for x in zip(before, weights(model), strict=True)], weights(model)


def slow_handler(rank):
    """Rank 1 takes longer over a fault than the gradients' group would wait."""
    model = Net()
    model.register_buffer("shared", torch.tensor(float(rank)))
    distributed.barrier()
    group = distributed.new_group(timeout=timedelta(seconds=2))
    guard = guard_for(model, process_group=group, on_fault=lambda _: time.sleep(3 * rank))
    return guard.step(micro_batches(model, 0, rank, 1, "inf")).applied, model.shared.item()


class FailingPartWay(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return fail() if self.calls == 40 else func(*args, **(kwargs or {}))


def recipe_through_faults(ranks, overrides, count):
    """Rank 1 meets each fault in its first micro-batch, and then each in its last."""
    config = typed(compose(overrides))
    kind = recipe_class(config.recipe)
    torch.manual_seed(0)
    recipe = kind(config, ranks.broadcast(ranks.is_main and kind.prepare(config)))
    clips, parameters = load_split(recipe, "train"), list(recipe.parameters())
    options = {"precision": "bf16", "diagnose": False, "process_group": distributed.group.WORLD}
    guard, log = StepGuard(recipe, torch.optim.SGD(parameters, 1e-3), **options), []

    def closure(index, event):
        event = event if ranks.rank == 1 and torch.is_autocast_enabled("cpu") else None
        if event == "before":
            fail()
        batch = recipe.collate([clips[(ranks.rank + index) % len(clips)]])
        with FailingPartWay() if event == "forward" else nullcontext():
            loss = recipe.loss(batch)
        if event == "backward":
            hooks.append(parameters[len(parameters) // 2].register_hook(fail_once))
        extra = {"injected": parameters[0].sum() * math.inf} if event == "inf" else {}
        return Loss({**loss.terms, **extra}, loss.frames)

    def fail_once(_):
        hooks.pop().remove()
        fail()

    hooks = []
    for where, event in itertools.product({0, count - 1}, ("before", "forward", "backward", "inf")):
        steps = [functools.partial(closure, i, i == where and event) for i in range(count)]
        result = guard.step(steps)
        log.append((result.applied, result.retried, result.reason.startswith("on rank 1, ")))
    return log, {name: x.clone() for name, x in recipe.state_dict().items()}


def main(folder, recipes):
    with joined(2) as ranks:
        seen = {case: through_events(ranks.rank, *case) for case in CASES}
        for overrides, count in itertools.product(recipes, (1, 2)):
            seen[overrides[0], count] = recipe_through_faults(ranks, overrides, count)
        seen["plain"] = beside_plain_ddp(ranks.rank)
        seen["calls"] = accumulating_by_calls(ranks.rank)
        seen["tied"] = tied_and_refrozen(ranks.rank)
        seen["slow"] = slow_handler(ranks.rank)
        torch.save(seen, folder / f"rank{ranks.rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
