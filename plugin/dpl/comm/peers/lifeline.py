"""Notices the loss of another host, by a Gloo connection that carries only a heartbeat.

The end of the connection is what tells of a loss, and a missing beat never does. The beats keep
Gloo's own timeout from ending the wait, and a proxy from closing a connection that looks idle.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from dpl.comm.peers import gloo_groups


class Lifeline:
    """Each member watches the next one, and once that has gone, the one after it."""

    def __init__(self, group: Any, ranks: list[int], on_loss: Callable[[int], None]) -> None:
        """`ranks` are the members' global ranks."""
        self._group, self._ranks, self._on_loss = group, ranks, on_loss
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
                while self._group.recv([beat], member, 0).wait():
                    pass
            if self._closing.is_set():
                return
            self._on_loss(self._ranks[member])

    def _beat(self) -> None:
        beat, watcher = torch.zeros(1, device="cpu"), (self._group.rank() - 1) % len(self._ranks)
        with contextlib.suppress(RuntimeError):  # the watcher has gone
            while not self._closing.wait(gloo_groups.longest_silence()):
                self._group.send([beat], watcher, 0).wait()

    def close(self) -> None:
        self._closing.set()
        gloo_groups.abort(self._group)
        for thread in self._threads:
            thread.join()
        del self._group
