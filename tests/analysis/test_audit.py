import json
import math
import re

import pytest
import torch
from matplotlib.image import imread
from torch import nn

from ampkit import Loss
from ampkit.analysis.audit import audit
from ampkit.cli import audit as command
from tests.engine.toy import Toy
from tests.helpers import assert_same, state_of


class Chain(Toy):
    def __init__(self, *gains, weight=1.0):
        super().__init__(None, {})
        self.net = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in gains))
        self.weight = weight
        for layer, gain in zip(self.net, gains, strict=True):
            nn.init.constant_(layer.weight, gain)

    def loss(self, batch):
        return Loss({"sum": self.weight * self.net(batch["x"]).float().sum()}, 1)


def audited(recipe, device):
    return audit(recipe.to(device), {"x": torch.tensor([[1.0], [1 / 3]], device=device)})


def test_headroom_underflow_and_error_have_their_true_values(device):
    result = audited(Chain(2047.0, 16.0, 2.0**-20, weight=2.0**-24), device)
    fp16, bf16 = result.readings["fp16"], result.readings["bf16"]
    assert [x.headroom for x in fp16.values()] == pytest.approx([5, 1, 21], abs=1e-3)
    assert [x.underflow for x in fp16.values()] == [0, 1, 0]
    assert [x.underflow for x in bf16.values()] == [0, 0, 0]
    assert 0 < fp16["net.0"].error < 2**-11 < bf16["net.0"].error < 2**-8
    assert result.islands == {"fp16": {"net.1": "has little headroom"}, "bf16": {}}


def test_an_overflow_gets_the_islands_that_cure_it_and_the_recipe_is_unchanged(device):
    recipe = Chain(1000.0, 1000.0, 0.001, 1.0).to(device)
    before, result = state_of(recipe), audited(recipe, device)
    assert result.readings["fp16"]["net.1"].error == math.inf
    assert result.islands["fp16"] == {"net.1": "overflows", "net.2": "overflows"}
    assert_same(state_of(recipe), before)
    assert not any("forward" in vars(module) for module in recipe.modules())


@pytest.mark.usefixtures("no_previews")
@pytest.mark.parametrize(
    ("trainer", "weight"),
    [
        ("train", "acoustic.blocks.0.dilated.weight_g"),
        ("train_speech", "tacotron.postnet.convs.0.weight"),
    ],
)
@pytest.mark.slow
def test_the_command_gives_a_table_a_figure_and_advice_that_works(
    request, call, tmp_path, trainer, weight
):
    train = request.getfixturevalue(trainer)
    train("train.max_steps=1", "train.ema_decay=null")
    assert call(command, "run=run")[1].count("no layer needs an island") == 2
    path = tmp_path / "run" / "checkpoints" / "last.pt"
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["model"][weight] *= 1e7
    if trainer == "train":  # Batch norm does this for the other.
        checkpoint["model"]["acoustic.blocks.0.pointwise.weight_g"] /= 1e7
    torch.save(checkpoint, path)
    status, output = call(command, "run=run", "checkpoint=last")
    layer = weight.rpartition(".")[0]
    assert (status, f"{layer} overflows" in output) == (0, True)
    numbers = json.loads((tmp_path / "run" / "audit.json").read_text())
    assert numbers["readings"]["fp16"][layer]["headroom"] < 0
    assert imread(tmp_path / "run" / "audit.png").std() > 0
    advice = re.search(r"In fp16.* Set (\S+)", output)[1]
    train("train.max_steps=1", "train.ema_decay=null", advice)
    assert "overflows" not in call(command, "run=run", "checkpoint=last")[1]
