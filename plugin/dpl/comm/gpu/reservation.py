"""Launches a series of all-reduces on which the ranks have agreed in advance, with no more rounds.

Each rank promises to launch all of them, in order. It launches each one from its own thread, as
soon as it has the values. A rank that must not keep the others waiting *fills in*: it launches with
whatever the memory holds, and the ranks later ignore that result. It does so before any other NCCL
call for which it is behind (see launch_order.py), during a long wait, and at shutdown.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dpl.comm import cuda
from dpl.comm.events import Mark
from dpl.comm.gpu.launch_order import NcclLaunchOrder
from dpl.comm.gpu.watchdog import NcclWatchdog, NcclWork


class Reservation:
    def __init__(
        self,
        work: NcclWork,
        allocated: Mark,
        side: torch.cuda.Stream,
        queue_sum: Callable[[Tensor, int], None],
        order: NcclLaunchOrder,
        watchdog: NcclWatchdog,
    ) -> None:
        """The work's tensors are flat, and their memory is free for use from `allocated` on."""
        self.work, self._tensors = work, work.reserved
        self._allocated, self._side, self._queue_sum = allocated, side, queue_sum
        self._order, self._lock, self._watchdog = order, order.lock, watchdog
        self._device: torch.device = self._tensors[0].device
        self._launched = 0

    def launch(self, index: int, write: Callable[..., object], *args: object) -> None:
        """Has `write(*args, stream)` put this rank's values into a tensor, and launches its sum.

        Indices come in rising order. It does nothing if the rank has already filled in.
        """
        with self._lock:
            if index == self._launched:
                self._allocated.precede(stream := cuda.current_stream(self._device))
                write(*args, stream)
                self._launch_next(Mark(stream))

    def fill_in(self, count: float = math.inf) -> None:
        """Launches the next `count` all-reduces, or all that are left. Any thread may call it."""
        with self._lock:
            if left := int(min(count, len(self._tensors) - self._launched)):
                with cuda.api.device(self._device):
                    for _ in range(left):
                        self._launch_next(self._allocated)

    def wait(self) -> None:
        """Makes the current stream follow all the all-reduces, and lets go of their tensors.

        A tensor that lived on here would look like a script's alias of the gradients in it.
        """
        with self._lock:
            end = self.work.end
            assert self._launched == len(self._tensors) and end is not None
            end.precede(stream := cuda.current_stream(self._device))
            if stream is not self._allocated.stream:  # which may be given the memory next
                end.precede(self._allocated.stream)
            self._tensors.clear()  # the watchdog holds the same list
            self._launched = 0

    def _launch_next(self, ready: Mark) -> None:
        work, order, tensor = self.work, self._order, self._tensors[self._launched]
        ready.precede(self._side)
        self._watchdog.watch(work, order.queue, work, self._side, self._queue_sum, tensor)
        order.interval += 1
        self._launched += 1
