"""Kills a random rank of a job at random moments, and compares its weights with an unharmed job's.

Four kills in five come during training or saving, the others while the job starts. dpl-run restarts
it. Prints one JSON line, and fails unless the weights are equal bit for bit.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

DPL_RUN = Path(sys.executable).with_name("dpl-run")
TRAIN = Path(__file__).with_name("train.py")


def await_events(output: IO[str], event: str, attempt: int) -> Iterator[float]:
    for line in output:
        name, its_attempt, value = line.split()
        if (name, int(its_attempt)) == (event, attempt):
            yield float(value)
    raise RuntimeError(f"the job ended before attempt {attempt} had {event}")


def run(folder: Path, ranks: int, epochs: int, kills: int, chance: random.Random) -> list[int]:
    """Returns the steps at which the job was seen to resume."""
    folder.mkdir()
    limits = ["--max-restarts", str(kills), "--timeout", str(120 * (kills + 1))]
    command = [DPL_RUN, "-np", str(ranks), *limits, TRAIN, folder, str(epochs)]
    resumed_at = []
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True
        ) as job,
    ):
        assert job.stdout is not None
        try:
            for attempt, moment in enumerate(sorted(chance.random() for _ in range(kills))):
                starts = await_events(job.stdout, "started", attempt)
                victim = chance.choice([int(next(starts)) for _ in range(ranks)])
                if chance.random() < 0.2:
                    time.sleep(chance.uniform(0, 3))
                else:
                    resumed_at.append(int(next(await_events(job.stdout, "resumed", attempt))))
                    next(p for p in await_events(job.stdout, "progress", attempt) if p >= moment)
                    time.sleep(chance.uniform(0, 0.03))
                os.kill(victim, signal.SIGKILL)
                print(f"{time.strftime('%X')} kill {attempt + 1} of {kills}", file=sys.stderr)
            resumed_at.append(int(next(await_events(job.stdout, "resumed", kills))))
            (folder / "finish").touch()
            job.communicate()
            if job.returncode:
                raise RuntimeError(f"the job ended with status {job.returncode}")
        except BaseException:
            job.kill()
            log.seek(0)
            sys.stderr.write(log.read())
            raise
    return resumed_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, epochs = random.Random(options.seed), 2 + options.kills
    with tempfile.TemporaryDirectory() as temporary:
        calm, harmed = Path(temporary, "calm"), Path(temporary, "harmed")
        run(calm, options.ranks, epochs, 0, chance)
        resumed_at = run(harmed, options.ranks, epochs, options.kills, chance)
        expected, actual = (torch.load(each / "result.pt")["model"] for each in (calm, harmed))
        same = all(torch.equal(actual[name], expected[name]) for name in expected)
        stray = sorted(set(os.listdir(harmed)) - set(os.listdir(calm)))
    report = {"same_weights": same, "stray_files": stray, "resumed_at": resumed_at}
    print(json.dumps({"soak": "kills", **vars(options), **report}))
    sys.exit(0 if same and not stray else 1)


if __name__ == "__main__":
    main()
