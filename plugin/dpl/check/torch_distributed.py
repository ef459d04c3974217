"""Tries dpl as a backend of torch.distributed, on which DDP, FSDP2 and the frameworks rest."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dpl
from dpl.check import workload
from dpl.check.trial import Comparison

_STORE_SECONDS = 60


def try_torch_distributed(device: torch.device) -> list[Comparison]:
    rank, size = dpl.rank(), dpl.size()
    # The backend needs no shared store, and not every launcher gives the address of one.
    store = dist.HashStore()  # type: ignore[attr-defined]
    timeout = timedelta(seconds=_STORE_SECONDS)
    dist.init_process_group("dpl", store=store, rank=rank, world_size=size, timeout=timeout)
    try:
        dist.all_reduce(total := torch.tensor(rank + 1.0).to(device))
        batches = workload.batches(2)  # DDP lays out its buckets anew for the second
        model = DistributedDataParallel(workload.build_model(seed=rank).to(device))
        workload.train(model, workload.build_optimizer(model), batches[:, rank].to(device))
    finally:
        dist.destroy_process_group()
    return [
        ("all_reduce", total, torch.tensor(size * (size + 1) / 2)),
        (
            "the weights under DDP",
            workload.weights(model),
            workload.weights_of_one_process(batches),
        ),
    ]
