"""Reads and hides the variables in which mpiexec and srun tell a process its rank."""

from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

from dpl_launcher.runtime import env_vars
from dpl_launcher.runtime.mpi.library import Family

_CONNECTION_PREFIXES = (
    "PMI_",
    "PMIX_",
    "OMPI_COMM_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_",
    "MPI_LOCAL",
)
# Other starters: the variables for the rank and the size, and the family of their MPI.
_OTHERS: tuple[tuple[str, str, str, Family], ...] = (
    ("Cray's PALS", "PALS_RANKID", "", "MPICH"),
    ("Cray's aprun", "ALPS_APP_PE", "", "MPICH"),
    ("MVAPICH's mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MPICH"),
    ("MPICH's mpiexec", "PMI_ID", "PMI_SIZE", "MPICH"),  # with -pmi-port
    ("a PMI launcher", "PMI_RANK", "", "MPICH"),
    ("a PMIx launcher", "PMIX_RANK", "", "Open MPI"),
)


class Launch(NamedTuple):
    starter: str
    rank: int
    size: int  # 0 if the starter does not tell
    family: Family | None  # whose library can connect to this starter, if that is known


def read_launch(environ: Mapping[str, str]) -> Launch | None:
    """Returns this process's rank and world size, or None if no launcher started it."""
    if "OMPI_COMM_WORLD_SIZE" in environ:
        rank, size = environ["OMPI_COMM_WORLD_RANK"], environ["OMPI_COMM_WORLD_SIZE"]
        return Launch("Open MPI's mpiexec", int(rank), int(size), "Open MPI")
    if "PMI_SIZE" in environ and "PMI_RANK" in environ:
        starter = "MPICH's mpiexec" if "MPI_LOCALRANKID" in environ else "srun"
        return Launch(starter, int(environ["PMI_RANK"]), int(environ["PMI_SIZE"]), "MPICH")
    other = _other_launch(environ)
    # Last, since under mpiexec these describe its daemon. A batch script has no step.
    if "SLURM_STEP_NUM_TASKS" in environ and not is_step_taken(environ):
        rank, size = environ.get("SLURM_PROCID", "0"), environ["SLURM_STEP_NUM_TASKS"]
        if other is None or (other.rank == int(rank) and "PMI_ID" not in environ):
            family: Family | None = "Open MPI" if "PMIX_RANK" in environ else None
            return Launch("srun", int(rank), int(size), family)
    return other


def _other_launch(environ: Mapping[str, str]) -> Launch | None:
    for starter, rank, size, family in _OTHERS:
        if rank in environ and not is_taken(environ, int(environ[rank])):
            return Launch(starter, int(environ[rank]), int(environ.get(size, 0)), family)
    return None


def take_rank(environ: MutableMapping[str, str], rank: int, size: int) -> None:
    """Marks a rank as this process's, so that children which inherit its variables run alone."""
    hide_launch(environ)
    environ[env_vars.RANK_TAKEN] = f"{rank}:{size}:{_run_id(environ)}"


def is_taken(environ: Mapping[str, str], rank: int, size: int = 0) -> bool:
    match environ.get(env_vars.RANK_TAKEN, "").split(":", 2):
        case [taken, among, run_id] if run_id == _run_id(environ):
            return taken == str(rank) and (not size or among == str(size))
    return False


def _run_id(environ: Mapping[str, str]) -> str:
    return environ.get("TORCHELASTIC_RUN_ID", "")


def hide_launch(environ: MutableMapping[str, str]) -> None:
    """Hides the launcher's variables, so that children started with `environ` are worlds of one."""
    for name in list(environ):
        if name.startswith(_CONNECTION_PREFIXES) and not name.startswith("PMIX_MCA_"):
            del environ[name]
    if "SLURM_STEP_NUM_TASKS" in environ:  # Slurm's variables are the user's to read, so they stay
        environ[env_vars.SLURM_STEP_TAKEN] = _step(environ)


def is_step_taken(environ: Mapping[str, str]) -> bool:
    """Tells whether this process has merely inherited the variables of srun's step, from a rank."""
    return environ.get(env_vars.SLURM_STEP_TAKEN) == _step(environ)


def _step(environ: Mapping[str, str]) -> str:
    return f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
