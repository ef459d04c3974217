"""LightningModules whose loss is a mean over labels, of which some samples have fewer."""

import logging

import lightning
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

WHOLE, CLASSES = 6, 3
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def samples(count):
    x = torch.randn(count, 4, 8, generator=torch.Generator().manual_seed(count))
    y = x[..., :CLASSES].argmax(-1)
    y[:, 1:][x[:, 1:, -1] > 0] = -100
    return TensorDataset(x, y)


class Task(lightning.LightningModule):
    def __init__(self, adam=False, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        layers = nn.Linear(8, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, CLASSES)
        self.network, self.adam = nn.Sequential(*layers), adam
        self.accuracy = MulticlassAccuracy(CLASSES, average="micro", ignore_index=-100)
        self.confidences = []

    def forward(self, x):
        return self.network(x).flatten(0, 1)

    def training_step(self, batch):
        loss = cross_entropy(self(batch[0]), batch[1].flatten())
        self.log("loss", loss, on_epoch=True)
        self.log("samples", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch):
        logits, labels = self(batch[0]), batch[1].flatten()
        self.accuracy.update(logits, labels)
        self.confidences.append(logits.softmax(1).amax(1))
        self.log("held-out loss", cross_entropy(logits, labels), sync_dist=True)
        self.log("largest", logits.max(), reduce_fx=torch.max)
        self.log_dict({"accuracy": self.accuracy, "mean": logits.mean()})

    def on_validation_epoch_end(self):
        self.log("confidence", torch.cat(self.confidences).mean())
        self.confidences.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch):
        return self.network(batch[0])

    def configure_optimizers(self):
        if self.adam:
            optimizer = torch.optim.AdamW(self.parameters(), 0.05, eps=1e-4)
        else:  # Adam would hide gradients of the wrong scale
            optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)
        return [optimizer], [{"scheduler": scheduler, "monitor": "loss"}]


class Adversaries(Task):
    """Optimizes by hand, with two optimizers that take turns."""

    def __init__(self, **options):
        super().__init__(**options)
        self.critic, self.automatic_optimization = nn.Linear(CLASSES, 1), False

    def training_step(self, batch):
        x, labels = batch[0], batch[1].flatten()
        for optimizer, target in zip(self.optimizers(), (1, 0), strict=True):
            self.toggle_optimizer(optimizer)
            scores = self.critic(logits := self(x))
            loss = mse_loss(scores, torch.full_like(scores, target))
            loss = loss + cross_entropy(logits, labels) if target else loss
            optimizer.zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.log(f"score {target}", scores.mean())

    def configure_optimizers(self):
        return [torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (self.network, self.critic)]


class Counting(Task):
    """Has state in an optimizer, a scheduler, a buffer, and its own part of the checkpoint."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))
        self.batches = 0

    def training_step(self, batch):
        self.batches += 1
        self.steps += 1
        return super().training_step(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["batches"] = self.batches

    def on_load_checkpoint(self, checkpoint):
        self.batches = checkpoint["batches"]

    def configure_optimizers(self):
        (optimizer,), _ = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Recorder(lightning.Callback):
    def __init__(self):
        self.metrics = []

    def on_train_epoch_end(self, trainer, _):
        self.metrics.append(
            {name: float(value) for name, value in trainer.callback_metrics.items()}
        )


def trainer(folder, strategy=None, **changes):
    """Without a strategy, it is one process on the CPU."""
    alone = {"accelerator": "cpu", "devices": 1}
    settings = {"max_epochs": 3, "default_root_dir": folder, "logger": False}
    quiet = "enable_progress_bar", "enable_model_summary", "enable_checkpointing"
    settings |= dict.fromkeys(quiet, False) | ({"strategy": strategy} if strategy else alone)
    return lightning.Trainer(**settings | changes)


def loaders(ranks, **options):
    """An epoch ends with a batch of one sample, in training and in evaluation."""
    options = {"batch_size": WHOLE // ranks, "shuffle": True} | options
    return DataLoader(samples(4 * WHOLE + 1), **options), DataLoader(samples(13), 2)
