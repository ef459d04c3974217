"""Lightning's Trainer, which accumulates, clips, validates, and resumes from its own checkpoint."""

import os

import classifier
import lightning
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.classification import MulticlassAccuracy

EPOCHS = 2


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = classifier.network()
        self.accuracy = MulticlassAccuracy(classifier.CLASSES)

    def training_step(self, batch):
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        logits = self.network(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log("held-out loss", cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        return classifier.optimizer(self.parameters())


def train(backend, ranks, folder, padded):
    dataset, batch = classifier.samples(classifier.SAMPLES - padded), classifier.BATCH // ranks
    # Lightning gives several ranks such a sampler, and one process needs the same order.
    sampler = None if backend else DistributedSampler(dataset, num_replicas=1, rank=0)
    loader = DataLoader(dataset, batch, sampler=sampler)
    held_out = DataLoader(classifier.samples(22 - padded), batch)
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    metrics, checkpoint = [], None
    for epochs in range(1, EPOCHS + 1):
        trainer = lightning.Trainer(
            strategy=DDPStrategy(process_group_backend=backend) if backend else "auto",
            devices=ranks // nodes,
            num_nodes=nodes,
            max_epochs=epochs,
            accumulate_grad_batches=classifier.ACCUMULATED,
            gradient_clip_val=classifier.MAX_NORM,
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(task := Task(), loader, held_out, ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path
        metrics.append({name: value.item() for name, value in trainer.callback_metrics.items()})
    return {"weights": task.state_dict(), "metrics": metrics, "steps": trainer.global_step}
