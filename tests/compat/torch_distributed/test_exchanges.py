"""Each rank seeds all ranks' inputs, and works out the answer alone."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

import dpl
from support.process_groups import all_gather_single, on_dpl_backend, reduce_scatter_single

SETUPS = ("2-shm", "3-shm", "3-mpi", "2+1")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def values(rank, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 6, shape, generator=generator).to(dtype)


def everyones(*shape, **options):
    return [values(rank, *shape, **options) for rank in range(dpl.size())]


def call(collective, *arguments, **options):
    """Even ranks block and odd ones do not, which must match all the same."""
    work = collective(*arguments, async_op=dpl.rank() % 2 == 1, **options)
    assert work is None or work.wait()


def strided(tensor):
    """The same values, in memory with gaps."""
    return torch.stack([tensor, tensor], -1)[..., 0]


@on_dpl_backend(*SETUPS)
def test_all_reduce():
    folds = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    for op, fold in folds.items():
        for shape in [(), (0,), (3, 4), (40_000,)]:
            given = everyones(*shape, dtype=torch.int64)
            own = given[dpl.rank()].clone() if dpl.rank() else strided(given[0])
            call(dist.all_reduce, own, op)
            assert_close(own, functools.reduce(fold, given))
    for dtype in (torch.bfloat16, torch.float64, torch.complex64):
        own = values(dpl.rank(), 5, dtype=dtype)
        call(dist.all_reduce, own, ReduceOp.AVG)
        assert_close(own, sum(everyones(5, dtype=dtype)) / dpl.size())


def check_each_reduction(given, op, expected):
    """`given` has a row for each rank."""
    rank, root = dpl.rank(), dpl.size() - 1
    call(dist.all_reduce, own := given.clone(), op)
    assert_close(own, expected)
    call(dist.reduce, own := strided(given), root, op)
    assert_close(own, expected if rank == root else given)
    call(reduce_scatter_single, part := torch.zeros_like(given[0]), (own := given.clone()), op)
    assert_close((part, own), (expected[rank], given))


@on_dpl_backend(*SETUPS)
def test_the_average_of_integers_is_rounded_toward_zero():
    size = dpl.size()
    given = [each - 3 for each in everyones(size, 20, dtype=torch.int64)]
    expected = (sum(given) / size).trunc().long()
    for each in (*given, expected):
        each[0, 0] = 2**60 + 1  # which no float holds
    check_each_reduction(given[dpl.rank()], ReduceOp.AVG, expected)
    with pytest.raises(dpl.MismatchError):
        dist.all_reduce(expected, ReduceOp.AVG if dpl.rank() else ReduceOp.SUM)


@on_dpl_backend(*SETUPS)
def test_premul_sum_takes_each_ranks_own_factor():
    given = everyones(dpl.size(), 4)
    expected = sum((rank + 0.5) * each for rank, each in enumerate(given))
    for factor in (dpl.rank() + 0.5, torch.tensor([dpl.rank() + 0.5])):
        check_each_reduction(given[dpl.rank()], dist._make_nccl_premul_sum(factor), expected)


@on_dpl_backend(*SETUPS)
def test_coalesced_and_sparse_all_reduce():
    parts = [values(dpl.rank(), 2, 3), values(dpl.rank(), 4)]
    dist.all_reduce_coalesced(parts)
    assert_close(parts, [sum(everyones(2, 3)), sum(everyones(4))])

    dense = [(each > 3) * each * rank for rank, each in enumerate(everyones(6, 2))]
    sparse = dense[dpl.rank()].to_sparse(1)
    call(dist.all_reduce, sparse)
    assert_close(sparse.to_dense(), sum(dense))


@on_dpl_backend(*SETUPS)
def test_rooted_collectives():
    rank, root, given = dpl.rank(), dpl.size() - 1, everyones(2, 3)
    for layout in (torch.clone, strided):
        own = layout(given[rank])
        call(dist.broadcast, own, root)
        assert_close(own, given[root])

        own = layout(given[rank])
        call(dist.reduce, own, root)
        assert_close(own, sum(given) if rank == root else given[rank])

        parts = [layout(torch.zeros(2, 3)) for _ in given] if rank == root else None
        call(dist.gather, layout(given[rank]), parts, root)
        assert_close(parts, given if rank == root else None)

        own = layout(torch.zeros(2, 3))
        call(dist.scatter, own, parts, root)
        assert_close(own, given[rank])


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="new in torch 2.14")
@on_dpl_backend(*SETUPS)
def test_gather_into_one_tensor():
    rank, size, given = dpl.rank(), dpl.size(), everyones(2, 3)
    for root, whole in (0, torch.zeros(2 * size, 3)), (size - 1, strided(torch.zeros(size, 2, 3))):
        call(dist.gather_single, strided(given[rank]), whole if rank == root else None, root)
        assert_close(whole.reshape(size, 2, 3), torch.stack(given) * (rank == root))
    with pytest.raises(ValueError, match=rf"a part for each of {size} ranks.*have \[5\]"):
        dist.gather_single(given[rank], torch.zeros(5), dst=rank)


@on_dpl_backend("2-shm")
def test_functional_collectives():
    """These reach the group through C++, which knows its methods by other names than Python."""
    from torch.distributed import _functional_collectives as functional

    rank, world, given = dpl.rank(), dist.group.WORLD, everyones(2, 3)
    own, total, whole = given[rank], sum(given), torch.cat(given)
    for [result], expected in (
        ([functional.all_reduce(own, "sum", world)], total),
        ([functional.broadcast(own, 1, world)], given[1]),
        ([functional.all_gather_tensor(own, 0, world)], whole),
        ([functional.reduce_scatter_tensor(own, "sum", 0, world)], total[rank, None]),
        ([functional.all_to_all_single(own, None, None, world)], torch.stack(given)[:, rank]),
        (functional.all_reduce_coalesced([own], "sum", world), total),
        (functional.all_gather_into_tensor_coalesced([own], world), whole),
        (functional.reduce_scatter_tensor_coalesced([own], "sum", [0], world), total[rank, None]),
    ):
        assert result.tolist() == expected.tolist()


@on_dpl_backend(*SETUPS)
def test_all_gather():
    rank, size, given = dpl.rank(), dpl.size(), everyones(2, 3)
    uneven = [values(each, each, 2) for each in range(size)]
    parts = [strided(torch.zeros_like(each)) for each in uneven]
    call(dist.all_gather, parts, uneven[rank])
    assert_close(parts, uneven)

    for whole in (torch.zeros(2 * size, 3), strided(torch.zeros(size, 2, 3))):
        call(all_gather_single, whole, given[rank].clone().requires_grad_())
        assert_close(whole.reshape(size, 2, 3), torch.stack(given))
        assert not whole.requires_grad

    whole = torch.zeros(size, 2, 3)
    whole[rank] = given[rank]
    call(all_gather_single, whole, whole[rank])
    assert_close(whole, torch.stack(given))

    lists = [[torch.zeros(2, 3), torch.zeros(4)] for _ in given]
    dist.all_gather_coalesced(lists, [given[rank], values(rank, 4)])
    assert_close(lists, [[given[each], values(each, 4)] for each in range(size)])


@on_dpl_backend(*SETUPS)
def test_reduce_scatter():
    rank, given = dpl.rank(), everyones(dpl.size(), 5)
    out = strided(torch.zeros(5))
    call(dist.reduce_scatter, out, list(given[rank]), ReduceOp.MAX)
    assert_close(out, torch.stack(given).amax(0)[rank])

    whole = given[rank].clone()
    call(reduce_scatter_single, whole[rank], whole.view(-1))
    assert_close(whole[rank], sum(given)[rank])


@on_dpl_backend(*SETUPS)
def test_all_to_all():
    rank, ranks = dpl.rank(), range(dpl.size())

    def message(sender, receiver):
        return values(10 * sender + receiver, sender + 2 * receiver, 2)

    sent, expected = [message(rank, r) for r in ranks], [message(r, rank) for r in ranks]
    received = [torch.zeros_like(each) for each in expected]
    call(dist.all_to_all, received, sent)
    assert_close(received, expected)

    whole = torch.zeros_like(torch.cat(expected))
    rows = list(map(len, expected)), list(map(len, sent))
    call(dist.all_to_all_single, whole, torch.cat(sent), *rows)
    assert_close(whole, torch.cat(expected))

    given = everyones(dpl.size(), 3)
    own = given[rank].clone()
    call(dist.all_to_all_single, own, own)
    assert_close(own, torch.stack(given)[:, rank])


@on_dpl_backend("3-shm")
def test_only_the_number_of_elements_must_agree():
    own = torch.ones([(), (1,), (1, 1)][dpl.rank()])
    dist.all_reduce(own)
    dist.broadcast(own, 1)
    assert own.item() == 3


@on_dpl_backend("2-shm")
def test_inference_tensors_are_written():
    with torch.inference_mode():
        parts, own = [torch.zeros(1), torch.zeros(1)], torch.ones(2, 2)
        dist.all_gather(parts, torch.tensor([dpl.rank() + 1.0]), async_op=True).get_future().wait()
        dist.all_reduce(own, async_op=True).get_future().wait()
    assert (torch.cat(parts).tolist(), own.sum()) == ([1, 2], 8)


@on_dpl_backend("3-shm", "3-mpi")
def test_a_mismatch_names_both_sides_and_leaves_the_group_usable():
    rank = dpl.rank()
    with pytest.raises(
        dpl.MismatchError, match=r"(?s)ranks 0, 1: .*\(2,\).*rank 2: .*\(3,\).*\.py:"
    ):
        call(dist.all_reduce, torch.ones(2 + rank // 2))
    with pytest.raises(
        dpl.MismatchError, match="rank 2 sends 2 elements to rank 0, which expects 1"
    ):
        parts = None if rank else [torch.ones(1) for _ in range(3)]
        call(dist.gather, torch.ones(1 + rank // 2), parts)
    dist.all_reduce(total := torch.ones(()))
    assert total == 3


@on_dpl_backend("2-shm")
def test_bad_arguments_are_refused_before_anything_is_sent():
    one, before = torch.ones(1), dpl.stats()["collectives"]
    with pytest.raises(ValueError, match=r"a part for each of 2 ranks.*have \[3\]"):
        all_gather_single(torch.ones(3), one)
    with pytest.raises(ValueError, match=r"one is torch\.int64 on cpu and another torch\.float32"):
        all_gather_single(torch.ones(2).long(), one)
    with pytest.raises(ValueError, match="cannot split 3 rows"):
        dist.all_to_all_single(torch.ones(3), torch.ones(3))
    with pytest.raises(ValueError, match="no rank 5"):
        dist.broadcast(one, 5)
    with pytest.raises(TypeError, match="BOR needs integers"):
        dist.all_reduce(one, ReduceOp.BOR)
    with pytest.raises(TypeError, match="PREMUL_SUM needs a floating type"):
        dist.all_reduce(one.long(), dist._make_nccl_premul_sum(2.0))
    with pytest.raises(ValueError, match="PREMUL_SUM needs a factor"):
        dist.group.WORLD.allreduce(one, ReduceOp.RedOpType.PREMUL_SUM)
    with pytest.raises(TypeError, match=r"the mean of torch\.bool"):
        dist.all_reduce(one.bool(), ReduceOp.AVG)
    assert dpl.stats()["collectives"] == before
