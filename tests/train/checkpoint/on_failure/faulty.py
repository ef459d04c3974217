"""Trains with save_on_failure, and meets one fault in each attempt.

Usage: faulty.py FOLDER LAYOUT FAULT:RANK:STEP ... It prints each step that it resumes at, and in
the end compares its weights with those of an unharmed run and of one plain process.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

import dpl
from dpl.train.checkpoint.folder_store import storage

sys.path.insert(0, str(Path(__file__).parents[3]))
from support.resumable import Training

STEPS = 12
write = storage.write


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def write_during_the_rescue(partial, rank, portion):
    while not any(partial.parent.glob(f"*/here_{rank}")):
        time.sleep(0.01)
    return write(partial, rank, portion)


def strike(fault):
    if fault == "kill":
        die()
    elif fault == "raise":
        raise ValueError("bad batch")
    elif fault == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "wait":
        print("waiting", flush=True)
        threading.Event().wait()


def main(folder, layout, *faults):
    dpl.init()
    attempt = int(os.environ.get("DPL_RESTART_COUNT", 0))
    fault, victim, moment = [*faults, "none:0:-1"][attempt].split(":")
    training = Training(layout, seed=attempt)
    run = dpl.Checkpointer(folder, keep=2, **training.parts)
    first = run.load().get("step", 0)
    if dpl.rank() == 0:
        print(f"resumed at {first} on {dpl.size()}", flush=True)
    for step in range(first, STEPS):
        if step == int(moment):
            is_victim = dpl.rank() == int(victim)
            dpl.barrier()  # so that the fault cuts no rank's last step short
            if fault == "kill-saving":
                storage.write = (lambda *args: die(write(*args))) if is_victim else write
                run.save(step=step)
                run.wait()
            elif fault == "raise-saving":
                storage.write = write_during_the_rescue
                run.save(step=step)
            if is_victim:
                strike(fault.removesuffix("-saving"))
        training.train(step, step + 1)
        run.save_on_failure(step=step + 1)
    training.assert_as_one_process(STEPS)
    unharmed = Training(layout).train(0, STEPS).weights()
    if dpl.rank() == 0:
        print(
            "identical"
            if all(map(torch.equal, *(w.values() for w in (unharmed, training.weights()))))
            else "close"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
