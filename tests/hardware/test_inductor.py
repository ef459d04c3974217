"""Models that torch.compile has turned into kernels or CUDA graphs train as one."""

import importlib.util
from functools import partial

import pytest
import torch
from torch import nn

import dpl
from support import loops
from support.oracle import assert_trains_as_one, mean_loss, mlp, prepared, train
from support.ranks import ON_MOCKS, on_ranks

# The first two generate no kernel, so the mocks can run them.
COMPILERS = {
    "aot_eager": {"backend": "aot_eager"},
    "cudagraphs": {"backend": "cudagraphs"},
    "inductor": {"backend": "inductor"},
    "inductor-with-graphs": {"backend": "inductor", "mode": "reduce-overhead"},
}


def options_of(compiler):
    """Skips the test where that compiler cannot run."""
    if compiler.startswith("inductor") and ON_MOCKS:
        pytest.skip("the mocks cannot run the kernels that Inductor generates")
    if compiler.startswith("inductor") and importlib.util.find_spec("triton") is None:
        pytest.skip("Inductor needs Triton")
    return COMPILERS[compiler]


def assert_compiled_trains_as_one(script):
    try:
        assert_trains_as_one(script, 1e-7)
    finally:
        torch.compiler.reset()


@on_ranks("2-gpu")
@pytest.mark.parametrize("by_block", [False, True], ids=["whole", "by-block"])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_compiled_model(compiler, by_block):
    def script(run):
        model, optimizer = prepared(run, max_grad_norm=0.1)
        blocks = [model[:2], model[2:]] if by_block else [model]
        if not run.alone:
            options = {"fullgraph": True, "dynamic": False, **options_of(compiler)}
            blocks = [torch.compile(block, **options) for block in blocks]

        def forward(x):
            torch.compiler.cudagraph_mark_step_begin()
            for block in blocks:
                x = block(x)
            return x

        # A CUDA graph is warmed up, recorded and then replayed. The ranks' shapes differ.
        train(run, forward, optimizer, steps=5, rows=11)
        return model, optimizer.grad_norm

    assert_compiled_trains_as_one(script)


def normalized():
    return nn.Sequential(mlp(6, 9), nn.BatchNorm1d(9, dtype=torch.float64), mlp(9, 3))


@on_ranks("2-gpu")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor", "inductor-with-graphs"])
@pytest.mark.parametrize("batch_norm", [False, True], ids=["plain", "batch-norm"])
def test_a_compiled_model_on_a_loaders_uneven_shares(batch_norm, compiler):
    def script(run):
        model, optimizer = loops.learner(run, normalized if batch_norm else mlp)
        if not run.alone:
            model.compile(dynamic=False, **options_of(compiler))
        loader = loops.load(run, loops.pairs(run, 28), 7)
        return loops.fit(model, optimizer, loops.epochs(loader, 2))

    assert_compiled_trains_as_one(script)


@on_ranks("2-gpu")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
def test_a_compiled_update(shard, compiler):
    def script(run):
        model, optimizer = prepared(run, kind=partial(torch.optim.SGD, momentum=0.5), shard=shard)
        step = (
            optimizer.step if run.alone else torch.compile(optimizer.step, **options_of(compiler))
        )
        for _ in range(4):
            optimizer.zero_grad()
            mean_loss(model, run.batch()).backward()
            step()
        return model

    assert_compiled_trains_as_one(script)


@on_ranks("2-gpu")
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_graphed_callable(set_to_none):
    """Each replay writes the gradients into the same memory, which the graph keeps."""

    def script(run):
        model, optimizer = prepared(run, max_grad_norm=0.1)
        if not run.alone:
            sample = torch.zeros(run.counts(11)[dpl.rank()], 6, dtype=torch.float64, device="cuda")
            torch.cuda.make_graphed_callables(model, (sample,))
        for _ in range(5):
            optimizer.zero_grad(set_to_none)
            mean_loss(model, run.batch()).backward()
            optimizer.step()
        return model

    assert_trains_as_one(script, 1e-7)


@on_ranks("2-gpu")
@pytest.mark.parametrize("compiler", ["graphed callable", "cudagraphs", "inductor-with-graphs"])
def test_microbatches_add_up_although_each_replay_overwrites_the_gradients(compiler):
    def script(run):
        model, optimizer = prepared(run)
        samples, replaying = run.whole(40, 6).cpu(), model
        if run.alone:
            loader = [[batch] for batch in samples.split(8)]
        elif compiler == "graphed callable":
            torch.cuda.make_graphed_callables(model, (samples[:2].to(run.device),))
        else:
            replaying = torch.compile(model, **options_of(compiler))
        for batch in loader if run.alone else dpl.MicrobatchLoader(samples, 8, microbatch_size=2):
            optimizer.zero_grad()
            for part in batch:
                mean_loss(replaying, part.to(run.device)).backward()
            optimizer.step()
        return model

    assert_compiled_trains_as_one(script)
