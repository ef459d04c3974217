import copy
import inspect
import os
import pickle
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import dpl
from support.process_groups import on_dpl_backend
from support.ranks import on_ranks, wait_for


class Net(nn.Module):
    """Wide enough for several buckets."""

    def __init__(self, sparse=False):
        super().__init__()
        self.words = nn.Embedding(10, 8, sparse=sparse)
        self.layers = nn.Sequential(nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 200), nn.Tanh())
        self.head = nn.Linear(200, 1)
        self.double()

    def forward(self, words):
        return self.head(self.layers(self.words(words))).square().mean()


def train(model, optimizer, share, steps=3):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(share(torch.randint(10, [12], generator=generator))).backward()
        optimizer.step()


def own_share(batch):
    return batch.chunk(dpl.size())[dpl.rank()]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def alone(model, make_optimizer=sgd):
    model = copy.deepcopy(model)
    train(model, make_optimizer(model), lambda batch: batch)
    return model.state_dict()


@pytest.mark.parametrize(
    "options",
    [{}, {"static_graph": True}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}],
    ids=["plain", "static", "unused"],
)
@on_dpl_backend("2-shm", "3-mpi", "2+1")
def test_ddp_trains_as_one_process(options):
    model = Net(sparse=not options)
    if "find_unused_parameters" in options:
        model.spare = nn.Linear(2, 2).double()
    expected = alone(model)
    model.head.bias.data += dpl.rank()
    train(DistributedDataParallel(model, bucket_cap_mb=0.01, **options), sgd(model), own_share)
    assert_close(model.state_dict(), expected)


@on_dpl_backend("2-shm")
def test_ddp_accumulates_under_no_sync():
    model, words = Net(), torch.arange(8)
    expected = torch.autograd.grad(model(words) + model(words + 1), list(model.parameters()))
    ddp = DistributedDataParallel(model)
    with ddp.no_sync():
        ddp(own_share(words)).backward()
    ddp(own_share(words + 1)).backward()
    assert_close([parameter.grad for parameter in model.parameters()], list(expected))


@on_dpl_backend("2-shm", "2-mpi")
def test_ddp_with_hooks_that_chain_futures():
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    model = Net()
    expected = alone(model)
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(None, default_hooks.allreduce_hook)
    train(ddp, sgd(model), own_share)
    assert_close(model.state_dict(), expected)

    ddp = DistributedDataParallel(model := Net())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(ddp, sgd(model), own_share, steps=4)
    assert state.compression_stats()[0] > 1
    assert_close(*dpl.allgather_object(model.state_dict()), rtol=0, atol=0)


@on_dpl_backend("2-shm", "2-mpi")
def test_ddp_joins_loops_of_different_lengths():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1).eval())
    before = model[0].weight.item()
    ddp, optimizer = DistributedDataParallel(model), sgd(model[0])
    with ddp.join():
        for _ in range(1 + 2 * dpl.rank()):
            optimizer.zero_grad()
            ddp(torch.ones(1, 1)).sum().backward()
            optimizer.step()
    assert model[0].weight.item() == pytest.approx(before - 0.1 * (1 + 0.5 + 0.5), abs=1e-5)


@on_dpl_backend("2-shm", "2-mpi")
def test_a_rank_that_skips_backward_is_an_error_and_no_hang():
    ddp = DistributedDataParallel(Net())
    loss = ddp(torch.arange(3))
    with pytest.raises(dpl.MismatchError, match=r"(?s)rank 0: all_reduce.*rank 1: barrier"):
        dist.barrier() if dpl.rank() else loss.backward()


@on_dpl_backend("3-shm")
def test_zero_redundancy_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Net()
    expected = alone(model, lambda model: torch.optim.Adam(model.parameters()))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    train(DistributedDataParallel(model), optimizer, own_share)
    assert_close(model.state_dict(), expected)
    optimizer.consolidate_state_dict(to=0)
    assert dpl.rank() or len(optimizer.state_dict()["state"]) == len(expected)


