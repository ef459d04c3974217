"""Holds what a process has from init() to shutdown(): its groups, their schedulers and its GPU."""

import gc
import itertools
import threading
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from dpl.comm import cuda
from dpl.comm.backends.base import Backend, HostBackend
from dpl.comm.backends.communicator import Communicator, Counters
from dpl.comm.backends.connect import Connector
from dpl.comm.backends.solo import SoloBackend
from dpl.comm.builders import by_rank
from dpl.comm.engine.failure_detector import FailureDetector
from dpl.comm.engine.offers import Offers
from dpl.comm.engine.operation import AllMetadata, BareRound, Header, Operation
from dpl.comm.engine.scheduler import WORLD_KEY, GroupScheduler
from dpl.comm.gpu import placement
from dpl.comm.gpu.device import RankGpu, take_gpu, wants_nccl
from dpl.comm.heap import keep_heap
from dpl.comm.job import JobInfo
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError, PeerError, name_ranks
from dpl_launcher.runtime import reporting

USER = "user"  # the channel of the script's own calls
_TAG_OF_LARGER_SETS = -1  # they connect one at a time, so they can share it
FORKED = "a forked child of a rank, such as a loader worker, cannot communicate"


class Group:
    """A set of the job's ranks, for the `group` argument of dpl's calls.

    Only `dpl.new_group` makes one. It lasts until its `free()`, or `dpl.shutdown()`.

    Attributes:
        ranks: The members' global ranks, as a tuple in rising order.

    Example:
        group = dpl.new_group([1, 0])
        assert group.ranks == (0, 1)
    """

    def __init__(
        self, ranks: tuple[int, ...], scheduler: GroupScheduler | None, engine: "Engine | None"
    ) -> None:
        self.ranks = ranks
        self._scheduler, self._engine = scheduler, engine  # None on a rank that is no member

    @no_compile
    def free(self) -> None:
        """Ends the group, and frees its shared memory and its communicators.

        Collective over the group's members. On other ranks, and the second time, it does nothing.

        Example:
            for step in range(3):
                group = dpl.new_group(range(dpl.size()))
                dpl.barrier(group=group)
                group.free()
        """
        if self._scheduler and self._engine and not self._engine.closed:
            self._engine.free(self._scheduler, DplError(f"{self} has been freed"))

    def __repr__(self) -> str:
        return f"<dpl group of {name_ranks(self.ranks)}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self


