"""Has the ranks of a failed or stopped job save their last step, before they are ended."""

import math
from collections.abc import Callable, Collection, Sequence

from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.runtime import save_orders
from dpl_launcher.supervisor.rank_state import RankState, name_ranks


class Survivors:
    def __init__(
        self,
        ranks: Sequence[RankState],
        seconds: float,
        grace_left: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self.have_notes = False  # the script calls save_on_failure()
        self.are_stopping = False  # the script has learnt from should_stop() that it is to stop
        self._ranks, self._grace_left = ranks, grace_left
        self._seconds = self._save_timeout = seconds
        self._asked: list[RankState] = []

    def order(self, lost_hosts: Collection[str] = (), saves: bool = True) -> None:
        """A rank that has failed waits for this order, even if it is not to save."""
        if self._asked:
            return
        alive = [rank for rank in self._ranks if _is_alive(rank) and rank.host not in lost_hosts]
        self._asked = [rank for rank in alive if rank.can_save and rank.abort_code is None]
        asked = {rank.number for rank in self._asked}
        missing = [rank.number for rank in self._ranks if rank.number not in asked]
        left = max(1.0, round(self._grace_left() - save_orders.SECONDS_TO_TELL, 0))
        self._seconds = min(self._save_timeout, left) * saves
        for rank in self._asked:
            rank.send("save", missing=missing, seconds=self._seconds)

    def save(
        self, loop: EventLoop, lost_hosts: Collection[str], is_interrupted: Callable[[], bool]
    ) -> list[str]:
        self.order(lost_hosts)
        self._asked = [rank for rank in self._asked if rank.host not in lost_hosts]
        limit = self._seconds + save_orders.SECONDS_TO_TELL
        loop.run_until(lambda: not self._awaited() or is_interrupted(), limit)
        return [] if is_interrupted() else self.outcome()

    def outcome(self, obstacle: str = "") -> list[str]:
        """Returns the report's lines on what was saved. `obstacle` says why they had no time."""
        answers = [rank.saved for rank in self._ranks if rank.saved]
        lines = list(dict.fromkeys(str(line) for answer in answers for line in answer["lines"]))
        if lines or not self._save_timeout:
            return lines
        if obstacle:
            return [f"The last step was not saved: {obstacle}."] * self.have_notes
        if self._awaited():
            return [save_orders.too_late(self._seconds, self._save_timeout)]
        if ended := [rank for rank in self._asked if not rank.saved]:
            if not answers or any(rank.number in self._attending() for rank in ended):
                return [f"The last step may not be saved: {name_ranks(ended)} ended meanwhile."]
        elif not answers and self.have_notes:
            return ["The last step was not saved: no rank was left to do it."]
        return []

    def _attending(self) -> set[int]:
        met = (rank.saved["ranks"] or () for rank in self._asked if rank.saved)
        return set[int]().union(*met)

    def _awaited(self) -> list[RankState]:
        """A rank that hangs never comes to the others' meeting, and they go on without it."""
        attending = self._attending()
        silent = [rank for rank in self._asked if _is_alive(rank) and not rank.saved]
        return [rank for rank in silent if not attending or rank.number in attending]


def _is_alive(rank: RankState) -> bool:
    """One that mpiexec has abandoned is kept by its agent."""
    return rank.link is not None and not (rank.exited or rank.lost)
