"""Writes the ranks' output so that lines of different ranks never mix."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

_LONGEST_HELD_LINE = 4 << 20
_LONGEST_REDRAWN_LINE = 1024
_PROMPT_DELAY = 0.1


@dataclass
class _Line:
    """The unfinished line of one stream of one rank."""

    source: Hashable
    tag: bytes
    text: bytearray
    since: float
    shown: int = 0  # how much of it is on the screen
    is_cut: bool = False  # its beginning is on the screen only


class Screen:
    """One terminal, pipe or file.

    An unfinished line is held back, unless it is a progress bar (it has a carriage return) or a
    prompt on a terminal, or very long. If another rank then writes, a terminal erases a short line
    and draws it again later. Any other goes on in a new line, so that nothing is repeated.
    """

    def __init__(self, is_terminal: bool, emit: Callable[[bytes], None]) -> None:
        self._emit = emit
        self._is_terminal = is_terminal
        self._lines: dict[Hashable, _Line] = {}
        self._open: _Line | None = None

    def write(self, source: Hashable, tag: bytes, data: bytes) -> None:
        line = self._lines.get(source) or _Line(source, tag, bytearray(), time.monotonic())
        line.tag = tag
        line.text += data
        if b"\n" in data:
            end = line.text.rindex(b"\n") + 1
            self._show(line, end)
            del line.text[:end]
            line.shown, line.is_cut, line.since, self._open = 0, False, time.monotonic(), None
        # A lone return at the end may be the first half of a Windows line ending.
        if line.shown or b"\r" in line.text[-len(data) - 1 : -1]:
            self._show(line, len(line.text))
            del line.text[: max(0, line.text.rfind(b"\r", 0, -1))]
            line.shown = len(line.text)
        if len(line.text) > _LONGEST_HELD_LINE:
            self._show(line, len(line.text))
            del line.text[:-1]
            line.shown, line.is_cut = 1, True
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
            self.write(source, line.tag, b"\n")

    def finish(self) -> None:
        """Writes the lines that the ranks left unfinished."""
        lines, self._lines = self._lines, {}
        for line in sorted(lines.values(), key=lambda line: line is not self._open):
            self._show(line, len(line.text))

    def _show(self, line: _Line, end: int) -> None:
        lead = b""
        if self._open is not line:
            if self._open is not None:
                lead = self._set_aside(self._open)
            line.shown = 0
        text = bytes(line.text[line.shown : end])
        if line.tag:
            continues = line.shown and line.text[line.shown - 1] != ord("\r")
            text = b"".join(
                piece if piece == b"\r" or (continues and not index) else line.tag + piece
                for index, piece in enumerate(text.splitlines(keepends=True))
            )
        self._emit(lead + text)
        line.shown, self._open = end, line

    def _set_aside(self, line: _Line) -> bytes:
        """Returns what makes room for another line."""
        is_kept, shown = self._lines.get(line.source) is line, line.shown
        line.shown = 0
        if is_kept and self._is_terminal and shown <= _LONGEST_REDRAWN_LINE and not line.is_cut:
            return b"\r\x1b[K"
        del line.text[:shown]
        if is_kept and not line.text:
            del self._lines[line.source]
        return b"\n"
