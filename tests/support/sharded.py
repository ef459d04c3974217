"""Puts the oracle's models under torch's `fully_shard`."""

import contextlib
import os
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import dpl
from support.oracle import Alone, Together, prepared, train

SGD = partial(torch.optim.SGD, momentum=0.9)  # which, unlike Adam, shows a gradient's scale


@contextlib.contextmanager
def process_group(backend="dpl"):
    """Gloo's ranks meet through a file, so they must be on one host."""
    place = {"rank": dpl.rank(), "world_size": dpl.size()}
    with tempfile.TemporaryDirectory() as own:
        store = dist.HashStore()
        if backend == "gloo":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = dist.FileStore(os.path.join(dpl.broadcast_object(own), "store"))
        dist.init_process_group(backend, store=store, **place)
        try:
            yield
            dpl.barrier()
        finally:
            dist.destroy_process_group()
            del store


def mesh_of(*shape, names=None):
    names = names or ("replicate", "shard")[-len(shape) :]
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def shard_layers(model, mesh=None, **options):
    """All layers but the last, which is the root's own."""
    mesh = mesh or mesh_of(dpl.size())
    for layer in [each for each in model.children() if list(each.parameters())][:-1]:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


class Sharded(Together):
    def __init__(self, shard=shard_layers):
        super().__init__({})
        self._shard = shard

    def _seed_offset(self):
        return 0  # FSDP takes each shard from that rank's own model

    def build(self, make):
        return self._shard(super().build(make))


def whole(results):
    found = []
    for result in results if isinstance(results, list | tuple) else [results]:
        found += result.state_dict().values() if isinstance(result, nn.Module) else [result]
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().double() for t in found]


def assert_shards_train_as_one(script, run=None, tolerance=1e-9, ranks=None):
    expected = whole(script(Alone(ranks or dpl.size())))
    actual = whole(script(run or Sharded()))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    for theirs in dpl.allgather_object(actual):
        torch.testing.assert_close(theirs, actual, rtol=0, atol=0)


def clipped(run):
    model, optimizer = prepared(run, kind=SGD, max_grad_norm=0.05)
    return train(run, model, optimizer), optimizer.grad_norm


def lamb(run):
    return train(run, *prepared(run, kind=dpl.Lamb))
