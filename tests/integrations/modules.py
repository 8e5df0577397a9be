"""LightningModules as people write them. Run as a module, it trains them on two ranks."""

import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from ampkit.integrations.lightning import GuardedPrecision
from tests.guard.gan import critic_loss, generator_loss, make_gan
from tests.integrations.nets import NAN, OVERFLOW, Net, batches, error, same_kernels

QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


class Regression:
    def __init__(self):
        super().__init__()
        self.net, self.rows, self.losses, self.count = Net(), SumMetric(), [], 0

    def training_step(self, batch, index):
        loss = error(self.net(batch))
        self.count += 1
        self.losses.append(loss.item())
        self.rows(len(batch))
        self.log("loss", loss, on_step=False, on_epoch=True)
        self.log_dict({"rows": self.rows}, on_step=False, on_epoch=True)
        return {"loss": loss, "index": index}

    def validation_step(self, batch, index):
        self.log("valid", error(self.net(batch)))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Module(Regression, lightning.LightningModule):
    pass


class OwnStep(Module):
    def optimizer_step(self, epoch, index, optimizer, closure):
        closure()
        optimizer.step()


class Gan(lightning.LightningModule):
    def __init__(self, raw=False):
        super().__init__()
        self.automatic_optimization, self.gan, self.raw = False, make_gan(), raw
        self.gains, self.count = {}, 0

    def training_step(self, batch, index):
        for_critic, for_generator = self.optimizers(use_pl_optimizer=not self.raw)
        self.count += 1
        fake = self.gan.generator(batch)
        self.toggle_optimizer(for_critic)
        first = critic_loss(self.gan.critic, torch.ones_like(fake), fake) / 10
        for_critic.zero_grad()
        self.manual_backward(first)
        for_critic.step()
        self.lr_schedulers().step()
        self.untoggle_optimizer(for_critic)

        second = generator_loss(self.gan.critic, fake.float() * self.gains.get(index, 1)) / 10
        for_generator.zero_grad()
        self.manual_backward(second)
        for_generator.step()
        self.log_dict({"critic": first, "generator": second}, on_step=False, on_epoch=True)

    def configure_optimizers(self):
        each = [torch.optim.Adam(self.gan[x].parameters(), 1e-2) for x in ("critic", "generator")]
        return each, [torch.optim.lr_scheduler.ExponentialLR(each[0], 0.9)]


def fit(module, plugin, data, package=lightning, resume=None, **options):
    options = dict.fromkeys(QUIET, False) | {"max_epochs": 1, "accelerator": "cpu"} | options
    trainer = package.Trainer(plugins=[plugin] if plugin else [], limit_val_batches=0, **options)
    torch.manual_seed(2)
    trainer.fit(module, DataLoader(data, None), ckpt_path=resume)
    return trainer


def main(folder):
    seen, rank = (
        {},
        int(lightning.fabric.plugins.environments.TorchElasticEnvironment().global_rank()),
    )
    ranks = {
        "devices": 2,
        "strategy": "ddp_find_unused_parameters_true",
        "use_distributed_sampler": False,
    }
    for name, faults in {
        "own": {},
        "healthy": {},
        "faults": {0: OVERFLOW, 3: OVERFLOW, 4: NAN, 7: NAN},
    }.items():
        data = [x + rank for x in batches(10, faults if rank else {})]
        for make, options in ((Module, {"accumulate_grad_batches": 2}), (OwnStep, {}), (Gan, {})):
            own = lightning.pytorch.plugins.MixedPrecision("bf16-mixed", "cpu")
            plugin = own if name == "own" else GuardedPrecision("fp16" if faults else "bf16")
            module = make()
            with same_kernels("bf16"):
                fit(module, plugin, data, **ranks, **options)
            seen[name, make.__name__] = [x.detach() for x in module.parameters()], module.count
    torch.save(seen, folder / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
