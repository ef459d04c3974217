"""State that can be committed and restored, and the loop that does so when a collective fails."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from dpl.compat.horovod.adapters import commits
from dpl.compat.horovod.common import basics
from dpl.compat.horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from dpl.errors import StallError

T = TypeVar("T")

_HOSTS_REMOVED = 1  # in `update_res`; 2 means added, and 3 both
# A failure that comes back at the same place is the script's own, and would do so for ever.
_MOST_FAILURES_WITHOUT_A_COMMIT = 5


class State:
    """Training state that survives a failure. Subclasses define `save`, `restore` and `sync`."""

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._host_updates: list[tuple[float, int]] = []
        self._last_update = 0.0
        self._failures = 0

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Lets a subclass adapt once the world has been built anew, perhaps with another size."""

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self._host_updates = []
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        self._host_updates.append((timestamp, update_res))

    def commit(self) -> None:
        """Saves the state, so that a failure loses nothing up to here. All ranks call this."""
        commits.confirm()
        self.save()
        self._failures = 0
        if commits.is_kept(self) and (contents := self._export_saved()) is not None:
            commits.keep(self, contents)
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises HostsUpdatedInterrupt if rank 0 has heard of a change. All ranks call this."""
        before, changes = self._last_update, 0
        latest = before
        while self._host_updates:
            timestamp, change = self._host_updates.pop()
            if timestamp > before:
                latest, changes = max(latest, timestamp), changes | change
        before, self._last_update, changes = self._bcast_object((before, latest, changes))
        if self._last_update > before:
            raise HostsUpdatedInterrupt(changes == _HOSTS_REMOVED)

    def _export_saved(self) -> Any:
        warnings.warn(
            f"dpl cannot tell what a {type(self).__name__} saves, so its commits do not survive "
            "a restart; base it on ObjectState or TorchState",
            stacklevel=3,
        )

    def _import_saved(self, contents: Any) -> None:
        raise NotImplementedError


class ObjectState(State):
    """State with an attribute for each keyword. The values are saved by reference."""

    def __init__(
        self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_state = kwargs
        ObjectState.restore(self)

    def save(self) -> None:
        self._saved_state = {name: getattr(self, name) for name in self._saved_state}

    def restore(self) -> None:
        for name, value in self._saved_state.items():
            setattr(self, name, value)

    def sync(self) -> None:
        if self._saved_state:
            self._saved_state = self._bcast_object(self._saved_state)
            ObjectState.restore(self)

    def _export_saved(self) -> Any:
        return self._saved_state

    def _import_saved(self, contents: Any) -> None:
        self._saved_state = contents


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Makes `func(state, ...)` go on from the last commit after a failure.

    If a rank has died, the error ends this one too. dpl-run then starts the script again, and the
    state is back at its last commit when `func` is called.
    """

    @functools.wraps(func)
    def resuming(state: State, *args: Any, **kwargs: Any) -> T:
        if (contents := commits.enrol(state)) is not None:
            state._import_saved(contents)
            state.restore()
            state.on_reset()
        skip_sync = False
        while True:
            try:
                if not skip_sync:
                    state.sync()
                return func(state, *args, **kwargs)
            except HorovodInternalError as error:
                state._failures += 1
                hopeless = state._failures > _MOST_FAILURES_WITHOUT_A_COMMIT
                if hopeless or isinstance(error, StallError):
                    raise
                state.restore()
                skip_sync = False
            except HostsUpdatedInterrupt as interrupt:
                skip_sync = interrupt.skip_sync
            basics.init_again()
            state.on_reset()

    return resuming
