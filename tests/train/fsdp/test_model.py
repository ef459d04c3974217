"""A model under fully_shard gives the weights of the plain model in one process."""

import contextlib
import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.utils.checkpoint import checkpoint

import dpl
from support.oracle import Alone, mean_loss, mlp, prepared, train
from support.ranks import on_ranks
from support.sharded import (
    SGD,
    Sharded,
    assert_shards_train_as_one,
    clipped,
    lamb,
    mesh_of,
    process_group,
    shard_layers,
    whole,
)


def uneven(run):
    model, optimizer = prepared(run, kind=SGD)
    for rows in ([5, 1, 2, 7], [3, 3, 3, 3], [0, 4, 1, 0], 11):  # a mean of no rows is NaN
        train(run, model, optimizer, steps=1, rows=rows)
    return model


def accumulated(run):
    model, optimizer = prepared(run, kind=SGD)
    for _ in range(2):
        optimizer.zero_grad()
        with run.no_sync(optimizer):
            mean_loss(model, run.batch([1, 6, 2, 2])).backward()
        mean_loss(model, run.batch([4, 1, 1, 3])).backward()
        optimizer.step()
    return model


def frozen_base(run):
    def make():
        model = mlp()
        model[0].requires_grad_(False)
        model[2].weight.requires_grad_(False)
        return model

    model = run.build(make)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return train(run, model, run.wrap(SGD(trained, lr=0.1), model, max_grad_norm=0.1))


def evaluated_between_steps(run):
    """That leaves whole, plain tensors in the places of the root's shards."""
    model = run.build(mlp)
    optimizer = SGD(model.parameters(), lr=0.1)
    for step in range(3):
        with torch.no_grad():
            model(run.whole(2, 6))
        if step == 0:
            run.wrap(optimizer, model, max_grad_norm=0.1)
        train(run, model, optimizer, steps=1)
    return model


def recomputed(run):
    def loss(model, x):
        return mean_loss(partial(checkpoint, model, use_reentrant=False), x)

    return train(run, *prepared(run, kind=SGD), loss=loss)


SCRIPTS = [uneven, clipped, lamb, accumulated, frozen_base, evaluated_between_steps, recomputed]


@pytest.mark.parametrize("backend", ["dpl", "gloo"])
@on_ranks("3-shm", slow=("2-mpi", "4-shm"))
def test_trains_as_one(backend):
    with process_group(backend):
        for script in SCRIPTS:
            assert_shards_train_as_one(script)


@pytest.mark.slow
@on_ranks("2+1", "2+2", "2+1-torchrun")
def test_trains_as_one_across_hosts():
    with process_group():
        for script in (uneven, clipped):
            assert_shards_train_as_one(script)


@on_ranks("3-shm")
def test_plain_fsdp_does_not():
    class Unwrapped(Sharded):
        def wrap(self, optimizer, model, **_):
            return optimizer

    def script(run):
        return train(run, *prepared(run, kind=SGD), rows=[5, 1, 2])

    with process_group(), pytest.raises(AssertionError, match="not close"):
        assert_shards_train_as_one(script, Unwrapped())


@on_ranks("3-shm")
def test_parameters_that_fsdp_leaves_out_are_reduced_as_usual():
    def shard_first(model):
        fully_shard(model[0], mesh=mesh_of(dpl.size()))
        return model

    with process_group():
        assert_shards_train_as_one(clipped, Sharded(shard_first))


@on_ranks("3-shm")
def test_built_on_the_meta_device():
    def via_meta(source):
        with torch.device("meta"):
            model = mlp()
        shard_layers(model)
        with pytest.raises(ValueError, match=r"0\.weight is still on the meta device"):
            dpl.DistributedOptimizer(SGD(model.parameters()), model)
        state = model.to_empty(device="cpu").state_dict()
        for name, values in source.state_dict().items():
            like = state[name]
            like.copy_(distribute_tensor(values, like.device_mesh, like.placements))
        return model

    with process_group():
        assert_shards_train_as_one(clipped, Sharded(via_meta))


