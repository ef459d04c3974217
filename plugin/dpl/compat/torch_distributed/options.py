"""Reads what follows the tensors in a call of a process group's method."""

from datetime import timedelta
from typing import Any

from dpl.compat.torch_distributed.reduce_ops import ReduceOp


class Options:
    """torch's functions give one object. Its shorthands give a root, an op and a timeout."""

    root = 0
    blocks = False
    seconds: float | None = None
    _op: Any = None

    def __init__(
        self,
        *given: Any,
        opts: Any = None,
        op: Any = None,
        root: int | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        for value in (*given, opts, op, root, timeout):
            if value is None:
                continue
            if isinstance(value, int):
                self.root = value
            elif isinstance(value, timedelta):
                self.seconds = seconds_of(value)
            elif (limit := getattr(value, "timeout", None)) is None:
                self._op = value
            else:
                self.root, self._op = (
                    getattr(value, "rootRank", 0),
                    getattr(value, "reduceOp", None),
                )
                self.blocks, self.seconds = not getattr(value, "asyncOp", True), seconds_of(limit)

    @property
    def op(self) -> ReduceOp:
        return ReduceOp("SUM") if self._op is None else ReduceOp.of(self._op)


def seconds_of(timeout: timedelta | None) -> float | None:
    """torch marks a timeout that is not set by 0 or by a negative time."""
    seconds = 0.0 if timeout is None else timeout.total_seconds()
    return seconds if seconds > 0 else None
