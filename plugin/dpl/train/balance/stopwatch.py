"""Times a rank's own work, without its waits for other ranks.

On a GPU it records events in the stream, and reads them once they have passed. So it measures the
GPU's time, and never makes the host wait for it.
"""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dpl.comm import cuda
from dpl.comm.engine.scheduler import GroupScheduler

# Events are used again and never destroyed, since a forked child that destroys one aborts.
_spare_events: list[torch.cuda.Event] = []
cuda.never_free(_spare_events)


class _HostPoint:
    def __init__(self) -> None:
        self._time = time.perf_counter()

    def is_passed(self) -> bool:
        return True

    def seconds_until(self, later: Any) -> float:
        return float(later._time - self._time)


class _GpuPoint:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._event = _spare_events.pop() if _spare_events else cuda.api.Event(enable_timing=True)
        self._event.record(stream)

    def __del__(self, spare: list[torch.cuda.Event] = _spare_events) -> None:
        spare.append(self._event)

    def is_passed(self) -> bool:
        return bool(self._event.query())

    def seconds_until(self, later: Any) -> float:
        return float(self._event.elapsed_time(later._event)) / 1000


_Point = _HostPoint | _GpuPoint


class Lap(list[tuple[Hashable, _Point, _Point]]):
    """The spans in which the rank has worked, each with the section that it belongs to."""

    @property
    def is_over(self) -> bool:
        return all(start.is_passed() and stop.is_passed() for _, start, stop in self)

    def seconds(self) -> dict[Any, float]:
        by_section: dict[Any, float] = defaultdict(float)
        for section, start, stop in self:
            by_section[section] += start.seconds_until(stop)
        return by_section


class Stopwatch:
    """While it is on, it pauses for each of the group's blocking calls."""

    def __init__(self, scheduler: GroupScheduler, device: torch.device) -> None:
        self._scheduler, self._device = scheduler, device
        self._is_on = False
        self._lap, self._section = Lap(), None
        self._since: _Point | None = None
        # From the end of a pass to the next call, a GPU still waits for the others' gradients.
        self._is_between_laps = True

    def switch(self, on: bool) -> None:
        self._is_on, self._scheduler.around_wait = on, self._paused if on else None

    def restart(self) -> None:
        self._lap, self._section, self._is_between_laps = Lap(), None, False
        self._since = self._now()

    @contextmanager
    def section(self, name: Any) -> Iterator[None]:
        self._since, self._section = self._stop(), name
        try:
            yield
        finally:
            self._since, self._section = self._stop(), None

    def end_lap(self) -> Lap:
        lap, self._lap, self._since, self._is_between_laps = self._lap, Lap(), None, True
        return lap

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._scheduler.around_wait = None
        self._stop()
        self._is_between_laps = False  # unless this very call ends a pass
        try:
            yield
        finally:
            if self._is_on:
                self._scheduler.around_wait = self._paused
                self._since = None if self._is_between_laps else self._now()

    def _stop(self) -> _Point | None:
        since, self._since = self._since, None
        if since is None:
            return None
        self._lap.append((self._section, since, now := self._now()))
        return now

    def _now(self) -> _Point:
        if self._device.type != "cuda":
            return _HostPoint()
        return _GpuPoint(cuda.current_stream(self._device))
