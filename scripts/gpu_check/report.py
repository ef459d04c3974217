"""The table on the screen, and the file that a user can send us."""

import os
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

_SHOWN_VARIABLES = ("DPL_", "NCCL_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_LONGEST_LOG = 400_000


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    MEASURED = "measured"  # figures that are not judged
    UNFINISHED = "unfinished"  # the time ended a part that may be left out, and nothing had failed


class Row(NamedTuple):
    title: str
    verdict: Verdict
    seconds: float
    detail: str

    def __str__(self) -> str:
        head = f"{self.title:<32}{self.verdict:<10}{self.seconds:>5.0f} s  "
        return head + self.detail.replace("\n", "\n" + " " * len(head))


class Report:
    """Written again at each change, so that a run that is killed still leaves one."""

    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, list[Row]()
        self.facts = {n: v for n, v in os.environ.items() if n.startswith(_SHOWN_VARIABLES)}
        self._notes: list[str] = []
        self._logs: list[str] = []
        self._write()

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._write()

    def note(self, text: str) -> None:
        self._notes.append(text)
        self._write()

    def log(self, title: str, text: str) -> None:
        if len(text) > _LONGEST_LOG:
            half = _LONGEST_LOG // 2
            text = (
                f"{text[:half]}\n[{len(text) - _LONGEST_LOG} characters left out]\n{text[-half:]}"
            )
        self._logs.append(f"===== {title} =====\n{text}")
        self._write()

    def summary(self) -> str:
        return "\n".join([*map(str, self.rows), *self._notes])

    def _write(self) -> None:
        facts = "\n".join(f"{name}: {value}" for name, value in self.facts.items())
        self.path.write_text("\n\n".join(["dpl's gpu-check", self.summary(), facts, *self._logs]))
