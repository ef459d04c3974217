"""Tells whether each host runs a dpl-run of its own, as with torchrun, and which node this is."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.parser import whole_number
from dpl_launcher.options.settings import Settings
from dpl_launcher.plan.allocation import Allocation, read_step
from dpl_launcher.runtime.hosts import Host, is_local, make_host

_DEFAULT_PORT = "29500"  # torchrun's
_FIRST_OWN_PORT, _OWN_PORTS = 20_000, 9_000  # below the ports that Linux hands out by itself


class Node(NamedTuple):
    rank: int
    total: int
    master_addr: str
    master_port: int

    @property
    def master(self) -> str:
        return f"{self.master_addr}, port {self.master_port}"

    def describe(self) -> str:
        return f"Node {self.rank} of {self.total}, without MPI; node 0 is at {self.master}"


def find_node(
    settings: Settings,
    environ: Mapping[str, str],
    listed: Sequence[Host],
    allocation: Allocation | None,
) -> Node | None:
    """Returns this host's place, or None if this dpl-run starts all ranks of the job.

    Node 0 does so where it knows the other hosts: from a list, or from an allocation. But where
    srun has started a dpl-run on each node, those form one job.
    """
    variables = {**environ, **settings.environment}
    address, port = variables.get("MASTER_ADDR", ""), variables.get("MASTER_PORT")
    names_others = settings.discovery or not all(is_local(host.name) for host in listed)
    rank, total = settings.node_rank or 0, settings.host_count or 1
    step = read_step(environ)
    if step and (total > 1 or names_others or not listed):  # else each task has a job of its own
        if names_others or step.tasks > len(step.nodes):
            raise LaunchError(
                f"srun has started {step.tasks} dpl-runs, and each would start the whole job. "
                "Leave out srun, since dpl-run uses the whole allocation; or give srun one task on "
                "each node (--ntasks-per-node=1), and dpl-run no list of hosts"
            )
        total = settings.host_count or len(step.nodes)
        if settings.node_rank is None:
            if total != len(step.nodes):
                raise LaunchError(f"--nnodes {total}, but srun has {len(step.nodes)} nodes")
            rank = step.own_node
        if not address:  # the port follows the job, since several may share a node
            address, port = step.nodes[0], port or str(_FIRST_OWN_PORT + step.number % _OWN_PORTS)
    elif (total == 1 and rank == 0) or (
        rank == 0
        and (names_others or (allocation and not listed and len(allocation.hosts) >= total))
    ):
        return None
    if rank >= total:
        raise LaunchError(f"--node-rank {rank} needs --nnodes {rank + 1} or more")

    if not address:
        raise LaunchError(
            f"--nnodes {total} needs --master-addr and --node-rank, with one dpl-run on each "
            "host; or all hosts in -H, with one dpl-run in all"
        )
    for is_given, what in (
        (names_others, "a list of other hosts"),
        (len(settings.programs) > 1, "several programs"),
        (settings.programs[0].count, "-np; give --nproc-per-node"),
        (settings.min_ranks, "--min-np"),
    ):
        if is_given:
            raise LaunchError(f"with one dpl-run on each host (--node-rank), leave out {what}")
    port = port or _DEFAULT_PORT
    try:
        return Node(rank, total, _checked(address), whole_number(port, most=65535))
    except ValueError as error:
        raise LaunchError(f"cannot meet at {address}, port {port}: {error}") from None


def _checked(address: str) -> str:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        make_host(address).name.encode("idna")  # as `socket` will
    return address
