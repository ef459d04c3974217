"""Knows which of the script's threads gave each operation, in terms that hold on every rank.

Idents and names differ between ranks. So a thread is known by its task, which is the function that
it was given to run, and by the order in which that function's threads were started. A pool's worker
has the task that the pool has handed it.

An operation's digest is salted with that role. Where ranks differ, they negotiate, and pairing.py
judges. The main thread's operations are left as they are, so it pays nothing.
"""

import os
import sys
import threading
import weakref
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dpl.comm.engine.operation import Header, Operation, digest_of
from dpl.comm.engine.pairing import Judgement, Origin, Role, Seen
from dpl.comm.engine.queue import OperationQueue
from dpl_launcher.runtime import deadline_clock, env_vars

_MAIN = Role("the main thread")
_LIBRARY = os.path.dirname(threading.__file__)
_POOLS = (f"{_LIBRARY}/concurrent/futures/thread.py", f"{_LIBRARY}/multiprocessing/pool.py")


class ProgressThread(threading.Thread):
    """Runs a group's rounds while no caller does."""


@dataclass
class _Past:
    group: Hashable = None  # of the latest call
    overtaken_in: Hashable = None  # a group; it counts until a call in another one


class ScriptThread:
    """What is known of one thread, other than the main one. It may outlive that."""

    def __init__(self, thread: threading.Thread) -> None:
        self.name, self.ident = thread.name, thread.ident or 0
        self.order = thread.native_id or 0  # the system numbers its threads as they start
        target: Any = getattr(thread, "_target", None) or thread.run
        while isinstance(target, partial):
            target = target.func
        code = getattr(target, "__code__", None)
        self.function = _name_of(code) if code else type(target).__qualname__
        self.in_pool = code is not None and code.co_filename in _POOLS
        self._past = _Past()
        self._past_by_item: weakref.WeakKeyDictionary[Any, _Past] = weakref.WeakKeyDictionary()

    def now(self, frame: FrameType | None) -> tuple[str, _Past]:
        """Returns the thread's task, and what it has done in that task.

        Only its frames show what a pool has given it.
        """
        if not self.in_pool:
            return self.function, self._past
        task, past = "", self._past  # multiprocessing's pool does not show where a task begins
        while frame is not None:
            code = frame.f_code
            if code.co_filename not in (threading.__file__, *_POOLS):
                task = _name_of(code)
            elif code.co_qualname == "_WorkItem.run" and (item := frame.f_locals.get("self")):
                past = self._past_by_item.setdefault(item, _Past())
            frame = frame.f_back
        return task, past


class _Caller(NamedTuple):
    thread: ScriptThread
    task: str
    past: _Past
    blocked: bool
    crowded: bool


_known: "weakref.WeakKeyDictionary[threading.Thread, ScriptThread]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()  # guards that, and each group's numbers
_callback_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def is_foreign(thread: threading.Thread) -> bool:
    """True for a thread that Python did not start, such as autograd's on a GPU."""
    return isinstance(thread, threading._DummyThread)


def can_call(thread: threading.Thread) -> bool:
    """False for the threads that only carry on what another thread has called."""
    return not (is_foreign(thread) or isinstance(thread, ProgressThread))


def mark_callback_thread() -> None:
    """Declares that dpl has started the current thread, to run the script's callbacks."""
    _callback_threads.add(threading.current_thread())


def _is_scripts(thread: threading.Thread) -> bool:
    return can_call(thread) and thread not in _callback_threads


def name_of_caller(operation: Operation) -> str:
    return f"thread {operation.caller.thread.name!r}" if operation.caller else _MAIN.task


