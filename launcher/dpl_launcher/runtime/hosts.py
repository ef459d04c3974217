"""Parses lists of hosts such as `a:2,b:2`, and tells which names mean this machine."""

import functools
import re
import socket
from collections.abc import Iterable
from typing import NamedTuple

LOOPBACK = ("localhost", "127.0.0.1")

# No leading dash and nothing that a shell reads, since names end up on ssh's command line.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")


class Host(NamedTuple):
    name: str
    slots: int | None = None  # None: the list did not say


def make_host(name: str, slots: str | None = None) -> Host:
    """Checks a host's name and slots.

    Raises ValueError, to which the caller adds where the text came from.
    """
    if not _NAME.fullmatch(name):
        hint = " (set the user in ~/.ssh/config)" if "@" in name else ""
        hint = " (part hosts by commas)" if len(name.split()) > 1 else hint
        raise ValueError(f"{name[:80]!r} is not a host name{hint}")
    if slots is None:
        return Host(name)
    if not re.fullmatch(r"[0-9]{1,9}", slots):
        hint = " (part hosts by commas)" * (len(slots.split()) > 1)
        raise ValueError(f"the slots of {name} must be a whole number, not {slots[:80]!r}{hint}")
    return Host(name, int(slots))


def parse_hosts(text: str) -> list[Host]:
    hosts = [parse_entry(entry.strip()) for entry in text.split(",") if entry.strip()]
    if not hosts:
        raise ValueError("the list names no host")
    return hosts


def parse_entry(entry: str) -> Host:
    name, colon, slots = entry.partition(":")
    return make_host(name, slots if colon else None)


def merge(hosts: Iterable[Host]) -> list[Host]:
    """Returns one entry per machine, in order of first mention.

    Repeats add up, and hosts without slots are dropped.
    """
    merged: dict[str, Host] = {}
    for host in hosts:
        key = machine(host.name)
        if earlier := merged.get(key):
            slots = (1 if entry.slots is None else entry.slots for entry in (earlier, host))
            merged[key] = Host(earlier.name, sum(slots))
        else:
            merged[key] = host
    return [host for host in merged.values() if host.slots != 0]


def machine(name: str) -> str:
    """Returns the same string for all names that are known to mean the same machine."""
    return "localhost" if is_local(name) else name.lower()


def is_local(name: str) -> bool:
    return name.lower() in _local_names()


@functools.cache
def _local_names() -> frozenset[str]:
    own = socket.gethostname().lower()
    return frozenset({*LOOPBACK, own, own.partition(".")[0]})
