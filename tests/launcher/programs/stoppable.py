"""Steps until it is asked to stop. Once a checkpoint exists, it only says that it resumed."""

import time
from pathlib import Path

from dpl_launcher.runtime.mpi.start import start_mpi
from dpl_launcher.runtime.reporting import stop_requested

world, checkpoint, step = start_mpi(), Path("checkpoint"), 0
if world.bcast(checkpoint.exists()):
    print("resumed")
else:
    while not world.allreduce(stop_requested()):
        if step == 0:
            print("running", flush=True)
        step += 1
        time.sleep(0.01)
    time.sleep(0.7)  # longer than any MPI would wait between TERM and KILL
    checkpoint.touch()
    print(f"saved at step {step}")
