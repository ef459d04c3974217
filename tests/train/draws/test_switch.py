"""Under one seed, each sample has its own draws, and all else is drawn alike on all ranks."""

import contextlib
import functools
import itertools
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import dpl
from support.loader_datasets import Noise
from support.loops import (
    READERS,
    ahead,
    epochs,
    fit,
    in_thread,
    learner,
    load,
    loss_of,
    pairs,
    strict,
)
from support.oracle import Together, assert_trains_as_one
from support.ranks import on_ranks
from support.told import refused


def number():
    return torch.rand((), device=dpl.device(), dtype=torch.float64).item()


def assert_own(numbers):
    everyones = [each for theirs in dpl.allgather_object(numbers) for each in theirs]
    assert len(set(everyones)) == len(everyones) > 0


def assert_shared(numbers):
    assert dpl.allgather_object(numbers) == [numbers] * dpl.size()
    assert len(set(numbers)) == len(numbers) > 0


class Probe(nn.Linear):
    """Notes a draw in each forward pass, and draws more the more rows it gets."""

    def __init__(self):
        super().__init__(6, 3, dtype=torch.float64)
        self.drawn = []

    def forward(self, x):
        y = super().forward(x)
        self.drawn.append(number())
        return nn.functional.dropout(y)


def prepared(samples=17, batch_size=7, **options):
    run = Together({})
    model, optimizer = learner(run, Probe)
    torch.manual_seed(0)
    return model, optimizer, dpl.DataLoader(pairs(run, samples), batch_size, **options)


@on_ranks("3-shm", "2-gpu")
def test_draws_are_own_in_the_loop_and_shared_around_the_update():
    for options in {}, {"seed": 1}, {"generator": torch.Generator()}:
        model, optimizer, loader = prepared(**options)
        own, shared = model.drawn, [number()]
        optimizer.register_step_post_hook(lambda *_, shared=shared: shared.append(number()))
        for _ in range(2):
            for batch in loader:
                own.append(number())
                with optimizer.no_sync():
                    loss_of(model, batch).backward()
                with dpl.shared_rng():
                    shared.append(number())
                loss_of(model, batch).backward()
                shared.append(number())
                optimizer.step()
                own += [number() for _ in dpl.DataLoader(range(6), 3, **options)]
                own.append(number())
            shared.append(number())
        for _ in range(2):  # no shared draw comes between these
            fit(model, optimizer, dpl.DataLoader(loader.dataset, 7, **options))
        next(iter(loader))
        assert_own(own)
        assert_shared([*shared, number()])


@on_ranks("3-shm")
@pytest.mark.parametrize("reader", READERS)
def test_behind_any_reader(reader):
    strict()
    model, optimizer, loader = prepared(28, 6)
    shared = []
    for _ in range(2):
        for batch in READERS[reader](loader):
            loss_of(model, batch).backward()
            shared.append(number())
            optimizer.step()
        shared.append(number())
    # The first of those copies is made before anything shows that batches are stored.
    unseen = (0, 5) if reader == "list of copies" else ()
    assert_own([each for step, each in enumerate(model.drawn) if step not in unseen])
    assert_shared(shared)


@on_ranks("3-shm")
def test_microbatches_and_closures():
    model, optimizer, plain = prepared()
    shared = []
    for batch in dpl.MicrobatchLoader(plain.dataset, 7, microbatch_size=2):
        for part in batch:
            loss_of(model, part).backward()
        shared.append(number())
        optimizer.step()

    class Noisy(torch.optim.SGD):
        def step(self, closure):
            for _ in range(2):
                shared.append(number())
                closure()
            shared.append(number())

    del optimizer
    optimizer = dpl.DistributedOptimizer(Noisy(model.parameters()), model)
    for batch in plain:
        optimizer.step(lambda batch=batch: loss_of(model, batch).backward())
    assert_own(model.drawn)
    assert_shared(shared)


@on_ranks("3-shm")
def test_draws_between_two_passes_are_own_from_the_second_step_on():
    model, optimizer, loader = prepared(31)
    shared = []
    for batch in loader:
        for _ in range(2):
            loss_of(model, batch).backward()
        shared.append(number())
        optimizer.step()
    assert_own([model.drawn[0], *model.drawn[2:]])
    assert_shared(shared)


