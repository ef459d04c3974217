"""Receives from whichever member sends first. Senders do nothing for it, and pay nothing.

The receiver probes the route from each peer. The first probe to find a message turns the oldest
waiting receive into a plain one from that peer. A silent peer's probe serves the later receives.
"""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial

from torch import Tensor

from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.probe import Probe
from dpl.comm.no_compile import no_compile_methods
from dpl.compat.torch_distributed.messages import PeerRoute
from dpl.compat.torch_distributed.work import Submitted, Unfinished
from dpl.errors import DplError

_KIND = "recv from any source"


@no_compile_methods
class FromAnySource(Unfinished):
    def __init__(self, inbox: "Inbox", tensor: Tensor, seconds: float | None) -> None:
        super().__init__([tensor])
        self.tensor, self.seconds, self.site, self._inbox = tensor, seconds, call_site(), inbox
        self.plain: Future[Submitted] = Future()  # the receive from the peer that is found
        self.is_awaited = False

    def _wait(self) -> None:
        self._inbox.note_wait(self)
        self.plain.result().wait()

    def _when_done(self, callback: Callable[[], object]) -> None:
        self._inbox.note_wait(self)
        self.plain.add_done_callback(
            lambda plain: callback() if plain.exception() else plain.result()._when_done(callback)
        )

    def _describe(self) -> str:
        return _KIND

    def is_completed(self) -> bool:
        plain = self.plain
        return plain.done() and (plain.exception() is not None or plain.result().is_completed())

    def exception(self) -> BaseException | None:
        plain = self.plain
        return (plain.exception() or plain.result().exception()) if plain.done() else None

    def _source_rank(self) -> int:
        self.wait()
        return self.plain.result()._source_rank()


class Inbox:
    """One group's receives from any source, for one tag."""

    def __init__(self, routes: Mapping[int, PeerRoute]) -> None:
        """`routes` come from the other members, by their ranks in the group."""
        self._routes = routes
        self._waiting: deque[FromAnySource] = deque()
        self._probes: dict[int, Probe] = {}
        self._lost: dict[int, BaseException] = {}
        self._lock = threading.RLock()  # a probe on a broken route ends inside `submit`

    def receive(self, tensor: Tensor, seconds: float | None) -> FromAnySource:
        work = FromAnySource(self, tensor, seconds)
        with self._lock:
            self._waiting.append(work)
            self._probe()
        return work

    def close(self) -> None:
        with self._lock:
            self._fail(DplError(f"the process group was destroyed during a {_KIND}"))
            self._set_deadlines()

    def note_wait(self, work: FromAnySource) -> None:
        """The probes' deadlines run only while the script waits, and anew in each wait."""
        with self._lock:
            if not (work.plain.done() or work.is_awaited):
                work.is_awaited = True
                self._set_deadlines()

    def _set_deadlines(self) -> None:
        awaited = next((work for work in self._waiting if work.is_awaited), None)
        for probe in self._probes.values():
            if awaited is None:
                probe.end_wait()
            else:
                probe.begin_wait(awaited.site, awaited.seconds)

    def _probe(self) -> None:
        for peer, route in self._routes.items():
            if self._waiting and peer not in self._probes and peer not in self._lost:
                probe = Probe(route.pair.rank, route.channel, _KIND, lambda: bool(self._waiting))
                probe.callbacks = (partial(self._probed, peer),)
                self._probes[peer] = probe
                route.pair.submit(probe)
        self._set_deadlines()
        # Some peers may well end while others still send.
        if len(self._lost) == len(self._routes):
            self._fail(next(reversed(self._lost.values())))

    def _probed(self, peer: int) -> None:
        with self._lock:
            probe, route = self._probes.pop(peer), self._routes[peer]
            if probe.error is not None:
                self._lost[peer] = probe.error
            elif probe.result and self._waiting:
                work = self._waiting.popleft()
                message = route.message(work.tensor, work.seconds)
                message.site = work.site
                route.pair.submit(message)
                work.plain.set_result(Submitted(route.pair, [message], [work.tensor], peer))
            self._probe()

    def _fail(self, error: BaseException) -> None:
        while self._waiting:
            self._waiting.popleft().plain.set_exception(error)
