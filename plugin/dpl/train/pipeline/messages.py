"""Moves a stage's values to ranks that do not know their shapes. Each tensor crosses once."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl.comm import tensors, world
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import AllMetadata, Header, Operation

Values = Tensor | tuple[Tensor | None, ...]
_ADVICE = "Every stage of a pipeline must make the same calls of train_step() and of the pipeline."


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool
    requires_grad: bool

    def allocate(self) -> Tensor:
        device = "cpu" if self.on_cpu else world.device()
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class MessageLayout(NamedTuple):
    specs: tuple[TensorSpec, ...]  # of the distinct tensors
    places: tuple[int | None, ...] | None  # which of them stands where in the tuple, if it is one

    def arrange(self, distinct: Sequence[Tensor]) -> Values:
        if self.places is None:
            return distinct[0]
        return tuple([None if place is None else distinct[place] for place in self.places])


class TensorMessage(NamedTuple):
    layout: MessageLayout
    tensors: list[Tensor]  # distinct, dense and detached
    label: Hashable = None  # a small value that goes along

    @property
    def values(self) -> Values:
        return self.layout.arrange(self.tensors)


def pack(values: Any) -> tuple[TensorMessage, list[Tensor]]:
    """Makes a message of `values`. Also returns the distinct tensors, with their graphs."""
    lone = isinstance(values, Tensor)
    if not (lone or isinstance(values, tuple | list)):
        raise _not_tensors(f"a {type(values).__name__}")
    distinct: dict[int, tuple[int, Tensor]] = {}
    places = []
    for value in (values,) if lone else values:
        if value is not None and not isinstance(value, Tensor):
            raise _not_tensors(f"a tuple that holds a {type(value).__name__}")
        found = None if value is None else distinct.setdefault(id(value), (len(distinct), value))
        places.append(found and found[0])
    given = [tensor for _, tensor in distinct.values()]
    payload = [_in_one_run_of_memory(tensor) for tensor in given]
    specs = [
        TensorSpec(tuple(t.shape), t.stride(), t.dtype, t.is_cpu, original.requires_grad)
        for t, original in zip(payload, given, strict=True)
    ]
    return TensorMessage(
        MessageLayout(tuple(specs), None if lone else tuple(places)), payload
    ), given


def _not_tensors(found: str) -> TypeError:
    return TypeError(f"a stage must return a tensor or a tuple of tensors, not {found}")


def _in_one_run_of_memory(tensor: Tensor) -> Tensor:
    tensors.check(tensor)
    return tensors.dense(tensor.detach().resolve_conj().resolve_neg())


def sending(header: Header, message: TensorMessage) -> Operation:
    """Builds one end of a message, which goes from this rank to all others of its group."""

    def run(comm: Communicator, all_metadata: AllMetadata) -> None:
        _move(comm, message.tensors, comm.rank)

    operation = Operation(header, run, (message.layout, message.label))
    operation.advice = _ADVICE
    return operation


def receiving(
    header: Header, source: int, last: dict[Header, MessageLayout], likely_label: Hashable = None
) -> Operation:
    """Builds the other end, which returns a TensorMessage. `source` counts within the group.

    It announces the `last` layout that it got under this header. Where that is right, as in a
    steady loop, the metadata is equal and the engine has nothing to negotiate.
    """

    def run(comm: Communicator, all_metadata: AllMetadata) -> TensorMessage:
        layout, label = next(
            metadata for metadata, ranks in all_metadata.items() if source in ranks
        )
        last[header] = layout
        payload = [spec.allocate() for spec in layout.specs]
        _move(comm, payload, source)
        return TensorMessage(layout, payload, label)

    operation = Operation(header, run, (last.get(header), likely_label))
    operation.advice = _ADVICE
    return operation


def _move(comm: Communicator, payload: list[Tensor], source: int) -> None:
    for on_cpu in (True, False):
        if together := [t for t in payload if t.is_cpu == on_cpu and t.numel()]:
            comm.broadcast(together, source)
