"""Measures the passes over one loader's batches, and says by what pace each batch is split.

In the round that ends a pass, each rank reports its speed, and how far it has planned. A new pace
holds from the first batch that no rank has planned yet. So workers and prefetchers may read ahead
by any number of batches, and every rank still makes the same plan alone.
"""

import math
import statistics
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dpl.comm import world
from dpl.comm.warn import warn
from dpl.train.balance import memory
from dpl.train.balance.pace import Pace, PassCost, Speeds
from dpl.train.balance.stopwatch import Lap, Stopwatch
from dpl.train.group import TrainingGroup

T = TypeVar("T")
Place = tuple[int, int]  # an epoch, and a position in it

_FIRST_MEMORY_CHECK, _MEMORY_PERIOD = 2, 8  # in passes; by the first, the optimizer has its state
_PASS_COST_MARGIN = 1.25


class Work(NamedTuple):
    """What one rank has had of a batch."""

    cost: float = 0
    size: float = 0  # of its largest pass, in the unit of `Pace.most`


class _Report(NamedTuple):
    is_ready: float  # the GPU has finished the rank's oldest lap
    speed: float  # 0 if it had no work
    most: float
    pass_cost: float
    epoch: float
    position: float


class Balancer:
    def __init__(self, owner: TrainingGroup, name: str, work_in_use: Callable[[], Work]) -> None:
        """`name` is the same on all ranks, and tells this loader from others."""
        self._owner, self._name, self._work_in_use = owner, f"balance {name}", work_in_use
        self.scheduler, self._device = owner.scheduler, world.device()
        self.stopwatch = Stopwatch(self.scheduler, self._device)
        self._laps: deque[tuple[Lap, Work]] = deque()  # not reported yet
        self._speeds, self._pass_cost = Speeds(self.scheduler.size), PassCost()
        self._passes, self._largest, self._most = 0, 1.0, math.inf
        self._has_warned = False
        self._lock = threading.Lock()  # of what follows, since another thread may plan
        self._planned: Place = -1, -1  # the latest batch
        self._pace: Pace | None = None
        self._newest: Pace | None = None
        self._coming: deque[tuple[Place, Pace]] = deque()  # each holds after its place

    def pace_at(self, epoch: int, position: int) -> Pace | None:
        """Returns the pace for a batch that is now being planned."""
        place = epoch, position
        with self._lock:
            has_gone_back, self._planned = place <= self._planned, place
            while self._coming and (has_gone_back or self._coming[0][0] < place):
                self._pace = self._coming.popleft()[1]
            return self._pace

    def timing(self, items: Iterator[T], is_trainer: Callable[[], bool]) -> Iterator[T]:
        """Yields the items. A rank's time begins as it asks for one, unless another thread does."""
        try:
            while True:
                self._switch(on=not self._is_under_fsdp())
                if is_trainer():
                    self.stopwatch.restart()
                if (item := next(items, None)) is None:
                    return
                yield item
        finally:
            self._switch(on=False)

    def _is_under_fsdp(self) -> bool:
        steppers = self._owner.steppers
        is_sharded = self.scheduler.size > 1 and any(s.replica.inventory.sharded for s in steppers)
        if is_sharded and not self._has_warned:
            self._has_warned = True
            warn(
                "balance=True has no effect under fully_shard, where the ranks wait for each other "
                "inside torch's collectives, and no rank's own time can be measured",
                self.scheduler.rank == 0,
            )
        return is_sharded

    def _switch(self, on: bool) -> None:
        """A group has one stopwatch on at a time: that of the loader that was read last."""
        owner = self._owner
        if on and owner.balancer is not self:
            if owner.balancer is not None:
                owner.balancer._switch(on=False)
            owner.balancer, owner.pass_extras[self._name] = self, self._exchange
            self.stopwatch.switch(on=True)
        elif not on and owner.balancer is self:
            owner.balancer = None
            owner.pass_extras.pop(self._name, None)
            self.stopwatch.switch(on=False)

    def _exchange(self, add_up: Callable[[Tensor], object]) -> None:
        """Runs inside the round that ends a pass."""
        self._laps.append((self.stopwatch.end_lap(), work := self._work_in_use()))
        self._check_memory(work.size)
        lap, work = self._laps[0]
        seconds = lap.seconds() if (is_ready := lap.is_over) else {}
        speed = work.cost / total if (total := sum(seconds.values())) > 0 else 0
        table = np.zeros((self.scheduler.size, len(_Report._fields)))
        with self._lock:
            own = _Report(is_ready, speed, self._most, self._pass_cost.value, *self._planned)
            table[self.scheduler.rank] = own
            add_up(torch.from_numpy(table))
            reports = list(map(_Report._make, table.tolist()))
            if all(each.is_ready for each in reports):  # so all ranks have reported the same pass
                self._laps.popleft()
                self._learn(reports, seconds)

    def _check_memory(self, size: float) -> None:
        self._passes, self._largest = self._passes + 1, max(self._largest, size)
        if self._passes % _MEMORY_PERIOD == _FIRST_MEMORY_CHECK:
            self._most = int(size * memory.headroom(self._device))
        self._most = max(self._most, self._largest)

    def _learn(self, reports: list[_Report], seconds: dict[Any, float]) -> None:
        for section, own in seconds.items():
            if section is not None:  # which is a microbatch's number and its cost
                self._pass_cost.add(section[1], own)
        if all(speeds := [each.speed for each in reports]):
            self._speeds.add(np.array(speeds))
        if math.inf in (most := tuple(each.most for each in reports)):
            return  # nothing may grow before the memory has been checked
        pass_cost = self._newest.pass_cost if self._newest else None
        if estimates := [each.pass_cost for each in reports if each.pass_cost]:
            found = statistics.median(estimates)
            if not pass_cost or max(found / pass_cost, pass_cost / found) > _PASS_COST_MARGIN:
                pass_cost = found
        if (pace := Pace(tuple(self._speeds.values.tolist()), most, pass_cost)) != self._newest:
            self._newest = pace
            self._coming.append((max((int(e.epoch), int(e.position)) for e in reports), pace))
