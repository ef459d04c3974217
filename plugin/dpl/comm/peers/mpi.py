"""The ranks of a job that an MPI launcher started. That launcher watches the other hosts."""

import socket
import threading
from collections.abc import Iterable
from typing import Any

from mpi4py import MPI

from dpl.comm.peers.base import Peers, Process
from dpl_launcher.runtime import save_orders


class MpiPeers(Peers):
    network = "mpi"

    def __init__(self, world: MPI.Intracomm) -> None:
        self.comm, self._mail = world.Dup(), world.Dup()
        nearby = world.Split_type(MPI.COMM_TYPE_SHARED, world.rank)
        local = dict(nearby.allgather((world.rank, Process.own())))
        nearby.Free()
        hosts, names = zip(*self.comm.allgather((min(local), socket.gethostname())), strict=True)
        super().__init__(world.rank, list(hosts), list(names), local)
        self._sending: list[MPI.Request] = []
        self._receiving: list[tuple[int, MPI.Request]] = []
        self._lock = threading.Lock()
        self._finalizing = False
        # MPI_Finalize first deletes these. A script may call it while a hub's thread reads mail.
        self._guard = MPI.Comm.Create_keyval(delete_fn=self._stop)
        MPI.COMM_SELF.Set_attr(self._guard, True)

    def _stop(self, *_: object) -> None:
        with self._lock:
            self._finalizing = True

    def send(self, peers: Iterable[int], message: Any) -> None:
        # MPICH crashes on a message to a rank that it knows to be lost. A job that is told to save
        # has failed, so its mail no longer matters.
        with self._lock:
            if not (self._finalizing or save_orders.is_given()):
                self._sending += [self._mail.isend(message, peer) for peer in peers]

    def receive(self) -> list[tuple[int, Any]]:
        messages, status = [], MPI.Status()
        with self._lock:
            if self._finalizing:
                return []
            self._sending = [request for request in self._sending if not request.Test()]
            # A probe may only move a message along, and leave it for the next one to find.
            while found := self._mail.improbe(status=status) or self._mail.improbe(status=status):
                self._receiving.append((status.source, found.irecv()))
            # Never a blocking receive: the sender of a long message may be busy, or stopped.
            unfinished: list[tuple[int, MPI.Request]] = []
            for peer, request in self._receiving:
                behind = any(peer == earlier for earlier, _ in unfinished)
                done, message = (False, None) if behind else request.test()
                if done:
                    messages.append((peer, message))
                else:
                    unfinished.append((peer, request))
            self._receiving = unfinished
        return messages

    @property
    def sending(self) -> bool:
        return bool(self._sending)

    @property
    def finalized(self) -> bool:
        return self._finalizing

    def close(self, failed: bool) -> None:
        MPI.COMM_SELF.Delete_attr(self._guard)  # whoever started MPI finalises it
