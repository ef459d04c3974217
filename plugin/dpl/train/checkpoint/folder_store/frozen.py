"""Leaves out the frozen parameters that the script will build again, and recognizes them later."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpl.comm import tensors
from dpl.train import dtensors
from dpl.train.checkpoint import chunks
from dpl.train.checkpoint.nested import Keys
from dpl.train.checkpoint.state import OWN_ENTRY, EntryKind, StateEntry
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

    def __init__(self, entries: Sequence[StateEntry]) -> None:
        """Collective, if there are DTensors."""
        found = _frozen_in(entries)
        self._fingerprints = {place: fingerprint(found[place]) for place in sorted(found)}
        self._checksums = _checksums(found)

    def changed(self, entries: Sequence[StateEntry]) -> tuple[Keys, ...]:
        """Lists those that have changed on this rank."""
        now = _checksums(_frozen_in(entries)) if self._checksums else {}
        return tuple(place for place, then in self._checksums.items() if now.get(place) != then)

    def save_from_now_on(self, places: Iterable[Keys]) -> None:
        for place in places:
            self._checksums.pop(place, None)

    def leave_out(self, entries: Sequence[StateEntry]) -> list[StateEntry]:
        """Puts their fingerprints in their stead, in one entry for each set of holders."""
        records: dict[chunks.Ranks, list[tuple[Keys, int]]] = {}
        for place, _, holders, *_ in entries:
            if place in self._checksums:
                records.setdefault(holders, []).append((place, self._fingerprints[place]))
        return [entry for entry in entries if entry.place not in self._checksums] + [
            StateEntry(
                (OWN_ENTRY, "frozen", f"{holders[0]}+{len(holders)}"), tuple(listed), holders
            )
            for holders, listed in records.items()
        ]


def _frozen_in(entries: Sequence[StateEntry]) -> dict[Keys, Tensor]:
    return {
        place: value
        for place, value, _, kind, is_own, *_ in entries
        if kind is EntryKind.PARAMETER
        and isinstance(value, nn.Parameter)
        and not value.requires_grad
        if chunks.can_chunk(value) and not is_own
    }


def _checksums(found: Mapping[Keys, Tensor]) -> dict[Keys, int]:
    sums = checksums.of_each([dtensors.shard_of(each) for each in found.values()])
    return dict(zip(found, sums, strict=True))
