"""One dpl-run on each host: the leader on node 0 with its followers."""

import json
import signal
import socket
import subprocess
import time

import psutil
import pytest

from dpl_launcher.ipc import auth
from dpl_launcher.options.table import parse_options
from dpl_launcher.supervisor.nodes import node_protocol
from support.hosts import DPL_RUN

SECRET = {"DPL_JOB_SECRET": "a secret"}
SLEEP = "import time; print('running'); time.sleep(600)"


class Nodes:
    """Starts node 0 on n1 and the others on n2, or all of them on this machine."""

    def __init__(self, place):
        self.place = place
        self.hosts = getattr(place, "hosts", None)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start(self, node, code, *options, total=2, env=SECRET, address=None, **more):
        address = address or ("n1" if self.hosts else "127.0.0.1")
        argv = [DPL_RUN, "--nnodes", total, "--node-rank", node, "--master-addr", address]
        argv += ["--master-port", self.port, *options, "python", "-c", code]
        if self.hosts:
            argv = self.hosts.command("n2" if node else "n1", *argv)
        return self.place.spawn(argv, env=env, **more)

    def both(self, code, *options):
        return [self.start(node, code, *options) for node in (0, 1)]

    def running(self, code, *options):
        return [job.wait_for("running") for job in self.both(code, *options)]

    def finish(self, jobs, status=0):
        for job in jobs:
            job.finish(status)
        assert self.place.until(lambda: not self.place.leftovers()), self.place.leftovers()
        return jobs

    def call(self, number, secret):
        """Connects as a follower would."""
        deadline = time.monotonic() + 60
        while True:
            try:
                return auth.call("127.0.0.1", self.port, secret, number, 60)
            except ConnectionRefusedError:
                assert time.monotonic() < deadline
                time.sleep(0.02)


@pytest.fixture
def nodes(anywhere):
    return Nodes(anywhere)


@pytest.fixture
def here(local):
    return Nodes(local)


@pytest.fixture
def apart(cluster):
    return Nodes(cluster)


def test_each_host_runs_its_own_command_line_in_one_job(nodes):
    code = "import json, os; print(json.dumps(dict(os.environ, CODE='%s')))"
    logs = "--output-filename", "logs"
    second = nodes.start(1, code % "second", "-N", 2, "-x", "OWN=second", *logs)
    first = nodes.start(0, code % "first", "-x", "ONLY_FIRST=1", *logs)
    nodes.finish([first, second])
    ranks = [
        json.loads((nodes.place.folder / f"logs/rank.{n}/stdout").read_text()) for n in range(3)
    ]
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK CODE OWN ONLY_FIRST"
    assert [" ".join(env.get(name, "-") for name in names.split()) for env in ranks] == [
        "0 3 0 1 0 first - 1",
        "1 3 0 2 1 second second -",
        "2 3 1 2 1 second second -",
    ]
    for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"):
        assert len({env[name] for env in ranks}) == 1
    assert not any({"DPL_JOB_SECRET", "DPL_PLACE", "PMI_RANK"} & env.keys() for env in ranks)
    assert [len(job.out.splitlines()) for job in (first, second)] == [1, 2]


def test_a_fault_is_reported_once_restarts_all_and_is_every_hosts_status(nodes):
    code = (
        "import os, sys, time; attempt = os.environ['DPL_RESTART_COUNT']\n"
        "if os.environ['RANK'] == '0': time.sleep(600)\n"
        "sys.exit(7) if attempt == '1' else 1 / 0"
    )
    first, second = nodes.finish(nodes.both(code, "--max-restarts", 1), status=7)
    for job in (first, second):
        assert f"rank 1 on {nodes.place.host_of(1)} raised ZeroDivisionError" in job.err
        assert "restart 1 of 1" in job.err
        assert "exited with status 7" in job.err
    assert [job.err.count("Traceback") for job in (first, second)] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "number"), [(0, signal.SIGTERM), (1, signal.SIGTERM), (1, signal.SIGINT)]
)
def test_a_signal_to_either_ends_both(here, node, number):
    jobs = here.running(SLEEP, "--max-restarts", 1)
    jobs[node].send_signal(number)
    for job in here.finish(jobs, 128 + number):
        assert "restart" not in job.err


