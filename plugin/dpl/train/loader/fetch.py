"""Fetches and collates one rank's samples, in datasets that torch's own loader runs.

They may run in workers, so they pickle and use no engine.
"""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from dpl import comparing
from dpl.train.balance.ring import PaceRing, Slot
from dpl.train.loader import contents, fingerprint, streams
from dpl.train.loader.fingerprint import Fingerprint
from dpl.train.loader.kept_samples import KeptSamples
from dpl.train.loader.shares import Cut, Share
from dpl.train.random_states import (
    derive_seed,
    private_randomness,
    seed_all,
    with_private_randomness,
)

Collate = Callable[[list[Any]], Any]


class FetchRequest(NamedTuple):
    share: Share
    indices: list[Any]
    proportions: int
    seed: int
    probes: list[Any] | None = None  # the samples from which to take a fingerprint


class Fetched(NamedTuple):
    share: Share
    batch: Any
    kept: int  # of the share's samples, by `collate_fn`
    proportions: int | None  # see `Cut.proportions`; None if they are unknown
    fingerprint: Fingerprint | None = None
    part_weights: tuple[float, ...] = ()  # where `batch` is a list of microbatches
    stream: tuple[int, dict[str, Any]] | None = None  # the worker, and its entry in streams.py
    position: streams.Position | None = None  # of all workers, after this batch
    samples: KeptSamples | None = None  # of microbatches, which may have to be cut again
    slot: Slot | None = None  # whose pace has split this batch of a stream


class FetchRequests:
    """A sampler whose content is replaced for each epoch, so that workers can persist."""

    current: Iterator[FetchRequest]

    def __iter__(self) -> Iterator[FetchRequest]:
        return self.current


class Collator:
    def __init__(self, collate: Collate, ready: bool) -> None:
        if comparing.recorder and collate is not default_collate:
            collate = partial(comparing.recorder.on_share, collate)
        self.collate = collate
        self.ready = ready  # each item of the dataset is a batch already
        self._stacks: bool | None = None  # see `contents.stacks_samples`

    def __call__(self, share: Share, samples: list[Any], proportions: int) -> Fetched:
        if self.ready:
            batch = self.collate(samples[0])
            rows = contents.rows_of(batch)
            return Fetched(share, batch, 1 if rows is None else rows, proportions)
        if share.sizes is None:
            batch, missing = self._collated(samples, count=bool(share.own))
            return Fetched(share, batch, max(share.own - missing, 0), proportions)
        parts, kept, originals = [], [], KeptSamples(share, samples)
        for begin, end in pairwise(accumulate(share.sizes, initial=0)):
            part, missing = self._collated(samples[begin:end], count=bool(share.own))
            parts.append(part)
            kept.append(max(end - begin - missing, 0) if share.own else 0)
        return Fetched(
            share, parts, sum(kept), proportions, part_weights=tuple(kept), samples=originals
        )

    def _collated(self, samples: Any, count: bool = True) -> tuple[Any, int]:
        """Also returns how many samples `collate` has left out."""
        if self.collate is default_collate or not count or not isinstance(samples, list):
            return self.collate(samples), 0
        given, present = len(samples), [sample for sample in samples if sample is not None]
        batch = self.collate(samples)
        rows = 0 if batch is None else contents.rows_of(batch)
        if rows is None or rows >= len(present):
            return batch, given - len(present)
        if rows and self._stacks is None:
            trial = (contents.stacks_samples(self.collate, each) for each in [present])
            self._stacks = next(with_private_randomness(trial, 0))
        return batch, given - (rows if self._stacks or batch is None else len(present))


class Shares:
    """What persistent workers must be told anew for each epoch, through shared memory."""

    def __init__(self, dataset: Any, collator: Collator, persistent: bool, cut: Cut) -> None:
        self.dataset, self._collator, self._cut = dataset, collator, cut
        self._message = torch.zeros(3, dtype=torch.int64, device="cpu")
        self._calls_heard = 0
        if persistent:
            self._message.share_memory_()

    def begin(self, seed: int, calls: int, epoch: int) -> None:
        """The script has made that many `calls` of set_epoch, the last with `epoch`."""
        self._message.copy_(torch.tensor([seed, calls, epoch], device="cpu"))
        self._calls_heard = calls  # by this dataset, and so by the copies of new workers

    def _listen(self) -> int:
        """Returns the epoch's seed."""
        seed, calls, epoch = self._message.tolist()
        if calls != self._calls_heard:
            self._calls_heard = calls
            pass_on_epoch([self.dataset], epoch)
        return int(seed)


