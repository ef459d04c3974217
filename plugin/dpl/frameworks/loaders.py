"""Reads from a script's own torch DataLoader what a dpl loader needs to take its place."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any, cast

from torch.utils import data

import dpl

_OPTIONS = (
    "collate_fn",
    "generator",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


def options_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _OPTIONS}


def is_stream(loader: data.DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def drops_last(loader: data.DataLoader[Any]) -> bool:
    return bool(getattr(loader.batch_sampler, "drop_last", False))


def is_split_by_sampler(loader: data.DataLoader[Any]) -> bool:
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    return any(isinstance(s, data.DistributedSampler) and s.num_replicas > 1 for s in samplers)


def refuse_undividable(loader: object, remedy: str) -> None:
    """Raises unless the loader is torch's own, as far as its batches go."""
    kind = type(loader)
    if not isinstance(loader, data.DataLoader):
        cause = "it is no torch DataLoader"
    elif kind.__iter__ is not data.DataLoader.__iter__:  # type: ignore[attr-defined]
        cause = "it has an __iter__ of its own"
    elif loader.batch_sampler is None:
        cause = "it has batch_size=None"
    elif is_split_by_sampler(loader):
        cause = "its DistributedSampler has divided the data already"
    else:
        return
    raise dpl.DplError(
        f"dpl cannot divide the batches of this {kind.__name__}, since {cause}. {remedy}"
    )


class JoinedBatches:
    """A batch sampler that joins each `count` batches of another into one.

    At the end it drops the batches that do not fill a multiple of `multiple_of`.
    """

    def __init__(self, sampler: Iterable[list[Any]], count: int, multiple_of: int) -> None:
        self.sampler = sampler  # under this name a dpl loader finds it, to tell it the epoch
        self._count, self._multiple_of = count, multiple_of

    def __iter__(self) -> Iterator[list[Any]]:
        batches = (each for each in self.sampler)  # some samplers begin anew at every iter()
        while kept := self._usable(len(group := list(islice(batches, self._count)))):
            yield list(chain.from_iterable(group[:kept]))

    def __len__(self) -> int:
        return -(-self._usable(len(cast(Sized, self.sampler))) // self._count)

    def _usable(self, batches: int) -> int:
        return batches - batches % self._multiple_of
