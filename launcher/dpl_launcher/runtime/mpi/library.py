"""Chooses an MPI: a library and the mpiexec that belongs to it. Shared by dpl-run and init().

In order: DPL_MPI (or --mpi), the MPI that started this process, a site's MPI on PATH, and the
wheel beside this interpreter. Only file names are looked at, since running mpiexec is slow.
"""

import glob
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from dpl_launcher.errors import LaunchError
from dpl_launcher.runtime import env_vars

Family = Literal["MPICH", "Open MPI"]

_LIBRARY_NAMES: dict[Family, tuple[str, ...]] = {
    "MPICH": ("libmpi.so.12", "libmpich.so.12"),
    "Open MPI": ("libmpi.so.40",),
}
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/release", "lib/*-linux-gnu")
_DAEMONS: dict[Family, tuple[str, ...]] = {
    "MPICH": ("hydra_pmi_proxy",),
    "Open MPI": ("orted", "orterun", "prted", "prterun", "prte", "ompi_info"),
}


class Mpi(NamedTuple):
    family: Family
    mpiexec: str
    library: str
    reason: str


def choose_mpi(
    environ: Mapping[str, str], choice: str | None = None, family: Family | None = None
) -> Mpi:
    """Returns the MPI to use, or raises LaunchError.

    `family` is given inside a rank, whose launcher can start only that family's library.
    """
    choice = choice or environ.get(env_vars.MPI)
    if choice:
        return _named(choice, environ)
    found = []
    for mpi in _candidates(environ, inside_rank=family is not None):
        if family in (None, mpi.family):
            return mpi
        found.append(mpi)
    if found:
        raise LaunchError(
            f"this process was started for {family}, but the only MPI found is {found[0].family} "
            f"({found[0].library}). Start the job with dpl-run, or put the mpiexec of {family} "
            "on PATH or in DPL_MPI"
        )
    raise LaunchError(
        "found no MPI. Run `pip install mpich`, or put your site's mpiexec on PATH or in DPL_MPI"
    )


def _named(choice: str, environ: Mapping[str, str]) -> Mpi:
    if choice == "bundled":
        mpi = next(_bundled(), None)
        if mpi is None:
            raise LaunchError("no MPI is bundled with this interpreter. Run `pip install mpich`")
        return mpi
    folders = [""] if os.sep in choice else os.get_exec_path(environ)
    for folder in folders:
        if mpi := _inspect(os.path.join(folder, choice), "chosen by --mpi or DPL_MPI"):
            return mpi
    raise LaunchError(
        f"--mpi or DPL_MPI is {choice!r}, which is neither 'bundled' nor the mpiexec of an MPICH "
        "or Open MPI with its library in a lib folder beside its bin folder"
    )


def _candidates(environ: Mapping[str, str], inside_rank: bool) -> Iterator[Mpi]:
    if inside_rank:
        for program in _ancestors():
            is_daemon = any(os.path.basename(program) in names for names in _DAEMONS.values())
            if is_daemon and (mpi := _inspect(program, "it started this process")):
                yield mpi
    wheel_folders = {os.path.realpath(folder) for folder in _wheel_folders()}
    for folder in os.get_exec_path(environ):
        if os.path.isabs(folder) and os.path.realpath(folder) not in wheel_folders:
            for name in ("mpiexec", "mpirun"):
                if mpi := _inspect(os.path.join(folder, name), "found on PATH"):
                    yield mpi
    yield from _bundled()


def _wheel_folders() -> list[str]:
    """Returns where pip puts programs: this environment, and the user's base outside a venv."""
    prefixes = [sys.prefix]
    site = sys.modules.get("site")
    if site and site.ENABLE_USER_SITE:
        prefixes.append(site.getuserbase())
    if sys.prefix == "/usr":  # Debian's pip installs below /usr/local; /usr/bin is the site's.
        prefixes[0] = "/usr/local"
    return [os.path.join(prefix, "bin") for prefix in prefixes]


def _bundled() -> Iterator[Mpi]:
    for folder in _wheel_folders():
        if mpi := _inspect(os.path.join(folder, "mpiexec"), "installed beside dpl"):
            yield mpi


def _ancestors() -> Iterator[str]:
    pid = os.getppid()
    while pid > 1:
        try:
            yield os.readlink(f"/proc/{pid}/exe")
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
        except OSError:
            return


def _inspect(program: str, reason: str) -> Mpi | None:
    if not (os.path.isfile(program) and os.access(program, os.X_OK)):
        return None
    folder, name = os.path.split(os.path.realpath(program))
    # Debian keeps both families in /usr/bin, so the program's own name decides where it can.
    families = [family for family, names in _DAEMONS.items() if name in names]
    if "hydra" in name or "mpich" in name:
        families = ["MPICH"]
    elif "openmpi" in name:
        families = ["Open MPI"]
    families = families or [
        family
        for family, names in _DAEMONS.items()
        if any(os.path.exists(os.path.join(folder, daemon)) for daemon in names)
    ]
    prefix = glob.escape(os.path.dirname(folder))
    for family in families:
        for library_folder in _LIBRARY_FOLDERS:
            for library in _LIBRARY_NAMES[family]:
                for path in glob.glob(f"{prefix}/{library_folder}/{library}"):
                    if os.path.exists(path):
                        return Mpi(family, os.path.abspath(program), path, reason)
    return None
