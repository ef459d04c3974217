"""Microbatches and passes under no_sync() count by their weights, whatever their gradients are."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import dpl
from support import loops
from support.oracle import Together, assert_trains_as_one, case, mean_loss, mlp, prepared
from support.ranks import on_ranks


class Replayed(torch.autograd.Function):
    """Multiplies by a weight, whose gradient is always in one buffer, as under a CUDA graph."""

    @staticmethod
    def forward(ctx, x, weight, buffer):
        ctx.x, ctx.buffer = x, buffer
        return x * weight.view(-1)

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.buffer.copy_((gradient * ctx.x).sum(0).view(2, 3)).detach(), None


class Odd(nn.Module):
    """Each form of `loss` gives gradients that cannot simply be scaled where they lie."""

    def __init__(self):
        super().__init__()
        self.net, self.table = mlp(), nn.Embedding(5, 6, sparse=True, dtype=torch.float64)
        self.left, self.right = (nn.Parameter(torch.randn(2, 3).double()) for _ in range(2))
        self.buffers_by_device = {}
        self.phase = nn.Parameter(torch.randn(6, dtype=torch.complex128))

    def loss(self, x, form):
        if form == "two parameters get one tensor":
            x = self.times_both(x)
        elif form == "they do so inside a checkpoint":
            return checkpoint(self.of_both, x.detach().requires_grad_(), use_reentrant=True).mean()
        elif form == "a buffer that is used again":
            buffer = self.buffers_by_device.setdefault(x.device, x.new_empty(2, 3))
            x = Replayed.apply(x, self.left, buffer)
        elif form == "slices of one tensor":
            x = x * torch.cat([self.left, self.right]).view(2, 6).sum(0)
        elif form == "sparse":
            x = x + self.table((x[:, 0] > 0).long())
        elif form == "complex":
            x = (x * self.phase.conj()).real
        elif form == "inside and outside a checkpoint":
            x = x + checkpoint(self.net, x.detach().requires_grad_(), use_reentrant=True)[:, :1]
        return mean_loss(self.net, x)

    def times_both(self, x):
        return x * (self.left.view(6) + self.right.view(6))

    def of_both(self, x):
        return self.net(self.times_both(x)).square()


# With these, one process would be wrong too if it accumulated.
FOR_ONE_PASS = (
    "two parameters get one tensor",
    "they do so inside a checkpoint",
    "a buffer that is used again",
)
FORMS = (
    "slices of one tensor",
    "sparse",
    "complex",
    "inside and outside a checkpoint",
)


def in_microbatches(run, optimizer, backward, **options):
    """On two ranks, one has microbatches of equal sizes and one has not. Then comes filler."""
    samples = run.whole(15, 6).cpu()
    if run.alone:
        batches = [[batch] for batch in samples.split(7)]
    else:
        batches = dpl.MicrobatchLoader(samples, 7, **{"microbatch_size": 2} | options)
    for batch in batches:
        optimizer.zero_grad()
        for part in batch:
            backward(part.to(run.device))
        optimizer.step()


def under_no_sync(run, optimizer, backward):
    for _ in range(3):
        optimizer.zero_grad()
        for left, counts in enumerate([[4, 1, 2], [2, 2, 2], [1, 3, 5]], -2):
            x = run.batch(counts)
            with run.no_sync(optimizer) if left else contextlib.nullcontext():
                backward(x)
        optimizer.step()


LOOPS = {"microbatches": in_microbatches, "no_sync": under_no_sync}


@on_ranks("2-mpi", "2-gpu", slow=["1", "2-shm"])
@pytest.mark.parametrize("size", [4, 2], ids=["one microbatch", "two"])
def test_odd_gradients_of_microbatches(size):
    def script(run):
        model = run.build(Odd)
        parameters = list(model.parameters())
        # `left` and `right` are in different ones.
        first, second = (run.wrap(torch.optim.SGD(parameters[n::2], 0.05), model) for n in (0, 1))
        both = SimpleNamespace(
            zero_grad=model.zero_grad, step=lambda: [first.step(), second.step()]
        )
        in_microbatches(run, both, lambda x: model.loss(x, form).backward(), microbatch_size=size)
        return model

    loops.strict()
    for form in FOR_ONE_PASS + FORMS:
        with case(form):
            assert_trains_as_one(script)


@on_ranks("2-shm", "2-mpi", "2-gpu")
def test_odd_gradients_of_local_passes():
    def script(run):
        model, optimizer = prepared(run, Odd, torch.optim.SGD)
        under_no_sync(run, optimizer, lambda x: model.loss(x, form).backward())
        return model

    for form in FORMS:
        with case(form):
            assert_trains_as_one(script)


@on_ranks("1", "2-shm")
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_gradient_with_a_graph_keeps_its_weight_there():
    def script(run):
        model, _optimizer = prepared(run)
        samples = run.whole(10, 6)
        for batch in [[samples]] if run.alone else dpl.MicrobatchLoader(samples, 10, **sizes):
            for part in batch:
                mean_loss(model, part).backward(create_graph=True)
        parameters = list(model.parameters())
        along = sum(parameter.grad.sum() for parameter in parameters)
        return list(map(run.average, torch.autograd.grad(along, parameters)))

    sizes = {"microbatch_size": 3}
    assert_trains_as_one(script)


@on_ranks("1", "2-shm")
def test_a_call_that_begins_at_the_parameters():
    def script(run):
        model, optimizer = prepared(run, kind=torch.optim.SGD)
        parameters = list(model.parameters())

        def backward(x):
            gradients = torch.autograd.grad(mean_loss(model, x), parameters)
            torch.autograd.backward(parameters, gradients)

        in_microbatches(run, optimizer, backward)
        return model

    assert_trains_as_one(script)


@on_ranks("2-shm")
def test_a_hook_that_takes_the_gradient_away_gets_it_weighted():
    def script(run):
        model, _optimizer = prepared(run)
        totals = {parameter: torch.zeros_like(parameter) for parameter in model.parameters()}

        def take(parameter):
            totals[parameter] += parameter.grad
            parameter.grad = None

        for parameter in totals:
            parameter.register_post_accumulate_grad_hook(take)
        samples = run.whole(10, 6)
        for batch in [[samples]] if run.alone else dpl.MicrobatchLoader(samples, 10, **sizes):
            for part in batch:
                mean_loss(model, part).backward()
        return list(map(run.average, totals.values()))

    sizes = {"microbatch_size": 3}

    assert_trains_as_one(script)


@on_ranks("2-shm")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_sum_of_many_microbatches_does_not_overflow_float16(dtype):
    weight = nn.Parameter(torch.ones(1, dtype=dtype))
    weight.grad_dtype = torch.float16
    _optimizer = dpl.DistributedOptimizer(torch.optim.SGD([weight]), nn.ParameterList([weight]))
    for batch in dpl.MicrobatchLoader(torch.full([8], 2.0**15).half(), 8, microbatch_size=1):
        for part in batch:
            (weight * part).mean().backward()
    assert weight.grad.item() == 2.0**15


@on_ranks("2-shm", "2-gpu")
@pytest.mark.parametrize("unlabelled", [0, 1, 2])
def test_a_microbatch_with_a_count_of_zero_adds_nothing(unlabelled):
    def script(run):
        model, optimizer = prepared(run, kind=torch.optim.SGD)
        labels = run.whole(12, 3).cpu().argmax(1)
        labels[2 * unlabelled : 2 * unlabelled + 2] = -100
        samples = data.TensorDataset(run.whole(12, 6).cpu(), labels)
        loader = [[samples[:]]] if run.alone else dpl.MicrobatchLoader(samples, 12, **sizes)
        for batch in loops.epochs(loader, 3):
            optimizer.zero_grad()
            for x, y in batch:
                cross_entropy(model(x.to(run.device)), y.to(run.device)).backward()
            optimizer.step()
        return model

    sizes = {"microbatch_size": 2}
    loops.strict()
    assert_trains_as_one(script)


@on_ranks("2-shm", "2-mpi")
@pytest.mark.parametrize("loop", LOOPS)
def test_a_model_that_gets_no_gradient_keeps_its_own_bit_for_bit(loop):
    run = Together({})
    (trained, optimizer), (other, _others) = prepared(run), prepared(run, lambda: mlp(6, 6))
    mean_loss(other, run.batch()).backward()
    before = [parameter.grad.clone() for parameter in other.parameters()]
    inputs = list(trained.parameters())
    LOOPS[loop](run, optimizer, lambda x: mean_loss(trained, other(x)).backward(inputs=inputs))
    assert all(map(torch.equal, before, (parameter.grad for parameter in other.parameters())))


@on_ranks("2-shm", "2-mpi")
def test_a_layer_that_is_new_in_a_local_pass():
    def script(run):
        model, optimizer = prepared(run, kind=torch.optim.SGD)
        torch.manual_seed(0)
        model.append(nn.Linear(3, 3, dtype=torch.float64))
        x = run.batch([4, 1])
        with run.no_sync(optimizer):
            mean_loss(model, x).backward()
        mean_loss(model, run.batch([2, 3])).backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_trains_as_one(script)


@on_ranks("2-shm")
def test_a_weighted_pass_that_avoids_backward_is_refused():
    run = Together({})
    model, optimizer = prepared(run)
    loss = mean_loss(model, run.batch([4, 1]))
    with optimizer.no_sync(), pytest.raises(dpl.DplError, match=r"not come through backward\(\)"):
        torch.autograd.Variable._execution_engine.run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), True, True
        )


@on_ranks("2-mpi", "2-gpu")
@pytest.mark.parametrize("loop", LOOPS)
def test_no_parameter_of_a_wrapped_model_needs_a_hook(loop):
    """A hook costs a GPU's host a call of Python and a kernel, for each parameter in each pass."""
    run = Together({})
    model, optimizer = prepared(run)
    made, accumulated = [], []

    def backward(x):
        loss = mean_loss(model, x)
        node = torch.autograd.graph.get_gradient_edge(model[0].bias).node
        node.register_hook(lambda _, given: accumulated.append(given[0].clone()))
        with model[0].bias.register_hook(lambda gradient: made.append(gradient.clone())):
            loss.backward()

    LOOPS[loop](run, optimizer, backward)
    assert len(made) > 2 and torch.equal(made[0], accumulated[0])