@pytest.mark.parametrize("reduce_dtype", [torch.float32, torch.bfloat16])
@on_ranks("3-shm", slow=("2-mpi",))
def test_bfloat16_with_float32_master_weights(reduce_dtype):
    def script(run):
        model, optimizer = prepared(run, partial(mlp, dtype=torch.float32), SGD)
        train(run, model, optimizer, steps=1, rows=[9, 1, 2], dtype=torch.float32)
        assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
        return [parameter.grad for parameter in model.parameters()]

    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    with process_group():
        run = Sharded(partial(shard_layers, mp_policy=policy))
        assert_shards_train_as_one(script, run, tolerance=0.01)


@pytest.mark.parametrize("backend", ["dpl", "gloo"])
@on_ranks("4-shm")
def test_hybrid_sharding(backend):
    def shard(model):
        model = shard_layers(model, mesh)
        if dpl.rank() >= 2:  # the second replica, which wrapping must overwrite
            torch.nn.init.zeros_(model[0].weight)
        return model

    with process_group(backend):
        mesh = mesh_of(2, 2)
        for script in (uneven, clipped, lamb):
            assert_shards_train_as_one(script, Sharded(shard))


@on_ranks("4-shm")
def test_replicas_of_a_shard_that_drift_are_named():
    with process_group():
        run = Sharded(partial(shard_layers, mesh=mesh_of(2, 2)))
        model, optimizer = prepared(run)
        if dpl.rank() == 3:
            model[2].bias.detach().to_local().add_(1)
        error = r"(?s)the shard of 2\.bias differs before step 1.*rank 1: norm.*rank 3: norm"
        raises = pytest.raises(dpl.MismatchError, match=error)
        with raises if dpl.rank() % 2 else contextlib.nullcontext():
            train(run, model, optimizer, steps=1)


def text(count=23):
    generator = torch.Generator().manual_seed(3)
    lengths = torch.randint(1, 12, (count,), generator=generator).tolist()
    return [torch.randint(1, 9, (length,), generator=generator) for length in lengths]


def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


def tokens_in(part):
    return (part[:, 1:] != 0).sum()


def token_loss(model, part):
    """Written so that a part with no token to predict gives NaN, in the gradients too."""
    losses = nn.functional.cross_entropy(model(part)[:, :-1].mT, part[:, 1:], reduction="none")
    return (losses * (part[:, 1:] != 0)).sum() / tokens_in(part)


@pytest.mark.parametrize("backend", ["dpl", "gloo"])
@pytest.mark.parametrize("microbatches", [False, True])
@on_ranks("3-shm", slow=("2-mpi", "4-shm"))
def test_means_over_tokens_with_filler(backend, microbatches):
    """The last batch has one sample. The ranks' numbers of microbatches differ."""
    samples, counts = text(), set()

    def script(run):
        layers = lambda: nn.Sequential(nn.Embedding(9, 5), nn.Linear(5, 9)).double()  # noqa: E731
        model, optimizer = prepared(run, layers, SGD, max_grad_norm=0.5)
        options = {"collate_fn": pad, "weight_fn": tokens_in}
        if run.alone:
            loader = torch.utils.data.DataLoader(samples, 11, collate_fn=pad)
        elif microbatches:
            options |= {"lengths": list(map(len, samples)), "max_tokens": 11, "pass_cost": 0}
            loader = dpl.MicrobatchLoader(samples, 11, **options)
        else:
            loader = dpl.DataLoader(samples, 11, **options)
        for batch in loader:
            optimizer.zero_grad()
            for part in batch if microbatches and not run.alone else [batch]:
                token_loss(model, part).backward()
            counts.add(len(set(dpl.allgather_object(len(batch)))))
            optimizer.step()
        with torch.no_grad():
            for batch in loader if microbatches and not run.alone else ():
                for part in batch:
                    model(part)
        return model

    with process_group(backend):
        assert_shards_train_as_one(script)
    assert max(counts) > 1


@on_ranks("3-shm")
def test_gradients_that_fsdp_holds_back_need_a_steady_share():
    def script(run, last=(5, 1, 2)):
        model, optimizer = prepared(run, kind=SGD)
        for rows, syncs in ([5, 1, 2], False), (list(last), True):
            if not run.alone:
                model.set_requires_gradient_sync(syncs)
            mean_loss(model, run.batch(rows)).backward()
        optimizer.step()
        return model

    with process_group():
        assert_shards_train_as_one(script)
        with pytest.raises(dpl.MismatchError, match=r"set_requires_gradient_sync\(False\)"):
            script(Sharded(), last=(5, 2, 1))


