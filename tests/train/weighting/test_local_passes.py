"""A pass under no_sync() has its counts, if it is over the rank's whole share."""

import contextlib
import functools

import pytest
import torch
from torch.nn import functional as F
from torch.utils import data

import dpl
from support.loops import learner, strict
from support.losses import (
    IN_PARTS,
    assert_all_match,
    first_labelled,
    samples,
    script,
    tokens,
)
from support.oracle import Together, assert_trains_as_one, mlp
from support.ranks import on_ranks
from support.told import refused


@on_ranks("3-shm")
@pytest.mark.parametrize("least_label", [-100, 0], ids=["masked", "equal counts"])
def test_a_pass_for_each_sample_is_a_mean_over_the_samples(least_label):
    def script(run):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        dataset = data.Subset(samples(run), range(5, 12))
        for xs, ys in (data.DataLoader if run.alone else dpl.DataLoader)(dataset, 7):
            for left, (x, y) in zip(
                reversed(range(len(xs))), zip(xs, ys, strict=True), strict=True
            ):
                with run.no_sync(optimizer) if left else contextlib.nullcontext():
                    (F.cross_entropy(model(x), y.clamp(min=least_label)) / len(xs)).backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm", slow=["2-gpu"])
def test_losses_match_under_no_sync():
    names = "ignore_index", "selected rows", "terms with different counts", "a term for each sample"
    assert_all_match(names, local=True)


@on_ranks("3-shm")
def test_filler_of_several_samples_takes_part_in_the_counts_of_a_local_pass():
    def script(run):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        kind = data.DataLoader if run.alone else functools.partial(dpl.DataLoader, multiple_of=2)
        with run.no_sync(optimizer):
            for x, y in kind(samples(run), batch_sampler=[[0, 1, 2], [5, 6, 7, 8, 9, 10]]):
                tokens(model(x), y).backward()
        optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_a_masked_loss_has_its_count_after_a_local_pass_that_has_none():
    def script(run):
        model, optimizer = learner(run)
        for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7):
            optimizer.zero_grad()
            with run.no_sync(optimizer):
                model(x).abs().mean().backward()
            tokens(model(x), y).backward()
            optimizer.step()
        return model

    strict()
    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_a_batchs_only_pass_is_refused_if_its_count_goes_unused():
    """Flattened before its graph begins, the share looks like a part of one."""

    def script(run, least_label):
        model, optimizer = learner(run)
        for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 6):
            optimizer.zero_grad()
            with run.no_sync(optimizer):
                labels = first_labelled(y).clamp(min=least_label)
                labels[:, -1] = -100  # alike in all samples, so that it does no harm
                F.cross_entropy(model(x.flatten(0, 1)), labels.flatten()).backward()
            optimizer.step()
        return model

    strict()
    assert_trains_as_one(functools.partial(script, least_label=0))
    with refused("does not show the samples.*weight_fn"):
        script(Together({}), -100)


@on_ranks("3-shm")
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("in_parts", [False, True])
def test_no_sync_around_backward_alone(in_parts, inference):
    def script(run):
        model, optimizer = learner(run)
        kind = data.DataLoader if run.alone else IN_PARTS if in_parts else dpl.DataLoader
        for batch in kind(samples(run), 7):
            optimizer.zero_grad()
            for x, y in batch if kind is IN_PARTS else [batch]:
                loss = tokens(model(x), y)
                with run.no_sync(optimizer), torch.inference_mode(inference):
                    loss.backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_a_packed_share_is_refused_unless_its_samples_are_equally_long():
    def script(run, length_of):
        model, optimizer = learner(run)
        whole = enumerate(zip(*samples(run)[:12], strict=True))
        dataset = [(x[: length_of(n)], y[: length_of(n)].clamp(min=0)) for n, (x, y) in whole]
        kind = data.DataLoader if run.alone else dpl.DataLoader
        for x, y in kind(dataset, 6, collate_fn=lambda b: [*map(torch.cat, zip(*b, strict=True))]):
            with run.no_sync(optimizer):
                F.cross_entropy(model(x), y).backward()
            optimizer.step()
        return model

    assert_trains_as_one(functools.partial(script, length_of=lambda _: 4))
    with refused("does not show the samples.*weight_fn"):
        script(Together({}), lambda number: 3 + number // 2 % 2)


@on_ranks("3-shm")
def test_a_count_that_is_a_python_number_is_refused_under_no_sync():
    def loss(out, y):
        return tokens(out, y := first_labelled(y), reduction="sum") / (y >= 0).sum().item()

    with refused("by a Python number.*tensor"):
        script(Together({}), loss, local=True)


@on_ranks("3-shm")
def test_a_mean_of_one_size_on_all_ranks_needs_no_count():
    def script(run):
        model, optimizer = learner(run)
        anchor = run.whole(9, 6)
        for x, _ in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7):
            with run.no_sync(optimizer):
                (model(x).abs().mean() + F.mse_loss(model[0].weight, anchor)).backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_a_local_loop_leaves_the_gradients_that_it_does_not_reach_reduced():
    def script(run):
        (first, of_first), (second, of_second) = learner(run), learner(run)
        for batch in (data.DataLoader if run.alone else IN_PARTS)(samples(run), 8):
            for x, y in [batch] if run.alone else batch:
                tokens(first(x), y).backward()
            with run.no_sync(of_first):
                for x, y in [batch] if run.alone else batch:
                    tokens(second(x), y).backward()
            torch.nn.utils.clip_grad_norm_(first.parameters(), 0.1)
            of_first.step()
            of_second.step()
        return first, second

    assert_trains_as_one(script)
