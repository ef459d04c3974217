"""Runs a test's body on every rank of a real job, which many tests share.

    @on_ranks("2-shm", "3-mpi", "2+1")      # with no arguments: 2 and 3 ranks on both backends
    def test_sum():
        assert dpl.allreduce(torch.ones(1)) == dpl.size()

A set-up is a layout and, after a dash, a backend. "2+1" is two hosts with that many ranks.
These run on CPUs. Further backends put dpl.device() on a GPU, with and without NCCL: "sim" and
"staged" on a simulated one (tests/support/double), "gpu" and "gpu-staged" on CUDA's, which the
ranks share if there are too few. "gpu-expandable" is "gpu" with torch's expandable segments.
`pytest -m real_gpus` selects those three, and scripts/mock-gpus runs them without a GPU.
"torchrun", "gloo" and "torchrun-sim" are started by torchrun, and have no MPI.

The default run takes one of a test's set-ups from each row of `_USUAL`. The others, and those that
the test gives as `slow=`, are marked slow.

Each layout is launched once, with rank_server.py as its program, and ends after its last test. Each
test gets a fresh dpl.init(), the seed 0, and its arguments by pickling. On the "gpu" set-ups it may
get the engine of the test before, with its communicator: see engines.py. The mark `fresh_engine`
prevents that.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import subprocess
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle
import pytest

from support import double
from support.hosts import DPL_RUN, TwoHosts, needs_hosts
from support.torchrun import kill_tree, torchrun_commands

ONE_HOST = ("2-shm", "2-mpi", "3-shm", "3-mpi", "3-gloo")
TWO_HOSTS = ("1+1", "2+2", "2+1", "2+1-torchrun")
SIMULATED = ("3-sim", "3-staged")
ON_GPUS = (*SIMULATED, "2-gpu", "2-gpu-staged")
# For each of these: the kind of job, and what dpl.init() is asked for.
_BACKENDS = {
    "torchrun": ("torchrun", "auto"),
    "gloo": ("torchrun", "gloo"),
    "torchrun-sim": ("torchrun-sim", "nccl"),
    "sim": ("sim", "nccl"),
    "staged": ("sim", "shm"),
    "gpu": ("gpu", "nccl"),
    "gpu-staged": ("gpu", "shm"),
    "gpu-expandable": ("gpu-expandable", "nccl"),
}
# One row for each way in which data travels, with the preferred set-up first. A rank takes seconds
# to start, so think twice before naming another layout here.
_USUAL = (
    ("1",),
    ("3-shm", "2-shm"),
    ("2-mpi", "3-mpi"),
    ("2+1",),
    ("3-sim",),
    ("3-staged",),
    ("2-gpu", "3-gpu"),
)
_SERVER = str(Path(__file__).with_name("rank_server.py"))
ON_MOCKS = "CUDA_MOCK" in os.environ  # under scripts/mock-gpus
START_SECONDS = 180
TEST_SECONDS = 120


def on_ranks(*setups, slow=()):
    return pytest.mark.on_ranks(*(setups or ONE_HOST), slow=slow)


def as_parameters(*setups, slow=()):
    """The set-ups for pytest's parametrize, with the marks that select them."""
    usual = {next((setup for setup in row if setup in setups), None) for row in _USUAL}
    parameters = []
    for setup in (*setups, *slow):
        marks = [] if setup in usual else [pytest.mark.slow, pytest.mark.further_setup]
        marks += [pytest.mark.real_gpus] * resolve(setup)[1].startswith("gpu")
        marks += [pytest.mark.staged] * setup.endswith("staged")
        parameters.append(pytest.param(setup, marks=marks))
    return parameters


def resolve(setup):
    """A set-up's layout, kind of job (as "cpu" or "sim") and backend. The first two name a job."""
    layout, _, backend = setup.partition("-")
    hardware, backend = _BACKENDS.get(backend, ("cpu", backend or "auto"))
    return layout, hardware, backend


def wait_for(path):
    while not path.exists():
        time.sleep(0.02)


