"""What is special to shard=True. test_habits.py runs every habit in this mode too."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import SGD, AdamW

import dpl
from dpl.train.sharding import plan
from support.habits import Experts
from support.oracle import (
    Alone,
    Together,
    assert_trains_as_one,
    mlp,
    prepared,
    small_thresholds,
    train,
)
from support.ranks import on_ranks

lengths = st.lists(st.integers(0, 50), max_size=12)


@settings(derandomize=True, database=None, deadline=None)
@given(lengths, st.integers(1, 9))
def test_every_element_has_one_owner_and_shares_are_even(lengths, ranks):
    cuts = [plan.ranges_within(lengths, owned) for owned in plan.even_ranges(lengths, ranks)]
    owned = [[(cut.tensor, i) for cut in own for i in range(cut.begin, cut.end)] for own in cuts]
    everything = [(tensor, i) for tensor, length in enumerate(lengths) for i in range(length)]
    assert [element for own in owned for element in own] == everything
    assert max(map(len, owned)) - min(map(len, owned)) <= 1


@settings(derandomize=True, database=None, deadline=None)
@given(lengths, st.integers(1, 9), st.integers(0, 30), st.integers(1, 4))
def test_blocks_split_evenly_and_every_element_has_one_owner(lengths, ranks, least, unit):
    even, rest = plan.blocks(lengths, ranks, least, unit)
    for block in even:
        parts = [plan.split_at_rank([block], rank, ranks)[1] for rank in range(ranks)]
        (length,) = {cut.end - cut.begin for (cut,) in parts}
        assert length % unit == 0
    assert all(cut.end - cut.begin < max(least, ranks * unit) for cut in rest)
    divided = [*([block] for block in even), rest]
    cuts = [plan.split_at_rank(each, rank, ranks)[1] for each in divided for rank in range(ranks)]
    everything = [(tensor, i) for tensor, length in enumerate(lengths) for i in range(length)]
    assert sorted(elements_of(cuts)) == everything
    for rank in range(ranks):
        assert elements_of(plan.split_at_rank(rest, rank, ranks)) == elements_of([rest])


def elements_of(parts):
    return [(cut.tensor, i) for part in parts for cut in part for i in range(cut.begin, cut.end)]


@settings(derandomize=True, database=None, deadline=None)
@given(lengths, st.integers(1, 9))
def test_whole_tensors_are_dealt_to_within_the_largest(sizes, ranks):
    owners = plan.assign_owners(sizes, [0] * ranks)
    loads = [sum(s for s, o in zip(sizes, owners, strict=True) if o == r) for r in range(ranks)]
    assert max(loads) - min(loads) <= max(sizes, default=0)


@on_ranks("2-shm", "3-shm")
def test_each_rank_holds_its_share_of_the_state_even_with_frozen_layers():
    run = Together({})
    model, optimizer = prepared(run, lambda: mlp(6, 300, 300, 100, 3), shard=True)
    model[2].requires_grad_(False)
    train(run, model, optimizer, 2)
    held = sum(t.untyped_storage().nbytes() for s in optimizer.state.values() for t in s.values())
    whole = sum(2 * p.nbytes for p in model.parameters() if p.requires_grad)
    assert 0.95 * whole <= held * dpl.size() <= 1.05 * whole


KINDS = {
    "AdamW": AdamW,
    "SGD": lambda parameters, lr: SGD(parameters, lr, momentum=0.9),
    **{name: getattr(torch.optim, name) for name in ("Adagrad", "NAdam", "ASGD", "Adafactor")},
    "Lamb": dpl.Lamb,
}


@on_ranks("3-shm", slow=["1", "2-mpi"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_is_that_of_the_plain_optimizer_and_resumes_either_way(kind, tmp_path):
    def make():
        model = Experts()
        model.gain = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
        model.experts[0][0].weight.data = model.experts[0][0].weight.data.t().contiguous().t()
        model.register_forward_hook(lambda module, _, output: output * module.gain)
        return model

    alone = Alone(dpl.size())
    plain_model, plain = prepared(alone, make, KINDS[kind])
    train(alone, plain_model, plain, rows=4)
    with small_thresholds():
        run = Together({})
        model, optimizer = prepared(run, make, KINDS[kind], shard=True)
        train(run, model, optimizer, rows=4)
        dpl.save(path := tmp_path / "checkpoint", model=model, optimizer=optimizer)
        saved, expected = torch.load(path, weights_only=True)["optimizer"], plain.state_dict()
        torch.testing.assert_close(saved["state"], expected["state"], rtol=1e-8, atol=1e-9)
        assert saved["param_groups"] == expected["param_groups"]

        train(alone, plain_model, plain)
        for shard in (True, False):
            resumed = copy.deepcopy(run)
            model, optimizer = prepared(resumed, make, KINDS[kind], shard=shard)
            dpl.load(path, model=model, optimizer=optimizer)
            train(resumed, model, optimizer)
            torch.testing.assert_close(model.state_dict(), plain_model.state_dict())


@on_ranks("2-shm")
def test_a_part_is_never_passed_off_as_the_whole():
    _, optimizer = prepared(Together({}), shard=True)
    for take in (AdamW.state_dict, copy.deepcopy):
        with pytest.raises(dpl.DplError, match=r"dpl\.save"):
            take(optimizer)


class Normalised(SGD):
    """Looks at whole tensors, although its base class does not."""

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = parameter.grad / parameter.grad.norm()
        super().step()


@on_ranks("2-shm")
def test_classes_are_matched_exactly_and_users_can_vouch_for_their_own():
    with pytest.raises(ValueError, match=r'Normalised.*shard="tensors"'):
        prepared(Together({}), kind=Normalised, shard=True)
    with pytest.raises(ValueError, match="LBFGS"):
        prepared(Together({}), kind=torch.optim.LBFGS, shard="tensors")
    assert_trains_as_one(lambda run: train(run, *prepared(run, kind=Normalised)), shard="tensors")


@on_ranks("3-shm")
def test_lamb_gives_the_same_bits_sharded_or_not():
    runs = [Together({"shard": shard, "max_grad_norm": 0.1}) for shard in (False, True)]
    whole, sharded = (train(run, *prepared(run, kind=dpl.Lamb)).state_dict() for run in runs)
    torch.testing.assert_close(sharded, whole, rtol=0, atol=0)


@on_ranks("2-shm", "3-mpi", "3-sim", "2-gpu")
def test_float32_gradients_end_up_clipped_everywhere_and_hooks_see_the_real_parameters():
    def script(run):
        model, optimizer = prepared(run, lambda: mlp(dtype=torch.float32), SGD, max_grad_norm=0.1)
        seen = []
        optimizer.register_step_post_hook(
            lambda o, *_: seen.extend(p.grad.clone() for p in o.param_groups[0]["params"])
        )
        train(run, model, optimizer, dtype=torch.float32)
        # A kernel that divides and one that multiplies may differ in the last bit.
        return model, *(gradient if run.alone else dpl.broadcast(gradient) for gradient in seen)

    assert_trains_as_one(script, 1e-6, shard=True)


@on_ranks("2-shm")
def test_changing_the_memory_format_under_the_state_is_refused():
    run = Together({})
    model, optimizer = prepared(run, shard=True)
    train(run, model, optimizer, 1)
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    with pytest.raises(dpl.DplError, match="memory format must not change"):
        train(run, model, optimizer, 1)


@on_ranks("2-shm", "2-sim", "2-gpu")
def test_parameters_may_move_to_other_memory_between_steps():
    def script(run):
        model, optimizer = prepared(run)
        train(run, model, optimizer, 2)
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.5
        return train(run, model, optimizer, 2)

    assert_trains_as_one(script, shard=True)


def tying_in_mid_run(run, trains_before=True, trains_after=True):
    model, optimizer = prepared(run, lambda: nn.Sequential(mlp(6, 6), mlp(6, 6)))
    second = model[1][0].weight.requires_grad_(trains_before)
    train(run, model, optimizer, 2)
    second.requires_grad_(trains_after).data = model[0][0].weight.data
    return train(run, model, optimizer, 2)


def tying_frozen_weights(run):
    model, optimizer = prepared(run, lambda: nn.Sequential(mlp(6, 6), mlp(6, 6)))
    train(run, model, optimizer, 2)
    first, second = (each[0].weight.requires_grad_(False) for each in model)
    second.data = first.data
    return train(run, model, optimizer, 2)


@on_ranks("2-shm", "2-mpi")
def test_tying_through_data_in_mid_run_is_refused_if_both_parameters_have_state():
    assert_trains_as_one(lambda run: tying_in_mid_run(run, False, False), shard=True)
    assert_trains_as_one(tying_frozen_weights, shard=True)
    for trains in (True, True), (True, False), (False, True):
        with pytest.raises(dpl.DplError, match="come to share their memory"):
            tying_in_mid_run(Together({"shard": True}), *trains)


@on_ranks("3-shm")
def test_muons_matrices_are_dealt_by_the_cost_of_their_update():
    """All have one size, but a square one costs ten times as much as a thin one."""
    shapes = [(16, 16), (2, 128), (128, 2)] * 3
    model = nn.ParameterList(torch.randn(shape) for shape in shapes)
    optimizer = dpl.DistributedOptimizer(torch.optim.Muon(model.parameters()), model, shard=True)
    sum(each.square().sum() for each in model).backward()
    optimizer.step()
    held = [state["momentum_buffer"].shape for state in optimizer.state.values() if state]
    assert sorted(map(min, held)) == [2, 2, 16]
