"""Jobs that torchrun, mp.spawn or bare variables start, as on Kubernetes."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from support.torchrun import TORCHRUN, free_port, torchrun_commands

MPIEXEC = Path(sys.executable).with_name("mpiexec")
TWO_ON_ONE_HOST = ["trained 0/2 local 0/2 no mpi", "trained 1/2 local 1/2 no mpi"]
THREE_ON_TWO_HOSTS = [
    "trained 0/3 local 0/1 no mpi",
    "trained 1/3 local 0/2 no mpi",
    "trained 2/3 local 1/2 no mpi",
]


def trained(*jobs):
    return sorted(line for job in jobs for line in job.out.splitlines() if "trained" in line)


def place(rank, size, port, master="127.0.0.1"):
    variables = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": master, "MASTER_PORT": port}
    return {name: str(value) for name, value in variables.items()}


def start_bare(where, size, *arguments, env=None):
    """Starts each rank by itself, with nothing to watch them."""
    hosts, port, jobs = getattr(where, "hosts", None), free_port(), []
    for rank in range(size):
        argv = [sys.executable, *arguments]
        argv = hosts.command(where.host_of(rank), *argv) if hosts else argv
        variables = place(rank, size, port, "n1" if hosts else "127.0.0.1")
        jobs.append(where.spawn(argv, variables | (env or {})))
    return jobs


ALL_INTERFACES = """
    import multiprocessing, os, subprocess, sys
    import pytest, psutil, torch, torch.distributed as dist
    import dpl, joined

    def child():
        dpl.init()
        assert dpl.size() == 1

    if __name__ == "__main__":
        if os.environ["RANK"] == "1":
            early = subprocess.run([sys.executable, "-c", "import dpl; dpl.init()"], stderr=-1)
            assert b"has inherited RANK=1 and WORLD_SIZE=2" in early.stderr, early.stderr
        with pytest.raises(dpl.DplError, match="'mpi' is not available.* through Gloo"):
            dpl.init("mpi")
        dpl.init()
        joined.train()
        before = psutil.Process().memory_info().rss
        torch.ones(1 << 25)
        assert psutil.Process().memory_info().rss > before + (1 << 26)  # the heap is kept
        assert not [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        if dpl.rank() == 0:
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
            assert process.exitcode == 0
        for backend in ("dpl", "gloo"):
            dist.init_process_group(backend)
            dist.all_reduce(total := torch.ones(1))
            assert total == 2
            dist.destroy_process_group()
"""


@pytest.mark.slow
def test_under_torchrun(local):
    local.write("all.py", ALL_INTERFACES)
    under_srun = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}  # which must not count
    job = local.spawn(*torchrun_commands([2], ["all.py"]), under_srun).finish()
    assert trained(job) == TWO_ON_ONE_HOST


@pytest.mark.slow
def test_torchrun_counts_and_not_the_mpiexec_that_started_it(local):
    argv = [*TORCHRUN, f"--master-port={free_port()}", "--nproc-per-node=2", "joined.py"]
    assert trained(local.spawn([MPIEXEC, "-n", 1, *argv]).finish()) == TWO_ON_ONE_HOST


RESTARTED = """
    import os, signal, dpl, joined

    def die_once(step):
        if (dpl.rank(), step) == (2, 2) and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

    dpl.init()
    joined.train(checkpoint="state.pt", before_step=die_once)
"""


@pytest.mark.slow
def test_torchrun_restarts_a_job_on_two_hosts(cluster):
    """Its store outlives the first attempt, and still holds all that attempt's keys."""
    cluster.write("restarted.py", RESTARTED)
    commands = torchrun_commands([1, 2], ["--max-restarts=1", "restarted.py"], cluster.hosts)
    jobs = [cluster.spawn(argv) for argv in commands]
    assert trained(*[job.finish() for job in jobs]) == THREE_ON_TWO_HOSTS
    assert (cluster.folder / "died").exists()
    assert re.search(r"PeerError: ranks? (1|2|1, 2) \(on n2\) died while others", jobs[0].err)


SPAWNED = """
    import os, sys
    import pytest, torch.distributed as dist, torch.multiprocessing as mp
    import dpl, joined

    def rank_of_two(rank, how, faulty):
        if how == "variables":
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="localhost")
            os.environ["MASTER_PORT"] = sys.argv[1]
            dpl.init()
        else:
            dist.init_process_group("dpl", how, rank=rank, world_size=2)
        if rank == faulty:
            raise ValueError("the true cause")
        joined.train()
        if dist.is_initialized():
            dist.destroy_process_group()

    if __name__ == "__main__":
        file, tcp = f"file://{os.getcwd()}/store", f"tcp://127.0.0.1:{sys.argv[1]}"
        mp.spawn(rank_of_two, (file, None), 2)
        joined.weights_after(0, on_ranks=False)  # or each fork would import the compiler
        dpl.init()  # a world of one, which the forked ranks must not take for theirs
        for how in (file, tcp, "variables"):
            mp.start_processes(rank_of_two, (how, None), 2, start_method="fork")
        assert not os.path.exists("store")
        for faulty, method in (0, "spawn"), (0, "fork"), (1, "fork"):
            with pytest.raises(mp.ProcessRaisedException, match="ValueError: the true cause"):
                mp.start_processes(rank_of_two, (tcp, faulty), 2, start_method=method)
"""


@pytest.mark.slow
def test_under_mp_spawn(local):
    local.write("spawned.py", SPAWNED)
    job = local.spawn([sys.executable, "spawned.py", free_port()]).finish()
    assert trained(job) == sorted(TWO_ON_ONE_HOST * 4)


FAULTY = """
    import math, os, signal, sys, torch, dpl
    from dpl.comm import world

    fault, faulty = sys.argv[1], int(sys.argv[2])
    dpl.init()
    try:
        dpl.allreduce(torch.ones(1 + (dpl.rank() == faulty)))
    except dpl.MismatchError as error:
        print("mismatch of", error.ranks, flush=True)
    # Only now, since on a busy machine any of the calls above may take that long.
    world.engine()._detector._give_up_after = 2 if fault == "stop" else math.inf
    if fault == "kill after reset":
        dpl.reset()
    if dpl.rank() == faulty:
        if fault == "return":
            sys.exit()
        os.kill(os.getpid(), signal.SIGSTOP if fault == "stop" else signal.SIGKILL)
    dpl.barrier()  # waits
"""
FATES = {
    "kill": "PeerError: {} died while others waited in barrier() at {}",
    "kill after reset": "PeerError: {} died while others waited in barrier() at {}",
    "return": "PeerError: {} ended or called dpl.shutdown() while others waited in barrier() at {}",
    "stop": "StallError: {} did not come within 2 s, while others waited in barrier() at {}",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "size", "fault", "faulty"),
    [
        ("local", 2, "kill", 0),
        ("cluster", 3, "kill", 2),
        ("cluster", 2, "kill", 0),
        ("cluster", 2, "kill after reset", 1),
        ("cluster", 3, "return", 1),
        ("cluster", 3, "stop", 2),
        ("cluster", 2, "stop", 0),
    ],
)
def test_with_no_launcher_every_rank_names_the_fault(request, where, size, fault, faulty):
    where = request.getfixturevalue(where)
    where.write("faulty.py", FAULTY)
    jobs = start_bare(where, size, "faulty.py", fault, faulty)
    culprit = f"rank {faulty} (on {where.host_of(faulty)})"
    expected = FATES[fault].format(culprit, where.line_of("faulty.py", "waits"))
    for job in jobs[:faulty] + jobs[faulty + 1 :]:
        assert expected in job.finish(1).err.replace(f"{where.folder}/", "")
        assert f"mismatch of ({faulty if size > 2 else 1},)" in job.out


