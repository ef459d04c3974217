"""Chooses the network on which Open MPI's daemons call mpiexec.

They try all its addresses in turn, and wait for minutes at one that swallows their packets.
Hydra's daemons call one name, and need none of this.
"""

import contextlib
import functools
import ipaddress
import os
import re
import socket
from pathlib import Path

from dpl_launcher.ipc import auth
from dpl_launcher.plan.job import Job
from dpl_launcher.runtime.hosts import is_local
from dpl_launcher.runtime.mpi.library import Mpi

_VARIABLES = ("OMPI_MCA_oob_tcp_if_include", "PRTE_MCA_prte_if_include")  # of versions 4 and 5
_ANY_LIST = re.compile(r"^[^#\n]*(oob_tcp|prte)_(if_)?(in|ex)clude", re.M)


def named_cards_here(job: Job) -> list[str]:
    """Returns the named cards that this host has. The agents tell of a host that has none."""
    cards = auth.network_cards() if job.settings.interfaces else {}
    return [name for name in job.settings.interfaces if name in cards]


def open_mpi_variables(job: Job, mpi: Mpi) -> dict[str, str]:
    if _is_chosen(job, mpi):
        return {}
    if named_cards_here(job):
        return dict.fromkeys(_VARIABLES, ",".join(job.settings.interfaces))
    if len(auth.network_cards().keys() - {"lo"}) < 2:
        return {}
    subnet = _subnet_of(tuple(host for host, _ in job.blocks if not is_local(host)))
    return dict.fromkeys(_VARIABLES, subnet) if subnet else {}


def _is_chosen(job: Job, mpi: Mpi) -> bool:
    """Tells whether the user or the site has a list already. Open MPI refuses to have two."""
    texts = [*os.environ, *(word for *_, words in job.settings.mpiexec_arguments for word in words)]
    prefix, home = Path(mpi.library).parents[1], Path(os.environ.get("HOME", "/"))
    for folder in (Path("/etc/openmpi"), prefix / "etc", home / ".openmpi", home / ".prte"):
        with contextlib.suppress(OSError):
            texts += (path.read_text(errors="replace") for path in folder.glob("*mca-params.conf"))
    return any(map(_ANY_LIST.search, texts))


@functools.cache
def _subnet_of(hosts: tuple[str, ...]) -> str | None:
    """Returns the smallest subnet with these hosts and this one's end of the routes to them.

    A subnet, since each host may call its card by another name.
    """
    ends: list[ipaddress.IPv4Address] = []
    for host in hosts:
        try:
            with socket.socket(type=socket.SOCK_DGRAM) as route:
                route.connect((host, 9))  # sends nothing
                ends += (
                    ipaddress.IPv4Address(e[0]) for e in (route.getsockname(), route.getpeername())
                )
        except (OSError, UnicodeError):  # a name that only ssh knows, or IPv6
            return None
    shared_bits = 32 - (int(min(ends)) ^ int(max(ends))).bit_length()
    if any(end.is_loopback for end in ends) or not shared_bits:
        return None
    return str(ipaddress.IPv4Network((ends[0], min(shared_bits, 30)), strict=False))
