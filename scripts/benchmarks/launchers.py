"""Seconds for dpl's step under dpl-run and under torchrun, each with its own defaults.

    python launchers.py WORKLOAD

Both jobs stay up and take turns, so that the machine's noise hits them alike.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import chain
from multiprocessing.connection import Client, Listener

ROUNDS, SECONDS_PER_TURN = 61, 0.2
STARTERS = {
    "dpl-run": ["dpl-run", "-np", "2"],
    "torchrun": ["torchrun", "--master-addr=127.0.0.1", "--nproc-per-node=2"],
}


def as_rank(name: str, address: str) -> None:
    import step_time
    import workloads

    import dpl

    dpl.init()
    step = step_time.build("dpl+fused", workloads.load(name))
    with Client(address) as caller:
        while steps := caller.recv():
            step()  # fills the caches, which the other job has used
            start = time.perf_counter()
            for _ in range(steps):
                step()
            caller.send((time.perf_counter() - start) / steps)


def main(name: str) -> None:
    jobs, ranks = [], {}

    def turn(launcher: str, steps: int) -> float:
        for rank in ranks[launcher]:
            rank.send(steps)
        return max(float(rank.recv()) for rank in ranks[launcher])

    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/turns") as listener:
        for launcher, starter in STARTERS.items():
            command = [*starter, __file__, name, listener.address]
            jobs.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            ranks[launcher] = [listener.accept() for _ in range(2)]
    steps = max(1, round(SECONDS_PER_TURN / min(turn(launcher, 3) for launcher in STARTERS)))
    rounds = [
        {launcher: turn(launcher, steps) for launcher in sorted(STARTERS, reverse=number % 2 == 1)}
        for number in range(ROUNDS)
    ]
    for rank in chain(*ranks.values()):
        rank.send(0)
    if any(job.wait() for job in jobs):
        sys.exit("a job failed")
    seconds = statistics.median(each["dpl-run"] for each in rounds)
    ratio = statistics.median(each["torchrun"] / each["dpl-run"] for each in rounds)
    print(json.dumps({"dpl-run": seconds, "torchrun": seconds * ratio}))


if __name__ == "__main__":
    as_rank(*sys.argv[1:]) if len(sys.argv) > 2 else main(*sys.argv[1:])