@on_ranks("1", "2-shm")
def test_a_finished_loop_keeps_no_parameter_alive():
    def train():
        model, optimizer = prepared(run)
        in_microbatches(run, optimizer, lambda x: mean_loss(model, x).backward())
        return weakref.ref(model[0].weight)

    run = Together({})
    weight = train()
    gc.collect()
    assert weight() is None


@on_ranks("2-shm")
def test_a_collate_fn_may_drop_samples_of_microbatches():
    def collate(samples):
        return torch.stack([sample for sample in samples if sample is not None])

    def script(run):
        model, optimizer = prepared(run)
        samples = list(run.whole(12, 6))
        samples[1] = None
        loader = dpl.MicrobatchLoader(samples, 12, microbatch_size=2, collate_fn=collate)
        for batch in [[collate(samples)]] if run.alone else loader:
            for part in batch:
                mean_loss(model, part).backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("2-sim", "2-gpu")
def test_a_full_bucket_that_leaves_only_after_its_gradients_were_divided():
    """It waits behind one whose layer the last microbatch has skipped."""

    def script(run):
        model, optimizer = prepared(run, lambda: mlp(6, 9, 3, 3), torch.optim.SGD)
        labels = run.whole(48, 3).cpu().argmax(1)
        labels[::3] = -100
        samples = data.TensorDataset(run.whole(48, 6).cpu(), labels, torch.arange(48))
        loader = data.DataLoader(samples, 8, collate_fn=lambda each: [data.default_collate(each)])
        for number, batch in enumerate(loader if run.alone else in_parts(samples)):
            for x, y, place in batch:
                hidden, skips = model[:-1](x.to(run.device)), (place >= 40) & (place % 4 >= 2)
                if not skips.all():
                    hidden = torch.where(skips[:, None].to(run.device), hidden, model[-1](hidden))
                cross_entropy(hidden, y.to(run.device)).backward()
            if number != 4:
                optimizer.step()
                optimizer.zero_grad()
        return model

    def in_parts(samples):
        return dpl.MicrobatchLoader(samples, 8, microbatch_size=2)

    loops.strict()
    assert_trains_as_one(script)


@on_ranks("2-shm")
def test_a_pass_that_raises_outside_its_checkpoint_leaves_weighted_gradients():
    def fail(_):
        raise ZeroDivisionError

    run = Together({})
    model, optimizer = prepared(run)
    x = run.batch([3, 1]).requires_grad_()
    plain = torch.autograd.grad(model(x).mean(), model[0].bias)[0]
    hidden = x.clone()
    hidden.register_hook(fail)
    with optimizer.no_sync(), pytest.raises(ZeroDivisionError):
        checkpoint(model, hidden, use_reentrant=True).mean().backward()
    torch.testing.assert_close(model[0].bias.grad, plain * len(x) / 2)
