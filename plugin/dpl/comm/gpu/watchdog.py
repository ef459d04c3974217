"""Owns a process's NCCL communicators, and ends GPU work that would never end.

NCCL's calls return before their work is done, and a kernel whose peer is lost waits for ever. So a
thread looks at the oldest unfinished work. On a fault it breaks all groups, which makes the
script's next call raise, and aborts all communicators, which frees a script that waits for the GPU.

That thread can get stuck too: a query of an event holds the GIL, and may wait for a lock of CUDA's
behind the lost transfer. So while work is unfinished, an alarm that needs no GIL is set as well.
"""

import copy
import ctypes
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from dpl.comm import cuda
from dpl.comm.engine.failure_detector import FailureDetector, Transfer
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.events import Mark
from dpl.comm.gpu import exits, nccl_library
from dpl.errors import DplError, PeerError, StallError
from dpl_launcher.runtime import deadline_clock, env_vars

POLL_SECONDS = 0.1
PATIENCE_SECONDS = 10.0  # with an abort or a destruction, either of which can hang
_ALARM_LAG_SECONDS = 10.0  # the thread has this long to act first, since it can save more
_MOST_REPORTS = 64
_REMOTE_ERROR = 6
_log = logging.getLogger(__name__)
# A call of NCCL blocks only while it makes its connections.
_HINT_FOR_A_STUCK_CALL = (
    ", where NCCL is still connecting. The usual cause is the wrong network interface: "
    "NCCL_DEBUG=INFO shows its choice, and NCCL_SOCKET_IFNAME sets it"
)


@dataclass(eq=False)
class NcclWork:
    transfer: Transfer
    comm: Any
    in_call: bool = True
    end: Mark | None = None
    warned: bool = False
    # A reservation's memory, which must outlast its work.
    reserved: list[torch.Tensor] = field(default_factory=list)
    peers_may_be_late: bool = False  # they have promised to launch it, and may not have yet

    @property
    def finished(self) -> bool:
        return not self.in_call and (self.end is None or self.end.is_passed())


