"""Harms a job at random moments, and compares its weights with an unharmed job's.

Most faults come during training or saving. Kills also come while the launcher starts, while the
ranks start, and while they exit. Prints one JSON line, and fails unless the weights are equal bit
for bit, each report in training names its fault, and nothing stays behind. With --save-on-failure
all faults come in training. No stop signal may then cost a step, and in the plain layout nine in
ten of the other faults must cost one at most.
"""

import argparse
import contextlib
import json
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from faults import REPORTS, STALL_TIMEOUT, strike, victims
from watched_job import Place, WatchedJob, set_limit

TESTS = Path(__file__).resolve().parents[2] / "tests"
LONGEST_DELAY = {"launch": 0.3, "start": 5.0, "training": 0.03, "exit": 0.5}


class Event(NamedTuple):
    fault: str
    phase: str
    progress: float
    delay: float
    pick: float


def plan(count: int, faults: list[str], chance: random.Random, in_training: bool) -> list[Event]:
    """Draws all events beforehand, so that the seed alone decides them."""
    kinds = [faults[index % len(faults)] for index in range(count)]
    kills = [fault for fault in faults if re.fullmatch(r"kill-\w+", fault) and not in_training]
    others = [phase for phase in ("launch", "start", "exit") if kills] * (count // 6)
    pairs = [(kind, "training") for kind in kinds[len(others) :]]
    pairs += [(chance.choice(kills), phase) for phase in others]
    chance.shuffle(pairs)
    moments = sorted(chance.random() for _ in pairs)
    return [
        Event(fault, phase, moment, chance.uniform(0, LONGEST_DELAY[phase]), chance.random())
        for (fault, phase), moment in zip(pairs, moments, strict=True)
    ]


def train_until(job: WatchedJob, event: Event, epochs: int) -> None:
    """Lets the job train for an epoch past the event's moment, and returns at that moment."""
    attempt = job.attempt

    def progress() -> float:
        return max(job.told("progress", attempt), default=0)

    saves = len(job.told("saving", attempt))
    limit = max(event.progress, float((job.folder / "limit").read_text())) + 1 / epochs
    set_limit(job.folder, limit := min(1, limit))
    if "saving" in event.fault:
        job.until(lambda: len(job.told("saving", attempt)) > saves or progress() >= limit, "a save")
    else:
        job.until(lambda: progress() >= event.progress, "progress")


def harm(job: WatchedJob, event: Event, epochs: int, spared: set[int]) -> str:
    """Returns what dpl-run has said of the fault. `spared` gains the attempt's processes."""
    attempt, said = job.attempt, len(job.log)
    if event.phase == "start":
        job.until(lambda: len(job.told("started", attempt)) == job.place.ranks, "the ranks")
    elif event.phase == "training":
        job.until(lambda: job.told("resumed", attempt), "the checkpoint")
    candidates = []
    if REPORTS[event.fault]:
        candidates = job.until(lambda: victims(job, event.fault, spared), "a victim")
    if event.phase == "training":
        train_until(job, event, epochs)
    time.sleep(event.delay)
    job.struck_at[attempt] = event, time.monotonic()
    strike(job, event.fault, candidates, event.pick)
    if REPORTS[event.fault]:
        spared |= {process.pid for process in candidates}
        job.until(lambda: job.attempt > attempt, "a restart")
    else:
        time.sleep(2)
    job.reading.set()
    return job.log[said:]


def harm_at_exit(place: Place, folder: Path, epochs: int, event: Event) -> str:
    """Runs the finished job once more, and returns what is wrong with its end, if anything."""
    (folder / "result.pt").unlink()
    set_limit(folder, 1)
    with WatchedJob(place, folder, epochs, "--max-restarts", 1) as job:
        job.until(lambda: len(job.told("resumed", 0)) == place.ranks, "the checkpoint")
        candidates = victims(job, event.fault)
        set_limit(folder, 2)
        job.until(lambda: len(job.told("done", 0)) == place.ranks, "the end")
        time.sleep(event.delay)
        strike(job, event.fault, candidates, event.pick)
        status = job.wait()
        tell(event, job.log)
        return job.log if status and "had finished" not in job.log else ""


def tell(event: Event, said: str) -> None:
    reports = re.findall(r"^dpl-run: (?!restart|warning)(.*)", said, re.M)
    print(f"{time.strftime('%X')} {event.fault} in {event.phase}: {reports}", file=sys.stderr)


def soak(
    place: Place, root: Path, events: list[Event], save_on_failure: bool, layout: str
) -> dict[str, Any]:
    calm, harmed, epochs = root / "calm", root / "harmed", 2 + len(events)
    for folder, limit in ((calm, 2), (harmed, 0)):
        folder.mkdir()
        set_limit(folder, limit)
        (folder / "layout").write_text(layout)
        if save_on_failure:
            (folder / "save-on-failure").touch()
    with WatchedJob(place, calm, epochs) as job:
        if job.wait():
            raise RuntimeError("the unharmed job has failed")
    expected = torch.load(calm / "result.pt")["model"]

    def has_same_weights() -> bool:
        actual = torch.load(harmed / "result.pt")["model"]
        return all(torch.equal(actual[name], expected[name]) for name in expected)

    wrong, spared = [], set[int]()
    waits = any(not event.fault.startswith(("kill", "term")) for event in events)
    options = ["--max-restarts", len(events), *["--stall-timeout", STALL_TIMEOUT] * waits]
    options += ["--strict"] * save_on_failure  # so that a damaged checkpoint ends the job
    with WatchedJob(place, harmed, epochs, *options) as job:
        for event in (event for event in events if event.phase != "exit"):
            said, words = harm(job, event, epochs, spared), REPORTS[event.fault]
            tell(event, said)
            if event.phase == "training" and not (re.search(words, said) if words else not said):
                wrong.append(f"{event.fault}: {said}")
        set_limit(harmed, 2)
        if status := job.wait():
            raise RuntimeError(f"the job ended with status {status}")
        log = job.log
    same, left = has_same_weights(), place.leftovers()
    for event in (event for event in events if event.phase == "exit"):
        if said := harm_at_exit(place, harmed, epochs, event):
            wrong.append(f"{event.fault} at exit: {said}")
        same &= has_same_weights()
    return {
        "same_weights": same,
        "wrong_reports": wrong,
        "left_behind": sorted({*left, *place.leftovers()}),
        "stray_files": sorted(set(os.listdir(harmed)) - set(os.listdir(calm)))
        + [path.name for path in harmed.glob("run/.*")],
        "resumed_at": list(job.resumed_at.values()),
        "repeated_steps": [
            (event.fault, int(max(job.told("stepped", attempt), default=step)) - step)
            for attempt, (event, _) in job.struck_at.items()
            if (step := job.resumed_at.get(attempt + 1)) is not None
        ],
        "seconds_from_a_kill_to_the_next_step": [
            round(job.first_step_at[attempt + 1] - moment, 1)
            for attempt, (event, moment) in job.struck_at.items()
            if event.fault.startswith("kill") and attempt + 1 in job.first_step_at
        ],
        "during_a_save": log.count("which was being written"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="the number of faults")
    parser.add_argument("--faults", nargs="+", choices=["all", *REPORTS], default=["kill-rank"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--hosts", type=int, choices=[1, 2], default=1, help="2 needs root")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save-on-failure", action="store_true", help="with a Checkpointer")
    parser.add_argument("--layout", choices=["plain", "fully_shard", "pipeline"], default="plain")
    options = parser.parse_args()
    faults = list(REPORTS) if "all" in options.faults else options.faults
    events = plan(options.kills, faults, random.Random(options.seed), options.save_on_failure)
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        hosts = None
        if options.hosts == 2:
            sys.path.insert(0, str(TESTS))
            from support.hosts import TwoHosts

            hosts = stack.enter_context(TwoHosts(root))
        place = Place(options.ranks, hosts)
        report = soak(place, Path(root), events, options.save_on_failure, options.layout)
    print(json.dumps({"soak": "kills", **vars(options), **report}))
    flaws = ("wrong_reports", "left_behind", "stray_files")
    is_good, repeated = report["same_weights"], report["repeated_steps"]
    if options.save_on_failure:
        is_good &= not any(steps > 0 for fault, steps in repeated if fault.startswith("term"))
    if options.save_on_failure and options.layout == "plain":  # else a shard goes with its rank
        is_good &= sum(steps > 1 for _, steps in repeated) <= options.kills / 10
    sys.exit(0 if is_good and not any(map(report.get, flaws)) else 1)


if __name__ == "__main__":
    main()
