"""Records what the supervisor knows of each rank."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from dpl_launcher.ipc.wire import Message
from dpl_launcher.runtime import deadline_clock
from dpl_launcher.runtime.accounting.ledger import Reading
from dpl_launcher.runtime.wording import format_ranges, name_hosts


class Sender(Protocol):
    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None: ...


@dataclass
class RankState:
    number: int
    host: str
    link: Sender | None = None  # while its agent is connected

    ready: Message | None = None  # the agent has checked the host
    joining_since: float | None = None  # set while the rank is inside MPI_Init
    joined: bool = False
    must_finalise: bool = False  # from our MPI_Init to our MPI_Finalize
    finalising: bool = False  # the script is over, and the interpreter shuts down in order
    raised: Message | None = None
    exited: Message | None = None
    is_dying: bool = False  # it has ended, and its agent cannot learn yet how
    abort_code: int | None = None  # if it called MPI_Abort
    abandoned: bool = False  # mpiexec killed its shim
    lost: bool = False  # its agent's connection broke
    stopped_since: float | None = None
    debugging: bool = False  # at a debugger's prompt, or waiting for its turn
    stack: Message | None = None  # the answer to the last request
    asked_at: float | None = None  # while its agent owes the answer to a ping
    daemon: str = ""  # the name of the process that started its shim
    daemon_stopped_since: float | None = None
    daemon_lost: bool = False
    mpi_failure: str | None = None  # set if it ended inside MPI_Init: the cause, where known
    finished: bool = False  # its program has come to its end, whatever happened after that
    can_save: bool = False  # it listens for the order to save its last step
    saved: Message | None = None  # the answer to that
    failed_at: float | None = None
    ledger: Reading | None = None  # the last that its agent has sent
    on_status: Callable[[Message], None] | None = None  # while its agent owes a status

    def record(self, message: Message) -> None:
        kind, now = message["kind"], deadline_clock.now()
        if kind in ("ready", "raised", "exited", "stack", "saved"):
            setattr(self, kind, message)
        elif kind in ("finalising", "abandoned", "lost", "can_save"):
            setattr(self, kind, True)
        elif kind in ("joining", "joined"):
            self.joined = kind == "joined"
            self.must_finalise |= kind == "joining"
            self.joining_since = None if self.joined else now
        elif kind == "finalised":
            self.must_finalise = False
        elif kind == "stopped":
            self.stopped_since = now if message["stopped"] else None
        elif kind == "debugger":
            self.debugging = message["open"]
        elif kind == "pong":
            self._note_daemon(message, now)
            self.is_dying |= bool(message.get("is_dying"))  # the last answer may follow its reaping
        elif kind == "status" and self.on_status:
            on_status, self.on_status = self.on_status, None
            on_status(message)
        if message.get("ledger"):
            self.ledger = Reading.from_json(message["ledger"])
        self.mpi_failure = self.mpi_failure or message.get("mpi_failure", self.mpi_failure)
        if message.get("is_last") or (kind == "exited" and not self._has_failed()):
            self.finished = not (self.raised and self.raised["status"])
        if self.failed_at is None and self._has_failed():
            self.failed_at = time.monotonic()

    @property
    def is_gone(self) -> bool:
        return self.exited is not None or self.lost or self.abandoned

    @property
    def has_returned(self) -> bool:
        return self.failed_at is None and (self.finalising or self.exited is not None)

    @property
    def vanished(self) -> bool:
        """Tells whether the rank exited with status 0 but without finalising MPI.

        The others would wait for it.
        """
        if not self.exited or self.exited["code"] or (self.raised and self.raised["status"]):
            return False
        return self.must_finalise or (self.joined and not self.finalising)

    def send(self, kind: str, data: bytes = b"", **fields: object) -> None:
        if self.link:
            self.link.send(kind, data, **fields)

    def ask_for_status(self, on_status: Callable[[Message], None]) -> None:
        """Keeps one question open at most, so that none pile up for an agent that is stopped."""
        if self.on_status is None:
            self.send("status")
        self.on_status = on_status

    def _note_daemon(self, pong: Message, now: float) -> None:
        self.asked_at, self.daemon = None, str(pong["daemon"])
        self.daemon_lost |= pong["state"] == "gone"
        is_stopped = pong["state"] == "stopped"
        self.daemon_stopped_since = (self.daemon_stopped_since or now) if is_stopped else None

    def _has_failed(self) -> bool:
        if self.raised and self.raised["status"]:
            return True
        if self.exited:
            return bool(self.exited["code"]) or self.vanished
        return self.lost or self.abandoned or self.daemon_lost


def name_ranks(ranks: Iterable[RankState], hosts: bool = True) -> str:
    """Formats ranks as "ranks 0-2, 5 on a, b"."""
    ranks = sorted(ranks, key=lambda rank: rank.number)
    text = f"rank{'s' * (len(ranks) != 1)} {format_ranges(rank.number for rank in ranks)}"
    return f"{text} on {name_hosts(rank.host for rank in ranks)}" if hosts else text
