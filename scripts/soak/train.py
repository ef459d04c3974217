"""The job that kills.py kills: dropout, batch norm, a schedule, and a loader worker that augments.

Usage: train.py FOLDER EPOCHS. It tells its progress, from 0 to 1, on stdout, and waits when that
reaches the number in FOLDER/limit, so that it is still at work for the last fault. While the file
FOLDER/chatter exists, it writes much. If the file FOLDER/save-on-failure exists, it has no dropout,
longer epochs, and a Checkpointer in place of dpl.save. FOLDER/layout says plain, fully_shard or
pipeline.
"""

import os
import sys
import time
from pathlib import Path


def tell(event: str, value: object) -> None:
    line = f"{event} {os.environ['DPL_RESTART_COUNT']} {value}\n"
    os.write(1, line.encode())  # at once, so that a kill cannot cut it


def wait_at_limit(folder: Path, progress: float) -> None:
    while True:
        if (folder / "chatter").exists():
            for _ in range(64):
                tell("chatter", "x" * 4000)
        if progress < float((folder / "limit").read_text()):
            return
        time.sleep(0.01)


def main(folder: Path, epochs: int) -> None:
    tell("started", os.getpid())  # before the slow imports, so that kills can hit them too
    import torch
    from torch import nn

    import dpl

    def augment(samples: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(samples) + 0.1 * torch.randn(len(samples), 16)

    saves_on_failure = (folder / "save-on-failure").exists()
    dpl.init()
    torch.manual_seed(0)
    samples = torch.randn(200 if saves_on_failure else 50, 16)
    layout, group = (folder / "layout").read_text(), None
    # Wrapping makes replicas equal, but not the weights that fully_shard has cut already.
    torch.manual_seed(1 if layout == "fully_shard" else 1 + dpl.rank())
    front = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Dropout(0 if saves_on_failure else 0.5))
    if layout == "pipeline":
        model = dpl.Pipeline([front, nn.Linear(512, 16)], nn.MSELoss(), microbatches=2)
        group = model.data_group
    else:
        model = nn.Sequential(front.insert(1, dpl.SyncBatchNorm(512)), nn.Linear(512, 16))
    if layout == "fully_shard":
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("dpl")
        fully_shard(model)
    loader = dpl.DataLoader(
        samples,
        7,
        seed=0,
        shuffle=True,
        drop_last=True,
        group=group,
        collate_fn=augment,
        num_workers=1,
        multiprocessing_context="fork",
    )
    optimizer = dpl.DistributedOptimizer(dpl.Lamb(model.parameters()), model, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    run = dpl.Checkpointer(folder / "run", keep=2, **parts) if saves_on_failure else None
    values = run.load() if run else dpl.load(folder / "run.pt", missing_ok=True, **parts)
    step = values.get("step", 0)
    tell("resumed", step)
    for _ in range(loader.epoch, epochs):
        for x in loader:
            optimizer.zero_grad()
            if layout == "pipeline":
                model.train_step(x, x.flip(1))
            else:
                (model(x) - x.flip(1)).square().mean().backward()
            optimizer.step()
            step += 1
            tell("stepped", step)
            if run:
                run.save_on_failure(step=step)
            progress = step / (epochs * len(loader))
            if dpl.rank() == 0:
                tell("progress", progress)
            wait_at_limit(folder, progress)
            if step % (20 if run else 3) == 0:
                tell("saving", step)
                run.save(step=step) if run else dpl.save(folder / "run.pt", step=step, **parts)
        scheduler.step()
    if run:
        run.save(step=step)
        run.wait()
    tell("progress", 1)
    wait_at_limit(folder, 1)
    dpl.save(folder / "result.pt", model=model)
    tell("done", 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
