"""Joins the ranks' rows or items, and sends gradients back to the rank that gave the rows.

The optimizer later takes sum(w_r * g_r) / sum(w_r) over the ranks. So a gradient that crosses to
another rank is multiplied by the sender's weight, and divided by the receiver's.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from dpl.comm import builders, tensors
from dpl.comm.engine.operation import BareRound, Header
from dpl.comm.no_compile import no_compile
from dpl.comm.warn import refuse
from dpl.comm.world import USER, Group, scheduler_of
from dpl.errors import DplError
from dpl.train.contents.walk import ARRAYS, parts_of
from dpl.train.group import training_group
from dpl.train.losses import sources
from dpl.train.sums import sum_over_ranks
from dpl.train.weighting import weights

Rows = TypeVar("Rows", Tensor, list[Any])
_IN_MICROBATCHES = (
    "this gather with grad=True joins one microbatch of each rank, where one process has the whole "
    "batch. Use a dpl.DataLoader, or a single microbatch."
)


@no_compile
def allgather(tensor: Tensor, *, grad: bool | None = None, group: Group | None = None) -> Tensor:
    """Joins all ranks' tensors along dim 0, in rank order.

    Collective, and with `grad=True` so is the backward pass through it.

    Args:
        tensor: This rank's rows. Their number may differ between ranks, but not the other
            dimensions or the dtype. A 0-dim tensor counts as one row.
        grad: Whether gradients flow back to each rank's rows. A loss that every rank computes on
            the whole then gives the gradient of one process. By default they do not, and a
            training pass that gathers a part of its graph is an error.
        group: The ranks that take part. By default, all.

    Returns:
        A new tensor.

    Example:
        own = torch.full([dpl.rank() + 1], dpl.rank())
        assert dpl.allgather(own).tolist() == [0, 1, 1]
    """
    return Gather("allgather", group, grad).rows(tensor)


class Gather(NamedTuple):
    """One call's arguments."""

    kind: str
    group: Group | None
    grad: bool | None
    pad: float | None = None
    details: tuple[tuple[str, Any], ...] = ()  # that must be equal on all ranks
    gives: bool = True  # this rank's rows are no filler
    order: np.ndarray | None = None  # each sample's place in the batch, rank after rank
    own_order: np.ndarray | None = None  # the same among this rank's, where it knows no others
    dim: int | None = None  # of the samples, if the script has said
    samples: int | None = None  # of the whole batch, to check that the results' rows are those
    rows_in_loop: int | None = None  # this rank's rows in a finished loop that had filler
    # The rows of this rank's share, and those with the microbatches that it has run again.
    repeats: tuple[int, int] = 0, 0

    def value(self, value: Any) -> Any:
        """Joins lists and arrays, also inside dicts, tuples and dataclasses."""
        if isinstance(value, PackedSequence):
            return self._packed(value)
        if isinstance(value, Tensor) and value.is_nested:
            entries = self._items(list(value.unbind()))
            return torch.nested.as_nested_tensor(entries, layout=value.layout)
        if isinstance(value, Tensor):
            return self._along_dim(value)
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "biufc":
                return self._along_dim(torch.from_numpy(value.copy())).numpy()
            return np.array(self._items(list(value)))
        # default_collate turns a batch's strings into a tuple.
        are_strings = type(value) is tuple and all(isinstance(each, str | bytes) for each in value)
        if isinstance(value, list) or are_strings:
            return self._entries(list(value))
        if not (isinstance(value, Mapping | tuple) or dataclasses.is_dataclass(value)):
            raise TypeError(
                "gather takes a tensor, an array or a list with an entry for each sample, or a "
                f"dict, tuple or dataclass of them, not a {type(value).__name__}"
            )
        parts = dict(parts_of(value) or ())
        for key in sorted(parts, key=repr):
            if parts[key] is not None:
                parts[key] = self._at(key).value(parts[key])
        return _rebuilt(value, parts)

    def _refuse_whole_loop(self, rows: int) -> None:
        if rows == self.rows_in_loop:
            refuse(
                "this gather comes after the loop, and has a row for each sample of all batches. "
                "Some of those had filler, so rows would be lost or repeated. Gather each batch's "
                "results inside the loop."
            )

    def _along_dim(self, tensor: Tensor) -> Tensor:
        self._refuse_whole_loop(tensor.shape[self.dim or 0] if tensor.dim() else 1)
        if self.dim:
            return self.rows(tensor.movedim(self.dim, 0)).movedim(0, self.dim)
        whole = self.rows(tensor)
        if self.dim is not None or not self._fit_samples(len(whole), whole.shape[1:2]):
            return whole
        # Rows are missing too where a collate_fn has left out samples, but not on every rank.
        scheduler, header = scheduler_of(self.group), Header(USER, self.kind, self.details)
        if whole.shape[1] not in builders.gather_values(scheduler, header, len(tensor)):
            self._refuse(
                f"gather joins along dim 0, but this result of shape {tuple(tensor.shape)} has as "
                "many entries in dim 1 as a share has samples, as time-first output does. Give "
                "dim=1 if the samples are there, and dim=0 if they are not."
            )
        return whole

    def _entries(self, entries: list[Any]) -> list[Any]:
        self._refuse_whole_loop(len(entries))
        whole = self._items(entries)
        lengths = [len(each) if isinstance(each, ARRAYS) and each.ndim else 0 for each in whole]
        if self.dim is None and self._fit_samples(len(whole), lengths):
            self._refuse(
                "gather takes a list for one entry per sample, but each array in this list has a "
                "row per sample. Give a tuple to join each array, or dim=0 to join the lists."
            )
        return whole

    def _fit_samples(self, entries: int, lengths: Sequence[int]) -> bool:
        """Says, alike on all ranks, whether `lengths` are those of shares, and `entries` is not."""
        if self.samples in (None, entries) or (ranks := scheduler_of(self.group).size) == 1:
            return False
        shares = set(builders.even_split(self.samples, ranks))
        return max(lengths, default=0) > 1 and set(lengths) <= shares

    def _refuse(self, message: str) -> None:
        refuse(message, speaks=scheduler_of(self.group).rank == 0)

    def _packed(self, packed: PackedSequence) -> PackedSequence:
        padded, lengths = pad_packed_sequence(packed, batch_first=True)
        padded, lengths = self._replace(pad=0).rows(padded), self.rows(lengths)
        is_sorted = packed.sorted_indices is None and bool((lengths.diff() <= 0).all())
        return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=is_sorted)

    def rows(self, tensor: Tensor) -> Tensor:
        tensors.check(tensor)
        in_graph = tensor.requires_grad and torch.is_grad_enabled()
        if in_graph and self.grad is None:
            training_group(None).cut_graphs.note(tensor, self.group)
        rows = self._own(torch.atleast_1d(tensor))
        if self.pad is not None:
            rows = self._padded(rows)
        if in_graph and self.grad:
            if (owner := training_group(self.group)).tracker:  # or these ranks share no batch
                weights.can_carry_gradients(owner, "a gather", _IN_MICROBATCHES)
            whole = cast(Tensor, _Differentiable.apply(rows, self))
            sources.note_gather(whole.grad_fn)
        else:
            whole = self.joined(rows)[0]
        return _sorted(whole, self.order)

    def _own(self, rows: Rows) -> Rows:
        """Leaves out filler and repeated microbatches, and puts the rest in `own_order`."""
        own, with_repeats = self.repeats
        rows = rows[:own] if len(rows) == with_repeats else rows
        return _sorted(rows, self.own_order) if self.gives else rows[:0]

    def joined(self, rows: Tensor, *details: tuple[str, Any]) -> tuple[Tensor, int]:
        """Returns all ranks' rows, and where this rank's begin."""
        scheduler = scheduler_of(self.group)
        operation = builders.allgather(scheduler, USER, rows, self.kind)
        header = operation.header
        operation.header = header._replace(details=(*header.details, *self.details, *details))
        whole = scheduler.run(operation)
        return whole, sum(builders.by_rank(operation.all_metadata)[: scheduler.rank])

    def _at(self, key: object) -> "Gather":
        return self._replace(details=(*self.details, ("entry", repr(key))))

    def _items(self, items: list[Any]) -> list[Any]:
        if any(isinstance(each, Tensor) and each.requires_grad for each in items):
            if self.grad:
                raise TypeError("grad=True needs a tensor of rows, not a list; use torch.stack")
            items = [each.detach() if isinstance(each, Tensor) else each for each in items]
        header = Header(USER, self.kind, (("type", "list"), *self.details))
        given = self._own(items)
        whole = list(chain(*builders.gather_objects(scheduler_of(self.group), header, given)))
        return _sorted(whole, self.order)

    def _padded(self, rows: Tensor) -> Tensor:
        header = Header(USER, self.kind, (("dimensions", rows.dim()), *self.details))
        own = tuple(rows.shape[1:]) if len(rows) else (0,) * (rows.dim() - 1)
        shapes = list(scheduler_of(self.group).run(BareRound(header, own)))
        lacking = [max(sizes) - size for size, *sizes in zip(rows.shape[1:], *shapes, strict=True)]
        amounts = [amount for each in reversed(lacking) for amount in (0, each)]
        return torch.nn.functional.pad(rows, amounts, value=self.pad) if any(amounts) else rows


