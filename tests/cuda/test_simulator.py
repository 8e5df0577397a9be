"""The simulator's imitations give the CPU's values, and its counts are those that it describes."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

simulator = sys.modules.get("tests.cuda.simulator")
pytestmark = pytest.mark.skipif(not simulator, reason="needs the simulated CUDA device")


def cell(layer, x):
    return sum(layer(x[1], layer(x[0])))


def packed(layer, x):
    return layer(pack_padded_sequence(x, [5, 3]))[0].data


@pytest.mark.parametrize(
    ("kind", "run"), [(nn.LSTMCell, cell), (nn.LSTM, packed), (nn.GRU, packed)]
)
def test_an_imitated_rnn_has_the_values_and_gradients_of_the_cpus(kind, run):
    layer, x, found = kind(4, 3), torch.randn(5, 2, 4), []
    for device in ("cpu", "cuda"):
        moved = copy.deepcopy(layer).to(device)
        output = run(moved, x.to(device))
        output.square().sum().backward()
        found.append([y.cpu() for y in (output, *(p.grad for p in moved.parameters()))])
    torch.testing.assert_close(*found)


def test_kernels_and_time_steps_are_counted_but_not_views_or_allocations():
    x, rnn = torch.ones(2, 5, 4, device="cuda"), nn.GRU(4, 3, batch_first=True).cuda()
    simulator.launches.clear()
    torch.empty_like(x).mT[0].unsqueeze(0)
    rnn((x + x).exp())
    rest = {"zero_": 1, "cudnn_rnn": 1, "(cudnn time steps)": 5}
    assert simulator.launches == {"add": 1, "exp": 1, **rest}
