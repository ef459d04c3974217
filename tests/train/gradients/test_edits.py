"""Every way to change a gradient is noticed, and leaving it alone is too."""

import pytest
import torch

from dpl.train.gradients.edits import EditWatch, can_watch


@pytest.fixture
def parameters():
    made = [torch.ones(3, requires_grad=True) for _ in range(2)]
    backward(made)
    return made


def backward(parameters):
    sum(p.square().sum() for p in parameters).backward()


def gradients(parameters):
    return [p.grad for p in parameters]


def watch_over(parameters):
    return EditWatch(gradients(parameters), newest=parameters[1].grad)


def test_untouched_gradients_are_unedited_and_plain_again(parameters):
    watch = watch_over(parameters)
    assert watch.all_new
    assert not watch.saw_edits(gradients(parameters))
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
    assert watch.saw_edits(gradients(parameters))


def test_an_earlier_alias_counts_as_an_edit(parameters):
    alias = parameters[1].grad.data
    watch = watch_over(parameters)
    alias.zero_()
    assert watch.saw_edits(gradients(parameters))


def test_use_after_the_end_does_not_count(parameters):
    watch = watch_over(parameters)
    watch.end()
    parameters[0].grad.mul_(2)
    assert not watch.saw_edits(gradients(parameters))


def test_accumulated_gradients_are_not_new(parameters):
    backward(parameters[:1])
    assert not watch_over(parameters).all_new


def test_only_the_newest_may_have_an_alias(parameters):
    first, second = both = gradients(parameters)
    _alias = second.data
    assert can_watch(both, newest=second)
    assert not can_watch(both, newest=first)


def test_subclasses_and_gradients_in_a_graph_cannot_be_watched():
    for odd in torch.nn.Parameter(torch.ones(1), False), torch.ones(1, requires_grad=True):
        assert not can_watch([odd], odd)
