"""GPU work that would never end is aborted, and all ranks raise what they would on CPUs."""

import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import dpl
from dpl.comm.gpu import exits, nccl, watchdog
from dpl_launcher.runtime import reporting
from support.double import libnccl, ordering
from support.hosts import DPL_RUN
from support.ranks import on_ranks, wait_for

on_the_double = on_ranks("3-sim")


def add_ones():
    return dpl.allreduce(torch.ones(1, device=dpl.device()))


def on_rank_1(target, name, value):
    return mock.patch.object(target, name, value if dpl.rank() == 1 else getattr(target, name))


def wait_for_a_lost_transfer(status=0):
    """Rank 1's kernel never starts, and NCCL tells it so if there is a `status`."""
    add_ones().item()
    (comm,) = libnccl.comms.values()
    with on_rank_1(libnccl, "mute", True), on_rank_1(comm, "async_error", status):
        add_ones().item()


def assert_recovers():
    dpl.shutdown()
    assert not libnccl.comms
    os.environ.pop("DPL_STALL_TIMEOUT", None)
    dpl.init("nccl")
    assert add_ones().item() == 3


@on_the_double
def test_the_deadline_frees_a_script_that_waits_for_the_gpu():
    dpl.shutdown()
    os.environ["DPL_STALL_TIMEOUT"] = "2" if os.environ["RANK"] == "0" else "0"
    dpl.init("nccl")
    wait_for_a_lost_transfer()
    words = r"did not end within 2 s.*allreduce\(shape=\(1,\).*test_watchdog.py"
    with pytest.raises(dpl.StallError, match=words):
        dpl.barrier()
    assert_recovers()


@on_the_double
def test_a_start_that_hangs_is_warned_of_once_with_the_usual_cause():
    def meet_once_warned(comm, label, meet=libnccl.Comm.meet):
        assert warned.wait(60)
        time.sleep(3 * watchdog.POLL_SECONDS)
        meet(comm, label)

    def note(late, text, seconds):
        if not late:
            warned.set()

    dpl.shutdown()
    os.environ["DPL_STALL_WARNING"] = "0.3"
    dpl.init("nccl")
    warned = threading.Event()
    with (
        mock.patch.object(reporting, "stalled", side_effect=note) as stalled,
        mock.patch.object(libnccl.Comm, "meet", meet_once_warned),
    ):
        total = add_ones()
    (text,) = [call.args[1] for call in stalled.call_args_list if "NCCL" in call.args[1]]
    assert re.search(r"allreduce.*test_watchdog.py.*still connecting.*NCCL_SOCKET_IFNAME", text)
    assert total.item() == 3


@on_the_double
def test_an_asynchronous_error_reaches_all_ranks_and_groups():
    group = dpl.new_group([0, 1, 2])
    dpl.barrier(group=group)
    wait_for_a_lost_transfer(libnccl.REMOTE_ERROR)
    with pytest.raises(dpl.PeerError, match=r"lost its connection.* on rank 1 .*REMOTE_ERROR"):
        dpl.barrier(group=group)
    assert_recovers()


@on_the_double
def test_shutdown_raises_a_fault_that_no_call_has_raised():
    wait_for_a_lost_transfer(libnccl.SYSTEM_ERROR)
    with pytest.raises(dpl.DplError, match=r"NCCL failed on rank 1 .*NCCL_DEBUG"):
        dpl.shutdown()
    assert_recovers()


@on_the_double
@pytest.mark.parametrize("function", ["AllReduce", "GetUniqueId"])
def test_a_call_that_fails_on_one_rank_fails_on_all(function):
    failing = {function: libnccl.SYSTEM_ERROR} if dpl.rank() == 0 else {}
    with (
        mock.patch.object(libnccl, "failing", failing),
        pytest.raises(dpl.DplError, match="NCCL failed on rank 0 "),
    ):
        add_ones().item()
        dpl.barrier()
    assert_recovers()


@on_the_double
def test_a_rank_that_raises_before_it_launches_is_named():
    add_ones().item()
    if dpl.rank() == 1:
        with (
            mock.patch.object(nccl, "_reduce", side_effect=MemoryError),
            pytest.raises(MemoryError),
        ):
            add_ones()
    else:
        add_ones().item()
        with pytest.raises(dpl.PeerError, match=r"rank 1 .*(interrupted|ended).* in allreduce"):
            dpl.barrier()
    assert_recovers()


@on_the_double
def test_a_crashed_kernel_is_raised_on_all_ranks():
    crashed = mock.Mock(side_effect=RuntimeError("an illegal memory access"))
    with (
        on_rank_1(ordering.Event, "query", crashed),
        on_rank_1(libnccl, "mute", True),
        pytest.raises(dpl.DplError, match=r"CUDA failed on rank 1 .*illegal memory access"),
    ):
        add_ones().item()
        dpl.barrier()


@on_the_double
def test_a_rank_that_leaves_first_does_not_wait_for_ever(tmp_path):
    add_ones()
    if dpl.rank() == 0:
        with mock.patch.object(watchdog, "PATIENCE_SECONDS", 0.05):
            dpl.shutdown()
        (tmp_path / "left").touch()
        return
    with pytest.raises(dpl.PeerError, match=r"rank 0 .* dpl.shutdown"):
        add_ones()
    wait_for(tmp_path / "left")


@on_the_double
def test_an_abort_that_hangs_ends_the_process():
    ended, abort = threading.Event(), libnccl._end
    with (
        mock.patch.object(libnccl, "_end", lambda *given: (ended.wait(), abort(*given))),
        mock.patch.object(watchdog, "PATIENCE_SECONDS", 0.1),
        mock.patch.object(exits, "end_process", side_effect=lambda _: ended.set()) as end,
    ):
        wait_for_a_lost_transfer(libnccl.REMOTE_ERROR)
    with pytest.raises(dpl.PeerError) as caught:
        dpl.barrier()
    end.assert_called_once_with(caught.value)


ENDS_UNAWARE = """
import sys, dpl
sys.path.append("comm/gpu")
import test_watchdog
from support import double
double.install(sys.argv[1])
dpl.init()
test_watchdog.wait_for_a_lost_transfer(double.libnccl.REMOTE_ERROR)
"""


@pytest.mark.slow
def test_a_script_that_ends_without_meeting_the_fault_fails(jobs, tmp_path):
    option = jobs.prepare("sim", tmp_path)
    command = [DPL_RUN, option, "-np", "2", sys.executable, "-c", ENDS_UNAWARE, tmp_path]
    tests = Path(__file__).parents[2]
    job = subprocess.run(command, cwd=tests, capture_output=True, text=True, timeout=180)
    assert job.returncode == 1
    assert "GPU results are not valid" in job.stderr
    assert "PeerError: NCCL lost its connection" in job.stderr
