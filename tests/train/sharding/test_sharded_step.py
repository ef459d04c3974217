"""Sharding changes nothing else: the script's own step, its hooks and its use of the state."""

from collections import defaultdict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import dpl
from support.oracle import Together, assert_trains_as_one, mean_loss, mlp, prepared, train
from support.ranks import on_ranks

sharded = on_ranks("3-shm", slow=["2-mpi", "3-sim"])


class Counting(SGD):
    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 0.9
        return super().step(closure)


KINDS = {"slices": (Adam, True), "tensors": (dpl.Lamb, True), "unknown": (Counting, "tensors")}


@sharded
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("with_closure", [False, True])
def test_a_step_set_before_wrapping_runs(kind, with_closure):
    def script(run):
        model, seen = run.build(mlp), []
        optimizer = KINDS[kind][0](model.parameters(), lr=0.1)
        plain = optimizer.step

        def step_and_clamp(_, closure=None):
            loss = plain(closure)
            model[2].weight.data.clamp_(-0.1, 0.1)
            return loss

        def closure():
            optimizer.zero_grad()
            (loss := mean_loss(model, run.batch())).backward()
            return loss

        optimizer.step = step_and_clamp.__get__(optimizer)
        if kind != "unknown":
            optimizer.register_step_post_hook(lambda *_: seen.append(model[0].weight.sum()))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        run.wrap(optimizer, model, shard=KINDS[kind][1])
        for _ in range(3):
            if with_closure:
                seen.append(optimizer.step(closure))
            else:
                closure()
                optimizer.step()
            scheduler.step()
        return model, *seen

    assert_trains_as_one(script)


def delete(optimizer, parameter):
    del optimizer.state[parameter]


RESETS = {
    "del": delete,
    "pop": lambda optimizer, parameter: optimizer.state.pop(parameter, None),
    "assign": lambda optimizer, parameter: optimizer.state.__setitem__(parameter, {}),
    "clear one": lambda optimizer, parameter: optimizer.state[parameter].clear(),
    "clear all": lambda optimizer, _: optimizer.state.clear(),
    "new dict": lambda optimizer, _: setattr(optimizer, "state", defaultdict(dict)),
    "loop": lambda optimizer, _: [state["exp_avg"].zero_() for state in optimizer.state.values()],
}


@sharded
@pytest.mark.parametrize("reset", RESETS)
def test_resetting_state(reset):
    def script(run, kind):
        model, optimizer = prepared(run, kind=kind)
        train(run, model, optimizer, 2)
        for parameter in model[2].parameters():
            RESETS[reset](optimizer, parameter)
        return train(run, model, optimizer, 2)

    for kind in Adam, dpl.Lamb:
        assert_trains_as_one(lambda run: script(run, kind), shard=True)  # noqa: B023


@on_ranks("3-shm")
def test_state_that_other_ranks_hold_is_there_but_cannot_be_used():
    run = Together({"shard": True})
    model, optimizer = prepared(run)
    train(run, model, optimizer, 1)
    state = optimizer.state[model[0].weight]
    assert model[0].weight in optimizer.state and "exp_avg" in state and "other" not in state
    assert set(state) == {"step", "exp_avg", "exp_avg_sq"} and state.get("other") is None
    for use in (
        lambda: state["exp_avg"],
        lambda: state.get("step"),
        lambda: state.update(exp_avg=0),
        lambda: optimizer.state.update({model[0].bias: {"exp_avg": 0}}),
        lambda: optimizer.state.pop(model[2].bias)["exp_avg"],
    ):
        with pytest.raises(dpl.DplError, match=r"sharded.*del optimizer.state"):
            use()


@on_ranks("3-shm")
@pytest.mark.parametrize("kind", ["slices", "tensors"])
def test_what_a_wrapper_keeps_in_the_state_is_saved(kind, tmp_path):
    def look_ahead(run, model, optimizer):
        for _ in range(2):
            train(run, model, optimizer, 2)
            for parameter in model.parameters():
                state = optimizer.state[parameter]
                if "slow" not in state:
                    state["slow"] = torch.zeros_like(parameter)
                parameter.data.copy_(state["slow"].lerp_(parameter.data, 0.5))

    def script(run):
        model, optimizer = prepared(run, kind=KINDS[kind][0])
        look_ahead(run, model, optimizer)
        if not run.alone:
            dpl.save(tmp_path / "run.pt", optimizer=optimizer)
            optimizer = run.wrap(type(optimizer)(model.parameters()), model)
            dpl.load(tmp_path / "run.pt", optimizer=optimizer)
        look_ahead(run, model, optimizer)
        return model

    assert_trains_as_one(script, shard=True)


@on_ranks("3-shm")
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_plain_step_runs_the_classs_update_only_once(scheduled):
    """A step that the script has wrapped runs it twice: for the slices, and for whole tensors."""
    run = Together({"shard": True})
    model = run.build(mlp)
    optimizer = Adam(model.parameters())
    if scheduled:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    run.wrap(optimizer, model)
    with mock.patch.object(optimizer, "_init_group", wraps=optimizer._init_group) as updates:
        train(run, model, optimizer, steps=3)
    assert updates.call_count == 3


@sharded
def test_two_parameters_in_one_piece_of_memory():
    def script(run):
        model = run.build(lambda: mlp(6, 9, 6, 3))
        model[2].weight.data = model[0].weight.data.t()
        return train(run, model, run.wrap(SGD(model.parameters(), lr=0.1, momentum=0.5), model))

    assert_trains_as_one(script, shard=True)


@on_ranks("3-shm")
def test_join_works_once_an_unsharded_optimizer_has_taken_over():
    run = Together({})
    model, first = prepared(run, shard=True)
    train(run, model, first, 1)
    with pytest.raises(dpl.DplError, match=r"AdamW wrapped at .*oracle.py.*`del`"), dpl.join():
        pass
    second = run.wrap(SGD(model.parameters()), model)
    with dpl.join():
        with pytest.raises(dpl.DplError, match="shard=True"):
            first.step()
        train(run, model, second, 1 + dpl.rank())
    weights = dpl.allgather(nn.utils.parameters_to_vector(model.parameters())[None])
    assert (weights == weights[0]).all()