class Job:
    """The ranks of one layout, waiting for tests."""

    def __init__(self, layout, hardware, folder, option):
        self._cleanup = contextlib.ExitStack()
        self._log = folder / "output"
        self._log_read = 0
        try:
            self._start(layout, hardware, folder, option)
        except BaseException:
            self.close()
            raise

    def _start(self, layout, hardware, folder, option):
        counts = [int(count) for count in layout.split("+")]
        # Or each rank would hold on to the memory of its largest test.
        program = [option, "--no-keep-heap", _SERVER, str(folder), hardware]
        if hardware == "gpu-expandable":
            program[:0] = "-x", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        hosts = None
        if len(counts) > 1:
            needs_hosts()
            hosts = self._cleanup.enter_context(TwoHosts(folder.parent))
        if hardware.startswith("torchrun"):
            commands = torchrun_commands(counts, program[2:], hosts)
            commands = [["env", "MALLOC_MMAP_MAX_=65536", *command] for command in commands]
        elif hosts:
            commands = [hosts.dpl_run_command("-H", "n1:{},n2:{}".format(*counts), *program)]
        else:
            commands = [[DPL_RUN, "-np", layout, *program]]
        with socket.socket(socket.AF_UNIX) as server, self._log.open("w") as log:
            with contextlib.chdir(folder):  # a socket's path must be short
                server.bind("socket")
            server.listen(sum(counts))
            server.settimeout(0.2)
            self._processes = [
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                for command in commands
            ]
            self._cleanup.callback(self._stop)
            self._ranks, deadline = [], time.monotonic() + START_SECONDS
            while len(self._ranks) < sum(counts):
                ended = any(process.poll() is not None for process in self._processes)
                if ended or time.monotonic() > deadline:
                    raise RuntimeError(f"the job did not start:\n{self.new_output()}")
                with contextlib.suppress(TimeoutError):
                    self._ranks.append(Connection(server.accept()[0].detach()))

    def run(self, path, name, backend, fresh, arguments):
        """Each rank's (rank, outcome, text), or None if the job has died or hangs."""
        request = cloudpickle.dumps((str(path), name, backend, fresh, arguments))
        outcomes, waiting = [], list(self._ranks)
        deadline = time.monotonic() + TEST_SECONDS
        try:
            for rank in self._ranks:
                rank.send_bytes(request)
            while waiting and (ready := wait(waiting, deadline - time.monotonic())):
                outcomes += [rank.recv() for rank in ready]
                waiting = [rank for rank in waiting if rank not in ready]
        except (EOFError, OSError):
            pass
        return None if waiting else sorted(outcomes)

    def new_output(self):
        text = self._log.read_text(errors="replace")
        fresh, self._log_read = text[self._log_read :], len(text)
        return fresh

    def _stop(self):
        for rank in self._ranks:
            rank.close()
        for process in self._processes:
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                kill_tree(process)

    def close(self):
        self._cleanup.close()


class Jobs:
    """The jobs that are up. Each starts when a test first needs it."""

    def __init__(self, tmp_path_factory):
        self._folders, self._jobs = tmp_path_factory, {}

    resolve = staticmethod(resolve)

    def prepare(self, hardware, folder):
        """Skips the test if the hardware cannot be had. Returns dpl-run's option for it."""
        if hardware.endswith("sim"):
            shutil.copytree(self._built_double(), folder, dirs_exist_ok=True)
        if not hardware.startswith("gpu"):
            return "--cpu"
        import torch

        if not torch.cuda.device_count():
            pytest.skip("needs a GPU, and torch sees none")
        if hardware == "gpu-expandable" and ON_MOCKS:
            pytest.skip("the mocks lack the driver's virtual memory, which these segments need")
        return "--share-gpus"  # which changes nothing where there are enough

    def _built_double(self):
        """The folder of the double's libraries, which the first worker to ask compiles."""
        of_run = self._folders.getbasetemp()
        if "PYTEST_XDIST_WORKER" in os.environ:
            of_run = of_run.parent
        with open(of_run / "double.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (built := of_run / "double").exists():
                double.build(fresh := self._folders.mktemp("building"))
                fresh.rename(built)
        return built

    def run(self, setup, path, name, arguments, fresh=False):
        layout, hardware, backend = resolve(setup)
        if (key := (layout, hardware)) not in self._jobs:
            folder = self._folders.mktemp("job")
            self._jobs[key] = Job(*key, folder, self.prepare(hardware, folder))
        job = self._jobs[key]
        outcomes = job.run(path, name, backend, fresh, arguments)
        if outcomes is None:
            self._jobs.pop(key).close()
            pytest.fail(f"the job died or hung:\n{job.new_output()}", pytrace=False)
        print(job.new_output(), end="")
        for outcome in ("failed", "follows"):  # a PeerError is shown only if nothing explains it
            if texts := [f"rank {r}: {text}" for r, how, text in outcomes if how == outcome]:
                pytest.fail("\n".join(texts), pytrace=False)
        for _, how, text in outcomes:
            if how == "skipped":
                pytest.skip(text)

    def close(self, keys=None):
        """Ends the jobs of these (layout, hardware) pairs, or all."""
        for key in list(self._jobs):
            if keys is None or key in keys:
                self._jobs.pop(key).close()
