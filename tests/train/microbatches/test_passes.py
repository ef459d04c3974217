"""The loop over a batch's microbatches leaves the whole batch's gradient, or raises."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpl
from dpl.train.gradients import buckets
from support import loops
from support.oracle import (
    Together,
    assert_trains_as_one,
    mlp,
    prepared,
    small_thresholds,
    without_gaps,
)
from support.ranks import on_ranks
from support.text import fit, language_model, microbatches, pad, sentences, token_loss

EVERYWHERE = "1", "3-shm", "2-mpi", "2+1", "3-sim", "2-gpu"


def learner(run, **options):
    return prepared(run, language_model, **options)


@on_ranks(*EVERYWHERE, slow=("3-staged",))
@pytest.mark.parametrize("options", [{}, {"shard": True, "max_grad_norm": 0.1}], ids=str)
def test_tokens_train_as_one(options):
    def script(run):
        model, optimizer = learner(run, **options)
        # The last batch has two samples, so a third rank has no microbatch.
        return fit(model, optimizer, loops.epochs(microbatches(run, sentences()), 2))

    assert_trains_as_one(script, 1e-8)


def frozen(run, model, optimizer, loader):
    model[0].requires_grad_(False)
    fit(model, optimizer, loader)


def scaled_and_clipped(run, model, optimizer, loader):
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    for batch in loader:
        optimizer.zero_grad()
        for part in batch:
            scaler.scale(token_loss(model, part)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()


def two_losses(run, model, optimizer, loader):
    for batch in loader:
        optimizer.zero_grad(set_to_none=False)
        for part in batch:
            token_loss(model, part).backward()
            (2 * token_loss(model, part.where(part < 0, 3))).backward()
        sum(p.square().sum() for p in model.parameters()).mul(0.01).backward()
        optimizer.step()


def checkpointed(run, model, optimizer, loader):
    class Recomputing(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=True)

    fit(Recomputing(*model), optimizer, loader)


def in_stages(run, model, optimizer, loader):
    """The head runs backward first, and then the trunk from the gradient at the cut."""
    for batch in loader:
        optimizer.zero_grad()
        for part in batch:
            hidden = model[0](part.clamp(min=0))
            cut = hidden.detach().requires_grad_()
            cross_entropy(model[1](cut)[:, :-1].flatten(0, 1), part[:, 1:].flatten()).backward()
            hidden.backward(cut.grad)
        optimizer.step()


class Injecting(torch.autograd.Function):
    """Adds a term to the loss, as routers of experts do."""

    @staticmethod
    def forward(ctx, carrier, term):
        return carrier.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


def with_an_injected_term(run, model, optimizer, loader):
    for batch in loader:
        optimizer.zero_grad()
        for part in batch:
            term = token_loss(model, part.where(part < 0, 3))
            Injecting.apply(token_loss(model, part), term).backward()
        optimizer.step()


def over_two_batches(run, model, optimizer, loader, syncing=False):
    for number, batch in enumerate(loader):
        with contextlib.nullcontext() if syncing or number % 2 else run.no_sync(optimizer):
            for part in batch:
                token_loss(model, part).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()


def over_two_reduced_batches(*arguments):
    over_two_batches(*arguments, syncing=True)


def in_a_closure(run, model, optimizer, loader):
    def closure():
        optimizer.zero_grad()
        for part in batch:
            token_loss(model, part).backward()

    for batch in loader:  # noqa: B007 (the closure reads it)
        closure()
        optimizer.step(closure)


def read_ahead(run, model, optimizer, loader):
    for read in loops.ahead, loops.in_thread, list:
        fit(model, optimizer, read(loader))


def evaluated_in_between(run, model, optimizer, loader):
    validation = microbatches(run, sentences(8))
    if not run.alone:
        dpl.local(validation)
    for batch in loader:
        for mode in torch.no_grad, torch.enable_grad:
            with mode():
                [token_loss(model, part) for each in validation for part in each]
        fit(model, optimizer, [batch])


HABITS = {
    habit.__name__: habit
    for habit in (
        frozen,
        scaled_and_clipped,
        two_losses,
        checkpointed,
        in_stages,
        with_an_injected_term,
        over_two_batches,
        over_two_reduced_batches,
        in_a_closure,
        read_ahead,
        evaluated_in_between,
    )
}


@on_ranks("3-shm", slow=("1", "2-mpi"))
@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("batch_size", [7, 2])
def test_habits(habit, batch_size):
    def script(run):
        model, optimizer = learner(run)
        loader = microbatches(run, sentences(3 * batch_size + 2), batch_size)
        HABITS[habit](run, model, optimizer, loader)
        return model

    loops.strict()
    assert_trains_as_one(script, 1e-8)


@on_ranks("3-shm")
def test_only_a_rank_that_has_made_no_pass_yet_gets_filler():
    model, optimizer = learner(Together({}))
    counts = []
    for batch in dpl.MicrobatchLoader([torch.arange(4)] * 4, 2):
        counts.append(len([token_loss(model, part).backward() for part in batch]))
        optimizer.step()
        with torch.no_grad():
            assert len(list(batch)) == len(batch) == (dpl.rank() < 2)
    assert counts == [1, dpl.rank() < 2]


@pytest.mark.slow
@on_ranks("2-shm")
def test_a_compiled_step():
    def script(run):
        model, optimizer = learner(run)

        @torch.compile(backend="aot_eager", dynamic=True)
        def accumulate(part):
            token_loss(model, part).backward()

        for batch in microbatches(run, [each for each in sentences(12) if len(each) > 2]):
            optimizer.zero_grad()
            for part in batch:
                accumulate(part)
            optimizer.step()
        return model

    assert_trains_as_one(script, 1e-8)


@on_ranks("3-shm")
def test_a_local_parameter_gets_the_mean_over_its_ranks_microbatches():
    model = nn.Sequential(language_model(), dpl.local(mlp(7, 7)))
    _optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    for batch in microbatches(Together({}), sentences(12), 12):
        seen = []
        for part in batch:
            token_loss(model, part).backward()
            seen += list(part)
        own = list(model[1].parameters())
        expected = torch.autograd.grad(token_loss(model, pad(seen)), own)
        assert_close([each.grad for each in own], list(expected))


@on_ranks("2+1")
@without_gaps()
def test_gradients_are_sent_once_and_during_the_last_pass():
    launches, launch = [], buckets.Bucket.submit

    def noting(bucket, *arguments):
        launch(bucket, *arguments)
        launches.append((left, bucket.operation is not None))

    with small_thresholds(), mock.patch.object(buckets.Bucket, "submit", noting):
        model, optimizer = learner(Together({}))
        samples = [each for each in sentences(60) if len(each) > 1][:48]
        sent = []
        for batch in microbatches(Together({}), samples, 16):
            before, left = dpl.stats()["bytes_sent"], len(batch)
            optimizer.zero_grad()
            for part in batch:
                left -= 1
                token_loss(model, part).backward()
            sent.append(dpl.stats()["bytes_sent"] - before)
            optimizer.step()
    assert len(batch) > 1 and set(launches) == {(0, True)}
    assert sent[-1] < 1.1 * sum(each.nbytes for each in model.parameters())


def stops_after(count):
    def misuse(model, optimizer, batch):
        for part in itertools.islice(batch, count):
            token_loss(model, part).backward()
        optimizer.step()

    return misuse


def inside(call):
    def misuse(model, optimizer, batch):
        for part in batch:
            token_loss(model, part).backward()
            call(model, optimizer, batch)

    return misuse


def after(read):
    def misuse(model, optimizer, batch):
        for part in read(batch):
            token_loss(model, part).backward()

    return misuse


@on_ranks("1", "3-shm")
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (stops_after(1), r"microbatches at \S+:\d+ was left before its end"),
        (inside(lambda m, optimizer, b: optimizer.step()), r"step\(\) cannot run inside"),
        (inside(lambda model, *_: model.zero_grad()), "gradients were changed inside"),
        (inside(lambda m, *_: nn.utils.clip_grad_norm_(m.parameters(), 1)), "were changed inside"),
        (inside(lambda *_: dpl.average(1.0)), "Use a dpl.Mean"),
        (inside(lambda *_: dpl.set_weight(1)), "weight_fn"),
        (inside(lambda m, o, batch: list(batch)), "a second such loop"),
        (inside(lambda *_: dpl.SyncBatchNorm(2)(torch.randn(4, 2))), "batch norm.*GroupNorm"),
        (after(list), r"backward\(\) was called after the loop"),
        (after(loops.ahead), r"backward\(\) was called after the loop"),
    ],
)
def test_a_misuse_is_refused_and_the_job_can_go_on(misuse, message):
    def script(run):
        model, optimizer = learner(run)
        loader = microbatches(run, [torch.arange(6)] * 12, 6, microbatch_size=1)
        if not run.alone:
            with pytest.raises(dpl.DplError, match=message):
                for batch in loader:
                    misuse(model, optimizer, batch)
        return fit(model, optimizer, microbatches(run, sentences()))

    assert_trains_as_one(script, 1e-8)


@on_ranks("3-shm")
def test_a_pipeline_is_refused():
    pipe = dpl.Pipeline([mlp(6, 6) for _ in range(3)], nn.functional.mse_loss, microbatches=2)
    samples = loops.pairs(Together({}), 8)
    with pytest.raises(dpl.DplError, match=r"Pipeline cannot run inside.*dpl.DataLoader"):
        for batch in dpl.MicrobatchLoader(samples, 4, group=pipe.data_group):
            for x, y in batch:
                pipe.train_step(x, y)
