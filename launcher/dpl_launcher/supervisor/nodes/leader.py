"""Gathers the other hosts' dpl-runs at node 0, and reaches their ranks through them."""

import signal
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import auth
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Link, Message
from dpl_launcher.plan.job import Job
from dpl_launcher.plan.node import Node
from dpl_launcher.runtime import deadline_clock, env_vars
from dpl_launcher.runtime.hosts import LOOPBACK
from dpl_launcher.runtime.wording import format_ranges
from dpl_launcher.supervisor.diagnosis import START_FAILURE_STATUS, Verdict
from dpl_launcher.supervisor.nodes import node_protocol
from dpl_launcher.supervisor.rank_state import RankState
from dpl_launcher.supervisor.signals import Interrupts
from dpl_launcher.supervisor.startup.gate import Gate
from dpl_launcher.supervisor.startup.rank_specs import Agreement, silence_limit

_SAY_WHO_IS_MISSING_AFTER = 3.0
_TIME_TO_END = 15.0
_TIME_TO_ANSWER = 10.0


@dataclass(eq=False)
class _Follower:
    number: int
    link: Link
    host: str = ""
    count: int = 0
    ranks: dict[int, RankState] = field(default_factory=dict)  # in the attempt that is running
    is_ending: bool = False
    # A later caller with the same number, which takes this one's place unless it answers a probe.
    successor: "_Follower | None" = None
    probed_at: float | None = None


@dataclass
class _Relay:
    """Takes the place of the connection to a rank's agent."""

    link: Link
    rank: int

    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        if kind == "ping":
            self.link.send("ping", rank=self.rank)
        else:
            self.link.send("order", rank=self.rank, order={"kind": kind, **fields})


