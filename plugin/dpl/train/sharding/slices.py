"""Presents this rank's part of the parameters to an element-wise optimizer, as flat slices.

The parameters stay where they are. A large piece of one is updated in place through a view. Small
pieces are copied into one slice and back, which costs far less than a call for each.

Views of the parameters are made once, and again only if a parameter moves to other memory. Views
of the gradients last for one update, since they would keep the gradients' memory alive.
"""

import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl.comm import kernels, tensors
from dpl.errors import DplError, group_by_value
from dpl.train import layout_cache
from dpl.train.gradients import fusion
from dpl.train.sharding import ownership

ParamState = dict[str, Any]
_SMALL_ELEMENTS = 16 << 10


class Piece(NamedTuple):
    parameter: Tensor
    begin: int
    end: int

    def of(self, tensor: Tensor) -> Tensor:
        """Returns the same elements of a tensor that is laid out like the parameter."""
        start = tensor.storage_offset() + self.begin
        return tensor.data.as_strided((self.end - self.begin,), (1,), start)


def is_per_element(value: Any, length: int) -> bool:
    """Says whether a slice's state has a value per element, unlike a step count."""
    return isinstance(value, Tensor) and value.shape == (length,)


class Slice:
    """Joins pieces into `proxy`, which the optimizer updates and keys its state by."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.lengths = [piece.end - piece.begin for piece in pieces]
        self.length = sum(self.lengths)
        self.group: int | None = None  # of its parameters, if they are in one and have gradients
        self.in_place = len(pieces) == 1
        self._parameters = [piece.parameter for piece in pieces]
        self.proxy = pieces[0].parameter.data.new_empty(0)
        # Each step groups the slices by kind, and a string has its hash ready.
        self.kind, size = f"{self.proxy.dtype} on {self.proxy.device}", self.proxy.itemsize
        self._offsets = [piece.begin * size for piece in pieces]
        self._bytes = [length * size for length in self.lengths]
        # The pieces that are not a whole one-dimensional tensor, and so need a view to be joined.
        self._cut = [
            (index, piece)
            for index, piece in enumerate(pieces)
            if piece.parameter.shape != (piece.end - piece.begin,)
        ]
        self.make_views()

    def make_views(self) -> None:
        """Points the slice at the memory in which its parameters lie now."""
        if self.in_place:
            self.proxy.data = self.pieces[0].of(self._parameters[0])
            return
        self.proxy.data = self.proxy.new_empty(self.length)
        if self.proxy.is_cpu:
            self._addresses = self._addresses_in(self._parameters)
        else:
            self._views = [piece.of(piece.parameter) for piece in self.pieces]
            self._parts = self.proxy.data.split(self.lengths)

    def load(self) -> None:
        """Gives the proxy the pieces' values and gradients."""
        proxy = self.proxy
        if self.in_place:
            proxy.grad = self.pieces[0].of(self._parameters[0].grad)  # type: ignore[arg-type]
            return
        gradients = layout_cache.gradients_of(self._parameters)
        if proxy.is_cpu:
            kernels.pack(self._addresses, self._bytes, proxy)
            proxy.grad = joined = proxy.new_empty(self.length)
            kernels.pack(self._addresses_in(gradients), self._bytes, joined)
            return
        tensors.copy_each(self._parts, self._views)
        for index, piece in self._cut:
            gradients[index] = piece.of(gradients[index])
        proxy.grad = torch.cat(gradients)

    def store(self) -> None:
        """Copies the updated values back into the pieces, and lets go of the gradients."""
        self.proxy.grad = None
        if self.in_place:
            return
        if self.proxy.is_cpu:
            kernels.unpack(self.proxy, self._addresses, self._bytes)
        else:
            tensors.copy_each(self._views, self._parts)

    def _addresses_in(self, sources: Sequence[Tensor]) -> list[int]:
        return list(map(add, kernels.stream(sources)[0], self._offsets))

    def state_by_piece(self, state: ParamState) -> list[ParamState]:
        parts = {
            key: value.split(self.lengths)
            for key, value in state.items()
            if is_per_element(value, self.length)
        }
        return [
            {key: parts[key][index] if key in parts else value for key, value in state.items()}
            for index in range(len(self.pieces))
        ]


