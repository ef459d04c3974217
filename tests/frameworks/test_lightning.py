"""DplStrategy on several ranks gives what Lightning gives in one process."""

import copy
import pickle
from itertools import chain

import pytest
import torch
from torch.utils import data

import dpl
from frameworks.sides import (
    CPUS,
    GPUS,
    Stream,
    assert_same,
    needs,
    on_gpu,
    one_process,
    weights_of,
    with_frameworks,
)
from support.told import refused


def modules():
    needs("lightning")
    from dpl.frameworks.lightning import DplStrategy
    from frameworks.programs import tasks

    return tasks, DplStrategy


def assert_alike(run, tolerance=None, **options):
    """`run` takes a strategy, which is None for one process, and the number of ranks."""
    with one_process():
        expected = run(None, 1)
    assert_same(found := run(modules()[1](**options), dpl.size()), expected, tolerance)
    return found


def fit(folder, strategy, loaders, task=None, checkpoint=None, **settings):
    tasks = modules()[0]
    task, recorder = task or tasks.Task(), tasks.Recorder()
    callbacks = [recorder, *settings.pop("callbacks", ())]
    trainer = tasks.trainer(folder, strategy, callbacks=callbacks, **settings)
    trainer.fit(task if strategy else dpl.local(task), *loaders, ckpt_path=checkpoint)
    assert strategy is None or strategy.root_device == dpl.device()
    return {"weights": weights_of(task), "logs": recorder.metrics, "steps": trainer.global_step}


@with_frameworks(*GPUS)
@pytest.mark.parametrize(
    ("task", "settings", "options"),
    [
        ("Task", {}, {}),
        ("Task", {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}, {"shard": True}),
        ("Adversaries", {}, {}),
    ],
    ids=["plain", "accumulated-sharded", "manual"],
)
def test_trains_as_one_process(task, settings, options, tmp_path):
    tasks = modules()[0]

    def run(strategy, ranks):
        return fit(tmp_path, strategy, tasks.loaders(ranks), getattr(tasks, task)(), **settings)

    assert len(assert_alike(run, **options)["logs"][-1]) >= 7


@with_frameworks(*CPUS)
def test_batch_norm_has_the_whole_batchs_statistics(tmp_path):
    tasks = modules()[0]

    def run(strategy, ranks):
        task = tasks.Task()
        task.network.insert(1, torch.nn.BatchNorm1d(4))
        return fit(tmp_path, strategy, tasks.loaders(ranks), task)

    assert_alike(run)


@with_frameworks(*CPUS)
def test_the_ranks_draw_their_own_dropout(tmp_path):
    tasks, strategy = modules()
    task, masks = tasks.Task(dropout=0.5), []
    task.network[2].register_forward_hook(lambda _, __, out: masks.append((out == 0).tolist()))
    fit(tmp_path, strategy(), tasks.loaders(dpl.size())[:1], task, max_epochs=1)
    first, second = dpl.allgather_object(masks[0])[:2]
    assert first != second


@with_frameworks(*CPUS)
@pytest.mark.parametrize("kind", ["dropping", "weighted", "stream", "batches", "dpl's"])
def test_loaders_keep_their_meaning(kind, tmp_path):
    tasks = modules()[0]

    def run(strategy, ranks):
        (train, held_out), size = tasks.loaders(ranks), tasks.WHOLE // ranks
        samples, generator = train.dataset, torch.Generator().manual_seed(3)
        if kind == "dropping":
            train = data.DataLoader(samples, size, True, drop_last=True, generator=generator)
        elif kind == "weighted":
            sampler = data.WeightedRandomSampler(range(1, 26), 19)
            train = data.DataLoader(samples, size, sampler=sampler)
        elif kind == "stream":
            train = data.DataLoader(Stream(samples), size)
            held_out = data.DataLoader(Stream(held_out.dataset), 2)
        elif kind == "batches":
            batches = [list(range(25))[at : at + size] for at in range(0, 25, size)]
            train = data.DataLoader(samples, batch_sampler=batches)
        else:
            train = (dpl.DataLoader if strategy else data.DataLoader)(samples, tasks.WHOLE)
        return fit(tmp_path, strategy, (train, held_out), val_check_interval=2)

    assert_alike(run)


