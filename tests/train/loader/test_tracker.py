"""The weights are those of the batch in use. 19 samples in sixes end in a batch of one."""

import contextlib
import copy
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils import data

import dpl
from support import losses
from support.loops import (
    READERS,
    ahead,
    copied,
    epochs,
    fit,
    for_each_reader,
    in_thread,
    learner,
    load,
    loss_of,
    pairs,
    strict,
    tokens,
)
from support.oracle import Together, assert_trains_as_one, case, mlp
from support.pipelines import Twins, mlp_batch, mlp_stages
from support.ranks import on_ranks

UNCOPIED = ("plain", "ahead", "three ahead", "thread", "slowest thread", "fastest thread")


def with_logging(run, read):
    model, optimizer = learner(run)
    loader, logged = load(run, pairs(run, 19)), []
    for _ in range(2):
        for batch in read(loader):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
            logged.append(run.average(loss))
        # After the loop all ranks count alike, also the one that had filler.
        logged.append(torch.tensor(1.0) if run.alone else dpl.average(dpl.rank() * 1.0))
    return [model, *logged]


def accumulating(run, read):
    model, optimizer = learner(run)
    for number, batch in enumerate(read(epochs(load(run, pairs(run, 19)), 3)), 1):
        with run.no_sync(optimizer) if number % 3 else contextlib.nullcontext():
            loss_of(model, batch).backward()
        if number % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


def two_passes_on_each(run, read):
    """The second does not touch the batch, as a generator's pass in a GAN."""
    model, optimizer = learner(run)
    for batch in read(load(run, pairs(run, 19))):
        x = next(iter(batch.values() if isinstance(batch, dict) else batch))
        untraceable = torch.tensor(x.tolist(), dtype=x.dtype)
        fit(model, optimizer, [batch])
        fit(model, optimizer, [untraceable], lambda model, x: model(x).square().mean())
    return model


@on_ranks("3-shm", slow=["2+1"])
def test_reading_ahead():
    strict()
    for_each_reader(with_logging)
    for_each_reader(accumulating, ["copies ahead", "copies in a thread", "chunks", "list"])


@on_ranks("3-shm")
@pytest.mark.slow
def test_reading_ahead_without_marks():
    strict(compiling=True)
    for script in with_logging, accumulating, two_passes_on_each:
        for_each_reader(script, UNCOPIED)


@on_ranks("3-shm")
@pytest.mark.slow
def test_a_pass_that_does_not_touch_its_batch():
    strict()
    for_each_reader(two_passes_on_each, [name for name in READERS if "list" not in name])


@on_ranks("3-sim")
@pytest.mark.slow
def test_a_prefetcher_that_moves_batches_to_the_gpu():
    strict()
    for script in with_logging, accumulating:
        read = lambda batches: ahead(copied(batches, dpl.device()))  # noqa: E731
        assert_trains_as_one(functools.partial(script, read=read))


@on_ranks("3-shm")
@pytest.mark.slow
def test_reading_ahead_with_workers_and_sync_batch_norm():
    def script(run, read):
        kind = nn.BatchNorm1d if run.alone else dpl.SyncBatchNorm
        model, optimizer = learner(run, lambda: nn.Sequential(mlp(), kind(3).double()))
        return fit(model, optimizer, read(epochs(load(run, pairs(run, 20), num_workers=1), 2)))

    strict()
    for_each_reader(script, ["copies ahead", "copies in a thread"])


@on_ranks("3-shm")
def test_stored_batches():
    def script(run, keep):
        model, optimizer = learner(run)
        fit(model, optimizer, itertools.islice(keep(load(run, pairs(run, 12), 5)), 8))
        own = run.whole(6, 6), run.whole(6, 3)  # of no loader, and divided evenly
        return fit(model, optimizer, [own if run.alone else [t[dpl.rank() :: 3] for t in own]])

    strict()
    for keep in (
        itertools.cycle,
        lambda loader: itertools.repeat(next(iter(loader))),
        lambda loader: list(loader)[::-1] * 2,
    ):
        assert_trains_as_one(functools.partial(script, keep=keep))


@on_ranks("3-shm")
def test_skipped_batches_are_no_reading_ahead():
    def script(run, skipped):
        model, optimizer = learner(run)
        loader, labels = load(run, pairs(run, 19)), []
        next(iter(loader))
        for number, (x, y) in enumerate(epochs(loader, 2)):
            labels.append(y)
            if number not in skipped:
                fit(model, optimizer, copied([(x, y)]))
        return model

    for compiling in False, True:
        strict(compiling)
        for skipped in (2,), (1, 2, 3), *([] if compiling else [(0,)]):
            assert_trains_as_one(functools.partial(script, skipped=skipped))


