"""breakpoint() under dpl-run."""

import re
import subprocess
import time
from unittest import mock

import pytest

from dpl_launcher.supervisor.rank_state import RankState
from dpl_launcher.supervisor.streams import debuggers

PREAMBLE = """\
import os, sys
from dpl_launcher.runtime.mpi.start import start_mpi
world = start_mpi()
rank = world.rank
"""


def start(place, body, *options, ranks=2, **more):
    script = place.write("debug.py", PREAMBLE + body)
    more = {"stdin": subprocess.PIPE} | more
    return place.start(*place.ranks(ranks), *options, script, **more)


def piped(place, body, keys, *options, status=0, **more):
    job = start(place, body, *options, **more)
    with job.stdin:
        job.stdin.write(keys.encode())
    return job.finish(status)


def answers(job):
    return re.findall(r"\(Pdb\) (\d+)$", job.out, re.M)


def test_a_hidden_rank_steps_and_stops_again_and_rank_0_gets_the_input_around_it(anywhere):
    body = """
def double(x):
    return 2 * x
if rank == 1:
    print("before")
    breakpoint()
    x = 41
    x = double(x)
    breakpoint()
    print("after")
world.Barrier()
print(sys.stdin.read().split())
"""
    keys = "n\np x\nb double\nc\np x + 1\nc\np x\nc\nleft over\n"
    job = piped(anywhere, body, keys, "--show-ranks", 0)
    assert answers(job) == ["41", "42", "82"]
    assert job.out.startswith(f"> {anywhere.folder}/debug.py(")
    assert job.out.endswith("(Pdb) \n['left', 'over']\n")
    assert not {"before", "after", "[]"} & set(job.out.split())
    assert f"rank 1 on {anywhere.host_of(1)} is in the debugger" in job.err


def test_ranks_take_turns_and_each_gets_its_own_lines(local):
    job = piped(
        local, "breakpoint()\nx = 1\nworld.Barrier()", "p rank\nn\np rank\nc\n" * 3, ranks=3
    )
    turns = re.findall(r"rank (\d) on \S+ is in the debugger", job.err)
    assert sorted(turns) == ["0", "1", "2"]
    assert answers(job) == [rank for rank in turns for _ in range(2)]


@pytest.mark.slow
def test_rank_0_finds_the_commands_that_it_has_read_ahead(local):
    body = "if rank == 0:\n    x = int(input())\n    breakpoint()\npass"
    assert answers(piped(local, body, "7\np x\nc\n")) == ["7"]


@pytest.mark.slow
def test_a_step_over_a_collective_lets_the_rank_that_it_waits_for_have_its_turn(local):
    job = piped(local, "breakpoint()\nworld.Barrier()\npass", "until 7\nc\np rank\nc\n")
    first, second, third = re.findall(r"rank (\d) on \S+ is in the debugger", job.err)
    assert first == third != second
    assert answers(job) == [first]


def test_without_input_the_job_ends_and_says_why(local):
    body = "if rank == 1:\n    breakpoint()\nworld.Barrier()"
    job = start(local, body, stdin=subprocess.DEVNULL).finish(1)
    assert "has no input left, so it quits" in job.err
    assert "PYTHONBREAKPOINT=0" in job.err
    assert local.leftovers() == []


def test_a_pipe_that_stays_silent_counts_as_ended(monkeypatch):
    monkeypatch.setattr(debuggers, "time", clock := mock.Mock(**{"monotonic.return_value": 1}))
    monkeypatch.setattr(debuggers.os, "isatty", lambda _: False)
    rank, turns = RankState(0, "host", mock.Mock()), debuggers.Debuggers(mock.Mock(), mock.Mock())
    turns.handle(rank, {"kind": "debugger", "open": True})
    turns.tick()
    turns.handle(rank, {"kind": "line"})
    for moment, last in [(1000, "turn"), (2000, "line")]:
        clock.monotonic.return_value = moment
        turns.tick()
        rank.link.send.assert_called_with(last, b"")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "expected"), [("0", []), ("mine.ask", ["0 a note", "1 a note"])], ids=["0", "mine"]
)
def test_the_users_pythonbreakpoint_is_followed(local, hook, expected):
    local.write(
        "mine.py",
        "import sys\nask = lambda s: print(sys._getframe(1).f_locals['rank'], input(), s)",
    )
    job = piped(
        local, "breakpoint('note')\nworld.Barrier()", "a\na\n", env={"PYTHONBREAKPOINT": hook}
    )
    assert sorted(job.out.splitlines()) == expected


@pytest.mark.slow
def test_ipythons_debugger_works_too(local):
    variables = {"PYTHONBREAKPOINT": "IPython.terminal.debugger.set_trace"}
    variables["IPYTHONDIR"] = str(local.folder / "ipython")
    job = piped(local, "if rank:\n    breakpoint()\npass", "p rank + 40\nc\n", env=variables)
    assert "ipdb> 41" in job.out


def test_on_a_terminal_the_debugger_comes_before_a_rank_that_waits_for_input(local, terminal):
    body = """
if rank == 1:
    breakpoint()
    print("rank 1 goes on")
else:
    print("rank 0 read", input())
"""
    job = start(local, body, preexec_fn=terminal.log_in)
    terminal.wait_for(b"(Pdb) ").type(b"p rank + 40\n")
    terminal.wait_for(b"41\r\n(Pdb) ").type(b"c\n")
    terminal.wait_for(b"rank 1 goes on").type(b"this\n")
    terminal.wait_for(b"rank 0 read this")
    job.finish()
    assert terminal.seen.count(b"(Pdb) ") == 2


@pytest.mark.slow
def test_ctrl_c_at_the_prompt_ends_the_job(local, terminal):
    job = start(local, "breakpoint()\nworld.Barrier()", preexec_fn=terminal.log_in)
    terminal.wait_for(b"(Pdb) ").type(b"\x03")
    job.finish(130)
    assert local.leftovers() == []


@pytest.mark.slow
def test_the_timeout_pauses_and_then_goes_on(local):
    job = start(local, "if rank:\n    breakpoint()\nimport time; time.sleep(600)", "--timeout", 4)
    job.wait_for("(Pdb) ")
    time.sleep(4.5)
    job.stdin.write(b"p rank\nc\n")
    job.stdin.close()
    assert "ran past its --timeout" in job.finish(124).err
    assert answers(job) == ["1"]


@pytest.mark.slow
def test_the_stall_limits_pause_on_all_hosts_and_then_go_on(cluster):
    body = """
import time, dpl
world.Barrier()
dpl.init()
if rank == 1:
    breakpoint()
dpl.barrier()
print("met")
if rank == 1:
    time.sleep(600)
dpl.barrier()
"""
    limits = "-x", "DPL_STALL_WARNING=2", "-x", "DPL_STALL_TIMEOUT=3"
    job = start(cluster, body, *limits).wait_for("(Pdb) ")
    time.sleep(4)
    assert "waiting for" not in job.err
    job.stdin.write(b"c\n")
    job.stdin.close()
    assert "rank 1 on n2 stalled the job" in job.finish(1).err
    assert job.out.count("met") == 2
