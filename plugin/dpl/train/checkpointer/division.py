"""Decides what this rank writes. Each rank works that out alone, from who takes part."""

import enum
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dpl.train.checkpointer import chunks
from dpl.train.checkpointer.trees import Place
from dpl.train.dtensors import shard_of
from dpl.train.sharding.plan import assign_owners

OWN_ENTRY = "dpl"
Ranks = tuple[int, ...]


class WrittenBy(enum.Enum):
    FIRST = enum.auto()  # of its holders, since the others' copies may differ
    ANY = enum.auto()  # of its holders: a tensor that is checked to be equal on them
    EACH = enum.auto()  # rank, in a place of its own; and by the first holder in the usual one


class Holding(NamedTuple):
    place: Place
    value: Any
    holders: Ranks
    written_by: WrittenBy


class Item(NamedTuple):
    places: list[Place]
    value: Any  # `Chunked`, or a plain leaf


class Portion(NamedTuple):
    items: list[Item]
    digests: dict[str, int]  # of what each set of replicas has divided, for the commit to compare


def own_place(rank: int) -> Place:
    return OWN_ENTRY, "ranks", str(rank)


def replicated(entries: Iterable[Holding]) -> dict[Ranks, list[list[Holding]]]:
    """Groups what any holder may write by its holders, and then by tensor, in a fixed order."""
    groups: dict[Ranks, dict[int, list[Holding]]] = defaultdict(lambda: defaultdict(list))
    shared = (entry for entry in entries if entry.written_by is WrittenBy.ANY)
    for entry in sorted(shared, key=lambda entry: repr(entry.place)):
        groups[entry.holders][id(entry.value)].append(entry)
    return {holders: list(by_tensor.values()) for holders, by_tensor in groups.items()}


def name_of(holders: Ranks) -> str:
    return f"{holders[:2]} of {len(holders)}"


def portion_of(entries: Sequence[Holding], rank: int, writers: Collection[int]) -> Portion:
    own: list[tuple[Place, Any]] = []
    present = set(writers)
    for place, value, holders, written_by in entries:
        if written_by is WrittenBy.EACH:
            own.append(((*own_place(rank), *place), value))
        is_first = next((each for each in holders if each in present), None) == rank
        if is_first and written_by is not WrittenBy.ANY:
            own.append((place, value))
    digests = {}
    for holders, tensors in replicated(entries).items():
        here = [each for each in holders if each in present]
        sizes = [shard_of(names[0].value).nbytes for names in tensors]
        for names, owner in zip(tensors, assign_owners(sizes, [0] * len(here)), strict=True):
            own += [(each.place, each.value) for each in names if here[owner] == rank]
        outline = [[each.place for each in names] for names in tensors], sizes
        digests[name_of(holders)] = zlib.crc32(repr(outline).encode())
    return Portion(_items(own), digests)


def _items(own: Iterable[tuple[Place, Any]]) -> list[Item]:
    """A tensor with several places is written once."""
    items: dict[Any, Item] = {}
    for place, value in own:
        same = id(value) if isinstance(value, Tensor) else place
        if same not in items:
            items[same] = Item([], chunks.of(value) if chunks.can_chunk(value) else value)
        items[same].places.append(place)
    return list(items.values())