@pytest.mark.slow
def test_a_clean_job_on_two_hosts_is_silent(cluster):
    # As Debian has it: on the master, its own name means loopback.
    cluster.hosts.shell("n1", "echo 127.0.1.1 n1 >/tmp/hosts; mount --bind /tmp/hosts /etc/hosts")
    jobs = [job.finish() for job in start_bare(cluster, 2, "joined.py")]
    assert trained(*jobs) == [f"trained {rank}/2 local 0/1 no mpi" for rank in (0, 1)]
    assert [line for job in jobs for line in job.err.splitlines() if "c10d]" not in line] == []


@pytest.mark.slow
def test_a_job_outlives_all_timeouts_and_a_proxy_that_closes_idle_connections(cluster):
    jobs = [job.finish() for job in start_bare(cluster, 3, "aged.py")]
    assert trained(*jobs) == THREE_ON_TWO_HOSTS


OWN_STORE = """
    import os, time, torch.distributed as dist
    import dpl, joined

    class Own(dist.Store):
        # A store in Python, which has no clone() and cannot list its keys.
        inner = dist.FileStore("store", 2)
        def set(self, key, value): self.inner.set(key, value)
        def get(self, key): return self.inner.get(key)
        def add(self, key, amount): return self.inner.add(key, amount)
        def check(self, keys): return self.inner.check(keys)
        def delete_key(self, key): return self.inner.delete_key(key)
        def wait(self, keys, timeout=None):
            while not self.inner.check(keys):
                time.sleep(0.01)

    store = Own()
    dist.init_process_group("dpl", store=store, rank=int(os.environ["OWN_RANK"]), world_size=2)
    joined.train()
    dist.destroy_process_group()
    del store  # dpl still needs it, to end the job
"""


