"""Models that torch.compile has turned into kernels or CUDA graphs train as one."""

import importlib.util

import pytest
import torch

from support.oracle import assert_trains_as_one, prepared, train
from support.ranks import ON_MOCKS, on_ranks

# The first two generate no kernel, so the mocks can run them.
COMPILERS = {
    "aot_eager": {"backend": "aot_eager"},
    "cudagraphs": {"backend": "cudagraphs"},
    "inductor": {"backend": "inductor"},
    "inductor-with-graphs": {"backend": "inductor", "mode": "reduce-overhead"},
}


@on_ranks("2-gpu")
@pytest.mark.parametrize("by_block", [False, True], ids=["whole", "by-block"])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_compiled_model(compiler, by_block):
    if compiler.startswith("inductor") and ON_MOCKS:
        pytest.skip("the mocks cannot run the kernels that Inductor generates")
    if compiler.startswith("inductor") and importlib.util.find_spec("triton") is None:
        pytest.skip("Inductor needs Triton")

    def script(run):
        model, optimizer = prepared(run, max_grad_norm=0.1)
        blocks = [model[:2], model[2:]] if by_block else [model]
        if not run.alone:
            options = {"fullgraph": True, "dynamic": False, **COMPILERS[compiler]}
            blocks = [torch.compile(block, **options) for block in blocks]

        def forward(x):
            torch.compiler.cudagraph_mark_step_begin()
            for block in blocks:
                x = block(x)
            return x

        # A CUDA graph is warmed up, recorded and then replayed. The ranks' shapes differ.
        train(run, forward, optimizer, steps=5, rows=11)
        return model, optimizer.grad_norm

    try:
        assert_trains_as_one(script, 1e-7)
    finally:
        torch.compiler.reset()
