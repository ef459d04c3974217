"""batch.backward() gives the weights and the loss of one process, whatever runs out of memory."""

import contextlib
import io
import pickle
import random
import resource
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from torch import nn
from torch.utils import data

import dpl
from dpl.comm import world
from dpl.train.contents.kept_samples import KeptSamples
from dpl.train.microbatches import retry
from support import loops
from support.oracle import Together, assert_trains_as_one, mlp, prepared
from support.ranks import on_ranks
from support.sharded import SGD, Sharded, process_group
from support.text import language_model, microbatches, pad, sentences, targets, token_loss

MIB = 1 << 20


def slow(*values):
    return [pytest.param(each, marks=pytest.mark.slow) for each in values]


def backward(run, batch, loss_fn, scaler=None):
    if not run.alone:
        return batch.backward(loss_fn, scaler=scaler)
    loss = loss_fn(*batch)
    (scaler.scale(loss) if scaler else loss).backward()
    return loss


def fit(run, model, optimizer, loader, loss=token_loss):
    losses = []
    for batch in loader:
        optimizer.zero_grad()
        losses.append(backward(run, batch, lambda part: loss(model, part)))
        optimizer.step()
    return model, *losses


class Faults:
    """Fails at random before any layer's forward pass, and after any parameter's gradient."""

    def __init__(self, model):
        self.count, self.left, self._random = 0, 0, random.Random(dpl.rank())
        for module in model.modules():
            module.register_forward_pre_hook(self._strike)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(self._strike)

    def _strike(self, *_):
        if self.left and self._random.random() < 0.04:
            self.count, self.left = self.count + 1, self.left - 1
            raise torch.OutOfMemoryError("a stand-in")


@on_ranks("3-shm", "2-gpu", slow=("2+1", "3-sim"))
@pytest.mark.parametrize("habit", ["accumulated", *slow("plain", "sharded and scaled")])
def test_failures_at_random_places_leave_the_weights_unharmed(habit):
    options = {"shard": True, "max_grad_norm": 0.1} if "sharded" in habit else {}

    def script(run):
        model, optimizer = prepared(run, language_model, SGD, **options)
        scaler = torch.amp.GradScaler(run.device.type, 64.0, enabled="scaled" in habit)
        faults, losses = Faults(model), []
        for epoch in range(8):  # each new loader has to find its limit again
            by_count = {"lengths": None} if epoch % 2 else {}
            loader = microbatches(run, sentences(26), 12, max_tokens=None, **by_count)
            for number, batch in enumerate(loader):
                faults.left = 0 if run.alone else 2  # a third failure of one sample is an error
                is_local = habit == "accumulated" and number == 0
                with run.no_sync(optimizer) if is_local else contextlib.nullcontext():
                    losses.append(backward(run, batch, lambda x: token_loss(model, x), scaler))
                if habit != "accumulated" or number == 2:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad(set_to_none=epoch % 3 > 0)
        assert run.alone or sum(dpl.allgather_object(faults.count)) >= 12 * dpl.size()
        return model, *losses

    assert_trains_as_one(script, 1e-8)


@contextlib.contextmanager
def memory_for(more):
    """Lets torch's own allocator give this rank only so many more bytes."""
    if dpl.device().type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more) / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.empty_cache()
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + more, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@on_ranks("3-shm", "2-gpu")
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_real_limit_is_found_kept_and_told_once(phase):
    sizes = []

    def hungry(model, part):
        def allocate(*_):
            torch.empty(len(part[0]), 256 * MIB, dtype=torch.uint8, device=dpl.device())

        sizes.append(len(part[0]))
        hidden = model[:2](part[0].to(dpl.device()))
        allocate() if phase == "forward" else hidden.register_hook(allocate)
        return nn.functional.mse_loss(model[2:](hidden), part[1].to(dpl.device()))

    def script(run):
        model, optimizer = loops.learner(run)
        samples, batch_size = loops.pairs(run, 18 * dpl.size()), 6 * dpl.size()
        if run.alone:
            loader = [[batch] for batch in data.DataLoader(samples, batch_size)]
            fit(run, model, optimizer, loader, loops.loss_of)
            return fit(run, model, optimizer, loader, loops.loss_of)
        loader = dpl.MicrobatchLoader(samples, batch_size)
        fit(run, model, optimizer, loader, loops.loss_of)  # threads and libraries take theirs
        with memory_for((720 if dpl.rank() == 1 else 2000) * MIB):
            return fit(run, model, optimizer, loader, hungry)

    with contextlib.redirect_stderr(said := io.StringIO()):
        assert_trains_as_one(script)
    assert sizes == ([6, 3, *[2] * 9] if dpl.rank() == 1 else [6] * 3)
    assert said.getvalue().count("microbatch_size=2") == (dpl.rank() == 1)


