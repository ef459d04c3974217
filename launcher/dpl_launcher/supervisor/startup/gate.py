"""Lets in the callers that know the secret, while no other caller can hold it up."""

from collections.abc import Callable
from functools import partial
from socket import socket

from dpl_launcher.ipc import auth
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Link

_SPARE_CALLERS = 64


class Gate:
    """Calls `admit` with each such caller's number and link, which is then the callee's."""

    def __init__(
        self,
        loop: EventLoop,
        listener: auth.Listener,
        expected: int,
        admit: Callable[[int, Link], None],
    ) -> None:
        self.wrong_secrets = 0
        self._loop = loop
        self._listener = listener
        self._most_callers = expected + _SPARE_CALLERS
        self._admit = admit
        self._callers: dict[auth.Caller, None] = {}  # oldest first
        loop.watch(listener.socket.fileno(), self._accept)

    def close(self) -> None:
        for caller in list(self._callers):
            self._release(caller).close()
        if self._listener.socket.fileno() >= 0:
            self._loop.forget(self._listener.socket.fileno())
            self._listener.socket.close()

    def _accept(self) -> None:
        if caller := self._listener.accept():
            if len(self._callers) > self._most_callers:
                self._release(next(iter(self._callers))).close()
            self._callers[caller] = None
            self._loop.watch(caller.socket.fileno(), partial(self._identify, caller))

    def _identify(self, caller: auth.Caller) -> None:
        try:
            answer = caller.read_answer()
        except OSError as error:
            self.wrong_secrets += isinstance(error, PermissionError)
            self._release(caller).close()
            return
        if answer is not None:
            self._release(caller)
            self._admit(*answer)

    def _release(self, caller: auth.Caller) -> socket:
        del self._callers[caller]
        self._loop.forget(caller.socket.fileno())
        return caller.socket
