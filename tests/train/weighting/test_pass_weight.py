"""A pass counts as the script says, else as autograd has recorded, else by its rows."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import dpl
from support.loops import ahead, fit, learner, strict
from support.losses import (
    IN_PARTS,
    LOSSES,
    TWO_COUNTS,
    assert_all_match,
    masked_mean,
    samples,
    script,
    summed,
    tokens,
)
from support.oracle import Together, assert_trains_as_one, mlp
from support.ranks import on_ranks
from support.sharded import assert_shards_train_as_one, process_group
from support.told import refused, warned_on_some_rank


@on_ranks("3-shm", slow=["2+1", "3-sim", "2-gpu"])
def test_losses_match_with_no_argument():
    assert_all_match(LOSSES)


@on_ranks("3-shm")
@pytest.mark.parametrize("size", [3, pytest.param(6, marks=pytest.mark.slow)])
def test_losses_match_on_even_shares(size):
    assert_all_match(LOSSES, size=size)


class Checkpointed(nn.Sequential):
    """As with LoRA under gradient checkpointing, the loss's own graph holds no parameter."""

    def forward(self, x):
        return checkpoint(super().forward, x.clone().requires_grad_(), use_reentrant=True)


@pytest.mark.slow
@on_ranks("3-shm", "3-sim", "2-gpu")
def test_losses_match_where_reentrant_checkpoints_hide_all_parameters():
    def make():
        return Checkpointed(*mlp())

    assert_all_match(LOSSES, make=make)
    for how in {"local": True}, {"loader": IN_PARTS}, {"read": ahead}:
        assert_all_match(["ignore_index", "sum"], make=make, **how)


@on_ranks("3-shm")
def test_counts_and_sums_where_a_collate_fn_drops_samples():
    def collate(given):
        return data.default_collate([each for each in given if each is not None])

    def script(run, loss):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.02), model)
        dataset = [None, *data.Subset(samples(run), range(6))]
        for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(
            dataset, 7, collate_fn=collate
        ):
            loss(model(x), y).backward()
            optimizer.step()
        return model

    for loss in tokens, summed:
        assert_trains_as_one(functools.partial(script, loss=loss))


