"""Builds a group's host backend. Only the group's members take part."""

import os
import warnings

from dpl.comm.backends import shm
from dpl.comm.backends.base import HostBackend, Waiter
from dpl.comm.backends.hierarchical import HierarchicalBackend
from dpl.comm.backends.network import Network, NetworkBackend
from dpl.comm.job import JobInfo
from dpl.errors import DplError, DplWarning, disagreement, group_by_value
from dpl_launcher.runtime import env_vars

NETWORKS = {"mpi": "MPI", "gloo": "Gloo"}


class Connector:
    """Serves from one init() to its shutdown()."""

    def __init__(self, job: JobInfo, choice: str, session: int) -> None:
        self._job, self.choice = job, choice
        self._network = _network_of(job, session)
        self._choices_compared = False

    def connect(self, ranks: tuple[int, ...], tag: int, waiter: Waiter) -> HostBackend:
        """Builds a group's backend, the world's first. Groups that share a rank differ in `tag`."""
        flat, network = self._network.connect(ranks, tag, waiter), self._job.network
        if not self._choices_compared:
            self._compare_choices(flat)
        if self.choice == network:
            return flat
        try:
            return self._with_shared_memory(flat, ranks, waiter)
        except shm.SharedMemoryUnavailable as problem:
            text = f"the ranks of one host cannot share memory ({problem})"
            if self.choice == "shm" or env_vars.is_on(os.environ, env_vars.STRICT):
                raise DplError(f"{text}. Use the backend {network!r}.") from None
            warnings.warn(f"dpl: {text}; using {NETWORKS[network]}, which is slower", DplWarning, 1)
            self.choice = network if len(ranks) == self._job.size else self.choice
            return flat

    def _compare_choices(self, world: NetworkBackend) -> None:
        self._choices_compared, network = True, self._job.network
        choices = dict(enumerate(world.gather_objects(self.choice)))
        if len(set(choices.values())) > 1:
            raise disagreement("the ranks ask for different backends", choices)
        if self.choice in NETWORKS and self.choice != network:
            starter = "mpirun, srun or one dpl-run" if network == "gloo" else "torchrun"
            raise DplError(
                f"the backend {self.choice!r} is not available: this job's ranks reach each other "
                f"through {NETWORKS[network]}. Use {network!r}, or start with {starter}."
            )

    def _with_shared_memory(
        self, flat: NetworkBackend, ranks: tuple[int, ...], waiter: Waiter
    ) -> HostBackend:
        oversubscribed = self._job.oversubscribed
        by_host = group_by_value((index, self._job.hosts[rank]) for index, rank in enumerate(ranks))
        hosts = list(by_host.values())
        if len(hosts) == len(ranks):
            return flat
        if len(hosts) == 1:
            return shm.ShmBackend(shm.attach(flat, waiter, oversubscribed), flat)

        nearby = flat.split(hosts)
        assert nearby is not None
        try:
            segment, problem = shm.attach(nearby, waiter, oversubscribed), None
        except shm.SharedMemoryUnavailable as error:
            problem = error
        if problems := [each for each in flat.gather_objects(problem) if each]:
            nearby.close()
            raise problems[0]
        leaders = flat.split([[members[0] for members in hosts]])
        return HierarchicalBackend(flat, shm.ShmBackend(segment, nearby), leaders, hosts)

    def forget(self, tag: int) -> None:
        self._network.forget(tag)

    def close(self) -> None:
        self._network.close()


def _network_of(job: JobInfo, session: int) -> Network:
    """Imports only the library that the job uses."""
    if job.network == "mpi":
        from dpl.comm.backends.mpi import MpiNetwork

        return MpiNetwork(job)
    from dpl.comm.backends.gloo import GlooNetwork

    return GlooNetwork(job, session)
