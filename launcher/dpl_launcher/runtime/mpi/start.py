"""Starts MPI inside a rank, with the library that matches whatever launched it."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import cleanup
from dpl_launcher.runtime import env_vars, reporting
from dpl_launcher.runtime.mpi import libfabric
from dpl_launcher.runtime.mpi.library import choose_mpi
from dpl_launcher.runtime.mpi.rank_variables import Launch, hide_launch, read_launch, take_rank

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = ["LaunchError", "start_mpi"]

_owner: int | None = None  # the process that started MPI; its forked children inherit this


def start_mpi() -> MPI.Intracomm | None:
    """Starts MPI, and returns COMM_WORLD, or None in a world of one. May be called again."""
    global _owner
    reporting.attach()
    if _owner is None:
        launch = read_launch(os.environ)
        if launch is None or launch.size == 1:
            hide_launch(os.environ)
            return None
        _initialise(launch)
        take_rank(os.environ, launch.rank, sys.modules["mpi4py.MPI"].COMM_WORLD.size)
        _owner = os.getpid()
        if not reporting.supervised():
            _abort_on_uncaught_exception()
    if _owner != os.getpid():
        return None

    from mpi4py import MPI

    if MPI.Is_finalized():
        raise LaunchError("the script has finalised MPI, which cannot be started a second time")
    return MPI.COMM_WORLD


def _initialise(launch: Launch) -> None:
    if "mpi4py.MPI" not in sys.modules:
        _select_library(launch)
        try:
            with libfabric.kept_private():
                importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError) as error:
            raise LaunchError(f"cannot load the MPI library: {error}. {_remedy(launch)}") from None

    from mpi4py import MPI

    vendor = MPI.get_vendor()[0]
    library = f"{vendor} ({os.environ.get('MPI4PY_LIBMPI', 'found by mpi4py')})"
    if not MPI.Is_initialized():
        # The wrong library would abort inside MPI_Init, with no word of the remedy.
        if launch.starter != "srun" and (vendor == "Open MPI") != (launch.family == "Open MPI"):
            raise LaunchError(
                f"{launch.starter} started this job, but the MPI library is {library}. "
                + _remedy(launch)
            )
        reporting.send("joining")
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
        MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_RETURN)
        MPI.COMM_SELF.Set_errhandler(MPI.ERRORS_RETURN)
        atexit.register(_finalise, os.getpid())
    reporting.send("joined", segments=list(cleanup.mpi_segments(os.getpid())))
    if not _sees_all(launch, MPI.COMM_WORLD.size):
        raise LaunchError(
            f"{launch.starter} started {launch.size or 'several'} ranks, but the MPI library "
            f"{library} sees {MPI.COMM_WORLD.size}: each rank would train alone. {_remedy(launch)}"
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise LaunchError(
            f"dpl needs MPI_THREAD_MULTIPLE, which {library} was not initialised with. Leave "
            "mpi4py.rc.thread_level alone, or choose another MPI with DPL_MPI=bundled"
        )


def _sees_all(launch: Launch, size: int) -> bool:
    if launch.size:
        return size == launch.size
    local_sizes = (int(os.environ.get(name, 1)) for name in ("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"))
    return size >= max(launch.rank + 1, *local_sizes)


def _select_library(launch: Launch) -> None:
    import mpi4py

    mpi4py.rc.initialize = False
    mpi4py.rc.finalize = False  # mpi4py would finalise in forked children too
    if "MPI4PY_LIBMPI" in os.environ:
        return
    try:
        os.environ["MPI4PY_LIBMPI"] = choose_mpi(os.environ, family=launch.family).library
    except LaunchError as error:
        if launch.starter != "srun":
            raise
        # Sites that start ranks only by srun may have a library and no mpiexec.
        if launch.family == "Open MPI" or env_vars.MPI in os.environ:
            raise LaunchError(f"{error}. {_remedy(launch)}") from None


def _remedy(launch: Launch) -> str:
    if launch.starter == "srun":
        return (
            "Use `srun --mpi=pmi2` with MPICH, `srun --mpi=pmix` with Open MPI, or dpl-run; or set "
            "RANK, WORLD_SIZE and MASTER_ADDR, to join without MPI"
        )
    return (
        "Start the job with dpl-run, or with the mpiexec of that library. If the script imports "
        "mpi4py.MPI, call dpl.init() before that, so that dpl can choose the library"
    )


def _finalise(owner: int) -> None:
    from mpi4py import MPI

    # After a failure the peers never arrive, and finalising would wait for them.
    if os.getpid() == owner and not reporting.has_failed():
        if not MPI.Is_finalized():
            MPI.Finalize()
        reporting.send("finalised")


def _abort_on_uncaught_exception() -> None:
    print_exception = sys.excepthook

    def abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        from mpi4py import MPI

        print_exception(kind, error, trace)
        if os.getpid() != _owner or MPI.Is_finalized():
            return
        reporting.flush_output()
        cleanup.remove(cleanup.mpi_segments(os.getpid()) | cleanup.hydra_files(os.getppid()))
        time.sleep(0.1)  # An abort makes mpiexec drop output that it has not yet passed on.
        MPI.COMM_WORLD.Abort(reporting.exit_status(error))
        os._exit(reporting.exit_status(error))  # MPICH's abort returns

    sys.excepthook = abort
