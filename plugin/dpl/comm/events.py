"""Marks points in a GPU stream's work with CUDA events, for other streams to wait for."""

import torch

from dpl.comm import cuda

# Events are used again and never destroyed, since a forked child that destroys one aborts.
_spare_events: list[torch.cuda.Event] = []
cuda.never_free(_spare_events)


class Mark:
    """The point that a stream's work has reached by now."""

    __slots__ = ("_event", "stream")

    def __init__(self, stream: torch.cuda.Stream) -> None:
        try:
            self._event = _spare_events.pop()
        except IndexError:
            self._event = cuda.api.Event()
        self.stream = stream
        self._event.record(stream)

    def __del__(self, spare: list[torch.cuda.Event] = _spare_events) -> None:
        spare.append(self._event)

    def precede(self, stream: torch.cuda.Stream) -> None:
        """Makes all later work of `stream` wait for this point."""
        if stream is not self.stream:
            self._event.wait(stream)

    def wait(self) -> None:
        """Makes the host wait for this point."""
        self._event.synchronize()

    def is_passed(self) -> bool:
        return bool(self._event.query())
