"""Writes the ranks' output so that lines of different ranks never mix."""

import os
import select
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from dpl_launcher.errors import LaunchError
from dpl_launcher.supervisor.hidden_output import HiddenErrors

_LONGEST_HELD_LINE = 4 << 20
_PROMPT_DELAY = 0.1


@dataclass
class _Line:
    """The unfinished line of one stream of one rank."""

    fd: int
    tag: bytes
    text: bytearray
    since: float
    shown: int = 0  # how much of it is on the screen


class Screen:
    """One terminal, pipe or file.

    An unfinished line is held back, unless it is a progress bar (it has a carriage return) or a
    prompt on a terminal. If another rank then writes, the line is set aside and later redrawn.
    """

    def __init__(self, is_terminal: bool) -> None:
        self.broken = False
        self._is_terminal = is_terminal
        self._lines: dict[Hashable, _Line] = {}
        self._open: _Line | None = None

    def write(self, source: Hashable, fd: int, tag: bytes, data: bytes) -> None:
        line = self._lines.get(source) or _Line(fd, tag, bytearray(), time.monotonic())
        line.tag = tag
        line.text += data
        if b"\n" in data:
            end = line.text.rindex(b"\n") + 1
            self._show(line, end)
            del line.text[:end]
            line.shown, line.since, self._open = 0, time.monotonic(), None
        # A lone return at the end may be the first half of a Windows line ending.
        if line.shown or b"\r" in line.text[-len(data) - 1 : -1]:
            self._show(line, len(line.text))
            del line.text[: max(0, line.text.rfind(b"\r", 0, -1))]
            line.shown = len(line.text)
        if len(line.text) > _LONGEST_HELD_LINE:
            self._show(line, len(line.text))
            del line.text[:-1]
            line.shown = 1
        if line.text:
            self._lines[source] = line
        else:
            self._lines.pop(source, None)

    def show_prompts(self) -> None:
        if self._is_terminal and self._open is None:
            for line in self._lines.values():
                if time.monotonic() - line.since > _PROMPT_DELAY:
                    self._show(line, len(line.text))
                    return

    def show_prompt_of(self, source: Hashable) -> None:
        if line := self._lines.get(source):
            self._show(line, len(line.text))

    def note_echo(self, source: Hashable) -> None:
        """Forgets a prompt whose line the user has ended, so that it is not drawn again."""
        if self._is_terminal and (line := self._lines.pop(source, None)) and line is self._open:
            self._open = None

    def end_line(self, source: Hashable) -> None:
        if line := self._lines.get(source):
            self.write(source, line.fd, line.tag, b"\n")

    def finish(self) -> None:
        """Writes the lines that the ranks left unfinished."""
        lines, self._lines = self._lines, {}
        for line in sorted(lines.values(), key=lambda line: line is not self._open):
            self._show(line, len(line.text))

    def _show(self, line: _Line, end: int) -> None:
        lead = b""
        if self._open is not line:
            if self._open is not None:
                redrawn = any(other is self._open for other in self._lines.values())
                lead = b"\r\x1b[K" if self._is_terminal and redrawn else b"\n"
                self._open.shown = 0
            line.shown = 0
        text = bytes(line.text[line.shown : end])
        if line.tag:
            continues = line.shown and line.text[line.shown - 1] != ord("\r")
            text = b"".join(
                piece if piece == b"\r" or (continues and not index) else line.tag + piece
                for index, piece in enumerate(text.splitlines(keepends=True))
            )
        self._write_fully(line.fd, lead + text)
        line.shown, self._open = end, line

    def _write_fully(self, fd: int, data: bytes) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(fd, view) :]
            except BlockingIOError:
                select.select([], [fd], [])
            except OSError as error:  # a full disk must not end the job; `| head` should
                self.broken |= isinstance(error, BrokenPipeError)
                return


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
        self._screens = {stream: Screen(os.isatty(stream)) for stream in (1, 2)}
        if os.path.sameopenfile(1, 2):
            self._screens[2] = self._screens[1]
        self._width = 0
        self._files: dict[tuple[int, int], BinaryIO] = {}

    def prepare(self, folder: str | None, ranks: range, size: int) -> None:
        """Readies the output for an attempt in which it serves these of the job's `size` ranks."""
        self._hidden.clear()
        self._width = self._width or len(str(size - 1))
        if folder is not None:
            self._open_files(folder, [rank for rank in ranks if (rank, 1) not in self._files])

    @property
    def broken(self) -> bool:
        return any(screen.broken for screen in self._screens.values())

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
            self._screens[stream].write((rank, stream), stream, self._tag(rank, stream), shown)
        if file := self._files.get((rank, stream)):
            try:
                file.write(data)
            except OSError as error:
                del self._files[rank, stream]
                self.say(f"warning: cannot write {file.name}: {error.strerror}")

    def from_mpiexec(self, data: bytes) -> None:
        self._screens[2].write("mpiexec", 2, b"", data)

    def say(self, text: str) -> None:
        data = f"dpl-run: {text}\n".encode(errors="backslashreplace")
        self._screens[2].write("dpl-run", 2, b"", data)

    def show_prompts(self) -> None:
        for screen in self._screens.values():
            screen.show_prompts()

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

    def _hides(self, rank: int) -> bool:
        if self._shown is None or rank == self._debugged:
            return False
        return not any(rank in ranks for ranks in self._shown)

    def _tag(self, rank: int, stream: int) -> bytes:
        name = "stdout" if stream == 1 else "stderr"
        return self._template.format(rank=rank, stream=name, time=time.asctime()).encode()

    def _open_files(self, folder: str, ranks: Sequence[int]) -> None:
        try:
            for rank in ranks:
                ranks_folder = os.path.join(folder, f"rank.{rank:0{self._width}}")
                os.makedirs(ranks_folder, exist_ok=True)
                for stream, name in ((1, "stdout"), (2, "stderr")):
                    path = os.path.join(ranks_folder, name)
                    self._files[rank, stream] = open(path, "wb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise LaunchError(f"cannot write {error.filename}: {error.strerror}") from None
