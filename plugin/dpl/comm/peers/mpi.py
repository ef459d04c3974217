"""The ranks of a job that an MPI launcher started. That launcher watches the other hosts."""

import ctypes
import math
import socket
import threading
from array import array
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from mpi4py import MPI

from dpl import messages
from dpl.comm import _native
from dpl.comm.peers.base import Peers, Process
from dpl_launcher.runtime import reporting, save_orders

# Enough for dpl-run to learn of a rank's death, and to end this rank or tell it to save.
_SECONDS_TO_HOLD_A_CRASH = 20
_DAY = 24 * 60 * 60


class _Tally(NamedTuple):
    """Messages by receiver. Rank 0 adds up each rank's, and answers with the sum for that rank.

    So every rank can receive all its mail before MPI ends. UCX warns of any that is left, on the
    script's standard output.
    """

    counts: dict[int, int]


def allgather(comm: MPI.Comm, value: Any) -> list[Any]:
    """Takes the place of mpi4py's own, which would unpickle whatever arrives."""
    own, lengths = messages.dumps(value), array("q", bytes(8 * comm.size))
    comm.Allgather(array("q", [len(own)]), lengths)
    comm.Allgatherv(own, [joined := bytearray(sum(lengths)), lengths])
    ends = accumulate(lengths, initial=0)
    return [messages.loads(joined[begin:end]) for begin, end in pairwise(ends)]


def _library() -> ctypes.CDLL:
    """Opens mpi4py's extension, through which the names of its MPI library are found too."""
    return ctypes.CDLL(MPI.__file__)


def _hold_crashes(seconds: int) -> None:
    """MPICH crashes when it sends to a rank that it knows to be dead. See csrc/crash_hold.h."""
    code = ctypes.cast(_library().MPI_Isend, ctypes.c_void_p).value
    assert code is not None
    _native.hold_crashes_in(code, seconds)


class MpiPeers(Peers):
    network = "mpi"

    def __init__(self, world: MPI.Intracomm) -> None:
        self.comm, self._mail = world.Dup(), world.Dup()
        nearby = world.Split_type(MPI.COMM_TYPE_SHARED, world.rank)
        local = dict(allgather(nearby, (world.rank, Process.own())))
        nearby.Free()
        hosts, names = zip(*allgather(self.comm, (min(local), socket.gethostname())), strict=True)
        super().__init__(world.rank, list(hosts), list(names), local)
        self._sending: list[MPI.Request] = []
        self._receiving: list[tuple[int, MPI.Request, bytearray]] = []
        self._sent: Counter[int] = Counter()
        self._received = 0
        self._tallies: dict[int, _Tally] = {}  # by sender
        self._due: int | None = None  # the messages that all ranks have sent to this one
        self._lock = threading.Lock()
        self._finalizing = False
        # MPI_Finalize first deletes these. A script may call it while a hub's thread reads mail.
        self._guard = MPI.Comm.Create_keyval(delete_fn=self._stop)
        MPI.COMM_SELF.Set_attr(self._guard, True)
        if reporting.supervised():
            _hold_crashes(_SECONDS_TO_HOLD_A_CRASH)

    def outlast_lost_ranks(self, seconds: float) -> None:
        delay = _SECONDS_TO_HOLD_A_CRASH + math.ceil(min(seconds, _DAY))
        _hold_crashes(delay)
        # Open MPI aborts as soon as a TCP connection closes. This delays MPI_Abort too, so it is
        # set only for a rank that has something to save.
        if hasattr(library := _library(), "opal_abort_delay"):
            ctypes.c_int.in_dll(library, "opal_abort_delay").value = delay

    def _stop(self, *_: object) -> None:
        with self._lock:
            self._finalizing = True

    def send(self, peers: Iterable[int], message: Any) -> None:
        # A job that is told to save has failed, so its mail no longer matters.
        if self.finalized or save_orders.is_saving:
            return
        letter = messages.dumps(message)
        with self._lock:
            if not self._finalizing:
                for peer in peers:
                    self._sending.append(self._mail.Isend(letter, peer))
                    self._sent[peer] += 1

    def receive(self) -> list[tuple[int, Any]]:
        if self.finalized:
            return []
        letters, status = [], MPI.Status()
        with self._lock:
            if self._finalizing:
                return []
            self._sending = [request for request in self._sending if not request.Test()]
            # A probe may only move a message along, and leave it for the next one to find.
            while found := self._mail.Improbe(status=status) or self._mail.Improbe(status=status):
                room = bytearray(status.count)
                self._receiving.append((status.source, found.Irecv(room), room))
            # Never a blocking receive: the sender of a long message may be busy, or stopped.
            unfinished: list[tuple[int, MPI.Request, bytearray]] = []
            for peer, request, room in self._receiving:
                if any(peer == earlier for earlier, *_ in unfinished) or not request.Test():
                    unfinished.append((peer, request, room))
                elif isinstance(message := messages.loads(room), _Tally):
                    self._tallies[peer] = message
                else:
                    letters.append((peer, message))
            self._receiving = unfinished
            self._received += len(letters)
        if self._due is None and 0 in self._tallies:
            self._settle()
        return letters

    def finish_sending(self) -> None:
        tally = _Tally(dict(self._sent))
        if self.rank == 0:
            self._tallies[0] = tally
        else:
            self.send([0], tally)

    def _settle(self) -> None:
        if self.rank != 0:
            self._due = self._tallies[0].counts[self.rank]
        elif len(self._tallies) == self.size:
            total: Counter[int] = Counter()
            for tally in self._tallies.values():
                total.update(tally.counts)
            self._due = total[0]
            for peer in range(1, self.size):
                self.send([peer], _Tally({peer: total[peer]}))

    @property
    def in_transit(self) -> bool:
        return bool(self._sending) or self._due is None or self._received < self._due

    @property
    def finalized(self) -> bool:
        return self._finalizing or _native.holds_crash()

    def close(self, failed: bool) -> None:
        MPI.COMM_SELF.Delete_attr(self._guard)  # whoever started MPI finalises it
