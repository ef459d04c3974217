"""Moves values between a group's first rank and the others, and has all of them fail together.

Each function is collective, and uses host memory alone. Ranks count within the group.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from dpl import messages
from dpl.comm.backends.base import ranges_of
from dpl.comm.backends.communicator import Communicator
from dpl.comm.builders import Run, by_rank
from dpl.comm.engine.operation import AllMetadata, BareRound, Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.errors import DplError, name_ranks
from dpl.train.transfer.buffers import new_buffer

T = TypeVar("T")


def _as_buffer(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else new_buffer(0)


def _exchange(
    comm: Communicator,
    source: Tensor,
    sent: Mapping[int, int],
    out: Tensor,
    received: Mapping[int, int],
) -> None:
    """`sent` and `received` give the bytes for and from each rank that has any."""
    to, of = (ranges_of([each.get(r, 0) for r in range(comm.size)]) for each in (sent, received))
    comm.alltoall(source[: to[-1][1]], to, out[: of[-1][1]], of)


class Transfers:
    """The transfers of one call, such as `dpl.load`, which all go under its header."""

    def __init__(self, scheduler: GroupScheduler, header: Header) -> None:
        self._scheduler, self._header = scheduler, header
        self.rank, self.size = scheduler.rank, scheduler.size

    def _run(self, run: Run, metadata: Hashable = None) -> Any:
        operation = Operation(self._header, run, metadata)
        operation.on_host = True
        return self._scheduler.run(operation)

    def compare(self, value: Hashable) -> AllMetadata:
        """Returns each distinct value with the ranks that gave it. It is cheap if all agree."""
        found: AllMetadata = self._scheduler.run(BareRound(self._header, value))
        return found

    def first_given(self, value: T | None) -> T | None:
        """Returns a copy of the lowest rank's value that is not None. It may be an error."""
        found = self.compare(None if value is None else messages.dumps(value))
        return next((messages.loads(data) for data in found if data is not None), None)

    def broadcast(self, data: bytes) -> bytes:
        def run(comm: Communicator, _: AllMetadata) -> bytes:
            comm.broadcast([length := torch.tensor(len(data), device="cpu")], 0)
            comm.broadcast([buffer := new_buffer(int(length)) if comm.rank else own], 0)
            return buffer.numpy().tobytes()

        own = _as_buffer(data)
        return bytes(self._run(run))

    def gather(self, data: bytes) -> list[bytes]:
        """Gives the first rank every rank's data, and the others an empty list."""

        def run(comm: Communicator, all_metadata: AllMetadata) -> list[bytes]:
            lengths = [] if comm.rank else by_rank(all_metadata)
            joined = new_buffer(sum(lengths))
            _exchange(comm, _as_buffer(data), {0: len(data)}, joined, dict(enumerate(lengths)))
            return [joined.numpy()[begin:end].tobytes() for begin, end in ranges_of(lengths)]

        return list(self._run(run, len(data)))

    def scatter(self, for_each: Sequence[bytes]) -> bytes:
        """Gives each rank its own of the first rank's items. The others give none."""

        def run(comm: Communicator, _: AllMetadata) -> bytes:
            sent = list(map(len, for_each))
            comm.broadcast([lengths := torch.tensor(sent or [0] * comm.size, device="cpu")], 0)
            own, joined = new_buffer(int(lengths[comm.rank])), _as_buffer(b"".join(for_each))
            _exchange(comm, joined, dict(enumerate(sent)), own, {0: len(own)})
            return own.numpy().tobytes()

        return bytes(self._run(run))

    def copy(self, buffer: Tensor, source: int, targets: Sequence[int]) -> None:
        """Copies the source's buffer into that of each target. Other ranks' are not looked at."""

        def run(comm: Communicator, _: AllMetadata) -> None:
            order = [source, *(rank for rank in targets if rank != source)]
            if len(order) == comm.size:
                comm.broadcast([buffer], source)
                return
            done = 1
            while done < len(order):  # all that have it pass it on, which doubles their number
                pairs = list(zip(order[:done], order[done:], strict=False))
                sent = {to: len(buffer) for by, to in pairs if by == comm.rank}
                received = {by: len(buffer) for by, to in pairs if to == comm.rank}
                _exchange(comm, buffer, sent, buffer, received)
                done += len(pairs)

        self._run(run)

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first rank, and gives every rank a copy of its result or its error."""
        outcome, failure = (b"", None) if self.rank else self._attempt(work)
        result: T
        result, copied = messages.loads(self.broadcast(outcome))
        if copied is not None:
            raise failure or copied
        return result

    def _attempt(self, work: Callable[[], Any]) -> tuple[bytes, Exception | None]:
        """Returns the result and the error, packed, and the error itself."""
        try:
            return messages.dumps((work(), None)), None
        except Exception as error:
            failure = error
            if not isinstance(error, OSError | DplError):  # a message would not carry its class
                failure = self._failure([self.rank], repr(error))
                failure.__cause__ = error
                for note in getattr(error, "__notes__", ()):
                    failure.add_note(note)
        return messages.dumps((None, failure)), failure

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on some ranks, the others raise too, and name them."""
        try:
            yield
        except Exception as error:
            self.compare(f"{type(error).__name__}: {error}")
            raise
        for problem, ranks in self.compare(None).items():
            if problem is not None:
                raise self._failure(ranks, problem)

    def _failure(self, ranks: Sequence[int], problem: str) -> DplError:
        culprits = [self._scheduler.ranks[rank] for rank in ranks]
        message = f"dpl.{self._header.kind}() failed on {name_ranks(culprits)}: {problem}"
        return DplError(message, culprits)
