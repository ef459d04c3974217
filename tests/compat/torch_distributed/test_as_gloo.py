"""Makes the same calls on a Gloo group and on a dpl group, and compares what they give."""

import contextlib
import inspect
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.testing import assert_close

import dpl
from support.process_groups import all_gather_single, reduce_scatter_single
from support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SIZE = 3
MINUTE = timedelta(seconds=60)
ORDERED = ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX
OPS = {
    torch.int64: (*ORDERED, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR),
    torch.uint8: (ReduceOp.SUM, ReduceOp.BXOR),
    torch.bool: (*ORDERED, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR),
    torch.float32: (*ORDERED, ReduceOp.AVG),
    torch.bfloat16: ORDERED,
}


@contextlib.contextmanager
def both_groups(folder, **options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(folder / "store"), SIZE)
    dist.init_process_group("dpl", store=store, rank=dpl.rank(), world_size=SIZE)
    try:
        yield [dist.new_group(backend=name, timeout=MINUTE, **options) for name in ("gloo", "dpl")]
        dist.barrier()
    finally:
        dist.destroy_process_group()


def own(*shape, dtype=torch.float32):
    """Small whole numbers, which every order of reduction takes exactly."""
    generator = torch.Generator().manual_seed(dpl.rank() + 10 * sum(shape))
    return torch.randint(0, 5, shape, generator=generator).to(dtype)


def blanks(*shape):
    return [torch.zeros(shape) for _ in range(SIZE)]


def reductions(group):
    for dtype, ops in OPS.items():
        for op in ops:
            dist.all_reduce(total := own(8, dtype=dtype), op, group)
            yield total
            dist.reduce(total := own(8, dtype=dtype), op=op, group=group, group_dst=1)
            yield total if group.rank() == 1 else None
            dist.reduce_scatter(
                part := own(8, dtype=dtype), [*own(SIZE, 8, dtype=dtype)], op, group
            )
            yield part
            reduce_scatter_single(part, own(SIZE * 8, dtype=dtype), op, group)
            yield part
    dist.all_reduce(total := own(4, dtype=torch.complex64) * (1 + 2j), group=group)
    yield total
    dist.all_reduce(total := own(4, 2).to_sparse(1), group=group)
    yield total.to_dense()


def moves(group):
    rank = group.rank()
    for root in range(SIZE):
        dist.broadcast(value := own(2, 3), group=group, group_src=root)
        yield value
        dist.gather(
            own(2), parts := blanks(2) if rank == root else None, group=group, group_dst=root
        )
        yield parts
        parts = [*own(SIZE, 2)] if rank == root else None
        dist.scatter(value := torch.zeros(2), parts, group=group, group_src=root)
        yield value
    dist.all_gather(parts := blanks(2, 3), own(2, 3), group)
    yield parts
    all_gather_single(whole := torch.zeros(SIZE * 2, 3), own(2, 3), group)
    yield whole
    dist.all_to_all_single(whole, own(SIZE * 2, 3), group=group)
    yield whole
    sent, received = [rank + 2 * r for r in range(SIZE)], [r + 2 * rank for r in range(SIZE)]
    whole = torch.zeros(sum(received), 2)
    dist.all_to_all_single(whole, own(sum(sent), 2), received, sent, group)
    yield whole
    if torch.__version__ >= "2.13":  # Gloo in 2.10 has none
        dist.all_to_all(parts := blanks(2), [*own(SIZE, 2)], group)
        yield parts


def coalesced(group):
    dist.all_reduce_coalesced(totals := [own(2, 3), own(4)], ReduceOp.MAX, group)
    yield totals
    lists = [[torch.zeros(2, 3), torch.zeros(4)] for _ in range(SIZE)]
    dist.all_gather_coalesced(lists, [own(2, 3), own(4)], group)
    yield lists
    for call, rows in (all_gather_single, (SIZE, 1)), (reduce_scatter_single, (1, SIZE)):
        outputs = [torch.zeros(rows[0] * length) for length in (2, 5)]
        with dist._coalescing_manager(group, async_ops=True) as manager:
            for out, length in zip(outputs, (2, 5), strict=True):
                call(out, own(rows[1] * length), group=group)
        manager.wait()
        yield outputs
    with dist._coalescing_manager(group):
        for total in totals:
            dist.all_reduce(total, group=group)
    yield totals


