"""Gives each rank its share of every batch, and sets its weight, on top of torch's DataLoader."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import index
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch import Tensor
from torch.utils import data

from dpl import comparing
from dpl.comm import builders, world
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import Header
from dpl.comm.no_compile import no_compile
from dpl.comm.world import USER, Group, scheduler_of
from dpl.errors import DplError
from dpl.train.balance.balancer import Balancer, Work
from dpl.train.draws.switch import switch
from dpl.train.group import Weight, training_group
from dpl.train.loader import epochs, fetch, gathering, own_parts, streams
from dpl.train.loader.fetch import Fetched
from dpl.train.loader.iteration import Batch, Reader
from dpl.train.loader.position import LoaderPlace, PositionKeeper
from dpl.train.loader.shares import Cut, Share, padded_sizes
from dpl.train.loader.tracker import BatchTracker, RunOut, tracker_for
from dpl.train.random_states import derive_seed
from dpl.train.results.gather import Gather
from dpl.train.seams import StateHooks
from dpl.train.weighting import weights
from dpl_launcher.runtime.accounting.ledger import ledger

T_co = TypeVar("T_co", covariant=True)
_Place = LoaderPlace  # as pickled loaders name it


class DataLoader(data.DataLoader[T_co]):
    """A torch `DataLoader` that yields this rank's share of each batch, and sets its weight.

    Not collective, except with `split=False`. Each iteration is a new epoch, whose order depends on
    the seed and the epoch, never on the world size. A rank whose share is empty gets filler: the
    batch's first sample, at weight 0. The weight is that of the batch being trained on, even where
    the script has fetched others since. Inside the loop, each rank has random draws of its own.

    Args:
        dataset: The whole dataset, the same on all ranks; map-style or iterable.
        batch_size: The samples in a whole batch, over all ranks. `None`, for a dataset of ready
            batches, needs `split=False`.
        scaling: `"strong"` or `"weak"`. With `"weak"`, `batch_size` is per rank, and each list of a
            `batch_sampler` is one rank's share.
        shuffle: Whether each epoch has a random order of its own.
        seed: Decides that order. By default it follows the first rank's `torch.manual_seed`, or the
            seed of a `generator`, and differs from loader to loader.
        auto_weight: Whether each batch sets this rank's weight to its number of samples. `False`
            leaves the weights to `dpl.set_weight`.
        weight_fn: Takes a collated share, and returns the number of terms that the loss is a mean
            over, such as its tokens or the sum of its class weights. That is then the weight.
        balance: Whether the shares follow each rank's measured speed, rather than be even. The
            batches stay the same, and runs then repeat up to rounding, not bit for bit.
        multiple_of: Each share is a multiple of this many samples, as mixup needs pairs. If the
            batch is no such multiple, one share has the remainder.
        split: `False` says that the dataset, or the sampler's choice from it, is this rank's own
            part already. `batch_size` is then per rank, and all ranks must iterate together. One
            that runs out gets a copy of an earlier batch as filler, until all have. One that has
            no batch at all gets another rank's, by cloudpickle.
        trust_stream_state: With `split=False`, resumes a stream by its own `load_state_dict`,
            rather than by reading it again up to the position. Its state must then hold all of its
            position, any shuffle buffer included.
        group: The ranks that share each batch: give the optimizer's. By default, all.
        sampler: Gives the whole job's order of indices, so a `DistributedSampler` needs
            `split=False`.
        batch_sampler: Gives the whole job's batches, as lists of indices.
        **options: Other keywords of torch's `DataLoader`, such as `num_workers` and `collate_fn`.
            `drop_last` drops a short whole batch, and `in_order=False` is refused.

    Example:
        loader = dpl.DataLoader(range(5), batch_size=5)
        for share in loader:
            assert share.tolist() == ([0, 1, 2] if dpl.rank() == 0 else [3, 4])
    """

    # For loaders that were pickled without these.
    _weight_fn: Callable[[Any], float | Tensor] | None = None
    _split = True
    _balance, _multiple_of = False, 1
    _balancer: Balancer | None = None
    _trusts_stream_state = False
    _epoch_calls = 0, 0  # how often set_epoch was called, and its last argument

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        *,
        scaling: str = "strong",
        shuffle: bool | None = False,
        seed: int | None = None,
        auto_weight: bool = True,
        weight_fn: Callable[[Any], float | Tensor] | None = None,
        balance: bool = False,
        multiple_of: int = 1,
        split: bool = True,
        trust_stream_state: bool = False,
        group: Group | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        **options: Any,
    ) -> None:
        if scaling not in ("strong", "weak"):
            raise ValueError(f"scaling must be 'strong' or 'weak', not {scaling!r}")
        if batch_size is None and split:
            raise ValueError(
                "dpl.DataLoader needs a batch_size, since it cannot split ready batches. If they "
                "are this rank's own, give split=False"
            )
        if weight_fn is not None and not callable(weight_fn):
            raise TypeError(f"weight_fn must be a function, not a {type(weight_fn).__name__}")
        if weight_fn is not None and not auto_weight:
            raise ValueError("weight_fn sets the weights, so it cannot go with auto_weight=False")
        if not options.get("in_order", True):
            raise ValueError("in_order=False would give the ranks shares of different batches")
        if index(multiple_of) < 1:
            raise ValueError(f"multiple_of must be 1 or more, not {multiple_of}")
        if balance not in (True, False):
            raise TypeError(f"balance must be True or False, not {balance!r}")
        has_fixed_shares = not split or (scaling == "weak" and batch_sampler is not None)
        if has_fixed_shares and (balance or multiple_of > 1):
            raise ValueError(
                "balance and multiple_of need a loader that chooses the shares. With split=False, "
                'or a batch_sampler under scaling="weak", the script has chosen them'
            )
        if balance and group is not None and scheduler_of(group).size < scheduler_of(None).size:
            raise ValueError(
                "balance=True needs the whole job as its group. Each group would find a split of "
                "its own, while pipeline stages and tensor-parallel ranks need the same samples"
            )
        super().__init__(dataset, batch_size, shuffle, sampler, batch_sampler, **options)
        self._users_sampler = sampler if batch_sampler is None else batch_sampler
        for each in epochs.samplers_in(self._users_sampler):
            if split and isinstance(each, data.DistributedSampler) and each.num_replicas > 1:
                raise ValueError(
                    "dpl.DataLoader splits each batch itself, so with a DistributedSampler most "
                    "samples would be lost; give shuffle=True in its place, or split=False"
                )
        self._weak, self._shuffle, self._auto_weight = scaling == "weak", shuffle, auto_weight
        self._weight_fn, self._split = weight_fn, split
        self._balance, self._multiple_of = bool(balance), index(multiple_of)
        self._reader = Reader(split, weight_fn is not None)
        self._trusts_stream_state = trust_stream_state
        if trust_stream_state and not self._keeps_own_state:
            raise ValueError(
                "trust_stream_state=True needs split=False, and an iterable dataset with a "
                "state_dict and a load_state_dict"
            )
        self._group, self._seed = group, None if seed is None else index(seed)
        if self.generator is not None and self._seed is not None:
            self._seed = derive_seed(self._seed, self.generator.initial_seed())
        # A loader keeps the present count of loaders. The count that dpl.load restores includes
        # this loader already.
        self._count, self._made_at = switch.loader_count, os.path.basename(call_site())
        self._position = PositionKeeper(self._reader, LoaderPlace(0, next_epoch=1), is_chosen=True)
        self._last: tuple[Share, str] | None = None
        self._idle: tuple[Cut, data.DataLoader[Any]] | None = None  # holds persistent workers

    if not TYPE_CHECKING:  # or a checker would accept any misspelt name

        def __getattr__(self, name):
            if name == "_is_accelerate_prepared":  # the first thing that Accelerate asks a loader
                raise DplError(
                    "accelerator.prepare() would build another loader, in which batch_size is per "
                    "rank. Give Accelerate a torch DataLoader, or leave this one out of prepare()."
                )
            return object.__getattribute__(self, name)  # which raises the usual error

    def __getstate__(self) -> dict[str, Any]:
        now, position = self._position.now, self._position
        state = vars(self) | dict.fromkeys(["_reader", "_position", "_count", "_balancer"])
        state |= {"_place": now, "_unused_epoch": now.next_epoch}  # as earlier releases have it
        state |= {"_resumes": position.is_chosen, "_begun": position.begun}
        return state | {"_is_local": self._reader.is_local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _count=switch.loader_count)
        self._reader = Reader(self._split, self._weight_fn is not None)
        place = state["_place"]._replace(next_epoch=state["_unused_epoch"])
        self._position = PositionKeeper(
            self._reader, place, state["_resumes"], state.get("_begun", -1)
        )
        self._reader.is_local = state.get("_is_local", False)

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0.

        Not collective.

        Returns:
            The epoch under way or broken off; once one has run to its end, the next.

        Example:
            for epoch in range(loader.epoch, 3):  # after dpl.load, goes on in the saved epoch
                for x, y in loader:
                    train_step(x, y)
        """
        return self._position.now.epoch

    @property
    def samples(self) -> int:
        """The size of this rank's share of the batch last yielded.

        Not collective. Before the first batch it raises `DplError`.

        Returns:
            The number of samples, or 0 if this rank got filler.

        Example:
            loader = dpl.DataLoader(range(3), batch_size=2)
            sizes = [loader.samples for _ in loader]
            assert sizes == ([1, 1] if dpl.rank() == 0 else [1, 0])
        """
        return self._last_batch()[0].own

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next iteration, and tells the sampler and the dataset.

        Not collective, but all ranks must be in the same epoch when they train. A position just
        loaded for that epoch is kept. A sampler or dataset is told if it has a `set_epoch`, in
        persistent workers too.

        Args:
            epoch: The epoch's number.

        Example:
            loader.set_epoch(7)
            assert loader.epoch == 7
        """
        epoch = index(epoch)  # one of NumPy's would give other seeds
        if not (self._position.is_chosen and self._position.read.epoch == epoch):
            self._position.choose(LoaderPlace(epoch, next_epoch=epoch + 1))
        self._epoch_calls = self._epoch_calls[0] + 1, epoch
        fetch.pass_on_epoch([self._users_sampler, self.dataset], epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns the loader's position, which is after the batch last yielded.

        Not collective. Where the script reads ahead, or the newest batch still waits for its pass,
        it is after the batch last used. The state is the same on all ranks, and loads under any
        world size, except with `split=False`.

        Returns:
            A dict of four integers: `seed`, `epoch`, `position` and `next_epoch`. With
            `split=False` it also has `ranks`, and in mid-epoch `streams` if the stream has a
            `state_dict` of its own. `begun` is a later epoch that a prefetcher has started, and
            `ahead` says that a batch waits for its pass.

        Example:
            loader = dpl.DataLoader(range(10), batch_size=4)
            next(iter(loader))
            assert loader.state_dict()["position"] == 4
        """
        state = self._position.state(scheduler_of(None).rank)
        layout = {} if self._split else {"ranks": scheduler_of(self._group).size}
        return {"seed": self._chosen_seed()} | state | layout

    @property
    def _dpl_state_hooks(self) -> StateHooks:
        return StateHooks(gather=self._gather_state if self._keeps_own_state else None)

    def _gather_state(self) -> dict[str, Any]:
        state, header = self.state_dict(), Header(USER, "save streams")
        held = builders.gather_values(scheduler_of(None), header, state.get("streams", {}))
        everyones = {rank: position for each in held for rank, position in each.items()}
        return state | {"streams": everyones} if everyones else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a position, so that the next iteration yields the rest of its epoch.

        Not collective, but all ranks must load the same state.

        Args:
            state: What `state_dict()` returned.

        Example:
            loader, resumed = (dpl.DataLoader(range(12), batch_size=4) for _ in range(2))
            next(iter(loader))
            resumed.load_state_dict(loader.state_dict())
            assert len(list(resumed)) == 2
        """
        place = LoaderPlace(index(state["epoch"]), index(state["position"]))
        ranks = None if self._split else scheduler_of(self._group).size
        if place.position and state.get("ranks") != ranks:
            saved = f"split=False on {state['ranks']} ranks" if "ranks" in state else "split=True"
            raise DplError(
                f"this position in mid-epoch was saved with {saved}, and means other samples in "
                "any other layout; resume with that one, or from the end of an epoch"
            )
        # A rank that finds no state of its own can only read past the samples.
        if (own := state.get("streams", {}).get(scheduler_of(None).rank)) and self._keeps_own_state:
            streams.check_workers(own, self.num_workers)
            place = place._replace(stream=own)
        self._seed, next_epoch = index(state["seed"]), index(state["next_epoch"])
        self._position.choose(place._replace(next_epoch=next_epoch), index(state.get("begun", -1)))
        self._reader.is_trained_on |= "ahead" in state

    @no_compile
    def gather(
        self,
        tensor: Any,
        *,
        grad: bool | None = None,
        pad: float | None = None,
        dim: int | None = None,
    ) -> Any:
        """Joins all ranks' results for this loader's batch in use.

        Collective over the loader's group, and with `grad=True` so is the backward pass through it.

        Args:
            tensor: This rank's results: a tensor, array, `PackedSequence` or list, usually with an
                entry for each of its samples; or a dict, tuple or dataclass of those. A list
                travels by cloudpickle.
            grad: Whether gradients flow back to each rank's rows, as in `dpl.allgather`.
            pad: Lets the ranks' rows differ in size. They are filled up at the end with this value.
            dim: Where the samples are, such as 1 for time-first output. By default it is 0, and
                a result whose samples seem to lie elsewhere is an error.

        Returns:
            The same kind of value, with all ranks' entries in the batch's order, and without those
            of filler.

        Example:
            loader = dpl.DataLoader(range(3), batch_size=2)
            assert [loader.gather(x * 10).tolist() for x in loader] == [[0, 10], [20]]
        """
        weights.refuse_in_inner_loop("gather()", "Collect the results in a list, and gather that.")
        gather = Gather("gather", self._group, grad, pad, dim=dim)
        return gathering.of_batch_in_use(gather, tensor, self._reader, *self._last_batch())

    def __len__(self) -> int:
        return self._cut().count(len(self._source))

    @no_compile
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        tracker = tracker_for(self._group)
        start, cut, drawn = self._position.begin(), self._cut(), None
        # Another thread's draw would come at no fixed time, and a resumed epoch has made its own.
        is_new = not start.position and start.epoch > self._position.begun
        if is_new and tracker.is_user():
            drawn = switch.begin_epoch(self.generator, cut.size > 1)
            self._position.begun = start.epoch
        self._chosen_seed(drawn)
        began = tracker.fetches
        batches = self._iterate(start, cut, call_site(), began)
        self._position.follow(batches, tracker, began)
        return batches

    def _chosen_seed(self, drawn: int | None = None) -> int:
        """Chooses it at first use. All ranks take the first one's, however they are seeded."""
        if self._seed is None:
            scripts = self.generator.initial_seed() if self.generator else switch.scripts_seed
            length = _length_of(self.dataset) if self._split else None
            own = self._count.next_seed(scripts, length, drawn)
            ranks, topic = scheduler_of(self._group).ranks, (self._made_at, length)
            self._seed = world.engine().offers.of_first_rank(ranks, topic, own)
        return self._seed

    @no_compile
    def _iterate(self, start: LoaderPlace, cut: Cut, site: str, began: int) -> Iterator[Any]:
        idle, self._idle = self._idle, None
        # A stream's state reaches only workers that are new.
        is_reused = idle and idle[0] == cut and not start.stream
        inner = idle[1] if idle and is_reused else epochs.inner_loader(self, cut)
        tracker = tracker_for(self._group)
        iteration = tracker.begin(self._reader, start, site, self._auto_weight)
        self._reader.resume_after = iteration
        # The length of a stream, or of a rank's own part, need not be exact.
        length = _length_of(self._source) if cut.split and not self._streams else None
        place = start
        is_finalizing = sys.is_finalizing  # at exit, Python may have emptied this module
        try:
            for item, weight in self._weighed(inner, start, cut):
                share = item.share
                name = f"the batch at position {place.position} (checksum {share.checksum:08x})"
                self._last = share._replace(own=0) if weight.filler else share, name
                self._reader.fingerprint = item.fingerprint or self._reader.fingerprint
                position, stream = place.position + share.drawn, item.position or place.stream
                place = LoaderPlace(start.epoch, position, stream, self._position.next_epoch)
                is_last = length is not None and cut.count(length - position) < 1
                batch = Batch(iteration, item, weight._replace(batch=name), place, is_last)
                tracker.deliver(batch)
                ledger.count_batch(share.own, share.total, *share.tokens, self._balance)
                self._position.advance(place)
                yield self._present(item, batch)
            iteration.exhausted = True
            self._position.finish()
            if iteration.is_over:
                tracker.last_run_out = RunOut(began, tracker.fetches, iteration.yielded)
        finally:
            if not is_finalizing():
                tracker.end(iteration)
                # Where the script reads ahead, its loop is not over yet. The next epoch does this.
                is_over = iteration.used is iteration.latest and not iteration.background
                if self.generator is not None and cut.size > 1 and is_over:
                    switch.pass_on_progress()
            if self.persistent_workers:
                self._idle = cut, inner

    def _declare_local(self) -> None:
        """Called by dpl.local."""
        self._reader.is_local = True

    def _present(self, item: Fetched, batch: Batch) -> Any:
        return item.batch

    def _weighed(
        self, inner: data.DataLoader[Any], start: LoaderPlace, cut: Cut
    ) -> Iterator[tuple[Fetched, Weight]]:
        balancer = self._balancer_for_job()
        items = self._shares(inner, start, cut)
        if comparing.recorder:
            items = comparing.recorder.batches(items)
        if balancer is not None:
            items = balancer.timing(items, tracker_for(self._group).is_user)
        if not self._split:
            yield from own_parts.in_step(items, self._weigh, self._group, cut.draw)
            return
        for item in items:
            share, own = item.share, self._weigh(item)
            total: float = own if cut.size == 1 else share.total
            if cut.size > 1 and self._weight_fn is not None:
                item, total = item._replace(share=share._replace(proportions=None)), math.nan
            elif cut.size > 1 and own != share.own:  # which the others learn as the pass ends
                total = math.nan
            yield item, Weight(own, total, filler=not item.kept)

    def _balancer_for_job(self) -> Balancer | None:
        """After another init() the ranks may be others, so their speeds are measured afresh."""
        owner = training_group(self._group)
        if self._balance and not (self._balancer and self._balancer.scheduler is owner.scheduler):
            work = partial(_work_in_use, tracker_for(self._group), self._reader)
            self._balancer = Balancer(owner, f"{self._made_at} {_length_of(self.dataset)}", work)
        return self._balancer

    def _weigh(self, item: Fetched) -> float:
        if self._weight_fn is None or not item.kept:
            return item.kept
        return float(weights.checked(self._weight_fn(item.batch)))

    def _shares(
        self, inner: data.DataLoader[Any], start: LoaderPlace, cut: Cut
    ) -> Iterator[Fetched]:
        seed = derive_seed(self._chosen_seed(), start.epoch)
        cast(fetch.Shares, inner.dataset).begin(seed, *self._epoch_calls)
        pace_at = partial(self._balancer.pace_at, start.epoch) if self._balancer else None
        epoch = epochs.Epoch(inner, cut, seed, start.position, pace_at)
        if self._streams:
            return epoch.streamed(self._keeps_own_state, start.stream, self._trusts_stream_state)
        takes_fingerprint = cut.split and cut.size > 1 and self._reader.fingerprint is None
        return epoch.indexed(self._users_sampler, bool(self._shuffle), takes_fingerprint)

    def _cut(self) -> Cut:
        scheduler = scheduler_of(self._group)
        ranks = comparing.ranks_represented(scheduler.size) if self._weak and self._split else 1
        # As in torch, a script may change the size in the batch sampler that the loader has made.
        draw = ranks * (1 if self.batch_size is None else cast(Any, self.batch_sampler).batch_size)
        batched = self.batch_size is None and self.batch_sampler is not None
        cut = Cut(scheduler.rank, scheduler.size, draw, self.drop_last, batched, self._split)
        return cut._replace(multiple_of=self._multiple_of)

    @property
    def _source(self) -> Any:
        """What an epoch takes its items from."""
        return self.dataset if self._users_sampler is None else self._users_sampler

    @property
    def _streams(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    @property
    def _keeps_own_state(self) -> bool:
        return self._streams and not self._split and streams.is_stateful(self.dataset)

    def _last_batch(self) -> tuple[Share, str]:
        if self._last is None:
            raise DplError("this loader has not yielded a batch yet")
        return self._last


def _length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # as from a batch sampler over an endless sampler
        return None


def _work_in_use(tracker: BatchTracker, reader: Reader) -> Work:
    if (batch := tracker.weight.in_use) is None or batch.iteration.owner is not reader:
        return Work()
    share = batch.share
    return Work(share.cost, max(padded_sizes(share.sizes or (share.own,), share.lengths)))
