"""Tells whether each host runs a dpl-run of its own, as with torchrun, and which node this is."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.parser import whole_number
from dpl_launcher.options.settings import Settings
from dpl_launcher.plan.allocation import Allocation
from dpl_launcher.runtime.hosts import Host, is_local, make_host

_DEFAULT_PORT = "29500"  # torchrun's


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

    Node 0 does so where it knows the other hosts: from a list, or from an allocation.
    """
    rank, total = settings.node_rank, settings.host_count or 1
    if rank >= total:
        raise LaunchError(f"--node-rank {rank} needs --nnodes {rank + 1} or more")
    variables = {**environ, **settings.environment}
    address = variables.get("MASTER_ADDR", "")
    names_others = settings.discovery or not all(is_local(host.name) for host in listed)
    has_others = allocation and not listed and len(allocation.hosts) >= total
    if total == 1 or (rank == 0 and names_others):
        return None
    if rank == 0 and has_others and not (address and _srun_starts_all_nodes(environ)):
        return None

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
    port = variables.get("MASTER_PORT") or _DEFAULT_PORT
    try:
        return Node(rank, total, _checked(address), whole_number(port, most=65535))
    except ValueError as error:
        raise LaunchError(f"cannot meet at {address}, port {port}: {error}") from None


def _srun_starts_all_nodes(environ: Mapping[str, str]) -> bool:
    is_interactive = "SLURM_PTY_PORT" in environ  # `srun --pty` runs a shell on the first alone
    return environ.get("SLURM_STEP_NUM_NODES", "1") != "1" and not is_interactive


def _checked(address: str) -> str:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        make_host(address).name.encode("idna")  # as `socket` will
    return address
