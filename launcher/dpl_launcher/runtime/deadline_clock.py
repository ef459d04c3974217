"""Keeps the clock that deadlines go by. It stands still while the job is paused, as for a debugger.

dpl-run pauses its own clock and has each agent do the same. A rank reads its agent's through shared
memory, so it need not listen for the news.

It also skips the time for which this process was suspended, under any launcher. Whoever waits for a
deadline reads the clock several times a second, so a long gap between two readings was no waiting.
A rank that is stopped alone is still late by the clocks of the others.
"""

import mmap
import os
import time

from dpl_launcher.runtime.anonymous_file import anonymous_file

_SIZE = 8
_LONGEST_STEP = 1.0
# One number, so that no reader sees half a change: the seconds spent paused so far, or during a
# pause the negative of the time that the clock shows.
_state = memoryview(bytearray(_SIZE)).cast("d")
# The last reading, and the seconds skipped so far. One tuple, since threads read the clock at once.
_last = (float("inf"), 0.0)


def now() -> float:
    """Returns seconds like `time.monotonic`, less pauses, and at most one more than last time."""
    global _last
    before, skipped = _last
    reading = _unpaused()
    skipped += max(0.0, reading - before - _LONGEST_STEP)
    _last = reading, skipped
    return reading - skipped


def _unpaused() -> float:
    state = _state[0]
    return -state if state < 0 else time.monotonic() - state


def is_paused() -> bool:
    return _state[0] < 0


def set_paused(paused: bool) -> None:
    if paused != is_paused():
        _state[0] = -_unpaused() if paused else time.monotonic() - _unpaused()


def share() -> int:
    """Starts the clock afresh in memory that others can `follow`, and returns its descriptor."""
    descriptor = anonymous_file("dpl-clock")
    os.ftruncate(descriptor, _SIZE)
    follow(descriptor)
    return descriptor


def follow(descriptor: int) -> None:
    global _state
    _state = memoryview(mmap.mmap(descriptor, _SIZE)).cast("d")
