"""Replicas that drift apart are noticed, and what differs is named."""

import pytest
import torch
from torch import nn
from torch.optim import SGD

import dpl
from dpl.train.gradients import late
from dpl.train.replicas import drift
from support.oracle import Together, assert_trains_as_one, mean_loss, mlp, prepared, train
from support.ranks import on_ranks
from support.told import warned_once

everywhere = on_ranks("3-shm", "2-mpi", "2+1")


@everywhere
def test_one_bit_changed_on_one_rank():
    run = Together({})
    model, optimizer = prepared(run, kind=SGD)
    train(run, model, optimizer, 5)
    optimizer.param_groups[0]["lr"] = 0
    if dpl.rank() == 1:
        model[2].bias.data.view(torch.int64)[3] ^= 1
    with pytest.raises(dpl.MismatchError, match=r"parameter 2.bias differs.*oracle.py") as caught:
        train(run, model, optimizer, 64)
    assert caught.value.ranks == (1,)


@everywhere
def test_a_local_loss_fed_to_a_scheduler_is_caught_before_it_does_harm():
    run = Together({})
    model, optimizer = prepared(run, kind=SGD)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    with pytest.raises(dpl.MismatchError, match=r"(?s)'lr' of parameter group 0.*dpl.average"):
        for _ in range(30):
            train(run, model, optimizer, 1)
            scheduler.step(mean_loss(model, run.batch()).item())
    weights = dpl.allgather(model[0].weight.detach()[None])
    assert (weights == weights[0]).all()


@everywhere
def test_another_option_changed_on_one_rank():
    run = Together({})
    model, optimizer = prepared(run)
    optimizer.param_groups[0]["betas"] = (0.5 if dpl.rank() == 1 else 0.9, 0.99)
    with pytest.raises(dpl.MismatchError, match=r"(?s)'betas'.*0.9, 0.99.*rank 1: \(0.5, 0.99"):
        train(run, model, optimizer, 1)


@on_ranks("2-shm")
def test_rates_that_are_tensors_are_compared_too():
    run = Together({})
    model, optimizer = prepared(run, kind=SGD)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1 + dpl.rank())
    with pytest.raises(dpl.MismatchError, match="'lr' of parameter group 0"):
        train(run, model, optimizer, 1)


def test_checks_come_often_at_first_and_never_stop():
    due = [step for step in range(1, 330) if drift.is_due(step)]
    assert due == [1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320]


@on_ranks("3-shm", slow=["2-mpi", "3-sim"])
@pytest.mark.parametrize("shard", [False, True])
def test_weights_restored_on_one_rank_are_noticed_at_the_next_step(shard):
    run = Together({"shard": shard})
    model, optimizer = prepared(run)
    best = {name: value.clone() for name, value in model.state_dict().items()}
    train(run, model, optimizer, 4)
    model.load_state_dict(best)
    train(run, model, optimizer, 5)
    model.load_state_dict(best)
    train(run, model, optimizer, 1)
    if dpl.rank() == 0:
        model.load_state_dict(best)
    with pytest.raises(dpl.MismatchError, match=r"(?s)before step 11.*has changed weights"):
        train(run, model, optimizer, 1)


@on_ranks("3-shm")
def test_so_is_an_edit_through_data_of_a_parameter_that_no_optimizer_has():
    run = Together({"shard": True})
    model = run.build(mlp)
    optimizer = run.wrap(SGD(model[0].parameters()), model)
    train(run, model, optimizer, 5)
    model[4].weight.data += dpl.rank() == 2
    with pytest.raises(dpl.MismatchError, match=r"4.weight differs before step 6") as caught:
        train(run, model, optimizer, 1)
    assert caught.value.ranks == (2,)


@on_ranks("3-shm")
def test_a_frozen_parameter_that_differs_gets_a_warning():
    run = Together({})
    model = run.build(lambda: nn.Sequential(mlp(6, 6).requires_grad_(False), mlp()))
    optimizer = run.wrap(SGD(model[1].parameters()), model)
    model[0][0].bias.data += dpl.rank()
    with warned_once("frozen parameter 0.0.bias differs.*dpl.local"):
        train(run, model, optimizer, 8)


def with_local_term(run, total, steps, first):
    model, optimizer = prepared(run, kind=SGD)
    for step in range(1, steps + 1):
        x = run.batch()
        optimizer.zero_grad()
        mean_loss(model, x).backward()
        if step >= first:
            (term,) = torch.autograd.grad(model(x).abs().mean(), model[2].weight)
            model[2].weight.grad = model[2].weight.grad + total(term)
        optimizer.step()
    return model


