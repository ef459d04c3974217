"""Has the ranks that are left of a failed job save their last step, before they are ended."""

from collections.abc import Callable, Collection, Sequence

from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.runtime import save_orders
from dpl_launcher.supervisor.rank_state import RankState, name_ranks


class Survivors:
    def __init__(self, ranks: Sequence[RankState], seconds: float) -> None:
        self._ranks, self._seconds = ranks, seconds
        self._asked: list[RankState] = []

    def order(self, lost_hosts: Collection[str] = (), saves: bool = True) -> None:
        """A rank that has failed waits for this order, even if it is not to save."""
        if self._asked:
            return
        alive = [rank for rank in self._ranks if _is_alive(rank) and rank.host not in lost_hosts]
        self._asked = [rank for rank in alive if rank.can_save and rank.abort_code is None]
        asked = {rank.number for rank in self._asked}
        missing = [rank.number for rank in self._ranks if rank.number not in asked]
        for rank in self._asked:
            rank.send("save", missing=missing, seconds=self._seconds * saves)

    def save(
        self, loop: EventLoop, lost_hosts: Collection[str], is_interrupted: Callable[[], bool]
    ) -> list[str]:
        """Returns the report's lines on what was saved."""
        self.order(lost_hosts)
        self._asked = [rank for rank in self._asked if rank.host not in lost_hosts]
        limit = self._seconds + save_orders.SECONDS_TO_TELL
        loop.run_until(lambda: not self._awaited() or is_interrupted(), limit)
        answers = [rank.saved for rank in self._asked if rank.saved]
        lines = list(dict.fromkeys(str(line) for answer in answers for line in answer["lines"]))
        if lines or not self._seconds or is_interrupted():
            return lines
        if self._awaited():
            return [save_orders.too_late(self._seconds)]
        if ended := [rank for rank in self._asked if not rank.saved]:
            if not answers or any(rank.number in self._attending() for rank in ended):
                return [f"The last step may not be saved: {name_ranks(ended)} ended meanwhile."]
        elif not answers and any(rank.can_save for rank in self._ranks):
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
