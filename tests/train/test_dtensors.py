"""Norms over shards: dpl.clip_grad_norm_ and dpl.Lamb on DTensors, and what no kernel may get."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.two_tensor import TwoTensor

import dpl
from dpl.comm import kernels
from support.oracle import mlp, prepared, train
from support.ranks import on_ranks
from support.sharded import Sharded, assert_shards_train_as_one, mesh_of, process_group, whole


def with_gradient(gradient):
    parameter = nn.Parameter(torch.zeros_like(gradient))
    parameter.grad = gradient
    return parameter


@on_ranks("3-shm", slow=("4-shm",))
def test_clipping_counts_each_value_once():
    """One tensor has fewer rows than there are ranks, so some shards are empty."""
    values = [torch.randn(shape, dtype=torch.float64) for shape in [(5, 4), (1, 3), (4, 4), (3,)]]
    with process_group():
        mesh = mesh_of(2, 2) if dpl.size() == 4 else mesh_of(3, 1)
        layouts = [Shard(0), Shard(1)], [Shard(0), Replicate()], [Replicate(), Replicate()]
        everyone = dpl.new_group(range(dpl.size()))
        for norm_type in (2, 1, 3.5, math.inf):
            plain = [with_gradient(each.clone()) for each in values]
            pairs = zip(values, layouts, strict=False)
            spread = [with_gradient(distribute_tensor(v.clone(), mesh, at)) for v, at in pairs]
            norm = dpl.clip_grad_norm_(spread, math.inf, norm_type, group=everyone)
            torch.testing.assert_close(norm, dpl.clip_grad_norm_(plain[:3], math.inf, norm_type))
            spread.append(with_gradient(values[3].clone()))
            expected = nn.utils.clip_grad_norm_(plain, 0.5, norm_type)
            torch.testing.assert_close(dpl.clip_grad_norm_(spread, 0.5, norm_type), expected)
            torch.testing.assert_close(whole([p.grad for p in spread]), [p.grad for p in plain])
        if dpl.rank() == 1:
            spread[0].grad.to_local()[0, 0] = math.nan
        assert dpl.clip_grad_norm_(spread, math.inf, math.inf).isnan()
        unreduced = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
        with pytest.raises(TypeError, match="holds unreduced parts"):
            dpl.clip_grad_norm_(with_gradient(unreduced), 1)


@pytest.mark.parametrize("kind", [torch.optim.SGD, dpl.Lamb])
@on_ranks("4-shm")
def test_a_mesh_of_data_and_tensor_parallelism(kind):
    class OnMesh(Sharded):
        def wrap(self, optimizer, model, **options):
            with pytest.raises(ValueError, match=r"averages this model over ranks ., .,.*group="):
                dpl.DistributedOptimizer(optimizer, model)
            return dpl.DistributedOptimizer(optimizer, model, group=group, **options)

        def take(self, whole, counts):
            dpl.set_weight(counts[dpl.rank(group)], group=group)
            return whole.split(counts)[dpl.rank(group)]

    def shard(model):
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        for layer in (model[0], model[2], model):
            fully_shard(layer, mesh=mesh["data"])
        return model

    def script(run):
        model, optimizer = prepared(run, lambda: mlp(6, 8, 4, 3), kind, max_grad_norm=0.05)
        return train(run, model, optimizer, rows=[7, 2]), optimizer.grad_norm

    with process_group():
        mesh = mesh_of(2, 2, names=("data", "tensor"))
        group = [dpl.new_group(ranks) for ranks in mesh.mesh.T.tolist()][dpl.rank() % 2]
        assert_shards_train_as_one(script, OnMesh(shard), ranks=2)


def test_no_tensor_without_plain_memory_reaches_a_kernel():
    wrapped = with_gradient(TwoTensor(torch.ones(3), torch.ones(3)))
    freed = with_gradient(torch.ones(3))
    freed.grad.untyped_storage().resize_(0)
    for call in (
        lambda: dpl.clip_grad_norm_(wrapped, 1.0),
        lambda: dpl.clip_grad_norm_(freed, 1.0),
        lambda: dpl.Lamb([wrapped]).step(),
        lambda: kernels.checksums([torch.ones(3, device="meta")]),
    ):
        with pytest.raises(TypeError, match="dpl needs plain memory"):
            call()
