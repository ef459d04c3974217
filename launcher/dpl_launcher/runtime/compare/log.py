"""Defines what each run of `dpl-run --compare` is told, and the log that its ranks write.

A log is a series of entries. Each is a line of JSON, which may be followed by raw bytes.
"""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

LogEntry = dict[str, Any]
# What is compared at each step, with causes before their effects.
QUANTITIES = "gradients", "norms", "options", "buffers", "updates"


class RunOrders(NamedTuple):
    steps: int
    ranks: int  # of the job that is being checked
    logs: list[str]  # a path for each rank
    follows: str | None = None  # the log from which each step takes its weights
    rounds_otherwise: bool = False  # to measure how far rounding alone moves the results


def append(path: str, kind: str, data: bytes | memoryview = b"", **fields: Any) -> None:
    try:
        with open(path, "ab") as log:
            log.write(json.dumps({"kind": kind, "bytes": len(data), **fields}).encode() + b"\n")
            log.write(data)
    except OSError as error:
        error.add_note("dpl-run --compare keeps a copy of the weights for each step in TMPDIR.")
        raise


def entries(path: str) -> Iterator[LogEntry]:
    """Leaves out a last line that was cut short when its rank was ended."""
    with open(path, "rb") as log:
        while (line := log.readline()).endswith(b"\n"):
            entry = json.loads(line) | {"offset": log.tell()}
            log.seek(entry["bytes"], os.SEEK_CUR)
            yield entry


def data_of(path: str, entry: LogEntry) -> bytearray:
    data = bytearray(entry["bytes"])
    with open(path, "rb") as log:
        log.seek(entry["offset"])
        log.readinto(data)
    return data
