"""dpl-run --status, on real jobs. Each test names its own job, since other tests run theirs too."""

import json
import os
import re
import signal
import socket
import subprocess

import psutil
import pytest

from dpl_launcher import cli
from dpl_launcher.status import query
from dpl_launcher.status.view import describe_jobs
from dpl_launcher.supervisor.status_server import list_jobs
from support.hosts import DPL_RUN

TRAINING = """
    import pathlib, time, torch, dpl
    from dpl_launcher.runtime.accounting import ledger
    from torch.nn.utils.rnn import pad_sequence

    def slow(part):
        return pathlib.Path(f"slow-{part}").exists()

    def collate(samples):
        time.sleep(0.2 * slow("loader"))  # loads
        return pad_sequence(samples, batch_first=True)

    dpl.init()
    model = torch.nn.Linear(1, 1)
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0), model)
    lengths = [2, 4, 2, 4]
    samples = [torch.ones(length, 1) for length in lengths]
    loader = dpl.MicrobatchLoader(samples, 4, lengths=lengths, collate_fn=collate, pass_cost=0.0)
    ledger.RECENT_SECONDS = 0.5  # so that a change shows soon
    while True:
        for batch in loader:
            time.sleep(0.2 * (slow("rank") and dpl.rank() == 1))
            while slow("forever") and dpl.rank() == 1:
                time.sleep(0.2)  # hangs
            for x in batch:
                model(x).mean().backward()  # backward
            optimizer.step()
"""


def status_once(place, job, condition):
    """Asks until the job's record meets the condition, and returns that record."""
    seen = []

    def is_met():
        assert job.poll() is None, job.err
        seen[:] = query.ask_jobs(job.pid)
        return seen and seen[0]["ranks"] and condition(seen[0])

    assert place.until(is_met), seen
    return seen[0]


def states(record):
    return [rank["state"] for rank in record["ranks"]]


def found(record):
    return {finding["kind"]: finding for finding in record["findings"]}


@pytest.mark.slow
def test_a_job_whose_ranks_hang_in_every_way_and_that_is_then_killed(local, capsys):
    job = local.start("-np", 3, "hanging.py", "a b").wait_for("hanging", 3)
    lines = [local.line_of("hanging.py", marker) for marker in ("waits", "holds the GIL", "waits")]
    record = status_once(local, job, lambda r: [rank["line"] for rank in r["ranks"]] == lines)
    assert (record["command"], record["folder"]) == ("hanging.py 'a b'", str(local.folder))
    assert states(record) == ["waiting", "compute", "waiting"]
    assert [(rank["step"], rank["memory"] > 1 << 20) for rank in record["ranks"]] == [(7, True)] * 3
    text = describe_jobs([record], with_stacks=True)
    assert f"waiting for other ranks at {lines[0]}" in text and f"computing at {lines[1]}" in text
    assert re.search(r"ranks 0, 2:\n.*\n +time.sleep\(600\).*\n  rank 1:\n.*\n +ctypes", text), text

    family = psutil.Process(job.pid).children(recursive=True)
    (last,) = (process for process in family if process.environ().get("RANK") == "2")
    last.suspend()
    record = status_once(local, job, lambda r: states(r) == ["waiting", "compute", "stopped"])
    assert record["ranks"][2]["step"] == 7

    assert cli.main(["--json", "--status", str(job.pid)]) == 0
    assert [each["pid"] for each in json.loads(capsys.readouterr().out)] == [job.pid]
    assert job.pid in list_jobs().values()
    assert not [c for c in psutil.Process(job.pid).net_connections() if c.status == "LISTEN"]

    viewer = local.start("--status", job.pid, "--watch").wait_for(f"job {job.pid}:", 2)
    job.kill()
    viewer.finish()
    assert job.pid not in list_jobs().values()
    assert local.until(lambda: not local.leftovers()), local.leftovers()


def test_a_program_without_dpl_and_a_suspended_job(local, monkeypatch):
    job = local.start("sleep", 600)
    record = status_once(local, job, lambda r: states(r) == ["running"])
    assert record["ranks"][0]["step"] is None
    assert "no Python stack is available" in describe_jobs([record], with_stacks=True)
    job.send_signal(signal.SIGSTOP)
    assert local.until(lambda: psutil.Process(job.pid).status() == "stopped")
    with monkeypatch.context() as patch:
        patch.setattr(query, "_TIME_TO_ANSWER", 0.1)
        assert "does not answer" in describe_jobs(query.ask_jobs(job.pid), with_stacks=False)
    job.send_signal(signal.SIGCONT)
    status_once(local, job, lambda r: states(r) == ["running"])