class Leader:
    def __init__(
        self,
        job: Job,
        node: Node,
        loop: EventLoop,
        interrupts: Interrupts,
        say: Callable[[str], None],
    ) -> None:
        self._job = job
        self._node = node
        self._loop = loop
        self._interrupts = interrupts
        self._say = say
        self._terms = node_protocol.terms(job.settings)
        self._followers: dict[int, _Follower] = {}
        self._handle: Callable[[RankState, Message], None] = lambda *_: None
        self._has_begun = False
        self._dispute = ""
        secret = node_protocol.take_secret(job.settings, node)
        # Some operators for Kubernetes give node 0 "localhost", and the others its real address.
        may_open = node.master_addr == "localhost" and (secret or job.settings.trusted_network)
        is_private = node.master_addr in LOOPBACK and not may_open
        listener = auth.Listener(False, node.master_port, secret, loopback=is_private)
        self._gate = Gate(loop, listener, node.total, self._admit)

    def gather(self) -> Job | Verdict:
        """Waits for all nodes, and returns the job on them, or why there is none."""

        def is_settled() -> bool:
            self.tick()
            return bool(not self._missing() or self._dispute or self._interrupts.verdict())

        limit = self._job.settings.start_timeout or float("inf")
        began = deadline_clock.now()
        self._loop.run_until(is_settled, min(limit, _SAY_WHO_IS_MISSING_AFTER))
        if not is_settled() and limit > _SAY_WHO_IS_MISSING_AFTER:
            self._say(f"waiting for {self._missing()} at {self._node.master}")
            self._loop.run_until(
                lambda: is_settled() or deadline_clock.now() - began > limit, float("inf")
            )
        if verdict := self._interrupts.verdict():
            return verdict
        try:
            if self._dispute or self._missing():
                raise LaunchError(self._dispute or self._explain_absence(limit))
            self._has_begun = True
            others = [(each.host, each.count) for _, each in sorted(self._followers.items())]
            return self._job.among([(socket.gethostname(), self._job.size), *others])
        except LaunchError as error:
            return Verdict(START_FAILURE_STATUS, str(error), may_restart=False)

    def tick(self) -> None:
        """Gives up a node that has a successor and does not answer. Its host has fallen silent."""
        limit = time.monotonic() - _TIME_TO_ANSWER
        for follower in list(self._followers.values()):
            if follower.probed_at is not None and follower.probed_at < limit:
                self._drop(follower)

    def begin_attempt(
        self,
        job: Job,
        restart_count: int,
        ranks: Sequence[RankState],
        handle: Callable[[RankState, Message], None],
    ) -> None:
        self._handle = handle
        nodes = [(host, len(numbers)) for host, numbers in job.blocks]
        for follower in self._followers.values():
            follower.ranks = {number: ranks[number] for number in job.blocks[follower.number].ranks}
            for rank in follower.ranks.values():
                rank.link = _Relay(follower.link, rank.number)
        self._tell_all("attempt", nodes=nodes, restart_count=restart_count, token=job.token)

    def start(self, agreement: Agreement) -> None:
        self._tell_all("start", port=agreement.master_port, sharing=agreement.sharing)

    def end_attempt(self) -> None:
        for follower in self._followers.values():
            if follower.ranks:
                follower.link.send("end")
                follower.ranks, follower.is_ending = {}, True

    def wait_for_the_end(self, job: Job, lost_hosts: frozenset[str]) -> None:
        """Waits until the other nodes' ranks are gone, so that the report comes last."""
        awaited = [
            f for f in self._followers.values() if job.blocks[f.number].host not in lost_hosts
        ]
        self._loop.run_until(lambda: not any(f.is_ending for f in awaited), _TIME_TO_END)

    def announce(self, report: str) -> None:
        """Gives the others a report's headline. The rest quotes this host's files."""
        headline, _, rest = report.partition("\n")
        self._tell_all("say", text=headline + " (node 0 has the full report)" * bool(rest))

    def finish(self, status: int) -> None:
        self._gate.close()
        for follower in self._followers.values():
            if follower.successor:  # it has not run, and must not look as if it had finished
                follower.successor.link.send("finish", status=status or START_FAILURE_STATUS)
                follower.successor = None
        self._tell_all("finish", status=status)
        # Closing first could reset a connection before the status has been read.
        self._loop.run_until(lambda: not self._followers, 2)

    def _tell_all(self, kind: str, **fields: object) -> None:
        for follower in self._followers.values():
            follower.link.send(kind, b"", **fields)

    def _missing(self) -> str:
        present = {
            n for n, each in self._followers.items() if not (each.is_ending or each.successor)
        }
        numbers = set(range(1, self._node.total)) - present
        return f"node{'s' * (len(numbers) > 1)} {format_ranges(numbers)}" if numbers else ""

    def _explain_absence(self, limit: float) -> str:
        text = (
            f"{self._missing()} of {self._node.total} did not come to {self._node.master} within "
            f"{limit:g} s (--start-timeout). "
        )
        if self._gate.wrong_secrets:
            return text + f"A caller was turned away: its {env_vars.JOB_SECRET} differs"
        return text + "Each host needs its own --node-rank, and node 0's address as --master-addr"

    def _admit(self, number: int, link: Link) -> None:
        auth.give_up_after(link.socket, silence_limit(self._job))
        link.never_block(self._loop)
        self._loop.watch(link.socket.fileno(), partial(self._receive, _Follower(number, link)))

    def _receive(self, follower: _Follower) -> None:
        try:
            messages = follower.link.receive()
            for message in messages or ():
                if self._followers.get(follower.number) is follower:
                    self._follow_up(follower, message)
                elif message["kind"] == "hello":
                    self._greet(follower, message)
        except node_protocol.MALFORMED:
            messages = None
        if messages is None:
            self._drop(follower)

    def _greet(self, caller: _Follower, hello: Message) -> None:
        caller.host, caller.count = node_protocol.read_node(hello["host"], hello["count"])
        for name, own in self._terms.items():
            if (theirs := hello["terms"][name]) != own:
                objection = (
                    f"the hosts disagree: node 0 on {socket.gethostname()} has {own}, but "
                    f"node {caller.number} on {caller.host} has {theirs}"
                )
                is_stray = hello["terms"]["--rdzv-id"] != self._terms["--rdzv-id"]
                return self._turn_away(caller, objection, is_stray)
        if not 0 < caller.number < self._node.total:
            raise ValueError("no dpl-run with these terms would call so")
        if (holder := self._followers.setdefault(caller.number, caller)) is caller:
            return
        if holder.successor:
            self._turn_away(holder.successor, _twice(holder.successor, caller))
        holder.successor = caller
        if holder.is_ending:  # its host has come up again
            self._drop(holder)
        elif holder.probed_at is None:
            holder.probed_at = time.monotonic()
            holder.link.send("probe")

    def _keep_place(self, holder: _Follower) -> None:
        """A node that is being stopped will go by itself, so its successor may wait."""
        holder.probed_at = None
        if holder.successor and not self._interrupts.received:
            self._turn_away(holder.successor, _twice(holder, holder.successor))
            holder.successor = None

    def _turn_away(self, caller: _Follower, objection: str, is_stray: bool = False) -> None:
        caller.link.send("say", text=objection)
        caller.link.send("finish", status=START_FAILURE_STATUS)
        if self._has_begun or is_stray:
            self._say(f"warning: turned a caller away: {objection}")
        else:
            self._dispute = objection

    def _follow_up(self, follower: _Follower, message: Message) -> None:
        if message["kind"] == "alive":
            self._keep_place(follower)
        elif message["kind"] == "signal":
            self._interrupts.receive(signal.Signals[message["name"]], follower.number)
        elif message["kind"] == "ended":
            follower.is_ending = False
        elif follower.ranks and message["kind"] == "pong":
            pong = {"kind": "pong", "daemon": "", "state": "running"}  # there is no MPI
            self._pass_on(follower.ranks[message["rank"]], pong | {"is_dying": message["is_dying"]})
        elif follower.ranks and message["report"]["kind"] in node_protocol.REPORTS:
            report = message["report"] | {"data": message["data"]}
            self._pass_on(follower.ranks[message["rank"]], report)

    def _pass_on(self, rank: RankState, report: Message) -> None:
        if report["kind"] == "lost":
            rank.link = None
        self._handle(rank, report)

    def _drop(self, follower: _Follower) -> None:
        self._loop.forget(follower.link.socket.fileno())
        follower.link.socket.close()
        follower.is_ending = False
        holder = self._followers.get(follower.number)
        if holder is follower:
            del self._followers[follower.number]
            if follower.successor:
                self._followers[follower.number] = follower.successor
        elif holder and holder.successor is follower:
            holder.successor = holder.probed_at = None
        for rank in follower.ranks.values():
            self._pass_on(rank, {"kind": "lost"})


def _twice(first: _Follower, second: _Follower) -> str:
    return f"two dpl-runs have --node-rank {first.number}: on {first.host} and on {second.host}"
