"""A masked mean that dpl cannot weight by its count, or would weight twice, is refused."""

import functools
from itertools import islice

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dpl
from support.loops import learner, load, pairs, strict
from support.losses import IN_PARTS, LOSSES, first_labelled, script, summed, tokens
from support.oracle import Together, assert_trains_as_one
from support.ranks import on_ranks
from support.told import refused, warned_on_some_rank

OF_A_TERM = {
    "a root": lambda term, out: (term + 1).sqrt(),
    "a guard around several terms": lambda term, out: (term + out.mean()).nan_to_num(),
    "a learnt weight": lambda term, out: term * out.new_zeros((), requires_grad=True).exp(),
    "learnt weights in a vector": lambda term, out: (
        torch.stack([term, 2 * term]) * out.new_zeros(2, requires_grad=True).exp()
    ).sum(),
    "the largest of a vector": lambda term, out: torch.stack([term, 2 * term]).max(),
    "nanmean of a vector": lambda term, out: torch.stack([term, 2 * term]).nanmean(),
    "a root of one element": lambda term, out: (term + 1).view(1, 1).sqrt(),
}


@on_ranks("3-shm")
@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("term", ["ignore_index", "a sum over a count"])
@pytest.mark.parametrize("function", OF_A_TERM)
def test_a_function_of_a_masked_mean_is_refused(function, term, in_parts):
    def loss(out, y):
        return OF_A_TERM[function](LOSSES[term](out, y), out)

    strict()
    train = functools.partial(script, Together({}), loader=IN_PARTS if in_parts else None)
    train(loss, loss_reduction="mean")
    train(lambda out, y: loss(out, y.clamp(min=0)))
    with warned_on_some_rank("function of a mean.*weight_fn"):
        train(loss)


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda _, loss: loss.clone())
    backward = staticmethod(lambda _, gradient: gradient)


OF_A_SUM = {
    "a guard": torch.nan_to_num,
    "a clamp": lambda term: term.clamp(max=1e9),
    "a script's Function": Identity.apply,
    "nansum of a vector": lambda term: torch.stack([term, term]).nansum(),
}


@on_ranks("3-shm")
@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("function", OF_A_SUM)
def test_a_function_of_a_summed_loss_is_refused(function, in_parts):
    def loss(out, y):
        return OF_A_SUM[function](summed(out, y))

    strict()
    train = functools.partial(script, loader=IN_PARTS if in_parts else None)
    assert_trains_as_one(functools.partial(train, loss=loss, loss_reduction="sum"))
    assert_trains_as_one(functools.partial(train, loss=lambda out, y: loss(out, y) / len(y)))
    with refused('function of a torch loss.*loss_reduction="sum"'):
        train(Together({}), loss)


@on_ranks("3-shm")
def test_a_function_of_a_sum_that_every_rank_has_whole_is_right():
    def train(run):
        model, optimizer = learner(run)
        loader = load(run, pairs(run, 12))
        for x, _ in loader:
            optimizer.zero_grad()
            out = model(x) if run.alone else loader.gather(model(x), grad=True)
            (summed(out, None).sqrt() + summed(next(model.parameters()), None).sqrt()).backward()
            optimizer.step()
        return model

    strict()
    assert_trains_as_one(train)


@on_ranks("3-shm")
def test_a_function_of_each_samples_mean_matches_though_it_has_as_many_steps_as_the_share_rows():
    strict()
    loss = LOSSES["a function of each sample's masked mean"]
    assert_trains_as_one(functools.partial(script, loss=loss, size=12))


@on_ranks("3-shm")
def test_one_of_as_many_layers_as_the_share_has_rows_is_not_taken_for_a_sample():
    def first_layer(out):
        return out.expand(2, *out.shape)[0]

    def root(out, y):
        return (F.cross_entropy(first_layer(out[:, 1]), y[:, 1]) + 1).sqrt()

    def over_a_number(out, y):
        errors = first_layer(out).square().sum(-1) * (y >= 0)
        return errors.sum() / max((y >= 0).sum().item(), 1)

    train = functools.partial(script, read=lambda loader: islice(loader, 2), size=6)
    with warned_on_some_rank("function of a mean.*weight_fn"):
        train(Together({}), root)
    with refused("by a Python number.*tensor"):
        train(Together({}), over_a_number)