@on_ranks("3-shm")
def test_the_script_may_seed_and_fork_inside_the_loop():
    model, optimizer, loader = prepared()
    shared, validations = [], []
    for batch in loader:
        with torch.random.fork_rng():
            torch.manual_seed(5)
            validations.append([number() for _ in dpl.DataLoader(range(6), 3)])
        with torch.random.fork_rng():
            loss_of(model, batch).backward()
        optimizer.step()
        model.drawn[-1] += number()
        with dpl.shared_rng():
            shared.append(number())
    assert validations == [validations[0]] * 3
    assert_own(validations[0] + model.drawn)
    assert_shared([*shared, number()])


class Dropping(nn.Module):
    """Scales its layers by numbers that are drawn once for the batch."""

    def __init__(self, shared, call):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6, dtype=torch.float64) for _ in range(3))
        self.shared, self.call = shared, call

    def block(self, layer, x):
        with self.shared():
            scale = torch.rand((), dtype=x.dtype)
        return x + scale * layer(x).tanh()

    def forward(self, x):
        for layer in self.layers:
            x = self.call(self.block, layer, x.requires_grad_())
        return x[:, :3]


CALLS = {
    "plain": lambda block, *inputs: block(*inputs),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
}


@on_ranks("3-shm")
@pytest.mark.parametrize("call", [*CALLS, pytest.param("compiled", marks=pytest.mark.slow)])
def test_shared_draws_and_gradient_noise_are_those_of_one_process(call):
    def script(run):
        shared = contextlib.nullcontext if run.alone else dpl.shared_rng
        model, optimizer = learner(run, lambda: Dropping(shared, CALLS.get(call, CALLS["plain"])))
        forward = torch.compile(model, backend="aot_eager") if call == "compiled" else model
        loader = load(run, pairs(run, 17), 7)
        torch.manual_seed(3)
        for batch in epochs(loader, 2):
            optimizer.zero_grad()
            loss_of(forward, batch).backward()
            for parameter in model.parameters():
                parameter.grad += 0.01 * torch.randn_like(parameter)
            optimizer.step()
        return model, torch.rand(3)

    assert_trains_as_one(script)


@on_ranks("3-shm", "2-gpu")
def test_checkpointed_dropout_is_repeated_exactly():
    def trained(call):
        model, optimizer, loader = prepared()
        for x, _ in loader:
            CALLS[call](model, x.to(dpl.device()).requires_grad_()).square().mean().backward()
            optimizer.step()
        return model.weight

    expected = trained("plain")
    assert torch.equal(trained("checkpoint"), expected)
    assert torch.equal(trained("reentrant"), expected)


@on_ranks("3-shm")
def test_shared_rng_refuses_generators_that_differ():
    model, optimizer = learner(
        run := Together({}), lambda: Dropping(dpl.shared_rng, CALLS["plain"])
    )
    with refused(r"shared_rng.*same seed"):
        fit(model, optimizer, load(run, pairs(run, 12)))


@on_ranks("2-shm")
def test_a_group_of_one_draws_what_the_plain_script_does():
    def drawn(kind, **options):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        batches = [(x.tolist(), number()) for x in epochs(kind(Noise(), 5, **options), 2)]
        return batches, number()

    alone = [dpl.new_group([rank]) for rank in range(2)][dpl.rank()]
    assert drawn(dpl.DataLoader, group=alone) == drawn(data.DataLoader)


@on_ranks("3-shm")
def test_a_dataset_and_collate_fn_draw_for_each_rank_and_leave_the_script_alone():
    def collate(samples):
        return torch.stack([Noise()[0] for _ in samples])

    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    loaders = [dpl.DataLoader(Noise(), 6) for _ in range(2)]
    loaders.append(dpl.DataLoader(range(12), 6, collate_fn=collate))
    assert_own(torch.cat([x for each in loaders for x in epochs(each, 2)]).flatten().tolist())
    assert random.random() == random.Random(1).random()


@on_ranks("3-shm")
def test_ranks_that_hold_one_share_draw_alike():
    """As the ranks of a tensor-parallel layer do, whose loaders have different groups."""
    rank = dpl.rank()
    groups = dpl.new_group([0, 1]), dpl.new_group([0, 2])
    drawn = {}
    for number_of_group, group in enumerate(groups):
        if rank in group.ranks:
            torch.manual_seed(1)
            drawn[number_of_group] = [number() for _ in dpl.DataLoader(range(4), 2, group=group)]
    first, second, third = dpl.allgather_object(drawn)
    assert second[0] == third[1] != first[0] == first[1]