@with_frameworks(*CPUS)
def test_data_that_the_script_has_divided(tmp_path):
    tasks = modules()[0]

    def run(strategy, ranks):
        own = data.Subset(tasks.samples(25), range(dpl.rank() if strategy else 0, 25, ranks))
        loader = data.DataLoader(own, tasks.WHOLE // ranks)
        return fit(tmp_path, strategy, [loader], use_distributed_sampler=False)

    assert_alike(run)


@with_frameworks(*GPUS)
def test_mixed_precision(tmp_path):
    """float16 brings a GradScaler, and needs a GPU. The one process on the CPU has float32 then."""
    tasks = modules()[0]

    def run(strategy, ranks):
        precision = ("16-mixed" if strategy else "32") if on_gpu() else "bf16-mixed"
        settings = {"precision": precision, "max_epochs": 1, "gradient_clip_val": 0.5}
        return fit(tmp_path, strategy, tasks.loaders(ranks), **settings)["weights"]

    assert_alike(run, tolerance=5e-3)


@with_frameworks(*GPUS)
def test_testing_and_predicting_count_every_sample_once(tmp_path):
    tasks = modules()[0]

    def run(strategy, _):
        trainer, task = tasks.trainer(tmp_path, strategy), tasks.Task()
        loader = data.DataLoader(tasks.samples(13), 2)
        return trainer.test(task, loader, verbose=False), torch.cat(trainer.predict(task, loader))

    assert len(assert_alike(run)[1]) == 13


@with_frameworks(*CPUS)
def test_each_rank_writes_its_own_predictions(tmp_path):
    tasks, strategy = modules()
    from lightning.pytorch.callbacks import BasePredictionWriter

    written = []

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            assert len(prediction) == len(indices)
            written.extend(indices)

    trainer = tasks.trainer(tmp_path, strategy(), callbacks=[Writer("batch")])
    trainer.predict(tasks.Task(), data.DataLoader(tasks.samples(13), 2))
    assert sorted(chain(*dpl.allgather_object(written))) == list(range(13))


@with_frameworks(*GPUS)
def test_checkpoints_pass_between_a_stock_strategy_and_a_sharded_job(tmp_path):
    tasks, ours = modules()
    from lightning.pytorch.callbacks import ModelCheckpoint

    def run(strategy, ranks, checkpoint=None, shuffle=False):
        folder = tmp_path / ("job" if strategy else f"alone-{dpl.rank()}")
        saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        settings = {} if checkpoint else {"enable_checkpointing": True, "callbacks": [saving]}
        task = tasks.Task(adam=True, seed=bool(checkpoint))
        loaders = tasks.loaders(ranks, shuffle=shuffle)
        return fit(tmp_path, strategy, loaders, task, checkpoint, **settings)["weights"]

    expected = assert_alike(run, shard=True)
    with one_process():
        assert_same(run(None, 1, tmp_path / "job/epoch=0.ckpt"), expected)
    assert_same(run(ours(shard=True), dpl.size(), tmp_path / "alone-0/epoch=0.ckpt"), expected)


@with_frameworks(*CPUS)
def test_a_resumed_job_goes_on_in_the_same_order(tmp_path):
    tasks, strategy = modules()
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Unscheduled(tasks.Task):  # Lightning does not save the sums of an epoch's metrics
        def configure_optimizers(self):
            return super().configure_optimizers()[0]

    def run(checkpoint, seed, **settings):
        loaders, task = tasks.loaders(dpl.size())[:1], Unscheduled(seed=seed)
        return fit(tmp_path, strategy(), loaders, task, checkpoint, **settings)["weights"]

    by_steps = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=7)
    by_epochs = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    expected = run(None, 0, enable_checkpointing=True, callbacks=[by_steps, by_epochs])
    for name in "step=7", "epoch=0":
        torch.testing.assert_close(run(tmp_path / f"{name}.ckpt", 1), expected, rtol=0, atol=0)


