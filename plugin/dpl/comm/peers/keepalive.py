"""Keeps every connection of a Gloo group in use, since proxies close those that look idle.

TCP's own keep-alive would not do: a proxy counts only the bytes that it passes on. Sends and
receives match by their tags, apart from the group's collectives, so no order is disturbed.
"""

import contextlib
import threading
from itertools import product
from typing import Any

import torch

from dpl.comm.peers import gloo_groups


class KeptAlive:
    """Owns a group. Every few seconds, the lower rank of each pair sends the higher one a byte."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="dpl-keepalive", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        group, rank = self.group, self.group.rank()
        byte = torch.zeros(1, dtype=torch.uint8, device="cpu")
        peers = [peer for peer in range(group.size()) if peer != rank]
        tags = gloo_groups.tags(group, gloo_groups.Purpose.KEEPALIVE)
        while not self._closing.wait(gloo_groups.longest_silence()):
            works = []
            # A connection that has failed is reported by whoever needs it next.
            for peer, tag in product(peers, tags):
                with contextlib.suppress(RuntimeError):
                    works.append((group.send if rank < peer else group.recv)([byte], peer, tag))
            for work in works:
                with contextlib.suppress(RuntimeError):
                    work.wait()

    def close(self) -> None:
        """Closes the connections, which ends any wait for a peer's beat."""
        self._closing.set()
        gloo_groups.abort(self.group)
        self._thread.join()
        del self.group
