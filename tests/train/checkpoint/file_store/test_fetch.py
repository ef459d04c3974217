"""Loading sends and holds only what a rank keeps, and saving sends to rank 0 alone."""

import contextlib
import gc
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import dpl
from dpl.comm import heap
from dpl.train.transfer import buffers
from support.ranks import on_ranks
from support.sharded import mesh_of, process_group

MODES = ["plain", "shard", "lamb", "fully_shard", "pipeline", "frozen"]


def built(mode, width):
    """Returns the objects, after a step. One matrix on each of three stages is all their weight."""
    layers = [lambda: nn.Linear(width, width)] * 3
    x = torch.ones(3, width)
    if mode == "pipeline":
        model = dpl.Pipeline(layers, nn.MSELoss(), microbatches=1)
    else:
        model = nn.Sequential(*(make() for make in layers))
    for layer in model if mode in ("fully_shard", "frozen") else ():
        if mode == "frozen":
            layer.weight.requires_grad_(False)
        else:
            fully_shard(layer, mesh=mesh_of(dpl.size()))
    kind = dpl.Lamb if mode == "lamb" else torch.optim.Adam
    optimizer = kind(model.parameters())
    dpl.DistributedOptimizer(optimizer, model, shard=mode in ("shard", "lamb"))
    model.train_step(x, x) if mode == "pipeline" else model(x).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def peak_of(work):
    """Returns the most bytes by which the resident memory grew."""

    def status(field):
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) << 10

    gc.collect()
    heap.give_back()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    work()
    return status("VmHWM:") - before


def group_for(mode):
    return process_group() if mode == "fully_shard" else contextlib.nullcontext()


@pytest.mark.slow
@on_ranks("3-shm")
@pytest.mark.parametrize("mode", MODES)
def test_loading_needs_no_copy_of_even_one_matrix(mode, tmp_path):
    path = tmp_path / "run.pt"
    with group_for(mode), mock.patch.object(buffers, "BUFFER_BYTES", 1 << 19):
        for width in 8, 1536:  # the first pays for lazy imports
            dpl.save(path, **(parts := built(mode, width)))
            grown = peak_of(partial(dpl.load, path, **parts))
    if dpl.rank() == 0:
        path.unlink()
    print(mode, dpl.rank(), grown >> 20)
    assert grown < 0.6 * 4 * width**2, grown


def sent_during(work):
    before = dpl.stats()["bytes_sent"]
    work()
    return dpl.allgather_object(dpl.stats()["bytes_sent"] - before)


@on_ranks("3-shm")
@pytest.mark.parametrize(("mode", "matrices"), [("shard", 4), ("fully_shard", 6), ("pipeline", 6)])
def test_only_the_others_parts_travel(mode, matrices, tmp_path):
    """A broadcast counts once. Of nine matrices in all, that many are on ranks 1 and 2 alone."""
    path, matrix = tmp_path / "run.pt", 4 * 600**2
    with group_for(mode):
        parts = built(mode, 600)
        saving = sent_during(lambda: dpl.save(path, **parts))
        loading = sent_during(lambda: dpl.load(path, **parts))
    replicated = 3 * (mode == "shard")
    assert [each / matrix for each in saving] == pytest.approx([0, *[matrices / 2] * 2], abs=0.1)
    assert [each / matrix for each in loading] == pytest.approx(
        [matrices + replicated, 0, 0], abs=0.1
    )
