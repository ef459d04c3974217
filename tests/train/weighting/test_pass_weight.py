"""A pass counts as the script says, else as autograd has recorded, else by its rows."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import dpl
from support.loops import ahead, strict
from support.oracle import Together, assert_trains_as_one, mlp
from support.ranks import on_ranks

CLASSES = torch.tensor([0.5, 1, 3], dtype=torch.float64)


def samples(run):
    """In sevens, 16 give uneven shares and then filler. One whole share has no label."""
    labels = run.whole(16, 4, 3).cpu().argmax(-1)
    labels[:, 1:][run.whole(16, 3).cpu() > 0] = -100
    labels[3:5] = -100
    return data.TensorDataset(run.whole(16, 4, 6).cpu(), labels)


def tokens(out, y, **options):
    return F.cross_entropy(out.flatten(0, 1), y.flatten(), **options)


def masked_mean(out, y):
    return (out.square().sum(-1) * (y >= 0)).sum() / (y >= 0).sum()


def summed(out, y):
    return F.mse_loss(out, torch.ones_like(out), reduction="sum")


def one_by_one(out, y):
    return sum(tokens(a[None], b[None].clamp(min=0)) for a, b in zip(out, y, strict=True)) / len(y)


LOSSES = {
    "ignore_index": tokens,
    "over a sequence": lambda out, y: F.cross_entropy(out.mT, y),
    "class weights": lambda out, y: tokens(out, y, weight=CLASSES.to(out.device)),
    "label smoothing": functools.partial(tokens, label_smoothing=0.1),
    "a sum over a count": masked_mean,
    "a summed loss over a count": lambda out, y: tokens(out, y, reduction="sum") / (y >= 0).sum(),
    "selected rows": lambda out, y: F.mse_loss(out[y >= 0], torch.ones_like(out[y >= 0])),
    "terms with different counts": lambda out, y: (
        (tokens(out, y) - 0.3 * masked_mean(out[:, :2], y[:, :2]) + out.square().mean()) / 2
    ),
    "scaled as by a GradScaler": lambda out, y: tokens(out, y) * out.new_tensor(2.0),
    "a term that some ranks leave out": lambda out, y: (
        out.square().mean() + (tokens(out, y) if (y >= 0).cpu().any() else 0)
    ),
    "sum": summed,
    "two sums": lambda out, y: summed(out, y) + tokens(out, y, reduction="sum"),
    "a sum over the rows": lambda out, y: summed(out, y) / len(y),
    "a sum over two numbers": lambda out, y: out.square().sum() / 4 / len(y),
    "a sum times one over the rows": lambda out, y: summed(out, y) * (1 / len(y)),
    "a term for each sample": one_by_one,
}


def script(run, loss, read=iter, local=False, make=mlp, size=7, loader=None, **options):
    model = run.build(make)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.02), model, **options)
    kind = data.DataLoader if run.alone else loader or dpl.DataLoader
    for batch in read(kind(samples(run), size)):
        optimizer.zero_grad()
        for x, y in batch if loader and not run.alone else [batch]:
            with run.no_sync(optimizer) if local else contextlib.nullcontext():
                loss(model(x.to(run.device)), y.to(run.device)).backward()
        optimizer.step()
    return model


@on_ranks("3-shm", slow=["2+1", "3-sim", "2-gpu"])
def test_losses_match_with_no_argument():
    strict()
    for name, loss in LOSSES.items():
        try:
            assert_trains_as_one(functools.partial(script, loss=loss))
        except Exception as error:
            error.add_note(f"The loss was {name!r}.")
            raise


@on_ranks("3-shm")
def test_a_term_for_each_sample_of_even_shares():
    assert_trains_as_one(functools.partial(script, loss=one_by_one, size=6))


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
def test_the_counts_stay_on_the_gpu():
    model = mlp().to(dpl.device())
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    loader = dpl.DataLoader(samples(Together({})), 4)
    for number, batch in enumerate(loader):
        x, y = (each.to(dpl.device()) for each in batch)
        optimizer.zero_grad()
        loss = tokens(out := model(x), y) + masked_mean(out, y) + F.mse_loss(out, out.detach() * 2)
        torch.cuda.set_sync_debug_mode("error" if number > 1 else "default")
        try:
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        optimizer.step()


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
def test_a_pass_for_each_sample_is_a_mean_over_the_samples():
    def script(run):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        dataset = data.Subset(samples(run), range(5, 12))
        for xs, ys in (data.DataLoader if run.alone else dpl.DataLoader)(dataset, 7):
            for left, (x, y) in zip(
                reversed(range(len(xs))), zip(xs, ys, strict=True), strict=True
            ):
                with run.no_sync(optimizer) if left else contextlib.nullcontext():
                    (F.cross_entropy(model(x), y) / len(xs)).backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)
