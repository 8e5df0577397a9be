"""Small models with the faults of other people's: a NaN that raises, and a hidden overflow."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Spline(nn.Module):
    """Like VITS's flow, it selects the values in an interval. A NaN leaves none."""

    def forward(self, x):
        inside = x[(x > -1e30) & (x < 1e30)]
        return x - inside.min()


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.spline, self.out = nn.Linear(4, 4), Spline(), nn.Linear(4, 1)

    def forward(self, x):
        return self.out(self.spline(self.encoder(x).float().sin())).float().square().mean()


class Aligner(nn.Module):
    """Its scores are about 1e6, and only their argmax is used."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.text, self.exact = nn.Linear(4, 4), nn.Linear(4, 4)
        self.decoders, self.checkpointed = nn.ModuleList([nn.Linear(4, 4)]), checkpointed

    def forward(self, x):
        tokens = self.text(x)
        with torch.no_grad():
            self.path = ((1000 * x) @ (1000 * x).T).argmax(1)
        with torch.autocast(x.device.type, enabled=False):
            tokens = self.exact(tokens.float())
        decoder, aligned = self.decoders[0], tokens[self.path]
        out = (
            checkpoint(decoder, aligned, use_reentrant=False)
            if self.checkpointed
            else decoder(aligned)
        )
        return out.float().square().mean() / 100
