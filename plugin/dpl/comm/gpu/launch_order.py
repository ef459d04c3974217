"""Puts the NCCL calls of all groups into one order, on which all ranks agree.

Each group orders its own operations, but two groups run on two threads. If one rank launched group
A's kernel and then B's, and another rank B's and then A's, each GPU could wait for the other.

So a process has one lock, which it holds for each launch. Every rank makes the world's launches in
the same order anyway, so those cost no further round, and they divide time into numbered intervals.
Any other group launches only while all its ranks hold their locks in the same interval. Within an
interval those moments follow each other in time. Events make the GPU keep to that order.

A reservation (reservation.py) lets the ranks get ahead of each other in the world's launches. While
one is open, the ranks compare their intervals before any other launch, and those behind fill in.
"""

import random
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from dpl.comm.backends.base import HostBackend, Reduction
from dpl.comm.engine.scheduler import WORLD_KEY, GroupScheduler
from dpl.comm.events import Mark
from dpl.comm.gpu.watchdog import NcclWork

if TYPE_CHECKING:
    from dpl.comm.gpu.reservation import Reservation

_FIRST_PATIENCE_SECONDS = 0.004
_MOST_PATIENCE_SECONDS = 0.25


class NcclLaunchOrder:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.reservation: Reservation | None = None  # open on all ranks, or on none
        self.interval = 0
        self._chance = random.Random()  # the script's own random numbers stay as they are
        self._latest: Mark | None = None

    def in_turn(
        self, host: HostBackend, scheduler: GroupScheduler, launch: Callable[..., None], *args: Any
    ) -> None:
        """Waits, with the group's other ranks, until it may launch, and does so.

        Groups that hold each other up let go, and try again at different times. The pauses
        grow longer, since on a busy host a thread may not run at all within a short pause.
        """
        if scheduler.key == WORLD_KEY:
            with self.lock:
                if self.reservation is not None and not host.agree(2 * self.interval + 1):
                    self._catch_up(host, held=True)
                self.interval += 1
                return launch(*args)
        patience = _FIRST_PATIENCE_SECONDS
        while True:
            held = self.lock.acquire(timeout=patience * self._chance.random())
            try:
                if host.agree(2 * self.interval + 1 if held else 2 * host.rank + 2):
                    return launch(*args)
                self._catch_up(host, held)
            finally:
                if held:
                    self.lock.release()
            scheduler.check()
            time.sleep(patience * self._chance.random())
            patience = min(1.5 * patience, _MOST_PATIENCE_SECONDS)

    def _catch_up(self, host: HostBackend, held: bool) -> None:
        furthest = torch.tensor([self.interval], device="cpu")
        host.allreduce([furthest], Reduction("max"))
        if held and self.reservation is not None:
            self.reservation.fill_in(max(int(furthest) - self.interval, 0))

    def keep_promise(self) -> None:
        """Launches all that is still reserved, so that no other rank's GPU waits for this one."""
        if (reservation := self.reservation) is not None:
            reservation.fill_in()

    def queue(
        self, work: NcclWork, stream: torch.cuda.Stream, calls: Callable[..., None], *args: Any
    ) -> None:
        """Has `calls(*args, stream's handle)` queue the work, behind all earlier launches."""
        if self._latest is not None:
            self._latest.precede(stream)
        try:
            calls(*args, stream.cuda_stream)
        finally:
            self._latest = work.end = Mark(stream)
