import contextlib
import copy
import functools
import gc
import math
import os
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import batch_norm
from torch.testing import assert_close
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import dpl
import dpl.compat.horovod.torch as hvd
from support.oracle import Together, assert_trains_as_one, mean_loss, mlp, prepared, train
from support.process_groups import on_dpl_backend
from support.ranks import on_ranks
from support.told import refused


def network(**options):
    return nn.Sequential(
        nn.Conv2d(2, 3, 2),
        nn.BatchNorm2d(3, **options),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(12, 4),
        nn.BatchNorm1d(4, **options),
        nn.Linear(4, 1),
    ).double()


def with_twin(plain, **options):
    return plain, dpl.convert_sync_batchnorm(copy.deepcopy(plain), **options)


def assert_same_gradients(synced, plain, group=None):
    for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
        assert_close(dpl.average(ours.grad, group=group), theirs.grad)


def loss_of(output):
    return output.sin().mean()


@on_ranks("2-shm", "3-mpi")
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_matches_the_whole_batch(options):
    plain, synced = with_twin(network(**options))
    layouts = torch.contiguous_format, torch.channels_last
    for step, counts in enumerate([(4, 4, 4), (5, 1, 2), (0, 3, 2), (1, 1, 0)]):
        counts = counts[: dpl.size()]
        whole = torch.randn(sum(counts), 2, 3, 3).double().to(memory_format=layouts[step % 2])
        own = whole.split(counts)[dpl.rank()]
        dpl.set_weight(len(own))
        filler = torch.full((1, 2, 3, 3), math.nan).double()
        expected, output = plain(whole), synced(own if len(own) else filler)
        assert_close(dpl.allgather(output[: len(own)]), expected)
        for model, result in (plain, expected), (synced, output):
            model.zero_grad()
            loss_of(result).backward()
        assert_same_gradients(synced, plain)
        assert_close(synced.state_dict(), plain.state_dict())


@on_ranks("3-shm")
def test_weights_that_are_not_the_sample_counts_and_an_empty_share():
    plain, synced = with_twin(network())
    whole, counts, tokens = torch.randn(6, 2, 3, 3).double(), (2, 0, 4), (7, 0, 2)
    shares = zip(tokens, plain(whole).split(counts), strict=True)
    (sum(n * loss_of(share) for n, share in shares if n) / sum(tokens)).backward()
    dpl.set_weight(counts[dpl.rank()])
    loss = loss_of(synced(whole.split(counts)[dpl.rank()]))
    dpl.set_weight(tokens[dpl.rank()])
    loss.backward()
    assert_same_gradients(synced, plain)


@on_ranks("3-shm")
def test_groups_and_activation_checkpointing():
    group = dpl.new_group([0, 2])
    plain, synced = with_twin(network(), group=group)
    whole = torch.randn(5, 2, 3, 3).double()
    if dpl.rank() != 1:
        loss_of(plain(whole)).backward()
        for own in dpl.DataLoader(whole, 5, group=group):
            loss_of(checkpoint(synced, own, use_reentrant=False)).backward()
            assert_same_gradients(synced, plain, group)


@on_ranks("3-shm", "3-mpi")
@pytest.mark.parametrize(
    "habit", ["filler", "skip", "join", pytest.param("compile", marks=pytest.mark.slow)]
)
def test_trains_as_one(habit):
    def script(run):
        model = run.build(network)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.2), model)
        forward = model
        if habit == "compile" and not run.alone:
            forward = torch.compile(model, backend="aot_eager", fullgraph=True)
        with run.join() if habit == "join" else contextlib.nullcontext():
            for counts in (3, 1, 4), (0, 2, 3), (0, 4, 0):
                if habit == "join" and not run.takes_part(counts):
                    break
                inputs = run.batch(counts, 2, 3, 3)
                optimizer.zero_grad()
                if len(inputs) or habit != "skip":
                    loss_of(
                        forward(inputs if len(inputs) else inputs.new_ones(1, 2, 3, 3))
                    ).backward()
                optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("2-shm")
def test_second_order_gradients():
    def penalty(model, inputs):
        inputs = inputs.clone().requires_grad_()
        output = model(inputs)
        (slopes,) = torch.autograd.grad(loss_of(output), inputs, create_graph=True)
        return (slopes * len(inputs)).square().mean() + output.mean()

    plain, synced = with_twin(network())
    whole = torch.randn(7, 2, 3, 3).double()
    penalty(plain, whole).backward()
    for own in dpl.DataLoader(whole, 7):
        penalty(synced, own).backward()
        assert_same_gradients(synced, plain)