class Sentences(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return ({"tokens": each} for each in self.samples)


def take_and_pad(samples):
    return [pad([sample.pop("tokens") for sample in samples])]


@on_ranks("3-shm")
@pytest.mark.parametrize(
    "source", ["list", "stream", "own parts", *slow("workers", "stream in workers")]
)
def test_any_source_is_cut_again(source):
    """Both the collate_fn and the loss_fn take their arguments apart."""
    failures = []

    def loss(model, part):
        if (tokens := part.pop()).numel() > 40:
            failures.append(tokens.numel())
            raise MemoryError
        return token_loss(model, tokens)

    def script(run):
        model, optimizer = prepared(run, language_model, SGD)
        if run.alone:
            return fit(run, model, optimizer, microbatches(run, sentences(36), 12))
        samples, batch_size, options = sentences(36), 12, {"pass_cost": 1000}
        if source == "own parts":
            samples, batch_size, options["split"] = samples[dpl.rank() :: 3], 4, False
        is_indexed = source in ("list", "workers")
        loader = dpl.MicrobatchLoader(
            data.StackDataset(tokens=samples) if is_indexed else Sentences(samples),
            batch_size,
            lengths=list(map(len, samples)) if is_indexed else lambda s: len(s["tokens"]),
            collate_fn=take_and_pad,
            weight_fn=lambda part: targets(part[0]),
            num_workers=int("workers" in source),
            multiprocessing_context="fork" if "workers" in source else None,
            **options,
        )
        return fit(run, model, optimizer, loader, loss)

    assert_trains_as_one(script, 1e-8)
    assert dpl.allreduce(torch.tensor(len(failures))) > 0
    assert failures == sorted(set(failures), reverse=True)  # no size is tried twice


@on_ranks("3-shm")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_with_a_count_of_its_own_needs_no_weight_fn(reduction):
    def script(run):
        def loss(model, part):
            logits = model(part.clamp(min=0))[:, :-1].flatten(0, 1)
            loss = nn.functional.cross_entropy(logits, part[:, 1:].flatten(), reduction=reduction)
            if len(part) > 1 and dpl.rank() < 2 and not run.alone:
                model[0].weight.register_post_accumulate_grad_hook(fail_once())
            return loss

        loader = microbatches(run, sentences(), 10, weight_fn=None, max_tokens=None)
        return fit(run, *prepared(run, language_model), loader, loss)

    def fail_once():
        errors = [torch.OutOfMemoryError()]

        def hook(_):
            if errors:
                raise errors.pop()

        return hook

    assert_trains_as_one(script, 1e-8)


@on_ranks("3-shm")
def test_synchronized_batch_norm_does_not_retry():
    def loss(part):
        model(part)
        raise torch.OutOfMemoryError

    model = nn.BatchNorm1d(1)
    _optimizer = dpl.DistributedOptimizer(SGD(model.parameters()), model)
    with pytest.raises(dpl.DplError, match=r"cannot retry: under synchronized batch norm"):
        next(iter(dpl.MicrobatchLoader(torch.randn(12, 1), 12))).backward(loss)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("in_place", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()), persistent=False)
        self.register_buffer("grown", torch.zeros(0))

    def forward(self, x):
        self.in_place.data += len(x)
        self.replaced = self.replaced + len(x)
        self.grown.resize_(len(self.grown) + len(x)).zero_()
        if len(x) > 2:
            raise torch.OutOfMemoryError
        return super().forward(x).mean()


@on_ranks("3-shm")
def test_buffers_see_each_sample_once():
    model = Counting()
    optimizer = dpl.DistributedOptimizer(
        SGD(model.parameters()), model, buffers="local", batch_norm="local"
    )
    for batch in dpl.MicrobatchLoader(torch.ones(42, 1), 21):
        batch.backward(model)
        optimizer.step()
    assert (model.in_place, model.replaced, len(model.grown)) == (14, 14, 14)

    model.forward = lambda x: (model.in_place.add_(1), Counting.forward(model, x))[1]
    with (
        mock.patch.object(retry, "_MOST_BUFFER_BYTES", 0),
        pytest.raises(dpl.DplError, match="buffer in_place has changed, and was too large"),
    ):
        next(iter(dpl.MicrobatchLoader(torch.ones(42, 1), 21))).backward(model)


