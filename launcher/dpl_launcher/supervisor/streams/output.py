"""Takes all that dpl-run writes to its screens and files, and never waits for a reader."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial

from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.supervisor.streams.hidden_output import HiddenErrors
from dpl_launcher.supervisor.streams.rank_files import RankFiles
from dpl_launcher.supervisor.streams.screen import Screen
from dpl_launcher.supervisor.streams.spool import Spool

_MOST_UNREAD_OF_MPIEXEC = 1 << 20
_PATIENCE = 3.0  # at the end, with a reader that takes nothing


class Output:
    """dpl-run's standard output (stream 1) and standard error (stream 2)."""

    def __init__(self, tag: str = "", shown: Sequence[range] | None = None) -> None:
        """Opens the screens, for the ranks in `shown`, or for all.

        `tag` starts each line of a rank, and may name {rank}, {stream} and {time}.
        """
        self._template = tag
        self._shown = shown
        self._hidden: dict[int, HiddenErrors] = defaultdict(HiddenErrors)
        self._debugged: int | None = None
        self.broken = False  # a reader has left, as `head` does
        self._spools = {1: Spool("standard output")}
        self._screens = {1: Screen(os.isatty(1), partial(self._spools[1].write, 1))}
        if os.path.sameopenfile(1, 2):
            self._spools[2], self._screens[2] = self._spools[1], self._screens[1]
        else:
            self._spools[2] = Spool("standard error")
            self._screens[2] = Screen(os.isatty(2), partial(self._spools[2].write, 2))
        self._all_spools = list(dict.fromkeys(self._spools.values()))
        self._width = 0
        self._files: RankFiles | None = None
        self._notes: deque[str] = deque()
        self._unread_of_mpiexec = 0
        self._has_warned_of_files = False

    def prepare(self, folder: str | None, ranks: range, size: int) -> None:
        """Readies the output for an attempt in which it serves these of the job's `size` ranks."""
        self._hidden.clear()
        self._width = self._width or len(str(size - 1))
        if folder is not None:
            if not self._files:
                self._files = RankFiles(folder, self._width)
                self._all_spools.append(self._files.spool)
            self._files.open(ranks)

    def add_spool(self, name: str) -> Spool:
        """Returns a new spool, which `close` waits for as for the others."""
        self._all_spools.append(Spool(name))
        return self._all_spools[-1]

    def without_room(self, rank: int, stream: int) -> Spool | None:
        """Returns the full spool, if any, for whose sake this stream of a rank has to wait."""
        spools = [] if self._hides(rank) and stream == 1 else [self._spools[stream]]
        spools += [self._files.spool] if self._files else []
        return next((spool for spool in spools if spool.is_full), None)

    def terminal_sizes(self) -> list[tuple[int, int] | None]:
        """Returns the rows and columns left for a rank, for each stream that is a terminal."""
        margin = len(self._tag(10 ** (self._width - 1), 1))
        sizes = [os.get_terminal_size(fd) if os.isatty(fd) else None for fd in (1, 2)]
        return [size and (size.lines, max(0, size.columns - margin)) for size in sizes]

    def from_rank(self, rank: int, stream: int, data: bytes) -> None:
        shown = data
        if self._hides(rank):
            shown = self._hidden[rank].sift(data) if stream == 2 else b""
        if shown:
            self._screens[stream].write((rank, stream), self._tag(rank, stream), shown)
        if self._files:
            self._files.write(rank, stream, data)

    def from_mpiexec(self, data: bytes) -> None:
        """Shows it, or leaves it out if too much is unread: mpiexec cannot be held back."""
        before = self._unread_of_mpiexec
        self._unread_of_mpiexec = before + len(data) if self._spools[2].is_full else 0
        if self._unread_of_mpiexec <= _MOST_UNREAD_OF_MPIEXEC:
            self._screens[2].write("mpiexec", b"", data)
        elif before <= _MOST_UNREAD_OF_MPIEXEC:
            self.say("warning: output of mpiexec is left out here, since nobody was reading")

    def say(self, text: str, stream: int = 2) -> None:
        data = f"dpl-run: {text}\n".encode(errors="backslashreplace")
        self._screens[stream].write("dpl-run", b"", data)

    def say_later(self, text: str) -> None:
        """Is `say` for a spool's tasks."""
        self._notes.append(text)

    def tick(self) -> None:
        for screen in self._screens.values():
            screen.show_prompts()
        self._tell_of_failures()

    def attend_to(self, rank: int | None) -> None:
        """Shows the rank whose debugger has the turn, and ends the last one's prompt."""
        for stream, screen in self._screens.items():
            screen.end_line((self._debugged, stream))
        self._debugged = rank

    def show_prompt_of(self, rank: int) -> None:
        self._screens[1].show_prompt_of((rank, 1))

    def note_echo(self, rank: int) -> None:
        self._screens[1].note_echo((rank, 1))

    def hidden_errors(self, rank: int) -> str:
        """Returns the last lines of a rank's standard error that the screen did not get."""
        return self._hidden[rank].last_lines()

    def finish(self) -> None:
        for screen in self._screens.values():
            screen.finish()

    def close(self, loop: EventLoop, failed: bool, in_a_hurry: Callable[[], bool]) -> bool:
        """Waits until all is written, and returns False if any was lost without a word.

        A job that `failed` waits without limit only for its report; one `in_a_hurry`, never.
        """
        errors = self._spools[2]
        for spool in sorted(self._all_spools, key=lambda spool: spool is errors):
            may_leave = (lambda: True) if failed and spool is not errors else in_a_hurry
            if not self._drain(loop, spool, may_leave):
                if spool is errors:
                    return False
                self.say(
                    f"warning: gave up on {spool.name}, which took nothing for {_PATIENCE:g} s; "
                    f"the last {spool.unwritten:,} bytes are lost"
                )
        if not errors.lost or self.broken:
            return True
        # The other stream may work, or the disk may have room again.
        spool, lost = self._spools[1], self._spools[1].lost
        self.say(f"warning: {errors.lost:,} bytes could not be written to {errors.name}", stream=1)
        return self._drain(loop, spool, lambda: True) and spool.lost == lost

    def _drain(self, loop: EventLoop, spool: Spool, may_leave: Callable[[], bool]) -> bool:
        progress, since = spool.progress, time.monotonic()
        while True:
            was_idle = spool.is_idle
            self._tell_of_failures()
            if was_idle and spool.is_idle:
                return True
            waited = time.monotonic() - since
            if may_leave() and waited > _PATIENCE and spool.progress == progress:
                return False
            if spool.progress != progress:
                progress, since = spool.progress, time.monotonic()
            loop.run_once(min(0.1, 0.001 + waited / 4))

    def _tell_of_failures(self) -> None:
        while self._notes:
            self.say(self._notes.popleft())
        for spool in self._all_spools:
            while spool.failures:
                destination, error = spool.failures.popleft()
                is_screen = spool in self._spools.values()
                if is_screen and isinstance(error, BrokenPipeError):
                    self.broken = True
                elif is_screen or not self._has_warned_of_files:  # a full disk ends no job
                    self._has_warned_of_files |= not is_screen
                    self.say(
                        f"warning: cannot write {destination}: {error.strerror}; output is lost"
                    )

    def _hides(self, rank: int) -> bool:
        if self._shown is None or rank == self._debugged:
            return False
        return not any(rank in ranks for ranks in self._shown)

    def _tag(self, rank: int, stream: int) -> bytes:
        name = "stdout" if stream == 1 else "stderr"
        return self._template.format(rank=rank, stream=name, time=time.asctime()).encode()