@on_ranks("3-shm", slow=["2+2"])
def test_each_stage_of_a_pipeline_has_its_own_draws():
    stages = [Probe(), nn.Sequential(nn.Linear(3, 6, dtype=torch.float64), Probe())]
    stages += [nn.Sequential(nn.Linear(3, 6, dtype=torch.float64), Probe())] * (dpl.size() == 3)
    pipe = dpl.Pipeline(stages, nn.MSELoss(), microbatches=2)
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(pipe.parameters()), pipe)
    of_batch, shared = [], []
    for x, y in dpl.DataLoader(pairs(Together({}), 16), 8, group=pipe.data_group):
        of_batch.append(number())
        pipe.train_step(x, y)
        shared.append(number())
        optimizer.step()
    assert_own(next(each for each in pipe.modules() if isinstance(each, Probe)).drawn)
    assert_shared(shared)
    assert dpl.allgather_object(of_batch, group=pipe.stage_group) == [of_batch] * pipe.stages
    assert len(set(map(tuple, dpl.allgather_object(of_batch)))) == dpl.size() // pipe.stages


@on_ranks("3-shm")
def test_functions_that_build_equal_stages_give_them_other_weights():
    builders = [lambda: nn.Linear(3, 3), lambda: nn.Linear(3, 3), lambda: nn.Linear(3, 9)]
    pipe = dpl.Pipeline(builders, nn.MSELoss(), microbatches=2)
    assert_own(pipe.module.weight.flatten().tolist())
    assert_shared([number()])


@on_ranks("3-shm")
def test_a_step_while_a_prefetchers_thread_reads_a_stream():
    """The thread has seeded the global generators for the stream, as the script switches them."""
    model, optimizer, plain = prepared(21)
    reading, stepped = threading.Semaphore(0), threading.Semaphore(0)

    class Stream(data.IterableDataset):
        def __iter__(self):
            for place, sample in enumerate([*plain.dataset, None]):
                if place in (7, 14, 21):
                    reading.release()
                    assert stepped.acquire(timeout=100)
                of_stream.append(torch.rand(()).item())
                yield from [sample] if sample else []

    of_stream = []
    model.forward = functools.partial(nn.Linear.forward, model)
    for batch in in_thread(dpl.DataLoader(Stream(), 7)):
        assert reading.acquire(timeout=100)
        fit(model, optimizer, [batch])
        stepped.release()
    assert_shared([*of_stream, number()])


@on_ranks("3-shm", "2-gpu")
@pytest.mark.parametrize("loop", ["plain", "ahead across epochs", "a loader for each epoch"])
def test_a_resume_is_bit_for_bit(loop, tmp_path):
    def run(resume_at=None):
        strict()
        model, optimizer, loader = prepared(shuffle=True)
        saved = {"model": model, "optimizer": optimizer, "loader": loader}
        if loop == "a loader for each epoch":
            del saved["loader"]
        if resume_at is not None:
            torch.manual_seed(99)
            dpl.load(tmp_path / str(resume_at), **saved)
        anew = (dpl.DataLoader(loader.dataset, 17, shuffle=True) for _ in itertools.count())
        batches = epochs(loader) if "loader" in saved else itertools.chain.from_iterable(anew)
        batches = ahead(batches) if "ahead" in loop else batches
        for step, batch in zip(range(resume_at or 0, 7), batches, strict=False):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            model.bias.grad += number()
            optimizer.step()
            if resume_at is None and step in (1, 2, 3):
                dpl.save(tmp_path / str(step + 1), **saved)
        return model.weight

    expected = run()
    for step in 2, 3, 4:
        assert torch.equal(run(step), expected), step


@on_ranks("3-shm")
def test_epochs_draw_anew_though_the_loader_has_a_generator_and_is_read_ahead():
    for name in "plain", "ahead", "three ahead", "thread", "list":
        model, optimizer, loader = prepared(21, generator=torch.Generator())
        for _ in range(3):
            fit(model, optimizer, READERS[name](iter(loader)))
        assert len(set(model.drawn)) == len(model.drawn), name
        assert_shared([number()])


@on_ranks("3-shm")
def test_an_epochs_only_batch_has_own_draws_though_it_is_read_ahead():
    model, optimizer, loader = prepared(7)
    fit(model, optimizer, ahead(loader))
    assert_own(model.drawn)
    assert_shared([number()])
