"""Tight limits are raised where they can be, and named in one line where they cannot."""

import sys
from resource import RLIMIT_NPROC

import pytest

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.table import parse_options
from dpl_launcher.plan.job import plan_job
from dpl_launcher.plan.needs import check_limits
from support.hosts import DPL_RUN, needs_hosts

BARRIER = "from dpl_launcher.runtime.mpi.start import start_mpi; start_mpi().barrier()"


def test_a_hard_limit_that_is_too_low_is_refused_before_any_host_is_reached(local):
    shell = local.write("rsh", "#!/bin/sh\ntouch reached\n")
    argv = ["prlimit", "--nofile=28", DPL_RUN, "--rsh", shell, "-H", "n2:24", "true"]
    assert local.spawn(argv).finish(2).err == (
        "dpl-run: this job needs 45 open files, but the hard limit (ulimit -Hn) is 28\n"
    )
    assert not (local.folder / "reached").exists()


def test_a_process_limit_that_is_too_low_is_refused(monkeypatch):
    monkeypatch.setattr("os.getuid", lambda: 54321)  # a user who runs nothing
    monkeypatch.setattr("resource.getrlimit", lambda kind: (9 if kind == RLIMIT_NPROC else 99, 99))
    check_limits(plan_job(parse_options(["-np", "2", "true"]), {}))
    with pytest.raises(LaunchError, match=r"needs 12 more processes .*\(ulimit -u\) is 9"):
        check_limits(plan_job(parse_options(["-np", "3", "true"]), {}))


def test_a_shim_that_cannot_fork_names_the_limit(local):
    no_fork = """
        import errno, os, sys
        def fork():  # the kernel's answer under `ulimit -u`, from which root is exempt
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        if "dpl_launcher.agent.shim" in sys.orig_argv:
            os.fork = fork
    """
    folder = local.write("site/sitecustomize.py", no_fork).parent
    (line,) = local.run("-np", 2, "true", env={"PYTHONPATH": folder}, status=2).err.splitlines()
    assert "fork failed, since the limit on processes is reached" in line
    assert local.until(lambda: not local.leftovers()), local.leftovers()


def test_a_missing_dev_shm_is_named(local):
    needs_hosts()
    bare = "mount -t tmpfs tmpfs /dev && for n in null:3 urandom:9; do"
    bare += ' mknod -m 666 /dev/${n%:*} c 1 ${n#*:}; done && exec "$@"'
    argv = [
        "unshare",
        "-m",
        "sh",
        "-c",
        bare,
        "sh",
        DPL_RUN,
        "-np",
        2,
        sys.executable,
        "-c",
        BARRIER,
    ]
    (line,) = local.spawn(argv).finish(2).err.splitlines()
    assert "/dev/shm is missing" in line


@pytest.mark.slow
def test_the_soft_limit_is_raised_for_remote_daemons_and_ranks(make_cluster):
    cluster = make_cluster("ulimit -Sn 24")  # too few for a daemon of 6 ranks, and for any rank
    cluster.run("-H", "n1:1,n2:6", "python", "-c", BARRIER)


@pytest.mark.slow
def test_a_remote_hard_limit_is_named_with_its_host(make_cluster):
    cluster = make_cluster("ulimit -n 36")
    assert cluster.run("-H", "n1:6,n2:1", "true", status=2).err.splitlines()[0] == (
        "dpl-run: cannot start on n2: this job needs 44 open files, but the hard limit "
        "(ulimit -Hn) is 36"
    )