@on_ranks("3-shm")
def test_a_selection_is_refused_though_its_width_is_the_rows_of_a_share():
    def loss(out, y):
        boxes = out[:, 0][y[:, 1] >= 0]
        return OF_A_TERM["a learnt weight"](boxes.square().mean(), out)

    with warned_on_some_rank("function of a mean.*weight_fn"):
        script(Together({}), lambda out, y: loss(out, y) if len(y) == 3 else out.mean(), size=9)


def offloaded_once(loss, out, y):
    """As an offloader does, it gives each tensor back only once."""
    with torch.autograd.graph.saved_tensors_hooks(lambda each: [each.detach()], list.pop):
        return loss(out, y)


HIDING = {
    "offloaded": offloaded_once,
    "checkpointed": functools.partial(checkpoint, use_reentrant=False),
}


@on_ranks("3-shm", slow=["2-gpu"])
@pytest.mark.parametrize(
    ("name", "hiding", "in_parts"),
    [
        ("ignore_index", "offloaded", False),
        ("over a sequence", "checkpointed", False),
        ("label smoothing", "offloaded", True),
        ("a sum over a count", "offloaded", False),
        ("a summed loss over a count", "checkpointed", True),
        ("a guard against NaN", "offloaded", False),
        ("nan_to_num", "checkpointed", False),
    ],
)
def test_a_masked_mean_whose_count_is_behind_hooks_is_refused(name, hiding, in_parts):
    loss = functools.partial(HIDING[hiding], LOSSES[name])
    train = functools.partial(script, loader=IN_PARTS if in_parts else None)
    strict()
    assert_trains_as_one(functools.partial(train, loss=lambda out, y: loss(out, y.clamp(min=0))))
    train(Together({}), loss, loss_reduction="mean")
    with warned_on_some_rank("saved_tensors_hooks.*weight_fn"):
        train(Together({}), loss)


WEIGHTED_BY_THE_SCRIPT = {
    "tensors": lambda term, own, total: term * own / total * dpl.size(),
    "a number": lambda term, own, total: term * (dpl.size() * own / total).item(),
}


@on_ranks("3-shm", slow=["2-gpu"])
@pytest.mark.parametrize("name", WEIGHTED_BY_THE_SCRIPT)
def test_a_script_that_weights_its_ranks_itself_is_not_weighted_again(name):
    def loss(out, y):
        own = (y >= 0).sum().double()
        return WEIGHTED_BY_THE_SCRIPT[name](tokens(out, y), own, dpl.allreduce(own.clone()))

    with refused("multiplies a mean by its own count"):
        script(Together({}), loss, size=6)


@on_ranks("3-shm", slow=["2-gpu"])
def test_a_sum_over_a_count_that_the_script_has_added_up_is_refused():
    def train(run, divide, **options):
        def loss(out, y):
            count, ranks = (y >= 0).sum(), 1 if run.alone else dpl.size()
            whole = count if run.alone else dpl.allreduce(count)
            return divide(tokens(out, y, reduction="sum"), whole, ranks)

        return script(run, loss, size=8, **options)

    def plainly(summed, whole, ranks):
        return summed / whole / 2

    for divide in (
        plainly,
        lambda summed, whole, ranks: 0.5 * summed / whole,
        lambda summed, whole, ranks: summed / whole * summed.new_tensor(0.5),
    ):
        with refused("already added up over the ranks"):
            train(Together({}), divide)
    strict()
    assert_trains_as_one(functools.partial(train, divide=plainly, loss_reduction="sum"))
    for as_for_ddp in (
        lambda summed, whole, ranks: summed / whole * ranks,
        lambda summed, whole, ranks: summed * ranks / whole,
        lambda summed, whole, ranks: 0.5 * (ranks * summed) / whole,
        lambda summed, whole, ranks: summed / (whole.double() / ranks),
    ):
        assert_trains_as_one(functools.partial(train, divide=as_for_ddp))


@on_ranks("2-shm")
def test_a_count_that_is_added_up_suits_the_gathered_batch_but_no_microbatch():
    def gathered(run):
        model, optimizer = learner(run)
        loader = load(run, pairs(run, 12))
        for x, _ in loader:
            out, rows = model(x), torch.tensor(len(x))
            if not run.alone:
                out, rows = loader.gather(out, grad=True), dpl.allreduce(rows)
            (out.square().sum() / rows).backward()
            optimizer.step()
        return model

    assert_trains_as_one(gathered)
    run = Together({})
    model, _optimizer = learner(run)
    with refused("already added up over the ranks"):
        for batch in dpl.MicrobatchLoader(pairs(run, 8), 8, microbatch_size=2):
            rows = dpl.allreduce(torch.tensor(4))
            for x, _ in batch:
                (model(x).square().sum() / rows).backward()


