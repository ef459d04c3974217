"""dpl-run from end to end, started from a strange folder with no venv on PATH."""

import json
import os
import socket
import subprocess
import sys

import pytest

from dpl_launcher.runtime.hardware import usable_cores

AWKWARD = ["two words", "it's", '"quoted"', "$HOME", "`id`", "a;b", "", "-np", "*", "é\\n\n"]


def reports(job):
    return sorted(map(json.loads, job.out.splitlines()), key=lambda facts: facts["rank"])


def test_ranks_get_their_place_arguments_and_variables_unchanged(anywhere):
    text = " ".join(AWKWARD)
    options = ["-x", f"A={text}", "-genv", "B", text, "-x", "C", "-wdir", "tmp"]
    environ = {"C": text, "D": text}
    job = anywhere.run(*anywhere.ranks(3), *options, "../hello.py", *AWKWARD, env=environ)
    ranks = reports(job)
    hosts = [anywhere.host_of(rank) for rank in range(3)]
    assert [facts["host"] for facts in ranks] == hosts
    for rank, facts in enumerate(ranks):
        env = facts["env"]
        assert (facts["sum"], facts["argv"]) == (3, AWKWARD)
        assert facts["cwd"] == str(anywhere.folder / "tmp")
        assert [env[name] for name in "ABCD"] == [text] * 4
        assert (env["RANK"], env["WORLD_SIZE"]) == (str(rank), "3")
        assert env["LOCAL_RANK"] == str(hosts[:rank].count(hosts[rank]))
        assert env["LOCAL_WORLD_SIZE"] == str(hosts.count(hosts[rank]))
        assert not {"DPL_SECRET", "DPL_REPORT", "PMI_FD"} & env.keys()
    assert job.err == ""
    assert anywhere.leftovers() == []


def test_ranks_get_torchruns_variables_but_not_the_one_for_its_agents_store(local):
    outer = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "outer"}
    job = local.run("-np", 2, "--max-restarts", 3, "hello.py", env=outer)
    first, second = (facts["env"] for facts in reports(job))
    assert first["TORCHELASTIC_RUN_ID"] == second["TORCHELASTIC_RUN_ID"] != "outer"
    assert "TORCHELASTIC_USE_AGENT_STORE" not in second
    names = "ROLE_RANK ROLE_WORLD_SIZE GROUP_WORLD_SIZE TORCHELASTIC_MAX_RESTARTS"
    assert [second[name] for name in names.split()] == ["1", "2", "1", "3"]


def test_all_ranks_can_meet_at_the_master_address(anywhere):
    script = """
        import os, socket
        from dpl_launcher.runtime.mpi.start import start_mpi
        world, port = start_mpi(), int(os.environ["MASTER_PORT"])
        server = socket.create_server(("", port)) if world.rank == 0 else None
        world.Barrier()
        socket.create_connection((os.environ["MASTER_ADDR"], port))
        world.Barrier()
    """
    anywhere.write("meet.py", script)
    anywhere.run(*anywhere.ranks(2), "meet.py")


def test_ranks_are_pinned_to_their_share_of_the_cores(local):
    if len(usable_cores()) < 2:
        pytest.skip("needs two cores")
    first, second = reports(local.run("--nproc-per-node=2", "python", "hello.py"))
    assert sorted(first["cpus"] + second["cpus"]) == sorted(os.sched_getaffinity(0))
    assert 1 <= int(first["env"]["OMP_NUM_THREADS"]) <= len(first["cpus"])


@pytest.mark.parametrize("option", [["--bind-to", "none"], ["-x", "OMP_NUM_THREADS=4096"]])
def test_the_user_can_have_all_cores(local, option):
    for facts in reports(local.run("-np", 2, *option, "-m", "hello")):
        assert facts["cpus"] == sorted(os.sched_getaffinity(0))
        assert (facts["env"]["OMP_NUM_THREADS"] == "4096") == (option[0] == "-x")