@pytest.mark.slow
def test_a_scripts_own_store(local):
    local.write("own.py", OWN_STORE)
    jobs = [local.spawn([sys.executable, "own.py"], {"OWN_RANK": rank}) for rank in "01"]
    assert trained(*[job.finish() for job in jobs]) == TWO_ON_ONE_HOST


@pytest.mark.slow
def test_a_job_that_meets_on_loopback_listens_nowhere_else(local):
    code = """if True:
        import dpl, psutil, torch
        dpl.init()
        dpl.alltoall(torch.ones(2))  # which connects Gloo
        sockets = psutil.Process().net_connections()
        print(*{each.laddr.ip for each in sockets if each.status == "LISTEN"})
        torch.distributed.init_process_group("gloo")  # shares the store
        dpl.barrier()  # or a rank could close its connections while the other still makes them
        torch.distributed.destroy_process_group()
    """
    for job in start_bare(local, 2, "-c", code):
        assert "127.0.0.1" in job.finish().out.splitlines()


@pytest.mark.slow
def test_drift_in_the_last_step_is_noticed_at_exit(local):
    code = """if True:
        import dpl, torch
        dpl.init()
        model = torch.nn.Linear(1, 1)
        optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        model(torch.ones(1)).backward()
        optimizer.step()
        model.bias.data += dpl.rank()
    """
    first, second = start_bare(local, 2, "-c", code)
    assert "the replicas have drifted apart: at the end" in first.finish(1).err
    second.wait(60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("places", "error"),
    [
        ([(1, 2)], r"rank 0, with the store at 127.0.0.1:\d+ \(Connection refused\), did not join"),
        ([(0, 4)], "StallError: ranks 1-3 did not join the job within 1 s"),
        ([(0, 3), (1, 3), (1, 3)], "more than one process has joined as rank 1"),
        ([(0, 2), (1, 3)], "rank 0: a world size of 2\n  rank 1: a world size of 3"),
    ],
)
def test_ranks_that_make_no_job_are_told_why(local, places, error):
    port, limit = free_port(), {"DPL_STALL_TIMEOUT": "1" if len(places) == 1 else "50"}
    argv = [sys.executable, "joined.py"]
    for job in [local.spawn(argv, place(*each, port) | limit) for each in places]:
        assert re.search(error, job.finish(1).err), job.err


@pytest.mark.slow
def test_the_wait_for_the_others_warns_and_can_be_interrupted(local):
    variables = place(0, 2, free_port()) | {"DPL_STALL_WARNING": "1"}
    job = local.spawn([sys.executable, "joined.py"], variables)
    job.wait_for("rank 0 has waited 1 s for rank 1 to join the job")
    os.kill(job.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in job.finish(-signal.SIGINT).err


@pytest.mark.slow
def test_mpiexec_with_a_port_in_place_of_a_descriptor(local):
    job = local.spawn([MPIEXEC, "-pmi-port", "-n", 2, sys.executable, "joined.py"]).finish()
    assert trained(job) == [line.replace("no mpi", "mpi") for line in TWO_ON_ONE_HOST]