def joined_state(pieces: Sequence[Piece], states: Sequence[ParamState]) -> ParamState:
    """Builds one slice's state, in memory of its own, from that of its pieces."""
    length = pieces[0].end - pieces[0].begin
    return {
        key: torch.cat([state[key] for state in states])
        if is_per_element(value, length)
        else value.clone()
        if isinstance(value, Tensor)
        else value
        for key, value in states[0].items()
    }


class ShardedSet:
    """Parameters of one device and dtype whose state began together, in one parameter group.

    They are split evenly among the ranks. Frozen and unused parameters belong to none, so
    they do not upset the balance.
    """

    def __init__(self, parameters: list[Tensor], rank: int, size: int) -> None:
        self._members: list[Tensor | None] = list(parameters)  # None once a state is deleted
        self._forms = list(map(_form, parameters))  # as the members were when they got their state
        # `follow` sets these two, for the members that are in the optimizer.
        self.parameters: list[Tensor] = []
        self.geometry = 0
        self._is_sorted = False  # each slice has its group, as when all parameters have gradients
        kind = ownership.OneRange if parameters[0].is_cpu else ownership.EvenBlocks
        self.ownership = kind(parameters, rank, size)
        self._replaced: fusion.Replaced = []  # gradients whose layout is not their parameter's
        pieces = [Piece(parameters[i], a, b) for i, a, b in self.ownership.owned]
        small = [piece for piece in pieces if piece.end - piece.begin < _SMALL_ELEMENTS]
        self.slices = [Slice([p]) for p in pieces if p.end - p.begin >= _SMALL_ELEMENTS]
        self.slices += [Slice(small)] if small else []

    @property
    def is_empty(self) -> bool:
        return all(each is None for each in self._members)

    def follow(self, groups: Mapping[int, int], states: dict[Tensor, ParamState]) -> None:
        """Points the slices at the members' present memory. `groups` is as for `active_slices`.

        It leaves out the members that are not in the optimizer, whose memory may be another's.
        Their state stays, in case they come back.
        """
        present = [each if id(each) in groups else None for each in self._members]
        self.parameters = [each for each in present if each is not None]
        forms = zip(self._forms, present, strict=True)
        self.geometry = _checksum([form for form, each in forms if each is not None])
        if _geometry(self.parameters) != self.geometry:
            raise DplError(
                "with shard=True, a parameter's shape, dtype, device and memory format must not "
                "change once it has optimizer state. Convert the model before the first step, or "
                "make and wrap a new optimizer"
            )
        self._split({id(each): True for each in self.parameters}, states)
        self.ownership.point_at(present)
        for each in self.slices:
            if id(each.pieces[0].parameter) in groups:
                each.make_views()

    def active_slices(
        self, states: dict[Tensor, ParamState], groups: Mapping[int, int]
    ) -> list[Slice]:
        """Returns the slices to update. `groups` gives a parameter's group by its id.

        A slice is split if only some of its parameters have gradients, or some have left the group.
        """
        all_used = _geometry(layout_cache.gradients_of(self.parameters)) == self.geometry
        if not (all_used and self._is_sorted):
            labels = {id(p): groups.get(id(p)) for p in self.parameters if p.grad is not None}
            for parameter in self.parameters:
                if labels.get(id(parameter)) is not None:
                    self._conform_gradient(parameter)
            self._split(labels, states)
            for each in self.slices:
                each.group = labels.get(id(each.pieces[0].parameter))
            self._is_sorted = all_used
        return [each for each in self.slices if each.group is not None]

    def _conform_gradient(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is not None and (gradient.is_sparse or gradient.stride() != parameter.stride()):
            self._replaced.append((parameter, gradient))
            fusion.conform(parameter, parameter.stride())

    def _split(self, labels: Mapping[int, Hashable], states: dict[Tensor, ParamState]) -> None:
        self.slices = [part for each in self.slices for part in _parted(each, labels, states)]
        self._is_sorted = False

    def forget(self, parameter: Tensor, states: dict[Tensor, ParamState]) -> bool:
        """Lets go of a parameter and of its state. Says whether it was a member."""
        if not any(each is parameter for each in self._members):
            return False
        self._members = [None if each is parameter else each for each in self._members]
        self.slices = [rest for each in self.slices for rest in _without(parameter, each, states)]
        return True

    def restore_gradients(self) -> None:
        """Gives the script back the gradients that `active_slices` laid out anew."""
        if self._replaced:
            fusion.put_back(self._replaced)
            self._replaced = []

    def take_state(self, whole: dict[Tensor, ParamState], states: dict[Tensor, ParamState]) -> None:
        """Keeps this rank's part of the parameters' whole state."""
        for each in self.slices:
            parts = [_cut_state(piece, whole[piece.parameter]) for piece in each.pieces]
            states[each.proxy] = joined_state(each.pieces, parts)


def can_slice(parameter: Tensor) -> bool:
    gradient = parameter.grad
    if gradient is not None and (gradient.is_sparse or gradient.dtype != parameter.dtype):
        return False
    return tensors.is_dense(parameter)


@layout_cache.by_layout
def _geometry(values: list[Tensor | None]) -> int:
    """Hashes the tensors' layout alike on all ranks, whichever GPU each has."""
    return _checksum(list(map(_form, values)))


def _form(tensor: Tensor | None) -> Hashable:
    if tensor is None or tensor.is_sparse:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type


def _checksum(forms: list[Hashable]) -> int:
    return zlib.crc32(repr(forms).encode())


def _parted(
    whole: Slice, labels: Mapping[int, Hashable], states: dict[Tensor, ParamState]
) -> list[Slice]:
    """Splits a slice into one for each label that its parameters have."""
    by_label = group_by_value(enumerate(labels.get(id(p.parameter)) for p in whole.pieces))
    return [whole] if len(by_label) == 1 else _made_from(whole, by_label.values(), states)


def _without(parameter: Tensor, whole: Slice, states: dict[Tensor, ParamState]) -> list[Slice]:
    kept = [index for index, piece in enumerate(whole.pieces) if piece.parameter is not parameter]
    return [whole] if len(kept) == len(whole.pieces) else _made_from(whole, [kept], states)


def _made_from(
    whole: Slice, selections: Iterable[list[int]], states: dict[Tensor, ParamState]
) -> list[Slice]:
    """Replaces a slice by one for each selection of its pieces, with their state."""
    by_piece = whole.state_by_piece(states.pop(whole.proxy, {}))
    parts = []
    for members in filter(None, selections):
        parts.append(part := Slice([whole.pieces[index] for index in members]))
        states[part.proxy] = joined_state(part.pieces, [by_piece[i] for i in members])
    return parts


# A 0-dim parameter's moments have no dimension either, so shape alone cannot tell these apart.
SCALAR_STATE = frozenset({"step", "mu_product", "eta", "mu"})


def _cut_state(piece: Piece, state: ParamState) -> ParamState:
    def cut(value: Tensor) -> Tensor:
        if value.dim() and not any(value.stride()):  # one number, expanded: no whole copy is needed
            return value.as_strided((piece.end - piece.begin,), (0,))
        if value.stride() != piece.parameter.stride():
            value = torch.empty_like(piece.parameter, dtype=value.dtype).copy_(value)
        return piece.of(value)

    return {
        key: cut(value) if isinstance(value, Tensor) and key not in SCALAR_STATE else value
        for key, value in state.items()
    }
