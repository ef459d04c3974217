"""Runs torch's own DataLoader over one epoch of a rank's shares, from a position in that epoch."""

from collections.abc import Callable, Iterator, Sized
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch.utils import data

from dpl.errors import DplError
from dpl.train.balance.pace import Pace
from dpl.train.balance.ring import PaceRing
from dpl.train.loader import fetch, fingerprint, streams
from dpl.train.loader.fetch import Fetched
from dpl.train.loader.shares import Cut, shuffled
from dpl.train.random_states import derive_seed, with_private_randomness

_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def inner_loader(outer: data.DataLoader[Any], cut: Cut) -> data.DataLoader[Any]:
    """Makes a loader of `Fetched` shares, with the dataset and the workers of the script's."""
    options = {name: getattr(outer, name) for name in _WORKER_OPTIONS}
    collator = fetch.Collator(outer.collate_fn, ready=outer.batch_sampler is None)
    shares: data.Dataset[Any]
    if isinstance(outer.dataset, data.IterableDataset):
        shares = fetch.StreamedShares(outer.dataset, collator, outer.persistent_workers, cut)
    else:
        shares = fetch.IndexedShares(outer.dataset, collator, outer.persistent_workers, cut)
        options["sampler"] = fetch.FetchRequests()
    start = partial(fetch.start_worker, outer.worker_init_fn)
    return data.DataLoader(
        shares, None, collate_fn=fetch.unchanged, worker_init_fn=start, **options
    )


def samplers_in(sampler: Any) -> tuple[Any, Any]:
    """Returns the script's sampler, and the one inside it if that is a batch sampler."""
    return sampler, getattr(sampler, "sampler", None)


class Epoch(NamedTuple):
    inner: data.DataLoader[Any]
    cut: Cut
    seed: int
    position: int  # the items that were drawn before
    pace_at: Callable[[int], Pace | None] | None = None  # with balance=True; takes a rising number

    def indexed(self, sampler: Any, shuffle: bool, takes_fingerprint: bool) -> Iterator[Fetched]:
        """Reads a map-style dataset, in the order of the script's sampler if there is one."""
        self._seed_workers(derive_seed(self.seed, self.cut.rank))
        requests = self._requests(sampler, shuffle, takes_fingerprint)
        cast(fetch.FetchRequests, self.inner.sampler).current = requests
        return iter(self.inner)

    def streamed(
        self, keeps_state: bool, saved: streams.Position | None, trusts_state: bool
    ) -> Iterator[Fetched]:
        """Reads an iterable dataset. `saved` is its own state at the position, if there is one."""
        self._seed_workers(self.seed)
        shares = cast(fetch.StreamedShares, self.inner.dataset)
        start = saved if trusts_state else None
        shares.keeps_state, shares.start = keeps_state, start
        if self.pace_at is not None:
            workers, ahead = self.inner.num_workers, self.inner.prefetch_factor
            shares.paces = shares.paces or PaceRing(self.cut.size, workers, ahead)
            shares.paces.write(self.pace_at(0))
        items = self._with_positions(start or streams.beginning(self.inner.num_workers))
        if start is None:
            last = self._read_past(items)
            if saved is not None and self.position:
                streams.check_same(last.position if last else None, saved)
        return items

    def _seed_workers(self, seed: int) -> None:
        # With a generator of its own, torch's loader draws nothing from the script's.
        self.inner.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)

    def _requests(self, sampler: Any, shuffle: bool, probing: bool) -> Iterator[fetch.FetchRequest]:
        cut, seed, position = self.cut, self.seed, self.position
        if sampler is not None:
            found = (getattr(each, "generator", None) for each in samplers_in(sampler))
            generators = list({each for each in found if isinstance(each, torch.Generator)})
            draws = with_private_randomness(cut.draws(sampler, position), seed, generators)
        else:
            order_seed = seed if cut.split else derive_seed(seed, "order", cut.rank)
            order = shuffled(self._length(), order_seed) if shuffle else range(self._length())
            draws = cut.draws(order, position)
        for drawn in draws:
            if self.pace_at is not None:
                cut = cut._replace(pace=self.pace_at(position))
            probes = self._probes(sampler, drawn) if probing else None
            own_seed = derive_seed(seed, position, cut.rank)
            share, own = cut.share(drawn)
            whole = list(chain.from_iterable(drawn)) if cut.batched else drawn
            yield fetch.FetchRequest(share, own, own_seed, probes, whole)
            position, probing = position + len(drawn), False

    def _length(self) -> int:
        return len(cast(Sized, cast(fetch.Shares, self.inner.dataset).dataset))

    def _probes(self, sampler: Any, drawn: list[Any]) -> list[Any]:
        if sampler is None:
            return fingerprint.spread_over(self._length())
        # Only a sampler knows which keys the dataset takes.
        return list(drawn[0] if self.cut.batched else drawn)[: fingerprint.PROBES]

    def _with_positions(self, position: streams.Position) -> Iterator[Fetched]:
        paces = cast(fetch.StreamedShares, self.inner.dataset).paces
        for number, item in enumerate(self.inner, 1):
            if item is not None and paces and self.pace_at:
                paces.write(self.pace_at(number), item.slot)
            if item is not None and item.stream is not None:
                position = streams.after(position, *item.stream)
                yield item._replace(position=position)
            elif item is not None:
                yield item

    def _read_past(self, items: Iterator[Fetched]) -> Fetched | None:
        """Reads a stream up to the position, and returns the last share before that."""
        cut, left, last = self.cut, self.position, None
        while left > 0 and (item := next(items, None)):
            left, last = left - (item.share.drawn if cut.split else cut.draw), item
        if left < 0 or (left and cut.split):  # a rank's own part may have run out by then
            raise DplError(
                f"no batch of this iterable dataset ends after {self.position} samples, where the "
                "saved epoch stopped; resume with the same data, whole batch size and number of "
                "workers"
            )
        return last
