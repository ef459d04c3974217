"""One suite for every backend. Each rank makes all inputs, and works out the answer alone."""

import functools

import pytest
import torch

import dpl
from support.ranks import ON_GPUS, ONE_HOST, SIMULATED, TWO_HOSTS, on_ranks

every_backend = on_ranks("1", *ONE_HOST, "8-shm", *TWO_HOSTS, *ON_GPUS, "2-torchrun-sim")
some_backends = on_ranks("1", "3-shm", "3-mpi", "3-gloo", "2+1", *ON_GPUS)

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
# Around a vector, a tile, the one-phase limit and a stage.
LENGTHS = [0, 1, 63, 64, 65, 5461, 8193, 131_073]
FOLDS = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum, "prod": torch.mul}


def inputs(shape, dtype=torch.float32):
    """Small whole numbers, so that every order of folding gives the same answer."""
    generator = torch.Generator().manual_seed(1)
    values = torch.randint(-2, 3, (dpl.size(), *shape), generator=generator, dtype=torch.int8)
    return list(values.to(dtype).to(dpl.device()))


def own(tensors):
    return tensors[dpl.rank()].clone()


def assert_equal(actual, expected):
    assert (actual.device, actual.dtype) == (expected.device, expected.dtype)
    if not torch.equal(actual, expected):  # much quicker than the call that explains
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


@every_backend
def test_allreduce_every_dtype_op_and_length():
    # Only the CPU's own kernels and stages care about lengths.
    for length in LENGTHS if dpl.device().type == "cpu" else LENGTHS[::4]:
        whole_numbers = inputs([length], torch.int8)
        for dtype in FLOATS + INTEGERS:
            values = [(v.abs() if dtype == torch.uint8 else v).to(dtype) for v in whole_numbers]
            for op, fold in FOLDS.items():
                tensor = own(values)
                assert dpl.allreduce(tensor, op) is tensor
                assert_equal(tensor, functools.reduce(fold, values))


@every_backend
def test_mean_divides_the_exact_sum():
    for dtype in FLOATS:
        values = inputs([1000], dtype)
        expected = (sum(v.double() for v in values) / dpl.size()).to(dtype)
        assert_equal(dpl.allreduce(own(values), "mean"), expected)


@every_backend
def test_all_ranks_and_runs_get_the_same_bits():
    values = torch.randn(dpl.size(), 2_200_001).to(dpl.device())  # past MPI's window
    result = dpl.allreduce(own(values))
    torch.testing.assert_close(result.cpu(), values.cpu().sum(0))
    assert_equal(dpl.allreduce(own(values)), result)
    assert_equal(dpl.broadcast(result.clone(), dpl.size() - 1), result)


@on_ranks("3-shm", "8-shm")
def test_shared_memory_sums_in_rank_order():
    for length in (100, 300_000):
        values = torch.randn(dpl.size(), length)
        assert_equal(dpl.allreduce(own(values)), functools.reduce(torch.add, values))


@some_backends
def test_half_precision_is_summed_in_float32():
    big = torch.full((70_000,), 60_000.0, dtype=torch.float16, device=dpl.device())
    assert_equal(dpl.allreduce(big.clone(), "mean"), big)
    values = torch.tensor([256.0, 1, 1], dtype=torch.bfloat16, device=dpl.device())[: dpl.size()]
    assert_equal(dpl.allreduce(own(values)), values.float().sum().bfloat16())


@some_backends
def test_nan_on_one_rank_reaches_all():
    for op in FOLDS:
        for rank in range(dpl.size()):
            tensor = torch.tensor([torch.nan if rank == dpl.rank() else 1.0], device=dpl.device())
            assert dpl.allreduce(tensor, op).isnan().all()


@some_backends
def test_bool_complex_and_wide_unsigned():
    flags = [value > 0 for value in inputs([200])]
    assert_equal(dpl.allreduce(own(flags)), torch.stack(flags).any(0))
    assert_equal(dpl.allreduce(own(flags), "min"), torch.stack(flags).all(0))
    numbers = [torch.view_as_complex(value) for value in inputs([50, 2])]
    assert_equal(dpl.allreduce(own(numbers).conj()), sum(numbers).conj())
    for dtype in (torch.uint16, torch.uint32, torch.uint64):
        top = torch.iinfo(dtype).max
        tensor = torch.tensor([top if dpl.rank() == 0 else 1], dtype=dtype, device=dpl.device())
        assert dpl.allreduce(tensor, "max").item() == top


@some_backends
def test_views_scalars_and_parameters():
    values = inputs([6, 8])
    base = own(values)
    dpl.allreduce(base[:, ::2])
    assert_equal(base[:, ::2], sum(values)[:, ::2])
    assert_equal(base[:, 1::2], own(values)[:, 1::2])
    # The same values in different memory orders.
    turned = own(values).t().contiguous().t() if dpl.rank() else own(values)
    assert_equal(dpl.allreduce(turned), sum(values))
    assert_equal(dpl.allreduce(own(inputs([]))), sum(inputs([])))
    for tensor in (own(values), own(values).t()):
        parameter = torch.nn.Parameter(tensor)
        assert dpl.broadcast(parameter).requires_grad
        assert parameter.sum() == values[0].sum()
    with torch.inference_mode():
        assert_equal(dpl.allreduce(own(values).t()), sum(values).t())


