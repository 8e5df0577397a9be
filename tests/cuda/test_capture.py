"""A turn's first pass, up to its one host sync, is fit to be captured as a CUDA graph.

The simulator records the pass on one batch, and replays those very operations on another.
"""

import copy
import sys
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from workloads import WHOLE_SINGING, WORKLOADS

from ampkit.data.loader import NamedBatch
from ampkit.engine.state import TrainingState
from ampkit.engine.trainer import take_turn, train_step

simulator = sys.modules.get("tests.cuda.simulator")
pytestmark = pytest.mark.skipif(not simulator, reason="needs the simulated CUDA device")

CUDA = torch.device("cuda")
_WIDTHS = ("encoder", "decoder", "postnet", "coarse", "prenet", "attention")
RECIPES = {
    "mdn_svs": (WHOLE_SINGING, 40, ["model.width=8", "model.blocks=2", "model.pitch_width=4"]),
    "tacotron2": (WORKLOADS["tacotron2_ddc"], 24, [f"model.{x}_width=8" for x in _WIDTHS]),
    "vocoder": (
        WORKLOADS["vocoder"],
        16,
        [
            *(f"model.{x}=1" for x in ("blocks", "pitch_blocks")),
            *(f"model.{x}=4" for x in ("width", "pitch_width", "critic_width")),
        ],
    ),
}


class Turn(NamedTuple):
    """One turn as it ran: what it started from, its pass, and what that left."""

    weights: dict[str, Tensor]
    seed: int
    launches: list
    numbers: Tensor  # What the host read.
    gradients: list[Tensor]  # Before clipping.
    addresses: list[int]


def another(batch):
    """Return a batch of the same shapes, with other values and other lengths."""
    other = {k: x.roll(5) if torch.is_tensor(x) else x for k, x in batch.items()}
    if "lengths" in batch:
        other["lengths"] = batch["lengths"] + torch.tensor([-7, 7]).cuda()
        other["longest"] = batch["longest"] + 7
    for key in batch.keys() & {"mel_lengths", "text_lengths"}:
        other[key] = batch[key] - torch.tensor([0, 3]).cuda()
    return other


def recorded_step(state, batch, monkeypatch):
    turns, seeds, seed_all = [], [], torch.cuda.manual_seed_all

    def run_turn(micro_batches):
        weights, gradients = copy.deepcopy(state.recipe.state_dict()), []
        optimizers = [state.optimizers[x] for x in state.objectives[micro_batches.turn]]

        def keep(optimizer, *_):
            found = (x.grad for group in optimizer.param_groups for x in group["params"])
            gradients.extend(x for x in found if x is not None)

        def seed(value):
            assert not launches, "The pass seeds a generator."
            seeds.append(value)
            seed_all(value)

        hooks = [x.register_step_pre_hook(keep) for x in optimizers]
        simulator.syncs.clear()
        with monkeypatch.context() as patch, simulator.recording() as launches:
            patch.setattr(torch.cuda, "manual_seed_all", seed)
            result = take_turn(state, micro_batches)
        for hook in hooks:
            hook.remove()
        assert (result.applied, result.retried, simulator.syncs) == (True, False, ["copy to cpu"])
        # The first operation that has a tensor of the host's must be the read that ends the pass.
        end = next(n for n, x in enumerate(launches) if _touches_host(x))
        target, numbers = launches[end].arguments[0][:2]
        assert (launches[end].name, target.is_cpu) == ("copy_", True)
        assert target.tolist() == numbers.tolist()
        copies, addresses = [x.clone() for x in gradients], [x.data_ptr() for x in gradients]
        turns.append(
            (Turn(weights, seeds[-1], launches[:end], numbers, copies, addresses), gradients)
        )
        return result

    train_step(state, [NamedBatch([], batch, [])], run_turn)
    return turns


def _touches_host(launch):
    return any(torch.is_tensor(x) and x.is_cpu and x.dim() for x in tree_leaves(launch.arguments))


def signature(launch):
    """Return all that a graph freezes: the operation, its shapes, and the host's scalars."""

    def describe(x):
        return (x.shape, x.stride(), x.dtype) if x.is_cuda else x.tolist()

    return launch.name, repr(tree_map_only(Tensor, describe, launch.arguments))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_pass_that_is_replayed_on_another_batch_gives_its_gradients(name, precision, monkeypatch):
    workload, frames, tiny = RECIPES[name]
    recipe = workload.recipe(*tiny, "guard.max_grad_norm=null", "scheduler.warmup=0").to(CUDA)
    state, batch = (
        TrainingState(recipe, recipe.config, precision),
        workload.batch((2, frames), CUDA),
    )
    other = another(batch)

    def set_scale(scale):
        for guard in state.guards.values():
            guard.load_state_dict(guard.state_dict() | {"scale": scale})

    set_scale(2.0)
    # The first step also makes whatever is made only once.
    train_step(state, [NamedBatch([], batch, [])], lambda x: take_turn(state, x))
    captured = recorded_step(state, batch, monkeypatch)
    set_scale(8.0)
    eager = recorded_step(state, other, monkeypatch)

    for key, x in batch.items():
        if torch.is_tensor(x):
            x.copy_(other[key])
    for (graph, gradients), (turn, _) in zip(captured, eager, strict=True):
        assert list(map(signature, graph.launches)) == list(map(signature, turn.launches))
        assert graph.addresses == turn.addresses
        assert not all(map(torch.equal, graph.gradients, turn.gradients))
        recipe.load_state_dict(turn.weights)
        for gradient in gradients:
            gradient.fill_(torch.nan)
        torch.cuda.manual_seed_all(turn.seed)
        for launch in graph.launches:
            launch.replay()
        torch.testing.assert_close(gradients, turn.gradients, rtol=0, atol=0)
        assert graph.numbers.tolist() == turn.numbers.tolist()
