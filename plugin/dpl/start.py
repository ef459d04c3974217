"""Implements dpl.init, which starts each layer in turn."""

import os

from dpl import end
from dpl.comm import world
from dpl.comm.job import ExitCheck, this_job
from dpl.profiling import switches
from dpl.train import group
from dpl.train.draws.switch import switch
from dpl.train.replicas import unwrapped
from dpl_launcher.runtime import env_vars

if env_vars.COMPARE in os.environ:  # already now, since a script may draw its data before init()
    from dpl import compare

    compare.start(os.environ[env_vars.COMPARE])


def init(backend: str = "auto") -> None:
    """Joins the job, and chooses this rank's device.

    Collective. It joins the processes of `dpl-run`, `mpirun`, `srun` or `torchrun`, or those that
    `RANK`, `WORLD_SIZE` and `MASTER_ADDR` describe. Without a launcher the world size is 1.
    A second call changes nothing, and raises if it names another backend.

    Args:
        backend: How data moves: `"auto"`, `"shm"`, `"mpi"`, `"gloo"` or `"nccl"`. With `"auto"`,
            the variable `DPL_BACKEND` decides, if it is set. A backend asked for by name works or
            raises.

    Example:
        dpl.init()
        model = Net().to(dpl.device())
    """
    if not world.start(backend):
        return
    try:
        switches.start()
        group.begin_session()
        switch.begin_session()
        unwrapped.watch()
        this_job().exit_check = ExitCheck(end.report, end.compare)
    except BaseException:
        world.shutdown()
        raise
