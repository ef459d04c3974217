"""How gradients are cut into buckets, and when those go during backward."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dpl
from dpl.train.gradients.buckets import Bucket, plan
from support.oracle import Together, mean_loss, prepared, small_thresholds, train, without_gaps
from support.ranks import on_ranks

MIB = 1 << 20


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 40 * MIB)), max_size=40), st.booleans()
)
def test_each_gradient_is_in_one_bucket_of_its_kind(gradients, on_gpu):
    kinds, sizes = [kind for kind, _ in gradients], [size for _, size in gradients]
    buckets = plan(kinds, sizes, on_gpu)
    assert sorted(index for bucket in buckets for index in bucket) == list(range(len(sizes)))
    for bucket in buckets:
        assert len({kinds[index] for index in bucket}) == 1
        assert bucket == sorted(bucket, reverse=True)


def test_layers_do_not_wait_for_a_large_embedding():
    assert plan("aaa", [64 * MIB, MIB, MIB]) == [[2, 1], [0]]


def test_a_bias_is_not_worth_a_bucket_of_its_own():
    assert plan("aa", [64 * MIB, 1024]) == [[1, 0]]


@pytest.mark.parametrize(("first", "planned"), [(3, [[2], [1, 0]]), (4, [[2], [1], [0]])])
def test_on_a_gpu_less_than_half_a_bucket_joins_the_one_before(first, planned):
    assert plan("aaa", [first * MIB, 8 * MIB, 8 * MIB], on_gpu=True) == planned


def traffic_of_a_pass(run, model):
    """How many buckets' results were used, and how many times the gradients were sent."""
    loss, before = mean_loss(model, run.batch()), dpl.stats()["bytes_sent"]
    with mock.patch.object(Bucket, "deliver", autospec=True, side_effect=Bucket.deliver) as deliver:
        loss.backward()
    sent = dpl.stats()["bytes_sent"] - before
    return deliver.call_count, sent / sum(p.nbytes for p in model.parameters())


@on_ranks("2-mpi", "2-sim")
@pytest.mark.parametrize("zeroing", ["to None", "in place", "never"])
@small_thresholds()
@without_gaps()
def test_all_go_early_however_the_gradients_are_zeroed(zeroing):
    run = Together({})
    model, optimizer = prepared(run)
    train(run, model, optimizer, 2)
    for _ in range(3):
        if zeroing != "never":
            optimizer.zero_grad(set_to_none=zeroing == "to None")
        assert traffic_of_a_pass(run, model) == (3, 1)


@on_ranks("2-mpi", "2-sim")
@small_thresholds()
@without_gaps()
def test_one_that_a_hook_edits_is_sent_twice_only_once_and_recovers():
    run = Together({})
    model, optimizer = prepared(run)
    train(run, model, optimizer, 2)

    def edit(_):
        model[4].weight.grad.data.neg_()

    seen = []
    for edits in (True, True, False, False):
        optimizer.zero_grad()
        with model[0].weight.register_post_accumulate_grad_hook(edit if edits else lambda _: None):
            delivered, times = traffic_of_a_pass(run, model)
        seen.append((delivered, times > 1))
    assert seen == [(2, True), (2, False), (2, False), (3, False)]


@on_ranks("2-mpi", "2-sim")
@small_thresholds()
@without_gaps()
def test_all_go_early_where_the_ranks_negotiate_their_weights():
    run = Together({})
    model, optimizer = prepared(run)
    train(run, model, optimizer, 2)
    optimizer.zero_grad()
    dpl.set_weight(dpl.rank())
    assert traffic_of_a_pass(run, model) == (3, 1)


@on_ranks("2-mpi")
@small_thresholds()
def test_those_that_left_under_another_weight_are_sent_again():
    def change_the_weight(_):
        dpl.set_weight(1 + 9 * dpl.rank())

    run = Together({})
    model, optimizer = prepared(run)
    train(run, model, optimizer, 2)
    optimizer.zero_grad()
    x = run.batch()
    own = torch.autograd.grad(mean_loss(model, x), model.parameters())
    model[0].weight.register_hook(change_the_weight)
    mean_loss(model, x).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(map(dpl.average, own)))


@on_ranks("2-mpi", "2-sim")
@pytest.mark.parametrize("reached", [slice(None), slice(2)], ids=["all", "the first layer"])
@pytest.mark.parametrize("through_data", [False, True])
@small_thresholds()
def test_those_of_a_pass_that_met_no_other_are_not_used_in_the_next(through_data, reached):
    run = Together({})
    model, optimizer = prepared(run)
    train(run, model, optimizer, 2)
    parameters, loss = list(model.parameters()), mean_loss(model, run.batch())
    optimizer.zero_grad()
    with pytest.raises(dpl.MismatchError):
        loss.backward() if dpl.rank() == 0 else dpl.barrier()
    for gradient in (p.grad for p in parameters if p.grad is not None):
        (gradient.data if through_data else gradient).zero_()
    # The other rank fills all its buckets, so each meets one of the failed pass.
    x, inputs = run.batch(), parameters[reached] if dpl.rank() == 0 else parameters
    own = [*torch.autograd.grad(mean_loss(model, x), inputs)]
    own += map(torch.zeros_like, parameters[len(own) :])
    mean_loss(model, x).backward(inputs=inputs)
    torch.testing.assert_close([p.grad for p in parameters], list(map(dpl.average, own)))
