"""Idles for longer than dpl's longest timeout, and then trains. The clock is scaled.

Gloo's ports are chosen at random, so no proxy can be put before them. Instead each rank does to
its TCP connections what a proxy would: it closes those on which the kernel sees no more data.
"""

import socket
import struct
import threading
import time
from contextlib import suppress
from datetime import timedelta

import joined
import psutil
import torch

import dpl
from dpl.comm.peers import gloo_groups

gloo_groups.NEVER = timedelta(seconds=8)
gloo_groups._SECONDS_BETWEEN_BEATS = 0.1
IDLE_SECONDS = 6
closed = threading.Event()


def seconds_idle(connection):
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56)
    last_data_sent, last_data_received = struct.unpack("44xI4xI", info)
    return min(last_data_sent, last_data_received) / 1000


def close_idle_connections():
    while True:
        for each in psutil.Process().net_connections("tcp"):
            with suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as own:
                if each.status == "ESTABLISHED" and seconds_idle(own) > IDLE_SECONDS:
                    own.shutdown(socket.SHUT_RDWR)
                    closed.set()
        time.sleep(0.3)


def communicate():
    """Uses the groups of the hosts' first ranks, of all ranks, and of one pair."""
    assert dpl.allreduce(torch.ones(1)) == 3
    assert dpl.alltoall(torch.full((3,), dpl.rank())).tolist() == [0, 1, 2]
    if dpl.rank() == 0:
        dpl.send(torch.ones(1), 2)
    elif dpl.rank() == 2:
        assert dpl.recv(torch.zeros(1), 0) == 1


joined.weights_after(0, on_ranks=False)  # this imports the compiler, which takes seconds
dpl.init()
threading.Thread(target=close_idle_connections, daemon=True).start()
communicate()
time.sleep(gloo_groups.NEVER.total_seconds() + 1)
communicate()
# Such as the one on which Gloo found its peers. Either end may be the first to close it.
assert dpl.allreduce(torch.tensor(int(closed.is_set())))
dpl.reset()
joined.train()
