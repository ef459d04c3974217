"""Makes sure that the transfers on which a saved state rests have succeeded on all ranks.

One rank cannot know that alone. When a rank aborts NCCL, its kernel skips its copies but still
tells its neighbours that their data has come, so their kernels end as if all were well. A rank
that has aborted never comes to another round, though. So each rank waits for its own transfers to
end, and the ranks then meet once more.
"""

from dpl.comm import world
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.gpu.watchdog import NcclWatchdog

KIND = "confirmation of GPU transfers"


def watchdog() -> NcclWatchdog | None:
    """Returns None on all ranks unless the job uses NCCL. Other backends raise as they fail."""
    gpu = world.engine().gpu
    return gpu.watchdog if gpu else None


def confirm_transfers(scheduler: GroupScheduler | None = None) -> None:
    """Raises unless all transfers so far are valid. Under NCCL it is collective, over the job."""
    if watchdog() is not None:
        (scheduler or world.scheduler_of(None)).run(confirmation())


def confirmation() -> Operation:
    """Waits for this rank's transfers, and returns its part in the round that follows."""
    owner = watchdog()
    assert owner is not None
    ended = owner.await_transfers()

    def run(comm: Communicator, all_metadata: AllMetadata) -> None:
        owner.confirmed = ended

    operation = Operation(Header(KIND, KIND), run)
    operation.on_host = True
    operation.advice = "Every rank must save, or call save_on_failure(), at the same step."
    return operation
