"""What the guard and the trainer add to a step's operations, on the simulated device."""

import sys

import pytest
import torch
from torch import nn
from workloads import our_step

from ampkit import Loss
from tests.engine.toy import Toy, configure

simulator = sys.modules.get("tests.cuda.simulator")
pytestmark = pytest.mark.skipif(not simulator, reason="needs the simulated CUDA device")


class Wide(Toy):
    """Has `size` parameters, buffers of two types, and loss terms. Each term launches one `sum`."""

    def __init__(self, config, size):
        super().__init__(config, {})
        self.net = nn.ParameterList(torch.ones(3) for _ in range(size))
        for n in range(size):
            self.register_buffer(f"mean{n}", torch.zeros(2, 2))
            self.register_buffer(f"count{n}", torch.tensor(0))

    def loss(self, batch):
        return Loss({str(n): x.sum() for n, x in enumerate(self.net)}, batch["frames"])


@pytest.mark.parametrize(("precision", "most"), [("fp32", 26), ("bf16", 26), ("fp16", 31)])
def test_the_harness_adds_few_operations_and_one_sync_whatever_the_model(precision, most):
    counts = []
    for size in (2, 30):
        recipe = Wide(configure(), size).cuda()
        step = our_step(recipe, {"frames": torch.tensor(5).cuda()}, precision)
        step()
        simulator.launches.clear()
        simulator.syncs.clear()
        step()
        assert len(simulator.syncs) == 1
        assert simulator.launches["_foreach_lerp_"] == 1  # The weight average is on.
        counts.append(simulator.launches.total() - 2 * size)  # A sum, and its gradient's copy.
    assert counts[0] == counts[1] <= most, simulator.launches
