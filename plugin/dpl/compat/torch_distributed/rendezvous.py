"""Finds the ranks and a store for `init_process_group("dpl")`, where no variable names a rank."""

import multiprocessing
import os
import socket
from typing import Any

import torch.distributed as dist

from dpl import start
from dpl.comm import collectives, world
from dpl.comm.peers.gloo_groups import c10d
from dpl.errors import DplError
from dpl_launcher.runtime.torch_launch import variables_for_srun


def meet() -> tuple[Any, int, int]:
    """Returns a store, this rank and the world size, as a handler of torch's rendezvous does."""
    if not world.is_initialized():
        if variables := variables_for_srun(os.environ):
            os.environ.update(variables)
            return next(dist.rendezvous("env://"))  # type: ignore[attr-defined, no-any-return]
        refuse_lone_child()
    start.init()
    job = world.engine().job
    if job.size == 1:
        return c10d.HashStore(), 0, 1
    # dpl needs no store once the ranks have joined, but groups of torch's other backends do.
    is_one_host = job.local_size == job.size
    address = "127.0.0.1" if is_one_host else job.host_names[0]
    listener = port = None
    if job.rank == 0:
        server = socket.create_server((address if is_one_host else "", 0), backlog=socket.SOMAXCONN)
        port, listener = server.getsockname()[1], server.detach()
    port = collectives.broadcast_object(port)
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    store = c10d.TCPStore(
        address, port, job.size, job.rank == 0, multi_tenant=True, master_listen_fd=listener
    )
    return store, job.rank, job.size


def refuse_lone_child() -> None:
    """Raises in a process of `mp.spawn` that nothing has told of the others."""
    if multiprocessing.parent_process() is not None and "WORLD_SIZE" not in os.environ:
        raise DplError(
            "multiprocessing has started this process, and it knows of no other rank, so each such "
            "process would train alone. First call torch.distributed.init_process_group('dpl', "
            "init_method=..., rank=..., world_size=...), or start the ranks with dpl-run. If it is "
            "meant to run alone, set the variable WORLD_SIZE=1."
        )
