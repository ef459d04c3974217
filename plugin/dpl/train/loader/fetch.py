"""Fetches and collates one rank's samples, in datasets that torch's own loader runs.

They may run in workers, so they pickle and use no engine.
"""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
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
from dpl.train.contents.kept_samples import KeptSamples
from dpl.train.contents.rows import Collate, rows_of, stacks_samples, trial_rows
from dpl.train.loader import fingerprint, streams
from dpl.train.loader.fingerprint import Fingerprint
from dpl.train.loader.shares import Cut, Share
from dpl.train.random_states import (
    derive_seed,
    private_randomness,
    seed_all,
    with_private_randomness,
)

Samples = Callable[[], Iterable[Any]]


class FetchRequest(NamedTuple):
    share: Share
    indices: list[Any]
    seed: int
    probes: list[Any] | None = None  # the samples from which to take a fingerprint
    whole: Sequence[Any] = ()  # the whole batch's indices


class Fetched(NamedTuple):
    share: Share
    batch: Any
    kept: int  # of the share's samples, by `collate_fn`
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
        self._stacks: bool | None = None  # see `stacks_samples`

    def __call__(self, share: Share, samples: list[Any], whole: Samples = tuple) -> Fetched:
        """`whole` reads the whole batch, in case `collate` leaves out all of these samples."""
        if self.ready:
            batch = self.collate(samples[0])
            rows = rows_of(batch)
            return Fetched(share, batch, 1 if rows is None else rows)
        if share.sizes is None:
            batch, kept = self._collated(share, samples, whole)
            return Fetched(share, batch, kept)
        originals, bounds = KeptSamples(share, samples), accumulate(share.sizes, initial=0)
        collated = [self._collated(share, samples[a:b], whole) for a, b in pairwise(bounds)]
        parts, weights = zip(*collated, strict=True)
        return Fetched(share, list(parts), sum(weights), part_weights=weights, samples=originals)

    def _collated(self, share: Share, samples: Any, whole: Samples) -> tuple[Any, int]:
        """Also returns how many of this rank's samples `collate` has kept."""
        if self.collate is default_collate or not isinstance(samples, list):
            is_whole = share.sizes is None
            return self.collate(samples), share.own if is_whole else min(share.own, len(samples))
        given = list(samples)  # which `collate` may empty
        try:
            batch = self.collate(samples)
        except Exception as error:
            if filler := self._filler(share, whole, instead_of=given):
                return self.collate(filler), 0
            if len(given) < share.total:
                error.add_note(f"collate_fn got {len(given)} of the batch's {share.total} samples.")
            raise
        rows, present = rows_of(batch), [sample for sample in given if sample is not None]
        if rows == 0 and (filler := self._filler(share, whole, instead_of=given)):
            return self.collate(filler), 0
        if not share.own or rows is None or rows >= len(present):
            return batch, min(share.own, len(present))
        if rows and self._stacks is None:
            with private_randomness(0):
                self._stacks = stacks_samples(self.collate, present)
        return batch, rows if self._stacks or batch is None else len(present)

    def _filler(self, share: Share, whole: Samples, instead_of: list[Any]) -> list[Any]:
        """Returns other samples of the batch, if `collate` leaves out all of `instead_of`.

        It does if they add no row to those of a sample that it keeps. Otherwise it has failed for
        another reason, or it keeps nothing of the whole batch, as in one process.
        """
        for sample in whole() if len(instead_of) < share.total else ():
            filler = [copy.deepcopy(sample) for _ in range(share.multiple_of)]
            if (rows := trial_rows(self.collate, filler)) == 0:
                continue
            can_tell = rows is not None or all(each is None for each in instead_of)
            adds_none = trial_rows(self.collate, instead_of + filler) == rows
            counts_samples = rows is None or trial_rows(self.collate, filler * 2) != rows
            return filler if can_tell and adds_none and counts_samples else []
        return []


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

        def whole() -> Iterator[Any]:
            return chain.from_iterable(self._read([index]) for index in request.whole)

        fetched = self._collator(request.share, samples, whole)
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

    keeps_state = False  # the stream has a `state_dict`, which goes with each batch
    start: streams.Position | None = None  # of the next epoch alone
    paces: PaceRing | None = None  # with balance=True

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
        fetched = self._collator(share, own, lambda: samples)._replace(slot=slot)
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