def test_asking_does_not_cut_a_system_call_short(local):
    program = """
        import ctypes
        print("pausing", flush=True)
        while True:
            ctypes.CDLL(None).pause()  # pauses
            print("cut short", flush=True)
    """
    job = local.start(local.write("pause.py", program)).wait_for("pausing")
    line = local.line_of("pause.py", "pauses")
    cuts = [0]

    def is_undisturbed(record):  # a rank that is very slow to answer does get a signal
        cuts.append(job.out.count("cut short"))
        return record["ranks"][0]["line"] == line and cuts[-1] == cuts[-2]

    for _ in range(3):
        status_once(local, job, is_undisturbed)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to act as a second user")
def test_only_the_owner_is_answered(local):
    job = local.start("sleep", 600)
    status_once(local, job, lambda r: True)
    (address,) = (address for address, pid in list_jobs().items() if pid == job.pid)
    if (child := os.fork()) == 0:
        try:
            os.setuid(54321)
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(address)
                os._exit(bool(connection.recv(1) or list_jobs() or query._connect(address)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    status_once(local, job, lambda r: True)


def test_with_no_process_id_all_jobs_show(local):
    """In a network namespace of its own, where no other test has a job."""
    if subprocess.run(["unshare", "-n", "ip", "link", "set", "lo", "up"]).returncode:
        pytest.skip("network namespaces are not allowed here")
    script = f"""
        ip link set lo up
        {DPL_RUN} --status
        {DPL_RUN} sleep 601 & first=$!
        {DPL_RUN} sleep 602 & second=$!
        until [ "$(grep -c @dpl-run/ /proc/net/unix)" = 2 ]; do sleep 0.05; done
        until {DPL_RUN} --status | tee view | grep -c ': sleep' | grep -q 2; do :; done
        kill $first $second; wait; cat view
    """
    lines = local.spawn(["unshare", "-n", "sh", "-c", script]).finish().out.splitlines()
    assert lines[0] == "You have no running dpl-run on this host."
    assert sorted(re.findall(r"job \d+: (sleep \d+)", "\n".join(lines))) == [
        "sleep 601",
        "sleep 602",
    ]


def test_each_hosts_dpl_run_answers_and_node_0_for_all(local):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    common = "--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "127.0.0.1"
    first, second = (
        local.start(*common, "--master-port", port, "--node-rank", node, "hanging.py")
        for node in range(2)
    )
    status_once(local, first, lambda r: states(r) == ["waiting", "compute"])
    record = status_once(local, second, lambda r: states(r) == ["compute"])
    assert "node 0 shows the whole job" in describe_jobs([record], with_stacks=False)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--status", "1"], "process 1 is no running dpl-run of yours"),
        (["--status=me"], "must be a whole number"),
        (["--status", "train.py"], "--status takes no program"),
        (["--watch", "train.py"], "--watch goes with --status"),
    ],
)
def test_bad_arguments(arguments, complaint, capsys):
    assert cli.main(arguments) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.slow
def test_a_slow_rank_a_slow_loader_and_a_hang_in_training(local):
    (slow := local.folder / "slow-rank").touch()
    job = local.start("-np", 2, "--oversubscribe", local.write("train.py", TRAINING))

    def has_straggler(record):
        straggler = found(record).get("straggler", {"text": ""})
        return "balance=True" in straggler["text"] and straggler["ranks"] == [1]

    record = status_once(local, job, has_straggler)
    assert [rank["share"] for rank in record["ranks"]] == [0.5, 0.5]
    assert all(0 < rank["steps_per_second"] <= 5 for rank in record["ranks"][1:])

    slow = slow.rename(local.folder / "slow-loader")
    line = local.line_of("train.py", "loads")
    status_once(local, job, lambda r: "loader" in found(r) and not has_straggler(r))
    first = {"state": "loading", "line": line}
    status_once(local, job, lambda r: first.items() <= r["ranks"][0].items())

    slow.rename(local.folder / "slow-forever")
    line = local.line_of("train.py", "hangs")
    status_once(local, job, lambda r: r["ranks"][1]["line"] == line)
    status_once(local, job, lambda r: "No step has ended" in describe_jobs([r], False))
    status_once(local, job, lambda r: states(r) == ["waiting", "compute"])
    record = status_once(local, job, lambda r: "straggler" in found(r))
    assert (found(record)["straggler"]["ranks"], has_straggler(record)) == ([1], False)
    job.terminate()
    job.finish(143)
    assert job.pid not in list_jobs().values()
