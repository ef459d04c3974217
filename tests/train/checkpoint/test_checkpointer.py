"""A run that goes on from a Checkpointer's folder ends as one that was never interrupted."""

import copy
import gc
import itertools
import random
import shutil
import threading
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpl
from dpl.train.checkpoint.folder_store import storage
from support import pipelines
from support.oracle import small_thresholds
from support.ranks import on_ranks
from support.resumable import Training, any_layout, bytes_in, checkpoints, names_in
from support.told import warned_once

LAYOUTS = ("plain", "sharded", "fsdp")


def save_after_3_steps(folder, layout, **options):
    first = Training(layout, **options).train(0, 3)
    run = dpl.Checkpointer(folder, **first.parts)
    run.save(step=3)
    first.train(3, 6)  # while it is being written
    run.wait()
    return first


def resume(folder, layout, **options):
    second = Training(layout, seed=1, **options)
    assert dpl.Checkpointer(folder, **second.parts).load() == {"step": 3}
    second.train(3, 6).assert_as_one_process(6, **options)
    return second


@on_ranks("3-shm", slow=["1"])
def test_any_layout_resumes_in_any_other(tmp_path):
    with any_layout():
        for saved in LAYOUTS:
            first = save_after_3_steps(tmp_path / saved, saved)
            for loaded in LAYOUTS:
                second = resume(tmp_path / saved, loaded)
                if loaded == saved:
                    torch.testing.assert_close(second.weights(), first.weights(), rtol=0, atol=0)


@pytest.mark.slow
@on_ranks("3-sim", "2-gpu")
def test_state_on_gpus_resumes(tmp_path):
    with small_thresholds():
        for saved, loaded in itertools.permutations(("plain", "sharded")):
            save_after_3_steps(tmp_path / saved, saved)
            resume(tmp_path / saved, loaded)


@on_ranks("3-shm")
@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.NAdam, dpl.Lamb])
def test_other_optimizers_resume(kind, tmp_path):
    with small_thresholds():
        for saved, loaded in itertools.permutations(("plain", "sharded")):
            save_after_3_steps(tmp_path / saved, saved, kind=kind)
            resume(tmp_path / saved, loaded, kind=kind)


def save_in_layouts(folder, layouts):
    with any_layout():
        for layout in layouts:
            save_after_3_steps(folder / layout, layout)


def resume_in_layouts(folder, layouts):
    with any_layout():
        for saved, loaded in itertools.product(sorted(folder.iterdir()), layouts):
            resume(saved, loaded)


@pytest.mark.slow
@pytest.mark.uses_jobs("4-shm", "3-shm")
def test_any_layout_resumes_on_another_number_of_ranks(jobs, tmp_path):
    hybrid = (*LAYOUTS, "hsdp")
    for (saved, some), (loaded, others) in itertools.permutations([("4", hybrid), ("3", LAYOUTS)]):
        folder = {"folder": tmp_path / saved}
        jobs.run(f"{saved}-shm", __file__, "save_in_layouts", folder | {"layouts": some})
        jobs.run(f"{loaded}-shm", __file__, "resume_in_layouts", folder | {"layouts": others})
    resume_in_a_world_of_one = Training("alone", seed=1)
    dpl.init()
    try:
        dpl.Checkpointer(tmp_path / "4" / "hsdp", **resume_in_a_world_of_one.parts).load()
    finally:
        dpl.shutdown()
    resume_in_a_world_of_one.train(3, 6).assert_as_one_process(6)


@on_ranks("2-shm")
@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_of_every_version_loads(version, tmp_path):
    """`save_after_3_steps(folder, "sharded")` has written each, on three ranks."""
    if dpl.rank() == 0:
        shutil.copytree(Path(__file__).with_name(f"version_{version}"), tmp_path / "run")
    with any_layout():
        for layout in LAYOUTS:
            resume(tmp_path / "run", layout)


def pipeline_from(folder, begin, end, shard):
    """Two stages with a tied weight. The plain twin goes through all steps."""
    twins = pipelines.Twins(pipelines.language_stages(), pipelines.token_loss, shard=shard)
    batches = [pipelines.language_batch(6) for _ in range(end)]
    for x, y in batches[:begin]:
        twins.loss_fn(twins.whole(x), y).backward()
        twins.plain.step()
        twins.plain.zero_grad()
    run = dpl.Checkpointer(folder, model=twins.pipe, optimizer=twins.optimizer)
    assert run.load().get("step", 0) == begin
    twins.train(batches[begin:])
    twins.assert_copies_are_identical()
    run.save(step=end)
    run.wait()


