"""Wrapping, and what step() does besides updating. test_habits.py checks the arithmetic."""

import copy
import gc
import io
import pickle
import time
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW

import dpl
from dpl.train.step import Stepper
from support.oracle import (
    Together,
    assert_trains_as_one,
    mean_loss,
    mlp,
    small_thresholds,
    train,
    without_gaps,
)
from support.ranks import on_ranks

both_backends = on_ranks("2-shm", "3-mpi")


def wrapped(model=None, **options):
    model = mlp() if model is None else model
    return model, dpl.DistributedOptimizer(SGD(model.parameters(), lr=0.1), model, **options)


def own_batch():
    return torch.randn(dpl.size(), 5, 6, dtype=torch.float64)[dpl.rank()]


def one_step(model, optimizer):
    optimizer.zero_grad()
    mean_loss(model, own_batch()).backward()
    optimizer.step()


def assert_same_on_all_ranks(value):
    for theirs in dpl.allgather_object(value):
        torch.testing.assert_close(theirs, value, rtol=0, atol=0)


@on_ranks("1", "2-shm")
def test_wrapping_returns_the_same_object_once():
    model = mlp()
    optimizer = AdamW(model.parameters())
    assert dpl.DistributedOptimizer(optimizer, model) is optimizer
    assert type(optimizer) is AdamW and optimizer.grad_norm is None
    assert isinstance(optimizer, dpl.WrappedOptimizer)
    assert not isinstance(AdamW(model.parameters()), dpl.WrappedOptimizer)
    with pytest.raises(ValueError, match="already wrapped"):
        dpl.DistributedOptimizer(optimizer, model)


@on_ranks("2-shm")
def test_bad_arguments_are_named():
    bad = dict(max_grad_norm=0, shard="yes", compression="int8", buffers=1, loss_reduction="none")
    for option, value in bad.items():
        with pytest.raises(ValueError, match=f"{option} must be"):
            wrapped(**{option: value})
    with pytest.raises(TypeError, match="not a Sequential"):
        dpl.DistributedOptimizer(mlp(), mlp())
    with pytest.raises(ValueError, match="weight is lazy"):
        wrapped(nn.LazyLinear(3))


@both_backends
def test_different_models_or_settings_are_named():
    odd = dpl.rank() == 1
    words = r"(?s)models differ.*2.weight, \(3, 9\).*test_optimizer.py.*2.weight, \(4, 9\)"
    with pytest.raises(dpl.MismatchError, match=words) as caught:
        wrapped(mlp(6, 9, 4 if odd else 3))
    assert caught.value.ranks == (1,)
    with pytest.raises(dpl.MismatchError, match="disagree on the max_grad_norm"):
        wrapped(max_grad_norm=1 + odd)
    model, optimizer = wrapped()
    one_step(model, optimizer)
    model.to(torch.float32 if odd else torch.float64)
    with pytest.raises(dpl.MismatchError, match="sizes or dtypes differ"):
        mean_loss(model, own_batch().to(model[0].weight.dtype)).backward()


@on_ranks("2-shm")
def test_copies_and_pickles_carry_nothing_of_dpl():
    model, optimizer = wrapped(reset_on_mode_change=True)
    one_step(model, optimizer)
    torch.save(model, saved := io.BytesIO())
    assert b"dpl" not in saved.getvalue() + pickle.dumps(model) + pickle.dumps(optimizer)
    if dpl.rank() == 0:
        mean_loss(copy.deepcopy(model), own_batch()).backward()
    dpl.barrier()


@on_ranks("2-shm")
def test_a_dropped_optimizer_lets_go_at_once():
    for shard in (False, True):
        model, optimizer = wrapped(shard=shard)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        one_step(model, optimizer)
        optimizer_alive, weight_alive = weakref.ref(optimizer), weakref.ref(model[0].weight)
        del optimizer
        assert optimizer_alive() is None
        if dpl.rank() == 0:
            mean_loss(model, own_batch()).backward()
        del model
        assert weight_alive() is None


@on_ranks("2-shm")
def test_a_kept_error_does_not_keep_a_dropped_optimizer_in_use():
    """A notebook keeps the last traceback, while the script goes on with a new optimizer."""
    model, optimizer = wrapped()
    for x in dpl.DataLoader(torch.ones(2, 6, dtype=torch.float64), 2):
        with pytest.raises(dpl.DplError, match="adds a torch loss") as _kept:
            (F.mse_loss(model(x), x[:, :3], reduction="sum") + model(x).mean()).backward()
    optimizer = dpl.DistributedOptimizer(SGD(model.parameters(), lr=0.1), model)
    one_step(model, optimizer)