@on_ranks("3-shm")
@pytest.mark.parametrize(("size", "loader"), [(6, None), (11, None), (11, IN_PARTS)])
def test_a_mean_that_the_script_turns_into_one_over_the_samples(size, loader):
    def loss(out, y):
        labels = torch.cat([y[:, :1].clamp(min=0), y[:, 1:]], 1)
        by_sample = tokens(out, labels) * (labels >= 0).sum() / len(y)
        # Over microbatches, a second term would be refused first, for its other count.
        return by_sample if loader else by_sample + F.mse_loss(out, torch.ones_like(out))

    with refused('multiplies a mean by its own count.*loss_reduction="mean"'):
        script(Together({}), loss, size=size, loader=loader)
    declared = functools.partial(script, loss=loss, size=size, loss_reduction="mean")
    assert_trains_as_one(functools.partial(declared, loader=loader))


OVER_A_NUMBER = {
    "a summed loss": lambda out, y, count: tokens(out, y, reduction="sum") / count,
    "a masked sum": lambda out, y, count: (out.square().sum(-1) * (y >= 0)).sum() / (count + 1e-9),
    "times its inverse": lambda out, y, count: tokens(out, y, reduction="sum") * (1 / count),
    "times the inverse of a tensor": lambda out, y, count: (
        out.new_tensor(count).reciprocal() * (out.square().sum(-1) * (y >= 0)).sum()
    ),
    "among other terms": lambda out, y, count: (
        (out.square().mean() + 0.5 * tokens(2 * out, y, reduction="none").sum() / count) / 4
    ),
}


@on_ranks("3-shm", slow=["2-gpu"])
@pytest.mark.parametrize(
    ("size", "in_parts"), [(3, False), (7, False), (12, False), (3, True), (11, True)]
)
@pytest.mark.parametrize("name", OVER_A_NUMBER)
def test_a_sum_over_a_count_that_is_a_python_number_is_refused(name, size, in_parts):
    def loss(out, y):
        y = first_labelled(y)
        return OVER_A_NUMBER[name](out, y, (y >= 0).sum().item())

    def without_mask(out, y):
        return loss(out, y.clamp(min=0))

    strict()
    train = functools.partial(script, size=size, loader=IN_PARTS if in_parts else None)
    assert_trains_as_one(functools.partial(train, loss=without_mask))
    train(Together({}), loss, loss_reduction="mean")
    with refused("by a Python number.*tensor"):
        train(Together({}), loss)


def by_length(out, y):
    y = first_labelled(y)
    lengths = (y >= 0).sum(1).tolist()
    sums = (F.cross_entropy(a, b, reduction="sum") for a, b in zip(out, y, strict=True))
    return [each / length for each, length in zip(sums, lengths, strict=True)]


@on_ranks("3-shm")
@pytest.mark.parametrize("size", [3, 6, 7, 12])
def test_each_samples_sum_over_its_length_is_a_mean_over_the_samples(size):
    strict()
    for loss in (
        lambda out, y: sum(by_length(out, y)) / len(y),
        lambda out, y: torch.stack(by_length(out, y)).mean(),
    ):
        for loader in None, IN_PARTS:
            assert_trains_as_one(functools.partial(script, loss=loss, size=size, loader=loader))


@on_ranks("3-shm")
def test_sums_over_the_elements_match_where_some_ranks_leave_one_out():
    def loss(out, y):
        labelled = tokens(out, y, reduction="sum") / y.numel() if (y >= 0).any() else 0
        return labelled + summed(out, y) / out.numel()

    strict()
    assert_trains_as_one(functools.partial(script, loss=loss))


@on_ranks("3-shm")
def test_a_factor_that_differs_between_the_ranks_is_no_count():
    strict()
    script(Together({}), lambda out, y: tokens(out, y) * (1 + dpl.rank() / 7), size=6)


@on_ranks("3-shm")
def test_a_division_by_uneven_rows_is_no_count():
    strict()
    script(Together({}), lambda out, y: tokens(out[:1], y[:1].clamp(min=0)) / len(y))


@on_ranks("3-shm")
def test_the_size_of_a_share_may_be_folded_into_a_constant():
    def loss(out, y):
        return out.square().sum() / (3 * len(y)) + summed(out, y) * (0.3 / len(y))

    strict()
    assert_trains_as_one(functools.partial(script, loss=loss, size=6))