@on_ranks("2-shm", *ON_GPUS)
def test_autograd_notices_a_change_in_place():
    saved = torch.ones(3, device=dpl.device())
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    dpl.allreduce(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_backend
def test_broadcast_from_each_root():
    for root in range(dpl.size()):
        for shape, dtype in ([], torch.int16), ([0], torch.bool), ([700, 301], torch.float64):
            values = inputs(shape, dtype)
            assert_equal(dpl.broadcast(own(values), root), values[root])


@every_backend
def test_allgather_of_different_lengths():
    for scale in (0, 1, 300_000):
        rows = [v[: scale * (r % 3)] for r, v in enumerate(inputs([2 * scale, 3], torch.int32))]
        assert_equal(dpl.allgather(own(rows)), torch.cat(rows))
    assert_equal(dpl.allgather(own(inputs([]))), torch.stack(inputs([])))
    turned = [value.t() for value in inputs([3, 4])]
    assert_equal(dpl.allgather(turned[dpl.rank()]), torch.cat(turned))


@every_backend
def test_reduce_scatter_keeps_its_input():
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for rows in (0, 1, 7, 50_001):
            values = inputs([rows, 3], dtype)
            for op, fold in FOLDS.items():
                tensor = own(values)
                expected = functools.reduce(fold, values).tensor_split(dpl.size())[dpl.rank()]
                assert_equal(dpl.reduce_scatter(tensor, op), expected)
                assert_equal(tensor, own(values))


@every_backend
def test_alltoall():
    size, rank = dpl.size(), dpl.rank()
    values = inputs([2 * size + 1, 2])
    assert_equal(dpl.alltoall(own(values)), torch.cat([v.tensor_split(size)[rank] for v in values]))
    splits = [[1000 * ((r + 2 * to) % 3) for to in range(size)] for r in range(size)]
    values = [v[: sum(counts)] for v, counts in zip(inputs([2000 * size]), splits, strict=True)]
    expected = torch.cat([v.split(counts)[rank] for v, counts in zip(values, splits, strict=True)])
    assert_equal(dpl.alltoall(own(values), torch.tensor(splits[rank])), expected)


@on_ranks(*ONE_HOST, "8-shm", "2+1", *ON_GPUS)
def test_send_and_recv_round_a_ring():
    size, rank = dpl.size(), dpl.rank()
    for shape in ([], [0], [400, 500]):
        values = inputs(shape)
        received = torch.empty(shape[::-1], device=dpl.device()).t()
        if rank:
            dpl.recv(received, rank - 1)
        dpl.send(own(values), (rank + 1) % size)
        if not rank:
            assert dpl.recv(received, size - 1) is received
        assert_equal(received, values[rank - 1])


@some_backends
def test_objects():
    last = dpl.size() - 1
    assert dpl.broadcast_object((lambda: "from the root") if dpl.rank() == last else None, last)()
    assert dpl.broadcast_object(None) is None
    gathered = dpl.allgather_object({"text": "é" * 100_000 * dpl.rank()})
    assert gathered == [{"text": "é" * 100_000 * rank} for rank in range(dpl.size())]
    with pytest.raises(dpl.MismatchError, match="rank 0 cannot pickle"):
        dpl.broadcast_object(x for x in "generators")


@on_ranks("3-shm", "3-mpi", "2+1", "2+2", *SIMULATED, "3-gpu")
def test_overlapping_groups():
    values = inputs([70_000])
    for members in ([2, 0], [1, 2], [1]):
        group = dpl.new_group(members)
        assert dpl.size(group) == len(members)
        if dpl.rank() not in members:
            with pytest.raises(ValueError, match="is not in"):
                dpl.barrier(group=group)
            continue
        assert dpl.rank(group) == sorted(members).index(dpl.rank())
        assert_equal(dpl.allreduce(own(values), group=group), sum(values[r] for r in members))
        assert_equal(dpl.broadcast(own(values), members[0], group=group), values[members[0]])
        assert dpl.allgather_object(dpl.rank(), group=group) == sorted(members)


@on_ranks("2-shm")
def test_bad_arguments_are_refused_before_anything_is_sent():
    ones = torch.ones(4, device=dpl.device())
    refusals = [
        (TypeError, "not a list", lambda: dpl.allreduce([1.0])),
        (TypeError, "sparse", lambda: dpl.allreduce(ones.to_sparse())),
        (TypeError, "meta", lambda: dpl.allgather(ones.to("meta"))),
        (TypeError, "floating type", lambda: dpl.allreduce(ones.long(), "mean")),
        (TypeError, "max of torch.complex64", lambda: dpl.allreduce(ones.cfloat(), "max")),
        (TypeError, "float8", lambda: dpl.allreduce(ones.to(torch.float8_e5m2))),
        (TypeError, "new_group", lambda: dpl.barrier(group=[0, 1])),
        (ValueError, "unknown op 'avg'", lambda: dpl.allreduce(ones, "avg")),
        (ValueError, "expanded", lambda: dpl.allreduce(ones[:1].expand(4))),
        (ValueError, "root must be one of ranks 0, 1", lambda: dpl.broadcast(ones, 2)),
        (ValueError, "another rank", lambda: dpl.send(ones, dpl.rank())),
        (ValueError, "add up to 4", lambda: dpl.alltoall(ones, [1, 1])),
        (ValueError, "distinct ranks", lambda: dpl.new_group([0, 0])),
    ]
    for kind, words, call in refusals:
        with pytest.raises(kind, match=words):
            call()
    assert dpl.stats()["collectives"] == 0
    assert dpl.allreduce(ones).sum() == 8
