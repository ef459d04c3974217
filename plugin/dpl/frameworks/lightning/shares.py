"""Reads a script's own loader through a dpl loader, in the order that one process would have."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils import data

import dpl
from dpl.frameworks import loaders

_REMEDY = (
    "Give Lightning an ordinary DataLoader of the whole dataset. If each rank has its own part of "
    "the data, give the Trainer use_distributed_sampler=False."
)


class _Order:
    """Begins a script's sampler at a chosen moment, since torch's draw their whole order then."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._items: Iterator[Any] = iter(())

    def begin(self) -> None:
        items = (each for each in self._sampler)  # some samplers begin anew at every iter()
        self._items = chain(list(islice(items, 1)), items)

    def __iter__(self) -> Iterator[Any]:
        return self._items

    def __len__(self) -> int:
        return len(self._sampler)


class LoaderShares:
    """Stands in for the script's loader, whose attributes it shows."""

    @staticmethod
    def can_follow(loader: Any) -> bool:
        return isinstance(loader, dpl.DataLoader) or type(loader) is data.DataLoader

    def __init__(
        self,
        source: Any,
        trainer: Any,
        trains: bool,
        divides: bool,
        on_begin: Callable[["LoaderShares"], Any],
    ) -> None:
        self._source, self._trainer, self._on_begin = source, trainer, on_begin
        self.trains = trains
        self._order: _Order | None = None
        self._items_in_batch = 1  # as the dpl loader counts its position
        if isinstance(source, dpl.MicrobatchLoader):
            raise dpl.DplError("Lightning cannot run a MicrobatchLoader's loop. " + _REMEDY)
        self.loader = source if isinstance(source, dpl.DataLoader) else self._like(source, divides)
        if not trains:  # its results may be combined where dpl does not see it, as by torchmetrics
            dpl.local(self.loader)
        # Where the ranks have their own parts, all go on until the longest has ended.
        lengths = dpl.allgather_object(sized_len(self.loader))
        self._longest: int | None = None if len(set(lengths)) == 1 else max(lengths)
        self.waiting: deque[int] = deque()  # this rank's samples, in each batch not yet begun
        self.samples_read = 0  # in this epoch
        self._first_states: list[Tensor] = []  # of the generators, as the order was drawn
        self._batches: Generator[Any, None, None] | None = None

    def _like(self, source: Any, divides: bool) -> dpl.DataLoader[Any]:
        has_parts = isinstance(source, data.DataLoader) and loaders.is_split_by_sampler(source)
        if split := divides and not has_parts:
            loaders.refuse_undividable(source, _REMEDY)
        options = loaders.options_of(source)
        options |= {"scaling": "weak", "split": split}
        batches = source.batch_sampler
        # Evaluation keeps the script's batches whole, so that any metric is that of one process.
        is_plain = type(batches) is data.BatchSampler and self.trains
        if loaders.is_stream(source):
            options |= {"batch_size": source.batch_size, "drop_last": source.drop_last}
        elif batches is None:
            options |= {"batch_size": None, "sampler": source.sampler}
        elif not split:
            options["batch_sampler"] = batches
        elif is_plain:
            self._order, self._items_in_batch = _Order(batches.sampler), batches.batch_size
            options |= {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
            options["sampler"] = self._order
        else:
            self._order = options["batch_sampler"] = _Order(batches)
        return dpl.DataLoader(source.dataset, **options)

    def __getattr__(self, name: str) -> Any:
        if name in ("_source", "state_dict", "load_state_dict"):  # or Lightning would save it
            raise AttributeError(name)
        return getattr(self._source, name)

    def __len__(self) -> int:
        return self._longest or len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.close()
        self._batches = self._read()
        return self._batches

    def close(self) -> None:
        self.waiting.clear()
        if self._batches is not None:
            self._batches.close()

    def _read(self) -> Generator[Any, None, None]:
        """Lightning asks for an iterator before it has restored its progress, so this is lazy."""
        saved, self.samples_read = self._on_begin(self), 0
        batches = self._begin(saved) if self._order is not None else iter(self.loader)
        for batch in batches:
            self.waiting.append(self.loader.samples)
            self.samples_read += self.loader.samples
            yield batch

    def _begin(self, saved: Any) -> Iterator[Any]:
        """Draws the order from the first rank's generators, as torch's loader would."""
        assert self._order is not None
        trainer, done = self._trainer, 0
        if saved is not None:
            done = trainer.fit_loop.epoch_loop.batch_progress.current.ready % len(self)
            with dpl.shared_rng():
                self._set_states(saved["now"])
        epoch, position = trainer.current_epoch, done * self._items_in_batch * dpl.size()
        place = {"epoch": epoch, "position": position, "next_epoch": epoch + 1}
        self.loader.load_state_dict(self.loader.state_dict() | place)
        batches = iter(self.loader)
        with dpl.shared_rng():
            self._first_states = saved["first"] if done else dpl.broadcast_object(self._states())
            self._set_states(self._first_states)
            self._order.begin()
            if done:
                self._set_states(saved["now"])
        return batches

    def order(self) -> dict[str, list[Tensor]]:
        """Returns what a resumed run needs, to go on in this epoch's order or to draw the next."""
        with dpl.shared_rng():
            return {"first": self._first_states, "now": self._states()}

    def _generators(self) -> list[torch.Generator]:
        sampler = getattr(self._source.batch_sampler, "sampler", None)
        own = getattr(sampler, "generator", None)
        return [torch.default_generator, *([own] if isinstance(own, torch.Generator) else [])]

    def _states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators()]

    def _set_states(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators(), states, strict=False):
            generator.set_state(state.cpu())
