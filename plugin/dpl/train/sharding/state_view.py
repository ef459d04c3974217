"""Stands in for a sharded optimizer's `state`, so that `state[parameter]` works or raises.

Iterating gives what this rank holds, slices included. Looking a parameter up gives what the plain
optimizer would have, except for the values that other ranks hold.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

from torch import Tensor, nn

from dpl.errors import DplError
from dpl.train.replicas.local import is_local
from dpl.train.sharding.shards import Shards


class StateView(MutableMapping[Any, Any]):
    def __init__(self, shards: Shards) -> None:
        self.shards = shards

    def _is_sharded(self, key: object) -> bool:
        return isinstance(key, Tensor) and id(key) in self.shards.with_state

    def __getitem__(self, key: Any) -> Any:
        return _PartialState(self.shards, key) if self._is_sharded(key) else self.shards.states[key]

    def __setitem__(self, key: Any, state: Any) -> None:
        if isinstance(state, _PartialState) and state.parameter is key:
            return
        is_shared = isinstance(key, nn.Parameter) and not is_local(key)
        if is_shared and (sharded := self.shards.keys.intersection(state)):
            _refuse(min(sharded, key=str))
        if self._is_sharded(key):
            self.shards.forget(key)
        self.shards.states[key] = state

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self.shards.forget(key)

    def __contains__(self, key: object) -> bool:
        return self._is_sharded(key) or key in self.shards.states

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        if not self._is_sharded(key):
            return self.shards.states.pop(key, *default)
        state = _Dropped(self.shards.keys)
        self.shards.forget(key)
        return state

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def clear(self) -> None:
        self.shards.forget_all()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.shards.states)

    def __len__(self) -> int:
        return len(self.shards.states)

    def items(self) -> Any:
        return self.shards.states.items()

    def values(self) -> Any:
        return self.shards.states.values()


class _PartialState(MutableMapping[Any, Any]):
    """One parameter's state. What wrappers add is whole on every rank."""

    def __init__(self, shards: Shards, parameter: Tensor) -> None:
        self._shards, self.parameter = shards, parameter

    def _is_elsewhere(self, key: Any) -> bool:
        shards = self._shards
        return key in shards.keys and id(self.parameter) in shards.with_state

    def __getitem__(self, key: Any) -> Any:
        held = self._shards.states.get(self.parameter, {})
        return _refuse(key) if key not in held and self._is_elsewhere(key) else held[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._is_elsewhere(key) and not self._shards.holds_whole(self.parameter):
            _refuse(key)
        self._shards.states[self.parameter][key] = value

    def __delitem__(self, key: Any) -> None:
        self[key]
        del self._shards.states[self.parameter][key]

    def __contains__(self, key: object) -> bool:
        return key in set(iter(self))

    def __iter__(self) -> Iterator[Any]:
        keys = set(self._shards.states.get(self.parameter, ()))
        if not self._shards.holds_whole(self.parameter):
            keys.update(filter(self._is_elsewhere, self._shards.keys))
        return iter(sorted(keys, key=str))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def clear(self) -> None:
        self._shards.forget(self.parameter)


class _Dropped(Mapping[Any, Any]):
    """What `pop` returns: it has the state's keys, and none of its values."""

    def __init__(self, keys: set[Any]) -> None:
        self._keys = list(keys)

    def __getitem__(self, key: Any) -> NoReturn:
        _refuse(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _refuse(key: Any) -> NoReturn:
    raise DplError(
        f"this optimizer is sharded, so no one rank can read or set state[parameter][{key!r}]. To "
        "reset a parameter's state, `del optimizer.state[parameter]` on all ranks. To change all "
        "state alike, loop over optimizer.state.values(). For anything else, leave shard= out."
    )