@on_ranks("2-shm")
def test_a_large_mean_does_not_swallow_the_variance():
    for dtype, offset in (torch.float32, 1e4), (torch.float64, 1e9):
        whole = torch.randn(40, 3, dtype=dtype) + offset
        layer = dpl.SyncBatchNorm(3, momentum=1.0, dtype=dtype)
        layer(whole.chunk(2)[dpl.rank()])
        assert_close(layer.running_var, whole.double().var(0).to(dtype), rtol=2e-3, atol=0)


@on_ranks("2-shm")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(dtype):
    whole = (300 * torch.randn(8, 3, 50)).to(dtype)  # its variance overflows float16
    upstream = (300 * torch.randn(8, 3, 50)).to(dtype)
    exact = whole.double().requires_grad_()
    expected = nn.BatchNorm1d(3).double()(exact)
    expected.backward(upstream.double())
    for parameter_dtype in torch.float32, dtype:
        own = whole.chunk(2)[dpl.rank()].clone().requires_grad_()
        output = dpl.SyncBatchNorm(3, dtype=parameter_dtype)(own)
        output.backward(upstream.chunk(2)[dpl.rank()])
        close = {"rtol": torch.finfo(dtype).eps, "atol": torch.finfo(dtype).eps}
        assert_close(dpl.allgather(output), expected.to(dtype), **close)
        assert_close(dpl.allgather(own.grad), exact.grad.to(dtype), **close)


@on_ranks("2-shm")
def test_evaluation_never_communicates():
    before = dpl.stats()
    for options in {}, {"track_running_stats": False}:
        plain, synced = with_twin(network(**options).eval())
        inputs = torch.randn(3, 2, 3, 3).double()
        assert torch.equal(synced(inputs), plain(inputs))
    assert dpl.stats() == before


@on_ranks("2-shm")
def test_misuse():
    layer = dpl.SyncBatchNorm(3)
    with pytest.raises(ValueError, match=r"\(N, 3, \.\.\.\), not \(2, 4\)"):
        layer(torch.ones(2, 4))
    dpl.set_weight(dpl.rank())
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(torch.ones(1, 3))
    dpl.set_weight(0)
    output = layer(torch.randn(2, 3))
    assert torch.equal(layer.running_var, torch.ones(3))
    dpl.set_weight(2)
    with pytest.raises(dpl.DplError, match="before the forward pass"):
        output.sum().backward()


def with_norm():
    return nn.Sequential(mlp(6, 5), nn.BatchNorm1d(5).double(), mlp(5, 3))


def with_torchs_layer(run):
    """The plain process has plain batch norm, which torch's layer is there."""
    convert = (lambda model: model) if run.alone else nn.SyncBatchNorm.convert_sync_batchnorm
    return prepared(run, lambda: convert(with_norm()), torch.optim.SGD)


@on_ranks("3-shm", slow=("2-mpi",))
@pytest.mark.parametrize("when", ["before wrapping", "after wrapping", "in a teacher"])
def test_torchs_layer_is_synchronized(when):
    def script(run):
        if when == "after wrapping":
            model, optimizer = prepared(run, with_norm, torch.optim.SGD)
            if not run.alone:
                nn.SyncBatchNorm.convert_sync_batchnorm(model)
            return train(run, model, optimizer)
        model, optimizer = with_torchs_layer(run)
        if when == "before wrapping":
            train(run, model, optimizer)
            assert run.alone or b"dpl" not in pickle.dumps(model)
            return model
        teacher = copy.deepcopy(model).requires_grad_(False)
        train(run, model, optimizer, loss=lambda m, x: (m(x) * teacher(x)).mean())
        return model, teacher

    assert_trains_as_one(script)


@on_dpl_backend("3-shm", "3-sim")
def test_torchs_layer_follows_the_weights_beside_a_process_group():
    assert_trains_as_one(lambda run: train(run, *with_torchs_layer(run)))


@on_ranks("3-shm")
def test_torchs_layer_in_a_local_module_sees_this_ranks_samples():
    model = nn.Sequential(nn.Linear(3, 3), dpl.local(nn.Sequential(nn.SyncBatchNorm(3))))
    _optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    x = torch.randn(4, 3) + dpl.rank()
    assert_close(model[1](x), nn.BatchNorm1d(3)(x))


@on_ranks("3-shm")
def test_torchs_layer_takes_the_group_of_its_own_optimizer():
    pair = dpl.new_group([0, 1])
    whole = torch.randn(2, 4, 3)
    if dpl.rank() < 2:
        layer = nn.SyncBatchNorm(3)
        _optimizer = dpl.DistributedOptimizer(
            torch.optim.SGD(layer.parameters()), layer, group=pair
        )
    _later = prepared(Together({}))
    if dpl.rank() < 2:
        expected = nn.BatchNorm1d(3)(whole.flatten(0, 1)).chunk(2)[dpl.rank()]
        assert_close(layer(whole[dpl.rank()]), expected)