@on_ranks("2-shm")
@pytest.mark.parametrize("call", ["look_for_lost_hooks", "follow_parameters"])
def test_an_optimizer_may_be_collected_just_as_a_pass_looks_at_it(call):
    original = getattr(Stepper, call)

    def collecting(stepper, *args, **kwargs):
        held.clear()
        original(stepper, *args, **kwargs)

    model, optimizer = wrapped()
    _idle_model, *held = wrapped()
    with mock.patch.object(Stepper, call, collecting):
        for x in dpl.DataLoader(torch.ones(2, 6, dtype=torch.float64), 2):
            mean_loss(model, x).backward()
            optimizer.step()
    assert not held


@on_ranks("2-shm", "2-mpi")
def test_an_optimizer_outlasts_shutdown_and_init():
    def script(run):
        model = run.build(mlp)
        optimizer = run.wrap(AdamW(model.parameters()), model)
        train(run, model, optimizer)
        if not run.alone:
            backend = dpl.stats()["backend"]
            dpl.shutdown()
            dpl.init(backend)
        return train(run, model, optimizer)

    assert_trains_as_one(script)


@on_ranks("2-shm")
def test_a_pass_that_raised_before_shutdown_keeps_no_rank_from_skipping_one_after_init():
    model, _optimizer = wrapped()
    hidden = model[0](own_batch())
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[1:](hidden).mean().backward()
    dpl.shutdown()
    dpl.init("shm")
    model.zero_grad()
    dpl.set_weight(dpl.rank())
    if dpl.rank():
        model(own_batch()).mean().backward()
    dpl.set_weight(1)
    own, theirs = dpl.allgather(model[0].bias.grad[None])
    assert own.any() and torch.equal(own, theirs)


@on_ranks("2-shm")
def test_a_pass_that_raised_on_one_rank_before_shutdown_is_no_part_of_a_pass_after_init():
    earlier, its_optimizer = wrapped()
    if dpl.rank():
        (hidden := earlier[0](own_batch())).register_hook(lambda _: 1 / 0)
        with its_optimizer.no_sync(), pytest.raises(ZeroDivisionError):
            earlier[1:](hidden).mean().backward()
    dpl.shutdown()
    dpl.init("shm")
    model, optimizer = wrapped()
    with optimizer.no_sync():
        model(own_batch()).mean().backward()
    own, theirs = dpl.allgather(model[0].bias.grad[None])
    assert not torch.equal(own, theirs)


@on_ranks("2-shm")
def test_a_model_with_a_local_pass_may_be_dropped_after_shutdown():
    model, optimizer = wrapped()
    with optimizer.no_sync():
        model(own_batch()).mean().backward()
    dpl.shutdown()
    with mock.patch("sys.unraisablehook") as ignored:
        model.optimizer, model.itself = optimizer, [model]  # so they are collected together
        del model, optimizer
        gc.collect()
    assert not ignored.called, ignored.call_args.args[0].exc_value


@on_ranks("2-shm")
def test_gradients_are_fused_and_no_sync_sends_nothing():
    model, optimizer = wrapped(mlp(*[6] * 30))
    before = dpl.stats()
    with optimizer.no_sync():
        mean_loss(model, own_batch()).backward()
    assert dpl.stats() == before
    mean_loss(model, own_batch()).backward()
    optimizer.step()
    assert dpl.stats()["collectives"] == before["collectives"] + 1
    assert dpl.stats()["bytes_sent"] - before["bytes_sent"] == 29 * 42 * 8


@on_ranks("2-mpi")
def test_the_first_pass_is_cut_like_the_later_ones():
    model, optimizer = wrapped()
    calls = [dpl.stats()["collectives"]]
    with small_thresholds():
        for _ in range(2):
            one_step(model, optimizer)
            calls.append(dpl.stats()["collectives"])
    assert calls[1] - calls[0] == calls[2] - calls[1] > 1


@on_ranks("2-mpi", "2+1")
@without_gaps()
def test_buckets_are_reduced_while_backward_still_runs():
    with small_thresholds():
        model, optimizer = wrapped()
        one_step(model, optimizer)
        optimizer.zero_grad()
        sent = dpl.stats()["bytes_sent"]

        def hold_backward_until_something_was_sent(_):
            while dpl.stats()["bytes_sent"] == sent:
                time.sleep(0.001)

        hidden = model[0](own_batch())
        hidden.register_hook(hold_backward_until_something_was_sent)
        model[1:](hidden).mean().backward()
    assert dpl.stats()["bytes_sent"] - sent == sum(p.nbytes for p in model.parameters())


