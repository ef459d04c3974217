"""Whatever NCCL or a peer has aborted is never saved, and what was saved before stands."""

import contextlib
import os
import threading
from unittest import mock

import pytest
import torch

import dpl
from dpl.comm import cuda, world
from dpl.train.checkpoint.on_failure import ending, rescue
from support.double import libnccl, ordering
from support.ranks import on_ranks, wait_for
from support.resumable import checkpoints

on_the_double = on_ranks("3-sim")


class Total:
    """Has no parameter, so that no check for drift happens to read it."""

    def __init__(self):
        self.value = torch.zeros(8, device=dpl.device())

    def add_up(self, value):
        dpl.allreduce(self.value.fill_(value))

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Training:
    """Each step lowers the bias by 1."""

    def __init__(self, folder):
        self.model, self.total = torch.nn.Linear(4, 1).to(dpl.device()), Total()
        torch.nn.init.zeros_(self.model.bias)
        sgd = torch.optim.SGD(self.model.parameters(), 1.0)
        self.optimizer = dpl.DistributedOptimizer(sgd, self.model)
        self.run = dpl.Checkpointer(folder, model=self.model, optimizer=sgd, total=self.total)

    def backward(self):
        self.optimizer.zero_grad()
        self.model(torch.ones(2, 4, device=dpl.device())).mean().backward()

    def step(self, number):
        self.backward()
        self.optimizer.step()
        self.run.save_on_failure(step=number)


@contextlib.contextmanager
def failing_link(tmp_path):
    """Rank 1's kernels hang, and it aborts them. That ends the others' kernels, with wrong values.

    They hear of the fault only half a second later, as through a hub in a large job.
    """
    dpl.barrier()
    rank, job, (comm,) = dpl.rank(), world.engine().job, libnccl.comms.values()

    def tell_late(news, tell=job.tell_all):
        timers.append(threading.Timer(0.5, tell, [news]))
        timers[-1].start()

    timers = [threading.Timer(0.3, setattr, (comm, "async_error", libnccl.SYSTEM_ERROR))]
    with contextlib.ExitStack() as patches:
        if rank == 1:
            patches.enter_context(mock.patch.multiple(libnccl, mute=True, abort_frees_peers=True))
            patches.enter_context(mock.patch.object(job, "tell_all", tell_late))
            timers[0].start()
        with pytest.raises(Exception, match="NCCL failed on rank 1 "):
            yield
            world.engine().gpu.watchdog.close()
            dpl.barrier()
    for timer in timers if rank == 1 else ():
        timer.join()
    with contextlib.suppress(dpl.DplError):
        dpl.shutdown()
    (tmp_path / f"left_{rank}").touch()
    for other in range(3):
        wait_for(tmp_path / f"left_{other}")


@on_the_double
def test_a_checkpointer_keeps_its_last_checkpoint(tmp_path):
    total = Total()
    with mock.patch.object(ending, "of_process"):
        run = dpl.Checkpointer(tmp_path / "run", keep=1, total=total)
        total.add_up(1)
        run.save(step=1)
        run.wait()
        with failing_link(tmp_path):
            total.add_up(2)
            run.save(step=2)
        assert run._run.save is None
        dpl.init("nccl")
        assert dpl.Checkpointer(tmp_path / "run", total=total).load() == {"step": 1}
    assert total.value.tolist() == [3] * 8


@on_the_double
@pytest.mark.parametrize("call", ["save", "state_dict"])
def test_a_file_keeps_its_last_state(call, tmp_path):
    def save():
        if call == "save":
            dpl.save(tmp_path / "run.pt", total=total)
        elif state := dpl.state_dict(total):
            torch.save({"total": {"value": state["value"].cpu()}}, tmp_path / "run.pt")

    total = Total()
    total.add_up(1)
    save()
    with failing_link(tmp_path):
        total.add_up(2)
        save()
    assert torch.load(tmp_path / "run.pt", "cpu")["total"]["value"].tolist() == [3] * 8


@on_the_double
def test_horovods_elastic_state_keeps_its_last_commit(tmp_path):
    import dpl.compat.horovod.torch as hvd
    from dpl.compat.horovod.common import elastic

    class State(elastic.State):
        def save(self):
            self.saved = total.value.tolist()

    hvd.init()
    total, state = Total(), State(hvd.broadcast_object, hvd.rank)
    total.add_up(1)
    state.commit()
    with failing_link(tmp_path):
        total.add_up(2)
        state.commit()
    assert state.saved == [3] * 8


def attend(run):
    with cuda.api.stream(cuda.api.current_stream()):  # a rescue changes its thread's stream
        return rescue.Rescue(run._run, run._last_step, lambda: True).attend(range(3), 30).lines


def report_of(lines):
    with contextlib.suppress(dpl.DplError):
        dpl.shutdown()
    dpl.init("nccl")
    return "\n".join(line for each in dpl.allgather_object(lines) for line in each)


@contextlib.contextmanager
def noted_steps(folder, count):
    with mock.patch.object(ending, "of_process"):
        training = Training(folder)
        for step in range(1, count + 1):
            training.step(step)
        yield training


@on_the_double
def test_no_rank_updates_by_an_aborted_reduction_so_the_step_before_is_saved(tmp_path):
    with noted_steps(tmp_path / "run", 4) as training:  # so that the next has no check for drift
        with failing_link(tmp_path):
            training.step(5)
        assert report_of(attend(training.run)).endswith("checkpoint_000001, from ranks 0-2.")
        again = Training(tmp_path / "run")
        assert again.run.load() == {"step": 4}
    assert again.model.bias.item() == pytest.approx(-4)


@on_the_double
def test_a_step_that_rests_on_a_later_aborted_transfer_is_refused(tmp_path):
    with noted_steps(tmp_path / "run", 3) as training:
        with failing_link(tmp_path):
            training.total.add_up(1)
            training.run.save_on_failure(step=3)
        report = report_of(attend(training.run))
    assert "rests on a transfer between GPUs that not all ranks have" in report, report
    assert checkpoints(1)[0] not in os.listdir(tmp_path / "run")


@on_the_double
def test_a_rescue_is_not_held_up_by_a_kernel_that_waits_for_a_lost_rank(tmp_path):
    """Nothing tells the watchdog of this fault, as when a host is cut off."""
    with noted_steps(tmp_path, 3) as training:
        with mock.patch.object(libnccl, "mute", True), libnccl.lazy_loading():
            training.backward()
            lines = attend(training.run)
        with pytest.raises(dpl.PeerError, match="aborted to save the last step"):
            dpl.barrier()
        assert "Saved step=3" in report_of(lines)


@on_the_double
def test_a_rank_whose_gpu_has_crashed_leaves_the_step_to_the_others(tmp_path):
    crashed = mock.Mock(side_effect=RuntimeError("device-side assert triggered"))
    with noted_steps(tmp_path, 3) as training:
        world.engine().gpu.watchdog._drain()
        dpl.barrier()
        with mock.patch.object(
            ordering.Event, "query", crashed if dpl.rank() == 1 else ordering.Event.query
        ):
            lines = attend(training.run)
        assert report_of(lines).endswith("checkpoint_000001, from ranks 0, 2.")


@on_the_double
def test_a_rank_that_has_joined_confirms_the_others_steps(tmp_path):
    with noted_steps(tmp_path, 0) as training, dpl.join():
        for step in range(1 + dpl.rank()):
            training.step(step + 1)
    assert training.model.bias.item() == pytest.approx(-3)
