"""The ranks keep equal bits under a GPU's own kernels, whose order of addition the mocks lack.

Those kernels take another path where a tensor starts off a border of four elements. The layers here
have odd sizes, and the ranks unequal numbers of microbatches, so that their gradients may lie
differently in memory.
"""

import pytest
import torch
from torch import nn

import dpl
from support.oracle import mean_loss, mlp
from support.ranks import on_ranks

# The sum of two ranks is the same in either order. That of three is not.
on_gpus = on_ranks("2-gpu", "3-gpu")
STEPS = 12
LIMIT = 0.01  # so low that every step is clipped
# For the distance to the weights of one process, relative to how far those have moved.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.1}


def make_model():
    torch.manual_seed(1)
    return mlp(64, 512, 129, 10, dtype=torch.float32)


def adam(model, **options):
    # The usual eps is 0 in float16. With this one, a wrong norm also shows in the update.
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4, **options)


def batches():
    """With microbatches of two, rank 0 gets two of them and every other rank one."""
    return torch.randn(STEPS, 2 * dpl.size() + 1, 64, generator=torch.Generator().manual_seed(2))


def microbatches_of_each_step():
    whole = batches()
    return dpl.MicrobatchLoader(whole.flatten(0, 1), whole.shape[1], microbatch_size=2)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu().double()


def assert_same_bits(*tensors):
    own = [tensor.detach().cpu() for tensor in tensors]
    for theirs in dpl.allgather_object(own):
        torch.testing.assert_close(theirs, own, rtol=0, atol=0)


def assert_near_one_process(model, tolerance):
    """In the model's own type, where Adam's state underflows alike."""
    dtype = next(model.parameters()).dtype
    plain = make_model().to(dpl.device(), dtype)
    start, optimizer = flat(plain), adam(plain, fused=True)
    for batch in batches():
        optimizer.zero_grad()
        mean_loss(plain, batch.to(dpl.device(), dtype)).backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), LIMIT) > LIMIT
        optimizer.step()
    error = (flat(model) - flat(plain)).norm() / (flat(plain) - start).norm()
    assert error < tolerance, error


@on_gpus
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("clipping", ["torch", "dpl", "sharded"])
def test_fused_adam_after_clipping_over_uneven_microbatches(clipping, dtype):
    model = make_model().to(dpl.device(), dtype)
    options = {} if clipping == "torch" else {"max_grad_norm": LIMIT, "shard": clipping != "dpl"}
    optimizer = dpl.DistributedOptimizer(adam(model, fused=True), model, **options)
    for batch in microbatches_of_each_step():
        optimizer.zero_grad()
        for x in batch:
            mean_loss(model, x.to(dpl.device(), dtype)).backward()
        if clipping == "torch":
            assert_same_bits(nn.utils.clip_grad_norm_(model.parameters(), LIMIT, foreach=True))
        optimizer.step()
        assert_same_bits(*model.parameters())
    assert_near_one_process(model, TOLERANCES[dtype])


@on_gpus
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel", ["fused", "foreach"])
def test_autocast_with_a_scaled_loss(kernel, dtype):
    model = make_model().to(dpl.device())
    scaler = torch.amp.GradScaler(init_scale=256)
    optimizer = dpl.DistributedOptimizer(adam(model, **{kernel: True}), model)
    for batch in microbatches_of_each_step():
        optimizer.zero_grad()
        for x in batch:
            with torch.autocast("cuda", dtype):
                loss = mean_loss(model, x.to(dpl.device()))
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        scaler.step(optimizer)
        scaler.update()
        assert_same_bits(norm, *model.parameters())
    assert_near_one_process(model, TOLERANCES[dtype])
