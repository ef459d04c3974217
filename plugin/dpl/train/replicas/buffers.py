"""Copies a model's buffers from one rank at each step, and says when that loses something."""

import zlib
from itertools import zip_longest
from typing import Any, NamedTuple

from dpl.comm.backends.communicator import Communicator
from dpl.errors import MismatchError, disagreement
from dpl.train import layout_cache
from dpl.train.group import training_groups
from dpl.train.replicas import checksums, copying, local
from dpl.train.replicas.comparison import Gather, compare_replicas
from dpl.train.replicas.inventory import Buffer, Inventory, Named, is_plain, is_writable
from dpl.train.replicas.replica import Replica

_UNSYNCHRONIZED = (
    "dpl synchronizes a batch norm layer that is called as a module and uses F.batch_norm, but not "
    "TorchScript, a graph that was compiled before the optimizer was wrapped, or instance norm. To "
    'accept that, give DistributedOptimizer batch_norm="local".'
)


def to_copy(inventory: Inventory, shared: bool) -> Named:
    """Lists the buffers that wrapping copies. Those that a rank keeps are copied only at first."""
    return [
        (buffer.name, value)
        for buffer in inventory.buffers
        if (value := buffer.value) is not None and is_writable(value) and _is_copied(buffer, shared)
    ]


def _is_copied(buffer: Buffer, shared: bool) -> bool:
    if buffer.persistent:
        return shared or not local.has_local_buffers(buffer.module)
    return not any(group.models.has_wrapped(buffer.module) for group in training_groups())


class BufferSummary(NamedTuple):
    """What a rank announces of its buffers."""

    form: int = 0
    # A checksum of the buffers that must be equal, except those already reported under --no-strict.
    values: int | None = None
    needs_copy: bool = False  # even where all ranks announce the same


class SharedBuffers:
    """The buffers that step() copies."""

    def __init__(self, replica: Replica, shares_any: bool, syncs_batch_norm: bool) -> None:
        self._replica, self._revision, self._shares_any = replica, -1, shares_any
        self._syncs_batch_norm = syncs_batch_norm
        self._persistent: list[Buffer] = []
        self._reported: set[str] = set()
        self._slots: list[int] = []  # of the persistent buffers that can be copied
        self._watched_slots: list[int] = []  # of those that must not differ between the ranks
        self._usual_slots: list[int] = []  # of those that an ordinary step copies
        self._found: list[Any] = []  # the persistent buffers' values at this step

    def summarize(self, thoroughly: bool) -> BufferSummary:
        """Finds this step's buffers. Only with `thoroughly` does it wait for a GPU."""
        if self._shares_any and self._revision != self._replica.revision:
            self._revision = self._replica.revision
            self._persistent = [each for each in self._replica.inventory.buffers if each.persistent]
            self._slots, self._found = [], []
            self._choose_watched()
        if not self._persistent:
            return BufferSummary()
        self._found = [buffer.value for buffer in self._persistent]
        slots, form = _writable(self._found)
        if slots is not self._slots:
            self._slots = slots
            self._choose_watched()
        watched = layout_cache.pick(self._found, self._watched_slots)
        summarize = checksums.of_all if thoroughly else checksums.of_sample
        return BufferSummary(form, summarize(watched), bool(self._usual_slots))

    def _choose_watched(self) -> None:
        """Leaves out the statistics that `batch_norm="local"` has declared to differ."""
        self._watched_slots = [
            slot
            for slot in self._slots
            if (buffer := self._persistent[slot]).name not in self._reported
            and (self._syncs_batch_norm or not buffer.is_norm_statistic)
        ]
        # Synchronized batch norm keeps its statistics equal by itself.
        equal = {slot for slot in self._watched_slots if self._persistent[slot].is_norm_statistic}
        self._usual_slots = [slot for slot in self._slots if slot not in equal]

    def _named(self, slots: list[int]) -> Named:
        return [(self._persistent[slot].name, self._found[slot]) for slot in slots]

    def forms_differ(self, gather: Gather) -> MismatchError:
        """Collective: builds the error for ranks whose summaries differ in form."""
        listed = gather([copying.describe(*each) for each in self._named(self._slots)])
        rows = zip_longest(*listed.values(), fillvalue="no further buffer")
        first = next(row for row in rows if len(set(row)) > 1)
        return disagreement(
            "step() copies the buffers from one rank, but they differ in form, first in",
            dict(zip(listed, first, strict=True)),
            "If it is a cache, register it with persistent=False. If it is each rank's own, "
            "declare that with dpl.local(model, names=[...]).",
        )

    def find_losses(self, gather: Gather, has_data: bool) -> str | None:
        """Collective: returns an objection if buffers differ between the ranks that have data."""
        drift = compare_replicas(gather, self._named(self._watched_slots) if has_data else None)
        if drift is None:
            return None
        self._reported.update(names := drift.names)
        self._choose_watched()
        others = f" (as do {len(names) - 1} more, such as {names[1]})" if names[1:] else ""
        found = (
            f"buffer {names[0]} differs between the ranks{others}. step() copies it from one, so "
            "what the others' samples put into it is lost."
        )
        if any(each.is_norm_statistic for each in self._persistent if each.name == names[0]):
            return f"{found} {_UNSYNCHRONIZED}"
        return (
            f"{found} If each rank should keep its own, call "
            f"dpl.local(model, names=[{names[0]!r}]). To match one process, update it from all "
            "ranks' values, with dpl.allreduce or dpl.allgather, or draw it in dpl.shared_rng()."
        )

    def broadcast(self, comm: Communicator, root: int, is_ordinary: bool = False) -> None:
        if slots := self._usual_slots if is_ordinary else self._slots:
            copying.broadcast_fused(comm, layout_cache.pick(self._found, slots), root)


@layout_cache.by_layout
def _writable(buffers: list[Any]) -> tuple[list[int], int]:
    """Returns the slots of those that can be copied, and a hash of their forms."""
    slots = [
        slot
        for slot, each in enumerate(buffers)
        if each is not None and is_plain(each) and is_writable(each)
    ]
    return slots, zlib.crc32(repr([copying.describe("", buffers[s]) for s in slots]).encode())
