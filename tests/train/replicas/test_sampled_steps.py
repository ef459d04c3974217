"""Modules outside the wrapped model must agree, and the ranks should not all do the same work."""

import copy

import torch
from torch import nn
from torch.nn.modules import module as modules

import dpl
from support.loops import strict
from support.oracle import Together, assert_trains_as_one, mean_loss, mlp, prepared, train
from support.ranks import on_ranks
from support.told import refused, warned_once


def distil(run, when, make=mlp):
    model = run.build(make)
    teacher = copy.deepcopy(model).requires_grad_(False)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
    if when == "after":
        teacher = copy.deepcopy(model).requires_grad_(False)
    elif when == "local":
        dpl.local(teacher)
    both = nn.Sequential(nn.Identity(), teacher)  # the teacher need not be the outermost module
    return train(run, model, optimizer, loss=lambda m, x: (m(x) * both(x)).mean())


@on_ranks("3-shm")
def test_a_teacher_that_differs_is_refused_unless_it_is_local():
    strict()
    with refused(r"first in 1\.0\.weight of a Sequential.*dpl\.local\(module\)"):
        distil(Together({}), "before")
    distil(Together({}), "local")
    assert_trains_as_one(lambda run: distil(run, "after"))


@on_ranks("3-shm")
def test_a_teachers_batch_norm_that_sees_only_a_share_is_refused():
    strict()
    with refused("running_mean of a Sequential"):
        distil(Together({}), "after", lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3).double()))


@on_ranks("3-shm")
def test_a_module_that_one_rank_runs_is_no_fault_and_the_hook_is_gone_afterwards():
    strict()
    run, probe = Together({}), mlp()
    model, optimizer = prepared(run)
    hooks = set(modules._global_forward_pre_hooks)
    for _ in range(2):
        if dpl.rank() == 0:
            probe(torch.ones(6).double())
        train(run, model, optimizer, steps=1)
    assert set(modules._global_forward_pre_hooks) <= hooks


@on_ranks("3-shm")
def test_ranks_that_all_compute_the_same_gradient_are_told():
    run = Together({})
    model, optimizer = prepared(run)
    with warned_once("all ranks compute the same gradient.*dpl.DataLoader"):
        for _ in range(33):
            optimizer.zero_grad()
            mean_loss(model, run.whole(4, 6)).backward()
            optimizer.step()
    # Even an empty dict of hooks would cost each later pass a call into Python.
    assert all(p._backward_hooks is None for p in model.parameters())
    # The last layer's bias gets the same gradient from any samples.
    train(run, *prepared(run), steps=33, loss=lambda model, x: model(x).mean(), rows=12)
