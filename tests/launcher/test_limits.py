"""A limit of the system gets a report that names it, and leaves nothing behind."""

import mmap
import os
import sys

import pytest

from dpl_launcher.ipc.cleanup import remove_unused
from support.hosts import DPL_RUN

START_MPI = "from dpl_launcher.runtime.mpi.start import start_mpi; start_mpi().Barrier()"
# Root is exempt from `ulimit -u`, so the fault is made in Python.
NO_FORK = """
    import errno, os, sys
    def fork(real=os.fork):
        if sys._getframe(1).f_code.co_filename.endswith(os.environ["NO_FORK_IN"]):
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return real()
    os.fork = fork
"""


def test_a_deleted_working_folder(local):
    line = 'mkdir gone; cd gone; rmdir ../gone; exec "$0" true'
    job = local.spawn(["sh", "-c", line, DPL_RUN]).finish(2)
    assert job.err == f"dpl-run: the working folder {local.folder}/gone has been deleted\n"


@pytest.mark.parametrize("module", ["mpiexec/process.py", "agent/rank_process.py"])
def test_a_failed_fork(local, module):
    folder = local.write("site/sitecustomize.py", NO_FORK).parent
    job = local.run("-np", 2, "true", env={"PYTHONPATH": folder, "NO_FORK_IN": module}, status=2)
    (line,) = job.err.splitlines()
    assert "fork failed, since the limit on processes is reached (`ulimit -u`" in line
    assert local.leftovers() == []


def test_a_long_tmpdir_leaves_room_for_the_sockets_of_loader_workers(local):
    (folder := local.folder / ("x" * 100)).mkdir()
    code = "from multiprocessing.connection import Listener; Listener().close()"
    local.run("python", "-c", code, env={"TMPDIR": folder})


def test_the_reports_line_is_never_in_cython_code(local):
    local.write("train.py", "import numpy\nnumpy.random.choice([])\n")
    assert "raised ValueError at train.py:2\n" in local.run("train.py", status=1).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("shm", "/dev/shm is full"),
        ("descriptors", "it ran out of file descriptors"),
        ("network", "-iface"),
    ],
)
def test_why_mpi_cannot_start(cluster, obstacle, words):
    before = {
        "shm": "os.system('[ $RANK != 1 ] || mount -o remount,size=64k /dev/shm')",
        "descriptors": "import mpi4py, resource; mpi4py.rc.initialize = False; import mpi4py.MPI; "
        "mpi4py.MPI.Get_version(); resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))",
        "network": "os.environ.update(UCX_NET_DEVICES='none0', FI_TCP_IFACE='none0')",
    }[obstacle]
    code = f"import os; {before}; {START_MPI}"
    job = cluster.run(*cluster.ranks(3), sys.executable, "-c", code, status=2)
    report = job.err.rpartition("dpl-run: ")[2]
    assert report.startswith("MPI could not start in rank") and words in report, job.err
    assert cluster.until(lambda: not cluster.leftovers()), cluster.leftovers()


def test_only_files_that_nobody_has_are_swept(tmp_path):
    for name in ("open", "mapped", "unused"):
        (tmp_path / name).write_text("data")
    with open(tmp_path / "mapped", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping, open(tmp_path / "open"):
        remove_unused(map(str, tmp_path.iterdir()))
    assert sorted(os.listdir(tmp_path)) == ["mapped", "open"]
