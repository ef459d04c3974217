"""Passes a small value from a group's first rank to the others, outside any collective.

The first rank never waits, so it may offer a value that nobody asks for. Another rank waits only
while the value can still come.
"""

import time
from collections import Counter
from collections.abc import Hashable

from dpl.comm.engine.failure_detector import FailureDetector
from dpl.comm.job import JobInfo, OfferedValue


class Offers:
    def __init__(self, job: JobInfo, session: int, detector: FailureDetector) -> None:
        self._job, self._session, self._detector = job, session, detector
        self._calls: Counter[Hashable] = Counter()

    def of_first_rank(self, ranks: tuple[int, ...], topic: Hashable, own: int) -> int:
        """Returns what the first of `ranks` gives in its like call, or `own` if it makes none.

        The calls on one topic match in their order.
        """
        if len(ranks) == 1:
            return own
        self._calls[ranks, topic] += 1
        key, job = (self._session, ranks, topic, self._calls[ranks, topic]), self._job
        if job.rank == ranks[0]:
            job.tell_all(OfferedValue(key, own))
            return own
        nap = 0.0002
        while not self._detector.has_stopped(ranks[0]) and key not in job.offers:
            time.sleep(nap)
            nap = min(0.02, nap * 1.2)
        return job.offers.pop(key, own)