@pytest.mark.parametrize(
    ("option", "value"),
    [([], "0"), (["--no-keep-heap"], None), (["-x", "MALLOC_MMAP_MAX_=9"], "9")],
)
def test_cpu_ranks_keep_their_heap_unless_told_otherwise(local, option, value):
    (facts,) = reports(local.run("--cpu", *option, "hello.py"))
    assert facts["env"].get("MALLOC_MMAP_MAX_") == value


@pytest.mark.parametrize(
    ("option", "own", "seed"),
    [([], "", "0"), ([], "7", "7"), (["-x", "PYTHONHASHSEED=random"], "7", "random")],
)
def test_ranks_share_a_fixed_hash_seed_unless_the_user_sets_one(local, option, own, seed):
    ranks = reports(local.run("-np", 2, *option, "hello.py", env={"PYTHONHASHSEED": own}))
    assert [facts["env"]["PYTHONHASHSEED"] for facts in ranks] == [seed] * 2


def test_without_a_count_there_is_one_rank(local):
    assert [facts["sum"] for facts in reports(local.run("hello.py"))] == [1]


def test_several_programs_share_one_world(local):
    job = local.run("-n", 1, "-env", "K", "v", "hello.py", "a", ":", "-n", 2, "-m", "hello", "b")
    seen = [(facts["sum"], facts["argv"], facts["env"].get("K")) for facts in reports(job)]
    assert seen == [(3, ["a"], "v"), (3, ["b"], None), (3, ["b"], None)]


def test_standard_input_reaches_rank_0_alone(anywhere):
    data = os.urandom(3 << 20)
    (anywhere.folder / "input").write_bytes(data)
    with open(anywhere.folder / "input") as file:
        anywhere.run(*anywhere.ranks(2), "sh", "-c", "cat > copy$RANK", stdin=file)
    assert [(anywhere.folder / f"copy{rank}").read_bytes() for rank in range(2)] == [data, b""]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-np", 0, "hello.py"], "-np 0: must be a whole number of at least 1"),
        (["-np", 10**9, "hello.py"], "past the limit of 256 per host"),
        (["-np", 2, "--show-ranks", "0-2", "true"], "names rank 2, but the last rank is 1"),
        (["-np", 2], "no program to run"),
        (
            ["-np", 2, "absent.py"],
            "cannot start ranks 0-1 on {host}: there is no file {folder}/abs",
        ),
        (["python", "-u", "absent.py"], "there is no file {folder}/absent.py"),
        (["absent"], "found no program absent on PATH"),
        (["-wdir", "absent", "true"], "cannot enter the folder {folder}/absent"),
        (["--mpi", "/bin/true", "true"], "neither 'bundled' nor the mpiexec"),
        (["--mpi-args=-nonsense", "true"], "unrecognized argument nonsense"),
    ],
)
def test_a_job_that_cannot_start_says_why(local, arguments, message):
    job = local.run(*arguments, status=2)
    assert message.format(host=socket.gethostname(), folder=local.folder) in job.err
    assert "Traceback" not in job.err


def test_a_dry_run_prints_the_placement_and_the_command_and_runs_nothing(local):
    job = local.run("--dry-run", "--rsh", "true", "-H", "a:2,b:1", "--mca", "x", 1, "touch", "ran")
    assert "Ranks: 3\n  0-1 on a\n  2 on b\n" in job.out
    assert f"Command: {sys.prefix}/bin/mpiexec -f HOSTFILE" in job.out
    assert "note: --mca x has no effect on MPICH" in job.err
    assert not (local.folder / "ran").exists()


def test_help_and_version(local):
    text = local.run("--help").out
    assert text.split()[:4] == ["dpl-run", "-np", "4", "train.py"]
    for option in ("--stall-timeout SECONDS", "--nnodes N", "--node-rank K", "--master-port PORT"):
        assert option in text
    assert local.run("-V").out.startswith("dpl-run 0.")


def test_the_launcher_never_imports_torch():
    code = "import dpl_launcher.cli, dpl_launcher.agent.shim, dpl_launcher.runtime.runner"
    code += "; import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "dpl", "mpi4py"} & set(modules)
