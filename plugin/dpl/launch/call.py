"""Pickles a call, with what a fresh interpreter needs to make it."""

import contextlib
import functools
import itertools
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle


class FunctionCall(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def write(self, path: Path) -> None:
        """Writes what task.py reads."""
        with path.open("wb") as file, _by_value_if_need_be([self.function, *self.args]):
            pickle.dump((sys.path, _sources_without_a_file()), file)
            try:
                _Pickler(file).dump(tuple(self))
            except Exception as error:
                error.add_note(
                    "The function, its arguments and the global variables that it uses go to the "
                    "ranks by pickling. Create such an object inside the function."
                )
                raise


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: object) -> Any:
        if isinstance(thing, CodeType):  # cloudpickle drops the file's name, which reports need
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


def _sources_without_a_file() -> dict[str, Any]:
    """Returns a notebook's cells, or a rank's traceback would show none of their lines."""
    entries = linecache.cache.copy().items()
    return {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}


@contextlib.contextmanager
def _by_value_if_need_be(things: Sequence[object]) -> Iterator[None]:
    """Pickles the code of modules that were loaded from off the path, as pytest may load a test."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for name in {_home_of(thing) for thing in things} - registered - {"__main__"}:
            if name in sys.modules and not _can_be_imported(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def _home_of(thing: object) -> str:
    while isinstance(thing, functools.partial):
        thing = thing.func
    return getattr(thing, "__module__", None) or ""


def _can_be_imported(name: str) -> bool:
    path = None
    for prefix in itertools.accumulate(name.split("."), "{}.{}".format):
        specs = (finder.find_spec(prefix, path) for finder in sys.meta_path)
        if (spec := next(filter(None, specs), None)) is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return True
