"""Turns what dpl itself sends between ranks into bytes and back. Reading them never runs code.

The bytes are a pickle that may name one function, `_rebuild`, and no class. That builds only the
kinds of value in `_BUILDERS` and in arrays.py: dpl's own records, and plain data. arrays.py is
loaded only when needed, since ranks can join a job and send mail without torch.

A script's own objects travel by plain pickling, but only in the calls whose docs say so.
"""

import dataclasses
import io
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from enum import Enum
from typing import IO, Any

from dpl.errors import DplError

_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, list, set, int, float, OrderedDict, Counter)
}


class ForeignBytes(DplError):
    """What has arrived is no message of dpl's."""


def dumps(value: Any) -> bytes:
    """Raises TypeError for a value that holds anything but data."""
    Packer(file := io.BytesIO()).dump(value)
    return file.getvalue()


def loads(data: bytes | bytearray | memoryview, gpu: Any = "cpu") -> Any:
    """Tensors that were on the sender's GPU come to the device `gpu`."""
    return Unpacker(data, gpu).load()


class Packer(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        """pickle asks this about all but Python's own numbers, strings and containers."""
        return NotImplemented if value is _rebuild else (_rebuild, _take_apart(value))


class Unpacker(pickle.Unpickler):
    def __init__(
        self, data: bytes | bytearray | memoryview, gpu: Any = "cpu", apart: Sequence[Any] = ()
    ) -> None:
        """`apart` has the values that a subclass of Packer has replaced by their places in it."""
        super().__init__(io.BytesIO(data))
        self._gpu, self._apart = gpu, apart

    def persistent_load(self, place: int) -> Any:
        return self._apart[place]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _rebuild.__name__):
            raise pickle.UnpicklingError(f"they name {module[:80]}.{name[:80]}")
        gpu = self._gpu
        return lambda *parts: _rebuild(gpu, *parts)

    def load(self) -> Any:
        try:
            return super().load()
        except Exception as error:
            if type(error).__name__.endswith("MemoryError"):  # the host's, or torch's on a GPU
                raise
            raise ForeignBytes(
                f"this rank has received bytes that are no message of dpl's ({error}). Something "
                "outside the job may have reached its ports, or the ranks' versions of dpl differ."
            ) from None


def _take_apart(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    name = kind.__module__, kind.__qualname__
    if isinstance(value, tuple) and _is_dpls(kind):
        return "named tuple", name, tuple(value)
    if isinstance(value, Enum) and _is_dpls(kind):
        return "enum", name, value.name
    if dataclasses.is_dataclass(kind) and _is_dpls(kind):
        return "dataclass", name, {f.name: getattr(value, f.name) for f in dataclasses.fields(kind)}
    if isinstance(value, BaseException):
        return _take_error_apart(value)
    if kind in (range, slice):
        return kind.__name__, value.start, value.stop, value.step
    if kind is complex:
        return "complex", value.real, value.imag
    if kind is deque:
        return "deque", list(value), value.maxlen
    if kind in (OrderedDict, Counter):
        return "mapping", kind.__name__, dict(value), vars(value)
    if kind is defaultdict and value.default_factory in _CONTAINERS.values():
        return "defaultdict", value.default_factory.__name__, dict(value)
    from dpl.messages import arrays

    return arrays.take_apart(value)


def _take_error_apart(error: BaseException) -> tuple[Any, ...]:
    """An error of another library becomes the built-in one that it derives from."""
    kind = next(k for k in type(error).__mro__ if k.__module__ == "builtins" or _is_dpls(k))
    arguments: Any = error.__reduce__()[1] if kind is type(error) else (str(error),)
    attributes = {
        name: each for name, each in vars(error).items() if name in ("ranks", "__notes__")
    }
    return "error", (kind.__module__, kind.__qualname__), arguments, attributes


def _rebuild(gpu: Any, kind: str, *parts: Any) -> Any:
    if kind in _BUILDERS:
        return _BUILDERS[kind](*parts)
    from dpl.messages import arrays

    return arrays.rebuild(gpu, kind, *parts)


def _is_dpls(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "dpl"


def _find(name: tuple[str, str], base: type) -> Any:
    """Finds such a class of dpl's, or a built-in error. It imports nothing and calls nothing."""
    module = sys.modules.get(name[0]) if name[0].partition(".")[0] in ("dpl", "builtins") else None
    found = vars(module).get(name[1]) if module else None
    if not (isinstance(found, type) and issubclass(found, base)):
        return None
    is_allowed = _is_dpls(found) or (found.__module__ == "builtins" and base is BaseException)
    is_callable = any("__call__" in vars(each) for each in found.__mro__)
    return found if is_allowed and not is_callable else None


def _named_tuple(name: tuple[str, str], fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """A rank that has never imported the class gets a plain tuple, which compares alike."""
    return tuple.__new__(_find(name, tuple) or tuple, fields)


def _dataclass(name: tuple[str, str], fields: dict[str, Any]) -> Any:
    kind = _find(name, object)
    names = [field.name for field in dataclasses.fields(kind)]
    made = object.__new__(kind)
    for each in names:
        object.__setattr__(made, each, fields[each])
    return made


def _error(name: tuple[str, str], arguments: Any, attributes: dict[str, Any]) -> Any:
    vars(error := _find(name, BaseException)(*arguments)).update(attributes)
    return error


def _mapping(name: str, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    vars(mapping := _CONTAINERS[name](items)).update(attributes)  # a state dict has metadata
    return mapping


_BUILDERS: dict[str, Callable[..., Any]] = {
    "named tuple": _named_tuple,
    "enum": lambda name, member: _find(name, Enum).__members__[member],
    "dataclass": _dataclass,
    "error": _error,
    "range": range,
    "slice": slice,
    "complex": complex,
    "deque": deque,
    "mapping": _mapping,
    "defaultdict": lambda factory, items: defaultdict(_CONTAINERS[factory], items),
}
