"""Finds this host's network cards, and which of them lead to dpl-run's host."""

import contextlib
import ipaddress
import os
import re
import select
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import auth
from dpl_launcher.runtime import env_vars

_PROBE_SECONDS = 1.5  # a lost request is sent again after one

Cards = dict[str, list[str]]  # each one's addresses


def survey(spec: Mapping[str, Any], environ: Mapping[str, str], address: str) -> dict[str, Any]:
    """Returns what `plan/network.py` chooses from. `address` is where dpl-run listens."""
    cards = auth.network_cards()
    wanted = spec["interfaces"] or _split(environ.get(env_vars.OPEN_MPI_INCLUDE, ""))
    unwanted = [] if wanted else _split(environ.get(env_vars.OPEN_MPI_EXCLUDE, ""))
    present = [name for name in cards if name != "lo"]
    banned = matching(unwanted, cards)
    allowed = matching(wanted, cards) if wanted else [n for n in present if n not in banned]
    if not allowed and (wanted or unwanted):
        which = f"matches {','.join(wanted)}" if wanted else f"is outside {','.join(unwanted)}"
        raise LaunchError(f"no network card with an address {which}; there is {', '.join(cards)}")
    routes = {} if wanted else _routes(address, cards, spec["home"])
    return {
        "present": present,
        "allowed": allowed,
        "is_named": bool(wanted),
        "routes": {far: card for far, card in routes.items() if card in allowed},
        "bridges": [name for name in allowed if os.path.isdir(f"/sys/class/net/{name}/bridge")],
        "settled": _settled(environ, [] if wanted else _site_files(environ, spec["library"])),
    }


def matching(entries: Sequence[str], cards: Cards) -> list[str]:
    """Returns the cards that a list of names and subnets, such as eth0,10.1.0.0/16, stands for."""
    found: list[str] = []
    for entry in entries:
        found += {entry.partition(":")[0]} & cards.keys()
        with contextlib.suppress(ValueError):
            subnet = ipaddress.ip_network(entry, strict=False)
            found += (n for n in cards if any(ipaddress.ip_address(a) in subnet for a in cards[n]))
    return list(dict.fromkeys(found))


def _routes(address: str, cards: Cards, home: str) -> dict[str, str]:
    """Returns the card that leads to each of dpl-run's addresses, for those that answer."""
    port, *hosts = address.split(",")
    holder = {own: name for name, addresses in cards.items() for own in addresses}
    theirs = [host for host in hosts if host != home]
    if home == socket.gethostname():
        return {far: holder[far] for far in theirs if far in holder}
    # Such as docker0's, which is the same on every host.
    sources = _probe([far for far in theirs if far not in holder], port)
    return {far: holder[sources[far]] for far in theirs if sources.get(far) in holder}


def _probe(addresses: Sequence[str], port: str) -> dict[str, str]:
    """Calls all addresses at once, and returns this host's own for each call that gets through."""
    sources, calls, poll = {}, {}, select.poll()
    with contextlib.ExitStack() as stack:
        for far in addresses:
            with contextlib.suppress(OSError):  # this host may lack IPv6, or a route
                family = socket.AF_INET6 if ":" in far else socket.AF_INET
                call = stack.enter_context(socket.socket(family))
                call.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    call.connect((far, int(port)))
                calls[call.fileno()] = far, call
                poll.register(call, select.POLLOUT)
        deadline = time.monotonic() + _PROBE_SECONDS
        while calls and (events := poll.poll(max(0, deadline - time.monotonic()) * 1000)):
            for fd, _ in events:
                poll.unregister(fd)
                far, call = calls.pop(fd)
                if not call.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    sources[far] = call.getsockname()[0]
    return sources


def _site_files(environ: Mapping[str, str], library: str) -> list[str]:
    """Returns the files in which a site or a user may choose cards for NCCL, UCX and Open MPI."""
    home, prefix = environ.get("HOME", ""), os.path.dirname(os.path.dirname(library))
    return [
        *("/etc/nccl.conf", environ.get("NCCL_CONF_FILE", f"{home}/.nccl.conf")),
        *("/etc/ucx/ucx.conf", f"{home}/ucx.conf", f"{environ.get('UCX_CONFIG_DIR')}/ucx.conf"),
        *(f"{folder}/openmpi-mca-params.conf" for folder in ("/etc/openmpi", f"{prefix}/etc")),
        f"{home}/.openmpi/mca-params.conf",
    ]


def _settled(environ: Mapping[str, str], files: Sequence[str]) -> list[str]:
    """Returns the variables to leave unset, since they would override or contradict a setting."""
    text = "\n".join(map(_read, files))
    names = re.findall(r"^\s*(NCCL_SOCKET_IFNAME|UCX_NET_DEVICES)\s*=", text, re.M)
    has_list = re.search(r"^\s*btl_tcp_if_(in|ex)clude\s*=", text, re.M)
    if has_list or env_vars.OPEN_MPI_EXCLUDE in environ:  # Open MPI refuses to have both lists
        names.append(env_vars.OPEN_MPI_INCLUDE)
    return names


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