@on_ranks("3-shm", "2-gpu")
def test_a_healthy_step_gains_no_round():
    model, optimizer = prepared(Together({}), language_model)
    rounds = []
    for number, batch in enumerate(microbatches(Together({}), sentences(7) * 6)):
        before = world.scheduler_of(None).rounds.entered
        optimizer.zero_grad()
        if number % 2:
            batch.backward(lambda part: token_loss(model, part))
        for part in () if number % 2 else batch:
            token_loss(model, part).backward()
        optimizer.step()
        rounds.append(world.scheduler_of(None).rounds.entered - before)
    assert rounds[-1] == rounds[-2]


@on_ranks("1", "3-shm")
def test_a_sample_that_does_not_fit_is_named():
    model, _optimizer = prepared(Together({}))

    def loss(part):
        if 5 in part:
            raise torch.OutOfMemoryError
        return model[0].weight.sum()

    batch = next(iter(dpl.MicrobatchLoader(range(9), 9, lengths=range(10, 19))))
    with pytest.raises((torch.OutOfMemoryError, dpl.DplError)) as caught:
        batch.backward(loss)  # the other ranks are told once this one has left
    del _optimizer  # the group keeps its error, and with that this frame
    has_it = any(5 in part for part in batch._item.batch)
    assert has_it == ("on sample 5 (of length 15) alone" in str(caught.value))


@pytest.mark.slow
@on_ranks("3-shm")
def test_under_fully_shard_it_trains_and_a_failure_is_an_error_on_all_ranks():
    def loss(model, part):
        if len(losses) == 1 and dpl.rank() == 1:
            raise torch.OutOfMemoryError
        return loops.loss_of(model, part)

    losses, run = [], Sharded()
    message = "cannot retry: under fully_shard" if dpl.rank() == 1 else None
    with pytest.raises((dpl.DplError, RuntimeError), match=message), process_group():
        model, optimizer = prepared(run, mlp, SGD)
        torch.manual_seed(1)
        samples = loops.pairs(run, 14)
        expected = loops.loss_of(mlp(), samples[:7])
        for batch in dpl.MicrobatchLoader(samples, 7, microbatch_size=2):
            losses.append(batch.backward(lambda part: loss(model, part)))
            optimizer.step()
    del optimizer  # the group keeps its error, and with that this frame
    torch.testing.assert_close(losses, [expected])


@on_ranks("3-shm")
def test_a_rank_that_may_have_tensor_parallel_peers_does_not_retry():
    group, model = [dpl.new_group([rank]) for rank in range(3)][dpl.rank()], Counting()
    _optimizer = dpl.DistributedOptimizer(SGD(model.parameters()), model, group=group)
    with pytest.raises(dpl.DplError, match=r"cannot retry.*tensor parallelism"):
        next(iter(dpl.MicrobatchLoader(torch.ones(4, 1), 4, group=group))).backward(model)


def test_a_worker_sends_only_the_samples_own_values():
    whole = torch.arange(1 << 18)
    samples = [SimpleNamespace(x=whole[:5:2], y=whole.bfloat16()[3:5], z=whole[1].double())]
    sent = pickle.dumps(KeptSamples(None, samples))
    assert len(sent) < 4096
    torch.testing.assert_close(vars(*pickle.loads(sent).samples()), vars(*samples))
    assert not pickle.loads(pickle.dumps(KeptSamples(None, [lambda: 0]))).is_at_hand


@on_ranks("1")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda batch, w: batch.backward(w.sum()), TypeError, "takes a function"),
        (lambda batch, w: batch.backward(lambda _: w), TypeError, r"one element; got shape \[9"),
        (lambda batch, w: batch.backward(lambda _: None), TypeError, "got NoneType"),
        (lambda batch, w: batch.backward(lambda _: w @ w), RuntimeError, "cannot be multiplied"),
        (lambda batch, w: [batch.backward(sum) for _ in batch], dpl.DplError, "runs that loop"),
        (lambda batch, w: torch.no_grad()(batch.backward)(sum), dpl.DplError, "needs gradients"),
    ],
)
def test_other_errors_are_not_retried(call, error, message):
    model, _optimizer = prepared(Together({}))
    with pytest.raises(error, match=message):
        call(next(iter(dpl.MicrobatchLoader(range(4), 4))), model[0].weight)
