"""Refuses what a script does in training, without breaking a round or waiting for a GPU."""

import torch
from torch import Tensor

from dpl.comm.engine.call_site import call_site
from dpl.comm.warn import refuse


class Objections:
    """Belongs to one group, from init() to shutdown()."""

    def __init__(self) -> None:
        self._warned_of: set[str] = set()
        self._unread: dict[str, tuple[Tensor, bool, str]] = {}  # by message
        self._deferred: list[tuple[str, bool]] = []  # each message, and whether this rank prints it

    def refuse(self, message: str, speaks: bool = True, site: str | None = None) -> None:
        """Under --no-strict it warns only once, since the script may do the same at every pass."""
        if message not in self._warned_of:
            refuse(message, speaks, site)
            self._warned_of.add(message)

    def refuse_if(self, is_wrong: Tensor | bool, message: str, speaks: bool = True) -> None:
        """A condition that lies on a GPU is kept until `read`."""
        if not isinstance(is_wrong, Tensor) or is_wrong.is_cpu:
            if is_wrong:
                self.refuse(message, speaks)
        elif message in self._unread:
            self._unread[message][0].logical_or_(is_wrong)
        elif message not in self._warned_of:
            self._unread[message] = is_wrong.to(torch.bool, copy=True), speaks, call_site()

    def refuse_after_round(self, message: str, speaks: bool) -> None:
        """An error inside a round would break the group, so its caller uses `raise_deferred`."""
        self._deferred.append((message, speaks))

    def raise_deferred(self) -> None:
        found, self._deferred = self._deferred, []
        for message, speaks in found:
            refuse(message, speaks)

    def read(self) -> None:
        """Called by the steps that wait for the GPU anyway, to compare the replicas."""
        while self._unread:
            message, (is_wrong, speaks, site) = self._unread.popitem()
            if is_wrong:
                self.refuse(message, speaks, site)
