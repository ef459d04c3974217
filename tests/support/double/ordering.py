"""Streams, events and device memory, with a vector clock for what surely runs before what.

torch's operations run at once, but are checked as if they had only been queued. NCCL's are really
put off, until an operation that follows them runs or the host waits for them.
"""

import ctypes
import itertools
import sys
import threading
import weakref
from collections import Counter
from pathlib import Path

import torch

from support.double import process

faults = []
host_waits = []  # the line of each wait of the host for the device
deferred = []  # NCCL's work, with .stream, .time, .possible() and .complete()
busy = False  # while set, no event is found to be over
guard = None  # guard.cpp, which knows each thread's current stream

_lock = threading.RLock()
_blocks = weakref.WeakValueDictionary()  # by address
_synchronized = Counter()  # by stream: what the host has waited for
_polled = Counter()  # what it has seen to be over, which must not excuse a race
_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")


def caller():
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} ({frame.f_code.co_name})"


def _deferred_before(clock):
    return [work for work in list(deferred) if work.time <= clock[work.stream]]


def is_over(stream, time):
    return time <= max(_synchronized[stream], _polled[stream])


def note_over(stream, time):
    with _lock:
        _polled[stream] = max(_polled[stream], time)


class Event:
    def __init__(self):
        self.clock = Counter()

    def record(self, stream):
        process.call()
        with _lock:
            self.clock = stream.clock.copy()

    def wait(self, stream):
        stream.wait_event(self)

    def __del__(self, destroy=process.destroy):
        destroy("an event")

    def query(self):
        process.call()
        if process.capturing and not process.thread.relaxed:
            raise RuntimeError("operation not permitted when stream is capturing")
        if busy or not all(work.possible() for work in _deferred_before(self.clock)):
            return False
        with _lock:
            _polled.__ior__(self.clock)
        return True

    def synchronize(self):
        host_waits.append(caller())
        for work in _deferred_before(self.clock):
            work.complete()
        with _lock:
            _synchronized.__ior__(self.clock)


class Stream:
    def __init__(self, number):
        self.cuda_stream = number
        self.clock = Counter()

    def __repr__(self):
        return f"stream {self.cuda_stream}"

    def record_event(self):
        (event := Event()).record(self)
        return event

    def wait_event(self, event):
        with _lock:
            self.clock |= event.clock

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def catch_up(self):
        for work in _deferred_before(self.clock):
            work.complete()

    def synchronize(self):
        self.record_event().synchronize()

    def queue(self, name, accesses):
        """`accesses` are (block, begin, end, writes). Returns the work's time on this stream."""
        with _lock:
            self.clock[self] += 1
            for block, *access in accesses:
                block.access(self, name, *access)
            return self.clock[self]

    def follows(self, stream, time):
        return time <= max(self.clock[stream], _synchronized[stream])


# The default one, a pool as torch has, and one for the callbacks of futures.
streams = [Stream(number) for number in range(34)]
pool = itertools.cycle(streams[1:-1])
_torchs_events = {}  # their clocks


def current_stream():
    return streams[guard.current_stream()]


@ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_long)
def _record_event(event, stream):
    with _lock:
        _torchs_events[event] = streams[stream].clock.copy()


@ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_long)
def _wait_event(event, stream):
    with _lock:
        streams[stream].clock |= _torchs_events[event]


@ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_long)
def _record_stream(address, stream):
    if block := _blocks.get(address):
        block.recorded.add(streams[stream])


def load_guard(path):
    global guard
    guard = ctypes.PyDLL(str(path))
    callbacks = _record_event, _wait_event, _record_stream
    for name, callback in zip(
        ("record_event", "wait_event", "record_stream"), callbacks, strict=True
    ):
        ctypes.c_void_p.in_dll(guard, name).value = ctypes.cast(callback, ctypes.c_void_p).value
    guard.register_guard()


class Block:
    """One allocation. Once freed, it would go to the next tensor made on its own stream."""

    def __init__(self, memory):
        self.memory, self.stream = memory, current_stream()
        self.address, self.length = memory.data_ptr(), memory.nbytes()
        self.recorded = {self.stream}
        self.accesses = {}
        with _lock:
            _blocks[self.address] = self

    @staticmethod
    def holding(address, length):
        with _lock:
            blocks = [_blocks[address]] if address in _blocks else list(_blocks.values())
        return next((b for b in blocks if 0 <= address - b.address <= b.length - length), None)

    def access(self, stream, name, begin, end, writes):
        for (other, low, high, wrote), (time, earlier) in self.accesses.items():
            clash = other is not stream and (writes or wrote) and low < end and begin < high
            if clash and not stream.follows(other, time):
                faults.append(f"race: {name} on {stream} with {earlier} on {other}, at {caller()}")
        self.accesses[stream, begin, end, writes] = stream.clock[stream], name

    def __del__(self):
        if len(self.recorded) > 1:  # the allocator records an event on each of the others
            process.destroy("a tensor that another stream has used")
        for (other, *_), (time, name) in self.accesses.items():
            # The allocator reuses memory only after what the recorded streams hold by now.
            safe = any(time <= each.clock[other] for each in self.recorded)
            if not (safe or is_over(other, time)):
                faults.append(f"freed too early: memory of {self.stream} in {name} on {other}")
