"""The guard on DistributedDataParallel's own reducer."""

import itertools
import json
import sys

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ampkit import StepGuard
from ampkit import torch_private as private
from tests.distributed import ddp_worker as worker
from tests.distributed.launch import torchrun
from tests.helpers import TINY, TINY_SPEECH, assert_same


@pytest.mark.slow
def test_two_ranks(tmp_path, songs, sentences, cache):
    """These checks share one test because launching the ranks takes most of their time."""
    recipes = [
        ["recipe=mdn_svs", f"data.root={songs}", f"data.cache={cache}", *TINY],
        ["recipe=tacotron2", f"data.root={sentences}", f"data.cache={cache}", *TINY_SPEECH],
    ]
    result = torchrun("tests.distributed.ddp_worker", tmp_path, json.dumps(recipes))
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    for wrap, count in worker.CASES:
        assert_same(first[wrap, count], second[wrap, count])
        check_against_one_process(wrap, count, *first[wrap, count])

    for case in itertools.product((overrides[0] for overrides in recipes), (1, 2)):
        assert_same(first[case], second[case])
        assert first[case][0] == [(True, True, True)] * 4 * case[1], case

    sent_early, guarded, plain = first["plain"]
    assert sum(sent_early) > len(sent_early) / 2 > 1, "The user's hook sends during backward."
    assert_same(guarded, plain)
    assert_same(guarded, second["plain"][1])

    assert_same(first["calls"], second["calls"])
    skipped, accumulated, applied = first["calls"][0]
    assert (skipped, accumulated) == ((True, False, False, False), (False, True, False, False))
    assert applied == (False, False, True, True), "Only the last micro-batch is averaged."

    assert_same(first["tied"], second["tied"])
    assert first["tied"][0] == [True, True, True, False, False, True]

    assert first["slow"] == second["slow"] == (True, 0.0)


def check_against_one_process(wrap, count, log, weights):
    model = worker.Net()
    guard = worker.guard_for(model, "fp32")
    for step, event in enumerate(worker.FAULTS + worker.ODDITIES):
        applied, retried, reason, loss, frames = log[step]
        case = f"{wrap}, {count} micro-batches, step {step}: {event}"
        assert (applied, retried) == (True, event in worker.PLACES), (case, reason)
        assert not retried or reason.startswith("on rank 1, "), (case, reason)
        closures = [x for r in (0, 1) for x in worker.micro_batches(model, step, r, count, event)]
        alone = guard.step(closures)
        assert (loss, frames) == (pytest.approx(alone.loss, rel=1e-5), alone.frames), case
    torch.testing.assert_close(weights, worker.weights(model))


@pytest.fixture
def one_rank(monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_torchs_private_reducer_calls_do_what_the_guard_expects():
    model = nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    ddp = DistributedDataParallel(model)
    model.bias.requires_grad_()
    assert [x is model.weight for x in private.ddp_parameters(ddp)] == [True]
    private.fill_buckets_in_order(ddp)
    assert ddp.reducer._rebuild_buckets()
    holder, tensor = nn.Module(), torch.ones(1, requires_grad=True)
    private.set_own_parameters(holder, [tensor])
    assert next(holder.parameters()) is tensor

    ddp = DistributedDataParallel(nn.Linear(2, 2))
    ddp(torch.ones(2))
    ddp.module.bias.sum().backward()  # The weight's gradient never comes.
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        private.rebuild_buckets(ddp)
    private.reset_reducer(ddp)
    private.rebuild_buckets(ddp)


@pytest.mark.usefixtures("one_rank")
def test_a_static_graph_is_refused():
    ddp = DistributedDataParallel(nn.Linear(2, 2), static_graph=True)
    with pytest.raises(ValueError, match="Drop static_graph"):
        StepGuard(ddp, torch.optim.SGD(ddp.parameters(), 0.1))
