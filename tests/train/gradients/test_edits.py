"""Every way to change a gradient is noticed, and leaving it alone is too."""

import pytest
import torch

from dpl.train.gradients.edits import prepare_watch


@pytest.fixture
def parameters():
    made = [torch.ones(3, requires_grad=True) for _ in range(2)]
    backward(made)
    return made


def backward(parameters):
    sum(p.square().sum() for p in parameters).backward()


def watch_over(parameters):
    watch = prepare_watch(parameters, newest=parameters[1])
    watch.begin()
    return watch


def test_untouched_gradients_are_unedited_and_plain_again(parameters):
    watch = watch_over(parameters)
    assert watch.all_new
    assert not watch.end()
    assert {type(p.grad) for p in parameters} == {torch.Tensor}


@pytest.mark.parametrize(
    "edit",
    [
        lambda p: p.grad.mul_(2),
        lambda p: p.grad.data.mul_(2),
        lambda p: p.grad.numpy().fill(0),
        lambda p: torch._foreach_mul_([p.grad], 2),
        lambda p: torch.ones(3, out=p.grad),
        lambda p: backward([p]),
        lambda p: setattr(p, "grad", torch.ones(3)),
        lambda p: setattr(p, "grad", None),
    ],
    ids=["in place", "data", "numpy", "list", "out", "autograd", "replaced", "dropped"],
)
def test_an_edit_of_one_gradient_is_seen(parameters, edit):
    watch = watch_over(parameters)
    edit(parameters[1])
    assert watch.end()


def test_an_earlier_alias_counts_as_an_edit(parameters):
    alias = parameters[1].grad.data
    watch = watch_over(parameters)
    alias.zero_()
    assert watch.end()


def test_a_watch_that_has_ended_vouches_for_nothing(parameters):
    watch = watch_over(parameters)
    assert not watch.end()
    assert watch.end()


def test_accumulated_gradients_are_not_new(parameters):
    backward(parameters[:1])
    assert not watch_over(parameters).all_new


def test_only_the_newest_may_have_an_alias(parameters):
    first, second = parameters
    _alias = second.grad.data
    assert prepare_watch(parameters, newest=second)
    assert not prepare_watch(parameters, newest=first)


def test_gradients_may_lie_in_one_memory_if_nothing_else_uses_it(parameters):
    whole = torch.ones(6)
    parameters[0].grad, parameters[1].grad = whole[:3].data, whole[3:].data
    assert not prepare_watch(parameters, newest=parameters[1])
    del whole
    assert prepare_watch(parameters, newest=parameters[1])


@pytest.mark.parametrize(
    "odd",
    [
        None,
        torch.ones(3).to_sparse(),
        torch.nn.Parameter(torch.ones(3), False),
        torch.ones(3, requires_grad=True),
    ],
    ids=["missing", "sparse", "subclass", "in a graph"],
)
def test_only_plain_gradients_can_be_watched(parameters, odd):
    parameters[1].grad = odd
    assert not prepare_watch(parameters, newest=parameters[1])
