"""`dpl.run` from a test and from a script."""

import os
import pty
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import psutil
import pytest
import torch

import dpl
from support.hosts import TwoHosts, needs_hosts
from support.ranks import on_ranks

FACTOR = 3


@dataclass
class Place:
    rank: int
    total: torch.Tensor
    text: str


def place(values):
    """pytest has loaded this module from off the path, so the ranks cannot import it."""
    print("hello from", dpl.rank())
    return Place(dpl.rank(), dpl.allreduce(values * FACTOR), os.environ["TEXT"])


def test_the_results_come_in_rank_order_and_the_output_goes_to_sys_stdout(capsys):
    text = "a=b : $(c) 'd'"
    places = dpl.run(place, torch.ones(2), np=2, env={"TEXT": text}, tag_output=True, timeout=200)
    assert [(type(p), p.rank, p.total.tolist(), p.text) for p in places] == [
        (Place, rank, [6, 6], text) for rank in (0, 1)
    ]
    assert sorted(capsys.readouterr().out.splitlines()) == ["[0] hello from 0", "[1] hello from 1"]


def test_bad_arguments_are_refused_before_any_rank_starts():
    with pytest.raises(TypeError, match="needs a function, not a str"):
        dpl.run("train.py", np=2)
    with pytest.raises(ValueError, match="at least 1"):
        dpl.run(print, np=0)
    with pytest.raises(TypeError, match=r"(?s)cannot pickle.*inside the function"):
        dpl.run(print, threading.Lock(), np=2)
    with pytest.raises(dpl.DplError, match=r"unknown option --stal-timeout.*--stall-timeout"):
        dpl.run(print, np=2, stal_timeout=1)


@on_ranks("2-shm")
def test_a_rank_cannot_start_a_job():
    with pytest.raises(dpl.DplError, match="a rank of one already"):
        dpl.run(print, np=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (threading.Lock, "result cannot be pickled"),
        (lambda: sys.exit(0), "rank 0 ended without returning"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 0 on .* killed by SIGKILL"),
    ],
)
def test_a_rank_that_gives_no_result_is_named(function, message):
    with pytest.raises(dpl.DplError, match=message) as caught:
        dpl.run(function, np=1, timeout=200)
    assert caught.value.ranks == (0,)


WAITING = """
import os, sys, time, dpl
def wait():
    print("pid", os.getpid(), sys.stdout.isatty(), flush=True)
    time.sleep(300)
dpl.run(wait, np=1)
"""


@pytest.mark.slow
def test_a_caller_on_a_terminal_that_is_killed_leaves_nothing_behind(tmp_path):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    caller = subprocess.Popen(
        [sys.executable, "-c", WAITING], stdout=terminal, stderr=terminal, env=environment
    )
    os.close(terminal)
    try:
        with open(screen) as lines:
            _, pid, on_terminal = next(line for line in lines if line.startswith("pid")).split()
            job = psutil.Process(caller.pid).children(recursive=True)
            assert on_terminal == "True" and int(pid) in [process.pid for process in job]
            assert list(tmp_path.glob(".dpl-*"))
            caller.kill()
    finally:
        caller.kill()
        caller.wait()
    deadline = time.monotonic() + 60
    while any(map(is_running, job)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [process for process in job if is_running(process)] == []
    assert list(tmp_path.iterdir()) == []


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


ON_TWO_HOSTS = """
import socket, sys, dpl
print(dpl.run(socket.gethostname, np=2, hosts=["n1:1", "n2:1"], rsh=sys.argv[1]))
"""


@pytest.mark.slow
def test_on_two_hosts_the_call_passes_through_the_shared_folder(tmp_path):
    needs_hosts()
    with TwoHosts(tmp_path, setup="mount -t tmpfs none /var/tmp") as hosts:
        before = set(tmp_path.iterdir())
        program = "env", "TMPDIR=/var/tmp", sys.executable, "-c", ON_TWO_HOSTS, hosts.rsh
        job = subprocess.run(hosts.command("n1", *program), capture_output=True, timeout=200)
        assert job.stdout == b"['n1', 'n2']\n", job.stderr
        assert set(tmp_path.iterdir()) == before