def _rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(like, Mapping):
        return parts
    if isinstance(like, tuple):
        return getattr(type(like), "_make", tuple)(parts.values())
    rebuilt = copy.copy(like)
    for name, part in parts.items():
        object.__setattr__(rebuilt, name, part)  # even if the dataclass is frozen
    return rebuilt


def _sorted(rows: Rows, places: np.ndarray | None) -> Rows:
    """Puts each row at its place. Rows that are not one for each sample stay as they are."""
    if places is None or len(rows) != len(places):
        return rows
    order = np.argsort(places)
    if isinstance(rows, Tensor):
        return rows[torch.from_numpy(order).to(rows.device)]
    return [rows[each] for each in order]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gather: Gather) -> Tensor:
        whole, begin = gather.joined(rows.detach(), ("grad", True))
        ctx.own, ctx.group = slice(begin, begin + len(rows)), gather.group
        return whole

    @staticmethod
    @once_differentiable
    @no_compile
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        own = weights.current(ctx.group).own
        wide = torch.promote_types(gradient.dtype, torch.float32)  # a weight may be in the millions
        terms = torch.zeros(gradient.shape, dtype=wide, device=gradient.device)
        if own:
            terms.add_(gradient, alpha=own)
        rows = sum_over_ranks(terms, "gather", ctx.group)[ctx.own]
        if not own and rows.any():
            raise DplError(
                "the loss depends on rows that this rank gathered at weight 0, where its "
                "gradients do not count. If they are a loader's filler, use loader.gather, which "
                "leaves it out"
            )
        return (rows / (own or 1)).to(gradient.dtype), None