@on_ranks("2-shm")
def test_a_pipeline_resumes(tmp_path):
    for begin in (0, 2):
        torch.manual_seed(0)
        pipeline_from(tmp_path, begin, begin + 2, shard=False)


@on_ranks("2-shm")
def test_tied_weights_stay_equal_under_shards_and_after_them(tmp_path):
    """A fused kernel rounds a shard's last elements apart. With 10 words, one stage's are tied."""
    for begin, end, shard in (0, 12, True), (12, 20, False):
        torch.manual_seed(0)
        with mock.patch.object(pipelines, "WORDS", 10):
            pipeline_from(tmp_path, begin, end, shard)


@pytest.mark.slow
@pytest.mark.uses_jobs("4-shm", "2-shm")
def test_a_pipeline_resumes_on_another_number_of_replicas(jobs, tmp_path):
    for begin, (setup, shard) in enumerate([("2", False), ("4", True), ("4", False), ("2", True)]):
        arguments = {"folder": tmp_path, "begin": begin, "end": begin + 1, "shard": shard}
        jobs.run(f"{setup}-shm", __file__, "pipeline_from", arguments)


@on_ranks("3-shm")
def test_dropout_the_loader_and_what_is_local_resume_bit_for_bit(tmp_path):
    data = torch.randn(23, 4)

    def train(seed, until, save_at=None):
        torch.manual_seed(seed + dpl.rank())
        own_head = dpl.local(nn.Linear(8, 1 + dpl.rank()))
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), own_head)
        optimizer = torch.optim.AdamW(model.parameters())
        dpl.DistributedOptimizer(optimizer, model, buffers="local", batch_norm="local")
        loader = dpl.DataLoader(data, 9, shuffle=True, drop_last=True)
        run = dpl.Checkpointer(tmp_path, model=model, optimizer=optimizer, loader=loader, no=None)
        values = run.load()
        step, total = values.get("step", 0), dpl.local(values.get("total", torch.zeros(())))
        for _ in range(loader.epoch, until):
            for x in loader:
                optimizer.zero_grad()
                loss = model(x).square().mean() * (random.random() + np.random.rand())
                loss.backward()
                optimizer.step()
                total += loss.detach()
                if (step := step + 1) == save_at:
                    run.save(step=step, total=total)
        run.wait()
        return model.state_dict(), optimizer.state_dict()["state"], total, step

    torch.testing.assert_close(train(1, 3, save_at=3), train(9, 3), rtol=0, atol=0)


def with_a_local_head(folder, saving):
    model = nn.Sequential(nn.Linear(2, 2), dpl.local(nn.Linear(2, 2)))
    nn.init.constant_(model[1].bias, 10 + dpl.rank() if saving else 0)
    run = dpl.Checkpointer(folder, model=model)
    if saving:
        run.save()
        return run.wait()
    with warned_once("keeps 1.weight of 'model' for each of 2 ranks.* new ranks get rank 0's"):
        run.load()
    assert model[1].bias[0] == [10, 11, 10][dpl.rank()]


@pytest.mark.slow
@pytest.mark.uses_jobs("3-shm", "2-shm")
def test_a_new_rank_gets_what_was_local_to_rank_0(jobs, tmp_path):
    for setup, saving in ("2-shm", True), ("3-shm", False):
        jobs.run(setup, __file__, "with_a_local_head", {"folder": tmp_path, "saving": saving})


@on_ranks("3-shm")
def test_save_returns_before_anything_is_written_and_holds_the_state_of_then(tmp_path):
    first, may_write, write = Training("plain").train(0, 3), threading.Event(), storage.write
    run, notes = dpl.Checkpointer(tmp_path, **first.parts), [1]
    with mock.patch.object(storage, "write", lambda *args: may_write.wait() and write(*args)):
        run.save(notes=notes)
        first.train(3, 5)
        notes.append(2)
        assert bytes_in(tmp_path) == 0
        dpl.barrier()
        may_write.set()
        run.wait()
    assert run.load() == {"notes": [1]}
    first.train(3, 6).assert_as_one_process(6)