@pytest.mark.slow
def test_a_signal_to_all_nodes_reaches_each_rank_once(here):
    code = (
        "import signal, time; got = []; signal.signal(signal.SIGUSR1, lambda *_: got.append(1))\n"
        "print('running')\nwhile not got: time.sleep(0.01)\ntime.sleep(1); print(len(got))"
    )
    jobs = here.running(code)
    for job in jobs:
        job.send_signal(signal.SIGUSR1)
        time.sleep(0.1)
    assert [job.out for job in here.finish(jobs, 128 + signal.SIGUSR1)] == ["running\n1\n"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("killed", "report"), [(0, "node 0 at n1"), (1, "rank 1 on n2")])
def test_a_killed_dpl_run_ends_the_other(apart, killed, report):
    jobs = apart.running(SLEEP)
    jobs.pop(killed).kill()
    (other,) = apart.finish(jobs, 1)
    assert report in other.err
    assert "was lost" in other.err


@pytest.mark.slow
def test_a_cut_link_ends_both(apart):
    jobs = apart.running(SLEEP, "--stall-timeout", 1)
    with apart.hosts.link_cut():
        for job in apart.finish(jobs, 1):
            assert "was lost" in job.err


@pytest.mark.slow
def test_a_host_that_comes_back_joins_the_restart(here):
    code = f"import os\nif os.environ['DPL_RESTART_COUNT'] == '0': {SLEEP}"
    first, second = here.running(code, "--max-restarts", 1)
    second.kill()
    first.wait_for("restart 1 of 1")
    here.finish([first, here.start(1, code, "--max-restarts", 1)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "message"), [(0, "nodes 1-2 of 3 did not come"), (1, "cannot reach node 0 at 127")]
)
def test_a_missing_node_is_named(here, node, message):
    assert message in here.start(node, "", "--start-timeout", 0.1, total=3).finish(2).err


@pytest.mark.slow
def test_hosts_that_disagree_both_say_so(here):
    for job in here.finish([here.start(0, ""), here.start(1, "", total=3)], 2):
        assert "has --nnodes 2, but node 1 on" in job.err


@pytest.mark.slow
def test_a_node_rank_that_is_given_twice_ends_the_start(here):
    for job in here.finish([here.start(node, "", total=3) for node in (0, 1, 1)], 2):
        assert "two dpl-runs have --node-rank 1" in job.err


@pytest.mark.slow
def test_a_running_job_outlasts_latecomers(here):
    code = "import os, time; print('running')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    jobs = here.running(code)
    assert "two dpl-runs have --node-rank 1" in here.start(1, code).finish(2).err
    assert "Address already in use" in here.start(0, code).finish(2).err
    here.place.write("go", "")
    here.finish(jobs)


@pytest.mark.parametrize("node", [0, 1])
def test_beyond_loopback_a_node_needs_a_secret_or_a_trusted_network(here, node):
    job = here.start(node, "", env={}, address="127.0.0.2").finish(2)
    assert "Set DPL_JOB_SECRET" in job.err and "--trusted-network" in job.err


@pytest.mark.slow
def test_a_trusted_network_needs_no_secret(here):
    options = {"env": {}, "address": "127.0.0.2"}
    here.finish([here.start(node, "", "--trusted-network", **options) for node in (0, 1)])


STOPS_IN_ORDER = (
    "import time; from dpl_launcher.runtime.reporting import stop_requested as stop\n"
    "stop(); print('running')\nwhile not stop(): time.sleep(0.01)"
)


@pytest.mark.slow
def test_no_node_of_an_evicted_job_looks_finished(here):
    jobs = here.running(STOPS_IN_ORDER, "--max-restarts", 1)
    jobs[1].terminate()
    for job in here.finish(jobs, 128 + signal.SIGTERM):
        assert "stopped by SIGTERM; all ranks have ended in time" in job.err


@pytest.mark.slow
def test_a_replacement_takes_the_place_of_a_node_that_has_fallen_silent(here):
    code = f"import os\nif os.environ['DPL_RESTART_COUNT'] == '0': {SLEEP}"
    first, silent = here.running(code, "--max-restarts", 1)
    psutil.Process(silent.pid).suspend()
    replacement = here.start(1, code, "--max-restarts", 1).finish()
    assert "restart 1 of 1" in replacement.err and "rank 1 on" in first.finish().err
    psutil.Process(silent.pid).resume()
    here.finish([silent], 1)


JOIN = "import torch, dpl; dpl.init(); print(dpl.allreduce(torch.ones(1)).item())"


@pytest.mark.slow
def test_node_0_alone_may_call_itself_localhost_and_its_loss_is_told_without_stacks(apart):
    code = f"{JOIN}; print('running')\nwhile True: dpl.barrier()"
    jobs = [apart.start(0, code, address="localhost"), apart.start(1, code)]
    assert all(job.wait_for("running").out == "2.0\nrunning\n" for job in jobs)
    jobs[0].kill()
    (other,) = apart.finish(jobs[1:], 1)
    assert "was lost" in other.err and "frame #" not in other.err