class Callers:
    """Numbers the threads for one group, and describes them to its other ranks."""

    def __init__(self, key: Hashable, is_world: bool, rank: int, queue: OperationQueue) -> None:
        self._key, self._is_world, self._rank, self._queue = key, is_world, rank, queue
        self._numbers: dict[ScriptThread, int] = {}
        # A thread that has called here keeps its place after its end, which ranks see at
        # different times. Once no thread of its function is before it, it is only counted.
        self._called: set[ScriptThread] = set()
        self._ended: dict[str, int] = {}
        self._earlier_lines: dict[Hashable, str] = {}  # by channel; see Origin

    def stamp(self, operation: Operation, blocked: bool) -> None:
        """Marks an operation as that of the current thread, which is not the main one."""
        if operation.any_thread or not _is_scripts(current := threading.current_thread()):
            operation.any_thread = True  # such a thread works for whichever waits for it
            return
        if (thread := _known.get(current)) is None or thread not in self._called:
            with _lock:
                self._count_threads()
                self._called.add(thread := _known[current])
        task, past = thread.now(sys._getframe())
        crowded = False
        for earlier in self._queue.on(operation.header.channel) if blocked else ():
            other = earlier.caller
            if other and other.blocked and other.task == task and other.thread is not thread:
                # The earlier call is crowded too. A round may judge it at any moment, so that is
                # marked before `past` shows that this thread has called.
                crowded, earlier.caller = True, other._replace(crowded=True)
        past.group = self._key, operation.subgroup
        if past.overtaken_in != past.group:
            past.overtaken_in = None
        operation.caller = _Caller(thread, task, past, blocked, crowded)
        # No other rank gives a salt with this rank in it, so all negotiate.
        operation.salt = _salt(task, self._numbers[thread], self._rank if crowded else None)

    def origin(self, operation: Operation) -> Origin:
        channel, here = operation.header.channel, (self._key, operation.subgroup)
        operation.held_since = operation.held_since or deadline_clock.now()
        warn_after, give_up_after = env_vars.stall_limits()
        with _lock:
            threads = {_MAIN: Seen.ELSEWHERE}  # its calls leave no trace, so the others' decide
            for role, past in self._living().items():
                seen = Seen.HERE if past.group == here else Seen.ELSEWHERE
                threads[role] = Seen.NOWHERE if past.group is None else seen
            waiting = [self._role(each) for each in self._queue.on(channel) if not each.any_thread]
            caller = operation.caller
            return Origin(
                self._role(operation),
                threads | dict.fromkeys(waiting, Seen.WAITING_HERE),
                operation.site,
                self._earlier_lines.get(channel, ""),
                crowded=caller is not None and caller.crowded,
                overtaken=caller is not None and caller.past.overtaken_in == here,
                stalled=deadline_clock.now() - operation.held_since
                > min(warn_after, give_up_after / 2),
            )

    def is_default_group(self, operation: Operation) -> bool:
        return self._is_world and not operation.subgroup

    def note_verdict(
        self, operation: Operation, verdict: Judgement, roles: Collection[Role]
    ) -> None:
        """`roles` made the call on the ranks. Their threads here have now missed their turn."""
        self._earlier_lines[operation.header.channel] = operation.site
        with _lock:
            for role, past in self._living().items():
                if role in roles and (verdict is Judgement.FAIL or past.group is None):
                    past.overtaken_in = self._key, operation.subgroup

    def _role(self, operation: Operation) -> Role:
        caller = operation.caller
        return Role(caller.task, self._numbers[caller.thread]) if caller else _MAIN

    def _living(self) -> dict[Role, _Past]:
        frames = sys._current_frames()
        # Or this frame would hold itself, and with it the script's tensors, until a collection.
        frames[threading.get_ident()] = sys._getframe(1)
        roles = {}
        for thread in self._count_threads():
            task, past = thread.now(frames.get(thread.ident))
            roles[Role(task, self._numbers[thread])] = past
        return roles

    def _count_threads(self) -> set[ScriptThread]:
        """Numbers the threads anew, and returns those that are alive."""
        living = {
            _known.get(each) or _known.setdefault(each, ScriptThread(each))
            for each in threading.enumerate()
            if each is not threading.main_thread() and _is_scripts(each) and each.native_id
        }
        needed = living | {op.caller.thread for op in self._queue.all() if op.caller}
        numbers, following = {}, dict(self._ended)
        for thread in sorted(needed | self._called, key=lambda each: each.order):
            number = following.get(thread.function, 0)
            following[thread.function] = number + 1
            if thread not in needed and number == self._ended.get(thread.function, 0):
                self._ended[thread.function] = number + 1
                self._called.remove(thread)
            else:
                numbers[thread] = number
        self._numbers = numbers
        return living


@lru_cache(maxsize=256)
def _salt(*role: Hashable) -> int:
    """An even number, so that a digest stays odd."""
    return digest_of(Header(None, "thread"), role) - 1


def _name_of(code: CodeType) -> str:
    return f"{code.co_qualname}:{code.co_firstlineno}"