@on_ranks("2-gpu")
@pytest.mark.parametrize("habit", ["plain", "no_sync", "microbatches"])
def test_the_counts_stay_on_the_gpu(habit):
    model = nn.Sequential(mlp(), nn.BatchNorm1d(4).double()).to(dpl.device())
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    in_parts = habit == "microbatches"
    model[1].train(not in_parts)
    dataset = samples(Together({}))
    loader = (
        dpl.MicrobatchLoader(dataset, 4, microbatch_size=1)
        if in_parts
        else dpl.DataLoader(dataset, 4)
    )

    def loss_of(part):
        x, y = (each.to(dpl.device(), non_blocking=True) for each in part)
        loss = tokens(out := model(x), y) + masked_mean(out, y)
        return loss if in_parts else loss + F.mse_loss(out, out.detach() * 2)

    for number, batch in enumerate(loader):
        optimizer.zero_grad()
        torch.cuda.set_sync_debug_mode("error" if number > 1 else "default")
        try:
            for part in batch if in_parts else [batch]:
                with optimizer.no_sync() if habit == "no_sync" else contextlib.nullcontext():
                    (loss := loss_of(part)).backward()
            dpl.average(loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        optimizer.step()


@on_ranks("3-shm")
def test_an_optimizer_that_never_steps_does_not_have_the_factors_read_at_every_pass():
    run = Together({})
    (model, optimizer), _idle = learner(run), learner(run)
    with mock.patch("dpl.train.losses.terms.product_of", return_value=0.5) as read:
        loader = dpl.DataLoader(data.ConcatDataset([samples(run)] * 6), 6)
        for step, (x, y) in enumerate(loader, 1):
            read.reset_mock()
            (tokens(model(x), y) / 2).backward()
            optimizer.step()
            assert read.called == (step in (1, 2, 3, 4, 7, 8, 15, 16))


@on_ranks("3-shm")
def test_counts_behind_a_prefetcher_and_through_batch_norm():
    def normalized(run):
        kind = nn.BatchNorm1d if run.alone else dpl.SyncBatchNorm
        return script(run, tokens, make=lambda: nn.Sequential(mlp(), kind(4).double()))

    strict()
    assert_trains_as_one(functools.partial(script, loss=tokens, read=ahead))
    assert_trains_as_one(normalized)


@on_ranks("1", "3-shm")
def test_sums_in_local_passes_and_microbatches():
    in_parts = functools.partial(dpl.MicrobatchLoader, microbatch_size=2)
    own = {"loss": lambda out, y: summed(out, y) + out.square().sum(), "loss_reduction": "sum"}
    strict()
    for how in {}, {"local": True}, {"loader": in_parts}:
        assert_trains_as_one(functools.partial(script, loss=summed, **how))
        assert_trains_as_one(functools.partial(script, **own, **how))


@on_ranks("3-shm")
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_ctc_loss(reduction):
    def loss(out, y):
        lengths = [4] * len(y), [2] * len(y)
        scores, labels = out.log_softmax(-1).transpose(0, 1), y[:, :2].clamp(min=1)
        return F.ctc_loss(scores, labels, *lengths, reduction=reduction, zero_infinity=True)

    strict()
    assert_trains_as_one(functools.partial(script, loss=loss))


@on_ranks("3-shm")
def test_a_sum_among_other_terms_needs_a_declaration():
    def mixed(out, y):
        return out.square().mean() + summed(out[:1] * 0, y)

    with pytest.raises(dpl.DplError, match='loss_reduction="sum"'):
        script(Together({}), mixed)
    assert_trains_as_one(functools.partial(script, loss=mixed, loss_reduction="mean"))


@on_ranks("3-shm")
def test_the_counts_of_a_loss_that_is_computed_again_are_not_read():
    calls = []

    def counted(out, y):
        calls.append(1)
        return tokens(out, y.clamp(min=0))

    script(Together({}), functools.partial(checkpoint, counted, use_reentrant=False))
    assert len(calls) == 2 * 3


@on_ranks("3-shm")
def test_passes_that_one_rank_makes_alone_skips_or_repeats():
    def fail(_):
        raise MemoryError

    def script(run):
        model, probe = run.build(mlp), run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        loader = (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7)
        for x, y in loader:
            if run.is_first:
                seen = x.clone().requires_grad_()
                tokens(model(seen), y).backward(inputs=[seen])
                torch.autograd.grad(tokens(model(seen), y), seen)
                summed(probe(x), y).backward()
                (hidden := model[0](x)).register_hook(fail)
                with contextlib.suppress(MemoryError):
                    tokens(model[1:](hidden), y).backward()
            optimizer.zero_grad()
            if run.alone or loader.samples:
                tokens(model(x), y).backward()
            optimizer.step()
        return model

    strict()
    assert_trains_as_one(script)


@on_ranks("3-shm")
@pytest.mark.parametrize("local", [False, True])
def test_counts_that_cannot_be_added_up_are_refused(local):
    def other_terms(out, y):
        return tokens(out, y) + (masked_mean(out, y) if dpl.rank() else 0)

    how = {"loss": LOSSES[TWO_COUNTS[1]], "local": True} if local else {"loss": other_terms}
    with warned_on_some_rank("cannot add those counts up"):
        script(Together({}), **how)


@pytest.mark.slow
@on_ranks("3-shm")
def test_losses_match_under_fully_shard():
    names = "ignore_index", "a sum over a count", "sum"
    with process_group():
        assert_all_match([*names, *TWO_COUNTS], assert_shards_train_as_one)
        assert_all_match(names, assert_shards_train_as_one, loader=IN_PARTS)
        assert_all_match(names, assert_shards_train_as_one, make=lambda: Checkpointed(*mlp()))


@on_ranks("3-shm")
def test_counts_inside_join():
    def script(run):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        x, y = samples(run)[:]
        with run.join():
            loader = (data.DataLoader if run.alone else dpl.DataLoader)(data.TensorDataset(x, y), 7)
            for x, y in loader:
                if not (run.alone or loader.samples):
                    break
                optimizer.zero_grad()
                (tokens(model(x), y) + model(x).square().mean()).backward()
                optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("1")
def test_a_pipeline_refuses_a_loss_that_is_no_mean_over_rows():
    x, y = samples(Together({}))[:]
    for loss in tokens, masked_mean, summed:
        with refused("give dpl.Pipeline a weight_fn"):
            dpl.Pipeline([mlp()], loss, microbatches=2).train_step(x, y)
        dpl.Pipeline([mlp()], loss, microbatches=1).train_step(x, y)
    for loss in tokens, masked_mean, LOSSES["label smoothing"]:
        dpl.Pipeline([mlp()], loss, microbatches=3).train_step(x, y.clamp(min=0))
    pipeline = dpl.Pipeline([mlp()], summed, microbatches=2)
    with pytest.raises(ValueError, match="needs a loss that is a mean"):
        Together({}).wrap(torch.optim.SGD(pipeline.parameters()), pipeline, loss_reduction="sum")


@on_ranks("3-shm")
def test_counts_where_an_epochs_only_batch_is_read_ahead_and_divides_evenly():
    def script(run, read):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        dataset = data.Subset(samples(run), range(6, 12))
        loader = (data.DataLoader if run.alone else dpl.DataLoader)(dataset, 6)
        for _ in range(2):
            fit(model, optimizer, read(loader), lambda model, b: tokens(model(b[0]), b[1]))
        return model

    strict()
    for read in ahead, list:
        assert_trains_as_one(functools.partial(script, read=read))


@on_ranks("3-shm")
@pytest.mark.parametrize("in_parts", [False, True])
def test_several_losses_in_one_call_have_their_counts(in_parts):
    loader = IN_PARTS if in_parts else dpl.DataLoader

    def script(run):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.02), model)
        for batch in (data.DataLoader if run.alone else loader)(samples(run), 7):
            optimizer.zero_grad()
            for x, y in batch if in_parts and not run.alone else [batch]:
                first = tokens(out := model(x), y)
                torch.autograd.backward([first, masked_mean(out, y) + first])
            optimizer.step()
        return model

    assert_trains_as_one(script)


