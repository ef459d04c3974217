"""What the survivors write, and what they refuse to. A rank is lost by not taking part."""

import contextlib
import copy
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import dpl
from dpl.train.checkpoint.folder_store import storage
from dpl.train.checkpoint.on_failure import ending, rescue
from support import pipelines
from support.ranks import on_ranks
from support.resumable import Keeper, Training, any_layout, checkpoints, names_in


@contextlib.contextmanager
def noted(folder, training, steps=3, **more):
    """The ranks go on to other tests, so their process must not save when it ends."""
    with mock.patch.object(ending, "of_process"):
        run = dpl.Checkpointer(folder, **training.parts, **more)
        for step in range(steps):
            training.train(step, step + 1)
            run.save_on_failure(step=step + 1)
        yield run


def attend(run, lost=(), is_ending=True):
    survivors = set(range(run._run.size)).difference(lost)
    if run._run.rank not in survivors:
        return []
    return rescue.Rescue(run._run, run._last_step, lambda: is_ending).attend(survivors, 60).lines


def report(run, lost=()):
    own = attend(run, lost)
    if dpl.stats()["backend"] == "nccl":  # which a rescue aborts
        with contextlib.suppress(dpl.PeerError):
            dpl.shutdown()
        dpl.init("nccl")
    return "\n".join(line for lines in dpl.allgather_object(own) for line in lines)


def assert_resumes(folder, layout="plain", step=3):
    again = Training(layout, seed=1)
    assert dpl.Checkpointer(folder, **again.parts).load() == {"step": step}
    again.train(step, 6).assert_as_one_process(6)


@on_ranks("3-shm", slow=["3-sim"])
def test_the_survivors_write_the_noted_step_though_the_next_has_begun(tmp_path):
    for lost, writers in ([0], "ranks 1, 2"), ([1, 2], "rank 0"):
        folder, training = tmp_path / str(lost[0]), Training("plain")
        with noted(folder, training) as run:
            before = dpl.stats()
            run.save_on_failure(step=3)
            assert dpl.stats() == before and names_in(folder) == []
            training.backward(3)  # which changes a buffer
            training.scheduler.step()
            assert (
                report(run, lost) == f"Saved step=3 as {folder}/checkpoint_000001, from {writers}."
            )
        assert names_in(folder) == checkpoints(1)
        assert_resumes(folder)


@on_ranks("3-shm")
@pytest.mark.parametrize(("layout", "whose"), [("sharded", "optimizer"), ("fsdp", "model")])
def test_shards_are_saved_unless_one_went_with_its_rank(layout, whose, tmp_path):
    with any_layout(), noted(tmp_path, Training(layout)) as run:
        assert f"not saved: a shard of '{whose}' went with rank 1." in report(run, lost=[1])
        assert names_in(tmp_path) == []
        assert "Saved step=3" in report(run)
        assert_resumes(tmp_path, layout)


@pytest.mark.slow
@on_ranks("4-shm")
def test_other_replicas_stand_in_for_a_lost_shard_or_stage(tmp_path):
    with any_layout(), noted(tmp_path / "a", Training("hsdp")) as run:
        assert "a shard of 'model' went with ranks 0, 2" in report(run, lost=[0, 2])
        assert "Saved step=3" in report(run, lost=[0, 3])
        assert_resumes(tmp_path / "a")
        twins = pipelines.Twins(pipelines.mlp_stages(), nn.functional.mse_loss)
        run = dpl.Checkpointer(tmp_path / "b", model=twins.pipe, optimizer=twins.optimizer)
        twins.train([pipelines.mlp_batch(6)])
        run.save_on_failure()
        assert "a stage of 'model' went with ranks 2, 3" in report(run, lost=[2, 3])
        assert "Saved the last step" in report(run, lost=[0, 3])
        twins.optimizer.state.clear()
        nn.init.zeros_(next(twins.pipe.parameters()))
        run.load()
        twins.train([pipelines.mlp_batch(6)])


def break_the_update(training):
    def fail(*_):
        training.model.kernel.data[0, 0, 0, 1] += 1
        raise MemoryError

    training.optimizer.register_step_pre_hook(fail)
    with pytest.raises(MemoryError):
        training.train(3, 4)


@on_ranks("3-shm")
def test_weights_that_have_moved_drifted_or_diverged_are_not_written(tmp_path):
    def drift(training, run):
        training.model.kernel.data[1, 1, 1, 1] += dpl.rank()
        run.save_on_failure(step=3)

    def drift_until_noticed(training, run):
        drift(training, run)
        with pytest.raises(dpl.MismatchError):
            training.train(3, 4)

    def diverge(value, training, run):
        training.model.kernel.data[0] = value
        run.save_on_failure(step=3)

    moved = "the weights have changed since the last save_on_failure()"
    for number, (harm, lost, why) in enumerate(
        [
            (lambda training, _: training.train(3, 4), [0], moved),
            (lambda training, _: break_the_update(training), [0], moved),
            (lambda training, _: training.model.kernel.detach()[1, 1, 1].add_(1), [0], moved),
            (lambda training, _: training.model.kernel.data.mul_(2), [0], moved),
            (lambda training, _: training.optimizer.state.clear(), [0], moved),
            (drift, [0], "the replicas have drifted apart"),
            (drift_until_noticed, [0, 1], "the replicas have drifted apart"),
            (partial(diverge, torch.nan), [0], "kernel of 'model' is not finite"),
            (partial(diverge, torch.inf), [0], "kernel of 'model' is not finite"),
        ]
    ):
        folder, training = tmp_path / str(number), Training("plain")
        with noted(folder, training) as run:
            run.save(step=0)
            run.wait()
            run.save_on_failure(step=3)
            harm(training, run)
            last = f"The last checkpoint is {folder}/checkpoint_000001."
            assert report(run, lost) == f"The last step was not saved: {why}. {last}"
        assert names_in(folder) == checkpoints(1)


