"""Orders a group's work on the GPU by events, so that the host never waits for the device.

    caller's stream   --ready------------------------------wait()-->
                          \\                               /
    group's side stream    `--> a submitted operation --finished

A blocking operation runs on its caller's stream, whichever thread drives it. Every operation also
follows the group's previous one, as it does on the CPU.

torch's allocator hands freed memory straight to the next tensor of the same stream. So a submitted
operation, and with it the tensors that its `run` holds, is kept until its work is over or its
submitter's stream has waited. A tensor that such a `run` makes must leave it as part of the result.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dpl import _torch
from dpl.comm import cuda
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import Operation
from dpl.comm.events import Mark
from dpl.errors import DplError


class Streams:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # At a high priority, a transfer does not queue behind all of backward's kernels.
        with cuda.api.device(device), cuda.api.stream(cuda.api.Stream(device, priority=-1)):
            self.side = cuda.current_stream(device)
        self._latest: Mark | None = None
        self._kept: dict[Operation, Mark] = {}  # in the order in which they ran
        self._lock = threading.Lock()

    def prepare_thread(self) -> None:
        """Puts one of dpl's own threads on the side stream, where submitted operations run."""
        cuda.prepare_thread(self.device)
        cuda.api.set_stream(self.side)

    def refuse_capture(self, kind: str) -> None:
        if cuda.api.is_current_stream_capturing():
            raise DplError(
                f"the {kind} at {call_site()} cannot be captured in a CUDA graph, "
                "since a replay would not meet the other ranks. Keep collectives, backward() and "
                "step() outside the capture; torch.cuda.make_graphed_callables does that."
            )

    @contextmanager
    def on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        # The device first: on a thread of the script, torch would restore GPU 0's stream.
        with cuda.api.device(self.device), cuda.api.stream(stream):
            yield

    def accept(self, operation: Operation, in_background: bool) -> None:
        """Chooses the operation's stream, on the thread that gives it."""
        operation.stream = cuda.current_stream(self.device)
        if in_background:
            operation.ready = Mark(operation.stream)
            operation.stream = self.side

    def run(self, operation: Operation, attempt: Callable[..., bool], *args: Any) -> bool:
        """Calls `attempt` on the operation's stream."""
        current = cuda.current_stream(self.device)
        stream = operation.stream or current
        self._follow_submitter(operation, stream)
        self._follow_previous(stream)
        try:
            if stream is current:
                return attempt(*args)
            with self.on(stream):
                return attempt(*args)
        finally:
            self._latest = operation.finished = Mark(stream)
            self._keep(operation, self._latest)

    def _follow_submitter(self, operation: Operation, stream: torch.cuda.Stream) -> None:
        if operation.ready is not None:
            operation.ready.precede(stream)

    def _follow_previous(self, stream: torch.cuda.Stream) -> None:
        if self._latest is not None:
            self._latest.precede(stream)

    def _keep(self, operation: Operation, until: Mark) -> None:
        with self._lock:
            while self._kept and self._kept[oldest := next(iter(self._kept))].is_passed():
                del self._kept[oldest]
            if operation.ready is not None:
                self._kept[operation] = until

    def hand_over(self, operation: Operation) -> None:
        """Makes the waiting thread's stream follow a submitted operation."""
        if operation.ready is None or operation.finished is None:
            return
        stream = cuda.current_stream(self.device)
        operation.finished.precede(stream)
        if operation.result is not None:
            self._lend_results(operation, stream)
        if stream is operation.ready.stream:
            with self._lock:
                self._kept.pop(operation, None)

    def _lend_results(self, operation: Operation, stream: torch.cuda.Stream) -> None:
        for value in _torch.tree_leaves(operation.result):
            if isinstance(value, torch.Tensor) and value.device == self.device:
                value.record_stream(stream)

    def close(self) -> None:
        with self._lock:
            for operation, finished in self._kept.items():
                assert operation.ready is not None
                finished.precede(operation.ready.stream)
            self._kept.clear()