@pytest.mark.slow
@on_ranks("2-shm")
def test_wrapping_leaves_batch_norm_to_the_compilers():
    model, _optimizer = with_torchs_layer(Together({}))
    plain, x = with_norm(), torch.randn(4, 6, dtype=torch.float64)
    for each in model.eval(), plain:
        assert_close(torch.compile(each, backend="eager", fullgraph=True)(x), each(x))
    if hasattr(torch.jit, "script"):  # torch 2.16 has removed TorchScript
        with warnings.catch_warnings(action="ignore"):  # and earlier releases warn of that
            assert_close(torch.jit.script(plain)(x), plain(x))


@on_ranks("3-shm")
@pytest.mark.parametrize("strict", [False, True])
def test_torchs_layer_warns_once_under_horovods_optimizer(strict):
    os.environ["DPL_STRICT"] = str(int(strict))
    hvd.init()
    layer, x = nn.SyncBatchNorm(3), torch.randn(4, 3)
    _optimizer = hvd.DistributedOptimizer(torch.optim.SGD(layer.parameters()))
    refused = pytest.raises(dpl.DplError, match=r"Use hvd\.SyncBatchNorm")
    with warnings.catch_warnings(record=True, action="always") as given:
        with refused if strict else contextlib.nullcontext():
            layer(x)
        layer(x)
    assert [each.category for each in given] == [dpl.DplWarning] * (not strict and not dpl.rank())


@on_ranks("3-shm")
def test_a_share_of_one_sample_trains_unless_it_is_the_whole_batch():
    assert_trains_as_one(lambda run: train(run, *prepared(run, with_norm, torch.optim.SGD), rows=3))
    run = Together({})
    model, _optimizer = prepared(run, with_norm)
    dpl.set_weight(dpl.rank() == 0)
    with pytest.raises(ValueError, match="more than 1 value"):
        mean_loss(model, run.whole(1, 6))


class WithActivation(nn.BatchNorm1d):
    """Has a `forward` of its own that does not call torch's, as timm's layers do."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return batch_norm(x, *statistics, self.weight, self.bias, self.training, 0.3).tanh()


class Standardized(nn.Linear):
    """Uses batch norm's function on its weights, which are no batch."""

    def forward(self, x):
        weight = batch_norm(self.weight[None], None, None, training=True)[0]
        return nn.functional.linear(x, weight, self.bias)


def with_all_kinds():
    return nn.Sequential(
        Standardized(6, 5),
        WithActivation(5),
        nn.BatchNorm1d(5, affine=False, track_running_stats=False),
        nn.Linear(5, 4),
        nn.BatchNorm1d(4, momentum=None),
    ).double()


def on_loader(run, model, optimizer, loss=mean_loss, kind=dpl.DataLoader, **options):
    """The last batch has fewer samples than three ranks."""
    dataset = run.whole(16, 6)
    for batch in data.DataLoader(dataset, 7) if run.alone else kind(dataset, 7, **options):
        optimizer.zero_grad()
        for x in [batch] if isinstance(batch, torch.Tensor) else batch:
            loss(model, x).backward()
        optimizer.step()
    return model


@on_ranks("3-shm")
def test_subclasses_and_a_teacher_match_and_the_model_stays_as_it_is():
    def script(run):
        model, optimizer = prepared(run, with_all_kinds, torch.optim.SGD)
        teacher = copy.deepcopy(model).requires_grad_(False)
        on_loader(run, model, optimizer, lambda m, x: (m(x) * teacher(x.flip(1)).sin()).mean())
        assert type(model[4]) is nn.BatchNorm1d
        assert run.alone or b"dpl" not in pickle.dumps(model[2:])
        return model, teacher

    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_the_statistics_keep_up_on_ranks_that_skip_a_pass_of_an_accumulation():
    def script(run):
        model, optimizer = prepared(run, network, torch.optim.SGD)
        for counts in (0, 2, 3), (2, 0, 3), (3, 2, 0), (1, 1, 1):
            if len(inputs := run.batch(counts, 2, 3, 3)):
                loss_of(model(inputs)).backward()
        optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_local_batch_norm_sees_this_ranks_samples_and_communicates_nothing():
    run = Together({})
    model, optimizer = prepared(run, with_norm, batch_norm="local")
    for x in dpl.DataLoader(run.whole(9, 6), 9):
        hidden, before = model[0](x), dpl.stats()
        for layer in model[1], copy.deepcopy(model[1]):
            assert_close(layer(hidden), batch_norm(hidden, None, None, training=True))
        assert dpl.stats() == before
        mean_loss(model, x).backward()
        optimizer.step()
    with pytest.raises(ValueError, match="batch_norm must be one of"):
        prepared(run, with_norm, batch_norm=True)