@on_ranks("3-shm", slow=["2-mpi"])
@pytest.mark.parametrize(("shard", "step"), [(False, 1), (True, 1), (True, 7)])
def test_a_local_term_in_a_gradient(shard, step):
    words = rf"(?s)gradient of 2.weight differs before step {step} .*dpl.average"
    with pytest.raises(dpl.MismatchError, match=words):
        with_local_term(Together({"shard": shard}), torch.clone, step, step)
    assert_trains_as_one(lambda run: with_local_term(run, run.average, 3, 1), shard=shard)


@on_ranks("3-shm")
def test_an_embedding_that_rescales_in_forward():
    def script(run, max_norm=None):
        model, optimizer = prepared(run, lambda: nn.Embedding(9, 4, max_norm=max_norm).double())
        for _ in range(3):
            optimizer.zero_grad()
            model(run.take(torch.arange(9), run.counts(9))).sin().mean().backward()
            optimizer.step()
            if max_norm is None:
                model.weight.data.renorm_(2, 0, 1.0)
        return model

    with pytest.raises(dpl.MismatchError, match=r"(?s)max_norm.*renorm_") as caught:
        script(Together({}), max_norm=1.0)
    assert "random numbers" not in str(caught.value)
    assert_trains_as_one(script)


class Centring(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.bias -= self.gather(x).mean(0)
        return super().forward(x)


@on_ranks("3-shm")
def test_a_layer_that_edits_its_weights_in_forward():
    def script(run, gather):
        model, optimizer = prepared(run, lambda: Centring(6, 6).double())
        model.gather = torch.clone if run.alone else gather
        return train(run, model, optimizer)

    with pytest.raises(dpl.MismatchError, match=r"(?s)bias differs.*Centring.forward.*allgather"):
        script(Together({}), torch.clone)
    assert_trains_as_one(lambda run: script(run, dpl.allgather))


class SecondOrder(torch.optim.Optimizer):
    def __init__(self, parameters, total):
        super().__init__(parameters, {})
        self.total = total

    def step(self):
        parameters = self.param_groups[0]["params"]
        slope = sum(parameter.grad.sum() for parameter in parameters)
        for parameter, curvature in zip(
            parameters, torch.autograd.grad(slope, parameters), strict=True
        ):
            parameter.data -= 0.1 * parameter.grad.data / (1 + self.total(curvature).abs())


@on_ranks("3-shm")
@pytest.mark.filterwarnings("ignore:Using backward")
def test_second_derivatives_inside_step():
    def script(run, total):
        model = run.build(mlp)
        optimizer = run.wrap(SecondOrder(model.parameters(), total), model)
        for _ in range(3):
            optimizer.zero_grad()
            mean_loss(model, run.batch()).backward(create_graph=True)
            optimizer.step()
        return model

    with pytest.raises(dpl.MismatchError, match=r"(?s)create_graph.*dpl.average"):
        script(Together({}), torch.clone)
    assert_trains_as_one(lambda run: script(run, run.average))


def assigning(run, edit, **options):
    model, optimizer = prepared(run, kind=SGD, **options)
    for _ in range(4):
        gradients = torch.autograd.grad(mean_loss(model, run.batch()), model.parameters())
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        edit(model)
        optimizer.step()
    return model


@on_ranks("3-shm")
@pytest.mark.parametrize("clip", ["clip_grad_norm_", "clip_grad_value_"])
@pytest.mark.parametrize("limit", [0.025, 0.0173205])
def test_clipping_gradients_that_only_step_reduces(clip, limit):
    with warned_once("clipped gradients that were still local.*max_grad_norm"):
        assigning(Together({}), lambda model: getattr(nn.utils, clip)(model.parameters(), limit))


@on_ranks("3-shm")
def test_scaling_them_and_leaving_the_clipping_to_step_is_right():
    def halve(model):
        for parameter in model.parameters():
            parameter.grad /= 2

    assert_trains_as_one(lambda run: assigning(run, halve, max_grad_norm=0.025))


@pytest.mark.parametrize("ranks", [64, 1024])
def test_among_many_ranks_only_clipping_gives_a_shared_norm(ranks):
    def shared(norms):
        return late.shared_norms([{"2-norm": norm} for norm in norms.tolist()])

    generator = torch.Generator().manual_seed(0)
    for norms in 1 + 0.01 * torch.randn(20, ranks, generator=generator):
        assert shared(norms) == {}
        assert shared(norms.clamp(max=0.99)) == {"2-norm": pytest.approx(0.99)}
