"""Compares what the ranks have left when the job ends.

Ranks end at different times, so this is no collective: rank 0 gets each rank's words with its
farewell (job.py).
"""

from collections.abc import Callable
from typing import Any

from dpl.comm.gpu.exits import end_process
from dpl.comm.job import this_job
from dpl.errors import DplError

# By topic. Each gets every global rank's words, and may raise or warn.
readers: dict[str, Callable[[dict[int, Any]], None]] = {}


def on(topic: str) -> dict[Any, Any]:
    """Returns this rank's words on a topic, for the caller to fill."""
    words: dict[Any, Any] = this_job().last_words.setdefault(topic, {})
    return words


def listen() -> None:
    this_job().on_last_words = _read


def _read(by_rank: dict[int, dict[str, Any]]) -> None:
    try:
        for topic, read in readers.items():
            read({rank: words.get(topic, {}) for rank, words in sorted(by_rank.items())})
    except DplError as error:
        end_process(error)
