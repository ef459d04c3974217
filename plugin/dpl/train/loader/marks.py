"""Follows a batch's tensors from the loader to the model, through copies and preprocessing.

A *marked* tensor has a class of its own, which torch tells of each operation. Results inherit the
mark, until an operation involves a parameter or joins a graph. That is a *touch*: it is reported,
its node in the graph notes the batch, and its results are plain. Pickles and deep copies of
marked tensors are plain too.
"""

import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor, nn

from dpl import _torch
from dpl.comm.no_compile import no_compile
from dpl.train import graphs
from dpl.train.contents.walk import arrays_in, tensors_in

_MOST_SOURCES = 4  # of one tensor: a running total would otherwise gain one with each batch
_SOURCES = "dpl.batches"  # the key in a node's metadata


class Traceable:
    """Holds a batch's arrays weakly."""

    _serials = itertools.count()

    def __init__(self, batch: Any) -> None:
        self.serial = next(self._serials)
        self.marked = False
        self.followed = False  # it was marked before the script got it, so its copies are too
        self.tensors: set[int] = set()  # the ids of those that have its mark
        arrays = arrays_in(batch)
        self._arrays = list(map(weakref.ref, arrays))
        for array in arrays:
            if type(array) is _Marked:  # a dataset of ready batches gives the same ones again
                _unmark(array)

    @property
    def intact(self) -> bool:
        """Says whether the script holds all that the loader gave it."""
        for array in self._arrays:
            if array() is None:
                return False
        return bool(self._arrays)

    @property
    def held(self) -> bool:
        return bool(self.tensors) or self.intact

    def mark(self) -> None:
        """Does nothing under torch.compile, which would compile again for the new class."""
        if self.marked or _torch.may_be_compiling() or not _torch.before_compiling(_unmark_all):
            return
        for reference in self._arrays:
            if type(array := reference()) is Tensor:
                _mark(array, (self,))
                self.marked = True

    def follow(self) -> None:
        """Marks a batch that the script has not got yet."""
        self.mark()
        self.followed = self.marked

    def touched(self, node: Any) -> None:
        """Called at each touch, with the node that it added to the graph, if any."""
        raise NotImplementedError


_marks: dict[int, tuple["weakref.ref[Tensor]", tuple[Traceable, ...]]] = {}


def sources_of(value: Any) -> tuple[Traceable, ...]:
    """Lists the batches that the value's tensors come from, the newest last."""
    return _sources(tensors_in(value)) if _marks and value is not None else ()


def sources_in_graph(roots: Sequence[graphs.Root]) -> list[Traceable]:
    """Lists the batches that have entered the graph behind `roots`."""
    nodes = graphs.nodes_behind(roots)
    return list({source for node in nodes for source in node.metadata.get(_SOURCES, ())})


def _sources(tensors: Any) -> tuple[Traceable, ...]:
    found = {each for tensor in tensors for each in _marks.get(id(tensor), (None, ()))[1]}
    return tuple(sorted(found, key=lambda each: each.serial)[-_MOST_SOURCES:])


def _mark(tensor: Tensor, sources: tuple[Traceable, ...]) -> None:
    key = id(tensor)
    _marks[key] = weakref.ref(tensor, lambda _, forget=_forget: forget(key)), sources  # type: ignore[misc]
    for source in sources:
        source.tensors.add(key)
    tensor.__class__ = _Marked


def _unmark(tensor: Tensor) -> None:
    _forget(id(tensor))
    tensor.__class__ = Tensor


def _unmark_all(_: Any) -> None:
    for reference, sources in list(_marks.values()):
        for source in sources:
            source.marked = source.followed = False
        if (tensor := reference()) is not None:
            _unmark(tensor)


def _forget(key: int, marks: dict[int, Any] = _marks) -> None:  # may run as Python shuts down
    for source in marks.pop(key, (None, ()))[1]:
        source.tensors.discard(key)


_HOLDERS = (Tensor, list, tuple, dict)  # of what torch's functions return


def _follow(arguments: Any, result: Any) -> None:
    inputs, outputs = list(tensors_in(arguments)), list(tensors_in(result))
    node: Any = next(filter(None, (output.grad_fn for output in outputs)), None)
    if node is not None or any(isinstance(each, nn.Parameter) for each in inputs):
        # A number from several batches, such as their tokens, does not show which one is in use.
        telling = [each for each in inputs if each.dim() or len(_sources([each])) < 2]
        for source in _sources(telling):
            if node is not None:
                node.metadata.setdefault(_SOURCES, set()).add(source)
            source.touched(node)
        return
    sources = _sources(inputs)
    for output in outputs:
        # Not what is changed in place, which may be a buffer of the model.
        if type(output) is Tensor and not any(output is each for each in inputs):
            _mark(output, sources)


class _Marked(Tensor):
    @classmethod
    @no_compile
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments = args, kwargs = args, kwargs or {}
        foreign = any(each not in (cls, Tensor, nn.Parameter) for each in types)
        if foreign:  # another subclass must see the call, and knows nothing of this one
            args, kwargs = _torch.tree_map_only(cls, _plain, arguments)
        with contextlib.nullcontext() if foreign else _torch.ignoring_subclasses():
            result = func(*args, **kwargs)
        if isinstance(result, _HOLDERS) and func not in _PASSED_OVER:
            with _torch.ignoring_subclasses():
                _follow(arguments, result)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with _torch.ignoring_subclasses():
            plain = _plain(self)
            if self.is_leaf and not plain.is_leaf:
                plain = plain.detach().requires_grad_()
        return copy.deepcopy(plain, memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)


# They give long lists of numbers, or tensors that are not the batch's.
_PASSED_OVER = (Tensor.tolist, cast(Any, Tensor.grad).__get__)


def _plain(tensor: Tensor) -> Tensor:
    """Returns an alias. One that was made a parameter is still that."""
    with _torch.ignoring_subclasses():
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(tensor.detach(), tensor.requires_grad)
        return tensor.as_subclass(Tensor)
