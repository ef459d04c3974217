"""torch's process groups and device meshes, on the GPUs of a shared job."""

import contextlib
import os
import tempfile

import torch.distributed as dist

import dpl


@contextlib.contextmanager
def process_group(backend):
    """Gives the mesh of all ranks, on the backend "dpl" or "nccl"."""
    with tempfile.TemporaryDirectory() as own:
        store = dist.FileStore(os.path.join(dpl.broadcast_object(own), "store"))
        dist.init_process_group(backend, store=store, rank=dpl.rank(), world_size=dpl.size())
        try:
            yield dist.init_device_mesh("cuda", (dpl.size(),))
        finally:
            dist.destroy_process_group()
        dpl.barrier()  # the first rank's folder must outlast the others' use of it
