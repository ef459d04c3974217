"""Accepts one connection from each rank's agent, and passes their messages to the supervisor."""

from collections.abc import Callable, Sequence
from functools import partial

from dpl_launcher.ipc import auth, loopback
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Link, Message
from dpl_launcher.plan.job import Job
from dpl_launcher.plan.needs import check_limits
from dpl_launcher.runtime import env_vars
from dpl_launcher.supervisor.rank_state import RankState
from dpl_launcher.supervisor.startup.gate import Gate
from dpl_launcher.supervisor.startup.rank_specs import silence_limit


class Connections:
    """Calls `handle` for each message, and for the events "connected" and "lost"."""

    def __init__(
        self,
        loop: EventLoop,
        job: Job,
        ranks: Sequence[RankState],
        handle: Callable[[RankState, Message], None],
    ) -> None:
        self._loop = loop
        self._ranks = ranks
        self._handle = handle
        self._silence_limit = silence_limit(job)
        self._expected = {rank.number: rank for rank in ranks}
        self._unready = set(self._expected)
        self._must_confine = job.is_local and not job.node
        check_limits(job)
        is_private, settings = job.is_local or job.node is not None, job.settings
        listener = auth.Listener(is_private, settings.report_port, cards=settings.interfaces)
        self.variables = {
            env_vars.SUPERVISOR: listener.address,
            env_vars.SECRET: listener.secret.hex(),
        }
        self._gate = Gate(loop, listener, len(ranks), self._admit)

    def stop_listening(self) -> None:
        self._gate.close()

    def close(self) -> None:
        self.stop_listening()
        for rank in self._ranks:
            self._disconnect(rank)

    def _admit(self, number: int, link: Link) -> None:
        connection, rank = link.socket, self._expected.pop(number, None)
        if rank is None:
            connection.close()
            return
        if self._must_confine:  # by now, mpiexec has opened its ports
            self._must_confine = False
            loopback.confine_above(connection)
        auth.give_up_after(connection, self._silence_limit)
        rank.link = link
        self._loop.watch(connection.fileno(), partial(self._receive, rank, link))
        self._handle(rank, {"kind": "connected"})

    def _receive(self, rank: RankState, link: Link) -> None:
        messages = link.receive()
        if messages is None:
            self._disconnect(rank)
            messages = [] if rank.abandoned else [{"kind": "lost"}]
        for message in messages:
            if message["kind"] == "ready":  # until then, its host may probe the port for routes
                self._unready.discard(rank.number)
                if not self._unready:
                    self.stop_listening()
            self._handle(rank, message)

    def _disconnect(self, rank: RankState) -> None:
        if isinstance(rank.link, Link):
            self._loop.forget(rank.link.socket.fileno())
            rank.link.socket.close()
            rank.link = None
