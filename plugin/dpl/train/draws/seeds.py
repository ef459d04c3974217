"""Chooses the seed of a loader that was given none.

It follows from the script's seed, the dataset's length, and how many such loaders came before. It
cannot be a draw from the script's generator: in a world of one dropout draws from that too, so the
order would depend on the number of ranks.
"""

import json
from collections.abc import Hashable
from typing import Any

from dpl.train.random_states import derive_seed


class LoaderCount:
    """Numbers the loaders as they are first read."""

    def __init__(self, saved: str = "[[], []]") -> None:
        self._latest, self._by_draw = map(dict[int, int], json.loads(saved))

    def saved(self) -> str:
        """One string, since each value in a checkpoint costs time for every rank."""
        return json.dumps([list(self._latest.items()), list(self._by_draw.items())])

    def next_seed(self, scripts_seed: int, length: int | None, drawn: int | None) -> int:
        """`drawn` is what the loader has just drawn from the generator, if anything.

        torch does not tell of a call of manual_seed with the seed that it has already. A draw that
        comes a second time shows such a call, and the count then goes back to where it was.
        """
        key = derive_seed(scripts_seed, str(length))
        number = self._latest.get(key, -1) + 1
        if drawn is not None:
            number = self._by_draw.get(key ^ drawn, number)
            remember(self._by_draw, key ^ drawn, number)
        remember(self._latest, key, number)
        return derive_seed(key, number)


def remember(table: dict[Any, Any], key: Hashable, value: Any, most: int = 64) -> None:
    """Adds an entry to a table that keeps only its `most` newest."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
