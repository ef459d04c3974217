"""Gathered rows carry gradients when asked to, and a cut graph is noticed."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import rnn

import dpl
from support import loops, text
from support.oracle import Together, assert_trains_as_one, mlp
from support.ranks import on_ranks
from support.told import refused, warned_once


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = mlp(6, 4), mlp(3, 4)
        self.temperature = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

    def forward(self, x, y, gather):
        device = self.temperature.device
        logits = gather(self.left(x.to(device))) @ gather(self.right(y.to(device))).T
        return cross_entropy(logits * self.temperature, torch.arange(len(logits), device=device))


def contrast(run, gather, samples=16):
    model, optimizer = loops.learner(run, Clip)
    loader = loops.load(run, loops.pairs(run, samples), 7)
    whole = (lambda rows: rows) if run.alone else (lambda rows: gather(loader, rows))
    return loops.fit(model, optimizer, loader, lambda model, batch: model(*batch, whole))


@on_ranks("1", "3-shm", "2-mpi", "3-sim", "2-gpu")
def test_a_contrastive_loss_trains_as_one():
    assert_trains_as_one(lambda run: contrast(run, lambda on, rows: on.gather(rows, grad=True)))
    assert_trains_as_one(lambda run: contrast(run, lambda _, x: dpl.allgather(x, grad=True), 14))


@on_ranks("3-shm")
def test_each_rank_may_take_the_loss_of_its_own_rows():
    def script(run):
        model, optimizer = loops.learner(run)
        for _ in range(3):
            own = model(run.batch([4, 1, 2]))
            whole = own if run.alone else dpl.allgather(own, grad=True)
            optimizer.zero_grad()
            (own @ whole.T).logsumexp(1).mean().backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_rows_from_a_rank_at_weight_0_cannot_be_trained():
    dpl.set_weight(dpl.rank())
    loss = dpl.allgather(torch.ones(2, requires_grad=True), grad=True).sum()
    if dpl.rank():
        loss.backward()
    else:
        with pytest.raises(dpl.DplError, match=r"at weight 0.*loader\.gather"):
            loss.backward()


@on_ranks("1", "3-shm")
def test_a_training_pass_that_cuts_its_graph_is_told_once():
    with warned_once("cuts the graph.*grad=True"):
        contrast(Together({}), lambda loader, rows: loader.gather(rows))
    with warned_once("cuts the graph.*grad=True"):
        contrast(Together({}), lambda _, rows: dpl.allgather(rows) + 0 * rows.sum(), 14)
    contrast(Together({}), lambda loader, rows: loader.gather(rows, grad=False))


@on_ranks("3-shm")
def test_gathering_finished_or_evaluated_results_is_no_cut():
    model, optimizer = loops.learner(Together({}))
    loader = dpl.DataLoader(loops.pairs(Together({}), 18), 6)
    for x, _ in loader:
        loader.gather(model(x))
        optimizer.zero_grad()
        output = model(x)
        dpl.allgather(loss := output.square().mean())
        loss.backward()
        loader.gather(output)
        optimizer.step()
        assert not loader.gather(output * 2).requires_grad


Pair = collections.namedtuple("Pair", "numbers names")


@on_ranks("3-shm")
def test_containers_are_joined_without_filler():
    loader = dpl.DataLoader([(n, f"name {n}") for n in range(5)], 3)
    for whole, (numbers, names) in zip(([0, 1, 2], [3, 4]), loader, strict=True):
        entries = {"pair": Pair(numbers, names), "array": numbers.numpy(), "rows": list(numbers)}
        found = loader.gather(dict(reversed(entries.items())) if dpl.rank() else entries)
        assert found["pair"].numbers.tolist() == found["rows"] == whole
        assert found["pair"].names == [f"name {n}" for n in whole]
        assert np.array_equal(found["array"], whole)
    with pytest.raises(dpl.MismatchError, match="entry"):
        loader.gather({"a" if dpl.rank() else "b": numbers})
    with pytest.raises(TypeError, match="not a float"):
        loader.gather(1.0)


@on_ranks("3-shm")
@pytest.mark.filterwarnings("ignore:.*prototype stage")
def test_dataclasses_packed_sequences_and_nested_tensors_are_joined():
    output = dataclasses.make_dataclass("Output", ["packed", "nested", "none"], frozen=True)
    sequences = [torch.full((1 + n * 2 % 5, 2), float(n)) for n in range(9)]
    loader = dpl.DataLoader(sequences, 7, collate_fn=list)
    for whole, share in zip((sequences[:7], sequences[7:]), loader, strict=True):
        own = output(rnn.pack_sequence(share, False), torch.nested.nested_tensor(share), None)
        found = loader.gather(own)
        torch.testing.assert_close(tuple(found.packed), tuple(rnn.pack_sequence(whole, False)))
        torch.testing.assert_close(found.nested.unbind(), whole)


@on_ranks("3-shm")
def test_samples_that_lie_elsewhere_are_refused_until_the_script_says_where():
    whole = torch.arange(30.0).view(6, 5)
    loader = dpl.DataLoader(whole, 6)
    for x in loader:
        with refused("time-first.*dim=1"):
            loader.gather(x.T)
        with refused("Give a tuple"):
            loader.gather([x, x, x])
        assert torch.equal(loader.gather(x.T, dim=1), whole.T)
        assert torch.equal(loader.gather(x.reshape(5, 2), dim=0), whole.view(15, 2))
        assert torch.equal(loader.gather(x.flatten()), whole.flatten())


@on_ranks("3-shm", "3-sim")
def test_rows_of_different_lengths_are_padded():
    samples = text.sentences(9)
    loader = dpl.DataLoader(samples, 7, collate_fn=text.pad)
    for first, share in zip((0, 7), loader, strict=True):
        own = share.double().to(dpl.device()).requires_grad_()
        whole = loader.gather(own, pad=-100, grad=True)
        assert torch.equal(whole.cpu(), text.pad(samples[first : first + 7]).double())
        whole.sum().backward()
        assert bool(own.grad.cpu().all()) == bool(loader.samples)
