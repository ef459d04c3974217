"""What NCCL is asked to do, and the life of its communicators."""

import os
from unittest import mock

import pytest
import torch

import dpl
from dpl.comm.backends.base import Reduction, ranges_of
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.gpu import fusion_buffer
from dpl.comm.world import scheduler_of
from support.double import libnccl, ordering
from support.oracle import Together, mean_loss, mlp, prepared, small_thresholds, train
from support.ranks import ON_GPUS, on_ranks

on_the_double = on_ranks("3-sim")


def inside_an_operation(function):
    return scheduler_of(None).run(Operation(Header("test", "test"), lambda comm, _: function(comm)))


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=dpl.device())


def take_log():
    entries, libnccl.log[:] = libnccl.log[:], []
    return entries


@on_the_double
def test_every_type_of_nccl_is_reduced_in_its_own_memory():
    for code, dtype in enumerate(libnccl.TYPES):
        tensor = ones(5, dtype=dtype)
        inside_an_operation(lambda comm, t=tensor: comm.allreduce([t], Reduction(narrow=True)))
        call = take_log()[-1]
        assert (call.source, call.target, call.type) == (tensor.data_ptr(), call.source, code)
        assert tensor.tolist() == [3] * 5


@on_the_double
def test_each_collective_is_one_call_and_the_host_never_waits():
    tensor = dpl.allreduce(ones(6))
    take_log()
    ordering.host_waits.clear()
    for collective in (dpl.allreduce, dpl.broadcast, dpl.allgather, dpl.reduce_scatter):
        collective(tensor)
    assert [call[0] for call in take_log()] == [
        "AllReduce",
        "Broadcast",
        "AllGather",
        "ReduceScatter",
    ]
    dpl.alltoall(tensor)
    dpl.allreduce(tensor.half(), "mean")
    dpl.allreduce(tensor, "max")
    assert ordering.host_waits == []


@on_ranks(*ON_GPUS)
@mock.patch.multiple(fusion_buffer, PACKED_BYTES=64, LONGEST_BYTES=128)
def test_lists_of_tensors_across_windows():
    size, rank, lengths = dpl.size(), dpl.rank(), [3, 0, 2, 70, 1, 6, 16]
    values = torch.randint(-9, 9, (size, sum(lengths))).float()

    def outcome(function):
        tensors = [part.to(dpl.device(), copy=True) for part in values[rank].split(lengths)]
        inside_an_operation(lambda comm: function(comm, tensors))
        return torch.cat(tensors).cpu()

    assert outcome(lambda comm, tensors: comm.broadcast(tensors, 1)).equal(values[1])
    counts = [4, sum(lengths) - 4, *[0] * (size - 2)]
    owned = ranges_of([4 * count for count in counts])
    gathered = outcome(lambda comm, tensors: comm.allgather(tensors, owned))
    assert gathered.equal(torch.cat([values[0, :4], values[1, 4:]]))
    expected = (values * torch.arange(size)[:, None]).sum(0) / 7
    values[0] = torch.nan  # at weight 0
    how = Reduction(weight=rank, divisor=7)
    assert outcome(lambda comm, tensors: comm.allreduce(tensors, how)).equal(expected)


def trained_twice(**options):
    """The model, and what one further step asks of the host's backend and of NCCL."""
    run = Together({})
    with small_thresholds():
        model, optimizer = prepared(run, lambda: mlp(6, 25, 30, 3), **options)
        train(run, model, optimizer, 2)
        loss = mean_loss(model, run.batch(6))
        host = inside_an_operation(lambda comm: comm.host)
        take_log()
        with mock.patch.object(host, "agree", wraps=host.agree) as agree:
            loss.backward()
            optimizer.step()
    return model, agree.call_count, take_log()


@on_the_double
def test_a_step_takes_three_rounds_however_many_buckets_it_has():
    dpl.allreduce(ones(1), group=dpl.new_group(range(3)))  # a second communicator changes nothing
    _, rounds, calls = trained_twice()
    assert [call.name for call in calls] == ["AllReduce"] * 3
    assert rounds == 3


@on_the_double
def test_shards_are_gathered_by_all_gathers_and_mostly_in_place():
    model, _, calls = trained_twice(shard=True)
    gathers = [call for call in calls if call.name != "AllReduce"]
    assert {call.name for call in gathers} == {"AllGather"}
    addresses = {parameter.data_ptr() for parameter in model.parameters()}
    in_place = sum(3 * call.count for call in gathers if call.target in addresses)
    assert in_place >= 0.9 * sum(parameter.nbytes for parameter in model.parameters())


@on_the_double
def test_communicators_are_built_on_first_use_and_end_in_one_order():
    def use_all():
        for _ in range(2):
            for group in [None, *groups][:: -1 if generation else 1]:
                if group is None or dpl.rank() in group.ranks:
                    dpl.allreduce(ones(1), group=group)
            if dpl.rank() != 1:
                dpl.send(ones(1), 2) if dpl.rank() == 0 else dpl.recv(ones(1), 0)

    def count(name):
        return [call[0] for call in libnccl.log].count(name)

    take_log()
    groups = [dpl.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 1, 2])]
    assert dpl.allreduce(torch.ones(1)) == 3
    assert not libnccl.comms
    # The double's ranks wait for each other in destroying, so another order would never end.
    for generation, end in enumerate((dpl.reset, dpl.shutdown)):
        use_all()
        assert len(libnccl.comms) == 4
        assert count("CommInitRankConfig") == 4 * (generation + 1)
        end()
        assert not libnccl.comms
    assert count("CommAbort") == 0


@on_the_double
def test_deterministic_mode_avoids_nvlink_sharp():
    dpl.allreduce(ones(1))
    assert "NCCL_ALGO" not in os.environ
    dpl.reset()
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: True):
        dpl.allreduce(ones(1))
    assert os.environ["NCCL_ALGO"].startswith("^NVLS")


@on_ranks(*ON_GPUS)
def test_another_ranks_gpu_is_refused():
    other = torch.device(dpl.device().type, dpl.device().index + 1)
    with pytest.raises(ValueError, match=rf"tensor on {other}.*\.to\(dpl.device\(\)\)"):
        inside_an_operation(lambda comm: comm).backend_for(other)


@on_ranks(*ON_GPUS)
def test_a_tensor_on_the_cpu_on_one_rank_is_a_mismatch():
    with pytest.raises(dpl.MismatchError, match="device in allreduce"):
        dpl.allreduce(ones(1) if dpl.rank() else torch.ones(1))
    assert dpl.allreduce(ones(1)).item() == dpl.size()
