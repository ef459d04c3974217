"""Rank 1 commits the named fault while the others wait for it. Every rank has forked children."""

import ctypes
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

from dpl_launcher.runtime.mpi.start import start_mpi

fault, at_fault = sys.argv[1], os.environ["RANK"] == "1"
if at_fault and fault == "raise-early":
    raise KeyError("before init")  # raise-early
if at_fault and fault == "return-early":
    sys.exit()
if at_fault and fault == "sleep-early":
    time.sleep(600)  # sleep-early

world = start_mpi()
multiprocessing.util.get_temp_dir()
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
mapped = [word for word in Path("/proc/self/maps").read_text().split() if "/dev/shm/" in word]
Path(f"mapped-{world.rank}").write_text(" ".join(mapped))
for detach in (False, True):
    if os.fork() == 0:
        if detach:
            os.setsid()
        time.sleep(600)
        os._exit(0)
world.Barrier()
print("running")

if fault == "raise-everywhere":
    raise ValueError("the same everywhere")  # raise-everywhere
if fault == "sleep":
    time.sleep(600)  # sleep
if at_fault:
    match fault:
        case "raise":
            threading.Thread(target=time.sleep, args=[600]).start()
            error = ValueError("bad batch")
            error.add_note("in pipeline stage 3")
            raise error  # raise
        case "exit":
            sys.exit(3)  # exit
        case "exit-message":
            sys.exit("no data")  # exit-message
        case "os-exit":
            os._exit(5)
        case "os-exit-0":
            os._exit(0)
        case "abort":
            world.Abort(7)
            time.sleep(600)
        case "segfault":
            ctypes.string_at(0)  # segfault
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "kill-agent":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        case "stop":
            os.kill(os.getpid(), signal.SIGSTOP)  # stop
            time.sleep(600)
world.Barrier()
