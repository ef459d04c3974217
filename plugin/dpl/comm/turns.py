"""Puts the NCCL calls of all groups into one order, on which all ranks agree.

Each lane orders its own operations, but two lanes run on two threads. If one rank launched group
A's kernel and then B's, and another rank B's and then A's, each GPU could wait for the other.

So a process has one turn, and a group launches only while all its ranks hold theirs. Those moments
follow each other in time, which is one order for everybody. Events make the GPU keep to it.
"""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dpl.comm.backend import HostBackend, Waiter
from dpl.comm.streams import Mark

_HOLDS_TURN = 1
_PATIENCE_SECONDS = 0.004


class Turns:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._chance = random.Random()  # the script's own random numbers stay as they are
        self._latest: Mark | None = None

    @contextmanager
    def take(self, host: HostBackend, waiter: Waiter) -> Iterator[None]:
        """Collective. Groups that hold each other up let go, and try again at different times."""
        while True:
            held = self._turn.acquire(timeout=self._a_while())
            try:
                if host.agree(_HOLDS_TURN if held else 2 * host.rank + 2):
                    yield
                    return
            finally:
                if held:
                    self._turn.release()
            waiter.check()
            time.sleep(self._a_while())

    def _a_while(self) -> float:
        return _PATIENCE_SECONDS * self._chance.random()

    def begin_on(self, stream: torch.cuda.Stream) -> None:
        if self._latest is not None:
            self._latest.precede(stream)

    def end_on(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        self._latest = Mark.at_end_of(stream)
        return self._latest.event