@on_ranks("3-shm")
@pytest.mark.parametrize("shard", [False, True])
def test_the_ranks_share_the_writing_and_nothing_is_written_twice(shard, tmp_path):
    model = nn.Sequential(*(nn.Linear(200, 200, bias=False) for _ in range(7)))
    model[6].weight = model[0].weight
    optimizer = dpl.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model, shard=shard)
    model(torch.ones(200)).sum().backward()
    optimizer.step()
    run = dpl.Checkpointer(tmp_path, model=model, optimizer=optimizer)
    run.save()
    run.wait()
    state = 3 * sum(parameter.nbytes for parameter in model.parameters())
    assert state / 3 < bytes_in(tmp_path, f"__{dpl.rank()}_0.distcp") < 1.1 * state / 3


@on_ranks("2-shm")
def test_torchs_own_tools_read_it(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    with small_thresholds():
        save_after_3_steps(tmp_path, "sharded")
    (checkpoint,), file = map(tmp_path.joinpath, names_in(tmp_path)), tmp_path / f"{dpl.rank()}.pt"
    dcp_to_torch_save(checkpoint, file)
    whole, expected = torch.load(file), Training("alone").train(0, 3)
    assert whole["step"] == 3
    torch.testing.assert_close(whole["model"], expected.weights())

    plain = Training("alone", seed=1)
    model, optimizer = get_state_dict(plain.model, plain.optimizer)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=checkpoint, no_dist=True)
    set_state_dict(plain.model, plain.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    plain.scheduler.load_state_dict(whole["schedule"])
    plain.train(3, 6).assert_as_one_process(6)


@on_ranks("2-shm")
def test_values_and_other_objects_come_back_as_they_were(tmp_path):
    class Noted(nn.Linear):
        def get_extra_state(self):
            return {"note": self.note}

        def set_extra_state(self, state):
            self.note = state["note"]

    values = {
        "nested": {"a": [torch.ones(2), {"b": None}, 3], "empty": {}, "pair": (1, torch.ones(0))},
        "by_number": {1: torch.arange(3), 2: Counter(a=1)},
        "none": torch.ones(0, 2),
        "sparse": torch.eye(2).to_sparse(),
        "half": torch.ones(2, 3, dtype=torch.bfloat16).T,
    }
    model, scaler = Noted(2, 2), torch.amp.GradScaler("cpu", init_scale=8)
    model.note, off = "saved", torch.amp.GradScaler("cpu", enabled=False)
    run = dpl.Checkpointer(tmp_path, model=torch.compile(model), scaler=scaler, off=off)
    run.save(**values, loss=np.float32(0.5), rank=dpl.rank())
    run.wait()
    model, scaler = Noted(2, 2), torch.amp.GradScaler("cpu")
    model.note = "new"
    loaded = dpl.Checkpointer(tmp_path, model=model, scaler=scaler, off=off).load()
    assert (loaded.pop("loss"), loaded.pop("rank")) == (0.5, dpl.rank())
    assert repr(sorted(loaded.items())) == repr(sorted(values.items()))
    assert (model.note, scaler.get_scale()) == ("saved", 8)


@on_ranks("3-shm")
@pytest.mark.parametrize("under_fsdp", [False, True])
def test_frozen_parameters_are_left_out_unless_they_change(under_fsdp, tmp_path):
    from support import sharded

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 20_000), nn.Linear(20_000, 4), nn.Linear(4, 4))
        model[:2].requires_grad_(False)
        average = copy.deepcopy(model[2]).requires_grad_(False)
        if under_fsdp:
            sharded.shard_layers(model)
        optimizer = dpl.DistributedOptimizer(torch.optim.AdamW(model[2].parameters()), model)
        parts = {"model": model, "optimizer": optimizer, "average": average}
        return model, optimizer, average, dpl.Checkpointer(tmp_path, skip_frozen=True, **parts)

    with any_layout():
        model, optimizer, average, run = build(0)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        average.bias.data.fill_(7)
        run.save()
        run.wait()
        assert bytes_in(tmp_path) < 100_000
        again, _, average, run = build(0)
        run.load()
        torch.testing.assert_close(sharded.whole(again), sharded.whole(model), rtol=0, atol=0)
        assert average.bias.tolist() == [7] * 4
        with warned_once("leaves out the frozen parameter weight of 'average', which had other"):
            build(1)[-1].load()