@with_frameworks(*GPUS)
def test_a_failed_fit_leaves_its_last_step_where_it_is_to_be_saved(tmp_path):
    tasks, strategy = modules()
    from lightning.pytorch.callbacks import LambdaCallback

    from dpl.frameworks.lightning import SaveOnFailure

    def fail(trainer, *_):
        if trainer.global_step == 2:
            raise ZeroDivisionError

    saving = SaveOnFailure(tmp_path)
    settings = {"enable_checkpointing": True, "callbacks": [saving]}
    with refused("needs the Trainer to have strategy=DplStrategy"):
        tasks.trainer(tmp_path, **settings).fit(tasks.Task(), *tasks.loaders(1))
    settings["callbacks"].append(LambdaCallback(on_train_batch_start=fail))
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, strategy(), tasks.loaders(dpl.size()), tasks.Counting(), "last", **settings)
    with saving._run._last_step.held(lambda: False) as note:
        assert (note.label, note.holds()) == ("step=2", True)
    saving._run._drop_note()


@with_frameworks(*CPUS)
def test_a_finished_fit_leaves_the_scripts_files_in_the_last_steps_folder(tmp_path):
    tasks, strategy = modules()
    from dpl.frameworks.lightning import SaveOnFailure

    (own := tmp_path / "last_step" / f"notes-{dpl.rank()}.txt").parent.mkdir(exist_ok=True)
    own.write_text("mine")
    settings = {"enable_checkpointing": True, "callbacks": [SaveOnFailure(tmp_path)]}
    fit(tmp_path, strategy(), tasks.loaders(dpl.size()), checkpoint="last", **settings)
    dpl.barrier()
    assert own.read_text() == "mine"


@with_frameworks(*CPUS)
def test_early_stopping_decides_alike_on_a_metric_without_sync_dist(tmp_path):
    tasks = modules()[0]
    from lightning.pytorch.callbacks import EarlyStopping

    def run(strategy, ranks):
        stopping = EarlyStopping("confidence", min_delta=0.05, patience=1, mode="max")
        return fit(tmp_path, strategy, tasks.loaders(ranks), callbacks=[stopping], max_epochs=9)

    assert 1 < len(assert_alike(run)["logs"]) < 9


@with_frameworks(*CPUS)
def test_the_module_and_the_trainer_are_left_as_they_were(tmp_path):
    tasks, strategy = modules()
    from lightning.pytorch.callbacks import LambdaCallback

    def make_copies(_, task):
        for each in copy.deepcopy(task), pickle.loads(pickle.dumps(task)):
            assert each.log.args[0] is each

    copying, task = LambdaCallback(on_train_epoch_end=make_copies), tasks.Task()
    trainer = tasks.trainer(tmp_path, strategy(), max_epochs=1, callbacks=[copying])
    for epochs in 1, 2:
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(task, *tasks.loaders(dpl.size()))
        assert (trainer.global_step, trainer.callbacks) == (5 * epochs, [copying])
        assert "log" not in vars(task)
    weights_of(task)


@with_frameworks(*CPUS)
def test_what_is_not_supported_is_refused_by_name(tmp_path):
    tasks, strategy = modules()
    samples = tasks.samples(8)

    class ByIterator(tasks.Task):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    for cause, task, loader in [
        ("no torch DataLoader", tasks.Task(), list(data.DataLoader(samples, 2))),
        ("batch_size=None", tasks.Task(), data.DataLoader(samples, None)),
        ("MicrobatchLoader", tasks.Task(), dpl.MicrobatchLoader(samples, 4)),
        ("dataloader_iter", ByIterator(), data.DataLoader(samples, 2)),
    ]:
        with refused(cause):
            tasks.trainer(tmp_path, strategy()).fit(task, loader)
    with refused(r"ask for 5 ranks, but \d have been started"):
        tasks.trainer(tmp_path, strategy(), devices=5)
