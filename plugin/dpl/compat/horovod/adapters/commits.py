"""Carries elastic state over a restart. dpl-run holds rank 0's last commits in its own memory."""

import io
import itertools
import weakref
from functools import cache
from typing import Any

import cloudpickle
import torch

from dpl.comm import world
from dpl.comm.builders import gather_objects
from dpl.comm.confirmation import confirm_transfers
from dpl.comm.engine.operation import Header
from dpl.compat.horovod.adapters import session
from dpl.compat.horovod.adapters.errors import horovod_errors
from dpl.messages.arrays import load_tensors
from dpl_launcher.runtime import commits

# A restarted script gives its states to `run` in the same order, so that order names them.
_numbers: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_next_number = itertools.count()


@cache
def _latest() -> dict[int, bytes]:
    """Returns each state's last commit, by its number. Only rank 0 has any."""
    data = commits.kept()
    return cloudpickle.loads(data) if data else {}


def enrol(state: Any) -> Any:
    """Returns what the state last committed before the restart, or None. All ranks call this."""
    current = session.for_collective()
    if state in _numbers or not commits.wanted() or current.group is not current.engine.world:
        return None
    _numbers[state] = next(_next_number)
    contents = None
    if (data := _latest().get(_numbers[state])) is not None:
        contents = load_tensors(io.BytesIO(data), world.device(), weights_only=False)
    scheduler, header = current.scheduler, Header("hvd.elastic", "hvd.elastic.run")
    with horovod_errors():
        return gather_objects(scheduler, header, contents, scheduler.rank == 0)[0]


def confirm() -> None:
    """Raises if the state rests on an aborted transfer, so that the last commit stands."""
    if current := session.active():
        with horovod_errors():
            confirm_transfers(current.scheduler)


def is_kept(state: Any) -> bool:
    return state in _numbers and world.rank() == 0


def keep(state: Any, contents: Any) -> None:
    torch.save(contents, file := io.BytesIO(), pickle_module=cloudpickle)
    _latest()[_numbers[state]] = file.getvalue()
    commits.keep(cloudpickle.dumps(_latest()))
