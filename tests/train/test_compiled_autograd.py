"""Under compiled autograd a traced graph calls dpl's hooks, with no node of autograd's running."""

from functools import partial

import pytest
import torch
from torch._dynamo import compiled_autograd

import dpl
from support import loops, losses
from support.oracle import Together, assert_trains_as_one
from support.ranks import on_ranks

pytestmark = pytest.mark.slow


def compiled(run, **options):
    if run.alone:
        return losses.script(run, **options)
    loops.strict(compiling=True)
    with compiled_autograd._enable(torch.compile(backend="eager")):
        return losses.script(run, **options)


@on_ranks("2-shm")
def test_a_masked_mean_on_uneven_shares():
    assert_trains_as_one(partial(compiled, loss=losses.tokens))


@on_ranks("2-shm")
def test_local_passes_are_refused_only_where_the_ranks_differ_in_weight():
    script = partial(compiled, loss=losses.LOSSES["a mean for each sample"], local=True)
    assert_trains_as_one(partial(script, size=8))
    with pytest.raises(dpl.DplError, match="compiled autograd"):
        script(Together({}), size=7)
