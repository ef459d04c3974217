import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dpl
from dpl.train.gradients import buckets
from support.oracle import mean_loss, mlp
from support.ranks import on_ranks


def by_the_paper(x, gradients, lr, betas, eps, weight_decay):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m = betas[0] * m + (1 - betas[0]) * g
        v = betas[1] * v + (1 - betas[1]) * g**2
        r = m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
        update = r + weight_decay * x
        norms = np.linalg.norm(x), np.linalg.norm(update)
        x = x - lr * (norms[0] / norms[1] if all(norms) else 1) * update
    return x


def train(optimizer, steps, seed=0):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        for parameter in parameters:
            generator = torch.Generator().manual_seed(seed + step)
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
        optimizer.step()
    return parameters


@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_follows_the_paper(weight_decay):
    torch.manual_seed(0)
    options = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-2, "weight_decay": weight_decay}
    starts = [
        100 * torch.randn(4, 3),
        torch.zeros(5),
        torch.randn(()),
        torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
    ]
    parameters = [start.double().requires_grad_() for start in starts]
    optimizer, seen = dpl.Lamb(parameters, **options), [[] for _ in starts]
    for step in range(6):
        optimizer.zero_grad()
        for index, parameter in enumerate(parameters):
            if step != index:  # each tensor counts its own steps
                parameter.grad = torch.randn(parameter.shape).double() * min(step, 1)
                seen[index].append(parameter.grad.numpy())
        assert optimizer.step(lambda: torch.is_grad_enabled()) is True
    for parameter, start, gradients in zip(parameters, starts, seen, strict=True):
        expected = by_the_paper(start.double().numpy(), gradients, **options)
        np.testing.assert_allclose(parameter.detach(), expected, rtol=1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_same_bits_for_any_thread_count_neighbours_and_place_in_memory(dtype):
    start, before, results = torch.randn(200_003).to(dtype), torch.get_num_threads(), []
    try:
        for threads in 1, 2, 3, 5:
            torch.set_num_threads(threads)
            fused = torch.cat([torch.ones(threads, dtype=dtype), start])
            parameters = [part.requires_grad_() for part in fused.split([threads, len(start)])]
            results.append(train(dpl.Lamb(parameters[threads == 1 :], lr=0.1), range(3))[-1])
    finally:
        torch.set_num_threads(before)
    assert not torch.equal(results[0], start)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.filterwarnings("error")
def test_resumes_bit_for_bit(dtype):
    first = dpl.Lamb([torch.randn(500).to(dtype).requires_grad_()], lr=0.1)
    second = dpl.Lamb(copy.deepcopy(train(first, range(3))))
    second.load_state_dict(first.state_dict())
    assert_close(train(first, range(3, 6)), train(second, range(3, 6)), rtol=0, atol=0)
    assert_close(first.state_dict()["state"], second.state_dict()["state"], rtol=0, atol=0)


def test_small_half_precision_gradients_do_not_underflow():
    results = []
    for dtype in torch.float16, torch.float32:
        parameter = torch.ones(2, dtype=dtype, requires_grad=True)
        parameter.grad = torch.tensor([1e-4, 1.0], dtype=dtype)
        dpl.Lamb([parameter], lr=0.1).step()
        results.append(parameter.half())
    assert_close(*results)


def test_bad_input():
    dense, sparse = (torch.ones(2, requires_grad=True) for _ in range(2))
    for options in {"lr": -1}, {"eps": float("nan")}, {"betas": (0.9, 1)}, {"weight_decay": -1}:
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            dpl.Lamb([{"params": [dense], **options}])
    dense.grad, sparse.grad = torch.ones(2), torch.ones(2).to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        dpl.Lamb([{"params": [dense]}, {"params": [sparse]}]).step()
    assert dense.tolist() == [1, 1]


@on_ranks("2-mpi")  # shared memory makes no buckets, and a sum of two has no order
def test_same_bits_for_any_bucket_size():
    results, counts = [], []
    for size in 100, 20_000, 1 << 24:
        torch.manual_seed(0)
        model = mlp(6, 90, 90, 90, 3, dtype=torch.float32)
        with (
            mock.patch.multiple(buckets, _LEAST_BYTES=size, _MOST_BYTES=size),
            mock.patch.object(
                buckets.Bucket, "deliver", autospec=True, side_effect=buckets.Bucket.deliver
            ) as deliver,
        ):
            optimizer = dpl.Lamb(model.parameters(), lr=0.1)
            dpl.DistributedOptimizer(optimizer, model, max_grad_norm=0.01)
            for x in dpl.DataLoader(torch.randn(21, 6), 7):
                optimizer.zero_grad()
                mean_loss(model, x).backward()
                optimizer.step()
        results.append(model.state_dict())
        counts.append(deliver.call_count)
    assert counts[0] > counts[1] > counts[2]
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
