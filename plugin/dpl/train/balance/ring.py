"""Passes paces on to the workers of an iterable dataset, which split its batches themselves.

Each worker reads a ring of slots in turn. When a batch arrives, the training process refills the
slot that it was split by. A ring is longer than a worker can read ahead, so the slot has been
refilled by its next use, and all ranks' workers change their pace at the same batch.
"""

import torch

from dpl.train.balance.pace import Pace

Slot = tuple[int, int]  # a worker, and a place in its ring


class PaceRing:
    def __init__(self, ranks: int, workers: int, prefetch_factor: int | None) -> None:
        # Once other workers have run out, one may hold all of torch's requests.
        self._length, self._ranks = workers * (prefetch_factor or 0) + 1, ranks
        shape = max(workers, 1), self._length, 2 * ranks + 1
        self._slots = torch.zeros(shape, dtype=torch.float64, device="cpu")
        if workers:
            self._slots.share_memory_()

    def write(self, pace: Pace | None, slot: Slot | tuple[()] = ()) -> None:
        """By default it fills all slots."""
        self._slots.numpy()[slot] = [*pace.speeds, *pace.most, pace.pass_cost or 0] if pace else 0

    def read(self, worker: int, batch: int) -> tuple[Slot, Pace | None]:
        """`batch` counts that worker's batches in this epoch."""
        slot = worker, batch % self._length
        *values, pass_cost = self._slots[slot].tolist()
        pace = Pace(tuple(values[: self._ranks]), tuple(values[self._ranks :]), pass_cost or None)
        return slot, pace if values[0] else None
