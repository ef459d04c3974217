"""Picks out what must be seen of the standard error of a rank that --show-ranks hides."""

import re
from collections import deque

# A DplWarning, or one of the other warnings and log records, which begin with "dpl: ".
_OWN_WARNING = re.compile(rb"DplWarning: |(?:^|[ :])dpl: ")
_LAST_LINES = 20
_LONGEST_LINE = 4096


class HiddenErrors:
    def __init__(self) -> None:
        self._lines: deque[bytes] = deque(maxlen=_LAST_LINES)
        self._unfinished = b""
        self._in_warning = False

    def sift(self, data: bytes) -> bytes:
        """Returns dpl's own warnings, with their indented lines, and keeps the last other lines."""
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest[-_LONGEST_LINE:]
        warnings = []
        for line in lines:
            line = line.rstrip(b"\r").rpartition(b"\r")[2]  # without the bars that it overwrote
            continues = self._in_warning and line.startswith(b" ")
            self._in_warning = continues or bool(_OWN_WARNING.search(line))
            if self._in_warning:
                warnings.append(line + b"\n")
            else:
                self._lines.append(line[:_LONGEST_LINE])
        return b"".join(warnings)

    def last_lines(self) -> str:
        lines = [*self._lines, self._unfinished.rpartition(b"\r")[2]]
        return b"\n".join(lines).decode(errors="replace").strip("\n")