@on_dpl_backend("2-shm")
def test_device_mesh_and_fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = Net()
    expected = alone(model)
    fully_shard(model, mesh=init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b"))["b"])
    train(model, sgd(model), own_share)
    assert_close({name: p.full_tensor() for name, p in model.state_dict().items()}, expected)


@on_dpl_backend("2-shm")
def test_fsdp_with_a_divide_factor():
    from torch.distributed.fsdp import fully_shard

    model, words = Net(), torch.arange(8)
    expected = torch.autograd.grad(model(words) * 2 / 5, list(model.parameters()))
    fully_shard(model).set_gradient_divide_factor(5.0)
    model(own_share(words)).backward()
    assert_close([parameter.grad.full_tensor() for parameter in model.parameters()], list(expected))


@on_dpl_backend("2-shm")
@pytest.mark.slow
def test_a_compiled_ddp_model_trains_as_one_process():
    model = Net()
    model.register_buffer("broadcast_in_each_pass", torch.ones(2))
    expected = alone(model)
    compiled = torch.compile(DistributedDataParallel(model), backend="aot_eager")
    try:
        train(compiled, sgd(model), own_share)
    finally:
        torch.compiler.reset()
    assert_close(model.state_dict(), expected)


@on_dpl_backend("2-shm")
@pytest.mark.slow
def test_torchmetrics():
    from torchmetrics import MeanSquaredError, SpearmanCorrCoef, functional

    guesses, truth = torch.randn(2, 11)
    for metric, whole in (
        (MeanSquaredError(), functional.mean_squared_error),
        (SpearmanCorrCoef(), functional.spearman_corrcoef),
    ):
        metric.update(own_share(guesses), own_share(truth))
        assert_close(metric.compute(), whole(guesses, truth))


@on_dpl_backend("3-shm", "3-mpi", "2+1")
def test_subgroups_count_their_own_ranks():
    rank = dist.get_rank()
    for members in ([0, 2], [1, 2], [1], [0, 1, 2], [0, 2]):
        group = dist.new_group(members)
        if rank in members:
            assert (dist.get_rank(group), dist.get_backend(group)) == (members.index(rank), "dpl")
            dist.all_reduce(total := torch.tensor(rank), group=group)
            dist.broadcast(last := torch.tensor(rank), members[-1], group=group)
            assert (total, last) == (sum(members), members[-1])
    if rank:
        group = dist.new_group([1, 2], use_local_synchronization=True)
        dist.all_gather_object(names := [None, None], f"r{rank}", group=group)
        assert names == ["r1", "r2"]


@on_dpl_backend("3-shm")
def test_groups_split_and_merge(tmp_path):
    def members_of(group):
        group.allgather(parts := [*torch.zeros(group.size(), 1)], torch.ones(1) * dpl.rank()).wait()
        assert parts[group.rank()] == dpl.rank()
        return [int(part) for part in parts]

    assert dist.group.WORLD.split_group([(dpl.rank() + 1) % 3]) is None
    members = [1] if dpl.rank() == 1 else [2, 0]
    part = dist.group.WORLD.split_group(members, group_name="part")
    assert (members_of(part), part.group_name) == (members, "part")
    whole = part.merge_remote_group(dist.FileStore(str(tmp_path / "store")), 3)
    assert sorted(members_of(whole)) == [0, 1, 2]


@on_dpl_backend("2-shm")
def test_groups_of_the_same_ranks_match_in_any_order():
    groups, totals = [dist.new_group(), dist.new_group()], [torch.ones(1), torch.full([1], 10.0)]
    order = [1, 0] if dpl.rank() else [0, 1]
    for work in [dist.all_reduce(totals[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    assert totals == [2, 20]


@on_dpl_backend("3-shm", "2+1")
def test_messages_match_by_peer_and_tag():
    rank, after, before = dpl.rank(), (dpl.rank() + 1) % 3, (dpl.rank() - 1) % 3
    sends = [dist.isend(torch.tensor(10 * rank + tag), after, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        got = torch.tensor(0)
        assert dist.recv(got, before, tag=tag) == before
        assert got == 10 * before + tag
    ring = [dist.P2POp(dist.irecv, got, after), dist.P2POp(dist.isend, torch.tensor(rank), before)]
    for work in [*sends, *dist.batch_isend_irecv(ring)]:
        work.wait()
    assert got == after


@on_dpl_backend("2-shm")
def test_objects():
    rank = dpl.rank()
    dist.broadcast_object_list(shared := [f"from {rank}"], src=1)
    dist.gather_object("x" * rank, gathered := None if rank else [None, None])
    dist.scatter_object_list(own := [None], gathered)
    if rank:
        dist.recv_object_list(letter := [None], src=0)
        assert letter == [["", "x"]]
    else:
        dist.send_object_list([gathered], dst=1)
    assert (shared, own) == (["from 1"], ["x" * rank])


# Those of torch's own methods that need no backend, with arguments to try them on.
INHERITED = {
    "rank": (),
    "size": (),
    "name": (),
    "boxed": (),
    "_id": (),
    "_set_group_name": ("renamed",),
    "_set_group_desc": ("described",),
    "_enable_collectives_timing": (),
    "_add_ephemeral_timeout": (timedelta(seconds=1),),
}
# torch builds its own groups with these, and never calls them on a group that a backend has made.
FOR_CONSTRUCTION = {"_register_backend", "_set_default_backend", "_backend_id", "unbox"}


@on_dpl_backend("2-shm")
def test_no_method_of_a_process_group_is_unhandled():
    """Torch's own version of any other would complain of a missing backend."""
    group = dist.new_group()
    members = {n: m for n, m in vars(dist.ProcessGroup).items() if not re.match("__|_pybind", n)}
    left = {name for name in members if name not in vars(type(group))} - FOR_CONSTRUCTION
    methods = {name for name in left if inspect.isroutine(members[name])}
    assert len(members) > 40 and methods - set(INHERITED) == set()
    for name in left - methods:
        getattr(group, name)
    name = group.group_name
    for each in methods:
        getattr(group, each)(*INHERITED[each])
    assert (group.name(), group.group_name, group.group_desc) == ("dpl", "renamed", "described")
    group._set_group_name(name)


@on_dpl_backend("2-shm")
def test_what_gloo_lacks_too_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="no coalescing on a device"):
        dist.group.WORLD._start_coalescing(torch.device("cpu"))
    with pytest.raises(NotImplementedError, match=r"no ReduceOp\.MAX for sparse"):
        dist.all_reduce(torch.ones(2).to_sparse(), dist.ReduceOp.MAX)


@pytest.mark.parametrize("of_the_group", [True, False])
@on_dpl_backend("2-shm")
def test_a_timeout_ends_a_wait(tmp_path, of_the_group):
    group, limit = dist.group.WORLD, timedelta(seconds=0.05)
    if dpl.rank():
        return wait_for(tmp_path / "raised")
    try:
        with pytest.raises(dpl.StallError, match=r"test_group\.py.*its timeout of 0\.05 s"):
            if of_the_group:
                group.set_timeout(limit)
                dist.all_reduce(torch.ones(1))
            else:
                group.barrier(timeout=limit).wait()
    finally:
        (tmp_path / "raised").touch()


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "new_window"), reason="new in torch 2.14")
@on_dpl_backend("2-shm")
def test_windows_and_reconfiguring_are_declined():
    c10d = dist.distributed_c10d
    assert not c10d._supports_window() and not c10d._supports_reconfigure()
    with pytest.raises(NotImplementedError, match="no one-sided windows"):
        c10d._new_window(torch.ones(1))
    with pytest.raises(NotImplementedError, match="no reconfigure"):
        c10d._get_reconfigure_handle()


@pytest.mark.parametrize("backend", ["dpl", "cpu:dpl", "cpu:gloo,cuda:dpl"])
@pytest.mark.skipif(torch.__version__ < "2.11", reason="it records nothing for Gloo by default")
@on_ranks("2-shm")
def test_a_gloo_group_beside_dpls_keeps_its_flight_recorder(tmp_path, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(tmp_path / "store"))
    dist.init_process_group(backend, store=store, rank=dpl.rank(), world_size=2)
    try:
        for group in (dist.new_group(), dist.new_group(backend="gloo", group_desc=tmp_path.name)):
            dist.all_reduce(total := torch.ones(3), group=group)
            assert total.tolist() == [2, 2, 2]
        trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
    finally:
        dist.destroy_process_group()
    recorded = [each for each in trace["entries"] if each["process_group"][1] == tmp_path.name]
    assert [each["profiling_name"] for each in recorded] == ["gloo:all_reduce"]


@on_ranks("2-shm")
def test_destroying_a_group_finishes_what_was_not_waited_for():
    dist.init_process_group("dpl", store=dist.HashStore(), rank=dpl.rank(), world_size=2)
    letter = torch.tensor(7 * dpl.rank())
    dist.isend(letter, 0) if dpl.rank() else dist.irecv(letter, 1)
    dist.destroy_process_group()
    assert letter == 7


@on_ranks("2-shm")
def test_processes_that_mpi_did_not_start_are_refused_with_the_remedy():
    with pytest.raises(dpl.DplError, match=r"rank 0 of 4, but .* of 2\..*dpl-run -np 4"):
        dist.init_process_group("dpl", store=dist.HashStore(), rank=0, world_size=4)
    dist.distributed_c10d._world.group_count = 0
