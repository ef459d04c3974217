"""A local parameter gets the gradient of its rank's own loss, however the ranks are weighted."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import dpl
from support.loops import strict
from support.losses import IN_PARTS, first_labelled, masked_mean, samples, summed, tokens
from support.oracle import Together, assert_trains_as_one, case, mlp
from support.ranks import on_ranks
from support.told import warned_on_some_rank


def penalty(module):
    return sum(parameter.square().sum() for parameter in module.parameters())


def in_a_checkpoint(model, x, y):
    return tokens(checkpoint(model[1], model[0](x), use_reentrant=True), y)


LOSSES = {
    "ignore_index": lambda model, x, y: tokens(model(x), y),
    "a sum over a count": lambda model, x, y: masked_mean(model(x), y),
    "two terms of one count": lambda model, x, y: tokens(model(x), y) + masked_mean(model(x), y),
    "a sum": lambda model, x, y: summed(model(x), y),
    "a declared sum": lambda model, x, y: model(x).square().sum(),
    "a declared sum and a penalty": lambda model, x, y: model(x).sum() + penalty(model[0]),
    "in a reentrant checkpoint": in_a_checkpoint,
    "a checkpointed trunk": lambda model, x, y: (
        tokens(model[1](h := checkpoint(model[0], x.requires_grad_(), use_reentrant=True)), y)
        + h.mean()
    ),
    "another term for the trunk": lambda model, x, y: tokens(model(x), y) + model[0](x).mean(),
}
# A microbatch has one weight, so it refuses two counts. A checkpoint can hide a head altogether.
LEFT_OUT = {
    "microbatches": ["another term for the trunk", "a checkpointed trunk"],
    "outside the model": ["in a reentrant checkpoint"],
}
IN_CONFLICT = {
    "two counts": lambda model, x, y: tokens(model(x), y) + model(x).square().mean(),
    "a declared sum and its penalty": lambda model, x, y: model(x).sum() + penalty(model),
}


def train(name, loss, habit="plain"):
    """Returns the model after one pass on 7 samples, and this rank's share of those."""
    run = Together({})
    model = run.build(lambda: nn.Sequential(mlp(6, 5), dpl.local(mlp(5, 3))))
    wrapped = model[0] if habit == "outside the model" else model
    options = {"loss_reduction": "sum"} if "declared" in name else {}
    optimizer = run.wrap(torch.optim.SGD(wrapped.parameters(), lr=0), wrapped, **options)
    x, y = samples(run)[5:12]
    kind, seen = IN_PARTS if habit == "microbatches" else dpl.DataLoader, []
    for batch in kind(data.TensorDataset(x, first_labelled(y)), 7):
        for part in batch if habit == "microbatches" else [batch]:
            seen.append([each.to(run.device) for each in part])
            with optimizer.no_sync() if habit == "no_sync" else contextlib.nullcontext():
                loss(model, *seen[-1]).backward()
        optimizer.step()
    return model, [torch.cat(each) for each in zip(*seen, strict=True)]


@on_ranks("3-shm", slow=["2-gpu"])
@pytest.mark.parametrize("habit", ["plain", "no_sync", "microbatches", "outside the model"])
def test_a_local_head_gets_the_gradient_of_its_ranks_loss(habit):
    strict()
    for name, loss in LOSSES.items():
        if name in LEFT_OUT.get(habit, ()):
            continue
        with case(name):
            model, share = train(name, loss, habit)
            found = [parameter.grad for parameter in model[1].parameters()]
            plain = nn.Sequential(mlp(6, 5), mlp(5, 3)).to(dpl.device())
            plain.load_state_dict(copy.deepcopy(model.state_dict()))
            dpl.set_weight(1)  # or this pass would be taken for one on a stored batch
            loss(plain, *share).backward()
            torch.testing.assert_close(found, [each.grad for each in plain[1].parameters()])


@on_ranks("3-shm")
@pytest.mark.parametrize("name", IN_CONFLICT)
def test_a_local_head_behind_terms_with_different_weights_is_refused(name):
    with warned_on_some_rank("local parameter is behind terms"):
        train(name, IN_CONFLICT[name])


@on_ranks("3-shm")
def test_a_checkpointed_trunk_has_the_counts_though_only_a_local_head_shows():
    def script(run):
        trunk = run.build(lambda: mlp(6, 5))
        torch.manual_seed(0)
        head = dpl.local(mlp(5, 3))
        optimizer = run.wrap(torch.optim.SGD(trunk.parameters(), lr=0.1), trunk)
        for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7):
            hidden = checkpoint(trunk, x.requires_grad_(), use_reentrant=True)
            tokens(head(hidden), y).backward()
            optimizer.step()
        return trunk

    assert_trains_as_one(script)
