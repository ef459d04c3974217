"""Real faults in real processes: the rank, cause, line and status, and nothing left behind."""

import pytest

from dpl_launcher.supervisor.diagnosis import diagnose
from dpl_launcher.supervisor.rank_state import RankState

FAULTS = {
    "raise": (1, "raised ValueError at {line}"),
    "raise-early": (1, "raised KeyError at {line}"),
    "return-early": (1, "returned without calling dpl.init()"),
    "exit": (3, "exited with status 3 at {line}"),
    "exit-message": (1, "exited with status 1 at {line}: no data"),
    "os-exit": (5, "exited with status 5"),
    "os-exit-0": (1, "exited with status 0 without leaving the job"),
    "abort": (7, "called MPI_Abort(7)"),
    "segfault": (139, "was killed by SIGSEGV at {line}"),
    "kill": (137, "was killed by SIGKILL"),
    "kill-agent": (1, "was lost"),
}
DETAILS = {"raise": "ValueError: bad batch\n  in pipeline stage 3", "kill": "out of memory"}
USUAL = "raise", "return-early", "exit", "segfault", "kill"


@pytest.mark.parametrize(
    "fault", [pytest.param(f, marks=() if f in USUAL else pytest.mark.slow) for f in FAULTS]
)
def test_one_report_names_the_rank_at_fault(anywhere, fault):
    status, cause = FAULTS[fault]
    job = anywhere.run(*anywhere.ranks(3), "faults.py", fault, status=status)
    if "{line}" in cause:
        cause = cause.format(line=anywhere.line_of("faults.py", fault))
    assert f"dpl-run: rank 1 on {anywhere.host_of(1)} {cause}" in job.err
    assert job.err.count("dpl-run:") == 1
    assert "Also" not in job.err
    assert DETAILS.get(fault, "") in job.err
    assert anywhere.until(lambda: not anywhere.leftovers()), anywhere.leftovers()


@pytest.mark.slow
def test_a_killed_agent_leaves_nothing_where_no_other_could_clean_up(cluster):
    cluster.run("-H", "n1:1,n2:1", "faults.py", "kill-agent", status=1)
    assert cluster.until(lambda: not cluster.leftovers()), cluster.leftovers()


def test_identical_tracebacks_print_once(local):
    job = local.run("-np", 3, "faults.py", "raise-everywhere", status=1)
    assert job.err.count("Traceback") == 1
    assert "runner.py" not in job.err
    assert job.err.startswith("dpl-run: rank")
    assert local.leftovers() == []


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raise", "exit", "segfault"])
def test_faults_below_a_wrapper_script(local, fault):
    local.write("wrapper", '#!/bin/sh\npython "$@"\nexit $?\n')
    job = local.run("-np", 2, "./wrapper", "faults.py", fault, status=FAULTS[fault][0])
    assert f"dpl-run: rank 1 on {local.host_of(1)}" in job.err
    assert f"at {local.line_of('faults.py', fault)}" in job.err
    assert local.leftovers() == []


@pytest.mark.slow
def test_a_caught_exit_below_a_wrapper_is_no_fault(local):
    script = """
        import sys
        from dpl_launcher.runtime.mpi.start import start_mpi
        start_mpi()
        try:
            sys.exit(3)
        except SystemExit:
            print("caught")
    """
    local.write("caught.py", script)
    assert local.run("-np", 2, "sh", "-c", "python caught.py; exit $?").out == "caught\n" * 2


def test_a_job_whose_ranks_all_end_with_os_exit_0_succeeds(local):
    code = "import os, dpl_launcher.runtime.mpi.start as m; m.start_mpi().Barrier(); os._exit(0)"
    assert local.run("-np", 2, "python", "-c", code).err == ""


def raised(name, blames=(), summary=None):
    return {
        "kind": "raised",
        "status": 1,
        "classes": [f"module.{name}"],
        "dpl_classes": [name, "DplError"] if name in ("PeerError", "StallError") else [],
        "blames": list(blames),
        "summary": summary or name,
        "traceback": f"Traceback of {name}",
        "frames": [("/home/train.py", 7), ("/lib/site-packages/dpl/engine.py", 99)],
    }


