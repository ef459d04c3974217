"""An mpi4py for many ranks in one process, on a simulated clock, that counts their messages.

Each rank is a greenlet on a host of its own. A collective of n ranks counts as n * ceil(log2 n)
messages, as recursive doubling sends; MPI's trees send fewer.
"""

import ctypes
import heapq
import itertools
import math
import sys
import time
import types
from collections import Counter, defaultdict, deque

import numpy as np
from greenlet import getcurrent, greenlet

# A real rank looks about it every 0.02 s, which a thousand in one process cannot afford.
_POLL_SECONDS, _SHORTEST_NAP = 2.5, 0.25


class Clock:
    """Runs one greenlet at a time, and moves on when all of them sleep."""

    def __init__(self):
        self.now, self.stopped = 1.0, set()
        self._alarms, self._order, self._main = [], itertools.count(), getcurrent()

    def spawn(self, function, rank, shortest_nap=_SHORTEST_NAP):
        task = greenlet(function, self._main)
        task.rank, task.shortest_nap = rank, shortest_nap
        self.wake(task)
        return task

    def wake(self, task, after=0.0):
        task.alarm = next(self._order)
        heapq.heappush(self._alarms, (self.now + after, task.alarm, task))

    def sleep(self, seconds):
        self.wake(getcurrent(), max(seconds, getcurrent().shortest_nap))
        self._main.switch()

    def run(self, tasks, limit=600):
        limit += self.now
        for awaited in tasks:
            while not awaited.dead:
                self.now, alarm, task = heapq.heappop(self._alarms)
                assert self.now < limit, f"rank {awaited.rank} hangs"
                if alarm == task.alarm and task.rank not in self.stopped:
                    task.switch()


clock, sent = Clock(), Counter()


class Thread:
    def __init__(self, target, **_):
        self._target = target

    def start(self):
        self._task = clock.spawn(self._target, getcurrent().rank, shortest_nap=0)

    def join(self):
        while not self._task.dead:
            clock.sleep(0)


class Request:
    def __init__(self, done=False, result=None):
        self.done, self.result, self._sleepers = done, result, []

    def finish(self, result=None):
        self.done, self.result = True, result
        for task in self._sleepers:
            if task.awaits is self:
                clock.wake(task)

    def Test(self):
        return self.done

    def wait(self):
        while not Request.Testall([self]):
            pass
        return self.result

    @staticmethod
    def Testall(requests):
        if waiting := [each for each in requests if not each.done]:
            (task := getcurrent()).awaits = waiting[0]
            waiting[0]._sleepers.append(task)
            clock.sleep(_POLL_SECONDS)
            task.awaits = None
        return all(each.done for each in requests)


class Context:
    """What the members of one communicator share."""

    def __init__(self, size):
        self.size = size
        self.collectives = defaultdict(lambda: ({}, Request()))
        self.letters, self.signals = defaultdict(deque), defaultdict(Request)


class Comm:
    def __init__(self, context, rank):
        self._context, self.rank, self.size = context, rank, context.size
        self._calls, self._signals = itertools.count(), Counter()

    def _collective(self, value, combine):
        number = next(self._calls)
        values, request = self._context.collectives[number]
        values[self.rank] = value
        if len(values) == self.size:
            del self._context.collectives[number]
            sent["collectives"] += self.size * math.ceil(math.log2(self.size))
            request.finish(combine([values[rank] for rank in range(self.size)]))
        return request

    def Allgather(self, own, out):
        memoryview(out).cast("B")[:] = self._collective(bytes(own), b"".join).wait()

    def Allgatherv(self, own, out):
        self.Allgather(own, out[0])

    def Allreduce(self, *arguments):
        self.Iallreduce(*arguments).wait()

    def Iallreduce(self, _, buffer, op):
        def combine(arrays):
            total = op(arrays, axis=0)
            for each in arrays:
                each[:] = total

        memory, dtype = buffer if isinstance(buffer, list) else (buffer, np.int64)
        return self._collective(np.frombuffer(memory, dtype), combine)

    def Idup(self):
        def connect(copies):
            context = Context(self.size)
            for each in copies:
                each._context = context

        copy = Comm(self._context, self.rank)
        return copy, self._collective(copy, connect)

    def Dup(self):
        copy, request = self.Idup()
        request.wait()
        return copy

    def Split_type(self, *_):
        self._collective(None, list).wait()
        return Comm(Context(1), 0)

    def Get_group(self):
        return self

    def Incl(self, ranks):
        assert len(ranks) == self.size, "only the world is simulated"
        return self

    def Create_group(self, *_):
        return self.Dup()

    def Free(self):
        pass

    def _signal(self, *route):
        self._signals[route] += 1
        return self._context.signals[*route, self._signals[route]]

    def Isend(self, letter, peer, tag=None):
        sent["point to point"] += 1
        if tag is None:
            self._context.letters[peer].append((self.rank, letter))
        else:
            self._signal(self.rank, peer, tag).finish()
        return Request(done=True)

    def Irecv(self, _, peer, tag):
        return self._signal(peer, self.rank, tag)

    def Improbe(self, status):
        def receive(room):
            room[:] = letter
            return Request(done=True)

        if letters := self._context.letters[self.rank]:
            status.source, letter = letters.popleft()
            status.count = len(letter)
            return types.SimpleNamespace(Irecv=receive)
        return None


def install():
    """Call before dpl's MPI modules are imported, in a process of its own."""
    names = "IN_PLACE COMM_TYPE_SHARED UINT16_T UINT32_T UINT64_T Datatype Op"
    space = types.SimpleNamespace
    mpi = space(
        **dict.fromkeys(names.split()),
        **{"FLOAT": np.float32, "DOUBLE": np.float64, "SUM": np.sum, "MAX": np.max},
        UINT8_T=np.uint8,
        Request=Request,
        Intracomm=Comm,
        Status=space,
        Comm=space(Create_keyval=lambda **_: 0),
        COMM_SELF=space(Set_attr=lambda *_: None, Delete_attr=lambda _: None),
        buffer=space(fromaddress=lambda at, length: (ctypes.c_char * length).from_address(at)),
    )
    sys.modules["mpi4py"] = space(MPI=mpi)
    time.monotonic, time.sleep = lambda: clock.now, clock.sleep
