"""Passes a job's output to `sys.stdout` and `sys.stderr`, and keeps what dpl-run itself says.

The job cannot simply inherit the descriptors: in a notebook, those do not lead to the cell.
"""

import codecs
import contextlib
import errno
import os
import selectors
import sys
from collections import deque
from typing import TextIO

_SPEAKER = "dpl-run: "
_ERASE_LINE = "\x1b[K"
_MOST_MESSAGES = 8
_LONGEST_LINE = 1 << 16
_PATIENCE = 0.2  # some consoles interrupt Python without a signal, which would not end a wait


class Transcript:
    """Picks dpl-run's messages out of the output. Their further lines are indented or empty."""

    def __init__(self) -> None:
        self._messages: deque[list[str]] = deque(maxlen=_MOST_MESSAGES)
        self._current: list[str] | None = None
        self._unfinished = ""

    def add(self, text: str) -> None:
        *lines, rest = (self._unfinished + text).split("\n")
        self._unfinished = rest[:_LONGEST_LINE]  # a progress bar's line never ends
        for line in lines:
            line = line.rpartition(_ERASE_LINE)[2]  # on a terminal, after a progress bar
            if line.startswith(_SPEAKER):
                self._current = [line.removeprefix(_SPEAKER)]
                self._messages.append(self._current)
            elif self._current is not None and not line[:1].strip():
                self._current.append(line)
            else:
                self._current = None

    @property
    def report(self) -> str:
        """The last messages, without repeats, notes and warnings."""
        messages = dict.fromkeys("\n".join(lines).rstrip() for lines in self._messages)
        return "\n".join(text for text in messages if not text.startswith(("note:", "warning:")))


class Relay:
    """`stdout` and `stderr` are the descriptors for the job to write to."""

    def __init__(self) -> None:
        self.transcript = Transcript()
        self._selector = selectors.DefaultSelector()
        self._job_ends: list[int] = []
        self.stderr = self._open(sys.stderr, self.transcript)
        # dpl-run keeps the lines of the two apart only if it sees that they share a terminal.
        shared = _is_terminal(sys.stdout) and _is_terminal(sys.stderr)
        self.stdout = self.stderr if shared else self._open(sys.stdout, None)

    def forward(self) -> None:
        """Returns once the job has closed its output. It may be called again after an interrupt."""
        self._close_job_ends()
        while self._selector.get_map():
            for key, _ in self._selector.select(_PATIENCE):
                stream, decoder, transcript = key.data
                data = _read(key.fd)
                text = decoder.decode(data, final=not data)
                if not data:
                    os.close(self._selector.unregister(key.fd).fd)
                if transcript is not None:
                    transcript.add(text)
                if text and stream is not None:
                    _write(stream, text)

    def close(self) -> None:
        self._close_job_ends()
        for key in self._selector.get_map().values():
            os.close(key.fd)
        self._selector.close()

    def _open(self, stream: TextIO | None, transcript: Transcript | None) -> int:
        ours, theirs = _terminal_like(stream) if stream and _is_terminal(stream) else os.pipe()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._selector.register(ours, selectors.EVENT_READ, (stream, decoder, transcript))
        self._job_ends.append(theirs)
        return theirs

    def _close_job_ends(self) -> None:
        while self._job_ends:
            os.close(self._job_ends.pop())


def _is_terminal(stream: TextIO | None) -> bool:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return stream is not None and os.isatty(stream.fileno()) and stream.isatty()
    return False


def _terminal_like(stream: TextIO) -> tuple[int, int]:
    """Opens a pseudo-terminal of the stream's size, so that progress bars and prompts work."""
    import termios  # a world of one also runs on systems without these
    import tty

    ours, theirs = os.openpty()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, termios.tcgetwinsize(stream.fileno()))
    return ours, theirs


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 16)
    except OSError as error:
        if error.errno != errno.EIO:  # which is how a pseudo-terminal ends
            raise
        return b""


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
    except UnicodeEncodeError as error:
        stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
    stream.flush()
