"""Gives dpl-run's input and screen to one rank's debugger at a time."""

import os
import time

from dpl_launcher.ipc.wire import Message
from dpl_launcher.supervisor.rank_state import RankState, name_ranks
from dpl_launcher.supervisor.streams.output import Output
from dpl_launcher.supervisor.streams.stdin import StdinForwarder

# A step that takes longer may be waiting for a rank that is itself waiting for its turn.
_LONGEST_STEP = 2.0
# A batch job's input may be a pipe that nobody will ever write to or close.
_LONGEST_SILENCE_OF_A_PIPE = 1800.0


class Debuggers:
    def __init__(self, stdin: StdinForwarder, output: Output) -> None:
        self._stdin = stdin
        self._output = output
        self._queue: list[RankState] = []
        self._current: RankState | None = None
        self._stepping_since: float | None = None
        self._prompting_since: float | None = None

    def handle(self, rank: RankState, message: Message) -> None:
        if rank is not self._current:
            if message.get("open"):
                self._queue.append(rank)
        elif message["kind"] == "line":
            self._output.show_prompt_of(rank.number)
            self._prompting_since = time.monotonic()
            self._stdin.read_line(self._answer)
        elif message["open"]:
            self._stepping_since = None
            rank.send("turn")
        else:
            self._stepping_since = time.monotonic()
            if not message["stepping"]:
                self._give_turn(None)
            rank.send("closed")

    def tick(self) -> None:
        now = time.monotonic()
        step = now - (self._stepping_since or now)
        if self._current and (self._current.is_gone or step > _LONGEST_STEP):
            self._give_turn(None)
        if now - (self._prompting_since or now) > _LONGEST_SILENCE_OF_A_PIPE and not os.isatty(0):
            self._stdin.reserve_for(self._current)
            self._answer(b"")
        if self._queue and not self._current:
            rank = self._queue.pop(0)
            self._give_turn(rank)
            after = f"; next: {name_ranks(self._queue, hosts=False)}" if self._queue else ""
            self._output.say(f"{name_ranks([rank])} is in the debugger, and deadlines pause{after}")
            rank.send("turn")

    def close(self) -> None:
        self._give_turn(None)

    def _give_turn(self, rank: RankState | None) -> None:
        self._current, self._stepping_since, self._prompting_since = rank, None, None
        self._stdin.reserve_for(rank)
        self._output.attend_to(rank.number if rank else None)

    def _answer(self, line: bytes) -> None:
        assert self._current
        self._prompting_since = None
        if os.isatty(0) and line.endswith(b"\n"):
            self._output.note_echo(self._current.number)
        elif not line and not os.isatty(0):
            self._output.say(
                f"the debugger of {name_ranks([self._current])} has no input left, so it quits. "
                "Start dpl-run in a terminal, or set PYTHONBREAKPOINT=0 to pass over breakpoints"
            )
        self._current.send("line", line)
