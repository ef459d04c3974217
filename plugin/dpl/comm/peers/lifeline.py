"""Notices the loss of another host, by a Gloo connection on which nothing is ever sent."""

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
        self._closing = False
        self._thread = threading.Thread(target=self._watch, name="dpl-lifeline", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        for distance in range(1, len(self._ranks)):
            member = (self._group.rank() + distance) % len(self._ranks)
            with contextlib.suppress(RuntimeError):  # only the connection's end ends this wait
                self._group.recv([torch.empty(1, device="cpu")], member, 0).wait()
            if self._closing:
                return
            self._on_loss(self._ranks[member])

    def close(self) -> None:
        self._closing = True
        gloo_groups.abort(self._group)
        self._thread.join()
        del self._group