@both_backends
@pytest.mark.parametrize("earlier_weight", [1, 0])
def test_skipping_a_pass_with_weight_is_a_mismatch_that_says_what_to_do(earlier_weight):
    model, optimizer = wrapped()
    one_step(model, optimizer)
    dpl.set_weight(earlier_weight)
    dpl.set_weight(3)
    with pytest.raises(dpl.MismatchError, match=r"(?s)set_weight\(0\).*dpl.join") as caught:
        optimizer.step() if dpl.rank() == 1 else one_step(model, optimizer)
    assert caught.value.ranks == (1,)
    assert dpl.allreduce(torch.ones(1)) == dpl.size()


@both_backends
def test_changing_local_gradients_before_the_step_is_refused():
    model, optimizer = wrapped()
    with optimizer.no_sync():
        mean_loss(model, own_batch()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(dpl.MismatchError, match="last pass before the step outside no_sync"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    one_step(model, optimizer)
    assert_same_on_all_ranks(model.state_dict())


@both_backends
def test_autograd_grad_is_never_scaled():
    model, optimizer = wrapped()
    x = own_batch()
    expected = torch.autograd.grad(mean_loss(model, x), model.parameters())
    dpl.set_weight(1 + dpl.rank())
    with optimizer.no_sync():
        actual = torch.autograd.grad(mean_loss(model, x), model.parameters())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@both_backends
def test_buffers_come_from_the_lowest_rank_with_data():
    for buffers in ("broadcast", "local"):
        model, optimizer = wrapped(nn.Sequential(mlp()), buffers=buffers, batch_norm="local")
        one_step(model, optimizer)
        model.insert(0, nn.BatchNorm1d(6, affine=False, momentum=1.0).double())
        model.register_buffer("scratch", torch.tensor(dpl.rank()), persistent=False)
        for source in (0, 1):
            dpl.set_weight(int(dpl.rank() >= source))
            batches = torch.randn(dpl.size(), 5, 6, dtype=torch.float64)
            mean_loss(model, batches[dpl.rank()]).backward()
            optimizer.step()
            expected = batches[source if buffers == "broadcast" else dpl.rank()].mean(0)
            torch.testing.assert_close(model[0].running_mean, expected)
        assert model.scratch == dpl.rank()


@both_backends
def test_mode_changes_on_one_rank_reset_the_communicators_and_change_no_bit():
    def final_weights(reset_on_mode_change, explicit):
        run, generation = Together({}), dpl.stats()["generation"]
        model = run.build(mlp)
        optimizer = run.wrap(
            AdamW(model.parameters()), model, reset_on_mode_change=reset_on_mode_change
        )
        for step in range(3):
            optimizer.zero_grad()
            with optimizer.no_sync():
                mean_loss(model, run.batch()).backward()
            if dpl.rank() == step % dpl.size():
                model.eval()(torch.ones(1, 6).double())
                model.train()
            if explicit:
                dpl.reset()
            mean_loss(model, run.batch()).backward()
            optimizer.step()
        return model.state_dict(), dpl.stats()["generation"] - generation

    with small_thresholds():
        expected, builds = final_weights(False, False)
        assert builds == 0
        for how in ((True, False), (False, True)):
            actual, builds = final_weights(*how)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
            assert builds == 3


@on_ranks("2-shm", "3-mpi", "2+1")
@pytest.mark.parametrize(("compression", "error"), [("bf16", 2**-6), ("fp16", 2**-9)])
def test_compression_halves_the_bytes_at_any_scale(compression, error):
    model = nn.Linear(5000, 1, bias=False)
    optimizer = dpl.DistributedOptimizer(SGD(model.parameters()), model, compression=compression)
    for scale in (1, 1e9, 1e-12):
        inputs = torch.randn(dpl.size(), 5000) * scale
        sent = dpl.stats()["bytes_sent"]
        optimizer.zero_grad()
        model(inputs[dpl.rank()]).backward()
        assert dpl.stats()["bytes_sent"] - sent <= model.weight.nbytes / 2 + 4
        bound = error * inputs.abs().max().item()
        torch.testing.assert_close(model.weight.grad[0], inputs.mean(0), rtol=0, atol=bound)
        assert_same_on_all_ranks(model.weight.grad)


@on_ranks("3-shm", "2+2")
def test_groups_train_apart():
    halves = [dpl.new_group(range(first, dpl.size(), 2)) for first in (0, 1)]
    group, inputs = halves[dpl.rank() % 2], torch.randn(dpl.size(), 4)
    model, _optimizer = wrapped(nn.Linear(4, 1), group=group)
    dpl.set_weight(1 + dpl.rank(), group=group)
    model(inputs[dpl.rank()]).backward()
    expected = sum((1 + r) * inputs[r] for r in group.ranks) / sum(1 + r for r in group.ranks)
    torch.testing.assert_close(model.weight.grad[0], expected)