@on_ranks("3-shm")
def test_calls_on_some_batches_only_and_the_end_of_a_prefetched_loop():
    def script(run, read, logged_at, figure=lambda loss: loss.item(), declares=True):
        model, optimizer = learner(run)
        logged = []
        for number, batch in enumerate(read(load(run, pairs(run, 19)))):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
            if number in logged_at:
                logged.append(figure(loss) if run.alone else dpl.average(figure(loss)))
        if declares and not run.alone:
            dpl.set_weight(1)
        logged.append(1.0 if run.alone else dpl.average(dpl.rank() * 1.0))
        return [model, *(torch.tensor(each, dtype=torch.float64) for each in logged)]

    readers = "ahead", "slowest thread", "fastest thread"
    for compiling in False, True:
        strict(compiling)
        for logged_at in (1,), (3,), (1, 3):
            for_each_reader(functools.partial(script, logged_at=logged_at), readers)
        for name in readers:
            with pytest.raises(dpl.DplError, match=r"its last batch.*or comes after the loop"):
                script(Together({}), READERS[name], (1, 3), lambda loss: 2 * loss.item())


@on_ranks("3-shm")
def test_a_result_of_the_last_prefetched_batch_alone_has_its_weights():
    def script(run, read):
        model, optimizer = learner(run)
        total = torch.zeros(())
        for number, (x, y) in enumerate(read(load(run, pairs(run, 20)))):
            fit(model, optimizer, [(x, y)])
            total = total + 0 * y.sum()
            if number == 3:
                of_last = run.average(y.mean())
        # This comes from all batches, so the ranks count alike.
        return [model, of_last, total + 1 if run.alone else dpl.average(total + dpl.rank())]

    strict()
    for_each_reader(script, ("ahead", "three ahead", "slowest thread", "fastest thread"))


@on_ranks("3-shm")
def test_the_next_batch_is_fetched_between_forward_and_backward():
    def script(run):
        model, optimizer = learner(run)
        batches = epochs(load(run, pairs(run, 19)))
        batch = next(batches)
        for _ in range(6):
            loss = loss_of(model, batch)
            batch = next(batches)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return model

    strict()
    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_a_plain_evaluation_inside_a_prefetched_loop():
    def script(run, read):
        model, optimizer = learner(run)
        validation, logged = load(run, pairs(run, 9), 4), []
        for batch in read(load(run, pairs(run, 19))):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
            with torch.no_grad():
                logged += [run.average(loss_of(model, each)) for each in validation]
            logged.append(run.average(2 * loss))
        return [model, *logged]

    for compiling in False, True:
        strict(compiling)
        for_each_reader(script, ["plain", "ahead", "slowest thread", "fastest thread"])


@on_ranks("3-shm")
def test_a_kept_validation_iterator():
    def script(run, mode, when):
        model, optimizer = learner(run)
        validation, logged = copied(epochs(load(run, pairs(run, 5), 4))), []

        def validate():
            with mode():
                logged.append(run.average(loss_of(model, next(validation))))

        for batch in copied(load(run, pairs(run, 19))):
            optimizer.zero_grad()
            when == "first" and validate()
            loss = loss_of(model, batch)
            when == "before backward" and validate()
            loss.backward()
            logged.append(run.average(loss))
            optimizer.step()
            when == "last" and validate()
        return [model, *logged]

    for compiling, mode in (
        (False, torch.no_grad),
        (False, torch.enable_grad),
        (True, torch.no_grad),
    ):
        strict(compiling)
        for when in "first", "before backward", "last":
            assert_trains_as_one(functools.partial(script, mode=mode, when=when))


@on_ranks("3-shm")
@pytest.mark.parametrize("is_kept", [False, True], ids=["a whole loop", "a kept iterator"])
def test_a_validation_between_the_forward_and_backward_pass_on_a_stored_batch(is_kept):
    def script(run, keep, mode, declares):
        model, optimizer = learner(run)
        validation, logged = load(run, pairs(run, 9), 4), []
        kept = epochs(validation)
        for x, y in itertools.islice(keep(load(run, tokens(run, 22), 5)), 7):
            optimizer.zero_grad()
            count = int((y >= 0).sum()) if declares else len(y)
            if declares and not run.alone:
                dpl.set_weight(count)
            # dpl cannot read a count that is a Python number.
            loss = (model(x).square().sum(-1) * (y >= 0)).sum() / count
            with mode():
                for each in [next(kept)] if is_kept else validation:
                    logged.append(run.average(loss_of(model, each)))
            loss.backward()
            optimizer.step()
        return [model, *logged]

    strict()
    keeps = list, itertools.cycle, lambda loader: itertools.repeat(next(iter(loader)))
    ways = (torch.no_grad, False), (torch.no_grad, True), (torch.enable_grad, False)
    for keep, (mode, declares) in itertools.product(keeps, ways):
        with case((keeps.index(keep), mode.__name__, declares)):
            assert_trains_as_one(functools.partial(script, keep=keep, mode=mode, declares=declares))


