"""A toy recipe that has dropout and BatchNorm and uses every default, and a way to train it."""

from dataclasses import fields
from pathlib import Path

import torch
from torch import nn

from ampkit import Loss, Recipe
from ampkit.cli.hydra_app import compose
from ampkit.config.schema import build
from ampkit.config.sections import RunConfig
from ampkit.engine.checkpoint import CheckpointManager
from ampkit.engine.distributed import ALONE
from ampkit.engine.run import train
from ampkit.engine.run_dir import RunDir
from tests.helpers import last_checkpoint


class Toy(Recipe):
    def __init__(self, config, prepared):
        super().__init__(config, prepared)
        self.net = nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)
        )

    def dataset(self, split):
        generator = torch.Generator().manual_seed(len(split))
        return [
            {"id": f"clip{n}", "x": torch.randn(n, 3, generator=generator)} for n in range(4, 15)
        ]

    def set_step(self, applied):
        self.applied = applied

    def loss(self, batch):
        x = self.tamper(batch["x"].flatten(0, 1)) if self.training else batch["x"].flatten(0, 1)
        error = self.net(x).float() - x.sum(1, keepdim=True)
        return Loss({"error": error.square().mean()}, len(x))

    def tamper(self, x):
        return x


def configure(*overrides):
    usual = ["device=cpu", "data.batch_frames=30", "train.monitor=loss", "scheduler.warmup=2"]
    values = compose(["recipe=mdn_svs", "precision=fp32", *usual, *overrides])
    return build(RunConfig, {field.name: values[field.name] for field in fields(RunConfig)})


def run(path, *overrides, kind=Toy, ranks=ALONE):
    folder = RunDir(Path(path))
    with folder.locked():
        checkpoints = CheckpointManager(folder)
        checkpoint = checkpoints.load_newest()
        return train(kind, configure(*overrides), checkpoints, checkpoint, ranks=ranks)


def training_state(path):
    checkpoint = last_checkpoint(path)
    counters = {key: checkpoint["progress"][key] for key in ("position", "applied", "retried")}
    return [counters, *(checkpoint[key] for key in ("model", "ema", "optimizers", "guard"))]