def messages(group):
    after, before = (group.rank() + 1) % SIZE, (group.rank() - 1) % SIZE
    ring = [
        dist.P2POp(dist.irecv, got := torch.zeros(3), group=group, group_peer=before),
        dist.P2POp(dist.isend, own(3), group=group, group_peer=after),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    yield got
    sending = dist.isend(own(4), group=group, tag=7, group_dst=after)
    yield dist.recv(got := torch.zeros(4), group=group, tag=7), got
    sending.wait()
    receiving = dist.irecv(got := torch.zeros(5), group=group)
    dist.send(own(5), group=group, group_dst=before)
    receiving.wait()
    yield receiving._source_rank(), got
    yield dist.monitored_barrier(group, MINUTE, wait_all_ranks=True)


def objects(group):
    rank, value = group.rank(), {"rank": dpl.rank(), "values": own(1 + dpl.rank())}
    dist.all_gather_object(values := [None] * SIZE, value, group)
    yield values
    dist.gather_object(value, some := None if rank else [None] * SIZE, group=group, group_dst=0)
    yield some
    dist.broadcast_object_list(shared := [value], group=group, group_src=2)
    yield shared
    dist.scatter_object_list(part := [None], values, group=group, group_src=1)
    yield part
    if rank == 0:
        dist.send_object_list([value], group=group, group_dst=1)
    elif rank == 1:
        yield dist.recv_object_list(letter := [None], group=group, group_src=0), letter


def functionals(group):
    value = own(SIZE, 2)
    results = [
        functional.all_reduce(value, "avg", group),
        functional.broadcast(value, 1, group),
        functional.all_gather_tensor(value, 1, group),
        functional.reduce_scatter_tensor(value, "max", 0, group),
        functional.all_to_all_single(value, None, None, group),
        functional.permute_tensor(value.flatten(), [1, 2, 0], group),
        *functional.all_reduce_coalesced([value, own(2)], "sum", group),
        *functional.all_gather_into_tensor_coalesced([value, own(2)], group),
        *functional.reduce_scatter_tensor_coalesced([value, own(SIZE)], "sum", [0, 0], group),
    ]
    yield [result.tolist() for result in results]


def shorthands(group):
    group.allreduce(value := own(2), op=ReduceOp.MAX).wait()
    yield value
    group.broadcast(value := own(2), 2, timeout=MINUTE).wait()
    yield value
    group.reduce(value := own(2), 1, ReduceOp.MIN).wait()
    yield value if group.rank() == 1 else None
    group.allgather(parts := blanks(2), own(2)).wait()
    yield parts
    group.gather(parts := blanks(2) if group.rank() == 2 else [], own(2), root=2).wait()
    yield parts
    group.scatter(value := own(2), parts, 2).wait()
    yield value
    group.reduce_scatter(value := own(2), [*own(SIZE, 2)], ReduceOp.MAX).wait()
    yield value
    group.alltoall_base(value := own(SIZE), own(SIZE), [], [], timeout=MINUTE).wait()
    yield value
    yield group.barrier(timeout=MINUTE).wait()


def handles(group):
    group.set_timeout(MINUTE)
    before = group._get_sequence_number_for_group()
    work = dist.all_reduce(own(2), group=group, async_op=True)
    yield work.get_future().wait(), work.wait(), work.is_completed(), work.result()
    yield group._get_sequence_number_for_group() - before, group._has_hooks()
    yield group.rank(), group.size(), dist.get_process_group_ranks(group)


def assert_alike(calls, groups):
    expected, actual = (list(calls(group)) for group in groups)
    assert_close(actual, expected, msg=lambda text: f"{calls.__name__}: {text}")


CALLS = reductions, moves, coalesced, messages, objects, functionals, shorthands, handles


@on_ranks("3-shm", slow=["3-mpi", "3-gloo"])
def test_every_call_gives_what_gloo_gives(tmp_path):
    with both_groups(tmp_path) as groups:
        for calls in CALLS:
            assert_alike(calls, groups)


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="a newer argument"
)
@on_ranks("3-shm")
def test_so_it_does_in_a_group_with_its_own_order_of_ranks(tmp_path):
    with both_groups(tmp_path, ranks=[2, 0, 1], sort_ranks=False) as groups:
        assert groups[1].rank() == (dpl.rank() + 1) % SIZE
        for calls in CALLS:
            assert_alike(calls, groups)


@pytest.mark.slow
@on_ranks("3-shm")
def test_the_profiler_shows_the_calls_under_gloos_names(tmp_path):
    with both_groups(tmp_path) as groups, torch.profiler.profile() as profile:
        for calls in (moves, messages, shorthands):
            assert_alike(calls, groups)
    names = {event.name for event in profile.events()}
    gloos = {name.replace("gloo:", "dpl:") for name in names if name.startswith("gloo:")}
    assert {"dpl:all_reduce", "dpl:recvAnySource"} <= gloos <= names
