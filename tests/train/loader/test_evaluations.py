"""A loop that runs a model and trains nothing must have its results combined."""

import contextlib
import itertools

import pytest
import torch
from torch import nn

import dpl
from support.loops import ahead, fit, learner, load, loss_of, pairs, strict
from support.oracle import Together
from support.ranks import on_ranks
from support.told import refused


def total(model, batches):
    return sum(loss_of(model, batch).item() for batch in batches)


def in_a_mean(model, loader):
    mean = dpl.Mean()
    for batch in loader:
        mean.update(loss_of(model, batch))


def sent_to_rank_0(model, loader):
    own = torch.tensor(total(model, loader))
    if dpl.rank():
        dpl.send(own, 0)
    for rank in () if dpl.rank() else (1, 2):
        dpl.recv(own, rank)


def with_new_statistics(model, loader):
    torch.optim.swa_utils.update_bn(loader, nn.BatchNorm1d(6, dtype=torch.float64))


def in_one_loss(model, loader):
    with torch.enable_grad():
        sum(loss_of(model, batch) for batch in loader).backward()


def training_a_local_model(_, loader):
    own = dpl.local(nn.Linear(6, 3, dtype=torch.float64))
    for batch in dpl.MicrobatchLoader(loader.dataset, 6, microbatch_size=1):
        for part in batch:
            with torch.enable_grad():
                loss_of(own, part).backward()


FINE = {
    "a local model": training_a_local_model,
    "Mean": in_a_mean,
    "average": lambda model, loader: [dpl.average(loss_of(model, batch)) for batch in loader],
    "gather": lambda model, loader: [loader.gather(model(x)) for x, _ in loader],
    "allreduce": lambda model, loader: dpl.allreduce(torch.tensor(total(model, loader))),
    "objects": lambda model, loader: dpl.allgather_object([total(model, loader) for _ in "ab"]),
    "send": sent_to_rank_0,
    "local": lambda model, loader: total(model, dpl.local(loader)),
    "a peek": lambda model, loader: total(model, itertools.islice(loader, 1)),
    "looking": lambda _, loader: [nn.Flatten()(x).sum() for x, _ in loader],
    "statistics": with_new_statistics,
    "one loss": in_one_loss,
}


def with_gradients(model, loader):
    with torch.enable_grad():
        total(model, dpl.DataLoader(loader.dataset, 100))


def in_microbatches(model, loader):
    batches = dpl.MicrobatchLoader(loader.dataset, 2, microbatch_size=1)
    total(model, itertools.chain.from_iterable(batches))


WRONG = {
    "plain": total,
    "broadcast": lambda model, loader: dpl.broadcast_object(total(model, loader)),
    "broken off": lambda model, loader: total(model, itertools.islice(loader, 2)),
    "ahead": lambda model, loader: total(model, ahead(loader)),
    "one batch with gradients": with_gradients,
    "microbatches": in_microbatches,
    "compiled": lambda model, loader: total(torch.compile(model, backend="eager"), loader),
}


@on_ranks("3-shm")
@pytest.mark.parametrize("evaluation", [*FINE, *WRONG])
def test_an_evaluation_between_epochs(evaluation):
    strict()
    model, optimizer = learner(run := Together({}))
    training, validation = load(run, pairs(run, 12)), load(run, pairs(run, 18))
    fit(model, optimizer, training)
    with torch.no_grad():
        (FINE | WRONG)[evaluation](model, validation)
    error = refused(r"tests.*\.py.*dpl\.Mean.*gather.*dpl\.local\(loader\)")
    with error if evaluation in WRONG else contextlib.nullcontext():
        fit(model, optimizer, training)
    assert not torch.nn.modules.module._global_forward_pre_hooks
    strict()
