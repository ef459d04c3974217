"""Decides from a process's variables how it joins its job: by MPI, by a store, or not at all."""

import os
from typing import Any, NamedTuple

from dpl.comm.peers.base import Peers
from dpl_launcher.runtime import reporting
from dpl_launcher.runtime.mpi.rank_variables import Launch, read_launch, take_rank
from dpl_launcher.runtime.mpi.start import start_mpi
from dpl_launcher.runtime.torch_launch import by_torchrun, read_torch_launch, refuse_inherited


class GivenStore(NamedTuple):
    """What `init_process_group` has found out already."""

    store: Any
    rank: int
    size: int


def find_peers(given: GivenStore | None) -> Peers | None:
    """Joins the job, or returns None in a world of one. Raises LaunchError if it can do neither."""
    mpi = read_launch(os.environ)
    if mpi is None or not _started_the_ranks(mpi, given):
        if peers := _meet_at_store(given):
            return peers
        if by_torchrun(os.environ):  # with one rank, whatever started torchrun itself
            return None
    if (world := start_mpi()) is None or world.size == 1:
        return None
    from dpl.comm.peers.mpi import MpiPeers

    return MpiPeers(world)


def _started_the_ranks(mpi: Launch, given: GivenStore | None) -> bool:
    """An MPI launcher may also have started a torchrun, or a script that spawns the ranks."""
    if mpi.family is None:  # srun, which may or may not serve the site's MPI
        return given is None and "RANK" not in os.environ
    if reporting.supervised():
        return True
    if mpi.size == 1 or by_torchrun(os.environ):
        return False
    return given is None or (given.rank == mpi.rank and mpi.size in (0, given.size))


def _meet_at_store(given: GivenStore | None) -> Peers | None:
    supervised = reporting.supervised()
    place = given or read_torch_launch(os.environ, fresh=supervised)
    if place is None or place.size == 1:
        return None
    from dpl.comm.peers.rendezvous import Deadline, open_store
    from dpl.comm.peers.store import StorePeers

    reporting.send("joining")
    deadline = Deadline(place.rank)
    if isinstance(place, GivenStore):
        store = place.store
    else:
        if not supervised:
            refuse_inherited(place)
        store = open_store(place, deadline)
    peers = StorePeers(store, place.rank, place.size, deadline)
    reporting.send("joined", segments=[])
    reporting.watch_exit()
    take_rank(os.environ, place.rank, place.size)
    return peers
