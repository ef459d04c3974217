"""What a rank asks of the engine, and how that is announced to the other ranks."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import torch

from dpl import tracing
from dpl.comm.backends.communicator import Communicator
from dpl.comm.events import Mark
from dpl_launcher.runtime.accounting.ledger import TRANSFER, ledger

# Each distinct value of `metadata`, with the ranks (counted within the group) that gave it.
AllMetadata = Mapping[Any, Sequence[int]]


class Header(NamedTuple):
    """Operations of one channel match in the order given; different channels match in any order."""

    channel: Hashable
    kind: str
    details: tuple[tuple[str, Any], ...] = ()  # labelled values that must be equal on all ranks

    def detail(self, label: str) -> Any:
        return dict(self.details)[label]


@lru_cache(maxsize=512)
def digest_of(header: Header, metadata: Hashable) -> int:
    """Hashes what the ranks compare into 63 bits. It is odd: even numbers are the engine's own."""
    text = repr((header, metadata)).encode()
    return int.from_bytes(blake2b(text, digest_size=8).digest()) >> 1 | 1


class Operation:
    """One rank's part in a collective. `run` does the work, once all ranks have given the header.

    `metadata` is a small value that may differ between ranks, and `run` gets all of them. It may be
    called on any thread. If it raises MismatchError it must do so on all ranks. Any other error
    ends the group's communication.

    On a GPU, `run` sees all that its caller's stream had queued. A stream sees the results once the
    scheduler's `run` or `wait` has returned there; `done` alone does not say so. See streams.py.
    """

    # Added to the error if other ranks never come to this operation.
    advice = "Every rank must make each collective call: look for one under `if rank == 0:`."
    metadata: Hashable = None
    site = ""
    done = False
    callbacks: tuple[Callable[[], object], ...] = ()  # see GroupScheduler.when_done
    announced: int | None = None  # when the engine got it, for traces
    awaited_since: float | None = None
    timeout: float | None = None  # the script's own limit on that wait, beside the stall timeout
    patient = False  # a long wait is its purpose, and only `timeout` ends that
    optional = False  # it ends with no result if another rank waits elsewhere, and cannot shadow it
    warned = False
    result: Any = None
    error: BaseException | None = None
    caller: Any = None  # unless it is the main thread; see callers.py
    salt = 0  # that thread's part in the digest
    any_thread = False  # it is meant to meet the calls of other threads, as a send is
    subgroup = 0  # tells apart the script's groups that share a scheduler
    held_since: float | None = None
    on_host = False  # sure to touch no GPU, so it can do without events
    on_host_if_equal = False  # the same, but only if all ranks have given equal metadata
    stream: torch.cuda.Stream | None = None
    awaited_on: torch.cuda.Stream | None = None  # the stream of the thread that waits for it
    awaited_in_backward = False
    ready: Mark | None = None
    finished: Mark | None = None

    def __init__(
        self,
        header: Header,
        run: Callable[[Communicator, AllMetadata], Any],
        metadata: Hashable = None,
    ) -> None:
        self.header, self._run, self.metadata = header, run, metadata

    def run(self, comm: Communicator, all_metadata: AllMetadata) -> Any:
        return self._run(comm, all_metadata)

    def watched(self) -> "Operation | None":
        """What the script may be waiting for on a future, where the engine cannot see it."""
        return self if self.callbacks else None

    def attempt(self, comm: Communicator) -> bool:
        """Runs the operation if all ranks now give just this, with equal metadata."""
        if not comm.host.agree(digest_of(self.header, metadata := self.metadata) ^ self.salt):
            return False
        return self.execute(comm, {metadata: range(comm.size)})

    def execute(self, comm: Communicator, all_metadata: AllMetadata) -> bool:
        """Runs an operation that has matched, and keeps its result."""
        ledger.enter(TRANSFER)
        try:
            if not tracing.is_on():
                self.result = self.run(comm, all_metadata)
                return True
            with tracing.span(self.activity(tracing.Kind.TRANSFER), comm.bytes_sent):
                self.result = self.run(comm, all_metadata)
            return True
        finally:
            ledger.enter(-TRANSFER)

    def activity(self, kind: tracing.Kind) -> tracing.Activity:
        self.announced = self.announced or tracing.now()
        return tracing.activity(kind, self.header, self.announced)


class BareRound(Operation):
    """Moves no data: the ranks only match its header. The result is all ranks' metadata."""

    on_host = True

    def __init__(self, header: Header, metadata: Hashable = None) -> None:
        self.header, self.metadata = header, metadata

    def run(self, comm: Communicator, all_metadata: AllMetadata) -> AllMetadata:
        return all_metadata
