import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import dpl
from support.oracle import assert_trains_as_one, mean_loss, mlp, prepared
from support.ranks import on_ranks

NORM_TYPES = (2, 1, 3, 0.5, math.inf, -math.inf)


def holding(*gradients):
    parameters = [torch.zeros(each.shape, dtype=each.dtype).requires_grad_() for each in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return parameters


def exact_norm(gradients, norm_type=2):
    sizes = [gradient.to_dense().to(torch.complex128).abs().flatten() for gradient in gradients]
    return torch.cat(sizes).norm(norm_type)


@pytest.mark.parametrize("norm_type", NORM_TYPES)
@pytest.mark.parametrize("max_norm", [1e-4, 1e12])
def test_matches_torch(norm_type, max_norm):
    torch.manual_seed(0)
    gradients = [torch.randn(shape, dtype=torch.float64) for shape in ((3, 4), (), (200, 300))]
    ours, theirs = holding(*gradients), holding(*map(torch.clone, gradients))
    norm = dpl.clip_grad_norm_(iter(ours), max_norm, norm_type)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type))
    assert_close([p.grad for p in ours], [p.grad for p in theirs], rtol=1e-9, atol=0)


@pytest.mark.parametrize("norm_type", [2, 3, math.inf])
def test_any_mix_of_dtypes_and_layouts(norm_type):
    torch.manual_seed(0)
    spaced = torch.randn(6, 8)
    gaps = spaced[:, 1::2].clone()
    gradients = [
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        spaced[:, ::2],
        torch.randn(9).bfloat16(),
        torch.randn(9).half(),
        torch.randn(9, dtype=torch.complex64),
        torch.randn(0),
        torch.sparse_coo_tensor([[1, 1, 3]], [2.0, 5.0, 1.0], (4,), check_invariants=True),
    ]
    exact = exact_norm(gradients, norm_type)
    expected = [gradient.to_dense() * (0.5 / exact.item()) for gradient in gradients]
    parameters = holding(*gradients)
    twice = [*parameters, parameters[0], torch.ones(1, requires_grad=True)]
    assert_close(dpl.clip_grad_norm_(twice, 0.5, norm_type), exact.float())
    assert_close([parameter.grad.to_dense() for parameter in parameters], expected)
    assert torch.equal(spaced[:, 1::2], gaps)


@pytest.mark.parametrize("norm_type", [2, 1, 3])
@pytest.mark.parametrize("length", [1000, 100_000])
def test_half_precision_overflows_neither_norm_nor_factor(norm_type, length):
    (parameter,) = holding(torch.full((length,), 60000, dtype=torch.float16))
    norm = dpl.clip_grad_norm_(parameter, 100.0, norm_type)
    assert norm.item() == pytest.approx(60000 * length ** (1 / norm_type), rel=1e-3)
    assert exact_norm([parameter.grad], norm_type).item() == pytest.approx(100, rel=2e-3)


def test_result_does_not_depend_on_the_thread_count():
    gradient, before, results = torch.randn(1_000_003).double(), torch.get_num_threads(), []
    try:
        for threads in 1, 2, 5:
            torch.set_num_threads(threads)
            (parameter,) = holding(gradient.clone())
            results.append((dpl.clip_grad_norm_(parameter, 1.0), parameter.grad))
    finally:
        torch.set_num_threads(before)
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_edges():
    assert dpl.clip_grad_norm_([], 1.0) == 0
    (parameter,) = holding(torch.tensor([math.inf, 1.0]))
    assert dpl.clip_grad_norm_(parameter, math.inf) == math.inf
    assert parameter.grad.tolist() == [math.inf, 1.0]
    for arguments in (-1.0,), (math.nan,), (1.0, math.nan):
        with pytest.raises(ValueError, match="must be"):
            dpl.clip_grad_norm_(parameter, *arguments)


@on_ranks("3-shm", "3-mpi")
def test_one_norm_over_a_group():
    everyone, pair = dpl.new_group(range(3)), dpl.new_group([0, 2])
    gradients = [[torch.randn(5), torch.randn(2, 2).half()], [], [torch.randn(7)]]
    for group in [everyone] if dpl.rank() == 1 else [everyone, pair]:
        for norm_type in NORM_TYPES:
            own = gradients[dpl.rank()]
            parameters = holding(*map(torch.clone, own))
            exact = exact_norm(gradients[0] + gradients[2], norm_type).item()
            norm = dpl.clip_grad_norm_(parameters, exact / 3, norm_type, group=group)
            assert dpl.allgather(norm, group=group).unique().item() == pytest.approx(exact)
            assert_close([p.grad for p in parameters], [g / 3 for g in own], rtol=2e-3, atol=0)


@on_ranks("3-shm", "3-mpi")
def test_a_non_finite_norm_reaches_every_rank():
    everyone = dpl.new_group(range(3))
    for norm_type in 2, math.inf:
        for fault, others in (math.nan, math.nan), (math.inf, 0.0):
            (parameter,) = holding(torch.tensor([fault if dpl.rank() == 1 else 1.0, 1.0]))
            norm = dpl.clip_grad_norm_(parameter, 1.0, norm_type, group=everyone)
            assert_close([norm.item(), parameter.grad[1].item()], [fault, others], equal_nan=True)


@pytest.mark.slow
def test_clipping_and_lamb_on_two_simulated_devices():
    program = Path(__file__).parents[1] / "support/simulated_devices.py"
    result = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=200)
    assert result.stdout == "checked\n", result.stderr


def test_autograd_notices_that_a_gradient_which_it_has_saved_was_clipped():
    (parameter,) = holding(torch.tensor([3.0, 4.0]))
    loss = (torch.ones(2, requires_grad=True) * parameter.grad).sum()
    dpl.clip_grad_norm_(parameter, 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks("2-sim", "2-gpu")
@pytest.mark.parametrize("shard", [False, True])
def test_ranks_round_the_norm_alike_wherever_their_gradients_lie(shard):
    def script(run):
        make = partial(mlp, 6, 32, 32, 3)  # some buckets have padding, and some have none
        model, optimizer = prepared(run, make, torch.optim.SGD, max_grad_norm=0.01)
        norms = []
        for step in range(6):
            optimizer.zero_grad()
            mean_loss(model, run.batch()).backward()
            if run.is_first and step % 2:  # so they are no longer views of a bucket
                for parameter in model.parameters():
                    parameter.grad = parameter.grad.clone()
            if step == 4:
                model[2].bias.grad = None
            optimizer.step()
            norms.append(optimizer.grad_norm)
        return model, *norms, *(parameter.grad for parameter in model.parameters())

    assert_trains_as_one(script, shard=shard)
