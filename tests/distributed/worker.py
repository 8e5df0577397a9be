"""What each of two ranks does. It saves what it saw, and test_ranks.py judges that."""

import contextlib
import math
import signal
import sys
from pathlib import Path

import torch
from blow_up_check import surge
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ampkit import Loss, StepGuard
from ampkit.engine import run as engine
from ampkit.engine.distributed import joined
from tests.engine.toy import Toy, run


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def data(step, rank):
    """The ranks have unequal numbers of frames."""
    return torch.randn(3 + 4 * rank, 4, generator=torch.Generator().manual_seed(2 * step + rank))


def regression(model, x):
    return Loss({"error": (model(x).float() - x[:, :1]).square().mean() / 100}, len(x))


def bare_guard(rank, precision):
    """Rank 1 alone meets each kind of fault in turn."""
    model = DistributedDataParallel(network())
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), 1.0), precision=precision)
    faults = {
        1: lambda x: regression(model, x * math.nan),
        2: lambda x: regression(model, x @ torch.linalg.cholesky(torch.zeros(4, 4))),
        3: lambda x: regression(model, x).terms["error"] + math.nan,
        4: lambda x: regression(model, x[:, :3]),
    }
    outcomes = []
    for step in range(7):
        closure = faults.get(step * rank, lambda x: regression(model, x))
        try:
            result = guard.step(lambda: closure(data(step, rank)))  # noqa: B023
            outcomes.append((result.applied, result.loss if result.applied else result.diagnosis))
        except RuntimeError as error:
            outcomes.append((None, str(error)))
    return outcomes, model.module.state_dict()


def vits_shaped(wrap, rank):
    """One generator pass, outside both closures, feeds the critic's step and then its own."""
    torch.manual_seed(0)
    generator = wrap(nn.Linear(3, 3))
    critic = wrap(nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)))
    guards = [
        StepGuard(part, torch.optim.Adam(part.parameters(), 0.02, (0.5, 0.9)))
        for part in (critic, generator)
    ]
    torch.manual_seed(rank)
    gains, log = {("critic", 20): 1e6, ("critic", 25): math.nan, ("generator", 30): math.nan}, []

    def judge(x, side):
        gain = gains.get((side, step), 1.0) if rank == 1 else 1.0
        return critic(x * gain / gain).float()

    def critic_loss():
        return (judge(x + 2, "critic") - 1).square().mean() + judge(
            fake.detach().float(), "critic"
        ).square().mean()

    for step in range(150):  # noqa: B007
        x = torch.randn(16, 3)
        with torch.autocast("cpu", torch.float16):
            fake = generator(x)
        first = guards[0].step(critic_loss)
        second = guards[1].step(lambda: (judge(fake, "generator") - 1).square().mean())  # noqa: B023
        log.append([(result.applied, result.reason) for result in (first, second)])
    return log, fake.float().mean().item(), [*generator.parameters(), *critic.parameters()]


class Sided(Toy):
    """Faults that only one rank meets."""

    def tamper(self, x):
        if torch.distributed.get_rank() == 1:
            if self.applied == 2 and not hasattr(self, "seen"):
                self.seen = True
                raise FloatingPointError("only once")
            if self.applied == 5:
                return x * 1e6
            if self.applied == 11:
                signal.raise_signal(signal.SIGTERM)
        return x

    def dataset(self, split):
        items = super().dataset(split)
        items[3]["x"][0, 0] += math.nan if split == "train" else 0
        return items


def trainer(ranks, folder, kind, *overrides):
    made = []

    class Watched(kind):
        def __init__(self, config, prepared):
            super().__init__(config, prepared)
            made.append(self)

    if ranks.is_main:
        run(folder, *overrides, kind=Watched, ranks=ranks)
    else:
        engine.follow(lambda _: Watched, ranks)
    return made[0].state_dict()


def main(folder):
    with joined(2) as ranks, contextlib.chdir(folder):
        seen = {name: bare_guard(ranks.rank, name) for name in ("fp32", "fp16")}
        seen["vits"] = vits_shaped(DistributedDataParallel, ranks.rank)
        seen["plain"] = trainer(ranks, "plain", Toy, "train.max_steps=6", "optimizer=sgd")
        seen["sided"] = trainer(ranks, "sided", Sided, "precision=fp16")
        with surge(start=40):
            limits = ["train.max_steps=90", "train.checkpoint_every=10", "optimizer.lr=0.01"]
            seen["surged"] = trainer(ranks, "surged", Toy, *limits)
        torch.save(seen, f"rank{ranks.rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
