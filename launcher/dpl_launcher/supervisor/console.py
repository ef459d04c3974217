"""Connects ranks to dpl-run's standard streams: their output, their input and their debuggers."""

from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Message
from dpl_launcher.supervisor.debuggers import Debuggers
from dpl_launcher.supervisor.output import Output
from dpl_launcher.supervisor.rank_state import RankState
from dpl_launcher.supervisor.stdin import StdinForwarder


class Console:
    def __init__(self, loop: EventLoop, output: Output) -> None:
        self._output = output
        self._stdin = StdinForwarder(loop)
        self._debuggers = Debuggers(self._stdin, output)

    def handle(self, rank: RankState, message: Message) -> None:
        kind = message["kind"]
        if kind == "output":
            self._output.from_rank(rank.number, message["stream"], message["data"])
        elif kind == "stdin":
            self._stdin.wanted_by(rank)
        elif kind == "unread":
            self._stdin.taken_back(message["data"])
        elif kind in ("debugger", "line"):
            self._debuggers.handle(rank, message)

    def tick(self) -> None:
        self._debuggers.tick()
        self._output.show_prompts()
        self._stdin.refresh()

    def close(self) -> None:
        self._stdin.close()
        self._debuggers.close()
