"""Connects ranks to dpl-run's standard streams: their output, their input and their debuggers."""

from collections import Counter

from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import OUTPUT_WINDOW, Message
from dpl_launcher.runtime import deadline_clock
from dpl_launcher.supervisor.rank_state import RankState, name_ranks
from dpl_launcher.supervisor.streams.debuggers import Debuggers
from dpl_launcher.supervisor.streams.output import Output
from dpl_launcher.supervisor.streams.stdin import StdinForwarder


class Console:
    def __init__(self, loop: EventLoop, output: Output, warn_after: float) -> None:
        self._output = output
        self._stdin = StdinForwarder(loop)
        self._debuggers = Debuggers(self._stdin, output)
        self._warn_after = warn_after
        self._owed: Counter[tuple[int, int]] = Counter()  # credit, by rank and stream
        self._held: dict[tuple[int, int], tuple[RankState, float]] = {}  # and since when
        self._has_warned = False

    def handle(self, rank: RankState, message: Message) -> None:
        kind = message["kind"]
        if kind == "output":
            self._output.from_rank(rank.number, message["stream"], message["data"])
            self._owed[rank.number, message["stream"]] += len(message["data"])
            self._give_credit(rank, message["stream"])
        elif kind == "stdin":
            self._stdin.wanted_by(rank)
        elif kind == "unread":
            self._stdin.taken_back(message["data"])
        elif kind in ("debugger", "line"):
            self._debuggers.handle(rank, message)

    def tick(self) -> None:
        self._debuggers.tick()
        self._output.tick()
        for (_, stream), (rank, _) in list(self._held.items()):
            self._give_credit(rank, stream)
        self._has_warned &= bool(self._held)
        self._stdin.refresh()

    def close(self) -> None:
        self._stdin.close()
        self._debuggers.close()

    def _give_credit(self, rank: RankState, stream: int) -> None:
        """Lets a rank's agent send more output, if there is room for it."""
        key = rank.number, stream
        if self._owed[key] < OUTPUT_WINDOW // 2:
            return
        if not (spool := self._output.without_room(*key)):
            self._held.pop(key, None)
            rank.send("credit", stream=stream, size=self._owed.pop(key))
        elif self._owed[key] >= OUTPUT_WINDOW:
            now = deadline_clock.now()
            waited = now - self._held.setdefault(key, (rank, now))[1]
            if 0 < self._warn_after < waited and not self._has_warned:
                self._has_warned = True
                held = {each.number: each for each, _ in self._held.values()}
                self._output.say(
                    f"warning: holding back {name_ranks(held.values())}, since nothing could be "
                    f"written to {spool.name} for {waited:.0f} s"
                )
