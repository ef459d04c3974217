"""Translates between a process group's order of ranks and the engine's, which is always rising."""

from collections.abc import Sequence

import torch
from torch import Tensor


class RankOrder:
    """Where the two agree, as they do without `sort_ranks=False`, nothing is copied."""

    def __init__(self, ranks: Sequence[int]) -> None:
        """`ranks` are global, in the group's order."""
        self._group_ranks = sorted(range(len(ranks)), key=ranks.__getitem__)
        self._places = sorted(range(len(ranks)), key=self._group_ranks.__getitem__)
        self._agree = self._places == list(range(len(ranks)))

    def index(self, group_rank: int) -> int:
        """Returns the engine's number for a member."""
        if not 0 <= group_rank < len(self._places):
            raise ValueError(
                f"this group has no rank {group_rank}; its size is {len(self._places)}"
            )
        return self._places[group_rank]

    def group_rank(self, index: int) -> int:
        return self._group_ranks[index]

    def counts(self, counts: list[int]) -> list[int]:
        """Puts a number for each member into the engine's order."""
        return counts if self._agree else [counts[rank] for rank in self._group_ranks]

    def to_engine(self, values: Tensor, counts: list[int]) -> Tensor:
        """Sorts the members' parts of a flat tensor. `counts` are in the group's order."""
        return values if self._agree else _pick(values, counts, self._group_ranks)

    def from_engine(self, values: Tensor, counts: list[int]) -> Tensor:
        """Undoes `to_engine(..., counts)`."""
        return values if self._agree else _pick(values, self.counts(counts), self._places)


def _pick(values: Tensor, counts: list[int], order: list[int]) -> Tensor:
    parts = values.detach().split(counts)
    return torch.cat([parts[index] for index in order])