@on_ranks("2-shm")
def test_objects_that_do_not_fit_are_named_before_any_is_changed(tmp_path):
    def parts(widths=(2, 3), trained=slice(None), apart=False, bias=True):
        model = nn.Sequential(nn.Linear(*widths, bias=bias))
        listed = list(model.parameters())[trained]
        groups = [{"params": [p], "lr": 1 / (n + 1)} for n, p in enumerate(listed)]
        optimizer = torch.optim.Adagrad(groups if apart else listed)
        return {"model": model, "optimizer": optimizer}

    run = dpl.Checkpointer(tmp_path, **parts(apart=True))
    run.save()
    run.wait()
    for misfit, words in [
        (parts(widths=(2, 4)), r"0.weight has the shape \(4, 2\), and was saved as \(3, 2\)"),
        (parts(bias=False), "it has no place for 0.bias"),
        (parts(trained=slice(1)), "the saved one also trained 0.bias"),
        (parts(), "0.weight and 0.bias were saved in different parameter groups"),
        (parts(apart=True) | {"teacher": nn.Linear(1, 1)}, "has no entry 'teacher'"),
        ({"model": nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3))}, "1.weight was not saved"),
    ]:
        before = copy.deepcopy(misfit["model"].state_dict())
        with pytest.raises(dpl.DplError, match=words):
            dpl.Checkpointer(tmp_path, **misfit).load()
        torch.testing.assert_close(misfit["model"].state_dict(), before, rtol=0, atol=0)


@on_ranks("2-shm")
def test_bad_arguments_and_drift_are_refused_on_all_ranks(tmp_path):
    for kind, words, arguments in [
        (ValueError, "keep must be 1 or more", {"keep": 0}),
        (ValueError, "'dpl' is taken", {"dpl": nn.Linear(1, 1)}),
        (TypeError, "Give plain values to save", {"step": 3}),
        (ValueError, "not the URL", {"folder": "s3://bucket/run"}),
        (NotADirectoryError, "test_checkpointer.py", {"folder": Path(__file__, "run")}),
        (dpl.MismatchError, "names", {f"model{dpl.rank()}": nn.Linear(1, 1)}),
        (dpl.DplError, "does not show on rank 1", {"folder": tmp_path / f"of{dpl.rank()}"}),
    ]:
        with pytest.raises(kind, match=words):
            dpl.Checkpointer(**{"folder": tmp_path / "run"} | arguments)
    training = Training("plain").train(0, 1)
    run = dpl.Checkpointer(tmp_path / "run", **training.parts)
    for kind, words, values in [
        (ValueError, "'model' is taken", {"model": 1}),
        (TypeError, "give it to dpl.Checkpointer", {"other": nn.Linear(1, 1)}),
        (dpl.DplError, "cannot save 'span'.*range", {"span": dpl.rank() or range(3)}),
    ]:
        with pytest.raises(kind, match=words):
            run.save(**values)
    run.save()
    training.model.first.bias.data += dpl.rank()
    with pytest.raises(dpl.MismatchError, match=r"drifted apart: parameter first\.bias"):
        run.save()
    assert names_in(tmp_path / "run") == checkpoints(1)


@on_ranks("2-shm")
def test_optimizers_that_hold_a_part_unannounced_are_refused(tmp_path):
    group = [dpl.new_group([rank]) for rank in range(2)][dpl.rank()]
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    dpl.DistributedOptimizer(optimizer, model, group=group, shard=True)
    with pytest.raises(ValueError, match=f"'optimizer' is sharded over rank {dpl.rank()} alone"):
        dpl.Checkpointer(tmp_path, model=model, optimizer=optimizer).save()
    pipe = dpl.Pipeline(pipelines.mlp_stages(), F.mse_loss, microbatches=1)
    with pytest.raises(ValueError, match="one stage only"):
        dpl.Checkpointer(tmp_path, model=pipe, optimizer=torch.optim.SGD(pipe.parameters()))


@on_ranks("2-shm")
def test_a_dropped_checkpointer_frees_its_model_and_still_finishes(tmp_path):
    may_write, write = threading.Event(), storage.write
    with mock.patch.object(storage, "write", lambda *args: may_write.wait() and write(*args)):
        run = dpl.Checkpointer(tmp_path, model=(model := nn.Linear(2, 2)))
        run.save(step=1)
        save, freed = run._run.save, weakref.ref(model)
        del run, model
        gc.collect()
        is_freed = freed() is None
        may_write.set()
        save.ended.wait()
    assert is_freed
    dpl.barrier()
    assert dpl.load(tmp_path) == {"step": 1}
