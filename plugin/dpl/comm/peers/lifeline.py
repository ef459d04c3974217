"""Notices the loss of another host, by a Gloo connection that carries only a heartbeat.

The end of the connection is what tells of a loss, and a missing beat never does. The beats keep
Gloo's own timeout from ending the wait.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from dpl.comm.peers import gloo_groups
from dpl.comm.peers.keepalive import KeptAlive


class Lifeline:
    """Each member watches the next one, and once that has gone, the one after it."""

    def __init__(self, group: Any, ranks: list[int], on_loss: Callable[[int], None]) -> None:
        """`ranks` are the members' global ranks."""
        self._group, self._ranks, self._on_loss = group, ranks, on_loss
        self._tag = gloo_groups.tags(group, gloo_groups.Purpose.LIFELINE)[0]
        self._kept = KeptAlive(group)  # or a member after the next could seem lost with it
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=work, name="dpl-lifeline", daemon=True)
            for work in (self._watch, self._beat)
        ]
        for thread in self._threads:
            thread.start()

    def _watch(self) -> None:
        beat = torch.empty(1, device="cpu")
        for distance in range(1, len(self._ranks)):
            member = (self._group.rank() + distance) % len(self._ranks)
            with contextlib.suppress(RuntimeError):
                while self._group.recv([beat], member, self._tag).wait():
                    pass
            if self._closing.is_set():
                return
            self._on_loss(self._ranks[member])

    def _beat(self) -> None:
        beat, watcher = torch.zeros(1, device="cpu"), (self._group.rank() - 1) % len(self._ranks)
        with contextlib.suppress(RuntimeError):  # the watcher has gone
            while not self._closing.wait(gloo_groups.longest_silence()):
                self._group.send([beat], watcher, self._tag).wait()

    def close(self) -> None:
        self._closing.set()
        self._kept.close()
        for thread in self._threads:
            thread.join()
        del self._group
