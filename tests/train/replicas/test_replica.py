"""Every parameter of the model trains as one, wherever it is listed and however it is replaced."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import dpl
from support.loops import load, pairs
from support.oracle import Together, assert_trains_as_one, mean_loss, mlp, prepared, train
from support.ranks import on_ranks
from support.told import warned_once

everywhere = on_ranks("3-shm", "2-mpi", slow=["3-sim"])
sharded_or_not = pytest.mark.parametrize("shard", [False, True])


def clipped_steps(run, model, *optimizers, steps=3):
    """Clipping shows whether the gradients were whole when backward returned."""
    for _ in range(steps):
        model.zero_grad()
        mean_loss(model, run.batch()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        for optimizer in optimizers:
            optimizer.step()
    return model


def momentum(parameters):
    return SGD(parameters, lr=0.3, momentum=0.8)


@everywhere
@sharded_or_not
def test_parameters_in_an_unwrapped_optimizer_or_in_none(shard):
    def script(run):
        model = run.build(mlp)
        wrapped = run.wrap(momentum(model[0].parameters()), model)
        clipped_steps(run, model, Adam(model[2].parameters()), wrapped)
        with run.no_sync(wrapped):
            mean_loss(model, run.batch([3, 0, 1])).backward()
        wrapped.step()
        return model, model[2].weight.grad, model[4].weight.grad

    assert_trains_as_one(script, shard=shard)


@everywhere
def test_each_gradient_is_sent_once_whichever_optimizer_has_it():
    run = Together({})
    model = run.build(lambda: mlp(6, 256, 256, 32))  # sizes that need no padding in a bucket
    optimizers = [run.wrap(momentum(model[i].parameters()), model) for i in (0, 2)]
    loss, before = mean_loss(model, run.batch([2, 2, 2])), dpl.stats()["bytes_sent"]
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    assert dpl.stats()["bytes_sent"] - before == sum(p.nbytes for p in model.parameters())


@on_ranks("3-shm", "2-mpi")
@pytest.mark.parametrize("dropped", [False, True])
def test_a_later_unwrapped_optimizer(dropped):
    def script(run):
        model, optimizer = prepared(run)
        train(run, model, optimizer)
        if dropped:
            del optimizer
        later, samples = momentum(model.parameters()), run.whole(20, 6)
        for x in samples.split(7) if run.alone else dpl.DataLoader(samples, 7):
            later.zero_grad()
            mean_loss(model, x).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            later.step()
        return model

    assert_trains_as_one(script)


@everywhere
def test_master_weights_outside_the_model():
    def script(run):
        model = run.build(mlp)
        masters = [nn.Parameter(p.detach().clone()) for p in model.parameters()]
        optimizer = run.wrap(momentum(masters), model)
        for _ in range(3):
            model.zero_grad()
            mean_loss(model, run.batch()).backward()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad = parameter.grad.clone()
            nn.utils.clip_grad_norm_(masters, 0.05)
            optimizer.step()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                parameter.data.copy_(master)
        return model

    assert_trains_as_one(script)


def replace(model, optimizer):
    model[2].weight = nn.Parameter(model[2].weight.detach() * 0.5)
    optimizer.param_groups[0]["params"][2] = model[2].weight


def replace_all(model, optimizer):
    model.load_state_dict({k: v * 0.5 for k, v in model.state_dict().items()}, assign=True)
    optimizer.param_groups[0]["params"] = list(model[:3].parameters())
    optimizer.param_groups[1]["params"] = list(model[4].parameters())
    optimizer.zero_grad()


def swap_all(model, optimizer):
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach() * 0.5))
    optimizer.zero_grad()


def remove(model, optimizer):
    del optimizer.param_groups[0]["params"][1:3]


def move(model, optimizer):
    optimizer.param_groups[1]["params"].append(optimizer.param_groups[0]["params"].pop(0))


def delete_group(model, optimizer):
    del optimizer.param_groups[0]


def reverse_groups(model, optimizer):
    optimizer.param_groups.reverse()


def reverse_on_one_rank(model, optimizer):
    if dpl.rank() == 1:
        optimizer.param_groups[0]["params"].reverse()


CHANGES = [replace, replace_all, swap_all, remove, move, delete_group, reverse_groups]


@everywhere
@sharded_or_not
@pytest.mark.parametrize("change", [each.__name__ for each in (*CHANGES, reverse_on_one_rank)])
def test_changing_the_lists_between_steps(change, shard):
    def script(run):
        model = run.build(mlp)
        groups = [{"params": model[:3].parameters()}, {"params": model[4].parameters(), "lr": 0.1}]
        optimizer = run.wrap(momentum(groups), model, max_grad_norm=0.03)
        clipped_steps(run, model, optimizer)
        model.zero_grad()
        globals()[change](model, optimizer)
        return clipped_steps(run, model, optimizer), optimizer.grad_norm

    assert_trains_as_one(script, shard=shard)


@everywhere
def test_a_parameter_replaced_in_the_middle_of_accumulation():
    def script(run):
        model, optimizer = prepared(run, kind=SGD)
        train(run, model, optimizer, 2)
        optimizer.zero_grad()
        for counts in [4, 1, 0], [1, 3, 2]:
            with run.no_sync(optimizer):
                mean_loss(model, run.batch(counts)).backward()
            replace(model, optimizer)
        with run.no_sync(optimizer):
            mean_loss(model, run.batch([0, 1, 5])).backward()
        mean_loss(model, run.batch()).backward()
        optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm")
@sharded_or_not
def test_an_order_that_differs_between_ranks_survives_a_checkpoint(shard, tmp_path):
    def script(run):
        model = run.build(mlp)
        named = list(model.named_parameters())
        shift = 0 if run.alone else dpl.rank()
        optimizer = run.wrap(Adam(named[shift:] + named[:shift], lr=0.05), model)
        train(run, model, optimizer)
        if not run.alone:
            dpl.save(tmp_path / "run.pt", optimizer=optimizer)
            dpl.load(tmp_path / "run.pt", optimizer=optimizer)
        assert optimizer.param_groups[0]["param_names"] == [name for name, _ in named]
        return train(run, model, optimizer)

    assert_trains_as_one(script, shard=shard)


@on_ranks("3-shm")
def test_ranks_that_optimize_different_parameters_are_told():
    model = mlp(6, 6, 6)
    with pytest.raises(dpl.MismatchError, match=r"(?s)hold different.*0.bias.*rank 1: 2.bias"):
        dpl.DistributedOptimizer(SGD(model[2 * (dpl.rank() == 1)].parameters()), model)


@on_ranks("3-shm")
@pytest.mark.parametrize("broadcast", [False, True])
def test_a_new_layer_that_the_ranks_made_differently(broadcast):
    def script(run):
        model, optimizer = prepared(run, kind=SGD)
        model[4] = run.build(lambda: nn.Linear(7, 3).double())
        optimizer.param_groups[0]["params"][4:] = model[4].parameters()
        for parameter in model[4].parameters() if broadcast and not run.alone else ():
            dpl.broadcast(parameter.data)
        return train(run, model, optimizer)

    if broadcast:
        assert_trains_as_one(script)
    else:
        with warned_once("new parameter 4.weight differed.*dpl.broadcast"):
            script(Together({}))


@on_ranks("3-shm")
@sharded_or_not
def test_a_parameter_listed_twice_counts_once_in_the_norm(shard):
    run = Together({})
    model = run.build(mlp)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = SGD([*model.parameters(), model[0].weight], lr=0.1, fused=False)
    run.wrap(optimizer, model, max_grad_norm=0.01, shard=shard)
    before = model[0].weight.detach().clone()
    mean_loss(model, run.batch()).backward()
    gradients = [p.grad.clone() for p in model.parameters()]
    norm = nn.utils.get_total_norm(gradients)
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close(model[0].weight, before - 0.2 * gradients[0] * 0.01 / (norm + 1e-6))


class Quantized(torch.Tensor):
    """Holds no memory of its own, as the weights of quantization libraries do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, levels):
        return torch.Tensor._make_wrapper_subclass(cls, levels.shape, dtype=torch.float64)

    def __init__(self, levels):
        self.levels = levels

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].levels)
        return function(*(a.levels / 64.0 if isinstance(a, cls) else a for a in args))


