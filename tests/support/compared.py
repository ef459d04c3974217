"""Does what `dpl-run --compare` does, on the ranks of shared jobs, which saves its launches."""

import contextlib
import os
import tempfile

import dpl
from dpl import comparing
from dpl.compare.recorder import StepRecorder
from dpl.train.random_states import seed_all
from dpl_launcher.compare import report
from dpl_launcher.compare.differences import Recording, find_difference
from dpl_launcher.runtime.compare.log import RunOrders
from support.ranks import resolve


def record(script, orders):
    """The script goes on to its end, after the recording has."""
    os.environ["DPL_STRICT"] = "0"
    seed_all(dpl.rank() + 10 * dpl.size())  # as without a seed, no two processes draw alike
    comparing.recorder = StepRecorder(orders, lambda: None)
    with contextlib.closing(comparing.recorder):
        script()
    dpl.barrier()


def _size(setup):
    return int(resolve(setup)[0])


def compare(jobs, script, setups=("3-shm", "1"), steps=3):
    """Returns dpl-run's status, and its report as one line."""
    with tempfile.TemporaryDirectory() as folder:

        def run(name, setup, *more):
            logs = [f"{folder}/{name}{rank}" for rank in range(_size(setup))]
            for path in logs:
                open(path, "w").close()
            orders = RunOrders(steps, _size(setups[0]), logs, *more)
            arguments = {"script": script, "orders": orders}
            jobs.run(setup, __file__, "record", arguments)
            return Recording(logs)

        ranks = run("job", setups[0])
        report.require_steps(ranks)
        one = run("one", setups[1], ranks.path)
        again = find_difference(ranks, one) and run("again", setups[1], ranks.path, True)
        status, text = report.verdict(ranks, one, again)
    print(text)
    return status, " ".join(text.split())
