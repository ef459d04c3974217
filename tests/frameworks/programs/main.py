"""Trains with one framework after another, as they take seconds to import, and saves the results.

    main.py FOLDER RANKS CASE...

A case is a framework's name, to which "-padded" adds a last batch that the ranks cannot split, and
"-gloo" a change of backend. With one rank it runs as a plain script, without dpl.
The number of ranks is given, not asked of the framework, so a rank that trains alone goes wrong.
"""

import importlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

# Kept, or a quick rank would reach for the next group's store while rank 0 closes the last one's.
stores = []


def run(case, folder, ranks):
    framework, *variants = case.split("-")
    backend = None if ranks == 1 else "gloo" if "gloo" in variants else "dpl"
    module = importlib.import_module(f"with_{framework}")
    if backend == "gloo":  # with a new store, as it would read an earlier group's addresses
        os.environ["ACCELERATE_USE_CPU"] = "true"
        store = dist.FileStore(str(folder / f"{case}.store"))
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=ranks)
    before, devices = dpl_stats().get("bytes_sent", 0), set()
    torch.manual_seed(0)
    with register_optimizer_step_post_hook(lambda optimizer, *_: devices.add(device_of(optimizer))):
        result = module.train(backend, ranks, folder / case, padded="padded" in variants)
    result["devices"] = sorted(devices)
    result["bytes sent"] = dpl_stats().get("bytes_sent", 0) - before
    result["transport"] = dpl_stats().get("backend")
    result["backend"] = dist.get_backend() if dist.is_initialized() else None
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.save(result, folder / f"{case}.{rank}.pt")
    if dist.is_initialized():
        stores.append(dist.group.WORLD.get_group_store())
        dist.barrier()
        dist.destroy_process_group()


def device_of(optimizer):
    return optimizer.param_groups[0]["params"][0].device.type


def dpl_stats():
    """Leaves importing and starting dpl to the one line."""
    dpl = sys.modules.get("dpl")
    return dpl.stats() if dpl and dpl.is_initialized() else {}


if __name__ == "__main__":
    for case in sys.argv[3:]:
        run(case, Path(sys.argv[1]), int(sys.argv[2]))