@on_ranks("3-shm")
@pytest.mark.parametrize("declare", [dpl.local, lambda reader: reader], ids=["local", "differs"])
def test_what_was_a_lost_ranks_own_is_not_made_up(declare, tmp_path):
    reader = declare(Keeper({"place": dpl.rank() // 2}))  # so the survivors' are alike
    with noted(tmp_path, Training("plain"), reader=reader) as run:
        assert "not saved: 'reader' went with rank 2." in report(run, lost=[2])
        assert "Saved step=3" in report(run)
        reader.state = None
        run.load()
    assert reader.state == {"place": dpl.rank() // 2}


@on_ranks("3-shm")
@pytest.mark.parametrize("shard", [False, True])
def test_a_step_with_several_updates_is_saved_from_between_them(shard, tmp_path):
    def built():
        parts = {"g": nn.Linear(4, 4), "d": nn.Linear(4, 1)}
        for name, model in list(parts.items()):
            adam = torch.optim.Adam(model.parameters())
            parts[f"of_{name}"] = dpl.DistributedOptimizer(adam, model, shard=shard)
        return parts

    def update(*names):
        for name in names:
            parts[name].zero_grad()
            parts["d"](parts["g"](torch.ones(2, 4))).mean().backward()
            parts[name].step()

    def state_of(parts):
        return copy.deepcopy({name: dpl.state_dict(each) for name, each in parts.items()})

    parts, again = built(), built()
    with mock.patch.object(ending, "of_process"):
        run = dpl.Checkpointer(tmp_path, **parts)
        for step in 1, 2:
            update("of_d", "of_d", "of_g")
            run.save_on_failure(step=step)
        expected = state_of(parts)
        update("of_d", "of_d")
        assert "Saved step=2" in report(run, lost=[] if shard else [0])
        assert dpl.Checkpointer(tmp_path, **again).load() == {"step": 2}
    torch.testing.assert_close(state_of(again), expected, rtol=0, atol=0)


@on_ranks("3-shm")
def test_another_writers_checkpoint_is_not_taken_for_the_last_step(tmp_path):
    with noted(tmp_path, training := Training("plain")) as run:
        milestone = dpl.Checkpointer(tmp_path, **training.parts)
        milestone.save(step=0)
        milestone.wait()
        assert f"Saved step=3 as {tmp_path}/checkpoint_000002" in report(run)
        assert report(run) == f"{tmp_path}/checkpoint_000002 holds step=3 already."


@on_ranks("3-shm")
def test_survivors_keep_their_generators_and_a_lost_rank_follows_where_seeded_alike(tmp_path):
    import random

    def seed():
        random.seed(5)
        torch.manual_seed(dpl.rank())

    seed()
    with noted(tmp_path, Training("plain")) as run:
        random.random()
        run.save_on_failure()
        expected = random.random(), torch.rand(3)
        report(run, lost=[0])
        seed()
        untouched = torch.rand(3)
        seed()
        run.load()
    assert random.random() == expected[0]
    assert torch.equal(torch.rand(3), expected[1] if dpl.rank() else untouched)


@on_ranks("3-shm")
@pytest.mark.parametrize("edits", [False, True])
def test_a_script_that_runs_on_cannot_tear_the_checkpoint(edits, tmp_path):
    """The rescue begins between an update and its note. The next update must wait for its end."""
    training, lines = Training("plain"), []
    is_writing, is_updating, write = threading.Event(), threading.Event(), storage.write

    def write_slowly(*args):
        is_writing.set()
        assert is_updating.wait(60)
        return write(*args)

    with noted(tmp_path, training, 2) as run, mock.patch.object(storage, "write", write_slowly):
        training.train(2, 3)
        thread = threading.Thread(target=lambda: lines.extend(attend(run, is_ending=False)))
        thread.start()
        while not run._last_step._is_held:
            thread.join(0.01)
        run.save_on_failure(step=3)
        assert is_writing.wait(60)
        if edits and dpl.rank() == 1:
            training.model.first.bias.detach().add_(0)
        training.backward(3)
        threading.Timer(0.2, is_updating.set).start()
        training.optimizer.step()
        thread.join()
    if edits:
        assert any("the weights have changed" in line for line in lines) == (dpl.rank() == 1)
        assert checkpoints(1)[0] not in names_in(tmp_path)
    else:
        assert_resumes(tmp_path)


@on_ranks("3-shm")
def test_a_call_after_the_failure_leaves_the_last_step_standing(tmp_path):
    training = Training("plain")
    with noted(tmp_path, training) as run:
        dpl.barrier()
        if dpl.rank():
            with pytest.raises(dpl.PeerError):
                training.train(3, 4)
            run.save_on_failure(step=4)
        dpl.shutdown()
        attend(run, lost=[0])
    dpl.init()
    assert_resumes(tmp_path)