@on_ranks("1", "3-shm")
def test_one_microbatch_matches_and_several_are_refused():
    def script(run, most=7, **options):
        model, optimizer = prepared(run, with_norm, torch.optim.SGD, **options)
        return on_loader(run, model, optimizer, kind=dpl.MicrobatchLoader, microbatch_size=most)

    assert_trains_as_one(script)
    with refused('several microbatches.*batch_norm="local"'):
        script(Together({}), most=1)
    run = Together({})
    model, optimizer = prepared(run, with_norm, batch_norm="local")
    for batch in dpl.MicrobatchLoader(run.whole(12, 6), 12, microbatch_size=2):
        for x in batch:
            mean_loss(model, x).backward()
        optimizer.step()


@on_ranks("3-shm")
def test_a_pipeline_matches_with_one_microbatch_and_refuses_several():
    def script(run, microbatches=1, convert=False):
        model = run.build(with_norm)
        if run.alone:
            return train(run, model, torch.optim.SGD(model.parameters(), lr=0.1), loss=squares)
        model = dpl.convert_sync_batchnorm(model) if convert else model
        pipe = dpl.Pipeline([model], lambda out, _: out.sin().mean(), microbatches=microbatches)
        optimizer = run.wrap(torch.optim.SGD(pipe.parameters(), lr=0.1), pipe)
        for _ in range(4):
            x = run.whole(11, 6).tensor_split(3)[dpl.rank()]
            dpl.set_weight(len(x), group=pipe.data_group)
            optimizer.zero_grad()
            pipe.train_step(x, x)
            optimizer.step()
        return model

    def squares(model, x):
        return loss_of(model(x))

    assert_trains_as_one(script)
    assert_trains_as_one(functools.partial(script, convert=True))
    with refused('batch_norm="local"'):
        script(Together({}), microbatches=2)


@on_ranks("3-shm")
def test_ranks_that_run_different_layers_of_one_size_are_told_their_names():
    run = Together({})
    experts, _optimizer = prepared(run, lambda: nn.ModuleList([with_norm(), with_norm()]))
    with pytest.raises(dpl.MismatchError, match=r"(?s)'0\.1'.*'1\.1'.*batch_norm=.local"):
        experts[dpl.rank() % 2](run.whole(4, 6))


@on_ranks("3-shm")
def test_statistics_that_dpl_cannot_synchronize_are_refused():
    def make():
        norm = nn.InstanceNorm1d(2, track_running_stats=True)
        return nn.Sequential(mlp(6, 6), nn.Unflatten(1, (2, 3)), norm, nn.Flatten()).double()

    run = Together({})
    with refused(r'running_mean differs.*batch_norm="local"'):
        train(run, *prepared(run, make))
    train(run, *prepared(run, make, batch_norm="local"))


def test_conversion_keeps_parameters_hooks_and_sharing():
    shared, calls = nn.BatchNorm1d(2), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, nn.Sequential(shared, nn.SyncBatchNorm(2))).eval()
    parameters = list(map(id, model.parameters()))
    assert dpl.convert_sync_batchnorm(model) is model
    assert type(model[0]) is type(model[1][1]) is dpl.SyncBatchNorm
    assert list(map(id, model.parameters())) == parameters
    model(torch.ones(1, 2))
    assert len(calls) == 2


def test_conversion_refuses_what_it_would_break():
    for layer, message in (WithActivation(2), "own code"), (nn.LazyBatchNorm1d(), "its size"):
        model = nn.Sequential(nn.BatchNorm1d(2), layer)
        with pytest.raises(ValueError, match=f"cannot convert 1, .*{message}"):
            dpl.convert_sync_batchnorm(model)
        assert type(model[0]) is nn.BatchNorm1d


@on_ranks("3-shm")
def test_a_layer_outside_is_synchronized_whichever_ranks_have_collected_the_model():
    model = nn.Linear(3, 3)
    dpl.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    if dpl.rank() == 1:
        del model
        gc.collect()
    whole, layer = torch.randn(6, 3), nn.BatchNorm1d(3, momentum=1)
    for share in dpl.local(dpl.DataLoader(whole, 6)):
        layer(share)
    assert_close(layer.running_mean, whole.mean(0))
