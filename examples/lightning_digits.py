"""Trains a classifier of handwritten digits with Lightning.

    dpl-run -np 2 examples/lightning_digits.py

The strategy comes from dpl, and all else is an ordinary script of Lightning. The data comes with
scikit-learn. Two ranks give the accuracy that one process gives with --batch-size 64.
"""

import argparse

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from dpl.frameworks.lightning import DplStrategy


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.network(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32, help="images on each rank")
    options = parser.parse_args()

    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    training, held_out = random_split(digits, [0.8, 0.2])

    trainer = lightning.Trainer(
        strategy=DplStrategy(), max_epochs=options.epochs, logger=False, enable_checkpointing=False
    )
    trainer.fit(
        Classifier(),
        DataLoader(training, options.batch_size, shuffle=True),
        DataLoader(held_out, options.batch_size),
    )
    trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.4f}")


if __name__ == "__main__":
    main()
