"""Gives each moment of a rank to one account, and counts its steps and samples.

    script     |- next(loader) -|-- backward -----|== collective ==================|-- update --|
    any thread                       |- transfer -|-----|           |-- transfer --|
    account     loading          compute           comm.  waiting    communication   update

A transfer begins once all ranks have announced the operation, so it holds no wait for a late one.

The ledger is always on, so an entry only reads the host's clock and adds to a number. Under dpl-run
those numbers lie in memory that the rank's agent shares. The agent can thus read them when the rank
hangs, is stopped or has died.
"""

import mmap
import os
import sys
from time import monotonic, process_time
from typing import Any, NamedTuple

# Arguments of `Ledger.enter`. One integer counts those under way, with its own bits for each kind.
UPDATE, LOADING, TRANSFER, COLLECTIVE = (1 << bits for bits in (0, 5, 10, 22))
_ANY_LOADING, _ANY_TRANSFER = TRANSFER - LOADING, COLLECTIVE - TRANSFER

RECENT_SECONDS = 5.0  # the recent period is between one and two times as long
_SECONDS_BETWEEN_USAGES = 1.0
_OVERDUE = 3  # times as long as a recent step


class Totals(NamedTuple):
    """What a rank has done in some period. The first five are the accounts, in seconds."""

    compute: float = 0
    loading: float = 0
    # Compute that each rank repeats: clipping and the optimizer's update. To keep the ledger cheap,
    # it is told apart only under --summary and --timeline.
    update: float = 0
    communication: float = 0
    waiting: float = 0
    steps: float = 0
    samples: float = 0  # this rank's part of the loaders' batches
    batch_samples: float = 0  # of all ranks
    tokens: float = 0  # in this rank's microbatches
    padded_tokens: float = 0

    @property
    def seconds(self) -> float:
        return self.compute + self.loading + self.update + self.communication + self.waiting

    def fraction(self, seconds: float) -> float:
        return seconds / self.seconds if seconds else 0.0

    def since(self, earlier: "Totals") -> "Totals":
        # The rank may have been writing while these were read.
        return Totals(*(max(0, now - then) for now, then in zip(self, earlier, strict=True)))


class Reading(NamedTuple):
    """A ledger's content at one moment."""

    steps: int
    whole: Totals  # from the end of the first step to that of the last; else all the time
    recent: Totals  # the last few seconds of whole steps; if a step is overdue, the time since
    account: str  # the present one
    seconds_in_account: float
    cpu: float = 0.0  # in cores
    peak_memory: int = 0
    gpu_memory: int = 0
    oversubscribed: bool = False  # its host has more ranks than cores
    balanced: bool = False  # some loader has balance=True

    @classmethod
    def from_json(cls, values: list[Any]) -> "Reading":
        reading = cls(*values)
        return reading._replace(whole=Totals(*reading.whole), recent=Totals(*reading.recent))


# The ledger's cells. First come the running totals, and four copies of them from the ends of steps:
# the first step, the starts of the last two periods of RECENT_SECONDS, and the last step.
_WIDTH = len(Totals._fields)
_COMPUTE, _LOADING, _UPDATE, _COMMUNICATION, _WAITING, _STEPS = range(6)
_SAMPLES, _BATCH_SAMPLES, _TOKENS, _PADDED_TOKENS = range(6, _WIDTH)
_RUNNING, _FIRST, _OLDER, _NEWER, _LAST = (slice(n * _WIDTH, (n + 1) * _WIDTH) for n in range(5))
_ACCOUNT, _SINCE, _CPU, _PEAK_MEMORY, _GPU_MEMORY, _OVERSUBSCRIBED, _BALANCED, _CELLS = range(
    _LAST.stop, _LAST.stop + 8
)
SIZE = 8 * _CELLS  # in bytes
_AS_FLOAT = tuple(map(float, range(_STEPS)))  # an integer takes three times as long to store


