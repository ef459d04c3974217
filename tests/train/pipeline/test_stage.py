"""What crosses between stages, and what a stage may do with it."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpl
from support.oracle import case
from support.pipelines import WIDTH, Twins, assert_close, mlp_batch
from support.ranks import on_ranks


class Stage(nn.Module):
    """Runs `body(layer, *inputs)`."""

    def __init__(self, body):
        super().__init__()
        self.layer, self.body = nn.Linear(WIDTH, WIDTH, dtype=torch.float64), body

    def forward(self, *inputs):
        return self.body(self.layer, *inputs)


def twins_of(*bodies, **options):
    return Twins([Stage(body) for body in bodies], F.mse_loss, **options)


def bytes_sent_by_each_stage(twins, x, y):
    before = dpl.stats()["bytes_sent"]
    twins.backward(x, y)
    loss = 8 if twins.pipe.stage == 2 else 0
    sent = dpl.stats()["bytes_sent"] - before - loss
    twins.assert_equal_gradients()
    return dpl.allgather_object(sent)


@on_ranks("3-shm", "3-mpi")
def test_each_tensor_and_its_gradient_cross_once():
    def stages(second):
        return twins_of(
            lambda layer, x: (h := layer(x), second(h)),
            lambda layer, a, b: (layer(a) * a + b.sin(), b, second(a)),  # uses both, hands both on
            lambda layer, c, b, a: layer(c) + a * b + b,
        )

    x, y = mlp_batch(10)
    once = bytes_sent_by_each_stage(stages(lambda h: h), x, y)
    assert once == [x.nbytes, (1 + 2) * x.nbytes, 2 * x.nbytes]
    apart = bytes_sent_by_each_stage(stages(lambda h: h.clone()), x, y)
    assert apart == [2 * x.nbytes, (2 + 3) * x.nbytes, 3 * x.nbytes]


@on_ranks("3-shm")
def test_no_gradient_goes_back_for_what_is_unused_or_needs_none():
    twins = twins_of(
        lambda layer, x: (layer(x), layer(-x), x),
        lambda layer, used, unused, constant: layer(used + constant),
        lambda layer, h: layer(h),
    )
    x, y = mlp_batch(10)
    assert bytes_sent_by_each_stage(twins, x, y) == [3 * x.nbytes, 2 * x.nbytes, x.nbytes]


HABITS = {
    "odd tensors": (
        lambda layer, x: (layer(x).t(), layer(x)[:, ::2], x[:, :0], layer.bias.sum(), None),
        lambda layer, turned, gaps, empty, scalar, none: (
            layer(turned.t()) * scalar + torch.cat([gaps, empty, gaps], 1)
        ),
    ),
    "expanded and complex": (
        lambda layer, x: (layer.bias.expand_as(x), torch.complex(layer(x), x).conj()),
        lambda layer, bias, z: layer(z.imag * z.real) + bias.sum(1, keepdim=True),
    ),
    "a parameter as output": (
        lambda layer, x: (x, layer.weight),
        lambda layer, x, weight: layer(x @ weight),
    ),
    "shapes that follow the data": (
        lambda layer, x: (layer(x)[x[:, 0] > 0], x),
        lambda layer, some, x: layer(x).index_put((x[:, 0] > 0,), some),
    ),
    "in place, in every stage": (
        lambda layer, x: layer(x.clamp_(min=0)),
        lambda layer, h: layer(h.mul_(2)),
    ),
    "no gradient for the first stage": (
        lambda layer, x: layer(x),
        lambda layer, h: layer(h.detach()),
    ),
    "reentrant checkpointing": (
        lambda layer, x: x + layer.bias,
        lambda layer, h: checkpoint(lambda a: layer(a) * h, h.sin(), use_reentrant=True),
    ),
    "a gradient that autograd keeps": (
        lambda layer, x: layer(x),
        lambda layer, h: h + layer.bias.view(1, -1),
    ),
}


@on_ranks("2-shm", "2+2")
def test_habits_of_stages():
    for name, bodies in HABITS.items():
        twins = twins_of(*bodies, microbatches=4)
        with case(name):
            twins.train(mlp_batch(rows) for rows in (4, 9))


@on_ranks("2-shm")
def test_a_stage_with_one_argument_gets_the_tuple_and_inputs_get_gradients():
    class Pair(nn.Module):
        def forward(self, pair):
            return pair[0] * pair[1], pair[0]

    def loss_fn(outputs, targets):
        return F.mse_loss(outputs[0] + outputs[1], targets["wanted"])

    pipe = dpl.Pipeline([Pair(), nn.Sequential(Pair())], loss_fn, microbatches=2)
    a, b = (each.clone().requires_grad_() for each in mlp_batch(5))
    y = {"wanted": b.detach()}
    expected = loss_fn((a * b * a, a * b), y)
    assert_close(pipe.train_step([a, b], y), expected.detach())
    if pipe.stage == 0:
        assert_close((a.grad, b.grad), torch.autograd.grad(expected, (a, b)))
    assert_close(pipe((a, b)), ((a * b * a).detach(), (a * b).detach()))


@on_ranks("2-shm")
def test_autocast():
    stages = [nn.Linear(WIDTH, WIDTH) for _ in range(2)]
    twins = Twins(stages, F.mse_loss)
    x, y = (each.float() for each in mlp_batch(6))
    with torch.autocast("cpu"):
        expected = F.mse_loss(twins.whole(x), y)
        assert_close(twins.pipe.train_step(x, y), expected.detach(), 1e-2)
        assert twins.pipe(x).dtype == torch.bfloat16
    expected.backward()
    for ours, theirs in twins.pairs():
        assert_close(ours.grad, theirs.grad, 1e-2)


@on_ranks("3-shm")
@pytest.mark.parametrize("microbatches", [4, 16])
def test_live_activations_do_not_grow_with_the_microbatches(microbatches):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            live.add(self)
            counts.append(len(live))

    def body(layer, x):
        h = layer(x)
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            return h.sin()

    live, counts = weakref.WeakSet(), []
    pipe = dpl.Pipeline([Stage(body) for _ in range(3)], F.mse_loss, microbatches=microbatches)
    pipe.train_step(*mlp_batch(16))
    assert (len(counts), max(counts), len(live)) == (microbatches, 3 - pipe.stage, 0)
