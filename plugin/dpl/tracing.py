"""Reports what dpl is doing to its own recorder and to `torch.profiler`, while either one runs.

The engine and the step call this module. `dpl.profiling` turns the entries into timelines.
"""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

import torch

from dpl import _torch
from dpl_launcher.runtime.accounting.ledger import UPDATE, ledger

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
now = time.monotonic_ns


class Kind(StrEnum):
    LOADING = "loading"
    BACKWARD = "backward"
    CLIPPING = "clipping"
    UPDATE = "update"
    STEP = "step"  # an update that holds other work too, or that shrinks with more ranks
    COLLECTIVE = "collective"  # the script is blocked in the engine
    TRANSFER = "transfer"
    WAITING = "waiting"


class Described(Protocol):
    """What a trace shows of an operation's header."""

    @property
    def channel(self) -> Hashable: ...
    @property
    def kind(self) -> str: ...


class Activity(NamedTuple):
    """Something that begins and later ends, on one thread."""

    kind: Kind
    thread: str
    header: Described | None = None
    announced: int | None = None  # when this rank gave the operation to the engine

    @property
    def name(self) -> str:
        if self.header is None or self.kind is Kind.WAITING:
            return "update" if self.kind is Kind.STEP else self.kind.value
        kind, channel = self.header.kind, self.header.channel
        if kind == "bucket" and isinstance(channel, tuple):
            kind = f"bucket {channel[-1]}"
        return "transfer: " * (self.kind is Kind.TRANSFER) + kind.replace("backward", "gradients")


class Entry(NamedTuple):
    """The beginning or the end of an activity."""

    time: int
    activity: Activity
    ends: bool = False
    failed: bool = False
    bytes_sent: int = 0


log: Callable[[Entry], None] | None = None  # the recorder's
times_updates = False  # a summary or a timeline is wanted
is_profiling = _torch.is_profiling
self_tracing: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers whose update is dpl's own span


def set_log(recorders: Callable[[Entry], None] | None) -> None:
    global log
    log = recorders


def is_on() -> bool:
    return bool(log or is_profiling())


def activity(kind: Kind, header: Described | None = None, announced: int | None = None) -> Activity:
    return Activity(kind, threading.current_thread().name, header, announced)


@contextmanager
def span(activity: Activity, bytes_sent: Callable[[], int] = int) -> Iterator[None]:
    """Traces a block. `bytes_sent` reads a counter, whose growth the span gets."""
    write, before, failed = log or _ignore, bytes_sent(), True
    shown = is_profiling()
    with torch.profiler.record_function(f"dpl::{activity.name}") if shown else nullcontext():
        write(Entry(now(), activity))
        try:
            yield
            failed = False
        finally:
            write(Entry(now(), activity, True, failed, bytes_sent() - before))


def _ignore(entry: Entry) -> None:
    pass


def traced(kind: Kind) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Makes each call of a function a span. The ledger counts clipping as part of the update."""
    change = UPDATE if kind is Kind.CLIPPING else 0

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not (times_updates or is_on()):
                return function(*args, **kwargs)
            try:
                ledger.enter(change)
                with span(activity(kind)):
                    return function(*args, **kwargs)
            finally:
                ledger.enter(-change)

        return _torch.disable_compiler(call)  # type: ignore[no-any-return]

    return decorate
