"""A loop on Accelerate that accumulates, clips, evaluates, and resumes from its own checkpoint."""

import os

import classifier
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


def train(backend, ranks, folder, padded):
    AcceleratorState._reset_state(reset_partial_state=True)  # of an earlier case
    if backend == "dpl":
        os.environ.pop("ACCELERATE_USE_CPU", None)  # likewise
        torch.distributed.init_process_group("dpl")
    dataset = classifier.samples(classifier.SAMPLES - padded)
    first = one_epoch(0, dataset, ranks, folder)
    second = one_epoch(1, dataset, ranks, folder)
    second["metrics"] = first["metrics"] + second["metrics"]
    return second | {"steps": 2 * classifier.STEPS_PER_EPOCH}


def one_epoch(epoch, dataset, ranks, folder):
    accelerator = Accelerator(
        gradient_accumulation_steps=classifier.ACCUMULATED,
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
    )
    model, batch = classifier.network(), classifier.BATCH // ranks
    model, optimizer, loader, held_out = accelerator.prepare(
        model,
        classifier.optimizer(model.parameters()),
        DataLoader(dataset, batch, shuffle=True),
        DataLoader(classifier.samples(21), batch),
    )
    if epoch:
        accelerator.load_state(folder)
    loader.set_epoch(epoch)
    metrics = []
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = cross_entropy(model(x), y)
            accelerator.backward(loss)
            metrics.append({"loss": accelerator.reduce(loss.detach(), "mean").item()})
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), classifier.MAX_NORM)
                metrics.append({"norm": norm.item()})
            optimizer.step()
            optimizer.zero_grad()
    with torch.inference_mode():
        losses = (cross_entropy(model(x), y, reduction="none") for x, y in held_out)
        gathered = torch.cat([accelerator.gather_for_metrics(each) for each in losses])
    metrics.append({"held-out losses": gathered.tolist()})
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return {"weights": accelerator.unwrap_model(model).state_dict(), "metrics": metrics}
