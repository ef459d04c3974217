"""Runs this host's part of a job that the dpl-run of node 0 leads."""

import signal
import socket
import time
from collections import deque
from collections.abc import Sequence

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import auth
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Link, Message
from dpl_launcher.plan.job import Job
from dpl_launcher.plan.node import Node
from dpl_launcher.runtime import deadline_clock, env_vars
from dpl_launcher.supervisor import signals
from dpl_launcher.supervisor.diagnosis import Verdict, with_hidden_errors
from dpl_launcher.supervisor.nodes import node_protocol
from dpl_launcher.supervisor.rank_state import RankState
from dpl_launcher.supervisor.startup.own_ranks import OwnRanks
from dpl_launcher.supervisor.startup.rank_specs import Agreement, silence_limit
from dpl_launcher.supervisor.streams.output import Output
from dpl_launcher.supervisor.survivors import Survivors

_SECONDS_PER_CALL = 3.0
_SECONDS_BETWEEN_CALLS = 0.25
_SAY_WHO_IS_MISSING_AFTER = 3.0
_LEADERS_LEAD = 5.0  # after a signal's grace period; a leader that still answers ends the job first


class Follower:
    def __init__(self, job: Job, node: Node, loop: EventLoop, output: Output) -> None:
        self._job = job
        self._node = node
        self._loop = loop
        self._output = output
        self._leader: Link | None = None
        self._inbox: deque[Message] = deque()  # since some are too slow to serve in a callback
        self._own: OwnRanks | None = None
        self._received: signal.Signals | None = None
        self._give_up_at = float("inf")
        self._time_is_up = deadline_clock.now() + (job.settings.timeout or float("inf"))
        signals.catch(loop, self._signalled, lambda: self.ranks)

    @property
    def ranks(self) -> Sequence[RankState]:
        return self._own.ranks if self._own else ()

    def run(self) -> int:
        try:
            verdict = self._connect() or self._serve()
        except node_protocol.MALFORMED:
            verdict = Verdict(1, f"cannot understand node 0 at {self._node.master}")
        finally:
            self._end_ranks()
        if verdict.report:
            self._output.say(verdict.report)
        return verdict.status

    def in_a_hurry(self) -> bool:
        return self._received is not None or deadline_clock.now() > self._time_is_up

    def _connect(self) -> Verdict | None:
        node, settings = self._node, self._job.settings
        secret = node_protocol.take_secret(settings, node)
        began, has_said = time.monotonic(), False
        while not self._received:
            try:
                leader = self._leader = auth.call(
                    node.master_addr, node.master_port, secret, node.rank, _SECONDS_PER_CALL
                )
            except PermissionError:
                raise LaunchError(
                    f"turned away at {node.master}: {env_vars.JOB_SECRET} differs from node 0's, "
                    "or another program has that port"
                ) from None
            except OSError as error:
                problem = f"node 0 at {node.master} ({error.strerror or error})"
            else:
                auth.give_up_after(leader.socket, silence_limit(self._job))
                leader.never_block(self._loop)
                terms = node_protocol.terms(settings)
                leader.send("hello", host=socket.gethostname(), count=self._job.size, terms=terms)
                self._loop.watch(leader.socket.fileno(), self._receive)
                return None
            waited = time.monotonic() - began
            if 0 < settings.start_timeout < waited:
                hint = ". In an allocation, give node 0 `-H localhost`" * bool(self._job.scheduler)
                raise LaunchError(
                    f"cannot reach {problem} within {settings.start_timeout:g} s "
                    f"(--start-timeout){hint}"
                )
            if waited > _SAY_WHO_IS_MISSING_AFTER and not has_said:
                has_said = True
                self._output.say(f"waiting for {problem}")
            self._loop.run_once(_SECONDS_BETWEEN_CALLS)
        return Verdict(128 + self._received, signals.describe(self._received))

    def _serve(self) -> Verdict:
        while True:
            self._loop.run_spell()
            while self._inbox:
                message = self._inbox.popleft()
                if message["kind"] == "finish":
                    return Verdict(int(message["status"]))
                self._obey(message)
            if self._received and time.monotonic() > self._give_up_at:
                return Verdict(128 + self._received, signals.describe(self._received))
            if self._leader is None:
                why = "the host is down, cut off, or its dpl-run was killed"
                lines = [f"node 0 at {self._node.master} was lost: {why}", *self._save()]
                return Verdict(1, "\n  ".join(lines))
            deadline_clock.now()  # it goes on only while it is read
            if self._output.broken:
                return Verdict(128 + signal.SIGPIPE)
            if self._own:
                self._own.console.tick()
                self._check_start(self._own)

    def _save(self) -> list[str]:
        """Has this node's ranks save, so that a later job can go on from their last step."""
        survivors = Survivors(self.ranks, self._job.settings.save_timeout)
        return survivors.save(self._loop, (), lambda: self._received is not None)

    def _receive(self) -> None:
        assert self._leader
        if (messages := self._leader.receive()) is None:
            self._loop.forget(self._leader.socket.fileno())
            self._leader = None
        for message in messages or ():
            if message["kind"] == "probe":  # at once, as the loop may be busy ending the ranks
                self._tell("alive")
            else:
                self._inbox.append(message)

    def _obey(self, message: Message) -> None:
        kind, own = message["kind"], self._own
        if kind == "say":
            self._output.say(str(message["text"]))
        elif kind == "attempt" and not own:
            self._begin(message)
        elif kind == "start" and own:
            port, sharing = int(message["port"]), bool(message["sharing"])
            own.start(Agreement(self._node.master_addr, port, sharing))
        elif kind == "order" and own and message["order"]["kind"] in node_protocol.ORDERS:
            own.ranks[message["rank"] - own.ranks[0].number].send(**message["order"])
        elif kind == "ping" and own:
            own.ranks[message["rank"] - own.ranks[0].number].send("ping")
        elif kind == "end":
            self._end_ranks()
            if own and (hidden := with_hidden_errors("", own.ranks, self._output.hidden_errors)):
                self._output.say(hidden.strip())
            self._tell("ended")

    def _begin(self, attempt: Message) -> None:
        nodes = [node_protocol.read_node(*each) for each in attempt["nodes"]]
        job = self._job.among(nodes, int(attempt["token"]))
        if restarts := int(attempt["restart_count"]):
            self._output.say(f"restart {restarts} of {job.settings.max_restarts}")
        ranks = [RankState(number, host) for host, numbers in job.blocks for number in numbers]
        output = self._output
        self._own = OwnRanks(
            job, None, restarts, self._loop, output, ranks, self._report, output.from_mpiexec
        )

    def _check_start(self, own: OwnRanks) -> None:
        """Reports ranks whose shims have died before they could connect."""
        awaited = [rank for rank in own.ranks if not rank.ready and not rank.lost]
        if awaited and own.starter.status is not None:
            for rank in awaited:
                self._report(rank, {"kind": "lost"})

    def _report(self, rank: RankState, message: Message) -> None:
        if message["kind"] == "pong":
            self._tell("pong", rank=rank.number, is_dying=message["is_dying"])
        elif self._own and message["kind"] in node_protocol.REPORTS:
            rank.record(message)
            report = {name: value for name, value in message.items() if name != "data"}
            self._tell("report", message.get("data", b""), rank=rank.number, report=report)

    def _end_ranks(self) -> None:
        own, self._own = self._own, None
        if own:
            own.end()

    def _signalled(self, number: int) -> None:
        """Has node 0 pass a signal on, so that all ranks get it, and once each."""
        received = signal.Signals(number)
        self._tell("signal", name=received.name)
        if received != signal.SIGUSR2:
            self._received = self._received or received
            grace = signals.grace_period(self._job.settings, received)
            self._give_up_at = min(self._give_up_at, time.monotonic() + grace + _LEADERS_LEAD)

    def _tell(self, kind: str, data: bytes = b"", **fields: object) -> None:
        if self._leader:
            self._leader.send(kind, data, **fields)