class Engine:
    def __init__(self, job: JobInfo, choice: str, session: int) -> None:
        self.job, self.choice, self.counters = job, choice, Counters()
        self.schedulers: dict[Hashable, GroupScheduler] = {}
        self.gpu: RankGpu | None = None
        self.forked = self.closed = False
        self._detector = FailureDetector(
            job, session, lambda: list(self.schedulers.values()), self._scheduler_for
        )
        self.offers = Offers(job, session, self._detector)
        self._group_numbers = itertools.count(WORLD_KEY)
        self._freed: list[GroupScheduler] = []
        self._lock = threading.Lock()
        self._connector = Connector(job, choice, session) if job.size > 1 else None
        self.world = self.add_group(tuple(range(job.size)))
        assert self.world._scheduler is not None
        self.scheduler = self.world._scheduler

    def meet(self) -> None:
        """Compares the ranks' GPUs, as their first operation, and takes this rank's."""
        info = placement.probe_gpu(self.job, wants_nccl(self.choice, self.job))
        infos = by_rank(self.scheduler.run(BareRound(Header(USER, "init"), info)))
        self.gpu = take_gpu(infos, self.choice, self.job, self._detector)
        self._give_streams(self.scheduler)
        if self.gpu is None and self.job.network == "gloo" and not reporting.supervised():
            keep_heap()

    @property
    def backend_name(self) -> str:
        if self.gpu is not None and self.gpu.watchdog is not None:
            return "nccl"
        choice = self._connector.choice if self._connector else self.choice
        return "shm" if choice == "auto" else choice

    def add_group(self, ranks: tuple[int, ...]) -> Group:
        """Makes a group. Every rank, member or not, adds the same groups in the same order."""
        number = next(self._group_numbers)
        self._forget_freed()
        if self.job.rank not in ranks:
            return Group(ranks, None, None)
        return Group(ranks, self._add_scheduler(number, ranks, tag=self.job.size + number), self)

    def free(self, scheduler: GroupScheduler, reason: DplError) -> None:
        """Ends a group, together with its other members."""
        if self.schedulers.get(scheduler.key) is not scheduler or scheduler in self._freed:
            return
        if not scheduler.broken:
            _disconnect_together(scheduler, kind="free")
        scheduler.close(reason)
        self._freed.append(scheduler)

    def unfreed(self) -> list[GroupScheduler]:
        return [each for each in list(self.schedulers.values()) if each not in self._freed]

    def _forget_freed(self) -> None:
        """Runs after a call of the whole job. Until then, a member may still be in `free`."""
        while self._freed:
            key = self._freed.pop().key
            del self.schedulers[key]
            self._detector.forget(key)
            if self._connector is not None and isinstance(key, int):
                self._connector.forget(self.job.size + key)

    def pair(self, peer: int) -> GroupScheduler:
        """Returns the scheduler of this rank and one other, which needs no call from the rest."""
        if self.forked:
            raise DplError(FORKED)
        return self._scheduler_for(tuple(sorted((self.job.rank, peer))))

    def among(self, ranks: tuple[int, ...]) -> GroupScheduler:
        """Does as `pair` for any ranks, in rising order. The first operation must block."""
        if self.forked:
            raise DplError(FORKED)
        return self.scheduler if len(ranks) == self.job.size else self._scheduler_for(ranks)

    def _scheduler_for(self, key: Hashable) -> GroupScheduler:
        with self._lock:
            if key not in self.schedulers:
                assert isinstance(key, tuple)
                tag = sum(key) % self.job.size if len(key) == 2 else _TAG_OF_LARGER_SETS
                self._add_scheduler(key, key, tag)
            return self.schedulers[key]

    def _add_scheduler(self, key: Hashable, ranks: tuple[int, ...], tag: int) -> GroupScheduler:
        rank, connect = ranks.index(self.job.rank), partial(self._connect, tag)
        scheduler = GroupScheduler(key, ranks, rank, connect, self._detector)
        self._give_streams(scheduler)
        self.schedulers[key] = scheduler
        return scheduler

    def _give_streams(self, scheduler: GroupScheduler) -> None:
        if self.gpu is not None:
            scheduler.use_gpu(self.gpu.device, self.gpu.launch_order.keep_promise)

    def _connect(self, tag: int, scheduler: GroupScheduler) -> Communicator:
        host: HostBackend
        if self._connector is None or scheduler.size == 1:
            host = SoloBackend()
        else:
            host = self._connector.connect(scheduler.ranks, tag, scheduler)
        return Communicator(host, self.counters, partial(self._backend_on, host, scheduler))

    def _backend_on(
        self, host: HostBackend, scheduler: GroupScheduler, device: torch.device
    ) -> Backend:
        if self.gpu is None or device != self.gpu.device:
            own = "the CPU" if self.gpu is None else self.gpu.device
            raise ValueError(
                f"rank {self.job.rank} has a tensor on {device}, but its device is {own}; "
                "move tensors with .to(dpl.device())"
            )
        return self.gpu.backend(host, scheduler)

    def reset(self) -> None:
        """Frees the communicators of all groups, together with the other ranks."""
        schedulers = self.unfreed()
        pairs = [scheduler for scheduler in schedulers if isinstance(scheduler.key, tuple)]
        connected = tuple(pair.ranks for pair in pairs if pair.connected)
        theirs = _disconnect_together(self.scheduler, connected)
        for scheduler in schedulers:
            if scheduler is not self.scheduler and scheduler not in pairs:
                _disconnect_together(scheduler)
        for pair in sorted(pairs, key=lambda pair: pair.ranks):
            if all(pair.ranks in theirs[rank] for rank in pair.ranks):
                _disconnect_together(pair)
            elif pair.connected:
                pair.request_reset()  # the other side is still connecting

    def disown(self) -> None:
        """Lets go of the parent's threads and GPU objects, in a forked child."""
        self.forked = self.job.size > 1
        for scheduler in self.schedulers.values():
            scheduler.disown(DplError(FORKED) if self.forked else None)
        if self.gpu is not None:
            cuda.never_free(self)
            gc.freeze()  # the parent's garbage may hold GPU tensors too

    def close(self) -> None:
        self.closed = True
        if self.gpu is not None:
            with suppress(DplError):  # the watchdog's fault, which is raised below
                self.gpu.launch_order.keep_promise()
        for scheduler in list(self.schedulers.values()):
            if isinstance(scheduler.broken, PeerError):
                self.job.blamed.update(scheduler.broken.ranks)
            scheduler.close(DplError("dpl.shutdown() has ended this group"))
            self.job.cut_short |= scheduler.rounds.finished < scheduler.rounds.entered
        self._detector.report_leaving()
        if self._connector is not None:
            self._connector.close()
        if self.gpu is not None and (watchdog := self.gpu.watchdog) is not None:
            watchdog.close()
            if watchdog.fault and not any(
                scheduler.failure_raised for scheduler in self.schedulers.values()
            ):
                raise watchdog.fault


def _disconnect_together(
    scheduler: GroupScheduler, metadata: Hashable = None, kind: str = "reset"
) -> list[Any]:
    def run(comm: Communicator, all_metadata: AllMetadata) -> list[Any]:
        scheduler.disconnect()
        return by_rank(all_metadata)

    all_metadata: list[Any] = scheduler.run(Operation(Header(USER, kind), run, metadata))
    return all_metadata
