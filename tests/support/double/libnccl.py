"""What the double of libnccl does. Ranks exchange files; results land only when waited for.

It is as awkward as NCCL may be: every hop rounds, min and max drop a NaN, and making or destroying
a communicator waits for all its ranks.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import pickle
import secrets
import threading
import time
import traceback
from collections import Counter
from typing import NamedTuple
from unittest import mock

import numpy
import torch

from support.double import ordering

VERSION = 29999
SYSTEM_ERROR, INTERNAL_ERROR, INVALID_USAGE, REMOTE_ERROR = 2, 3, 5, 6
# Numbered as in nccl.h.
_NAMES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16"
TYPES = [getattr(torch, name) for name in _NAMES.split()]
_FLOAT_FOLDS = [torch.add, torch.mul, torch.fmax, torch.fmin]
_INTEGER_FOLDS = [numpy.add, numpy.multiply, numpy.maximum, numpy.minimum]

comms = {}  # the live ones, by handle
log = []  # each Call, and ("CommInitRankConfig" | "CommDestroy" | "CommAbort", size)
mute = False  # this rank's kernels never start
abort_frees_peers = False  # whether it does in NCCL depends on where the kernel stands
failing = {}  # the status that a function returns, by its name

_handles = itertools.count(1)
_groups = {}  # the open one of each thread
_folder = _callback = _links = None


class Misuse(Exception):
    pass


class Call(NamedTuple):
    name: str
    stream: int
    source: int
    target: int
    count: int
    type: int
    op: int
    root: int  # or the peer


class Comm:
    def __init__(self, name, size, rank):
        self.name, self.size, self.rank = name, size, rank
        self.pid, self.aborted, self.async_error, self.collectives = os.getpid(), False, 0, 0
        self._sent, self._expected = Counter(), Counter()

    def post(self, peer, message, label=None):
        self._sent[peer] += 1
        path = _folder / f"{self.name}.{self.rank}.{peer}.{label or self._sent[peer]}"
        draft = path.with_name(f"{path.name}.draft")
        draft.write_bytes(pickle.dumps(message))
        draft.rename(path)

    def expect(self, peer, label=None):
        self._expected[peer] += 1
        return _folder / f"{self.name}.{peer}.{self.rank}.{label or self._expected[peer]}"

    def wait_for(self, paths):
        while not (self.aborted or all(path.exists() for path in paths)):
            time.sleep(0.0003)

    def meet(self, label):
        peers = [peer for peer in range(self.size) if peer != self.rank]
        for peer in peers:
            self.post(peer, None, label)
        paths = [self.expect(peer, label) for peer in peers]
        self.wait_for(paths)
        for path in paths:
            path.unlink(missing_ok=True)


def _memory(address, length, writes):
    if (block := ordering.Block.holding(address, length)) is None:
        raise Misuse(f"{length} bytes at {address:#x} are not in one live tensor on the device")
    begin = address - block.address
    view = torch.empty(0, dtype=torch.uint8, device="cpu").set_(block.memory, begin, (length,))
    return view.numpy(), (block, begin, begin + length, writes)


class Work:
    """One call. Its input is sent at once, and its output is written by `complete`."""

    def __init__(self, comm, call):
        self.comm, self.call, self.stream = comm, call, ordering.streams[call.stream]
        self._lock, self._output = threading.Lock(), None
        name, everyone, is_root = call.name, range(comm.size), call.root == comm.rank
        length = call.count * TYPES[call.type].itemsize
        reads = {"Recv": 0, "Broadcast": is_root, "ReduceScatter": comm.size}.get(name, 1) * length
        writes = {"Send": 0, "Reduce": is_root, "AllGather": comm.size}.get(name, 1) * length
        receivers = {"Send": [call.root], "Recv": []}.get(name, everyone)
        senders = {"Send": [], "Recv": [call.root]}.get(name, everyone)
        self._check_overlap(reads, writes, length)

        # Two NCCL kernels must never run at once, which is as if all wrote one byte.
        accesses, data = [(_links, 0, 1, True)], b""
        self.stream.catch_up()
        if reads:
            source, access = _memory(call.source, reads, False)
            accesses, data = [*accesses, access], source.tobytes()
        if writes:
            self._output, access = _memory(call.target, writes, True)
            accesses.append(access)
        self.time = self.stream.queue(f"nccl{name}", accesses)

        pairwise = name in ("Send", "Recv")
        self._what = ("Send", call.count, call.type) if pairwise else (name, *call[4:])
        self._history = {each.name: each.collectives for each in list(comms.values())}
        comm.collectives += not pairwise
        for peer in [] if mute else receivers:
            comm.post(peer, (self._what, self._history, data))
        self._unsent = {peer: len(data) for peer in receivers if mute and peer != comm.rank}
        self._paths = [comm.expect(peer) for peer in senders]
        ordering.deferred.append(self)

    def _check_overlap(self, reads, writes, length):
        offset, name = self.call.source - self.call.target, self.call.name
        in_place = {"AllGather": 1, "ReduceScatter": -1}.get(name, 0) * self.comm.rank * length
        if reads and writes and -reads < offset < writes and offset != in_place:
            raise Misuse(f"the buffers of {name} overlap, but not as in place")

    def skip_copies(self):
        """An aborted kernel still tells its neighbours that their data is there."""
        for peer, length in self._unsent.items():
            self.comm.post(peer, (self._what, self._history, bytes(length)))
        self._unsent = {}

    def possible(self):
        paths = self._paths
        return self.comm.aborted or all(path.exists() for path in paths) or not self._paths

    def complete(self):
        with self._lock:
            if self not in ordering.deferred:
                return
            self.comm.wait_for(self._paths)
            paths, self._paths = self._paths, []
            if not self.comm.aborted:
                self._deliver([pickle.loads(path.read_bytes()) for path in paths])
                for path in paths:
                    path.unlink()
            ordering.deferred.remove(self)

    def _deliver(self, messages):
        for what, history, _ in messages:
            if what != self._what:
                return ordering.faults.append(f"mismatched calls: {self._what} and {what}")
            if any(history.get(name, count) != count for name, count in self._history.items()):
                ordering.faults.append("mismatched order of calls on two communicators")
        if self._output is None:
            return
        parts, name = [data for *_, data in messages], self.call.name
        if "Reduce" in name:
            skipped = self.comm.rank * len(self._output) if name == "ReduceScatter" else 0
            parts = [self._fold([part[skipped : skipped + len(self._output)] for part in parts])]
        self._output[:] = numpy.frombuffer(b"".join(parts), numpy.uint8)

    def _fold(self, parts):
        values = [torch.frombuffer(bytearray(part), dtype=TYPES[self.call.type]) for part in parts]
        if not values[0].is_floating_point():
            arrays = [value.numpy() for value in values]
            return functools.reduce(_INTEGER_FOLDS[self.call.op], arrays).tobytes()
        result = functools.reduce(_FLOAT_FOLDS[self.call.op], values)
        return result.view(torch.uint8).numpy().tobytes()


def _live(handle):
    if handle not in comms:
        raise Misuse("a call on a destroyed communicator")
    if comms[handle].pid != os.getpid():
        os._exit(77)  # a forked child has no other way to tell
    return comms[handle]


def _end(name, handle):
    comm = _live(handle)
    log.append((name, comm.size))
    works = [work for work in list(ordering.deferred) if work.comm is comm]
    for work in works if name == "CommAbort" and abort_frees_peers else ():
        work.skip_copies()
    comm.aborted = name == "CommAbort"
    for work in works:
        if not (comm.aborted or ordering.is_over(work.stream, work.time)):
            ordering.faults.append(f"destroyed with {work.call.name} still queued")
        work.complete()
        ordering.note_over(work.stream, work.time)  # both calls wait for the kernels to end
    del comms[handle]
    if not comms:
        _links.accesses.clear()
    comm.meet("end")


def _serve(name, arguments):
    first, second, third, fourth = arguments[:4]
    thread = threading.get_ident()
    if name == "GetVersion":
        ctypes.c_int.from_address(first).value = VERSION
    elif name == "GetUniqueId":
        ctypes.memmove(first, secrets.token_bytes(128), 128)
    elif name == "CommInitRankConfig":
        comm = Comm(ctypes.string_at(third, 128)[-8:].hex(), second, fourth)
        comm.meet("start")
        log.append((name, comm.size))
        comms[handle := next(_handles)] = comm
        ctypes.c_long.from_address(first).value = handle
    elif name in ("CommDestroy", "CommAbort"):
        _end(name, first)
    elif name == "CommGetAsyncError":
        ctypes.c_int.from_address(second).value = _live(first).async_error
    elif name == "GroupStart":
        _groups[thread] = []
    elif name == "GroupEnd":
        # The calls of a group run together, so none may wait for another.
        held = []
        for comm, call in _groups.pop(thread):
            ordering.deferred.remove(work := Work(comm, call))
            held.append(work)
        ordering.deferred.extend(held)
    elif name in ("AllReduce", "Reduce", "ReduceScatter", "AllGather", "Broadcast", "Send", "Recv"):
        comm, call = _live(first), Call(name, *arguments[1:8])
        log.append(call)
        if thread in _groups:
            _groups[thread].append((comm, call))
        else:
            Work(comm, call)
    else:
        raise Misuse(f"the double has no nccl{name}")


def _handle(name, arguments):
    try:
        if status := failing.get(name.decode()):
            return status
        _serve(name.decode(), arguments[:10])
    except Misuse as misuse:
        ordering.faults.append(str(misuse))
        return INVALID_USAGE
    except Exception:
        ordering.faults.append(traceback.format_exc())
        return INTERNAL_ERROR
    return 0


@contextlib.contextmanager
def lazy_loading():
    """As in CUDA, a kernel's first launch waits until the GPU is idle. The script's are loaded."""

    def queue(stream, name, accesses, original=ordering.Stream.queue):
        if name not in loaded and stream is not own:
            loaded.add(name)
            for work in list(ordering.deferred):
                work.complete()
        return original(stream, name, accesses)

    loaded, own = set(), ordering.current_stream()
    with mock.patch.object(ordering.Stream, "queue", queue):
        yield


def load(folder):
    """Before CuPy is imported, which then takes the library that is already there."""
    global _folder, _callback, _links
    _folder, _links = folder, ordering.Block(torch.UntypedStorage(1))
    _links.recorded.update(ordering.streams)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_links))
    library = ctypes.CDLL(str(folder / "libnccl.so.2"))
    _callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long))(
        _handle
    )
    ctypes.c_void_p.in_dll(library, "handler").value = ctypes.cast(_callback, ctypes.c_void_p).value
