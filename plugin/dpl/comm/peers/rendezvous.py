"""Brings a job's ranks together through torch's store.

torchrun keeps its store across restarts, so any key in it may be an earlier attempt's:

    rank 0                            each other rank
    sets "attempt" to a new name      reads "attempt", and again whenever it changes
    says who is missing               posts its place to the mailbox "NAME/arrived"
    sets "NAME/roll" once all have    believes a roll only if its own place is on it
"""

import logging
import secrets
import socket
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from dpl import messages
from dpl.comm.peers.base import Process
from dpl.comm.peers.gloo_groups import Store, c10d, interruptibly
from dpl.comm.peers.job_store import JobStore, Mailbox
from dpl.errors import DplError, StallError, disagreement, name_ranks
from dpl_launcher.runtime import deadline_clock, env_vars
from dpl_launcher.runtime.torch_launch import TorchLaunch

_log = logging.getLogger(__name__)


class Place(NamedTuple):
    rank: int
    size: int
    host_name: str
    boot_id: str  # two machines may have one name
    process: Process
    route: tuple[str, str] | None  # this host's address and the store's, on the way there
    nonce: str

    @property
    def host(self) -> tuple[str, str]:
        return self.host_name, self.boot_id


class Deadline:
    """Applies the stall limits to the wait for the other ranks' start."""

    def __init__(self, rank: int) -> None:
        self._rank, self._began, self._warned = rank, deadline_clock.now(), False
        self._warn_after, self._give_up_after = env_vars.stall_limits()
        self._awaited, self._late = "rank 0", [0]

    def waits_for(self, ranks: list[int], detail: str = "") -> None:
        self._awaited, self._late = name_ranks(ranks) + detail, ranks

    def check(self) -> None:
        waited = deadline_clock.now() - self._began
        if waited > self._give_up_after:
            raise StallError(
                f"{self._awaited} did not join the job within {self._give_up_after:g} s. Every "
                "rank must call dpl.init(), with the same WORLD_SIZE, MASTER_ADDR and MASTER_PORT. "
                "If that much time is needed, raise DPL_STALL_TIMEOUT (0 means never).",
                self._late,
            )
        if waited > self._warn_after and not self._warned:
            self._warned = True
            text = "dpl: rank %d has waited %.0f s for %s to join the job"
            _log.warning(text, self._rank, waited, self._awaited)

    def nap(self) -> None:
        self.check()
        time.sleep(min(0.1, 0.002 + (deadline_clock.now() - self._began) / 10))


def open_store(launch: TorchLaunch, deadline: Deadline) -> Store:
    """Serves the store or connects to it, as torch's env:// does, so that torch can share it."""
    serves = launch.rank == 0 and not launch.agent_serves
    where = f"{launch.address}:{launch.port}"
    # torch's own retries cannot be interrupted, and fill the screen.
    while not serves:
        try:
            socket.create_connection((launch.address, launch.port), timeout=2).close()
            break
        except OSError as error:
            deadline.waits_for([0], f", with the store at {where} ({error.strerror or error}),")
            deadline.nap()

    def connect() -> Store:
        return c10d.TCPStore(
            launch.address,
            launch.port,
            is_master=serves,
            timeout=timedelta(minutes=1),
            wait_for_workers=False,
            multi_tenant=serves,
            master_listen_fd=_loopback_listener(launch) if serves else None,
        )

    try:
        return interruptibly(connect, deadline.check)
    except c10d.DistError as error:
        raise DplError(
            f"rank {launch.rank} cannot {'serve' if serves else 'reach'} the job's store at "
            f"{where}: {error}. Check MASTER_ADDR, and choose a MASTER_PORT that no other job uses."
        ) from None


def _loopback_listener(launch: TorchLaunch) -> int | None:
    """Opens the store's port on loopback alone, if all ranks look for it there. torch opens all."""
    if not launch.is_on_loopback:
        return None
    try:
        return socket.create_server(("127.0.0.1", launch.port), backlog=socket.SOMAXCONN).detach()
    except OSError:  # torch serves a store there already, or will say what else is wrong
        return None


def meet(store: Store, rank: int, size: int, deadline: Deadline) -> tuple[JobStore, list[Place]]:
    """Returns a part of the store that is this attempt's alone, and all ranks' places."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    try:
        store = JobStore(store)
        own = Place(
            rank,
            size,
            socket.gethostname(),
            boot_id,
            Process.own(),
            store.route,
            secrets.token_hex(),
        )
        attempt, roll = (_call_roll if rank == 0 else _answer)(store, own, deadline)
    except c10d.DistError as error:
        raise DplError(f"the job's store went away before all ranks had joined: {error}") from None
    if len(sizes := {place.size for place in roll}) > 1:
        told = {place.rank: f"a world size of {place.size}" for place in roll}
        raise disagreement(f"the ranks were started for {len(sizes)} different jobs", told)
    if twice := [rank for rank, count in Counter(p.rank for p in roll).items() if count > 1]:
        hosts = ", ".join(dict.fromkeys(p.host_name for p in roll if p.rank in twice))
        raise DplError(
            f"more than one process has joined as {name_ranks(twice)} (on {hosts}). Give each "
            "process its own RANK, and each job its own MASTER_PORT.",
            twice,
        )
    return store.within(attempt), sorted(roll, key=lambda place: place.rank)


def _call_roll(store: JobStore, own: Place, deadline: Deadline) -> tuple[str, list[Place]]:
    attempt, roll, told = own.nonce[:12], [own], None
    arrivals = Mailbox(store, f"{attempt}/arrived")

    def look() -> None:
        nonlocal told
        roll.extend(arrivals.read())
        if (missing := sorted(set(range(own.size)) - {place.rank for place in roll})) != told:
            store.put(f"{attempt}/missing", told := missing)
            deadline.waits_for(missing)

    look()
    store.put("attempt", attempt)
    while True:
        interruptibly(look, deadline.check)
        clash = len({p.rank for p in roll}) < len(roll) or any(p.size != own.size for p in roll)
        if clash or len(roll) == own.size:
            store.put(f"{attempt}/roll", roll)
            if clash:
                time.sleep(0.5)  # for the others to read it, as the store may end with this rank
            return attempt, roll
        deadline.nap()


def _answer(store: JobStore, own: Place, deadline: Deadline) -> tuple[str, list[Place]]:
    attempt, next_count = "", time.monotonic() + 0.5

    def look() -> list[Place]:
        nonlocal attempt, next_count
        if store.has("attempt") and (newest := store.get("attempt")) != attempt:
            attempt = newest
            Mailbox.post(store, f"{attempt}/arrived", messages.dumps(own))
        if store.has(f"{attempt}/roll"):
            return list(store.get(f"{attempt}/roll"))
        if attempt and time.monotonic() > next_count:
            deadline.waits_for(store.get(f"{attempt}/missing") or [0])
            next_count = time.monotonic() + own.size / 10  # since it grows with the job
        return []

    while own not in (roll := interruptibly(look, deadline.check)):
        deadline.nap()
    return attempt, roll