def killed(out_of_memory=False):
    facts = {"code": -9, "stack": "", "peak_memory": 3 << 30, "out_of_memory": out_of_memory}
    return {"kind": "exited", **facts}


def verdict_after(*events):
    ranks = [RankState(number, f"h{number}") for number in range(3)]
    for number, message in events:
        ranks[number].record(message)
    return diagnose(ranks)


@pytest.mark.parametrize(
    "complaint",
    [raised("PeerError", [2]), raised("RuntimeError", summary="Connection reset by peer")],
)
def test_the_first_to_complain_is_not_blamed(complaint):
    verdict = verdict_after((0, complaint), (2, killed(out_of_memory=True)))
    assert verdict.status == 137
    assert verdict.report.startswith("rank 2 on h2 was killed by SIGKILL\n  Memory ran out")
    assert "3,072 MiB" in verdict.report
    assert "rank 0" not in verdict.report


def test_peers_that_their_mpi_ended_are_folded_away():
    joined, quit = {"kind": "joined"}, killed() | {"code": 14}
    verdict = verdict_after((0, joined), (1, joined), (0, quit), (2, killed()), (1, quit))
    assert verdict.report.startswith("rank 2 on h2 was killed by SIGKILL")
    assert "Also" not in verdict.report


def test_a_chain_of_peer_errors_leads_to_the_rank_that_returned():
    verdict = verdict_after(
        (2, {"kind": "finalising"}), (0, raised("PeerError", [1])), (1, raised("PeerError", [2]))
    )
    assert verdict.report.startswith("rank 2 on h2 returned while others still needed it")
    assert "waiting at /home/train.py:7" in verdict.report


def test_a_rank_that_lost_its_shim_has_not_left_by_itself():
    verdict = verdict_after((0, raised("PeerError", [1])), (1, {"kind": "abandoned"}))
    assert verdict.report.startswith("mpiexec ended rank 1 on h1")


def test_a_rank_that_is_itself_waiting_is_not_late():
    verdict = verdict_after((0, raised("StallError", [1])), (1, raised("StallError", [2])))
    assert verdict.report.startswith("rank 2 on h2 stalled the job")


def test_ranks_that_name_each_other_point_to_the_link():
    verdict = verdict_after((0, raised("StallError", [1])), (1, raised("StallError", [0])))
    assert "ranks 0-1 on h0, h1 wait for each other: the link" in verdict.report


def test_equal_faults_are_grouped_and_others_get_a_line():
    verdict = verdict_after(
        (2, raised("KeyError")), (1, raised("OSError")), (0, raised("KeyError"))
    )
    assert verdict.report.splitlines() == [
        "ranks 0, 2 on h0, h2 raised KeyError at /home/train.py:7",
        "  Traceback of KeyError",
        "  Also, rank 1 on h1 raised OSError at /home/train.py:7",
    ]


WRAPPED = """
import sys, traceback, torch, dpl

def main():
    dpl.init()
    model = torch.nn.Linear(4, 1)
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    for step, x in enumerate(dpl.DataLoader(torch.ones(64, 4), 8)):
        if step == 3 and dpl.rank() == 1:
            {}["label"]  # fault
        model(x).mean().backward()
        optimizer.step()

try:
    main()
except Exception:
    traceback.print_exc()
    if sys.argv[1] == "at once":
        sys.exit(1)
sys.exit(1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("when", ["at once", "later"])
def test_a_wrapper_that_prints_an_exception_and_exits_blames_its_own_rank_alone(local, when):
    local.write("wrapped.py", WRAPPED)
    said = local.run("-np", 2, "wrapped.py", when, status=1).err
    report = said[said.index("dpl-run:") :]
    assert report.startswith(f"dpl-run: rank 1 on {local.host_of(1)} exited with status 1")
    assert "rank 0" not in report and "skipped a batch" not in said
    if when == "at once":
        assert f"{local.line_of('wrapped.py', 'fault')}:\n    KeyError: 'label'" in report