@on_ranks("3-shm")
def test_ranks_that_run_different_layers_are_told_which():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.head = (nn.Linear(3, 3) for _ in range(3))

        def forward(self, x):
            if dpl.rank() == 1:
                return self.right(x)
            return self.left(x)

    with process_group():
        model = shard_layers(Branches())
        optimizer = dpl.DistributedOptimizer(SGD(model.parameters()), model)
        with pytest.raises(dpl.MismatchError) as caught:
            model(torch.ones(3))
        del optimizer
    first = Branches.forward.__code__.co_firstlineno
    odd, others = sorted(str(caught.value).splitlines()[1:3])
    assert "rank 1" in odd and "right" in odd and f"test_model.py:{first + 2}" in odd
    assert "ranks 0, 2" in others and "left" in others and f"test_model.py:{first + 3}" in others


@on_ranks("3-shm")
def test_what_is_refused():
    with process_group():
        model = shard_layers(mlp())
        for options, text in ({"shard": True}, "leave shard="), ({"compression": "bf16"}, "Mixed"):
            with pytest.raises(ValueError, match=text):
                dpl.DistributedOptimizer(SGD(model.parameters()), model, **options)
        _optimizer = dpl.DistributedOptimizer(SGD(model.parameters()), model)
        with pytest.raises(dpl.DplError, match=r"join\(\) cannot be used with fully"), dpl.join():
            pass
        replicated = shard_layers(mlp(), mesh_of(3, 1))
        with pytest.raises(ValueError, match="only replicated"):
            dpl.DistributedOptimizer(SGD(replicated.parameters()), replicated)


@on_ranks("1")
def test_one_rank():
    with process_group():
        torch.testing.assert_close(whole(clipped(Sharded())), whole(clipped(Alone(1))))


@pytest.mark.parametrize("backend", ["dpl", "gloo"])
@on_ranks("3-shm")
def test_gradients_of_different_parameters_of_one_size_make_no_update(backend):
    class Experts(nn.Sequential):
        def forward(self, x):
            return self[dpl.rank() % 2](x)

    with process_group(backend):
        model = Experts(mlp(6, 3), mlp(6, 3))
        fully_shard(model, mesh=mesh_of(dpl.size()))
        optimizer = dpl.DistributedOptimizer(SGD(model.parameters(), lr=0.1), model)
        before = [each.to_local().clone() for each in model.parameters()]
        mean_loss(model, torch.ones(2, 6).double()).backward()
        with pytest.raises(dpl.MismatchError, match=r"(?s)for 1\.0\.weight.*for 0\.0\.weight"):
            optimizer.step()
        assert all(map(torch.equal, before, [each.to_local() for each in model.parameters()]))


@on_ranks("3-shm")
def test_edits_after_an_evaluation_and_a_later_collective_of_the_scripts_own():
    class OwnReduceScatter:
        def allocate(self, size, *, dtype, device):
            return torch.empty(*size, dtype=dtype, device=device)

        def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
            return torch.distributed.reduce_scatter_tensor(output_tensor, input_tensor, op, group)

    def script(run):
        model = run.build(mlp)
        model[4].requires_grad_(False)
        optimizer = run.wrap(SGD(model.parameters(), lr=0.1), model)
        train(run, model, optimizer, steps=1)
        with torch.no_grad():
            model(run.whole(2, 6))
            model[4].weight.mul_(0.5)
        model.requires_grad_(True)
        if not run.alone:
            model.set_custom_reduce_scatter(OwnReduceScatter())
        return train(run, model, optimizer, steps=2)

    with process_group():
        assert_shards_train_as_one(script)


@on_ranks("3-shm")
def test_the_last_pass_of_a_model_that_only_some_ranks_have_collected_is_not_compared():
    with process_group():
        run = Sharded()
        earlier = prepared(run)
        mean_loss(earlier[0], run.batch()).backward()
        if dpl.rank() == 0:
            del earlier
            gc.collect()
        assert_shards_train_as_one(lambda run: train(run, *prepared(run)))
