"""Runs operations for the script: under a handle, or blocking. Keeps the names in flight."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from dpl.comm.lane import Lane
from dpl.comm.operation import Header, Operation
from dpl.compat.horovod.engine.errors import horovod_errors

_numbers = itertools.count(1)  # never reused, so a handle of an earlier session is unknown


class Channel(NamedTuple):
    """Unnamed operations of one kind share a channel, and so match in the order given."""

    kind: str
    name: str | None

    def header(self, *details: tuple[str, Any]) -> Header:
        """The name is among the details, so that reports of stalls and mismatches show it."""
        named = () if self.name is None else (("name", self.name),)
        return Header(self, f"hvd.{self.kind}", (*named, *details))


class Work(NamedTuple):
    lane: Lane
    operation: Operation
    deliver: Callable[[Any], Any] = lambda result: result  # runs on the waiting thread


class Handles:
    def __init__(self) -> None:
        self._works: dict[int, Work] = {}
        self._named: dict[Hashable, tuple[Operation, int]] = {}  # with the waits before it
        self._waits = 0

    def submit(self, work: Work) -> int:
        if key := self._check_name(work):
            self._named[key] = work.operation, self._waits
        handle = next(_numbers)
        self._works[handle] = work
        work.lane.submit(work.operation)
        return handle

    def run(self, work: Work) -> Any:
        self._check_name(work)
        self._waits += 1
        with horovod_errors():
            return work.deliver(work.lane.run(work.operation))

    def poll(self, handle: int) -> bool:
        if (work := self._works.get(handle)) is None:
            raise ValueError(f"the handle {handle} is unknown, or has been synchronized")
        done = work.operation.done
        self._waits += done
        return done

    def wait(self, handle: int) -> Any:
        if (work := self._works.pop(handle, None)) is None:
            return None
        self._waits += 1
        try:
            with horovod_errors():
                return work.deliver(work.lane.wait(work.operation))
        finally:
            key = work.lane.key, work.operation.header.channel
            if (held := self._named.get(key)) and held[0] is work.operation:
                del self._named[key]

    def unfinished(self, lane: Lane) -> list[Operation]:
        works = list(self._works.values())
        return [work.operation for work in works if work.lane is lane and not work.operation.done]

    def _check_name(self, work: Work) -> Hashable:
        """A name stays taken until the script has waited for something, however fast we are."""
        channel = work.operation.header.channel
        if not isinstance(channel, Channel) or channel.name is None:
            return None
        key = work.lane.key, channel
        if (held := self._named.get(key)) and (not held[0].done or held[1] == self._waits):
            raise ValueError(
                f"this rank's {channel.kind} named {channel.name!r} is still in flight; "
                "synchronize it first, or use another name"
            )
        return key