UNEQUAL_IN_A_PIPELINE = {
    "selected": lambda out, y: F.cross_entropy(out[y >= 0], y[y >= 0]),
    "a mean of a selection": lambda out, y: out.sum(-1)[y >= 0].mean(),
    "over a number": lambda out, y: tokens(out, y, reduction="sum") / (y >= 0).sum().item(),
    "a function of a mean": lambda out, y: tokens(out, y).exp(),
}


@on_ranks("1", "2-shm")
@pytest.mark.parametrize("name", UNEQUAL_IN_A_PIPELINE)
def test_a_pipeline_refuses_counts_that_differ_between_microbatches_or_replicas(name):
    def train(labels):
        pipe = dpl.Pipeline([mlp()], UNEQUAL_IN_A_PIPELINE[name], microbatches=2 // dpl.size())
        optimizer = Together({}).wrap(torch.optim.SGD(pipe.parameters()), pipe)
        for x, y in dpl.DataLoader(data.TensorDataset(inputs, labels), 4, group=pipe.data_group):
            pipe.train_step(x, y)
            optimizer.step()

    inputs, labels = samples(Together({}))[:4]
    train(labels := labels.clamp(min=0))
    labels[:2, 2:] = -100
    with warned_on_some_rank("give dpl.Pipeline a weight_fn"):
        train(labels)
