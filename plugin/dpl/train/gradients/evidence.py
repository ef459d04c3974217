from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.inquiry import Finding
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.train.history import CallHistory


def find_cause(scheduler: GroupScheduler, comm: Communicator) -> Finding | None:
    history = scheduler.rounds.history
    assert isinstance(history, CallHistory)
    return Finding(text) if (text := history.compare(scheduler, comm)) else None