def test_callers_without_the_secret_change_nothing(here):
    first = here.start(0, "")
    with pytest.raises(PermissionError):
        here.call(1, b"")
    with socket.create_connection(("127.0.0.1", here.port)) as babbler:
        babbler.sendall(b"GET / HTTP/1.1\r\n" * 100)
        wrong = here.start(1, "", env={"DPL_JOB_SECRET": "another"}).finish(2)
        assert "DPL_JOB_SECRET differs" in wrong.err
        here.finish([first, here.start(1, "")])


def hear(link, kind):
    while messages := link.receive():
        yield from (message for message in messages if message["kind"] == kind)


@pytest.mark.slow
def test_a_follower_cannot_give_rank_0_a_commit_to_unpickle(here):
    code = "import os, time; print('commit:', repr(os.environ['DPL_LAST_COMMIT'])); time.sleep(600)"
    first = here.start(0, code, "--max-restarts", 1, env={})
    terms = node_protocol.terms(parse_options(["--nnodes", "2", "--max-restarts", "1"]))
    for attempt in (1, 2):
        link = here.call(1, b"")
        with link.socket:
            link.send("hello", host="other", count=1, terms=terms)
            next(hear(link, "attempt"))
            link.send("report", rank=1, report={"kind": "ready", "gpus": []})
            first.wait_for("commit:", attempt)
            commit = {"kind": "commit", "first": True, "last": True}
            link.send("report", b"a pickle", rank=1, report=commit)
        first.wait_for("was lost", attempt)
    assert first.finish(1).out == "commit: ''\n" * 2


@pytest.mark.slow
def test_a_leader_cannot_choose_what_a_follower_runs(here):
    listener = auth.Listener(False, here.port, b"", loopback=True)
    listener.socket.settimeout(60)
    second = here.start(1, "import os; print('own', os.environ.get('PLANTED'))", env={})
    with listener.socket, (caller := listener.accept()).socket:
        while (answer := caller.read_answer()) is None:
            pass
        link = answer[1]
        link.send("attempt", nodes=[["a", 1], ["b", 1]], restart_count=0, token=1)
        reports = hear(link, "report")
        assert next(reports)["report"]["kind"] == "ready"
        planted = {"environment": {"PLANTED": "1"}, "defaults": {}, "argv": ["echo", "planted"]}
        spec = planted | {"folder": "/", "size": 2, "silence_limit": 0, "survey": False}
        link.send("order", rank=1, order={"kind": "prepare", **spec})
        link.send("start", port=1, sharing=False, **planted)
        second.wait_for("\n")
        link.send("finish", status=0)
        assert second.finish().out == "own None\n"


@pytest.mark.slow
def test_a_debugger_reads_its_own_hosts_input_and_pauses_the_other_host(here):
    code = (
        "import os, time; from dpl_launcher.runtime import deadline_clock as clock\n"
        "if os.environ['RANK'] == '1': breakpoint(); raise SystemExit\n"
        "while not clock.is_paused(): time.sleep(0.01)\nprint('paused')\n"
        "while clock.is_paused(): time.sleep(0.01)"
    )
    first, second = here.start(0, code), here.start(1, code, stdin=subprocess.PIPE)
    first.wait_for("paused")
    with second.stdin:
        second.stdin.write(b"p 6 * 7\nc\n")
    here.finish([first, second])
    assert "(Pdb) 42" in second.out


@pytest.mark.slow
def test_ranks_of_both_hosts_compute_together_and_resume_after_a_rank_is_killed(apart):
    code = (
        "import os, torch, dpl; dpl.init()\n"
        "print(dpl.allreduce(torch.tensor(10 ** dpl.rank()), 'sum').item(), dpl.local_size())\n"
        "dpl.barrier()\n"
        "if dpl.rank() == 2 and os.environ['DPL_RESTART_COUNT'] == '0': os.kill(os.getpid(), 9)\n"
        "dpl.barrier()"
    )
    jobs = [apart.start(node, code, "-N", node + 1, "--max-restarts", 1) for node in (0, 1)]
    first, second = apart.finish(jobs)
    assert (first.out, second.out) == ("111 1\n" * 2, "111 2\n" * 4)
    assert "dpl-run: rank 2 on n2 was killed by SIGKILL" in first.err
    assert "PeerError" not in first.err + second.err
