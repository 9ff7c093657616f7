"""LightningModules and DataModules, with nothing in them for trainspeed's sake."""

import lightning as L
import torch
import zoo
import zoo_recipes
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassF1Score


class Points(L.LightningDataModule):
    def __init__(self, count=96, drop_last=False, factor=1):
        super().__init__()
        self.count, self.drop_last, self.factor = count, drop_last, factor

    def setup(self, stage):
        self.sets = zoo.points(self.count)

    def collate(self, samples):
        return zoo_recipes.scaled_collate(samples, self.factor)

    def train_dataloader(self):
        collate = None if self.factor == 1 else self.collate
        return DataLoader(self.sets[0], 16, drop_last=self.drop_last, collate_fn=collate)

    def val_dataloader(self):
        return DataLoader(self.sets[1], 16)


class Classifier(L.LightningModule):
    def __init__(self, schedule="epoch"):
        super().__init__()
        self.net, self.f1, self.schedule = zoo.Net(), MulticlassF1Score(4), schedule
        self.tops = []

    def training_step(self, batch, batch_idx):
        x, y = batch
        smoothing = 0.05 * self.current_epoch + 0.01 * batch_idx + 0.001 * self.global_step
        loss = F.cross_entropy(self.net(x.to(self.device)), y, label_smoothing=smoothing)
        self.log("smoothing", smoothing)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        scores = self.net(x)
        self.f1(scores, y)
        self.tops.append(scores.max(1).values)
        self.log_dict({"val_loss": F.cross_entropy(scores, y), "val_f1": self.f1})

    def on_validation_epoch_end(self):
        self.log("median_top", torch.cat(self.tops).median())
        self.tops.clear()

    def configure_optimizers(self):
        head = {"params": self.net.head.parameters(), "lr": 0.03}
        optimizer = torch.optim.Adam([head, {"params": self.net.blocks.parameters()}], 0.01)
        if self.schedule == "epoch":
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]
        if self.schedule == "every_fourth":
            decay = {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}
            return {"optimizer": optimizer, "lr_scheduler": decay | {"frequency": 4}}
        if self.schedule == "plateau":
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}
        steps = self.trainer.estimated_stepping_batches
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class Masked(Classifier):
    def training_step(self, batch):
        figures = zoo_recipes.masked_figures(self.net, batch)
        self.log_dict(figures, batch_size=len(batch[0]))
        return figures["loss"]


class Gan(zoo_recipes.Gan, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        total, steps = 0, (zoo_recipes.critic_step, zoo_recipes.generator_step)
        for optimizer, step in zip(self.optimizers(), steps, strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss := step(self, batch))
            self.clip_gradients(optimizer, 0.2)
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
            total += loss.detach()
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()
        return total

    def configure_optimizers(self):
        critic = torch.optim.Adam(self.critic.parameters(), 0.004)
        generator = torch.optim.RMSprop(self.generator.parameters(), 0.001)
        return [critic, generator], [lr_scheduler.StepLR(critic, 2, 0.5)]


class HeadOnly(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD(self.net.head.parameters())


class OwnUpdate(Classifier):
    def optimizer_step(self, *arguments):
        pass


class Watch(L.Callback):
    def __init__(self):
        self.losses, self.evaluations = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.evaluations.append({k: v.item() for k, v in trainer.callback_metrics.items()})


def by_lightning(build, data, **options):
    """Gives the losses, the evaluations and the weights."""
    torch.manual_seed(0)
    module, watch = build(), Watch()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=4,
        callbacks=[watch],
        enable_model_summary=False,
        **quiet | options,
    )
    trainer.fit(module, datamodule=data)
    return watch.losses, watch.evaluations, module.state_dict()
