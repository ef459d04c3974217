"""Keeps the clock that deadlines go by. It stands still while the job is paused, as for a debugger.

dpl-run pauses its own clock and has each agent do the same. A rank reads its agent's through shared
memory, so it need not listen for the news.
"""

import mmap
import os
import time

from dpl_launcher.runtime.anonymous_file import anonymous_file

_SIZE = 8
# One number, so that no reader sees half a change: the seconds spent paused so far, or during a
# pause the negative of the time that the clock shows.
_state = memoryview(bytearray(_SIZE)).cast("d")


def now() -> float:
    """Returns seconds like `time.monotonic`, less those for which the job was paused."""
    state = _state[0]
    return -state if state < 0 else time.monotonic() - state


def is_paused() -> bool:
    return _state[0] < 0


def set_paused(paused: bool) -> None:
    if paused != is_paused():
        _state[0] = -now() if paused else time.monotonic() - now()


def share() -> int:
    """Starts the clock afresh in memory that others can `follow`, and returns its descriptor."""
    descriptor = anonymous_file("dpl-clock")
    os.ftruncate(descriptor, _SIZE)
    follow(descriptor)
    return descriptor


def follow(descriptor: int) -> None:
    global _state
    _state = memoryview(mmap.mmap(descriptor, _SIZE)).cast("d")