class Frozen(nn.Module):
    def __init__(self, kind):
        super().__init__()
        weight = torch.rand(6, 6) + 0.1
        packed = (
            Quantized((weight * 64).to(torch.int8)) if kind == "subclass" else weight.to_sparse()
        )
        self.weight = nn.Parameter(packed, requires_grad=False)

    def forward(self, x):
        return x @ (self.weight.to_dense() if self.weight.is_sparse else self.weight * 1).double()


@on_ranks("3-shm")
@sharded_or_not
@pytest.mark.parametrize("kind", ["subclass", "sparse"])
def test_frozen_weights_without_plain_memory_are_copied_too(kind, shard):
    def script(run):
        torch.manual_seed(0 if run.alone else dpl.rank())
        model = nn.Sequential(Frozen(kind), mlp())
        train(run, model, run.wrap(Adam(model.parameters(), lr=0.05), model))
        return model[1]

    assert_trains_as_one(script, shard=shard)


@on_ranks("3-shm")
def test_such_a_weight_cannot_be_trained():
    model = Frozen("subclass").requires_grad_()
    with pytest.raises(TypeError, match=r"cannot train weight.*Quantized.*Freeze it"):
        dpl.DistributedOptimizer(SGD(model.parameters()), model)


@everywhere
@pytest.mark.parametrize("hooks_first", [False, True])
def test_an_optimizer_for_each_parameter_that_steps_during_backward(hooks_first):
    def script(run):
        model = run.build(mlp)
        optimizers = {p: Adam([p], lr=0.05) for p in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        def wrap():
            for optimizer in optimizers.values():
                run.wrap(optimizer, model)

        def hook():
            for parameter in optimizers:
                parameter.register_post_accumulate_grad_hook(update)

        for call in (hook, wrap) if hooks_first else (wrap, hook):
            call()
        for _ in range(5):
            mean_loss(model, run.batch()).backward()
        optimizers.clear()
        return model

    assert_trains_as_one(script)


@everywhere
@pytest.mark.parametrize("zeroing", ["optimizer", "model, on a loader"])
def test_a_new_head_on_a_frozen_backbone_is_reduced_in_its_first_pass(zeroing):
    def script(run):
        model = run.build(mlp).requires_grad_(False)
        optimizer = run.wrap(SGD(model[-1].requires_grad_().parameters(), lr=0.1), model)
        loader = None if zeroing == "optimizer" else load(run, pairs(run, 7), 7)
        for _ in range(3):
            for x in [run.batch()] if loader is None else (x.to(run.device) for x, _ in loader):
                (optimizer if loader is None else model).zero_grad()
                mean_loss(model, x).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
            model[-1] = copy.deepcopy(model[-1])
            optimizer.param_groups[0]["params"] = list(model[-1].parameters())
        return model

    assert_trains_as_one(script)