class NcclWatchdog:
    def __init__(self, device: torch.device, detector: FailureDetector) -> None:
        self.fault: DplError | None = None
        # These count blocks of calls. confirmation.py says how many have succeeded on all ranks.
        self.started = self.confirmed = 0
        self._stall_seconds = env_vars.stall_limits()[1]
        self._has_alarm = False
        self._reports: dict[Hashable, tuple[int, bytes]] = {}
        self._device, self._detector = device, detector
        self._nccl_error = nccl_library.load().NcclError
        self._comms: dict[Any, GroupScheduler] = {}
        self._work: deque[NcclWork] = deque()
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, name="dpl-watchdog", daemon=True)
        self._thread.start()

    def adopt(self, comm: Any, scheduler: GroupScheduler) -> None:
        # Collecting it would destroy it: out of order, or in a forked child, and that can hang.
        cuda.never_free(comm)
        with self._lock:
            self._comms[comm] = scheduler

    def watch_setup(self, scheduler: GroupScheduler, calls: Callable[[], Any]) -> Any:
        """Watches calls into NCCL that queue no transfer."""
        return self.watch(NcclWork(Transfer.under_way_on(scheduler), None), calls)

    def watch(self, work: NcclWork, calls: Callable[..., Any], *args: Any) -> Any:
        """Makes calls into NCCL, which set `work.end`. A reservation has one work for all."""
        with self._lock:
            self._raise_fault()
            work.in_call = True
            if not self._work or self._work[-1] is not work:
                self._work.append(work)
            self.started += 1
            if not self._has_alarm:
                self._set_alarm(work, waited=0)
        try:
            result = calls(*args)
        except self._nccl_error as error:
            self._give_up(self._explain(error, work))
        finally:
            work.in_call = False
        self._raise_fault()
        return result

    def await_transfers(self) -> int:
        """Waits for the work so far, and returns its count. It raises if there is a fault."""
        with self._lock:
            started, latest = self.started, self._work[-1].end if self._work else None
        if latest is not None:
            with suppress(RuntimeError):  # a crashed kernel, which `_retire` reports
                latest.wait()  # the transfers run one after another, so this is the end of all
        self._drain()
        self._raise_fault()
        return started

    def abort(self, fault: DplError) -> None:
        """Gives up all transfers, and returns once none of them holds up the GPU."""
        if not self._stopping.is_set():
            self._give_up(fault)
            self._thread.join()

    def destroy(self, comm: Any, scheduler: GroupScheduler) -> None:
        def release() -> None:
            with self._lock:
                owned = self._comms.pop(comm, None)
            if owned:
                _release(comm, comm.destroy)

        self._drain(comm)
        self.watch_setup(scheduler, release)

    def close(self) -> None:
        """Waits for the queued work. Destroying waits for the other ranks, so it has a limit."""
        self._drain()
        self._stopping.set()
        self._thread.join(PATIENCE_SECONDS if self.fault is None else None)

    def _drain(self, comm: Any = None) -> None:
        nap = 0.0001
        while self.fault is None:
            with self._lock:
                self._retire()
                if not any(comm is None or work.comm is comm for work in self._work):
                    return
            time.sleep(nap := min(2 * nap, 0.01))

    def _retire(self) -> None:
        try:
            while self._work and self._work[0].finished:
                self._work.popleft()
        except RuntimeError as error:  # once a kernel has crashed, every call of CUDA raises
            self._give_up(DplError(f"CUDA failed on {self._detector.own_name}: {error}"))

    def _raise_fault(self) -> None:
        if self.fault is not None:
            raise self.fault

    def _set_alarm(self, work: NcclWork, waited: float) -> None:
        # Each step sets the same few alarms, and writing a report is slow.
        if (key := (work.transfer.header, work.transfer.site)) not in self._reports:
            if len(self._reports) > _MOST_REPORTS:
                self._reports.clear()
            self._reports[key] = exits.prepare_report(self._stuck_in(work.transfer))
        exits.set_alarm(self._stall_seconds - waited + _ALARM_LAG_SECONDS, self._reports[key])
        self._has_alarm = True

    def _stuck_in(self, transfer: Transfer) -> StallError:
        return StallError(
            f"the transfer did not end within {self._stall_seconds:g} s in {transfer.text}, "
            f"and {self._detector.own_name} could not abort it: no Python thread has run since, "
            "as when a call of CUDA is stuck."
        )

    def _clear_alarm(self) -> None:
        with self._lock:
            if self._has_alarm:
                exits.clear_alarm()
            self._has_alarm = False

    # The thread.

    def _keep_watch(self) -> None:
        cuda.prepare_thread(self._device)
        oldest, since = None, 0.0
        while not self._stopping.wait(POLL_SECONDS) and self.fault is None:
            try:
                with self._lock:
                    self._retire()
                    previous, oldest = oldest, self._work[0] if self._work else None
                    if oldest is not previous or (oldest and _engine_waits_for_peers(oldest)):
                        since = deadline_clock.now()
                    if self.fault is not None:
                        break
                    if oldest is None:
                        self._clear_alarm()
                        continue
                    self._set_alarm(oldest, waited := deadline_clock.now() - since)
                    if oldest is previous:
                        self._examine(oldest, waited)
            except DplError as fault:
                self._give_up(fault.with_traceback(None))
            except Exception as error:  # such as a status of NCCL that CuPy does not know
                self._give_up(DplError(f"the watchdog of {self._detector.own_name} met {error!r}"))
        if self.fault is not None:
            self._abort(self.fault)
        self._clear_alarm()
        # Groups have numbers, and pairs their ranks. This order is the same on all ranks.
        for comm in sorted(self._comms, key=lambda comm: repr(self._comms[comm].key)):
            _release(comm, comm.destroy)

    def _examine(self, work: NcclWork, seconds: float) -> None:
        broken = work.transfer.scheduler.broken
        if work.peers_may_be_late and isinstance(broken, PeerError | StallError):
            raise copy.copy(broken)
        hint = _HINT_FOR_A_STUCK_CALL if work.in_call else ""
        self._detector.check_transfer(work.transfer, seconds, hint)
        work.warned = work.warned or self._detector.warn_of_transfer(work.transfer, seconds, hint)
        if work.comm is not None:
            try:
                work.comm.check_async_error()
            except self._nccl_error as error:
                raise self._explain(error, work) from None

    def _explain(self, error: Any, work: NcclWork) -> DplError:
        where = f"on {self._detector.own_name} in {work.transfer.text} ({error})"
        if error.status == _REMOTE_ERROR:
            return PeerError(f"NCCL lost its connection to another rank {where}")
        return DplError(
            f"NCCL failed {where}. NCCL_DEBUG=WARN shows why; DPL_BACKEND=mpi does without NCCL."
        )

    def _give_up(self, fault: DplError) -> None:
        with self._lock:
            if self.fault is None:
                if not self._stopping.is_set():  # or no thread would be left to clear it
                    seconds = 3 * PATIENCE_SECONDS + _ALARM_LAG_SECONDS
                    exits.set_alarm(seconds, exits.prepare_report(fault))
                    self._has_alarm = True
                self._detector.report_fault(fault)
                self.fault = fault

    def _abort(self, fault: DplError) -> None:
        _log.error("dpl: GPU results are not valid from here on: %s", fault)
        # Aborting is unsafe during a call, but nothing else ends one that is stuck.
        self._calls_end_within(PATIENCE_SECONDS / 10)
        with self._lock:
            comms, self._comms = self._comms, {}
        if not (self._abort_in_time(comms) and self._calls_end_within(PATIENCE_SECONDS)):
            exits.end_process(fault)

    def _calls_end_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while (calling := any(work.in_call for work in list(self._work))) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.01)
        return not calling

    def _abort_in_time(self, comms: Iterable[Any]) -> bool:
        """Aborts all communicators at once, since one abort waits for the others' kernels."""

        def abort(comm: Any) -> None:
            with suppress(RuntimeError):  # a crashed kernel, which must not prevent the abort
                cuda.prepare_thread(self._device)
            _release(comm, comm.abort)

        threads = [threading.Thread(target=abort, args=[comm], daemon=True) for comm in comms]
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            for thread in threads:
                thread.start()
        except RuntimeError:  # some versions of Python start no thread while exiting
            return False
        for thread in threads:
            thread.join(deadline - time.monotonic())
        return not any(thread.is_alive() for thread in threads)


def _engine_waits_for_peers(work: NcclWork) -> bool:
    """If so, the engine's own deadline applies, whose error names the rank that is late."""
    return work.peers_may_be_late and not work.in_call and work.transfer.scheduler.urgent


def _release(comm: Any, end: Callable[[], None]) -> None:
    end()
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(comm))