class IndexedShares(Shares, Dataset[Fetched]):
    def __getitem__(self, request: FetchRequest) -> Fetched:
        if get_worker_info() is not None:
            self._listen()
            seed_all(request.seed)  # for each batch, so that a resumed epoch augments alike
        elif self._needs_own_draws():
            with private_randomness(request.seed):
                return self._fetch(request)
        return self._fetch(request)

    def _needs_own_draws(self) -> bool:
        """A prefetcher's thread must leave the generators alone, since the script is using them."""
        is_main = threading.current_thread() is threading.main_thread()
        may_draw = self._collator.collate is not default_collate or _may_draw(self.dataset)
        return self._cut.size > 1 and is_main and may_draw

    def _fetch(self, request: FetchRequest) -> Fetched:
        samples = self._read(request.indices) if request.indices else []
        fetched = self._collator(request.share, samples, request.proportions)
        if request.probes is None:
            return fetched
        # Here, since a dataset may open its files in the process that first reads it.
        found = fingerprint.take(self.dataset, request.probes, self._read)
        return fetched._replace(fingerprint=found)

    def _read(self, indices: list[Any]) -> Any:
        if comparing.recorder:
            return comparing.recorder.read(self._read_samples, indices)
        return self._read_samples(indices)

    def _read_samples(self, indices: list[Any]) -> Any:
        if not self._collator.ready and (fetch_many := getattr(self.dataset, "__getitems__", None)):
            return fetch_many(indices)
        return [self.dataset[index] for index in indices]


class StreamedShares(Shares, IterableDataset[Fetched | None]):
    """Every rank reads its whole stream, under the same seeds, and collates its own share."""

    def __init__(self, dataset: Any, collator: Collator, persistent: bool, cut: Cut) -> None:
        super().__init__(dataset, collator, persistent, cut)
        self.keeps_state = False  # the stream has a `state_dict`, which goes with each batch
        self.start: streams.Position | None = None  # of the next epoch alone
        self.paces: PaceRing | None = None  # with balance=True

    def __iter__(self) -> Iterator[Fetched | None]:
        info = get_worker_info()
        worker = info.id if info else 0
        seed = derive_seed(self._listen(), worker)
        start, self.start = self.start, None
        entry = start["workers"][worker] if start else {}
        if start and worker < start["next"]:
            yield None  # passes its turn, since torch always asks worker 0 first
        with streams.resumed(self.dataset, entry) as rest:
            draws = with_private_randomness(self._cut.draws(rest), seed)
            collated = (self._collated(samples, worker, n) for n, samples in enumerate(draws))
            yield from with_private_randomness(collated, derive_seed(seed, self._cut.rank))

    def _collated(self, samples: list[Any], worker: int, number: int) -> Fetched:
        slot, pace = self.paces.read(worker, number) if self.paces else (None, None)
        cut = self._cut._replace(pace=pace)
        share, own = cut.share(samples, indices=False)
        fetched = self._collator(share, own, cut.proportions(samples))._replace(slot=slot)
        if not self.keeps_state:
            return fetched
        ended = len(samples) < self._cut.draw
        return fetched._replace(stream=(worker, streams.entry_of(self.dataset, ended)))


def _may_draw(dataset: Any) -> bool:
    if type(dataset) in (Subset, ConcatDataset):
        return any(map(_may_draw, fingerprint.wrapped_by(dataset)))
    return type(dataset) not in (TensorDataset, torch.Tensor, list, tuple, range)


def pass_on_epoch(receivers: list[Any], epoch: int) -> None:
    """Calls `set_epoch` of samplers and datasets, or else of those that they wrap."""
    for each in {id(each): each for each in receivers}.values():
        if callable(set_epoch := getattr(each, "set_epoch", None)):
            set_epoch(epoch)
        elif (sampler := getattr(each, "sampler", None)) is not None:
            pass_on_epoch([sampler], epoch)
        else:
            pass_on_epoch(fingerprint.wrapped_by(each), epoch)


def start_worker(users_function: Callable[[int], None] | None, worker_id: int) -> None:
    worker: Any = get_worker_info()
    # Scripts reach their dataset through this frozen record, to give each worker its part.
    object.__setattr__(worker, "dataset", worker.dataset.dataset)
    if users_function is not None:
        users_function(worker_id)


def unchanged(item: Any) -> Any:
    return item
