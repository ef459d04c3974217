"""Lets `breakpoint()` on any rank take dpl-run's input, once it is that rank's turn.

    rank -> dpl-run    debugger (open, or closed and whether for a step only), line (wants one)
    dpl-run -> rank    turn, line, closed

The debugger is whichever Python would call. It counts as open while that call lasts, and at each
prompt of pdb or of a debugger built on pdb, since those stop only after the call has returned.
"""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from dpl_launcher.ipc.wire import Message


class BreakpointHook:
    """Stands in for `sys.breakpointhook`."""

    def __init__(self, send: Callable[..., None], receive: Callable[[str], Message]) -> None:
        self._send = send
        self._receive = receive
        self._pythons_hook = sys.breakpointhook
        self._rank_pid = os.getpid()
        self._lock = threading.RLock()
        self._depth = 0
        self._calls: set[weakref.ref[Any]] = set()
        self._follows_pdb = False

    @property
    def __call__(self) -> Callable[..., Any]:
        """Takes the turn, and returns the real hook for Python to call.

        A method would leave its frame between the script and the debugger, which would stop in it.
        """
        switched_off = (
            os.environ.get("PYTHONBREAKPOINT") == "0" and not sys.flags.ignore_environment
        )
        if switched_off or os.getpid() != self._rank_pid:
            return self._pythons_hook
        import queue

        self._follow_pdb()
        _have_ipdb_read_lines()
        self._open()
        # Python drops `call` when it returns. Another thread sees to the rest, since the debugger
        # would step into any code that ran on this one.
        call, caller = functools.partial(self._pythons_hook), sys._getframe(1)
        dropped: queue.SimpleQueue[object] = queue.SimpleQueue()

        def close_after_call() -> None:
            dropped.get()
            self._close_returned_calls(stepping=caller.f_trace is not None)

        with self._lock:
            self._calls.add(weakref.ref(call, dropped.put))
        threading.Thread(target=close_after_call, name="dpl-debugger", daemon=True).start()
        return call

    def read_line(self) -> bytes:
        with self._lock:
            self._open()
            try:
                self._send("line")
                return bytes(self._receive("line")["data"])
            finally:
                self._close(stepping=False)

    def _follow_pdb(self) -> None:
        import pdb

        if self._follows_pdb:
            return
        self._follows_pdb, interact = True, pdb.Pdb.interaction

        @functools.wraps(interact)
        def interaction(debugger: Any, *arguments: Any) -> None:
            if os.getpid() != self._rank_pid:
                return interact(debugger, *arguments)
            self._open()
            self._close_returned_calls(stepping=True)  # that thread may be slow to come
            try:
                return interact(debugger, *arguments)
            finally:
                continues = getattr(debugger, "stoplineno", -1) == -1
                self._close(stepping=not continues or getattr(debugger, "quitting", False))

        pdb.Pdb.interaction = interaction  # type: ignore[method-assign,assignment]

    def _open(self) -> None:
        with self._lock:
            if not self._depth:
                self._send("debugger", open=True)
                self._receive("turn")
                if sys.stdin is sys.__stdin__:  # one that the script has put there stays
                    sys.stdin = _DebuggerInput(sys.stdin, self.read_line)
            self._depth += 1

    def _close_returned_calls(self, stepping: bool) -> None:
        with self._lock:
            for returned in [call for call in self._calls if call() is None]:
                self._calls.remove(returned)
                self._close(stepping)

    def _close(self, stepping: bool) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                if isinstance(sys.stdin, _DebuggerInput):
                    sys.stdin = sys.__stdin__
                self._send("debugger", open=False, stepping=stepping)
                self._receive("closed")  # or the script's next output could pass for the debugger's


def _have_ipdb_read_lines() -> None:
    """Switches off the prompt of IPython's debugger, which would read past `sys.stdin`."""
    os.environ.setdefault("IPY_TEST_SIMPLE_PROMPT", "1")
    if module := sys.modules.get("IPython.terminal.debugger"):
        vars(module)["_use_simple_prompt"] = True


class _DebuggerInput:
    """Standard input that asks for one line at a time, and so leaves the rest for other ranks."""

    def __init__(self, stdin: Any, read_line: Callable[[], bytes]) -> None:
        self._stdin = stdin
        self._read_line = read_line

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdin, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.readline, "")

    def readline(self) -> str:
        line = self._read_ahead()
        if not line.endswith("\n"):
            line += self._read_line().decode(self._stdin.encoding, "replace")
        return line

    def _read_ahead(self) -> str:
        """Returns a line that Python took from the pipe along with one that the script read."""
        with contextlib.suppress(OSError, ValueError), open(os.devnull) as nothing:
            pipe = os.dup(0)
            try:
                os.dup2(nothing.fileno(), 0)
                return str(self._stdin.readline())
            finally:
                os.dup2(pipe, 0)
                os.close(pipe)
        return ""
