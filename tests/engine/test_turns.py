"""The random numbers of a step's turns."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch import nn

from ampkit import Loss
from ampkit.data.loader import NamedBatch
from ampkit.engine.state import TrainingState
from ampkit.engine.trainer import take_turn, train_step
from tests.engine.toy import Toy, configure


class Drawing(Toy):
    """Notes what each of its parts draws. Its half-precision passes overflow."""

    def __init__(self, config, prepared):
        super().__init__(config, prepared)
        self.critic, self.drawn = nn.Linear(3, 1), defaultdict(list)

    def objectives(self):
        return {"critic": self.critic}

    def turns(self):
        return {"critic": lambda batch: self._loss("critic", self.critic, batch)}

    def shared_forward(self, batch):
        self.drawn["shared", batch["number"]].append(torch.rand(()).item())
        return {"x": torch.ones(2, 3)}

    def loss(self, batch):
        return self._loss("main", self.net[0], batch)

    def _loss(self, turn, layer, batch):
        self.drawn[turn, batch["number"]].append(torch.rand(()).item())
        return Loss({"x": layer(1e6 * batch["x"]).float().mean()}, 2)


@pytest.mark.parametrize("count", [1, 2])
def test_each_part_draws_its_own_numbers_and_the_same_in_a_retry_and_a_probe(count):
    recipe = Drawing(configure(), {})
    state = TrainingState(recipe, recipe.config, "fp16")

    def run_turn(step):
        result = take_turn(state, step)
        for each in (step, replace(step, shared={})):
            assert state.guards[step.turn].probe(each.closures()).finite
        return result

    batches = [NamedBatch([], {"number": n}, []) for n in range(count)]
    assert train_step(state, batches, run_turn).retried
    assert all(len(x) >= 4 and len(set(x)) == 1 for x in recipe.drawn.values())
    assert len({x[0] for x in recipe.drawn.values()}) == 3 * count
