"""Which tests on GPUs hand their engine to the next one, and what of theirs goes with it."""

import pytest
import torch

import dpl
from dpl.comm import world
from support.ranks import as_parameters

engines = []  # on the ranks


def use_the_gpu():
    engines.append(world.engine())
    dpl.set_weight(1 + 2 * dpl.rank())
    assert dpl.average(torch.full((), 4.0 * dpl.rank(), device=dpl.device())) == 3


def fail_on_one_rank():
    use_the_gpu()
    assert dpl.rank() == 0, "on purpose"


def leave_another_rank_waiting():
    use_the_gpu()
    if dpl.rank() == 1:
        dpl.barrier()


def make_a_group_of_one_rank():
    use_the_gpu()
    dpl.new_group([1])


def reset():
    use_the_gpu()
    dpl.reset()


def begin_as_new(kept):
    assert (world.engine() is engines[-1]) == kept
    assert dpl.stats() == {"backend": "nccl", "collectives": 0, "bytes_sent": 0, "generation": 1}
    assert dpl.average(torch.full((), 4.0 * dpl.rank(), device=dpl.device())) == 2


@pytest.mark.uses_jobs("2-gpu")
@pytest.mark.parametrize("setup", as_parameters("2-gpu"))
def test_only_an_untouched_engine_is_kept_and_it_remembers_no_test(setup, jobs):
    def run(name, fresh=False, on=setup, **arguments):
        jobs.run(on, __file__, name, arguments, fresh)

    run("use_the_gpu")
    run("begin_as_new", kept=True)
    run("begin_as_new", fresh=True, kept=False)
    run("use_the_gpu", fresh=True)
    run("begin_as_new", kept=False)
    run("use_the_gpu", on="2-gpu-staged")
    run("begin_as_new", kept=False)
    for name in ("make_a_group_of_one_rank", "reset"):
        run(name)
        run("begin_as_new", kept=False)
    for name, words in (
        ("fail_on_one_rank", "on purpose"),
        ("leave_another_rank_waiting", "barrier"),
    ):
        with pytest.raises(pytest.fail.Exception, match=words):
            run(name)
        run("begin_as_new", kept=False)