@on_ranks("3-shm")
def test_an_earlier_batch_in_a_running_statistic_is_no_second_batch_of_the_pass():
    def script(run):
        model, optimizer = learner(run)
        statistic = torch.zeros(6, dtype=torch.float64)
        for x, y in ahead(load(run, pairs(run, 20))):
            statistic = statistic + 0 * x.mean(0)  # at 0, since each rank has its own
            fit(model, optimizer, [(x - statistic, y)])
        return model

    strict()
    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_two_loaders():
    def script(run, how, sizes=(6, 4)):
        model, optimizer = learner(run)
        options = {"auto_weight": False} if how == "scaled" and not run.alone else {}
        loaders = [load(run, pairs(run, 3 * size), size, **options) for size in sizes]
        for batches in zip(*loaders, strict=True):
            optimizer.zero_grad()
            losses = [loss_of(model, batch) for batch in batches]
            if options:
                counts = [loader.samples for loader in loaders]
                losses = [each * n / dpl.average(n) for each, n in zip(losses, counts, strict=True)]
            for loss in losses if how == "apart" else [sum(losses)]:
                loss.backward()
            optimizer.step()
        return model

    strict()
    assert_trains_as_one(functools.partial(script, how="summed", sizes=(6, 3)))
    assert_trains_as_one(functools.partial(script, how="summed", sizes=(4, 4)))
    assert_trains_as_one(functools.partial(script, how="apart"))
    assert_trains_as_one(functools.partial(script, how="scaled"))
    with pytest.raises(dpl.DplError, match=r"two loaders.*test_tracker.py.*auto_weight=False"):
        script(Together({}), "summed")


@on_ranks("3-shm")
@pytest.mark.slow
def test_evaluating_through_a_prefetcher():
    strict()
    model, dataset = mlp(), pairs(Together({}), 19)
    x = dataset.tensors[0]
    for name, mode in itertools.product(READERS, (torch.no_grad, torch.enable_grad)):
        loader, rows, losses = dpl.DataLoader(dataset, 6), [], []
        with mode():
            for batch in READERS[name](loader):
                own_x, own_y = batch.values() if isinstance(batch, dict) else batch
                rows.append(loader.gather(output := model(own_x)))
                losses.append(dpl.average(mse_loss(output, own_y).item()))
        torch.testing.assert_close(torch.cat(rows), model(x).detach(), msg=name)
        wanted = [mse_loss(model(a), b).item() for a, b in data.DataLoader(dataset, 6)]
        assert losses == pytest.approx(wanted), name


@on_ranks("3-shm", slow=["1"])
def test_a_resume_goes_on_after_the_batch_last_trained_on():
    def script(run, read, stop):
        model, optimizer = learner(run)
        dataset = pairs(run, 19)
        loader = load(run, dataset)
        if run.alone:
            return fit(model, optimizer, epochs(loader, 2))
        for batch in itertools.islice(read(epochs(loader, 2)), stop):
            fit(model, optimizer, [batch])
            state = loader.state_dict()
        loader = load(run, dataset)
        loader.load_state_dict(state)
        return fit(model, optimizer, read(epochs(loader, 2 - loader.epoch)))

    strict()
    for stop in 1, 4, 7:
        names = ["ahead", "copies three ahead", "copies in a thread"]
        for_each_reader(functools.partial(script, stop=stop), names)


@on_ranks("2-shm")
@pytest.mark.slow
def test_reading_ahead_compiles_nothing_more():
    strict()
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model, optimizer = learner(run := Together({}))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    loader = load(run, pairs(run, 24))
    for read in READERS.values():
        fit(compiled, optimizer, read(loader))
    assert len(graphs) == 1


@on_ranks("2-shm")
def test_a_plain_loop_gets_plain_tensors():
    strict()
    model, optimizer = learner(run := Together({}))
    loader, kinds = load(run, pairs(run, 19)), set()
    kinds.add(type(next(iter(loader))[0]))
    for _ in range(2):
        for batch in loader:
            fit(model, optimizer, [batch])
            kinds.add(type(batch[0]))
        kinds.add(type(batch[0]))
        with torch.no_grad():
            kinds |= {type(x) for x, _ in loader if dpl.average(1.0)}
            kinds |= {type(x) for x, _ in load(run, pairs(run, 24)) if model(x).any()}
            dpl.average(1.0)
    assert kinds == {torch.Tensor}


