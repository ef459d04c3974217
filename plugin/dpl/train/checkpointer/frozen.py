"""Leaves out the frozen parameters that the script will build again, and recognizes them later."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dpl.comm import tensors
from dpl.train import dtensors
from dpl.train.checkpointer import chunks
from dpl.train.checkpointer.division import OWN_ENTRY, Holding, WrittenBy
from dpl.train.checkpointer.snapshot import Snapshot, own_keys
from dpl.train.checkpointer.trees import Place
from dpl.train.replicas import checksums

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_ELEMENTS_AT_ONCE = 1 << 22  # a sum in a wider type takes a copy


def fingerprint(tensor: Any) -> int:
    """Sums the bits, alike on any device and in any layout. Collective for a DTensor."""
    shard = dtensors.shard_of(tensor)
    words = tensors.flat(tensors.plain(shard)).view(_WORDS.get(shard.itemsize, torch.int32))
    total = torch.stack(
        [run.sum(dtype=torch.int64) for run in words.split(_ELEMENTS_AT_ONCE)]
    ).sum()
    if dtensors.is_dtensor(tensor):
        ((mesh, cut),) = dtensors.by_layout([tensor])
        total = dtensors.sum_over_shards(total, mesh, cut)
    return int(total)


class Frozen:
    """The parameters that were frozen at the start. One that changes is saved from then on.

    That keeps an average of the weights, which needs no gradient either.
    """

    def __init__(self, snapshot: Snapshot | None) -> None:
        """Collective, if there are DTensors. Without a snapshot, nothing is left out."""
        found = _frozen_in(snapshot) if snapshot else {}
        self._fingerprints = {place: fingerprint(each) for place, each in found.items()}
        self._checksums = _checksums(found)

    def changed(self, snapshot: Snapshot) -> list[Place]:
        """Lists those that have changed on this rank."""
        now = _checksums(_frozen_in(snapshot)) if self._checksums else {}
        return [place for place, then in self._checksums.items() if now.get(place) != then]

    def save_from_now_on(self, places: Iterable[Place]) -> None:
        for place in places:
            self._checksums.pop(place, None)

    def leave_out(self, entries: Collection[Holding]) -> list[Holding]:
        """Puts their fingerprints in their stead, in one leaf for each set of holders."""
        records: dict[tuple[int, ...], list[tuple[Place, int]]] = {}
        for place, _, holders, _ in entries:
            if place in self._checksums:
                records.setdefault(holders, []).append((place, self._fingerprints[place]))
        return [entry for entry in entries if entry.place not in self._checksums] + [
            Holding((OWN_ENTRY, "frozen", f"{h[0]}+{len(h)}"), tuple(listed), h, WrittenBy.FIRST)
            for h, listed in records.items()
        ]


def _frozen_in(snapshot: Snapshot) -> dict[Place, Tensor]:
    found: dict[Place, Tensor] = {}
    for name, model in sorted(snapshot.models.items()):
        own = own_keys(model, state := snapshot.states[name])
        for key, value in state.items():
            is_frozen = isinstance(value, nn.Parameter) and not value.requires_grad
            if is_frozen and chunks.can_chunk(value) and key not in own:
                found[name, key] = value
    return found


def _checksums(found: Mapping[Place, Tensor]) -> dict[Place, int]:
    sums = checksums.of_each([dtensors.shard_of(each) for each in found.values()])
    return dict(zip(found, sums, strict=True))
