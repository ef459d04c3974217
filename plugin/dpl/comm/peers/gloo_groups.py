"""Connects and aborts torch's Gloo groups, whose own waits cannot be ended."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from enum import IntEnum
from itertools import product
from typing import Any, TypeVar

import torch
import torch.distributed

T = TypeVar("T")
Store = Any
c10d: Any = torch.distributed  # whose stubs lack its stores

CHECK_SECONDS = 0.02
# Deadlines are the engine's. Gloo and the store count milliseconds in 31 bits, or 24 days.
NEVER = timedelta(days=20)
_SECONDS_BETWEEN_BEATS = 5.0  # proxies commonly close a connection after an idle minute


class Purpose(IntEnum):
    """What a send or a receive is for. Each purpose has tags of its own."""

    LIFELINE = 0
    KEEPALIVE = 1
    ABORT = 2


def tags(group: Any, purpose: Purpose) -> range:
    """Returns a tag for each network interface, since a tag also chooses among those."""
    interfaces = len(group.options._devices)
    return range(purpose * interfaces, (purpose + 1) * interfaces)


def interruptibly(call: Callable[[], T], check: Callable[[], None]) -> T:
    """Runs a call that may block for good on a thread, which is left behind if `check` raises."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="dpl-store", daemon=True)
    thread.start()
    thread.join(CHECK_SECONDS)
    while thread.is_alive():
        check()
        thread.join(CHECK_SECONDS)
    return future.result()


def longest_silence() -> float:
    """Returns the seconds after which a connection that must last is used again."""
    return min(_SECONDS_BETWEEN_BEATS, NEVER.total_seconds() / 4)


def own_client(store: Store, timeout: timedelta) -> Store:
    """Returns a new client of the store. A script's own store may have no way to make one."""
    try:
        client = store.clone()
    except c10d.DistError:
        raise
    except RuntimeError:
        return store
    client.set_timeout(timeout)
    return client


def connect(store: Store, rank: int, size: int, address: str | None) -> Any:
    """Blocks until all ranks have connected. With no `address` to listen on, Gloo picks one."""
    gloo = c10d.ProcessGroupGloo
    # A wait holds the client's lock, so two groups that shared one could wait for each other.
    store = own_client(store, NEVER)
    options = gloo._Options()
    if cards := os.environ.get("GLOO_SOCKET_IFNAME"):
        devices = [gloo.create_device(interface=name, lazy_init=False) for name in cards.split(",")]
    elif address is None:
        devices = [gloo.create_default_device(lazy_init=False)]
    else:
        devices = [gloo.create_device(address, lazy_init=False)]
    options._devices, options._timeout = devices, NEVER
    group = gloo(store, rank, size, options)
    # Gloo leaves its keys, which would pile up in a job that makes and frees many groups.
    group.barrier().wait()
    with contextlib.suppress(RuntimeError, AttributeError):  # not all stores can list their keys
        for key in store.list_keys() if rank == 0 else ():
            store.delete_key(key)
    return group


def abort(group: Any) -> None:
    """Fails all that the group has under way. Only a receive that times out makes Gloo do so."""
    nothing = torch.empty(1, device="cpu")
    for peer, tag in product(range(group.size()), tags(group, Purpose.ABORT)):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):  # at once, on a connection that is closed
                group.recv([nothing], peer, tag).wait(timedelta(milliseconds=1))