@on_ranks("2-shm")
def test_epochs_advance_where_a_thread_reads_and_dpl_is_never_called():
    loader = dpl.DataLoader(torch.arange(8), 4)
    for epoch in range(3):
        assert loader.epoch == epoch
        for _held in in_thread(loader):
            pass


@on_ranks("3-shm")
def test_a_thread_that_logs_and_a_thread_that_trains():
    def script(run):
        model, optimizer = learner(run)
        loader = load(run, pairs(run, 19))

        def train():
            for batch in ahead(loader):
                fit(model, optimizer, [batch])
                with ThreadPoolExecutor(1) as logger:
                    logger.submit(run.average, torch.ones(())).result()

        with ThreadPoolExecutor(1) as trainer:
            trainer.submit(train).result()
        return model

    strict()
    assert_trains_as_one(script)


@on_ranks("3-shm")
@pytest.mark.slow
def test_a_hugging_face_model_with_checkpointing_behind_a_prefetcher():
    transformers = pytest.importorskip("transformers")

    def make():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=2, **sizes)
        model = transformers.LlamaForCausalLM(config)
        model.gradient_checkpointing_enable({"use_reentrant": True})
        return model

    def collate(rows):
        ids = torch.stack(rows)
        fields = {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0, "labels": ids}
        return transformers.BatchEncoding(fields)

    def script(run, read):
        model, optimizer = learner(run, make)
        count = lambda batch: (batch["labels"][:, 1:] >= 0).sum()  # noqa: E731
        rows = [torch.tensor([n % 9, 3, n % 5, -100 if n % 4 else 1]) for n in range(19)]
        loader = load(run, rows, collate_fn=collate, weight_fn=count)
        moved = ({key: value.clone() for key, value in batch.items()} for batch in loader)
        return fit(model, optimizer, read(moved), lambda model, batch: model(**batch).loss)

    strict()
    for read in iter, ahead, in_thread:
        assert_trains_as_one(functools.partial(script, read=read), tolerance=1e-5)


@on_ranks("2+2")
@pytest.mark.slow
def test_replicas_of_a_pipeline_behind_a_prefetcher():
    strict()
    twins, (x, y) = Twins(mlp_stages(), mse_loss), mlp_batch(15)
    for options in {}, {"weight_fn": lambda batch: len(batch[0])}:
        loader = dpl.DataLoader(data.TensorDataset(x, y), 7, group=twins.pipe.data_group, **options)
        for own, whole_x, whole_y in zip(
            ahead(copied(loader)), x.split(7), y.split(7), strict=True
        ):
            mse_loss(twins.whole(whole_x), whole_y).backward()
            twins.pipe.train_step(*own.values())
            twins.step()


@on_ranks("2-shm")
@pytest.mark.parametrize("samples", [14, 15])
def test_a_count_over_a_window_of_batches_does_not_hide_which_one_a_pass_is_on(samples):
    def script(run):
        model, optimizer = learner(run)
        loader = load(run, data.Subset(losses.samples(run), range(samples)), 6)
        for _ in range(3):
            window = list(itertools.islice(loader, 3))
            count = sum((y >= 0).sum() for _, y in window)
            for left, (x, y) in zip((2, 1, 0), window, strict=True):
                with run.no_sync(optimizer) if left else contextlib.nullcontext():
                    (losses.tokens(model(x), y, reduction="sum") / count).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    strict()
    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_a_teachers_batch_norm_behind_a_prefetcher_counts_the_batch_that_it_sees():
    def script(run):
        model, optimizer = learner(run, lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3).double()))
        teacher = copy.deepcopy(model)
        for x, _ in ahead(load(run, pairs(run, 20))):  # the last batch leaves a rank filler
            with torch.no_grad():
                target = teacher(x.flip(1))
            fit(model, optimizer, [(x, target)])
        return model, teacher

    strict()
    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_batch_norm_is_renewed_behind_a_prefetcher_and_not_upset_by_a_look_at_a_stored_batch():
    def script(run):
        model, optimizer = learner(run, lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3).double()))
        loader = load(run, pairs(run, 20))
        stored, _ = list(loader)[-1]
        for batch in loader:
            with torch.no_grad():
                model.eval()(stored)
            fit(model.train(), optimizer, [batch])
        averaged = copy.deepcopy(model)
        torch.optim.swa_utils.update_bn(ahead(x * 1 for x, _ in loader), averaged)
        return model, averaged

    strict()
    assert_trains_as_one(script)