class Ledger:
    def __init__(self) -> None:
        self._cells = memoryview(bytearray(SIZE)).cast("d")
        self._under_way, self._account = 0, _COMPUTE
        self._began = self._cpu_before = self._period_ends = self._usage_due = 0.0

    def share(self, descriptor: int) -> None:
        """Moves the cells into a file of SIZE bytes, which the agent reads."""
        self._cells = memoryview(mmap.mmap(descriptor, SIZE)).cast("d")

    def stop_sharing(self) -> None:
        self._cells = memoryview(bytearray(self._cells)).cast("d")

    def open(self, oversubscribed: bool) -> None:
        """Starts all totals from zero. Until then, `read` finds nothing."""
        cells = self._cells
        cells[:] = memoryview(bytes(SIZE)).cast("d")
        self._began = cells[_SINCE] = monotonic()
        self._cpu_before, cells[_OVERSUBSCRIBED] = process_time(), oversubscribed
        self.note_usage()

    def enter(self, change: int) -> None:
        """Notes that something begins, as with `COLLECTIVE`, or ends, as with `-COLLECTIVE`.

        Any thread may call it. It needs no lock, since Python switches threads only at calls.
        """
        now, cells = monotonic(), self._cells
        cells[self._account] += now - cells[_SINCE]
        cells[_SINCE] = now
        self._under_way = under_way = self._under_way + change
        if under_way >= COLLECTIVE:
            account = _COMMUNICATION if under_way & _ANY_TRANSFER else _WAITING
        elif under_way & _ANY_LOADING:
            account = _LOADING
        else:
            account = _UPDATE if under_way % LOADING else _COMPUTE
        self._account = account
        cells[_ACCOUNT] = _AS_FLOAT[account]

    def count_batch(
        self,
        samples: int,
        batch_samples: int,
        tokens: int = 0,
        padded_tokens: int = 0,
        balanced: bool = False,
    ) -> None:
        cells = self._cells
        cells[_SAMPLES] += samples
        cells[_BATCH_SAMPLES] += batch_samples
        if padded_tokens:
            cells[_TOKENS] += tokens
            cells[_PADDED_TOKENS] += padded_tokens
        if balanced:
            cells[_BALANCED] = 1

    def count_step(self) -> bool:
        """Notes that a step has ended. Says whether `note_usage` is due."""
        self.enter(0)
        cells = self._cells
        cells[_STEPS] += 1
        cells[_LAST] = cells[_RUNNING]
        now, is_first = cells[_SINCE], cells[_STEPS] == 1
        if is_first:
            cells[_FIRST] = cells[_NEWER] = cells[_RUNNING]
        if is_first or now >= self._period_ends:
            cells[_OLDER], cells[_NEWER] = cells[_NEWER], cells[_RUNNING]
            self._period_ends = now + RECENT_SECONDS
        return is_first or now >= self._usage_due

    def note_usage(self, gpu_memory: int | None = None) -> None:
        """Notes the processor time and the memory that this process has used."""
        if not self._began:
            return
        cells, now = self._cells, monotonic()
        cells[_CPU] = (process_time() - self._cpu_before) / max(now - self._began, 1e-3)
        cells[_PEAK_MEMORY] = _peak_memory()
        if gpu_memory is not None:
            cells[_GPU_MEMORY] = gpu_memory
            self._usage_due = now + _SECONDS_BETWEEN_USAGES

    def read(self) -> Reading | None:
        return read(self._cells.tobytes(), monotonic())


def _peak_memory() -> int:
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10


def read(content: bytes, now: float) -> Reading | None:
    """Interprets a ledger's bytes, as of the time `now`. Returns None if it was never opened."""
    cells: list[float] = list(memoryview(content).cast("d"))
    if not cells[_PEAK_MEMORY]:
        return None
    account, in_account = int(cells[_ACCOUNT]), max(0, now - cells[_SINCE])
    cells[account] += in_account
    running, first, older, last = (Totals(*cells[n]) for n in (_RUNNING, _FIRST, _OLDER, _LAST))
    recent, present = last.since(older), running.since(last)
    if not recent.steps or present.seconds > max(
        RECENT_SECONDS, _OVERDUE * recent.seconds / recent.steps
    ):
        recent = present
    return Reading(
        steps=int(running.steps),
        whole=last.since(first) if running.steps > 1 else running._replace(steps=0),
        recent=recent,
        account=Totals._fields[account],
        seconds_in_account=in_account,
        cpu=cells[_CPU],
        peak_memory=int(cells[_PEAK_MEMORY]),
        gpu_memory=int(cells[_GPU_MEMORY]),
        oversubscribed=bool(cells[_OVERSUBSCRIBED]),
        balanced=bool(cells[_BALANCED]),
    )


ledger = Ledger()  # of this process

# A loader's worker must not write to its rank's ledger.
os.register_at_fork(after_in_child=ledger.stop_sharing)
