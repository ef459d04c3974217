"""What dpl-run adds to a script's start-up, and how soon a dead rank ends the job.

Prints one JSON line with medians in seconds. The script is empty, so all that is timed is the
launcher: from its start to its exit, less the same script under plain python.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

DPL_RUN = str(Path(sys.executable).with_name("dpl-run"))
DYING_JOB = """
import os, time
from dpl_launcher.runtime.mpi.start import start_mpi
world = start_mpi()
world.Barrier()
if world.rank == 1:
    print(time.monotonic(), flush=True)
    os.kill(os.getpid(), 9)
world.Barrier()
"""


def duration(*command: str) -> float:
    began = time.monotonic()
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    return time.monotonic() - began


def time_to_end_after_a_kill(ranks: str) -> float:
    command = [DPL_RUN, "-np", ranks, sys.executable, "-c", DYING_JOB]
    job = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if job.returncode != 137:
        raise RuntimeError(job.stderr.decode())
    return time.monotonic() - float(job.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", default="2")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    script = (sys.executable, "-c", "pass")
    rounds = [
        (
            duration(*script),
            duration(DPL_RUN, "-np", options.ranks, *script),
            time_to_end_after_a_kill(options.ranks),
        )
        for _ in range(options.repeats)
    ]
    plain, launched, end = map(statistics.median, zip(*rounds, strict=True))
    figures = {
        "plain": plain,
        "launched": launched,
        "overhead": launched - plain,
        "end_after_kill": end,
    }
    rounded = {name: round(seconds, 3) for name, seconds in figures.items()}
    print(json.dumps({"benchmark": "launch_time", "ranks": int(options.ranks), **rounded}))


if __name__ == "__main__":
    main()
